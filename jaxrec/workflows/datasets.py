"""Loads the dataset of a run."""

from dataclasses import replace
from pathlib import Path

from jaxrec.common.files import open_local_file
from jaxrec.config.data import create_splitter
from jaxrec.config.schema import Config
from jaxrec.data.dataset import Dataset
from jaxrec.datasets.loading import load_dataset
from jaxrec.storage.run_directory import FRAME_FILE, RunDirectory


def load_run_dataset(
    config: Config, run_directory: RunDirectory | None = None, frame_file: Path | None = None
) -> Dataset:
    """Returns the dataset that a run with `config` trains on.

    Args:
        config: The run's config.
        run_directory: The run. If it was given a data frame, its copy of that frame is read.
        frame_file: A Parquet file to read instead of `data.path`.
    """
    if frame_file is None and config.data.path is None and run_directory and run_directory.has_file(FRAME_FILE):
        frame_file = run_directory.path / FRAME_FILE
    if frame_file is None:
        return load_dataset(config.data, create_splitter(config))
    with open_local_file(frame_file) as local_file:
        return load_dataset(replace(config.data, path=str(local_file)), create_splitter(config))
