"""Computes the rank table and the test results of another tool's lists, from a run's stored ones."""

from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Float

from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.sequences import EventSequences
from jaxrec.evaluation.list_metrics import LIST_METRICS
from jaxrec.evaluation.metrics import ACCURACY_METRIC_KEYS, BasketRanks, RankingOutput, compute_confidence_interval
from jaxrec.reporting.finished_runs import FinishedRun
from jaxrec.reporting.list_ranking import RankedLists

# The columns of a rank table, and the entries of a split's results, that describe the targets and not the model.
_TARGET_COLUMNS = ("user", "target", "history_length", "target_count", "repeated", "tied", "basket")
_TARGET_STATISTICS = (
    "users",
    "targets",
    "baskets",
    "users_left_out",
    "targets_left_out",
    "cold_share",
    "repeated_share",
    "tied_share",
    "protocol",
)
_KEYS_WITH_INTERVALS = ("hr@10", "recall@10", "ndcg@10")
# For each slicing attribute: its Boolean column, and the names of the slices where that is false and true.
_SLICES = {"target": ("repeated", "new", "repeated"), "ties": ("tied", "untied", "tied")}


def create_scored_rank_table(run: FinishedRun, lists: RankedLists, catalog: ItemCatalog) -> pl.DataFrame:
    """Returns the run's test targets with their `full` ranks in `lists`, and the built-in metrics on those lists."""
    targets = run.test_rank_table.select(name for name in _TARGET_COLUMNS if name in run.test_rank_table.columns)
    item_index = pl.col("target").replace_strict(
        catalog.item_ids, pl.int_range(1, catalog.item_count + 1, eager=True), default=0
    )
    table = targets.with_columns(item_index=item_index).join(
        lists.entries, ["basket", "item_index"], how="left", maintain_order="left"
    )
    rank = pl.col("rank").cast(pl.Int32)
    if run.metrics["test"]["protocol"]["exclude_seen"]:
        rank = pl.when(~pl.col("repeated")).then(rank)  # also if the lists' seen items could not be removed
    table = table.with_columns(full=rank)

    for key in run.stored_metrics:
        name, cutoff = key.split("@")
        if name in LIST_METRICS and int(cutoff) <= lists.summary.max_length:
            values = LIST_METRICS[name].compute_values(_create_ranking_output(table, lists, catalog, int(cutoff)))
            column = pl.Series(values[table["basket"].to_numpy()], nan_to_null=True)
            is_sampled = run.test_rank_table[f"full/{key}"].is_not_null()
            table = table.with_columns(pl.when(is_sampled).then(column).alias(f"full/{key}"))
    return table.drop("item_index", "rank")


def summarize_scored_ranks(run: FinishedRun, rank_table: pl.DataFrame, max_length: int) -> dict[str, Any]:
    """Returns the `test` entry of `metrics.json`. A metric whose cutoff exceeds `max_length` is None."""
    slices: dict[str, dict[str, Any]] = {}
    for attribute, (column_name, *slice_names) in _SLICES.items():
        if column_name in rank_table.columns:
            slices[attribute] = {
                slice_names[is_true]: {"targets": len(rows)} | _summarize_rows(rows, _KEYS_WITH_INTERVALS, max_length)
                for (is_true,), rows in sorted(rank_table.partition_by(column_name, as_dict=True).items())
            }
    test = run.metrics["test"]
    statistics = {name: test[name] for name in _TARGET_STATISTICS}
    metrics = _summarize_rows(rank_table, ACCURACY_METRIC_KEYS, max_length)
    return statistics | {"short_of_negatives": {}} | metrics | {"slices": slices}


def _summarize_rows(rows: pl.DataFrame, accuracy_keys: tuple[str, ...], max_length: int) -> dict[str, Any]:
    ranks, baskets = BasketRanks.from_table(rows, "full"), rows.unique("basket", keep="first", maintain_order=True)
    user_indices = baskets["user"].rle_id().to_numpy()
    means: dict[str, float | None] = {}
    intervals: dict[str, list[float] | None] = {}
    for key in accuracy_keys:
        values = ranks.compute_values(key) if int(key.partition("@")[2]) <= max_length else np.empty(0)
        means[key] = _compute_mean(values)
        if key in _KEYS_WITH_INTERVALS:
            intervals[key] = compute_confidence_interval(values, user_indices) if len(values) else None
    for key in (name.removeprefix("full/") for name in rows.columns if name.startswith("full/")):
        values, value_range = baskets[f"full/{key}"].to_numpy(), LIST_METRICS[key.partition("@")[0]].value_range
        has_value = ~np.isnan(values)
        means[key] = _compute_mean(values[has_value])
        intervals[key] = compute_confidence_interval(values[has_value], user_indices[has_value], value_range)
    return {"full": means, "intervals": {"full": intervals}}


def _compute_mean(values: Float[np.ndarray, " B"]) -> float | None:
    return float(values.mean()) if len(values) else None


def _create_ranking_output(table: pl.DataFrame, lists: RankedLists, catalog: ItemCatalog, cutoff: int) -> RankingOutput:
    """Returns the input of a built-in list metric. None of them reads the histories, which are left empty."""
    ranks, no_events = BasketRanks.from_table(table, "full"), np.empty(0, np.int64)
    return RankingOutput(
        protocol="full",
        ranks=ranks.ranks,
        basket_indices=ranks.basket_indices,
        cutoff=cutoff,
        target_item_indices=table["item_index"].to_numpy(),
        histories=EventSequences.from_lengths(no_events, no_events, np.zeros(lists.summary.request_count, np.int64)),
        training_counts=catalog.event_counts,
        item_ids=catalog.item_ids,
        top_item_indices=lists.get_top_item_indices(cutoff),
    )
