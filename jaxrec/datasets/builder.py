"""The TFDS builder `jaxrec`. Importing this module registers it."""

import contextlib
import io
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import tensorflow_datasets as tfds

from jaxrec.common.files import copy_file, copy_tree, remove_tree
from jaxrec.common.paths import list_directory, parse_path
from jaxrec.data.dataset import SPLITS, Dataset
from jaxrec.data.splitting import create_dataset
from jaxrec.datasets import records
from jaxrec.datasets.builds import BUILDER_NAME, BUILDER_VERSION, RECORDS_MARKER_FILE, Build
from jaxrec.datasets.loading import get_data_directory, open_source, requires_download
from jaxrec.datasets.named_datasets import NAMED_DATASETS, NamedDataset, find_named_dataset

# TFDS's Parquet writer loses rows, and TFRecord needs TensorFlow.
_FILE_FORMAT = tfds.core.FileFormat.ARRAY_RECORD


@dataclass(eq=False)
class JaxrecConfig(tfds.core.BuilderConfig):
    """A named dataset or, without `named_dataset`, the data of a run with other options."""

    named_dataset: NamedDataset | None = None


def _create_builder_config(dataset: NamedDataset) -> JaxrecConfig:
    return JaxrecConfig(name=dataset.name, description=dataset.description, named_dataset=dataset)


class _OfflineDatasetInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Does nothing. TFDS would leak a temporary directory, and may query its public bucket."""


class Jaxrec(tfds.core.GeneratorBasedBuilder):
    """Padded event sequences.

    The records are in `jaxrec/SOURCE_DIGEST/VERSION`, not in `jaxrec/CONFIG/VERSION`. The digest covers the source's
    content and the options, so a changed file or a new release of jaxrec is never served from an earlier build.
    """

    name = BUILDER_NAME
    VERSION = tfds.core.Version(BUILDER_VERSION)
    BUILDER_CONFIGS: ClassVar = [_create_builder_config(dataset) for dataset in NAMED_DATASETS.values()]

    def __init__(
        self,
        *,
        config: str | JaxrecConfig | None = None,
        data_dir: str | Path | None = None,
        version: str | None = None,
        file_format: str | tfds.core.FileFormat | None = None,
        max_len: int | None = None,
        build: Build | None = None,
        dataset: Dataset | None = None,
    ):
        """Creates a builder, without downloading anything.

        Args:
            config: The name of a dataset, such as `steam` or `amazon2014_5core_Beauty`. Defaults to `demo`.
            data_dir: The root of TFDS's data. Defaults to TFDS_DATA_DIR.
            version: The builder's version.
            file_format: Only `array_record` is supported.
            max_len: The length of `items` and `times`. Defaults to the dataset's `data.max_len`.
            build: The build's location, if the caller has computed it.
            dataset: The content to write, if the caller has computed it.
        """
        _require_array_record(file_format)
        if max_len is not None and max_len < 1:
            raise ValueError(f"max_len must be at least 1, but is {max_len}.")
        self._max_len, self._build, self._dataset = max_len, build, dataset
        data_directory = parse_path(data_dir).absolute() if data_dir else get_data_directory()
        super().__init__(config=config, data_dir=data_directory, version=version, file_format=_FILE_FORMAT)
        self._original_state["max_len"] = max_len  # the arguments with which TFDS unpickles a builder

    @classmethod
    def get_builder_config(cls, name: str, version: Any = None) -> JaxrecConfig | None:
        """Also returns the config of an Amazon category. Categories are not enumerated in `BUILDER_CONFIGS`."""
        if config := super().get_builder_config(name, version):
            return config
        named_dataset = find_named_dataset(name)
        return _create_builder_config(named_dataset) if named_dataset else None

    def download_and_prepare(
        self,
        *,
        download_config: tfds.download.DownloadConfig | None = None,
        file_format: str | tfds.core.FileFormat | None = None,
        **kwargs: Any,
    ) -> None:
        """Downloads the source and writes the records, unless they exist."""
        _require_array_record(file_format)
        if download_config and download_config.max_examples_per_split is not None:
            raise ValueError("max_examples_per_split is not supported, because training reads the same records.")
        named_dataset, data_directory = self._get_named_dataset(), parse_path(self.data_dir_root)
        content_digest, read_interactions = open_source(named_dataset.data_config, data_directory)
        self._build = build = self._locate_build(data_directory, content_digest)
        self._data_dir = str(build.records_directory)
        overwrites = download_config is not None and download_config.download_mode.overwrite_dataset
        if overwrites or not build.has_records():
            with build.hold_lock(), _create_local_build(build) as local_build:
                if overwrites or not build.has_records():
                    dataset = create_dataset(read_interactions(), named_dataset.data_config, named_dataset.splitter)
                    builder = _create_builder(local_build, named_dataset.name, self._get_max_len(), dataset)
                    builder.write_records(download_config, **kwargs)
                    _publish_records(local_build, build)
        self.info.read_from_directory(self.data_dir)

    def write_records(self, download_config: tfds.download.DownloadConfig | None = None, **kwargs: Any) -> None:
        """Writes the records of the builder's `dataset` to its `build`, which must be local."""
        download_config = replace(download_config or tfds.download.DownloadConfig(), try_download_gcs=False)
        super().download_and_prepare(download_config=download_config, **kwargs)
        self._dataset = None  # TFDS keeps every builder alive

    def _get_named_dataset(self) -> NamedDataset:
        named_dataset = self.builder_config.named_dataset
        if self._max_len is None:
            return named_dataset
        return replace(named_dataset, data_config=replace(named_dataset.data_config, max_len=self._max_len))

    def _get_max_len(self) -> int:
        return self._max_len or self._get_named_dataset().data_config.max_len

    def _locate_build(self, data_directory: Path, content_digest: str) -> Build:
        named_dataset = self._get_named_dataset()
        return Build.from_inputs(
            data_directory, named_dataset.data_config, content_digest, repr(named_dataset.splitter)
        )

    def _build_data_dir(self, given_data_dir: str) -> tuple[str, str]:
        if self._build is None:
            data_directory, data_config = parse_path(given_data_dir), self._get_named_dataset().data_config
            # Before the download, the build has a placeholder name under which nothing is ever written.
            is_missing = requires_download(data_config, data_directory)
            content_digest = "" if is_missing else open_source(data_config, data_directory)[0]
            self._build = self._locate_build(data_directory, content_digest)
        return given_data_dir, str(self._build.records_directory)

    def _info(self) -> tfds.core.DatasetInfo:
        assert self._build is not None
        named_dataset = self.builder_config.named_dataset
        return _OfflineDatasetInfo(
            builder=self,
            description=records.DESCRIPTION,
            # TFDS restores the features of an existing build from its directory.
            features=None if self._build.has_records() else records.create_features(self._get_max_len(), self._dataset),
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
            homepage=named_dataset.credit.homepage if named_dataset else None,
            citation="\n\n".join(named_dataset.credit.citations) if named_dataset else None,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator]:
        assert self._dataset is not None
        self.info.metadata.update(records.create_builder_metadata(self._dataset))
        return {split: self._generate_examples(self._dataset, split) for split in SPLITS}

    def _generate_examples(self, dataset: Dataset, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        return records.generate_records(dataset, split, self._get_max_len())


def _require_array_record(file_format: str | tfds.core.FileFormat | None) -> None:
    if file_format is not None and tfds.core.FileFormat.from_value(file_format) != _FILE_FORMAT:
        raise ValueError(f"file_format must be {_FILE_FORMAT.value}, but is {file_format}.")


def write_and_read_records(build: Build, config_name: str | None, max_len: int, dataset: Dataset | None) -> Dataset:
    """Writes the records of a build, unless they exist, and reads them. The caller must hold the build's lock.

    Args:
        build: The location.
        config_name: The named dataset that the build contains, or None.
        max_len: The length of the padded features.
        dataset: The content to write, or None if the records exist.

    Raises:
        JaxrecError: If the records do not have the fingerprint that is stored with them.
    """
    with _suppress_tfds_output(), _create_local_build(build) as local_build:
        if dataset is None:
            copy_tree(build.records_directory, local_build.records_directory)
        builder = _create_builder(local_build, config_name, max_len, dataset)
        if dataset is not None:
            builder.write_records()
        elif not builder.is_prepared():
            raise build.create_corruption_error()
        decoded_dataset = records.read_dataset(builder)
        if decoded_dataset.fingerprint != builder.info.metadata["fingerprint"]:
            raise build.create_corruption_error()
        if dataset is not None:
            _publish_records(local_build, build)
    return decoded_dataset


def _create_builder(build: Build, config_name: str | None, max_len: int, dataset: Dataset | None) -> Jaxrec:
    config = config_name or JaxrecConfig(name=build.name)
    return Jaxrec(config=config, data_dir=build.data_directory, max_len=max_len, build=build, dataset=dataset)


@contextlib.contextmanager
def _create_local_build(build: Build) -> Iterator[Build]:
    """Yields an empty temporary build. TFDS renames a directory, and ArrayRecord writes only local files."""
    with tempfile.TemporaryDirectory(prefix="jaxrec-") as data_directory:
        yield replace(build, data_directory=Path(data_directory))


def _publish_records(local_build: Build, build: Build) -> None:
    """Replaces the records of `build`, including any files of an interrupted call."""
    (build.records_directory / RECORDS_MARKER_FILE).unlink(missing_ok=True)
    remove_tree(build.records_directory)
    files = list_directory(local_build.records_directory)
    for file in sorted(files, key=lambda file: file.name == RECORDS_MARKER_FILE):
        copy_file(file, build.records_directory / file.name)


@contextlib.contextmanager
def _suppress_tfds_output() -> Iterator[None]:
    """Hides TFDS's messages, progress bars and warning about custom configs."""
    logger = logging.getLogger("absl")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.disabled = was_disabled
