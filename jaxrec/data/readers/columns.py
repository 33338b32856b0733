"""Converts the columns of a table to validated events."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.interactions import Interactions, format_iso_timestamp
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.baskets import apply_basket_column
from jaxrec.data.readers.event_type_column import apply_event_type_column
from jaxrec.data.readers.flattening import flatten_table, resolve_nested_columns
from jaxrec.data.readers.missing_values import MissingValueFilter
from jaxrec.data.readers.nested import list_nested_fields
from jaxrec.data.readers.roles import (
    choose_columns,
    get_leaf_name,
    normalize_name,
)
from jaxrec.data.readers.row_filters import drop_incomplete_rows
from jaxrec.data.readers.row_numbers import ROW, CellLocator, RowLocator, reject_nulls, reject_values
from jaxrec.data.readers.time_columns import parse_time_columns, reject_undeclared_times
from jaxrec.data.readers.timestamps import parse_numbers, parse_order_values
from jaxrec.data.readers.training_columns import disable_training_columns, find_training_columns, parse_training_columns
from jaxrec.data.time_encoding import DAY_US

_ORDER_NAME_REGEX = re.compile(
    r"(order|basket|visit|session|event|hit|purchase|transaction)(number|num|no|index|idx|rank|seq|sequence)"
    r"|seq(uence)?(number|num|no|index)?|order|position|step|timeframe"
)
_AMAZON_USER_PATTERN = r"^A[0-9A-Z]{9,}$"
_AMAZON_ITEM_PATTERN = r"^(B0[0-9A-Z]{8}|\d{9}[\dX])$"
_SWAP_CHECK_ROW_COUNT = 10_000


def parse_interactions(
    table: pl.DataFrame, config: DataConfig, source: str, file_names: Sequence[str] = (), *, for_training: bool = False
) -> Interactions:
    """Converts a table to interactions.

    Args:
        table: The cells under their column names, and optionally their row numbers under ROW. It may be nested.
        config: Supplies the column names, null markers and time format.
        source: The table's name in error messages.
        file_names: The names of the part files that the row numbers refer to.
        for_training: Whether to read `data.extra_columns` and the split column. Otherwise they are ignored.

    Returns:
        The events of the complete rows, with one note on the selected columns, and one on any dropped rows.

    Raises:
        JaxrecError: If the columns are ambiguous, a value is invalid, or over half of the rows are incomplete.
    """
    if ROW not in table.columns:
        table = table.with_row_index(ROW, offset=1)
    config = resolve_nested_columns(table.schema, config, source)
    flattening_config = config if for_training else disable_training_columns(config)
    table = flatten_table(table, list_nested_fields(table.schema), flattening_config, source)
    return parse_flat_table(table, config, source, file_names, for_training=for_training)[0]


def parse_flat_table(
    table: pl.DataFrame, config: DataConfig, source: str, file_names: Sequence[str], *, for_training: bool
) -> tuple[Interactions, RowLocator]:
    """Implements `parse_interactions` for a flat table with a ROW column, and also returns each event's location."""
    missing_filter = MissingValueFilter(config.null_values)
    table = drop_incomplete_rows(table, config, source, missing_filter)
    missing_notes = missing_filter.summarize_drops(source)
    interactions = parse_events(table, config, source, file_names)
    interactions = apply_event_type_column(interactions, table, config, source, for_training=for_training)
    interactions = apply_basket_column(interactions, table, config, source, for_training=for_training)
    locator, events = RowLocator(source, table[ROW], file_names), interactions.events
    if for_training:
        events = events.with_columns(parse_training_columns(table, config, locator))
    return replace(interactions, events=events, notes=(*interactions.notes, *missing_notes)), locator


def parse_events(table: pl.DataFrame, config: DataConfig, source: str, file_names: Sequence[str]) -> Interactions:
    """Parses the user, item, rating, time and order of each row of a result of `drop_incomplete_rows`.

    The arguments are those of `parse_interactions`.
    """
    columns = choose_columns(table.drop(ROW).columns, config, source)
    if table.is_empty():
        raise JaxrecError(f"{source} has column names but no events.")
    locator = RowLocator(source, table[ROW], file_names)

    events = {role: _parse_ids(table[columns[role]], locator.bind_column(columns[role])) for role in ("user", "item")}
    _reject_swapped_amazon_ids(events["user"], events["item"], source)
    if "rating" in columns:
        events["rating"] = _parse_ratings(table[columns["rating"]], locator.bind_column(columns["rating"]))

    unused_columns = table.drop({ROW, *columns.values(), *find_training_columns(table.columns, config)})
    undeclared_order = _find_undeclared_order_column(unused_columns.columns, config)
    roles = [role for role in ("user", "item", "order", "rating", "time") if role in columns]
    note = "Took " + ", ".join(f"{role} from {columns[role]!r}" for role in roles)
    if "time" in columns:
        events["time"], paired_column = parse_time_columns(table, columns["time"], locator, config)
        note += _describe_times(events["time"], paired_column, undeclared_order)
    else:
        if config.time_column is None:
            reject_undeclared_times(unused_columns, source)
        if undeclared_order:
            raise JaxrecError(
                f"{source} has no times, and column {undeclared_order!r} may give the order of a user's events. If so, "
                "set data.order_column to it. If the rows are in order, set data.order_column to an empty string."
            )
        note += ". There are no times." if "order" in columns else ". There are no times, so events are in row order."
    if "order" in columns:
        events["order"] = parse_order_values(
            table[columns["order"]],
            locator.bind_column(columns["order"]),
            time_format=None if "time" in columns else config.time_format,
            dialect=config.time_format_dialect,
        )
    id_dtypes = {role: table[columns[role]].dtype for role in ("user", "item")}
    return Interactions(pl.DataFrame(events), (note,), locator.format_row, id_dtypes)


def parse_float_ids(values: pl.Series, locate_cell: CellLocator) -> pl.Series:
    """Restores integer ids, which pandas converts to floats if one is missing. Raises `JaxrecError` if inexact."""
    max_exact_integer = 2**24 if values.dtype == pl.Float32 else 2**53
    is_invalid = (values != values.round()) | (values.abs() > max_exact_integer)
    reject_values(is_invalid, values, locate_cell, "is not an id")
    return values.cast(pl.Int64)


def _parse_ids(values: pl.Series, locate_cell: CellLocator) -> pl.Series:
    if values.dtype.is_float():
        values = parse_float_ids(values, locate_cell)
    return values if values.dtype == pl.String else values.cast(pl.String).str.strip_chars()


def _parse_ratings(values: pl.Series, locate_cell: CellLocator) -> pl.Series:
    reject_nulls(values, locate_cell, "rating")
    ratings = parse_numbers(values)
    reject_values(ratings.is_null(), values, locate_cell, "is not a number")
    return ratings


def _find_undeclared_order_column(names: Sequence[str], config: DataConfig) -> str | None:
    if config.order_column is not None:
        return None
    return next((name for name in names if _ORDER_NAME_REGEX.fullmatch(normalize_name(get_leaf_name(name)))), None)


def _describe_times(times: pl.Series, paired_column: str, undeclared_order: str | None) -> str:
    """Returns the end of the note on the selected columns, which follows the time column's name."""
    timestamps_us = times.to_numpy()
    text = f" and {paired_column!r}" if paired_column else ""
    text += (
        f", running from {format_iso_timestamp(timestamps_us.min())} to {format_iso_timestamp(timestamps_us.max())}."
    )
    if undeclared_order and not (timestamps_us % DAY_US).any():
        text += f" The times are whole days. If {undeclared_order!r} orders a day's events, set data.order_column."
    return text


def _reject_swapped_amazon_ids(users: pl.Series, items: pl.Series, source: str) -> None:
    users, items = users.head(_SWAP_CHECK_ROW_COUNT), items.head(_SWAP_CHECK_ROW_COUNT)
    # An ISBN has ten digits, as a customer id may, so all-digit user ids are not evidence of a swap.
    has_swap_evidence = users.str.starts_with("B0").any() or items.str.contains(_AMAZON_USER_PATTERN).all()
    are_users_item_ids = users.str.contains(_AMAZON_ITEM_PATTERN).all()
    if has_swap_evidence and are_users_item_ids and not items.str.contains(_AMAZON_ITEM_PATTERN).any():
        raise JaxrecError(
            f"{source}: the users, such as {users[0]!r}, are Amazon item ids, so the user and item columns look "
            "swapped. Check data.format, or data.user_column and data.item_column."
        )
