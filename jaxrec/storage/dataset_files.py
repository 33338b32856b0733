"""Saves a run's events to `dataset/` in its run directory, so that an update does not need the original log."""

from jaxrec.common.errors import JaxrecError
from jaxrec.data.dataset import Dataset
from jaxrec.datasets.decoded_cache import has_dataset_files, read_dataset_files, write_dataset_files
from jaxrec.storage.run_directory import RunDirectory

DATASET_DIRECTORY = "dataset"


def save_dataset(run_directory: RunDirectory, dataset: Dataset) -> None:
    """Writes the events, unless the run has them already. The caller must hold the run's lock."""
    if not has_dataset_files(run_directory.path / DATASET_DIRECTORY):
        write_dataset_files(run_directory.path / DATASET_DIRECTORY, dataset, compression="zstd")


def load_saved_dataset(run_directory: RunDirectory) -> Dataset | None:
    """Returns the events that `save_dataset` wrote, or None if the run has none.

    Raises:
        JaxrecError: If a file is corrupt.
    """
    directory = run_directory.path / DATASET_DIRECTORY
    if not has_dataset_files(directory):
        return None
    dataset = read_dataset_files(directory)
    if dataset is None:
        raise JaxrecError(f"A file in {directory} is missing or corrupt. Restore it from a copy.")
    return dataset
