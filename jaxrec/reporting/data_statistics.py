"""Computes the statistics and curves of an audit."""

import contextlib
from dataclasses import asdict, replace

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.data.dataset import SPLITS
from jaxrec.data.event_types import EventTypes, count_types
from jaxrec.data.filters import drop_duplicates
from jaxrec.data.indexing import IndexedInteractions
from jaxrec.data.interactions import format_iso_timestamp
from jaxrec.data.options import DataConfig
from jaxrec.data.sequences import EventSequences
from jaxrec.data.split_overlap import SplitOverlap
from jaxrec.data.splitters import SplitAssignment, TimeSplitter, compute_leave_one_out_lengths, find_preceding_offsets
from jaxrec.data.splitting import describe_id_order
from jaxrec.reporting.audit_findings import create_findings
from jaxrec.reporting.audit_record import Audit, Curve, GivenSplitStatistics, LogStatistics, SplitStatistics

_CURVE_POINT_COUNT = 40


def describe_interactions(
    interactions: IndexedInteractions,
    has_times: bool,
    config: DataConfig,
    overlap: SplitOverlap | None = None,
    event_types: EventTypes | None = None,
) -> Audit:
    """Returns an audit without notes.

    Args:
        interactions: The filtered and ordered events.
        has_times: Whether the events have timestamps.
        config: Supplies `max_len` and the cutoffs of the time split.
        overlap: For a given split, its overlap. That split is then described instead of the built-in ones.
        event_types: The names of the events' type indices.
    """
    sequences = interactions.sequences
    sorted_counts = np.sort(sequences.count_events_by_item(len(interactions.item_ids))[1:])[::-1]
    statistics = _compute_count_statistics(sequences, sorted_counts, config.max_len)
    curves = {"popularity": _create_popularity_curve(sorted_counts), "history_lengths": _create_length_curve(sequences)}

    if event_types is not None and sequences.type_indices is not None:
        statistics["event_types"] = count_types(pl.Series(event_types.names).gather(sequences.type_indices - 1))
        statistics["target_event_types"] = list(event_types.target_names)
    if has_times or not interactions.basket_starts.all():
        tie_order = interactions.measure_tie_order()
        statistics["tied_pairs"] = tie_order.pair_count
        statistics["ties_ascending"] = tie_order.ascending_fraction
        statistics["ties_follow_ids"] = tie_order.follows_ids
    if has_times:
        statistics["first"] = format_iso_timestamp(sequences.timestamps_us.min())
        statistics["last"] = format_iso_timestamp(sequences.timestamps_us.max())
        statistics["duplicates"] = _count_duplicates(interactions)
        curves["events_over_time"] = _create_volume_curve(sequences.timestamps_us)
    elif (history_order := interactions.measure_history_order()).is_sorted_by_id:
        statistics["sorted_by_item"] = describe_id_order(history_order)

    if overlap is not None and interactions.given_splits is not None:
        split_lengths = SplitAssignment(interactions.given_splits).compute_split_lengths(sequences)
        statistics["given_split"] = _summarize_given_split(split_lengths, overlap)
        with contextlib.suppress(JaxrecError):
            statistics["splits"]["given"] = _measure_split(
                interactions, split_lengths, has_times, is_testable=sequences.lengths > 1
            )
    else:
        statistics["splits"] = _measure_built_in_splits(interactions, has_times, config)
    return Audit(figures=statistics, findings=create_findings(statistics, config.max_len), curves=curves)


def _compute_count_statistics(
    sequences: EventSequences, sorted_counts: Int[np.ndarray, " V"], max_len: int
) -> LogStatistics:
    targets = sequences.select_targets()
    if not targets.lengths.any():
        raise JaxrecError("No event of data.target_event_types is left after filtering.")
    lengths, is_repeat, item_count = sequences.lengths, targets.find_repeats(), len(sorted_counts)
    return LogStatistics(
        users=len(sequences),
        items=item_count,
        events=len(sequences.item_indices),
        median_length=float(np.median(lengths)),
        longest=int(lengths.max()),
        under_3_events=float(np.mean(lengths < 3)),
        over_max_len=float(np.mean(lengths > max_len)),
        top_percent_share=float(sorted_counts[: max(1, item_count // 100)].sum() / sorted_counts.sum()),
        items_under_5_events=float(np.mean(sorted_counts < 5)),
        repeats=float(is_repeat.mean()),
        repeats_per_user=targets.compute_mean_per_sequence(is_repeat),
        splits={},
    )


def _create_log_spaced_integers(start: int, stop: int) -> Int[np.ndarray, " N"]:
    return np.unique(np.geomspace(start, stop, _CURVE_POINT_COUNT).round().astype(int))


def _create_popularity_curve(sorted_counts: Int[np.ndarray, " V"]) -> Curve:
    ranks = _create_log_spaced_integers(1, len(sorted_counts))
    return Curve(x=ranks.tolist(), y=sorted_counts[ranks - 1].tolist())


def _create_length_curve(sequences: EventSequences) -> Curve:
    lengths = sequences.lengths
    thresholds = _create_log_spaced_integers(lengths.min(), lengths.max() + 1)
    return Curve(x=thresholds.tolist(), y=[int((lengths >= threshold).sum()) for threshold in thresholds])


def _create_volume_curve(timestamps_us: Int[np.ndarray, " E"]) -> Curve:
    first_time = timestamps_us.min()
    event_counts, bin_edges = np.histogram(timestamps_us - first_time, _CURVE_POINT_COUNT)
    return Curve(x=[format_iso_timestamp(first_time + int(edge)) for edge in bin_edges[:-1]], y=event_counts.tolist())


def _count_duplicates(interactions: IndexedInteractions) -> int:
    """Counts the events that repeat an item and a type within one basket."""
    user_indices, _ = interactions.sequences.get_flat_indices()
    basket_numbers = np.cumsum(interactions.basket_starts)
    table = pl.DataFrame({"user": user_indices, "item": interactions.sequences.item_indices, "time": basket_numbers})
    if (type_indices := interactions.sequences.type_indices) is not None:
        table = table.with_columns(event_type=type_indices)
    return len(table) - len(drop_duplicates(table))


def _summarize_given_split(split_lengths: Int[np.ndarray, "3 U"], overlap: SplitOverlap) -> GivenSplitStatistics:
    return GivenSplitStatistics(
        events=dict(zip(SPLITS, split_lengths.sum(axis=1).tolist(), strict=True)),
        users=dict(zip(SPLITS, np.count_nonzero(split_lengths, axis=1).tolist(), strict=True)),
        overlap=asdict(overlap),
    )


def _measure_built_in_splits(
    interactions: IndexedInteractions, has_times: bool, config: DataConfig
) -> dict[str, SplitStatistics]:
    """Returns the statistics of each split that is possible. An impossible one is a finding, not an error."""
    sequences, splits = interactions.sequences, {}
    with contextlib.suppress(JaxrecError):
        splits["leave_one_out"] = _measure_split(interactions, compute_leave_one_out_lengths(sequences), has_times)
    with contextlib.suppress(JaxrecError):
        assignment = TimeSplitter(config.validation_from, config.test_from).split_timestamps(sequences.timestamps_us)
        basket_counts = np.add.reduceat(interactions.basket_starts, sequences.start_offsets, dtype=np.int64)
        splits["time"] = _measure_split(
            interactions, assignment.compute_split_lengths(sequences), has_times, is_testable=basket_counts > 1
        )
    return splits


def _measure_split(
    interactions: IndexedInteractions,
    split_lengths: Int[np.ndarray, "3 U"],
    has_times: bool,
    is_testable: Bool[np.ndarray, " U"] | bool = True,
) -> SplitStatistics:
    """Describes the last test target of each user in `is_testable`. Raises a JaxrecError if there is none."""
    sequences, item_indices = interactions.sequences, interactions.sequences.item_indices
    train_lengths, _, test_lengths = split_lengths
    train = replace(sequences, end_offsets=sequences.start_offsets + train_lengths)
    last_offsets = find_preceding_offsets(sequences.get_target_indices()[1], sequences.end_offsets)
    is_tested = (last_offsets >= sequences.end_offsets - test_lengths) & (last_offsets > sequences.start_offsets)
    target_offsets = last_offsets[is_tested & is_testable]
    if not len(target_offsets) or not train_lengths.any():
        raise JaxrecError("The split has no training event, or no test user with an earlier event.")
    training_counts = train.count_events_by_item(len(interactions.item_ids))
    statistics = SplitStatistics(
        test_users=len(target_offsets),
        cold_targets=float(np.mean(training_counts[item_indices[target_offsets]] == 0)),
        same_as_previous=float(np.mean(item_indices[target_offsets] == item_indices[target_offsets - 1])),
        tied_targets=float(np.mean(~interactions.basket_starts[target_offsets])),
    )
    if has_times:
        _, train_event_indices = train.get_flat_indices()
        train_times = np.sort(sequences.timestamps_us[train_event_indices])
        earlier_event_counts = np.searchsorted(train_times, sequences.timestamps_us[target_offsets], side="right")
        statistics["train_after_target"] = float(1 - earlier_event_counts.mean() / len(train_times))
    return statistics
