"""Event filters. Each keeps all columns and the row order, and counts the dropped events in a note."""

import functools

import numpy as np
import polars as pl
from jaxtyping import Bool

from jaxrec.common.errors import JaxrecError
from jaxrec.data.event_types import resolve_event_types
from jaxrec.data.interactions import Interactions, format_iso_timestamp, list_event_keys
from jaxrec.data.options import DataConfig
from jaxrec.data.outliers import find_time_outliers
from jaxrec.data.readers.timestamps import parse_time

_MAX_LISTED_OUTLIER_COUNT = 10


def filter_interactions(interactions: Interactions, config: DataConfig) -> Interactions:
    """Applies the filters for training: outliers, event types, dates, ratings, duplicates, minimum counts and repeats.

    With the default `config`, a given split is not filtered.

    Raises:
        JaxrecError: If a filter requires a column that the events lack, or no event remains.
    """
    if _should_drop(config.time_outliers, interactions, config) and interactions.has_times:
        interactions = drop_time_outliers(interactions, find_time_outliers(interactions.events["time"].to_numpy()))
    interactions = resolve_event_types(interactions, config)
    interactions = filter_by_date_range(interactions, config)
    interactions = filter_ratings_and_duplicates(interactions, config)
    interactions = _apply_min_count_filter(interactions, config)
    if config.repeats == "drop":
        interactions = drop_repeats(interactions)
    if interactions.events.is_empty():
        raise JaxrecError(f"No event is left after filtering. {' '.join(interactions.notes)}")
    return interactions


def filter_ratings_and_duplicates(interactions: Interactions, config: DataConfig) -> Interactions:
    """Applies `data.min_rating` and `data.duplicates`, the filters that training and serving share."""
    if config.min_rating is not None:
        if "rating" not in interactions.events.columns:
            raise JaxrecError("data.min_rating is set, but this data has no ratings.")
        remaining = interactions.events.filter(pl.col("rating") >= config.min_rating)
        interactions = interactions.replace_events(
            remaining, f"events rated under {config.min_rating:g} (data.min_rating)"
        )
    if _should_drop(config.duplicates, interactions, config) and interactions.sort_columns:
        *keys, last_key = list_event_keys(interactions.events)
        description = f"rows that repeat a {', '.join(keys)} and {last_key} (data.duplicates)"
        interactions = interactions.replace_events(drop_duplicates(interactions.events), description)
    return interactions


def drop_duplicates(events: pl.DataFrame) -> pl.DataFrame:
    """Keeps the first of the rows with equal `user`, `item`, `event_type`, `time` and `order`."""
    # Hashes narrow the exact comparison to a few rows, which saves gigabytes on a large log.
    keys = list_event_keys(events)
    hashes = events.select(keys).hash_rows()
    sorted_hashes = hashes.sort()
    has_repeated_hash = hashes.is_in(sorted_hashes.filter(sorted_hashes == sorted_hashes.shift()).implode())
    duplicate_indices = (
        events.with_row_index("index").filter(has_repeated_hash).filter(~pl.struct(keys).is_first_distinct())["index"]
    )
    return (
        events.filter(~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(duplicate_indices.implode()))
        if len(duplicate_indices)
        else events
    )


@functools.lru_cache(maxsize=64)  # every request needs it
def parse_date_bound(bound: str, name: str) -> int:
    """Parses `data.since` or `data.before`. Four digits are a year, not a number of seconds."""
    return parse_time(f"{bound}-01-01" if len(bound) == 4 and bound.isdigit() else bound, f"data.{name}")


def filter_by_date_range(interactions: Interactions, config: DataConfig) -> Interactions:
    """Keeps the events at or after `config.since` and before `config.before`.

    Args:
        interactions: The events to filter.
        config: Supplies the bounds. A bound of None is not applied.

    Returns:
        The remaining events, with a note for each bound that dropped any.

    Raises:
        JaxrecError: If a bound is not a time, or is set for a log without times.
    """
    for name, bound, compare in ("since", config.since, pl.Expr.ge), ("before", config.before, pl.Expr.lt):
        if bound is not None:
            if not interactions.has_times:
                raise JaxrecError(f"data.{name} is set, but this data has no times.")
            remaining = interactions.events.filter(compare(pl.col("time"), parse_date_bound(bound, name)))
            interactions = interactions.replace_events(remaining, f"events that are not {name} {bound} (data.{name})")
    return interactions


def _should_drop(option: str, interactions: Interactions, config: DataConfig) -> bool:
    """Resolves `data.duplicates` or `data.time_outliers`. Serving input has no `split`, so `config` is checked too."""
    if option == "auto":
        return not (interactions.has_split or config.declares_given_split)
    return option == "drop"


def drop_time_outliers(interactions: Interactions, outlier_mask: Bool[np.ndarray, " E"]) -> Interactions:
    """Drops the events that `outlier_mask` marks, with a note that names their rows."""
    times, is_outlier = interactions.events["time"], pl.Series(outlier_mask)
    indices = is_outlier.arg_true()
    if indices.is_empty():
        return interactions
    format_row = interactions.format_row or (lambda index: f"event {index + 1}")
    rows = ", ".join(
        f"{format_row(index)} ({format_iso_timestamp(times[index])})" for index in indices[:_MAX_LISTED_OUTLIER_COUNT]
    )
    if len(indices) > _MAX_LISTED_OUTLIER_COUNT:
        rows += f" and {len(indices) - _MAX_LISTED_OUTLIER_COUNT:,} more"
    description = f"events whose times are far from all others (data.time_outliers): {rows}"
    return interactions.replace_events(interactions.events.filter(~is_outlier), description)


def drop_repeats(interactions: Interactions) -> Interactions:
    """Keeps each user's earliest target event with each item, and all other events, in their row order."""
    events = interactions.events.with_row_index("index").sort(*interactions.sort_columns, "index")
    is_kept = pl.struct("user", "item").is_first_distinct()
    if interactions.event_types is not None:
        is_target = pl.col("event_type").is_in(interactions.event_types.target_names)
        is_kept = pl.struct("user", "item", is_target).is_first_distinct() | ~is_target
    remaining = events.filter(is_kept).sort("index").drop("index")
    return interactions.replace_events(remaining, "events that repeat a user's earlier item (data.repeats)")


def _apply_min_count_filter(interactions: Interactions, config: DataConfig) -> Interactions:
    if config.min_user_events == config.min_item_events == 1:
        return interactions
    is_frequent_user = pl.len().over("user") >= config.min_user_events
    is_frequent_item = pl.len().over("item") >= config.min_item_events
    if config.min_count_form == "once":
        remaining = interactions.events.filter(is_frequent_user & is_frequent_item)
    else:
        previous_count, remaining = (
            len(interactions.events),
            interactions.events.filter(is_frequent_item).filter(is_frequent_user),
        )
        while config.min_count_form == "core" and len(remaining) < previous_count:
            previous_count, remaining = len(remaining), remaining.filter(is_frequent_item).filter(is_frequent_user)
    return interactions.replace_events(
        remaining, "events of rare users or items (data.min_user_events, data.min_item_events)"
    )
