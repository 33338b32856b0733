"""Time columns: a date and a time of day in separate columns, and columns that may be an undeclared time."""

import re
from collections.abc import Sequence

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.roles import normalize_name
from jaxrec.data.readers.row_numbers import RowLocator
from jaxrec.data.readers.timestamps import TIME_OF_DAY_REGEX, parse_times
from jaxrec.data.time_encoding import DAY_US

TIME_NAME_REGEX = re.compile(r"date|time|[_ ]at$", re.IGNORECASE)
TIMESTAMP_REGEX = re.compile(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{2,4}\b|1\d{9}(\d{3})?(\.\d+)?$")
_DATE_ONLY_PATTERN = r"^(\d{8}|[^:]*[-/ ][^:]*|\d+\.\d+\.\d+)$"


def list_paired_columns(names: Sequence[str], time_column: str) -> list[str]:
    """Returns the names that differ from `time_column` by `date` and `time`, as `order_date` from `order_time`."""
    paired_names = (
        _find_paired_column(names, time_column, "date", "time"),
        _find_paired_column(names, time_column, "time", "date"),
    )
    return [name for name in paired_names if name]


def list_required_time_columns(table: pl.DataFrame, time_column: str) -> list[str]:
    """Returns the columns in which a null means that the row has no timestamp."""
    date_column, time_of_day_column = _find_date_and_time_columns(table, time_column)
    has_nulls = bool(time_of_day_column) and (table[date_column].has_nulls() or table[time_of_day_column].has_nulls())
    if has_nulls and table[date_column].cast(pl.String).str.contains(_DATE_ONLY_PATTERN).all():
        return [date_column, time_of_day_column]
    return [time_column]


def parse_time_columns(
    table: pl.DataFrame, time_column: str, locator: RowLocator, config: DataConfig
) -> tuple[pl.Series, str]:
    """Parses `time_column`, combined with its paired column if one holds dates and the other the times of day.

    Returns:
        Microseconds since 1970 in UTC, and the name of the paired column, or an empty string if none was used.
    """
    date_column, time_of_day_column = _find_date_and_time_columns(table, time_column)
    timestamps_us = parse_times(
        table[date_column], locator.bind_column(date_column), config.time_format, config.time_format_dialect
    )
    if not time_of_day_column or (timestamps_us % DAY_US != 0).any():
        return timestamps_us, ""
    values, locate_cell = table[time_of_day_column], locator.bind_column(time_of_day_column)
    if TIME_OF_DAY_REGEX.match(_get_first_value(values)):
        timestamps_us += parse_times("1970-01-01 " + values.cast(pl.String), locate_cell)
    else:
        timestamps_us = parse_times(values, locate_cell)
    return timestamps_us, date_column if time_of_day_column == time_column else time_of_day_column


def reject_undeclared_times(unused_columns: pl.DataFrame, source: str) -> None:
    """Raises `JaxrecError` if a column's name or first value suggests timestamps, which row order would ignore."""
    for column in unused_columns:
        if TIME_NAME_REGEX.search(column.name) or TIMESTAMP_REGEX.match(str(column[0])):
            raise create_undeclared_time_error(column.name, source)


def create_undeclared_time_error(name: str, source: str) -> JaxrecError:
    """Returns the error that asks whether the column `name` of `source` is the time column."""
    return JaxrecError(
        f"{source}: column {name!r} may hold the events' times. If so, set data.time_column to it. "
        "If the log has none, set data.time_column to an empty string."
    )


def _find_paired_column(names: Sequence[str], name: str, old_word: str, new_word: str) -> str:
    """Returns the one of `names` that is `name` with `old_word` replaced by `new_word`, or an empty string."""
    expected_name = normalize_name(name).replace(old_word, new_word)
    return next((other for other in names if other != name and normalize_name(other) == expected_name), "")


def _get_first_value(column: pl.Series) -> str:
    return str(next(iter(column.drop_nulls().head(1)), ""))


def _find_date_and_time_columns(table: pl.DataFrame, name: str) -> tuple[str, str]:
    """Returns the date column, and the column that refines it or an empty string: `order_date` and `order_time`."""
    if TIME_OF_DAY_REGEX.match(_get_first_value(table[name])):
        return _find_paired_column(table.columns, name, "time", "date") or name, name
    paired_name = _find_paired_column(table.columns, name, "date", "time")
    first_value = _get_first_value(table[paired_name]) if paired_name else ""
    return name, paired_name if TIME_OF_DAY_REGEX.match(first_value) or TIMESTAMP_REGEX.match(first_value) else ""
