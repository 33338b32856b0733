"""The evaluation examples of a split: its targets, the history before each, and the negatives."""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Bool, Float, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.common.hashing import compute_fingerprint, hash_splitmix64
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.dataset import MAX_REPEAT_FRACTION, SPLITS, Dataset
from jaxrec.data.sequences import EventSequences
from jaxrec.evaluation.candidates import read_supplied_negatives
from jaxrec.evaluation.metrics import BasketRanks
from jaxrec.evaluation.negatives import sample_popular_negatives, sample_uniform_negatives
from jaxrec.evaluation.options import EvalConfig
from jaxrec.evaluation.records import ProtocolSettings

_BLOCK_EVENT_COUNT = 2**23
_MIN_EVENTS_PER_TARGET = 128  # a target's query and negatives take about as much memory as this many events


class _Targets(NamedTuple):
    user_indices: Int[np.ndarray, " N"]
    event_indices: Int[np.ndarray, " N"]
    history_end_offsets: Int[np.ndarray, " N"]
    skipped_count: int  # of targets that have no history


class EvaluationExamples:
    """The N targets of a split. The targets of one basket are adjacent, and share a history.

    A user has one basket or, under `eval.targets=each`, every held-out basket. Unless `config.tied_events` is `basket`,
    each event is a basket of its own. A target with no history is skipped and counted.

    Args:
        dataset: The split events.
        split: `validation` or `test`.
        config: The protocol. `config.evaluation.resolve_eval_config` resolves its `auto` values.
        ranked_item_count: The number of items in the full ranking. Defaults to the dataset's catalog.

    Attributes:
        user_indices: User of each target.
        item_indices: Item of each target.
        request_times: Timestamp of each target.
        histories: The events before each target.
        basket_indices: Basket of each target, in ascending order from 0.
        is_cold: Whether the target is outside the ranked items, and so a miss.
        exclude_seen: Whether the full ranking excludes the items of the history.
        skipped_user_count: Number of users who have held-out target events but no target with a history.
        skipped_target_count: Number of targets that were skipped because they have no history.
        sampled_from: Number of eligible users if only a sample of them is evaluated, and otherwise None.

    Raises:
        JaxrecError: If no target has a history, or basket targets are requested from a split that divides baskets.
    """

    def __init__(self, dataset: Dataset, split: str, config: EvalConfig, ranked_item_count: int | None = None):
        self.dataset, self.split, self.config = dataset, split, config
        self.ranked_item_count = ranked_item_count or dataset.item_count
        self._seed = config.seed * len(SPLITS) + SPLITS.index(split)
        if config.exclude_seen is None:
            self.exclude_seen = dataset.repeat_fraction <= MAX_REPEAT_FRACTION
        else:
            self.exclude_seen = config.exclude_seen

        sequences = dataset.get_sequences_through_split(split)
        held_out_lengths = dataset.split_lengths[SPLITS.index(split)]
        held_out = replace(sequences, start_offsets=sequences.end_offsets - held_out_lengths)
        targets = self._select_targets(held_out)
        user_count = len(np.unique(targets.user_indices))
        if not user_count:
            raise JaxrecError(
                f"No user in the {split} split has an earlier event to predict from. Try data.split=leave_one_out."
            )
        self.skipped_user_count = len(np.unique(held_out.get_target_indices()[0])) - user_count
        self.skipped_target_count = targets.skipped_count

        max_user_count = config.validation_users if split == "validation" else None
        self.eligible_user_count = user_count if max_user_count and user_count > max_user_count else None
        is_sampled = self.create_user_sample_mask(targets.user_indices, max_user_count)
        self.user_indices, self._event_indices = targets.user_indices[is_sampled], targets.event_indices[is_sampled]
        self.item_indices = sequences.item_indices[self._event_indices]
        self.request_times = sequences.timestamps_us[self._event_indices]
        self.is_cold = self.item_indices > self.ranked_item_count
        end_offsets = targets.history_end_offsets[is_sampled]
        self.histories: EventSequences = replace(sequences[self.user_indices], end_offsets=end_offsets)
        _, self.basket_indices = np.unique(end_offsets, return_inverse=True)

    def __len__(self) -> int:
        return len(self.user_indices)

    def include_cold_items(self, catalog: ItemCatalog) -> "EvaluationExamples":
        """Returns the same targets and negatives, with the indices of a result of `ItemCatalog.add_cold_items`."""
        if not catalog.added_item_count:
            return self
        dataset = self.dataset.align_cold_items(catalog.item_ids)
        return EvaluationExamples(dataset, self.split, self.config, catalog.item_count)

    @property
    def _has_successive_targets(self) -> bool:
        return self.config.targets == "each" and self.dataset.metadata.has_multi_event_periods

    def _select_targets(self, held_out: EventSequences) -> _Targets:
        dataset, uses_baskets = self.dataset, self.config.tied_events == "basket"
        user_indices, event_indices = held_out.get_target_indices()
        all_basket_offsets = np.flatnonzero(dataset.basket_starts)
        basket_offsets = all_basket_offsets[np.searchsorted(all_basket_offsets, event_indices, side="right") - 1]
        if uses_baskets and (basket_offsets < held_out.start_offsets[user_indices]).any():
            raise JaxrecError(
                "eval.tied_events=basket needs a split that keeps baskets whole, but this one assigns events of one "
                "basket to different splits. Set eval.tied_events=sequence. For leave-one-out by baskets, train with "
                "eval.tied_events=basket in a new --workdir."
            )
        history_end_offsets = basket_offsets if uses_baskets else event_indices

        is_target = np.ones(len(event_indices), bool)
        if not self._has_successive_targets:
            last_indices = np.cumsum(np.bincount(user_indices))[user_indices] - 1
            is_target &= history_end_offsets == history_end_offsets[last_indices]
        if uses_baskets:  # an item counts once in a basket
            keys = history_end_offsets * (len(dataset.item_ids) + 1) + held_out.item_indices[event_indices]
            is_target &= pl.Series(keys).is_first_distinct().to_numpy()

        earlier_end_offsets = basket_offsets if dataset.metadata.requires_earlier_basket else history_end_offsets
        has_history = earlier_end_offsets > dataset.events.start_offsets[user_indices]
        mask = is_target & has_history
        return _Targets(
            user_indices=user_indices[mask],
            event_indices=event_indices[mask],
            history_end_offsets=history_end_offsets[mask],
            skipped_count=int(np.count_nonzero(is_target & ~has_history)),
        )

    def split_into_blocks(self) -> list[slice]:
        """Returns ranges of targets with about `_BLOCK_EVENT_COUNT` history events each, to bound memory."""
        block_indices = np.cumsum(np.maximum(self.histories.lengths, _MIN_EVENTS_PER_TARGET)) // _BLOCK_EVENT_COUNT
        boundaries = [0, *(np.flatnonzero(np.diff(block_indices)) + 1).tolist(), len(self)]
        return [slice(start, end) for start, end in pairwise(boundaries)]

    def create_user_sample_mask(
        self, user_indices: Int[np.ndarray, " N"], max_user_count: int | None
    ) -> Bool[np.ndarray, " N"]:
        """Returns a mask over `user_indices` that selects a deterministic sample of users.

        Args:
            user_indices: User index of each target. May contain duplicates.
            max_user_count: Maximum number of distinct users to select. None selects all users.
        """
        unique_users = np.flatnonzero(np.bincount(user_indices))
        hash_order = np.argsort(hash_splitmix64(self._seed, unique_users))
        return np.isin(user_indices, unique_users[hash_order[:max_user_count]])

    @property
    def negatives_path(self) -> Path | None:
        """The file of this split's supplied negatives, or None if they are sampled."""
        path = self.config.get_negatives_path(self.split)
        return Path(path).expanduser() if path else None

    @cached_property
    def negatives(self) -> dict[str, Int[np.ndarray, "N K"]]:
        """Each target's negatives, by protocol, padded with 0. They are the same for every epoch and model."""
        dataset = self.dataset
        unique_users, row_indices = np.unique(self.user_indices, return_inverse=True)
        if self.negatives_path:
            sampled = read_supplied_negatives(self.negatives_path, dataset, self.split, unique_users)
        else:
            sampled = sample_uniform_negatives(dataset.seen_items, unique_users, self.config.negatives, self._seed)
        negatives = {"sampled": sampled}
        if self.config.popular:
            negatives["popular"] = sample_popular_negatives(
                dataset.seen_items,
                unique_users,
                negative_count=sampled.shape[1],
                seed=self._seed,
                training_counts=dataset.train.select_targets().count_events_by_item(dataset.item_count),
            )
        return {protocol: item_indices[row_indices] for protocol, item_indices in negatives.items()}

    @cached_property
    def is_repeat(self) -> Bool[np.ndarray, " N"]:
        """Whether the target's item is that of one of its user's earlier target events."""
        return self.dataset.is_repeat[self._event_indices]

    @property
    def is_tied(self) -> Bool[np.ndarray, " N"]:
        """Whether the target's history contains events of its own basket. Never true for basket targets."""
        return ~self.dataset.basket_starts[self.histories.end_offsets]

    def group_ranks(self, ranks: dict[str, Float[np.ndarray, " N"]]) -> dict[str, BasketRanks]:
        """Groups each protocol's ranks, one for each target, by basket."""
        return {protocol: BasketRanks(protocol, values, self.basket_indices) for protocol, values in ranks.items()}

    def compute_fingerprint(self, includes_popular_negatives: bool = True) -> str:
        """Returns a digest of the targets, their negatives and whether seen items are excluded."""
        parts = [self.exclude_seen, self.histories.end_offsets, self.negatives["sampled"].sum(axis=1)]
        # Uniform negatives already identify eval.seed, which determines the popular ones. Supplied ones do not.
        if includes_popular_negatives and self.config.popular and self.negatives_path:
            parts.append(self.negatives["popular"].sum(axis=1))
        return compute_fingerprint(*parts)

    def describe_protocol(self) -> ProtocolSettings:
        """Returns the resolved protocol and its fingerprint."""
        settings = ProtocolSettings(
            seed=self.config.seed,
            negatives=self.negatives["sampled"].shape[1],
            exclude_seen=self.exclude_seen,
            targets="each" if self._has_successive_targets else "last",
            tied_events="basket" if self.config.tied_events == "basket" else "sequence",
            sampled_from=self.eligible_user_count,
            fingerprint=self.compute_fingerprint(),
        )
        if self.negatives_path:
            settings["negatives_path"] = self.negatives_path.name
        return settings
