"""Scores a served model on events that it has not been trained on."""

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from jaxrec.config.evaluation import resolve_eval_config
from jaxrec.config.models import build_model
from jaxrec.config.schema import Config
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.dataset import Dataset
from jaxrec.data.merging import MergedEvents
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.evaluation.ranking import rank_targets
from jaxrec.evaluation.records import SplitResults
from jaxrec.evaluation.summary import summarize_split
from jaxrec.inference.predictor import Predictor
from jaxrec.models.base import Params


def score_new_events(
    config: Config, catalog: ItemCatalog, params: Params, merged: MergedEvents, exclude_seen: bool
) -> SplitResults | None:
    """Ranks the new events in the full catalog, under the run's protocol.

    Args:
        config: The run's config. At most `eval.validation_users` users are scored.
        catalog: The served catalog. A target outside it is a miss.
        params: The served parameters.
        merged: The run's events and the new ones. Its first items are those of `catalog`.
        exclude_seen: The choice of the run's test.

    Returns:
        The results, or None if no new target event both follows the run's last event and has a history.
    """
    held_out_lengths = _count_scorable_events(merged)
    events = merged.dataset.events
    held_out = replace(events, start_offsets=events.end_offsets - held_out_lengths)
    if not len(held_out.get_target_indices()[1]):
        return None
    dataset = _select_held_out_users(merged.dataset, held_out_lengths, catalog.item_count)
    eval_config = replace(
        resolve_eval_config(config, dataset.metadata),
        exclude_seen=exclude_seen,
        popular=False,
        negatives_path=None,
        validation_negatives_path=None,
    )
    examples = EvaluationExamples(dataset, "validation", eval_config)
    predictor = Predictor(build_model(config, catalog), params, catalog, max_shard_count=config.train.item_shards)
    ranks = rank_targets(predictor, examples, eval_config.target_time)
    return summarize_split(examples, {"full": ranks["full"]}, catalog)


def _count_scorable_events(merged: MergedEvents) -> Int[np.ndarray, " U"]:
    """Counts the events in each user's last baskets that are wholly new, not late, and not the user's first."""
    events, basket_starts = merged.dataset.events, merged.dataset.basket_starts
    is_history = ~merged.is_new | (events.timestamps_us < events.timestamps_us[~merged.is_new].max())
    is_history[events.start_offsets] = True
    basket_offsets = np.flatnonzero(basket_starts)
    is_history = np.logical_or.reduceat(is_history, basket_offsets)[np.cumsum(basket_starts) - 1]
    history_ends = np.where(is_history, np.arange(1, len(is_history) + 1), 0)
    return events.end_offsets - np.maximum.reduceat(history_ends, events.start_offsets)


def _select_held_out_users(dataset: Dataset, held_out_lengths: Int[np.ndarray, " U"], item_count: int) -> Dataset:
    """Returns the users who have held-out events, with those events as the validation split."""
    user_indices = np.flatnonzero(held_out_lengths)
    sequences, lengths = dataset.events[user_indices], held_out_lengths[user_indices]
    _, event_indices = sequences.get_flat_indices()
    return Dataset(
        user_ids=dataset.user_ids.gather(user_indices),
        item_ids=dataset.item_ids,
        events=sequences.take_events(event_indices, sequences.lengths),
        split_lengths=np.stack([sequences.lengths - lengths, lengths, np.zeros_like(lengths)]),
        metadata=replace(dataset.metadata, items=item_count),
        basket_starts=dataset.basket_starts[event_indices],
    )
