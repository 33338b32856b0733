"""Reads every column of a table that is not a log, from files or from a frame."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.readers import limits
from jaxrec.data.readers.blocks import is_parquet_file, is_text_file, read_first_lines, read_text_blocks
from jaxrec.data.readers.delimited import StrictParseError
from jaxrec.data.readers.files import list_input_files, select_nonblank_files, translate_read_errors
from jaxrec.data.readers.format_detection import detect_table_format
from jaxrec.data.readers.json_lines import parse_record
from jaxrec.data.readers.lines import read_line_blocks
from jaxrec.data.readers.part_files import add_partition_columns
from jaxrec.data.readers.row_numbers import ROW

UNNAMED_PREFIX = "Unnamed: "  # followed by the index of a column with no name, as in pandas
_MAX_KEY_COUNT = 200  # an object may have free-form keys, each of which would become a nearly empty column


def read_table(
    path: Path, has_id_column: Callable[[list[str]], bool], column_names: tuple[str, ...] = ()
) -> pl.DataFrame:
    """Reads delimited text, JSON lines or Parquet.

    Args:
        path: A file, or a directory or glob of part files.
        has_id_column: Returns whether the cells of a line are the header.
        column_names: The names for a file with no header.

    Returns:
        Columns of scalars or of lists of scalars. The fields of a struct have dotted names.

    Raises:
        JaxrecError: If a file is unreadable, or all are empty.
    """
    tables = []
    for file in select_nonblank_files(list_input_files(path)):
        with translate_read_errors(file):
            table = _read_file(file, has_id_column, column_names)
        tables.append(add_partition_columns(table, [name for name in file.parent.parts if name not in path.parts]))
    if not tables:
        raise JaxrecError(f"{path.name} is empty.")
    with translate_read_errors(path):
        return _concatenate_tables(tables)


def convert_table(frame: Any) -> pl.DataFrame:
    """Converts a pandas frame, a Polars frame or a dictionary of columns to the form that `read_table` returns."""
    if isinstance(frame, pl.LazyFrame | pl.DataFrame):
        return _flatten_columns(frame.lazy().collect())
    if hasattr(frame, "iloc"):
        if not frame.columns.is_unique:
            raise JaxrecError(f"A table has two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
        frame = frame.reset_index(drop=not set(filter(None, frame.index.names)) - set(frame.columns))
        frame = {name: _convert_pandas_column(frame[name]) for name in frame}
    if not isinstance(frame, Mapping):
        raise JaxrecError(
            f"A table must be a path, a data frame or a dictionary of columns, not {type(frame).__name__}."
        )
    for name, values in frame.items():
        if isinstance(values, str) or not isinstance(values, Sized):
            raise JaxrecError(
                f"The column {name!r} of a table must be a list with a value for each row, not {values!r}."
            )
    lengths = {name: len(values) for name, values in frame.items()}
    if len(set(lengths.values())) > 1:
        raise JaxrecError(f"The columns of a table must have equal lengths, not {lengths}.")
    columns = []
    for name, values in frame.items():
        if isinstance(values, np.ndarray) and values.dtype.kind == "M":  # Polars has no unit of seconds
            columns.append(pl.Series(str(name), values.astype("datetime64[us]")))
        elif isinstance(values, pl.Series) or (isinstance(values, np.ndarray) and values.dtype != object):
            columns.append(pl.Series(str(name), values))
        else:
            columns += _convert_values(str(name), list(values))
    return _flatten_columns(pl.DataFrame(columns))


def _convert_pandas_column(column: Any) -> Any:
    if isinstance(column.dtype, np.dtype) and column.dtype != object:
        return column.to_numpy()
    return column.astype(object).where(column.notna(), None).tolist()


def _read_file(path: Path, has_id_column: Callable[[list[str]], bool], column_names: tuple[str, ...]) -> pl.DataFrame:
    if is_parquet_file(path):
        scan = pl.scan_parquet(path, glob=False)
        limits.check_parquet_size(path, scan.select(pl.len()).collect().item())
        return _flatten_columns(scan.collect())
    if not is_text_file(path):
        raise JaxrecError(f"{path.name} is a pickle, which is never loaded. Save the table as Parquet or CSV.")
    file_format = detect_table_format(read_first_lines(path), has_id_column, column_names, path.name)
    if file_format.name == "jsonl":
        return _concatenate_tables(list(_read_json_blocks(path)))
    try:
        table = pl.concat(read_text_blocks(path, file_format, is_strict=True))
    except StrictParseError:
        table = pl.concat(read_text_blocks(path, file_format, is_strict=False))
    return _flatten_columns(table.drop(ROW))


def _read_json_blocks(path: Path) -> Iterator[pl.DataFrame]:
    for block in read_line_blocks(path):
        records = [parse_record(line, path, row_number) for row_number, line in block.iter_rows()]
        yield pl.DataFrame(_convert_records("", records))


def _concatenate_tables(tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenates tables. A column that holds lists in one of them holds lists in the result."""
    list_names = {name for table in tables for name, dtype in table.schema.items() if dtype == pl.List}
    return pl.concat(
        (
            table.with_columns(
                pl.concat_list(name) for name, dtype in table.schema.items() if name in list_names and dtype != pl.List
            )
            for table in tables
        ),
        how="diagonal_relaxed",
    )


def _convert_records(prefix: str, records: Sequence[Mapping]) -> list[pl.Series]:
    key_counts = Counter(key for record in records for key in record)
    return [
        column
        for key, _ in key_counts.most_common(_MAX_KEY_COUNT if prefix else None)
        for column in _convert_values(f"{prefix}{key}", [record.get(key) for record in records])
    ]


def _convert_values(name: str, values: Sequence[Any]) -> list[pl.Series]:
    """Converts Python objects, whose types may be mixed, to columns of strings, lists of strings or lists of floats."""
    if any(isinstance(value, dict) for value in values):
        return _convert_records(f"{name}.", [value if isinstance(value, dict) else {} for value in values])
    if not any(isinstance(value, list | tuple | set | np.ndarray) for value in values):
        return [pl.Series(name, [None if value is None else str(value) for value in values], pl.String)]
    lists = [_list_leaves(value) for value in values]
    if all(isinstance(leaf, float | np.floating) for leaves in lists for leaf in leaves):
        return [pl.Series(name, [[float(leaf) for leaf in leaves] for leaves in lists], pl.List(pl.Float64))]
    return [pl.Series(name, [[str(leaf) for leaf in leaves] for leaves in lists], pl.List(pl.String))]


def _list_leaves(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict | set):
        value = list(value.values()) if isinstance(value, dict) else sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [leaf for element in value for leaf in _list_leaves(element)]
    return [] if value is None else [value]


def _flatten_columns(table: pl.DataFrame) -> pl.DataFrame:
    table = table.rename(
        {name: f"{UNNAMED_PREFIX}{index}" for index, name in enumerate(table.columns) if not name.strip()}
    )
    return pl.DataFrame([flat_column for column in table for flat_column in _flatten_column(column)])


def _flatten_column(column: pl.Series) -> list[pl.Series]:
    if column.dtype == pl.Struct:
        fields = (field.alias(f"{column.name}.{field.name}") for field in column.struct.unnest())
        return [flat_column for field in fields for flat_column in _flatten_column(field)]
    if column.dtype == pl.Array:
        return _flatten_column(column.arr.to_list())
    if column.dtype == pl.Object or (isinstance(column.dtype, pl.List) and column.dtype.inner.is_nested()):
        return _convert_values(column.name, column.to_list())
    return [column]
