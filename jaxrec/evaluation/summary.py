"""A split's results: the table of each target's ranks, and the summary for `metrics.json`."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import polars as pl
from jaxtyping import Bool, Float

from jaxrec.data.catalog import ItemCatalog
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.evaluation.metric_set import MetricAtCutoff, list_metrics
from jaxrec.evaluation.metric_values import RankedExamples, TopKLists
from jaxrec.evaluation.metrics import compute_confidence_interval
from jaxrec.evaluation.records import FeatureSummary, MetricResults, SliceResults, SplitResults

_BUILT_IN_METRICS = tuple(list_metrics())
_ACCURACY_KEYS_WITH_INTERVALS = ("hr@10", "recall@10", "ndcg@10")
_HISTORY_LENGTH_RANGES = {
    "1-2": (1, 2),
    "3-5": (3, 5),
    "6-10": (6, 10),
    "11-20": (11, 20),
    "21-50": (21, 50),
    "51+": (51, math.inf),
}


def create_rank_table(
    examples: EvaluationExamples,
    ranks: dict[str, Float[np.ndarray, " N"]],
    catalog: ItemCatalog,
    metrics: Sequence[MetricAtCutoff] = _BUILT_IN_METRICS,
    lists: TopKLists | None = None,
) -> pl.DataFrame:
    """Returns a table with a row for each target. The arguments are those of `summarize_split`.

    Each protocol has a column of ranks, in which a miss is null. Each metric that cannot be recomputed from ranks has
    columns named `PROTOCOL/METRIC`, with the basket's value on each of its rows, or null if it has none.
    """
    dataset, ranked = examples.dataset, RankedExamples(examples, ranks, catalog, lists)
    columns = {
        "user": dataset.user_ids.gather(examples.user_indices),
        "target": dataset.item_ids.gather(examples.item_indices - 1),
        "history_length": examples.histories.lengths,
        "target_count": ranked.training_counts[examples.item_indices],
        "repeated": examples.is_repeat,
        "tied": examples.is_tied,
        "basket": examples.basket_indices,
    }
    for protocol, protocol_ranks in ranks.items():
        columns[protocol] = pl.Series(protocol_ranks).cast(pl.Int32, strict=False)
    for result in ranked.iterate_values([metric for metric in metrics if metric.is_stored]):
        basket_values = np.full(examples.basket_indices[-1] + 1, np.nan)
        basket_values[examples.basket_indices[result.target_indices]] = result.values
        column_name = f"{result.protocol}/{result.metric.key}"
        columns[column_name] = pl.Series(basket_values[examples.basket_indices], nan_to_null=True)
    return pl.DataFrame(columns)


def summarize_split(
    examples: EvaluationExamples,
    ranks: dict[str, Float[np.ndarray, " N"]],
    catalog: ItemCatalog,
    metrics: Sequence[MetricAtCutoff] = _BUILT_IN_METRICS,
    lists: TopKLists | None = None,
) -> SplitResults:
    """Returns a split's counts, protocol, metrics and slices.

    Args:
        examples: The split's targets.
        ranks: Each target's rank, for each protocol to summarize. A miss is infinite.
        catalog: Supplies the training counts.
        metrics: The metrics to compute. Those that need top-K lists are skipped without `lists`.
        lists: Top-K lists that are at least as long as the cutoff of each metric that needs them.
    """
    ranked = RankedExamples(examples, ranks, catalog, lists)
    return {
        "users": len(np.unique(examples.user_indices)),
        "targets": len(examples),
        "baskets": int(examples.basket_indices[-1]) + 1,
        "users_left_out": examples.skipped_user_count,
        "targets_left_out": examples.skipped_target_count,
        "cold_share": float(np.mean(examples.item_indices > examples.dataset.item_count)),
        "repeated_share": float(examples.is_repeat.mean()),
        "tied_share": float(examples.is_tied.mean()),
        "short_of_negatives": {
            protocol: int((negatives[:, -1] == 0).sum())
            for protocol, negatives in examples.negatives.items()
            if protocol in ranks
        },
        "protocol": examples.describe_protocol(),
        **summarize_metrics(ranked, metrics),
        "slices": _summarize_slices(ranked, [metric for metric in metrics if _has_interval(metric)]),
    }


def summarize_metrics(
    ranked: RankedExamples, metrics: Sequence[MetricAtCutoff], mask: Bool[np.ndarray, " N"] | None = None
) -> MetricResults:
    """Returns the means of `metrics` over the targets in `mask`, and the confidence intervals of the main ones."""
    means: dict[str, Any] = {protocol: {} for protocol in ranked.ranks}
    intervals: dict[str, Any] = {protocol: {} for protocol in ranked.ranks}
    for result in ranked.iterate_values(metrics, mask):
        metric = result.metric
        means[result.protocol][metric.key] = result.compute_mean()
        if _has_interval(metric):
            user_indices = ranked.examples.user_indices[result.target_indices]
            interval = compute_confidence_interval(result.values, user_indices, metric.metric.value_range)
            intervals[result.protocol][metric.key] = interval
    return cast(MetricResults, means | {"intervals": intervals})


def summarize_features(catalog: ItemCatalog) -> FeatureSummary:
    """Describes the item features of a result of `ItemCatalog.add_cold_items`, which must have some."""
    table = catalog.feature_table
    assert table is not None
    encoder = table.encoder
    inputs = {
        "text": encoder.text_encoder,
        "categories": encoder.vocabularies,
        "numbers": encoder.knots,
        "vectors": encoder.projections,
    }
    return FeatureSummary(
        fingerprint=table.fingerprint,
        columns={column.name: column.role for column in encoder.columns},
        inputs=[name for name, fitted in inputs.items() if fitted],
        cold_items=int(np.count_nonzero(catalog.event_counts[1:] == 0)),
        cold_offset=table.cold_offset,
        weight=table.weight,
    )


def compute_cold_list_share(lists: TopKLists, catalog: ItemCatalog) -> float:
    """Returns the fraction of the entries of the top-10 lists whose item has no training event."""
    top_items = lists.item_indices[:, :10]
    listed_items = top_items[top_items > 0]
    return float(np.mean(catalog.event_counts[listed_items] == 0)) if listed_items.size else 0.0


def _has_interval(metric: MetricAtCutoff) -> bool:
    return metric.is_stored or metric.key in _ACCURACY_KEYS_WITH_INTERVALS


def _summarize_slices(ranked: RankedExamples, metrics: Sequence[MetricAtCutoff]) -> dict[str, dict[str, SliceResults]]:
    return {
        attribute: {
            name: {"targets": int(mask.sum()), **summarize_metrics(ranked, metrics, mask)}
            for name, mask in masks.items()
            if mask.any()
        }
        for attribute, masks in _create_slice_masks(ranked).items()
    }


def _create_slice_masks(ranked: RankedExamples) -> dict[str, dict[str, Bool[np.ndarray, " N"]]]:
    examples = ranked.examples
    counts, lengths = ranked.training_counts[examples.item_indices], examples.histories.lengths
    # The head is the most popular fifth of the catalog, and the tail is its less popular half.
    catalog_counts = ranked.catalog.event_counts[1 : examples.dataset.item_count + 1]
    tail_threshold, head_threshold = np.quantile(catalog_counts, [0.5, 0.8])
    return {
        "history length": {
            name: (lengths >= low) & (lengths <= high) for name, (low, high) in _HISTORY_LENGTH_RANGES.items()
        },
        "target popularity": {
            "head": counts > head_threshold,
            "middle": (counts > tail_threshold) & (counts <= head_threshold),
            "tail": (counts > 0) & (counts <= tail_threshold),
            "not in training": counts == 0,
        },
        "target training": {"warm": counts > 0, "cold": counts == 0},
        "target": {"new": ~examples.is_repeat, "repeated": examples.is_repeat},
        "ties": {"untied": ~examples.is_tied, "tied": examples.is_tied},
    }
