"""Reads text files that have one record per line, in blocks of lines."""

import gzip
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import polars as pl

from jaxrec.data.readers.format_detection import WHITESPACE, FileFormat
from jaxrec.data.readers.row_numbers import ROW

_BLOCK_BYTES = 2**24


def open_text(path: Path) -> IO[str]:
    """Opens a UTF-8 file, which may have a byte-order mark, and decompresses it if its suffix is `.gz`."""
    opener: Any = gzip.open if path.suffix == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


def read_line_blocks(path: Path, skipped_line_count: int = 0) -> Iterator[pl.DataFrame]:
    """Yields the non-empty lines after the first `skipped_line_count`, in tables with the columns ROW and `line`."""
    with open_text(path) as file:
        first_row_number = 1 + len(list(islice(file, skipped_line_count)))
        while True:
            lines = file.readlines(_BLOCK_BYTES)
            block = pl.DataFrame({"line": lines}, {"line": pl.String}).with_row_index(ROW, offset=first_row_number)
            yield block.with_columns(pl.col("line").str.strip_chars()).filter(pl.col("line") != "")
            if not lines:
                return
            first_row_number += len(lines)


def split_lines(block: pl.DataFrame, file_format: FileFormat, source: str) -> pl.DataFrame:
    """Splits a result of `read_line_blocks` into the columns of `file_format`, which has no quoting."""
    line = pl.col("line")
    cells = (
        line.str.extract_all(r"\S+") if file_format.delimiter == WHITESPACE else line.str.split(file_format.delimiter)
    )
    block = block.with_columns(cells)
    if file_format.name == "user_lines":
        return block.select(ROW, user=line.list.first(), item=line.list.slice(1)).explode("item")
    if len(ragged_rows := block.filter(line.list.len() != len(file_format.columns))):
        raise file_format.create_cell_count_error(source, ragged_rows[ROW][0])
    return block.select(
        ROW, *(line.list.get(index).alias(name) for index, name in enumerate(file_format.distinct_columns))
    )
