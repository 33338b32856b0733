"""The `strptime` directives that Polars reads differently from Python: `%f` and `%Z`."""

import re
from datetime import UTC, datetime

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.readers.row_numbers import CellLocator
from jaxrec.data.time_encoding import SECOND_US

# Hours east of UTC. Abbreviations with several common meanings, such as CST, IST and BST, are absent.
_ZONE_OFFSETS = {
    **{"Z": 0, "UT": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
    **{"JST": 9, "KST": 9, "HKT": 8, "SGT": 8, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}


def parse_python_pattern(text: pl.Series, pattern: str, locate_cell: CellLocator) -> pl.Series:
    """Parses times with a pattern in which `%f` is a decimal fraction and `%Z` is a time zone to apply.

    Args:
        text: The times as strings.
        pattern: A `strptime` pattern.
        locate_cell: Maps an index of `text` to its location, for error messages.

    Returns:
        Microseconds since 1970 in UTC, with null for a value that does not match `pattern`.

    Raises:
        JaxrecError: If a time zone is unknown or ambiguous.
    """
    if "%Z" not in pattern:
        return _parse_fractional_times(text, pattern).dt.epoch("us")
    before_zone, _, after_zone = pattern.partition("%Z")
    suffix_regex = re.sub(r"%[#.:\d]*[A-Za-z]", r"\\S+", pl.escape_regex(after_zone))
    zone_regex = rf"([A-Za-z][A-Za-z_/-]*)({suffix_regex})$"
    zones = text.str.extract(zone_regex)
    local_times = _parse_fractional_times(text.str.replace(zone_regex, "${2}"), before_zone + after_zone)
    if re.search("%[#:]*z", pattern):  # a numeric offset takes precedence
        return local_times.dt.epoch("us")

    times = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    for zone in zones.drop_nulls().unique(maintain_order=True):
        indices = (zones == zone).arg_true()
        zone_times = _convert_to_utc(local_times.gather(indices), zone)
        if zone_times is None:
            raise JaxrecError(
                f"{locate_cell(indices[0])}: the time zone {zone!r} is unknown or ambiguous. Write it as a name "
                "such as America/Chicago, or as an offset such as -0600 with %z in data.time_format."
            )
        times.scatter(indices, zone_times)
    return times


def _convert_to_utc(local_times: pl.Series, zone: str) -> pl.Series | None:
    if zone.upper() in _ZONE_OFFSETS:
        return local_times.dt.epoch("us") - _ZONE_OFFSETS[zone.upper()] * 3600 * SECOND_US
    try:
        return local_times.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null").dt.epoch("us")
    except pl.exceptions.ComputeError:
        return None


def _parse_fractional_times(text: pl.Series, pattern: str) -> pl.Series:
    polars_pattern = pattern.replace(".%f", "%.f")
    if "%f" not in polars_pattern:
        return text.str.to_datetime(polars_pattern, time_unit="us", strict=False, cache=False)

    # Polars has no directive for a fraction of variable length that does not follow a period.
    def parse_value(value: str) -> datetime | None:
        try:
            time = datetime.strptime(value, pattern)
        except ValueError:
            return None
        return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time

    return pl.Series([parse_value(value) for value in text], dtype=pl.Datetime("us"))
