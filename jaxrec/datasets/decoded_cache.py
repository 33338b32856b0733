"""Stores a dataset's arrays, so that later runs read neither the source nor the TFDS records."""

from dataclasses import asdict
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from jaxrec.common.files import read_json, read_parquet, write_atomically, write_json
from jaxrec.common.paths import path_exists
from jaxrec.data.dataset import SPLITS, Dataset, DatasetMetadata
from jaxrec.data.interactions import EXTRA_PREFIX
from jaxrec.data.sequences import EventSequences
from jaxrec.datasets.builds import Build

_METADATA_FILE = "facts.json"  # written last, so it marks a complete cache


def has_decoded_dataset(build: Build) -> bool:
    """Returns whether `save_decoded_dataset` has completed for `build`."""
    return has_dataset_files(build.decoded_directory)


def save_decoded_dataset(build: Build, dataset: Dataset) -> None:
    """Writes the cache. The caller must hold the build's lock."""
    write_dataset_files(build.decoded_directory, dataset, compression="lz4")


def load_decoded_dataset(build: Build) -> Dataset:
    """Reads the cache.

    Raises:
        JaxrecError: If a file is unreadable, or the dataset does not have the stored fingerprint.
    """
    dataset = read_dataset_files(build.decoded_directory)
    if dataset is None:
        raise build.create_corruption_error()
    return dataset


def has_dataset_files(directory: Path) -> bool:
    """Returns whether `write_dataset_files` has completed for `directory`."""
    return path_exists(directory / _METADATA_FILE)


def write_dataset_files(directory: Path, dataset: Dataset, compression: Literal["lz4", "zstd"]) -> None:
    """Writes the users, items and events as Parquet files, and then the metadata."""
    events = dataset.events
    event_columns = {"item": events.item_indices, "time": events.timestamps_us, "basket_start": dataset.basket_starts}
    extra_columns = {EXTRA_PREFIX + name: values for name, values in events.columns.items()}
    tables = {
        "users": pl.DataFrame(dataset.split_lengths, list(SPLITS), orient="col").with_columns(dataset.user_ids),
        "items": dataset.item_ids.to_frame(),
        "events": pl.DataFrame(event_columns | extra_columns),
    }
    for name, table in tables.items():
        with write_atomically(directory / f"{name}.parquet") as temporary_path:
            table.write_parquet(temporary_path, compression=compression)
    write_json(
        directory / _METADATA_FILE,
        {"facts": asdict(dataset.metadata), "fingerprint": dataset.fingerprint},
    )


def read_dataset_files(directory: Path) -> Dataset | None:
    """Inverts `write_dataset_files`. Returns None if a file is unreadable or the fingerprint is not the stored one."""
    try:
        users, items, events = (read_parquet(directory / f"{name}.parquet") for name in ("users", "items", "events"))
        saved = read_json(directory / _METADATA_FILE)
    except (pl.exceptions.PolarsError, FileNotFoundError, ValueError):
        return None
    split_lengths = np.ascontiguousarray(users.select(SPLITS).to_numpy().T)
    columns = {
        name.removeprefix(EXTRA_PREFIX): events[name].to_numpy()
        for name in events.columns
        if name.startswith(EXTRA_PREFIX)
    }
    dataset = Dataset(
        user_ids=users["user"],
        item_ids=items["item"],
        events=EventSequences.from_lengths(
            events["item"].to_numpy(), events["time"].to_numpy(), split_lengths.sum(axis=0), columns
        ),
        split_lengths=split_lengths,
        metadata=DatasetMetadata.from_json(saved["facts"]),
        basket_starts=events["basket_start"].to_numpy(),
    )
    return dataset if dataset.fingerprint == saved["fingerprint"] else None
