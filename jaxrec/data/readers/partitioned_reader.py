"""Reads a log in partitions of complete user histories, so that memory use does not grow with the file."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from jaxtyping import Int

from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.baskets import apply_basket_column
from jaxrec.data.readers.columns import parse_events
from jaxrec.data.readers.event_type_column import apply_event_type_column
from jaxrec.data.readers.files import consume_blocks, translate_read_errors
from jaxrec.data.readers.missing_values import MissingValueFilter
from jaxrec.data.readers.roles import choose_columns
from jaxrec.data.readers.row_filters import drop_incomplete_rows
from jaxrec.data.readers.row_numbers import ROW
from jaxrec.data.readers.temproxrec_pickle import AMAZON_FIRST_DAY

PARTITION_ROW_COUNT = 2_000_000
_BUCKET_COUNT = 4096
_SAMPLE_STRIDE = 500
_BUCKET_COLUMN = "\0bucket"


@dataclass(frozen=True)
class _SpilledLog:
    files: list[Path]
    bucket_sizes: Int[np.ndarray, " B"]
    config: DataConfig
    input_names: list[str]
    notes: tuple[str, ...]


def read_partitions(
    path: Path,
    config: DataConfig,
    scratch_directory: Path,
    partition_row_count: float | None = None,
    first_day: str = AMAZON_FIRST_DAY,
) -> Iterator[tuple[Interactions, pl.Series]]:
    """Reads serving input in partitions. The extra columns and the split column are ignored.

    Args:
        path: A file, or a directory or glob of part files in one format.
        config: The options for reading.
        scratch_directory: A directory for temporary files, which the caller deletes.
        partition_row_count: The approximate number of rows per partition. None means `PARTITION_ROW_COUNT`.
        first_day: The date of day 1, if the file is a TemProxRec pickle.

    Yields:
        Each partition, and the row number of each of its events, which increases across the input files. The first
        partition has the note on the rows that were dropped from the whole input.
    """
    spill_blocks = partial(_spill_blocks, source=path.name, scratch_directory=scratch_directory)
    spilled = consume_blocks(path, config, spill_blocks, first_day=first_day, for_training=False)
    bucket_ranges = _group_buckets(spilled.bucket_sizes, partition_row_count or PARTITION_ROW_COUNT)
    scans = [pl.scan_parquet(file, glob=False) for file in spilled.files]

    # Each partition is parsed together with one sample of the whole input, so that all infer the same time format.
    sample_scan = pl.concat((scan.gather_every(_SAMPLE_STRIDE) for scan in scans), how="diagonal_relaxed")
    with translate_read_errors(path):
        sample = (sample_scan if len(bucket_ranges) > 1 else sample_scan.clear()).drop(_BUCKET_COLUMN).collect()
    missing_notes = spilled.notes
    for first_bucket, last_bucket in bucket_ranges:
        is_in_partition = pl.col(_BUCKET_COLUMN).is_between(first_bucket, last_bucket)
        partition_scan = pl.concat((scan.filter(is_in_partition) for scan in scans), how="diagonal_relaxed")
        with translate_read_errors(path):
            table = partition_scan.drop(_BUCKET_COLUMN).collect(engine="streaming").sort(ROW, maintain_order=True)
            parsed = parse_events(pl.concat([sample, table]), spilled.config, path.name, spilled.input_names)
            interactions = Interactions(
                parsed.events[len(sample) :], (*parsed.notes, *missing_notes), id_dtypes=parsed.id_dtypes
            )
            interactions = apply_event_type_column(interactions, table, spilled.config, path.name, for_training=False)
            interactions = apply_basket_column(interactions, table, spilled.config, path.name, for_training=False)
        yield interactions, table[ROW]
        missing_notes = ()


def _spill_blocks(
    blocks: Iterator[pl.DataFrame], config: DataConfig, input_names: list[str], source: str, scratch_directory: Path
) -> _SpilledLog:
    """Writes the complete rows of each block to a Parquet file, with the hash bucket of each row's user."""
    spill_directory = Path(tempfile.mkdtemp(dir=scratch_directory))
    bucket_sizes = np.zeros(_BUCKET_COUNT, np.int64)
    files: list[Path] = []
    missing_filter = MissingValueFilter(config.null_values)
    for block in blocks:
        block = drop_incomplete_rows(block, config, source, missing_filter)
        buckets = _hash_to_buckets(block[choose_columns(block.drop(ROW).columns, config, source)["user"]])
        bucket_sizes += np.bincount(buckets.to_numpy(), minlength=_BUCKET_COUNT)
        files.append(spill_directory / f"{len(files)}.parquet")
        # Sorting by bucket lets a partition skip the other row groups.
        block = block.with_columns(buckets).sort(_BUCKET_COLUMN, maintain_order=True)
        block.write_parquet(files[-1], compression="lz4", row_group_size=2**15)
    return _SpilledLog(files, bucket_sizes, config, input_names, missing_filter.summarize_drops(source))


def _hash_to_buckets(user_ids: pl.Series) -> pl.Series:
    if user_ids.dtype.is_float():  # an id may be an integer in one part file and a float in another
        user_ids = user_ids.cast(pl.Int64, strict=False)
    return (user_ids.cast(pl.String).str.strip_chars().hash() % _BUCKET_COUNT).cast(pl.Int32).alias(_BUCKET_COLUMN)


def _group_buckets(bucket_sizes: Int[np.ndarray, " B"], partition_row_count: float) -> list[tuple[int, int]]:
    """Returns the first and last bucket of each non-empty partition, or one empty partition if there are no rows.

    A bucket's partition is `preceding_row_count * partition_count // row_count`.
    """
    row_count = bucket_sizes.sum()
    if not row_count:
        return [(0, 0)]
    partition_count = np.ceil(row_count / partition_row_count)
    nonempty_buckets = np.flatnonzero(bucket_sizes)
    preceding_row_counts = (np.cumsum(bucket_sizes) - bucket_sizes)[nonempty_buckets]
    partition_indices = preceding_row_counts * partition_count // row_count
    groups = np.split(nonempty_buckets, np.flatnonzero(np.diff(partition_indices)) + 1)
    return [(int(buckets[0]), int(buckets[-1])) for buckets in groups]
