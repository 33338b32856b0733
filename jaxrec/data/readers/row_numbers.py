"""Row numbers, by which messages refer to a row of a file or of one of several part files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from jaxrec.common.errors import JaxrecError

ROW = "\0row"  # a column of row numbers, under a name that no file has
_FILE_STRIDE = 2**32

CellLocator = Callable[[int], str]  # maps an index of a column to the cell's location, for error messages


def offset_row_numbers(table: pl.DataFrame, file_index: int) -> pl.DataFrame:
    """Returns `table` with ROW set to `file_index * 2**32 + ROW`, which increases across part files."""
    return table.with_columns(pl.col(ROW).cast(pl.Int64) + file_index * _FILE_STRIDE)


def get_file_indices(row_numbers: pl.Series) -> pl.Series:
    """Returns `row_numbers // 2**32`, the file index of each result of `offset_row_numbers`."""
    return row_numbers // _FILE_STRIDE


@dataclass(frozen=True)
class RowLocator:
    """Maps the indices of a table to locations in the input."""

    source: str  # the table's name in error messages
    row_numbers: pl.Series  # the table's ROW column
    file_names: Sequence[str] = ()

    def format_row(self, index: int) -> str:
        """Returns `row 7`, or `row 7 of part-1.csv` if there are several files."""
        file_index, row_number = divmod(self.row_numbers[index], _FILE_STRIDE)
        return f"row {row_number} of {self.file_names[file_index]}" if len(self.file_names) > 1 else f"row {row_number}"

    def bind_column(self, name: str) -> CellLocator:
        """Returns a function that formats the location of a cell of the column `name`."""
        return lambda index: f"{self.source}, {self.format_row(index)}, column {name!r}"


def reject_values(is_invalid: pl.Series, values: pl.Series, locate_cell: CellLocator, reason: str) -> None:
    """Raises `JaxrecError` with the location, the value and `reason` for the first value that `is_invalid` marks."""
    if is_invalid.any():
        index = is_invalid.arg_true()[0]
        raise JaxrecError(f"{locate_cell(index)}: {str(values[index])[:80]!r} {reason}.")


def reject_nulls(values: pl.Series, locate_cell: CellLocator, value_name: str) -> None:
    """Raises `JaxrecError` with the location of the first null in `values`."""
    if values.has_nulls():
        raise JaxrecError(f"{locate_cell(values.is_null().arg_true()[0])}: the {value_name} is missing.")
