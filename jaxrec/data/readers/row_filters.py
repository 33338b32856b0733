"""Drops the rows of a table that are not events: empty rows, repeated headers and incomplete rows."""

import polars as pl

from jaxrec.data.options import DataConfig
from jaxrec.data.readers.missing_values import MissingValueFilter, replace_null_markers
from jaxrec.data.readers.roles import ANNOTATION_ROLES, choose_columns
from jaxrec.data.readers.row_numbers import ROW
from jaxrec.data.readers.time_columns import list_paired_columns, list_required_time_columns

_TEXT_TYPES = (pl.String, pl.Categorical, pl.Enum)


def drop_incomplete_rows(
    table: pl.DataFrame, config: DataConfig, source: str, missing_filter: MissingValueFilter
) -> pl.DataFrame:
    """Drops empty rows, repeated headers, and rows with no user, item, time or order.

    Args:
        table: A flat table with a ROW column. It may be one block of a log.
        config: Supplies the column names and null markers.
        source: The table's name in error messages.
        missing_filter: Counts the rows that are dropped for a missing value.

    Returns:
        The remaining rows, with whitespace stripped, and with null for each null marker in a column that has a role.
    """
    columns = choose_columns(table.drop(ROW).columns, config, source)
    table = table.with_columns(pl.col(pl.String).str.strip_prefix("\ufeff").str.strip_chars())
    table = _drop_empty_rows(_drop_repeated_headers(table, columns["user"], columns["item"]))

    used_names = set(columns.values())
    if "time" in columns:
        used_names.update(list_paired_columns(table.columns, columns["time"]))
    table = table.with_columns(replace_null_markers(table[name], config.null_values) for name in used_names)

    required_roles = {name: role for role, name in columns.items() if role not in ("rating", *ANNOTATION_ROLES)}
    if "time" in columns:
        required_roles |= dict.fromkeys(list_required_time_columns(table, columns["time"]), "time")
    return missing_filter.drop_rows(table, required_roles)


def _drop_repeated_headers(table: pl.DataFrame, user_column: str, item_column: str) -> pl.DataFrame:
    """Drops the header rows inside a concatenation of exports."""
    users, items = table[user_column], table[item_column]
    if users.dtype not in _TEXT_TYPES or items.dtype not in _TEXT_TYPES:
        return table
    is_header = users.cast(pl.String).eq_missing(user_column) & items.cast(pl.String).eq_missing(item_column)
    return table.filter(~is_header)


def _drop_empty_rows(table: pl.DataFrame) -> pl.DataFrame:
    is_blank = [
        pl.col(name).fill_null("") == "" if dtype == pl.String else pl.col(name).is_null()
        for name, dtype in table.drop(ROW).schema.items()
    ]
    return table.filter(~pl.all_horizontal(is_blank))
