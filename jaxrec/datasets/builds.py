"""The location of a build: a dataset's TFDS records and decoded arrays, under a digest of what determines them."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jaxrec import __version__
from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import FieldScope, iterate_fields
from jaxrec.common.hashing import compute_fingerprint
from jaxrec.common.locks import hold_lock
from jaxrec.common.paths import path_exists
from jaxrec.data.options import DataConfig

BUILDER_NAME = "jaxrec"
BUILDER_VERSION = "1.0.0"
RECORDS_MARKER_FILE = "dataset_info.json"  # published last, so it marks complete records, as it does for TFDS
_BUILD_FORMAT = 3  # incremented when the content of a build changes within one version of jaxrec


def get_dataset_options(config: DataConfig) -> dict[str, Any]:
    """Returns the fields that determine the events and the split. Input files are identified by content instead."""
    leaves = iterate_fields(config)
    return {leaf.name: leaf.value for leaf in leaves if leaf.scope is FieldScope.DATA and not leaf.is_path}


@dataclass(frozen=True)
class Build:
    """The directory `data_directory/jaxrec/SOURCE_DIGEST`."""

    data_directory: Path
    name: str

    @classmethod
    def from_inputs(cls, data_directory: Path, config: DataConfig, content_digest: str, split_key: str) -> Self:
        """Names a build.

        Args:
            data_directory: The root of TFDS's data.
            config: The data options. `max_len` is the length of the records' padded features.
            content_digest: Identifies the content of the input files.
            split_key: Identifies the splitter's result.
        """
        digest = compute_fingerprint(
            content_digest, get_dataset_options(config), config.max_len, split_key, __version__, _BUILD_FORMAT
        )
        return cls(data_directory, f"{config.source}_{digest}")

    @property
    def directory(self) -> Path:
        return self.data_directory / BUILDER_NAME / self.name

    @property
    def records_directory(self) -> Path:
        return self.directory / BUILDER_VERSION

    @property
    def decoded_directory(self) -> Path:
        return self.directory / "decoded"

    @property
    def relative_path(self) -> str:
        """`records_directory` relative to `data_directory`, which is the same on every machine."""
        return self.records_directory.relative_to(self.data_directory).as_posix()

    def has_records(self) -> bool:
        """Returns whether the TFDS records are complete."""
        return path_exists(self.records_directory / RECORDS_MARKER_FILE)

    def hold_lock(self) -> AbstractContextManager[None]:
        """Waits for the lock that a process must hold while it writes the build."""
        return hold_lock(self.directory.with_suffix(".lock"), is_blocking=True)

    def create_corruption_error(self) -> JaxrecError:
        """Returns the error for a build whose files are unreadable or do not match its fingerprint."""
        return JaxrecError(f"The built dataset in {self.directory} is corrupt. Delete it, and it is built again.")
