"""Reads delimited text, in which a quoted cell may contain delimiters and line breaks."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.readers.format_detection import FileFormat
from jaxrec.data.readers.lines import open_text
from jaxrec.data.readers.row_numbers import ROW

BLOCK_ROW_COUNT = 2**18
_LENIENT_BLOCK_ROW_COUNT = 100_000
# Overflow columns detect rows with too many cells, whose values would be assigned to the wrong columns.
_OVERFLOW_COLUMNS = ["\0overflow1", "\0overflow2"]


class StrictParseError(Exception):
    """The file has syntax that Polars does not support: padding around quotes, quotes inside a cell, or bare CRs."""


def read_strict_blocks(path: Path, file_format: FileFormat) -> Iterator[pl.DataFrame]:
    """Yields blocks of string columns from the Polars parser, or raises `StrictParseError`."""
    with open_text(path) as file:
        list(islice(file, file_format.skipped_line_count + 1))
        if file.newlines == "\r":  # type: ignore[attr-defined]
            raise StrictParseError
    try:
        table = pl.scan_csv(
            path,
            separator=file_format.delimiter,
            has_header=False,
            skip_lines=file_format.skipped_line_count,
            schema=_create_schema(file_format),
            missing_columns="insert",
            truncate_ragged_lines=True,
            raise_if_empty=False,
            glob=False,
        ).with_row_index(ROW, offset=file_format.skipped_line_count + 1)
        yield table.clear().collect().drop(_OVERFLOW_COLUMNS)
        for block in table.collect_batches(chunk_size=BLOCK_ROW_COUNT):
            if any(block.select(pl.exclude(ROW).str.contains('"', literal=True).any()).row(0)):
                raise StrictParseError
            yield _validate_rows(block, path, file_format)
    except pl.exceptions.PolarsError:
        raise StrictParseError from None


def read_lenient_blocks(path: Path, file_format: FileFormat) -> Iterator[pl.DataFrame]:
    """Yields blocks of string columns from Python's slower parser, which tolerates irregular quoting."""
    schema, first_row_number = _create_schema(file_format), file_format.skipped_line_count + 1
    with open_text(path) as file:
        rows = csv.reader(
            islice(file, file_format.skipped_line_count, None), delimiter=file_format.delimiter, skipinitialspace=True
        )
        while True:
            try:
                block = [(row + [""] * len(schema))[: len(schema)] for row in islice(rows, _LENIENT_BLOCK_ROW_COUNT)]
            except csv.Error as error:
                location = f"{path.name}, near row {file_format.skipped_line_count + rows.line_num}"
                raise JaxrecError(f"{location}: {error}. Is a quote left open above it?") from None
            yield _validate_rows(
                pl.DataFrame(block, schema, orient="row").with_row_index(ROW, offset=first_row_number),
                path,
                file_format,
            )
            if not block:
                return
            first_row_number += len(block)


def _create_schema(file_format: FileFormat) -> pl.Schema:
    return pl.Schema(dict.fromkeys([*file_format.distinct_columns, *_OVERFLOW_COLUMNS], pl.String))


def _validate_rows(table: pl.DataFrame, path: Path, file_format: FileFormat) -> pl.DataFrame:
    if len(ragged_rows := table.filter(pl.any_horizontal(pl.col(_OVERFLOW_COLUMNS).str.strip_chars() != ""))):
        raise file_format.create_cell_count_error(path.name, ragged_rows[ROW][0])
    table = table.drop(_OVERFLOW_COLUMNS)

    for column in table.drop(ROW):
        for index in column.str.contains("\n", literal=True).arg_true():
            if _contains_rows(column[index], file_format):
                location = f"{path.name}, row {table[ROW][index]}, column {column.name!r}"
                raise JaxrecError(f"{location}: a quote is left open, and hides the rows after it.")
    return table


def _contains_rows(cell: str, file_format: FileFormat) -> bool:
    """Returns whether `cell` consists of rows that an unclosed quote merged, judging by its delimiters per line."""
    _, *inner_counts, last_count = (line.count(file_format.delimiter) for line in cell.split("\n"))
    # Free text may have as many commas as a row on one or two lines, but it has no tabs.
    has_enough_lines = len(inner_counts) >= 3 or (
        file_format.delimiter == "\t" and (bool(inner_counts) or last_count > 0)
    )
    return has_enough_lines and all(count == len(file_format.columns) - 1 for count in inner_counts)
