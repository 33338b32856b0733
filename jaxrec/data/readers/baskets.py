"""Applies `data.basket_column`: a user's events with one basket id get equal `time` and `order` values."""

from dataclasses import replace

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.roles import choose_annotation_column
from jaxrec.data.readers.row_numbers import ROW
from jaxrec.data.time_encoding import DAY_US

_MAX_BASKET_DURATION_US = DAY_US
_MAX_ANOMALY_FRACTION = 0.05
_MAX_SERVING_ANOMALY_COUNT = 10  # a request may have too few baskets for a fraction to be meaningful


def apply_basket_column(
    interactions: Interactions, table: pl.DataFrame, config: DataConfig, source: str, *, for_training: bool
) -> Interactions:
    """Gives every event the minimum `time` and `order` of its basket.

    If the events have neither column, `order` is the basket's index by first appearance among the user's rows. An
    event without a basket id is a basket of its own.

    Args:
        interactions: The parsed rows of `table`.
        table: A result of `drop_incomplete_rows`.
        config: Supplies `data.basket_column` and `data.order_column`.
        source: The table's name in error messages.
        for_training: Whether an explicit `data.basket_column` must be present.

    Returns:
        The events in the same row order. The first note also describes the baskets.

    Raises:
        JaxrecError: If a column that was found by its name has ids that span long periods, or the order of the
            baskets is ambiguous.
    """
    column, is_explicit = choose_annotation_column("basket", table.drop(ROW).columns, config, source, for_training)
    if column is None or table[column].null_count() == len(table):
        return interactions

    # `first_row` identifies each basket by the index of its first event.
    events = interactions.events.with_columns(basket_id=table[column], row=pl.int_range(pl.len()))
    row = pl.col("row")
    # A cart id may be shared by the additions to a cart and by their later purchase.
    keys = ["user", "basket_id", "event_type"] if interactions.has_event_types else ["user", "basket_id"]
    events = events.with_columns(
        first_row=pl.when(pl.col("basket_id").is_null()).then(row).otherwise(row.min().over(keys))
    )
    basket_count = events["first_row"].n_unique()
    if basket_count == len(events):
        return interactions.extend_first_note(f"Every basket in {column!r} has one event (data.basket_column).")

    max_anomaly_count = 0 if for_training else _MAX_SERVING_ANOMALY_COUNT
    note = f"Took {basket_count:,} baskets from {column!r} (data.basket_column)"
    sort_columns = interactions.sort_columns
    if sort_columns:
        if interactions.has_times and not is_explicit:
            _validate_durations(events, column, source, max_anomaly_count)
        sort_keys = events.select(pl.col(sort_columns).min().over("first_row"))
        for name in sort_columns:
            moved_count = (sort_keys[name] != events[name]).sum()
            note += f"; moved {moved_count:,} events to their basket's first {name}"
    else:
        if config.order_column is None:
            _validate_row_order(events, column, source, max_anomaly_count)
        sort_keys = events.select(order=pl.col("first_row").rank("dense").over("user").cast(pl.Int64))
        note += ", ordered by their first rows"
    return replace(interactions, events=interactions.events.with_columns(sort_keys)).extend_first_note(f"{note}.")


def _is_frequent(is_anomaly: pl.Series, max_anomaly_count: int) -> bool:
    return int(is_anomaly.sum()) > max(max_anomaly_count, _MAX_ANOMALY_FRACTION * len(is_anomaly))


def _validate_durations(events: pl.DataFrame, column: str, source: str, max_anomaly_count: int) -> None:
    baskets = events.group_by("first_row").agg(
        pl.col("basket_id").first(), duration_us=pl.col("time").max() - pl.col("time").min(), event_count=pl.len()
    )
    baskets = baskets.filter(pl.col("event_count") > 1)
    is_long = baskets["duration_us"] > _MAX_BASKET_DURATION_US
    if _is_frequent(is_long, max_anomaly_count):
        basket_id, duration_us = baskets.sort("duration_us", "first_row").select("basket_id", "duration_us").row(-1)
        raise JaxrecError(
            f"{source}: column {column!r} is named like a basket id, but {is_long.sum():,} of its {len(baskets):,} "
            f"baskets with several events span over a day, such as {basket_id!r} ({duration_us / DAY_US:,.1f} days). "
            "If it is not a basket id, set data.basket_column to an empty string. To move each event to its basket's "
            f"first time anyway, set data.basket_column to {column!r}."
        )


def _validate_row_order(events: pl.DataFrame, column: str, source: str, max_anomaly_count: int) -> None:
    """Rejects baskets that are interleaved among a user's rows, or whose numeric ids contradict the row order."""
    is_run_start = pl.col("first_row").ne_missing(pl.col("first_row").shift().over("user"))
    runs = events.filter(is_run_start)
    is_interleaved = runs.group_by("first_row").len()["len"] > 1
    numeric_id = pl.col("basket_id").cast(pl.String).cast(pl.Float64, strict=False)
    is_descending = runs.select(numeric_id.diff().over("user") < 0).to_series().drop_nulls()
    if _is_frequent(is_interleaved, max_anomaly_count):
        reason = f"the rows of {is_interleaved.sum():,} baskets are interleaved with the same user's other baskets"
    elif _is_frequent(is_descending, max_anomaly_count):
        reason = f"{is_descending.sum():,} baskets have a lower id than the same user's preceding basket"
    else:
        return
    raise JaxrecError(
        f"{source} has no times, and the order of the baskets in {column!r} is ambiguous: {reason}. Set "
        f"data.order_column to a column that sorts them, such as {column!r} if its ids increase over time, or to an "
        "empty string to order them by their first rows. If the column is not a basket id, set data.basket_column to "
        "an empty string."
    )
