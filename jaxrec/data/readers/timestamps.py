"""Parses timestamps to microseconds since 1970 in UTC, and parses numbers and order values."""

import re
from itertools import product
from typing import Any

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.readers.row_numbers import CellLocator, reject_values
from jaxrec.data.readers.time_patterns import parse_python_pattern
from jaxrec.data.time_encoding import DAY_US, SECOND_US

TIME_OF_DAY_REGEX = re.compile(r"\d\d?:\d\d")

_DATE_PATTERNS = [
    *(
        separator.join(order.split())
        for order in ("%Y %m %d", "%m %d %Y", "%d %m %Y", "%m %d %y", "%d %m %y", "%y %m %d")
        for separator in "-/."
    ),
    *("%d %B %Y", "%d-%B-%Y", "%d-%B-%y", "%B %d %Y", "%B %d, %Y", "%A, %d %B %Y", "%A, %B %d, %Y", "%m %d, %Y"),
]
_TIME_OF_DAY_PATTERNS = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"]
_DATE_SUFFIX_PATTERNS = ["", *map("".join, product(["T", " ", ", "], _TIME_OF_DAY_PATTERNS, ["", "%#z"]))]
# The year comes last in the output of `ctime` and of the Twitter and Foursquare APIs.
_YEAR_LAST_PATTERNS = ["%a %b %d %H:%M:%S %z %Y", "%a %b %e %H:%M:%S %Y"]
_PATTERNS_BY_DIGIT_COUNT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}

# The inferred unit of an epoch value is the first that gives a time before the year 5138.
_MICROSECONDS_PER_UNIT = {"s": SECOND_US, "ms": 1000, "us": 1, "ns": 0.001}
_MAX_TIMESTAMP_US = 10**17
_MIN_TIMESTAMP_US = -(3 * 10**16)  # the year 1019; an earlier time is a misparsed two-digit year
_EXCEL_SERIAL_RANGE = 32_874, 51_136  # the serial day numbers of 1990 to 2040
_EXCEL_UNIX_EPOCH = 25_569


def parse_times(
    values: pl.Series, locate_cell: CellLocator, time_format: str | None = None, dialect: str = "python"
) -> pl.Series:
    """Parses timestamps.

    Args:
        values: Dates, datetimes, numbers or strings, without nulls.
        locate_cell: Maps an index of `values` to its location, for error messages.
        time_format: The value of `data.time_format`. None infers one format for all values.
        dialect: The value of `data.time_format_dialect`.

    Returns:
        An Int64 series `time` of microseconds since 1970 in UTC.

    Raises:
        JaxrecError: If a value is not a timestamp, or the format is ambiguous.
    """
    if values.dtype in (pl.Date, pl.Datetime):
        times = values.dt.epoch("us")
    elif time_format and time_format not in (*_MICROSECONDS_PER_UNIT, "excel"):
        if "%" not in time_format:
            raise JaxrecError(f"data.time_format can't be {time_format!r}: use s, ms, us, ns, excel or a % pattern.")
        times = _parse_with_user_pattern(values, time_format, locate_cell, dialect)
    elif time_format or parse_numbers(values.head(1))[0] is not None:
        times = _parse_numeric_times(values, locate_cell, time_format)
    else:
        times = _parse_with_inferred_pattern(_strip_utc_suffix(values), locate_cell)
    is_invalid = ~times.is_between(_MIN_TIMESTAMP_US, _MAX_TIMESTAMP_US).fill_null(False)
    reject_values(
        is_invalid,
        values,
        locate_cell,
        "is not a time, or not written like the others. data.time_format can give the pattern",
    )
    return times.alias("time")


def parse_time_arguments(values: pl.Series, name: str) -> pl.Series:
    """Parses the timestamps of the option or argument `name`, to which `data.time_format` does not apply."""
    try:
        return parse_times(values, lambda _: name)
    except JaxrecError as error:
        raise JaxrecError(str(error).rsplit(". ", 1)[0] + ". Write an ISO date, such as 2024-06-01.") from None


def parse_time(value: Any, name: str) -> int:
    """Parses one timestamp as `parse_time_arguments` does, and returns microseconds since 1970 in UTC."""
    return parse_time_arguments(pl.Series([value]), name)[0]


def parse_numbers(values: pl.Series) -> pl.Series:
    """Parses numbers, with null for an invalid value. Integers stay integers, since floats would round nanoseconds."""
    if values.dtype.is_numeric():
        return values.fill_nan(None) if values.dtype.is_float() else values
    text = values.cast(pl.String)
    if not (integers := text.cast(pl.Int64, strict=False)).has_nulls():
        return integers
    has_digit_groups = text.str.contains(r"^\d{1,3}([,.' \u{a0}\u{202f}]\d{3}){2,}$")
    text = text.str.replace_all(r"\D", "").zip_with(has_digit_groups, text.str.replace(",", ".", literal=True))
    return text.cast(pl.Float64, strict=False).fill_nan(None)


def parse_order_values(
    values: pl.Series, locate_cell: CellLocator, time_format: str | None = None, dialect: str = "python"
) -> pl.Series:
    """Converts an order column to numbers that sort as its values do.

    Args:
        values: Numbers, dates or times of day, without nulls.
        locate_cell: Maps an index of `values` to its location, for error messages.
        time_format: A pattern for dates, as in `parse_times`.
        dialect: The value of `data.time_format_dialect`.

    Returns:
        An Int64 or Float64 series.

    Raises:
        JaxrecError: If a value is not of the same kind as the first.
    """
    if values.dtype in (pl.Time, pl.Duration):
        return values.cast(pl.Int64)
    if TIME_OF_DAY_REGEX.match(str(values[0])):
        return parse_times("1970-01-01 " + values.cast(pl.String), locate_cell)
    if values.dtype.is_temporal() or "%" in (time_format or "") or parse_numbers(values.head(1))[0] is None:
        return parse_times(values, locate_cell, time_format, dialect)
    numeric_values = parse_numbers(values)
    reject_values(
        numeric_values.is_null(), values, locate_cell, "is not a number, as the first value of data.order_column is"
    )
    if values.dtype == pl.String and numeric_values.dtype.is_float():
        # 1,024 or 1.024 among integers would sort before 999.
        is_ambiguous = values.str.contains(r"^[1-9]\d{0,2}[,.]\d{3}$")
        is_integer = values.str.contains(r"^\d{1,3}(([,.]\d{3}){2,})?$")
        if is_integer.any() and (is_integer | is_ambiguous).all():
            reject_values(
                is_ambiguous, values, locate_cell, "may have a thousands or a decimal separator. Export plain numbers"
            )
    return numeric_values.cast(pl.Int64 if numeric_values.dtype.is_integer() else pl.Float64)


def _parse_numeric_times(values: pl.Series, locate_cell: CellLocator, unit: str | None) -> pl.Series:
    numeric_values = parse_numbers(values)
    if numeric_values.has_nulls():
        return numeric_values.cast(pl.Int64, strict=False) * 0  # the caller reports the first null
    if values.dtype == pl.String and numeric_values.dtype.is_float():
        is_rounded = values.str.contains(r"^\d([.,]\d{0,7})?[eE]")
        reject_values(
            is_rounded, values, locate_cell, "has lost digits to scientific notation. Export the times with all digits"
        )
    if unit == "excel":
        return ((numeric_values - _EXCEL_UNIX_EPOCH) * (DAY_US // SECOND_US)).round().cast(
            pl.Int64, strict=False
        ) * SECOND_US
    if unit is None:
        if (dates := _parse_compact_dates(numeric_values, locate_cell)) is not None:
            return dates
        unit = _infer_epoch_unit(numeric_values, locate_cell)
    if unit == "ns":
        return numeric_values.cast(pl.Int64, strict=False) // 1000
    scale = int(_MICROSECONDS_PER_UNIT[unit])
    if numeric_values.dtype.is_float():
        return (numeric_values.cast(pl.Float64) * scale).round().cast(pl.Int64, strict=False)
    clip_limit = 2 * _MAX_TIMESTAMP_US // scale  # too late to be accepted, and too small to overflow
    return numeric_values.cast(pl.Int64, strict=False).clip(-clip_limit, clip_limit) * scale


def _parse_compact_dates(numeric_values: pl.Series, locate_cell: CellLocator) -> pl.Series | None:
    """Parses values such as 20210304, which as epoch seconds would be in 1970. Returns None for other numbers."""
    digits = f"{numeric_values[0]:.0f}"
    if len(digits) == 10 and digits.startswith("20"):  # %Y%m%d%H; as epoch seconds it would be after 2033
        numeric_values, digits = numeric_values * 100, digits + "00"
    if len(digits) in _PATTERNS_BY_DIGIT_COUNT and digits.startswith(("19", "20")):
        dates = _parse_with_polars_pattern(
            numeric_values.cast(pl.Int64, strict=False).cast(pl.String), _PATTERNS_BY_DIGIT_COUNT[len(digits)]
        )
        if dates.null_count() <= len(dates) // 2:
            return dates
    if (
        len(digits) in (7, 8)
        and digits[-4:-2] in ("19", "20")
        and (numeric_values % 10_000).is_between(1900, 2099).all()
    ):
        raise JaxrecError(f"{locate_cell(0)}: {digits} may be a date. Set data.time_format to %d%m%Y, %m%d%Y or s.")
    return None


def _infer_epoch_unit(numeric_values: pl.Series, locate_cell: CellLocator) -> str:
    if numeric_values.is_between(*_EXCEL_SERIAL_RANGE).all():
        raise JaxrecError(
            f"{locate_cell(0)}: {numeric_values[0]} could be a spreadsheet's day number, or seconds. "
            "Set data.time_format to excel or s."
        )
    magnitudes = numeric_values.cast(pl.Float64).abs()
    median_magnitude: Any = magnitudes.median()
    unit = next(
        (unit for unit, scale in _MICROSECONDS_PER_UNIT.items() if median_magnitude * scale < _MAX_TIMESTAMP_US), "ns"
    )
    if unit != "s":
        is_too_small = magnitudes * _MICROSECONDS_PER_UNIT[unit] < _MAX_TIMESTAMP_US / 1000
        reject_values(
            is_too_small,
            numeric_values,
            locate_cell,
            f"isn't in {unit} like the others. If it is, set data.time_format={unit}",
        )
    return unit


def _strip_utc_suffix(values: pl.Series) -> pl.Series:
    return values.cast(pl.String).str.strip_suffix(" UTC").str.strip_suffix(" GMT")


def _parse_with_user_pattern(values: pl.Series, pattern: str, locate_cell: CellLocator, dialect: str) -> pl.Series:
    """Applies `data.time_format`. A date-only pattern also accepts any time of day after the date."""
    if pattern in _DATE_PATTERNS:
        return _parse_with_date_pattern(_strip_utc_suffix(values), pattern)
    if dialect == "python" and "%Z" in pattern:
        text = values.cast(pl.String)
    else:
        text, pattern = _strip_utc_suffix(values), pattern.removesuffix(" UTC").removesuffix(" GMT")
    if dialect == "polars":
        return _parse_with_polars_pattern(text, pattern)
    try:
        return parse_python_pattern(text, pattern, locate_cell)
    except pl.exceptions.PolarsError as error:
        raise JaxrecError(f"data.time_format can't be {pattern!r}: {str(error).splitlines()[0]}") from None


def _parse_with_inferred_pattern(text: pl.Series, locate_cell: CellLocator) -> pl.Series:
    candidates = {
        date_pattern: _parse_with_date_pattern(text, date_pattern)
        for date_pattern in _DATE_PATTERNS
        if _find_full_pattern(text.head(1), date_pattern)
    }
    if not candidates:
        patterns = [
            pattern
            for pattern in _YEAR_LAST_PATTERNS
            if _parse_with_polars_pattern(text.head(1), pattern)[0] is not None
        ]
        candidates = {pattern: _parse_with_polars_pattern(text, pattern) for pattern in patterns}
    complete_candidates = {date_pattern: times for date_pattern, times in candidates.items() if not times.has_nulls()}
    if not complete_candidates:
        return min(candidates.values(), key=pl.Series.null_count, default=pl.Series([None] * len(text), dtype=pl.Int64))
    (date_pattern, times), *alternatives = complete_candidates.items()
    for other_pattern, other_times in alternatives:
        reject_values(
            times != other_times,
            text,
            locate_cell,
            f"can be read in two ways. Set data.time_format to {date_pattern} or {other_pattern}",
        )
    return times


def _parse_with_date_pattern(text: pl.Series, date_pattern: str) -> pl.Series:
    """Parses the values that match `date_pattern` with any suffix, and stops at the first that does not."""
    times = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    while len(unparsed_indices := times.is_null().arg_true()) and (
        pattern := _find_full_pattern(text.gather(unparsed_indices[:1]), date_pattern)
    ):
        times.scatter(unparsed_indices, _parse_with_polars_pattern(text.gather(unparsed_indices), pattern))
    return times


def _find_full_pattern(sample: pl.Series, date_pattern: str) -> str | None:
    # Only the patterns with the value's punctuation are tried, because each attempt has a fixed cost.
    value = sample[0] or ""
    if set(date_pattern) & set("-/.,") <= set(value):
        for suffix in _DATE_SUFFIX_PATTERNS:
            if (":" in suffix) == (":" in value) and _parse_with_polars_pattern(sample, date_pattern + suffix)[
                0
            ] is not None:
                return date_pattern + suffix
    return None


def _parse_with_polars_pattern(text: pl.Series, pattern: str) -> pl.Series:
    try:
        times = text.str.to_datetime(pattern, time_unit="us", strict=False, cache=False).dt.epoch("us")
    except pl.exceptions.PolarsError as error:
        raise JaxrecError(f"data.time_format can't be {pattern!r}: {str(error).splitlines()[0]}") from None
    return times.set(times < _MIN_TIMESTAMP_US, None)
