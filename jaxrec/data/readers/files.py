"""Reads a log from files, and converts data frames."""

import glob
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

from jaxrec.common.errors import JaxrecError, translate_system_errors
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.blocks import BlockReader, create_block_reader, is_blank_file, is_text_file, validate_text_file
from jaxrec.data.readers.columns import parse_flat_table
from jaxrec.data.readers.delimited import StrictParseError
from jaxrec.data.readers.format_detection import FORMATS
from jaxrec.data.readers.part_files import SchemaValidator, add_partition_columns
from jaxrec.data.readers.row_numbers import get_file_indices, offset_row_numbers
from jaxrec.data.readers.temproxrec_pickle import AMAZON_FIRST_DAY
from jaxrec.data.readers.training_columns import SPLIT_INDICES

Result = TypeVar("Result")
BlockConsumer = Callable[[Iterator[pl.DataFrame], DataConfig, list[str]], Result]

_READ_ERRORS = (pl.exceptions.PolarsError, OSError, zlib.error, EOFError)


@dataclass(frozen=True)
class _RawTable:
    table: pl.DataFrame
    config: DataConfig  # names the columns of `table`
    file_names: list[str]


def read_interaction_files(
    path: Path, config: DataConfig, *, for_training: bool = False, first_day: str = AMAZON_FIRST_DAY
) -> Interactions:
    """Reads all events of a log.

    Args:
        path: A file, or a directory or glob of part files in one format.
        config: The options for reading.
        for_training: Whether to read `data.extra_columns` and the split column. Otherwise they are ignored.
        first_day: The date of day 1, if the file is a TemProxRec pickle.

    Raises:
        JaxrecError: If a file is unreadable, its columns are ambiguous, or a value is invalid.
    """
    raw = _read_raw_table(path, config, first_day, for_training)
    with translate_read_errors(path):
        return parse_flat_table(raw.table, raw.config, path.name, raw.file_names, for_training=for_training)[0]


def read_split_files(config: DataConfig) -> Interactions:
    """Reads `data.path` as the training events, followed by `data.validation_path` and `data.test_path` if set.

    The files are parsed as one table, so that a date format or epoch unit is inferred once for all of them.

    Returns:
        The events, with `split` and the extra columns.

    Raises:
        JaxrecError: If `data.split` contradicts the paths, a file is in two splits or has no events, the files' columns
            differ, or a split column contradicts its file.
    """
    paths = _get_split_paths(config)
    validator = SchemaValidator(paths["train"])
    tables, configs = [], []
    file_names: list[str] = []
    file_splits: list[int] = []
    has_unique_names = len({path.name for path in paths.values()}) == len(paths)
    for split_name, path in paths.items():
        raw = _read_raw_table(path, config, AMAZON_FIRST_DAY, for_training=True)
        validator.validate_table(raw.table, raw.config, path)
        tables.append(offset_row_numbers(raw.table, len(file_names)))
        configs.append(raw.config)
        label = path.name if has_unique_names else str(path)
        file_names += [label] if path.is_file() else [f"{label}/{name}" for name in raw.file_names]
        file_splits += [SPLIT_INDICES[split_name]] * len(raw.file_names)

    with translate_read_errors(paths["train"]):
        table = pl.concat(tables, how="diagonal_relaxed")
        interactions, locator = parse_flat_table(
            table, replace(configs[0], split="auto"), "The given split", file_names, for_training=True
        )
    splits = pl.Series("split", file_splits, pl.Int8).gather(get_file_indices(locator.row_numbers))
    for split_name, path in paths.items():
        if not (splits == SPLIT_INDICES[split_name]).any():
            raise JaxrecError(f"{path} has no events for the {split_name} split.")
    if interactions.has_split and len(mismatches := (interactions.events["split"] != splits).arg_true()):
        raise JaxrecError(
            f"The split column contradicts the file's split in {locator.format_row(mismatches[0])}. "
            "To ignore the column, set data.split_column to an empty string."
        )
    return replace(interactions, events=interactions.events.with_columns(splits))


def consume_blocks(
    path: Path, config: DataConfig, consumer: BlockConsumer[Result], *, first_day: str, for_training: bool
) -> Result:
    """Passes a log's cells to `consumer` in flat blocks.

    Args:
        path: A file, or a directory or glob of part files in one format.
        config: The options for reading.
        consumer: Receives the blocks, the config that names their columns, and the file names that their row numbers
            refer to. It is called again if a CSV file requires the lenient parser.
        first_day: As in `read_interaction_files`.
        for_training: As in `read_interaction_files`.

    Returns:
        The result of `consumer`.
    """
    if config.format not in ("auto", *FORMATS):
        raise JaxrecError(f"data.format can't be {config.format!r}. The formats are auto, {', '.join(FORMATS)}.")
    files = list_input_files(path)
    root = os.path.commonpath([file.parent for file in files])
    files = select_nonblank_files(files) or files[:1]
    file_names = [str(file.relative_to(root)) for file in files]

    def run_consumer(is_strict: bool) -> Result:
        with translate_read_errors(files[0]):
            reader = create_block_reader(
                files, config, is_strict=is_strict, first_day=first_day, for_training=for_training
            )
        with translate_read_errors(path):
            return consumer(_chain_files(path, files, reader), reader.config, file_names)

    try:
        return run_consumer(is_strict=True)
    except StrictParseError:
        return run_consumer(is_strict=False)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Converts decoding, decompression, Polars and system errors to a `JaxrecError` that names `path`."""
    try:
        with translate_system_errors():
            yield
    except UnicodeDecodeError:
        raise JaxrecError(f"{path.name} is not UTF-8 text. Save it as CSV in UTF-8, or as Parquet.") from None
    except _READ_ERRORS as error:
        cause = str(error).strip().splitlines()[0]
        raise JaxrecError(f"{path.name} can't be read: {cause.rstrip('.')}.") from None


def require_file(path: Path) -> None:
    """Raises `JaxrecError` unless `path` is a file."""
    if not path.is_file():
        raise JaxrecError(f"There is no file at {path}.")


def list_input_files(path: Path) -> list[Path]:
    """Resolves a file, a directory or a glob to its data files.

    Directories are searched recursively. Files and subdirectories whose names start with `.` or `_`, such as
    `_SUCCESS`, are skipped.

    Args:
        path: A file, a directory or a glob. An existing path is never interpreted as a glob.

    Returns:
        The files, sorted by path.

    Raises:
        JaxrecError: If `path` resolves to no file.
    """
    if path.is_file():
        return [path]
    pattern = glob.escape(str(path)) if path.is_dir() else str(path)
    files = set()
    for match in map(Path, glob.glob(pattern, recursive=True)):  # noqa: PTH207 (Path.glob rejects absolute patterns)
        for file in match.rglob("*") if match.is_dir() else [match]:
            # A name that is literally in `path` is never skipped.
            if file.is_file() and not any(name.startswith((".", "_")) for name in set(file.parts) - set(path.parts)):
                files.add(file)
    if not files and re.match(r"[A-Za-z][\w+.-]+:/", str(path)):
        raise JaxrecError(f"{path} is a URL, but input files must be local. Copy the file, or mount the bucket.")
    if not files:
        raise JaxrecError(f"There is no {'data file in' if path.is_dir() else 'file at'} {path}.")
    return sorted(files)


def convert_to_polars(frame: Any) -> pl.DataFrame:
    """Converts a pandas frame, a Polars frame or a dictionary of columns to an eager Polars frame."""
    if isinstance(frame, pl.LazyFrame):
        return frame.collect()
    if hasattr(frame, "iloc"):
        # A pandas column can mix 7 with "007", and its index can hold one of the roles.
        frame = frame.reset_index(drop=not any(frame.index.names))
        object_names = [name for name in frame if frame[name].dtype == object]
        return pl.from_pandas(frame.astype({name: "string" for name in object_names if not _is_nested(frame[name])}))
    return pl.DataFrame(frame)


def _is_nested(column: Any) -> bool:
    """Returns whether a pandas column holds lists or dictionaries that can be stored as Parquet."""
    if any(isinstance(value, list | dict | np.ndarray) for value in column.dropna().head(1)):
        with suppress(ValueError, TypeError, OverflowError, NotImplementedError, pl.exceptions.PolarsError):
            pl.from_pandas(column.to_frame("column")).clear().write_parquet(io.BytesIO())
            return True
    return False


def _read_raw_table(path: Path, config: DataConfig, first_day: str, for_training: bool) -> _RawTable:
    def concatenate_blocks(blocks: Iterator[pl.DataFrame], config: DataConfig, file_names: list[str]) -> _RawTable:
        return _RawTable(pl.concat(blocks, how="diagonal_relaxed"), config, file_names)

    return consume_blocks(path, config, concatenate_blocks, first_day=first_day, for_training=for_training)


def _get_split_paths(config: DataConfig) -> dict[str, Path]:
    """Returns the path of each split that has one, after checking the paths against each other and `data.split`."""
    if config.path is None:
        raise JaxrecError("data.validation_path and data.test_path require the training events in data.path.")
    if config.split not in ("auto", "column"):
        raise JaxrecError(
            f"data.split={config.split} would ignore data.validation_path and data.test_path. "
            "Set data.split=auto, or remove those paths."
        )
    options = {"train": config.path, "validation": config.validation_path, "test": config.test_path}
    paths = {split_name: Path(value).expanduser() for split_name, value in options.items() if value}
    split_by_file: dict[Path, str] = {}
    for split_name, path in paths.items():
        for file in list_input_files(path):
            first_split = split_by_file.setdefault(file.resolve(), split_name)
            if first_split != split_name:
                raise JaxrecError(f"{file} is given for both the {first_split} split and the {split_name} split.")
    return paths


def select_nonblank_files(files: Sequence[Path]) -> list[Path]:
    """Returns the files that have content, after validating the text files among them."""
    nonblank_files = []
    for file in files:
        with translate_read_errors(file):
            if is_blank_file(file):
                continue
            if is_text_file(file):
                validate_text_file(file)
        nonblank_files.append(file)
    return nonblank_files


def _chain_files(path: Path, files: Sequence[Path], reader: BlockReader) -> Iterator[pl.DataFrame]:
    """Yields the blocks of each file, after checking that all files have the same required columns."""
    if path.is_file():
        yield from reader.read_blocks(path)
        return
    validator = SchemaValidator(files[0])
    for file_index, file in enumerate(files):
        with translate_read_errors(file):
            for block in reader.read_blocks(file):
                block = add_partition_columns(block, [name for name in file.parent.parts if name not in path.parts])
                validator.validate_table(block, reader.config, file)
                yield offset_row_numbers(block, file_index)
