"""Adds the events of a later log to a run's dataset. An event that the dataset already has is not added again."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.data.dataset import Dataset
from jaxrec.data.filters import drop_repeats, drop_time_outliers, filter_by_date_range, filter_ratings_and_duplicates
from jaxrec.data.id_map import IdMap
from jaxrec.data.indexing import IndexedInteractions, argsort_lexicographically, find_basket_starts
from jaxrec.data.interactions import EXTRA_PREFIX, Interactions, format_iso_timestamp
from jaxrec.data.options import DataConfig
from jaxrec.data.outliers import find_time_outliers
from jaxrec.data.sequences import TYPE_COLUMN, WEIGHT_COLUMN, EventSequences

_MIN_WHOLE_LOG_FRACTION = 0.5  # of the run's events, which a log without times must repeat to count as the whole log
_MAX_LATE_FRACTION = 0.2  # of the run's event count
_MIN_CHECKED_EVENT_COUNT = 100  # fewer events are no evidence of changed ids or times


@dataclass(frozen=True)
class MergedEvents:
    """A run's events together with new ones.

    Attributes:
        dataset: Every event is a training event. Earlier users and items keep their indices. Its notes describe how
            the new events were read.
        is_new: Whether the run did not have the event.
        is_untrained: Whether the event is new, or was in one of the run's held-out splits.
    """

    dataset: Dataset
    is_new: Bool[np.ndarray, " E"]
    is_untrained: Bool[np.ndarray, " E"]


def merge_events(dataset: Dataset, interactions: Interactions, config: DataConfig) -> MergedEvents:
    """Filters `interactions`, and adds those that `dataset` lacks.

    Args:
        dataset: The run's events.
        interactions: Only new events, or a log that overlaps the run's.
        config: The filters. `duplicates` and `time_outliers` must not depend on a given split.

    Raises:
        JaxrecError: If no event is new, or the columns, ids or times do not fit those of `dataset`.
    """
    _require_same_columns(dataset, interactions)
    _require_known_ids(dataset, interactions)
    if interactions.has_times and config.time_outliers != "keep":
        interactions = drop_time_outliers(interactions, _find_outliers(dataset, interactions.events["time"].to_numpy()))
    if dataset.metadata.event_types is not None:
        interactions = dataset.metadata.event_types.encode(interactions)
    interactions = filter_ratings_and_duplicates(filter_by_date_range(interactions, config), config)
    if interactions.has_order:  # of equal events, the last ones are the new ones
        interactions = replace(interactions, events=interactions.events.sort("order", maintain_order=True))
    interactions = _drop_rare_ids(dataset, _drop_known_events(dataset, interactions), config)
    if config.repeats == "drop":
        interactions = _drop_seen_items(dataset, drop_repeats(interactions))
    if interactions.events.is_empty():
        raise JaxrecError(f"The input has no new event, so nothing was written. {' '.join(interactions.notes[1:])}")
    if interactions.has_times:
        interactions = _check_late_events(dataset, interactions)

    indexed = IndexedInteractions.from_interactions(interactions)
    if dataset.metadata.ties_shuffled:
        indexed = indexed.shuffle_ties(config.seed)
    return _insert_events(dataset, indexed, interactions.notes)


def _require_same_columns(dataset: Dataset, interactions: Interactions) -> None:
    event_types, has_weights = dataset.metadata.event_types, EXTRA_PREFIX + WEIGHT_COLUMN in interactions.events.columns
    for description, field, run_has_column, input_has_column in (
        ("times", "data.time_column", dataset.metadata.has_times, interactions.has_times),
        ("an order of events", "data.order_column", dataset.metadata.has_order, interactions.has_order),
        ("event types", "data.event_type_column", event_types is not None, interactions.has_event_types),
        ("weights", "data.weight_column", dataset.events.weights is not None, has_weights),
    ):
        if run_has_column and not input_has_column:
            raise JaxrecError(f"The run's log had {description}, and the input does not. Set {field} to its column.")
        if input_has_column and not run_has_column:
            raise JaxrecError(
                f"The input has {description}, and the run's log did not. To ignore the column, set {field} to an "
                "empty string. To use it, train a new run."
            )


def _require_known_ids(dataset: Dataset, interactions: Interactions) -> None:
    users, items = interactions.events["user"], interactions.events["item"]
    if len(users) < _MIN_CHECKED_EVENT_COUNT or items.is_in(dataset.item_ids.implode()).any():
        return
    if not users.is_in(dataset.user_ids.implode()).any():
        raise JaxrecError(
            f"The run knows no user and no item of the input. The input has the user {users[0]!r} and the item "
            f"{items[0]!r}, and the run has the user {dataset.user_ids[0]!r} and the item {dataset.item_ids[0]!r}. "
            "Check data.user_column and data.item_column."
        )


def _find_outliers(dataset: Dataset, timestamps_us: Int[np.ndarray, " N"]) -> Bool[np.ndarray, " N"]:
    """Marks the timestamps that are outliers of the whole log. One within the run's period is never an outlier."""
    known_timestamps_us = dataset.events.timestamps_us
    is_outside = (timestamps_us < known_timestamps_us.min()) | (timestamps_us > known_timestamps_us.max())
    is_outlier = np.zeros(len(timestamps_us), bool)
    all_timestamps_us = np.concatenate([known_timestamps_us, timestamps_us[is_outside]])
    is_outlier[is_outside] = find_time_outliers(all_timestamps_us)[len(known_timestamps_us) :]
    return is_outlier


def _drop_known_events(dataset: Dataset, interactions: Interactions) -> Interactions:
    table, stored_events = interactions.events, dataset.events
    keys = _index_ids(dataset, table)
    if interactions.has_times:
        keys["time"] = table["time"].to_numpy()
    if interactions.has_event_types:
        keys["type"] = table[EXTRA_PREFIX + TYPE_COLUMN].to_numpy()
    is_known = _match_events(stored_events, keys)

    if not interactions.has_times and is_known.sum() < _MIN_WHOLE_LOG_FRACTION * len(stored_events.item_indices):
        # In later events alone, a known pair of user and item is a repeat, unless the last update added them all.
        lengths = np.bincount(keys["user"][keys["user"] >= 0], minlength=len(stored_events))
        last_events = replace(
            stored_events, start_offsets=np.maximum(stored_events.start_offsets, stored_events.end_offsets - lengths)
        )
        if not _match_events(last_events, keys).all():
            return interactions.add_note(
                "The input has no times and is not the whole log, so all of its events count as new."
            )
    return interactions.replace_events(table.filter(~is_known), "events that the run already has")


def _drop_seen_items(dataset: Dataset, interactions: Interactions) -> Interactions:
    """Drops the target events whose user has a target event with the same item in `dataset`."""
    table = interactions.events
    is_target = np.ones(len(table), bool)
    if interactions.event_types is not None:
        is_target = table["event_type"].is_in(interactions.event_types.target_names).to_numpy()
    is_seen = np.zeros(len(table), bool)
    is_seen[is_target] = _match_events(dataset.events.select_targets(), _index_ids(dataset, table.filter(is_target)))
    return interactions.replace_events(table.filter(~is_seen), "events that repeat an item of the run (data.repeats)")


def _index_ids(dataset: Dataset, table: pl.DataFrame) -> dict[str, Int[np.ndarray, " N"]]:
    """Returns each row's `user` and `item` index in `dataset`. An unknown user is -1, and an unknown item is 0."""
    return {
        "user": _find_offsets(table["user"], dataset.user_ids),
        "item": _find_offsets(table["item"], dataset.item_ids) + 1,
    }


def _find_offsets(values: pl.Series, ids: pl.Series) -> Int[np.ndarray, " N"]:
    """Returns the offset of each value in `ids`, or -1 if it is absent."""
    return values.cast(pl.Enum(ids), strict=False).to_physical().cast(pl.Int32).fill_null(-1).to_numpy()


def _match_events(stored_events: EventSequences, keys: dict[str, Int[np.ndarray, " N"]]) -> Bool[np.ndarray, " N"]:
    """Marks the rows of `keys` that are events of `stored_events`. If N of those have a key, its first N rows are."""
    user_indices, event_indices = stored_events.get_flat_indices()
    if "time" in keys and len(keys["time"]):
        is_in_period = stored_events.timestamps_us[event_indices] >= keys["time"].min()
        user_indices, event_indices = user_indices[is_in_period], event_indices[is_in_period]
    known_keys = {
        "user": user_indices,
        "item": stored_events.item_indices[event_indices],
        "time": stored_events.timestamps_us[event_indices],
    }
    if stored_events.type_indices is not None:
        known_keys["type"] = stored_events.type_indices[event_indices]
    columns = [np.concatenate([known_keys[name], values]) for name, values in keys.items()]

    # The sort is stable, so the known events come first in each group of equal keys.
    order = argsort_lexicographically(*columns)
    is_group_start = np.arange(len(order)) == 0
    for column in columns:
        is_group_start[1:] |= np.diff(column[order]) != 0
    group_indices = np.cumsum(is_group_start) - 1
    known_counts = np.bincount(group_indices, order < len(event_indices))
    is_matched = np.empty(len(order), bool)
    is_matched[order] = np.arange(len(order)) < (np.flatnonzero(is_group_start) + 2 * known_counts)[group_indices]
    return is_matched[len(event_indices) :]


def _drop_rare_ids(dataset: Dataset, interactions: Interactions, config: DataConfig) -> Interactions:
    """Applies the minimum counts to the users and items that the run does not have."""
    if config.min_user_events == config.min_item_events == 1:
        return interactions
    trained_item_ids = dataset.item_ids.filter(dataset.events.count_events_by_item(len(dataset.item_ids))[1:] > 0)
    has_user = pl.col("user").is_in(dataset.user_ids.implode()) | (pl.len().over("user") >= config.min_user_events)
    has_item = pl.col("item").is_in(trained_item_ids.implode()) | (pl.len().over("item") >= config.min_item_events)
    previous_count, remaining = len(interactions.events), interactions.events.filter(has_user & has_item)
    while config.min_count_form == "core" and len(remaining) < previous_count:
        previous_count, remaining = len(remaining), remaining.filter(has_user & has_item)
    return interactions.replace_events(
        remaining,
        "events of new users or items that are rare in the input (data.min_user_events, data.min_item_events)",
    )


def _check_late_events(dataset: Dataset, interactions: Interactions) -> Interactions:
    """Notes the new events before the run's last one. Rejects so many that they are probably its own, rewritten."""
    last_time_us = int(dataset.events.timestamps_us.max())
    late_count, last_time = int((interactions.events["time"] < last_time_us).sum()), format_iso_timestamp(last_time_us)
    if late_count > max(_MIN_CHECKED_EVENT_COUNT, _MAX_LATE_FRACTION * len(dataset.events.item_indices)):
        raise JaxrecError(
            f"{late_count:,} events of the input are earlier than the run's last event ({last_time}), and match none "
            "of its events. If ids, time zones or baskets are written differently now, they would be counted twice. "
            "Set data.since to read only later events, or train a new run."
        )
    if not late_count:
        return interactions
    return interactions.add_note(
        f"{late_count:,} new events are earlier than the run's last event ({last_time}). They are inserted in time "
        "order and trained on, but not scored."
    )


def _insert_events(dataset: Dataset, added: IndexedInteractions, notes: tuple[str, ...]) -> MergedEvents:
    stored_events, new, metadata = dataset.events, added.sequences, dataset.metadata
    user_ids = IdMap(dataset.user_ids).append(added.user_ids).ids
    item_ids = IdMap(dataset.item_ids).append(added.item_ids).ids
    user_indices = np.concatenate(
        [
            np.repeat(np.arange(len(stored_events)), stored_events.lengths),
            np.repeat(_find_offsets(added.user_ids, user_ids), new.lengths),
        ]
    )
    new_item_indices = _find_offsets(added.item_ids, item_ids)[new.item_indices - 1] + 1
    timestamps_us = np.concatenate([stored_events.timestamps_us, new.timestamps_us])
    order = argsort_lexicographically(user_indices, timestamps_us)
    events = EventSequences.from_lengths(
        np.concatenate([stored_events.item_indices, new_item_indices])[order],
        timestamps_us[order],
        np.bincount(user_indices),
        {name: np.concatenate([values, new.columns[name]])[order] for name, values in stored_events.columns.items()},
    )

    basket_keys = events.timestamps_us
    if metadata.has_order or not metadata.has_times:  # order values are not stored, so each basket stays as it is
        basket_keys = np.cumsum(np.concatenate([dataset.basket_starts, added.basket_starts]))[order]
    split_lengths = np.zeros((len(dataset.split_lengths), len(events)), dataset.split_lengths.dtype)
    split_lengths[0] = events.lengths
    metadata = replace(
        metadata, items=len(item_ids), split="none", notes=notes, split_overlap={}, build=None, builder_config=None
    )
    is_untrained = np.ones(len(order), bool)
    is_untrained[dataset.train.get_flat_indices()[1]] = False
    return MergedEvents(
        dataset=Dataset(user_ids, item_ids, events, split_lengths, metadata, find_basket_starts(events, [basket_keys])),
        is_new=order >= len(stored_events.item_indices),
        is_untrained=is_untrained[order],
    )
