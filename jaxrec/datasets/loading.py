"""Loads the dataset that a data config describes, and builds it on first use."""

import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from jaxrec.common.errors import JaxrecError
from jaxrec.common.hashing import compute_fingerprint
from jaxrec.common.logs import get_logger
from jaxrec.common.paths import parse_path
from jaxrec.data.dataset import Dataset
from jaxrec.data.generated import generate_log
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.columns import parse_interactions
from jaxrec.data.readers.files import list_input_files, read_interaction_files, read_split_files
from jaxrec.data.splitters import Splitter, is_built_in
from jaxrec.data.splitting import create_dataset
from jaxrec.datasets.builds import BUILDER_NAME, Build
from jaxrec.datasets.decoded_cache import has_decoded_dataset, load_decoded_dataset, save_decoded_dataset
from jaxrec.datasets.downloads import compute_git_blob_id, fetch_source, find_existing_file
from jaxrec.datasets.named_datasets import match_named_dataset
from jaxrec.datasets.sources import find_source, resolve_reading_options

logger = get_logger(__name__)

_SLOW_BUILD_USER_COUNT = 100_000


def get_data_directory() -> Path:
    """Returns the root of TFDS's data, which may be a `gs://` path."""
    return parse_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").absolute()


def get_download_directory(data_directory: Path | None = None) -> Path:
    """Returns the directory of downloaded sources in `data_directory`, or else in `get_data_directory()`."""
    return (data_directory or get_data_directory()) / "downloads" / BUILDER_NAME


def requires_download(config: DataConfig, data_directory: Path | None = None) -> bool:
    """Returns whether `open_source` would download a file."""
    source = find_source(config.source)
    if source is None or config.path is not None:
        return False
    return find_existing_file(source, get_download_directory(data_directory)) is None


def open_source(config: DataConfig, data_directory: Path | None = None) -> tuple[str, Callable[[], Interactions]]:
    """Locates the input of `config`, and downloads it if necessary.

    Args:
        config: The data options.
        data_directory: The root under which downloads are stored. Defaults to `get_data_directory()`.

    Returns:
        A digest of the input's content, and a function that reads it.
    """
    source = find_source(config.source)
    held_out_paths = {"validation": config.validation_path, "test": config.test_path}
    if any(held_out_paths.values()):
        if config.path is None:
            raise JaxrecError("data.validation_path and data.test_path need data.path, which has the training events.")
        paths = {"train": config.path} | held_out_paths
        digests = {split: _compute_input_digest(Path(path).expanduser()) for split, path in paths.items() if path}
        return compute_fingerprint(digests), lambda: read_split_files(config)

    if config.path is not None:
        path = Path(config.path).expanduser()
    elif source:
        path = fetch_source(source, get_download_directory(data_directory))
    elif config.is_generated:
        events = generate_log(seed=config.seed)
        return (
            compute_fingerprint(events.write_csv()),
            lambda: parse_interactions(events, config, "demo", for_training=True).add_note("This data is generated."),
        )
    else:
        raise JaxrecError("No log was given. Name its file with --config.data.path=FILE.")

    config, first_day = resolve_reading_options(config)
    return _compute_input_digest(path), lambda: read_interaction_files(
        path, config, first_day=first_day, for_training=True
    )


def _compute_input_digest(path: Path) -> str:
    """Digests a file, directory or glob. The `NAME=VALUE` directories of a part file are column values."""
    parts = [
        ([name for name in file.parent.parts if "=" in name], compute_git_blob_id(file))
        for file in list_input_files(path)
    ]
    return compute_fingerprint(parts)


def load_dataset(config: DataConfig, splitter: Splitter) -> Dataset:
    """Returns the split dataset, and caches it on first use.

    A named source is written as TFDS records and read from them. A log at `data.path` is too only if the environment
    variable JAXREC_TFDS_RECORDS is 1, because writing records takes many times longer than reading the log.
    With the standard options of a named dataset, the records are those of its TFDS builder config, for any `max_len`.

    Args:
        config: The data options.
        splitter: Assigns the events to splits.

    Raises:
        JaxrecError: If the input is missing or invalid, or the build is corrupt.
    """
    named_dataset = match_named_dataset(config, splitter)
    if named_dataset:
        config = named_dataset.data_config
    content_digest, read_interactions = open_source(config)

    if is_built_in(splitter):
        dataset, split_key = None, repr(splitter)
    else:
        # A custom splitter can depend on any code or file, so it always runs, and its result identifies the build.
        dataset = create_dataset(read_interactions(), config, splitter)
        split_key = compute_fingerprint(dataset.fingerprint, asdict(dataset.metadata))
    build = Build.from_inputs(get_data_directory(), config, content_digest, split_key)
    config_name = named_dataset.name if named_dataset else None
    uses_records = config.path is None or _are_records_requested()

    def is_complete() -> bool:
        return has_decoded_dataset(build) and (not uses_records or build.has_records())

    if not is_complete():
        with build.hold_lock():
            if not is_complete():  # another process may have held the lock
                if uses_records and build.has_records():
                    dataset = _write_and_read_records(build, config_name, config, dataset=None)
                else:
                    dataset = dataset or create_dataset(read_interactions(), config, splitter)
                    if uses_records:
                        dataset = _write_and_read_records(build, config_name, config, dataset)
                save_decoded_dataset(build, dataset)
    dataset = dataset or load_decoded_dataset(build)
    if not uses_records:
        return dataset
    return dataset.with_build(build.relative_path, f"{BUILDER_NAME}/{config_name}" if config_name else None)


def _are_records_requested() -> bool:
    value = os.environ.get("JAXREC_TFDS_RECORDS") or "0"
    if value not in ("0", "1"):
        raise JaxrecError(f"JAXREC_TFDS_RECORDS must be 0 or 1, but is {value!r}.")
    return value == "1"


def _write_and_read_records(
    build: Build, config_name: str | None, config: DataConfig, dataset: Dataset | None
) -> Dataset:
    from jaxrec.datasets.builder import write_and_read_records  # imports TFDS, which a warm start avoids

    if dataset is not None and len(dataset.user_ids) > _SLOW_BUILD_USER_COUNT:
        logger.info("Building the TFDS dataset, which takes minutes at this size. It is done only once.")
    return write_and_read_records(build, config_name, config.max_len, dataset)
