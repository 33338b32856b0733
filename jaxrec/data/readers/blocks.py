"""Selects the reader for a file format, which yields the file's cells in flat blocks."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.options import DataConfig
from jaxrec.data.readers import delimited, limits
from jaxrec.data.readers.flattening import flatten_table, resolve_nested_columns
from jaxrec.data.readers.format_detection import WHITESPACE, FileFormat, detect_format
from jaxrec.data.readers.json_lines import infer_json_schema, read_json_lines
from jaxrec.data.readers.lines import open_text, read_line_blocks, split_lines
from jaxrec.data.readers.nested import list_nested_fields
from jaxrec.data.readers.row_numbers import ROW
from jaxrec.data.readers.steam import parse_steam_reviews
from jaxrec.data.readers.temproxrec_pickle import read_temproxrec_pickle
from jaxrec.data.readers.training_columns import disable_training_columns

_PARQUET_MAGIC = b"PAR1"
_PICKLE_MAGIC = b"\x80"
_DETECTION_LINE_COUNT = 100
_DETECTION_CHARACTER_COUNT = 4096
_NESTED_BLOCK_ROW_COUNT = 2**13  # each row may expand to many events


@dataclass(frozen=True)
class BlockReader:
    read_blocks: Callable[[Path], Iterator[pl.DataFrame]]
    config: DataConfig  # names the columns of the blocks


def create_block_reader(
    files: Sequence[Path], config: DataConfig, *, is_strict: bool, first_day: str, for_training: bool
) -> BlockReader:
    """Returns a reader for the format of the first file.

    Args:
        files: The part files of one log.
        config: The options for reading.
        is_strict: Whether to use the Polars CSV parser, which may raise `StrictParseError`.
        first_day: The date of day 1, if the file is a TemProxRec pickle.
        for_training: Whether the blocks need the nested extra columns and split column.
    """
    magic = _read_magic(files[0])
    if magic.startswith(_PICKLE_MAGIC):
        return BlockReader(
            lambda path: iter([read_temproxrec_pickle(path, first_day).with_row_index(ROW, offset=1)]),
            replace(_reset_column_names(config), time_format="us"),
        )
    if magic == _PARQUET_MAGIC:
        config = resolve_nested_columns(pl.read_parquet_schema(files[0]), config, files[0].name)
        block_config = config if for_training else disable_training_columns(config)
        return BlockReader(lambda path: _read_parquet_blocks(path, block_config), config)

    file_format = _detect_file_format(files[0], config)
    if file_format.name == "jsonl":
        schema = infer_json_schema(files, config)
        config = resolve_nested_columns(schema, config, files[0].name)
        block_config = config if for_training else disable_training_columns(config)
        return BlockReader(lambda path: read_json_lines(path, schema, block_config), config)
    if file_format.name == "csv":  # each part has its own header
        return BlockReader(lambda path: read_text_blocks(path, _detect_file_format(path, config), is_strict), config)
    return BlockReader(lambda path: read_text_blocks(path, file_format, is_strict), _reset_column_names(config))


def is_text_file(path: Path) -> bool:
    """Returns whether a file is neither Parquet nor a pickle."""
    return not _read_magic(path).startswith((_PARQUET_MAGIC, _PICKLE_MAGIC))


def is_parquet_file(path: Path) -> bool:
    """Returns whether a file starts with Parquet's magic number."""
    return _read_magic(path) == _PARQUET_MAGIC


def is_blank_file(path: Path) -> bool:
    """Returns whether a file has no content, as a part file of an empty partition may."""
    if not is_text_file(path):
        return False
    with open_text(path) as file:
        return not file.read(_DETECTION_CHARACTER_COUNT).strip() and not file.read(1)


def validate_text_file(path: Path) -> None:
    """Raises `JaxrecError` if a text file is a JSON array or exceeds a size limit."""
    with open_text(path) as file:
        if re.match(r"\s*\[\s*[\[\]{]", file.read(_DETECTION_CHARACTER_COUNT)):
            raise JaxrecError(
                f"{path.name} is a JSON array, but JSON lines have one object per line. "
                f"Convert it with: jq -c '.[]' {path.name} > log.jsonl"
            )
    limits.check_text_size(path)


def _read_magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_PARQUET_MAGIC))


def _read_parquet_blocks(path: Path, config: DataConfig) -> Iterator[pl.DataFrame]:
    table = pl.scan_parquet(path, glob=False).with_row_index(ROW, offset=1)
    limits.check_parquet_size(path, table.select(pl.len()).collect().item())
    field_names = list_nested_fields(table.collect_schema())
    yield flatten_table(table.clear().collect(), field_names, config, path.name)
    event_count = 0
    for block in table.collect_batches(
        chunk_size=_NESTED_BLOCK_ROW_COUNT if field_names else delimited.BLOCK_ROW_COUNT
    ):
        block = flatten_table(block, field_names, config, path.name)
        event_count += len(block)
        limits.check_parquet_size(path, event_count)
        yield block


def read_first_lines(path: Path) -> list[str]:
    """Returns the lines of a text file from which its format is detected."""
    with open_text(path) as file:
        return list(islice(file, _DETECTION_LINE_COUNT))


def _detect_file_format(path: Path, config: DataConfig) -> FileFormat:
    return detect_format(read_first_lines(path), config, path.name)


def read_text_blocks(path: Path, file_format: FileFormat, is_strict: bool) -> Iterator[pl.DataFrame]:
    """Yields the cells of a text file that is not JSON lines. The strict parser may raise `StrictParseError`."""
    if file_format.name == "jsonl":
        raise JaxrecError(f"{path} has JSON lines, but the first part file is delimited text.")
    if file_format.name == "steam":
        return (parse_steam_reviews(block, path.name) for block in read_line_blocks(path))
    if file_format.name == "user_lines" or file_format.delimiter in (WHITESPACE, "::"):
        blocks = read_line_blocks(path, file_format.skipped_line_count)
        return (split_lines(block, file_format, path.name) for block in blocks)
    if is_strict:
        return delimited.read_strict_blocks(path, file_format)
    return delimited.read_lenient_blocks(path, file_format)


def _reset_column_names(config: DataConfig) -> DataConfig:
    """Returns the config for a format whose columns are named by their roles. A disabled time column stays disabled."""
    time_column = "" if config.time_column == "" else None
    return replace(config, user_column=None, item_column=None, rating_column=None, time_column=time_column)
