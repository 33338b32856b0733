"""Missing values: null markers, and the rows that are dropped because they lack a required value."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.readers.row_numbers import ROW

# Alternative columns whose names match are listed first.
_NAME_HINTS = {
    "user": "user|session|visit|customer|client|cookie|device|mail",
    "item": "item|product|sku|code|title",
    "time": "date|time|[_ ]at$",
    "order": "order|seq|time",
}
_MAX_ALTERNATIVE_COUNT = 10


def replace_null_markers(values: pl.Series, null_values: Sequence[str]) -> pl.Series:
    """Returns `values` with null in place of each NaN, empty string and string in `null_values`."""
    if values.dtype.is_float():
        return values.fill_nan(None)
    if values.dtype in (pl.Categorical, pl.Enum):
        values = values.cast(pl.String).str.strip_chars()
    if values.dtype != pl.String:
        return values
    is_marker = values.is_in(["", *null_values])
    return values.set(is_marker, None) if is_marker.any() else values


@dataclass
class MissingValueFilter:
    """Drops incomplete rows from the blocks of one log, and accumulates their counts."""

    null_values: Sequence[str]
    row_count: int = 0
    dropped_count: int = 0
    # Keyed by (role, column): the rows in which the column is null.
    missing_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    # Keyed by (role, column), then by another column: how many of those rows have a value in the other column.
    alternative_counts: dict[tuple[str, str], Counter[str]] = field(default_factory=dict)

    def drop_rows(self, table: pl.DataFrame, required_roles: Mapping[str, str]) -> pl.DataFrame:
        """Drops the rows of one block that have a null in a required column.

        Args:
            table: The block. Null markers in its required columns must already be null.
            required_roles: The role of each required column, by column name.

        Returns:
            The complete rows.
        """
        self.row_count += len(table)
        for name, role in required_roles.items():
            if not table[name].has_nulls():
                continue
            incomplete = table.filter(table[name].is_null()).drop(ROW, *required_roles)
            self.missing_counts[role, name] += table[name].null_count()
            counts = self.alternative_counts.setdefault((role, name), Counter())
            for column in incomplete:
                # A column of type Null was not read, so it may have a value in every row.
                is_unread = column.dtype == pl.Null
                counts[column.name] += (
                    len(column) if is_unread else replace_null_markers(column, self.null_values).count()
                )
        complete = table.drop_nulls(list(required_roles))
        self.dropped_count += len(table) - len(complete)
        return complete

    def summarize_drops(self, source: str) -> tuple[str, ...]:
        """Reports the rows dropped from all blocks.

        Args:
            source: The log's name in error messages.

        Returns:
            One note, or none if no row was dropped.

        Raises:
            JaxrecError: If over half of the rows were dropped.
        """
        if not self.dropped_count:
            return ()
        counts = ", ".join(
            f"{count:,} with no {role} in {name!r}" for (role, name), count in self.missing_counts.most_common()
        )
        if self.dropped_count <= self.row_count / 2:
            return (f"Dropped {self.dropped_count:,} rows with a missing value (data.null_values): {counts}.",)

        (role, name), missing_count = self.missing_counts.most_common(1)[0]
        alternatives = [
            other for other, count in self.alternative_counts[role, name].items() if count > missing_count / 2
        ]
        alternatives.sort(key=lambda other: not re.search(_NAME_HINTS[role], other, re.IGNORECASE))
        if alternatives:
            remedy = f"Set data.{role}_column to another column: {alternatives[:_MAX_ALTERNATIVE_COUNT]}"
        else:
            remedy = "No other column has values in those rows. Remove them from the log"
        raise JaxrecError(
            f"{source}: {self.dropped_count:,} of {self.row_count:,} rows, over half, have a missing value: {counts}. "
            f"{remedy}. If a marker such as NA is a real value, remove it from data.null_values."
        )
