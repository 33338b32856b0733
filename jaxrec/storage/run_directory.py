"""A run directory's files. Reading them imports neither JAX nor a model."""

import io
import os
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from jaxrec import __version__
from jaxrec.common.components import Component
from jaxrec.common.errors import JaxrecError
from jaxrec.common.files import (
    TEMPORARY_PREFIX,
    read_bytes,
    read_json,
    read_parquet,
    write_atomically,
    write_bytes,
    write_json,
)
from jaxrec.common.locks import LockHeldError, hold_lock
from jaxrec.common.paths import is_bucket_path, list_directory, parse_path, path_exists
from jaxrec.storage.migrations import migrate_config, migrate_metrics, migrate_rank_table

FORMAT = 3
FRAME_FILE = "log.parquet"  # the copy of a log that was given as a data frame
SCORED_KEY = "scored"  # the entry of `config.json` that marks a directory written by `jaxrec.score`
UPDATE_FILE = "update.json"  # the first file that `jaxrec.update` writes, and so the mark of its directory
_LOCK_FILE = ".lock"
_COMMIT_FILE = "commit_success.txt"  # Orbax writes it last
_POLL_INTERVAL_S = 0.5
_RECORDED_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tensorflow-datasets", "numpy", "polars")


def is_run_config(content: Any) -> bool:
    """Returns whether the content of a `config.json` is a jaxrec run's."""
    return isinstance(content, dict) and {"format", "model", "settings"} <= content.keys()


@dataclass(frozen=True)
class RunDirectory:
    """The directory of one run, which may not exist yet. Every write is atomic.

    Attributes:
        path: A result of `parse_path`, so possibly a `gs://` path. Access its files through this class.
    """

    path: Path

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        """Returns the directory at a user's local or `gs://` path.

        Raises:
            JaxrecError: If `path` is a URL with another scheme.
        """
        return cls(parse_path(path))

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Returns the existing run at `path`.

        Raises:
            JaxrecError: If `path` is not a run directory, or has a newer format than this release reads.
        """
        run_directory = cls.from_path(path)
        if not run_directory.has_file("config.json"):
            if run_directory.is_update:
                run_directory.read_completed_run_file("config.json")
            raise JaxrecError(f"{path} is not a run directory: it has no config.json.")
        saved_config = run_directory.read_json("config.json")
        if not is_run_config(saved_config):
            raise JaxrecError(f"{path} is not a run directory: its config.json belongs to another program.")
        if saved_config["format"] > FORMAT:
            raise JaxrecError(
                f"{path} has format {saved_config['format']}, from a newer jaxrec. Upgrade jaxrec to open it."
            )
        return run_directory

    def __truediv__(self, name: str) -> "RunDirectory":
        return RunDirectory(self.path / name)

    @property
    def is_update(self) -> bool:
        """Whether `jaxrec.update` writes or wrote this directory."""
        return self.has_file(UPDATE_FILE)

    @property
    def is_empty(self) -> bool:
        """Whether the directory has no file besides a lock and temporary files."""
        return all(entry.name.startswith((_LOCK_FILE, TEMPORARY_PREFIX)) for entry in list_directory(self.path))

    def contains(self, other: "RunDirectory") -> bool:
        """Returns whether `other` is this directory or is below it, after resolving symbolic links."""
        outer, inner = (
            str(path) if is_bucket_path(path) else os.path.realpath(path) for path in (self.path, other.path)
        )
        return Path(inner).is_relative_to(outer)

    def has_file(self, name: str) -> bool:
        """Returns whether the file or subdirectory `name` exists."""
        return path_exists(self.path / name)

    def wait_for_file(self, name: str, timeout_s: float) -> bool:
        """Returns whether the file `name`, which another host has written, becomes visible within `timeout_s`."""
        deadline_s = time.monotonic() + timeout_s
        while not self.has_file(name):
            if time.monotonic() >= deadline_s:
                return False
            time.sleep(_POLL_INTERVAL_S)
        return True

    def has_checkpoint(self) -> bool:
        """Returns whether training has completed at least one checkpoint."""
        steps = (path.name for path in list_directory(self.path / "checkpoints") if path.name.isdigit())
        return any(self.has_file(f"checkpoints/{step}/{_COMMIT_FILE}") for step in steps)

    def read_bytes(self, name: str) -> bytes:
        """Returns the content of a file."""
        return read_bytes(self.path / name)

    def write_bytes(self, name: str, content: bytes) -> None:
        """Creates or replaces a file."""
        write_bytes(self.path / name, content)

    def read_array(self, name: str) -> np.ndarray:
        """Returns the content of a `.npy` file."""
        try:
            return np.load(io.BytesIO(self.read_bytes(name)), allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise JaxrecError(f"{self.path / name} is corrupt: {error}.") from None

    def write_array(self, name: str, array: np.ndarray) -> None:
        """Creates or replaces a `.npy` file."""
        with write_atomically(self.path / name) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, array, allow_pickle=False)

    def read_json(self, name: str) -> Any:
        """Returns the content of a JSON file."""
        try:
            return read_json(self.path / name)
        except ValueError as error:
            raise JaxrecError(f"{self.path / name} is corrupt: {error}.") from None

    def write_json(self, name: str, value: Any) -> None:
        """Creates or replaces a JSON file."""
        write_json(self.path / name, value)

    def read_table(self, name: str, columns: list[str] | None = None) -> pl.DataFrame:
        """Returns the content of a Parquet file, or only its `columns`."""
        try:
            return read_parquet(self.path / name, columns)
        except pl.exceptions.PolarsError as error:
            raise JaxrecError(f"{self.path / name} is corrupt: {error}.") from None

    def write_table(self, name: str, table: pl.DataFrame) -> None:
        """Creates or replaces a Parquet file."""
        with write_atomically(self.path / name) as temporary_path:
            table.write_parquet(temporary_path)

    def read_completed_run_file(self, name: str) -> Any:
        """Returns the content of a JSON file that is written when training ends."""
        if not self.has_file(name):
            if self.has_file("config.json") and SCORED_KEY in self.read_json("config.json"):
                raise JaxrecError(f"{self.path} holds scored lists and no model. Only `jaxrec report` accepts it.")
            if self.is_update:
                raise JaxrecError(f"{self.path} hasn't finished updating. Run its update command again to resume it.")
            raise JaxrecError(f"{self.path} hasn't finished training. Run its training command again to resume it.")
        return self.read_json(name)

    def get_served_directory(self, tested: bool = False) -> "RunDirectory":
        """Returns the directory of the model to serve: `refit/` if the run has a refit, unless `tested` is set.

        Raises:
            JaxrecError: If that model is unfinished, or `tested` is set for an update.
        """
        has_diverged = self.read_completed_run_file("chosen.json").get("diverged")
        if tested:
            self.require_held_out_events()
        if tested or has_diverged or not self.read_json("data.json")["refit"]:
            return self
        if not self.has_file("refit/chosen.json"):
            raise JaxrecError(
                f"{self.path} hasn't finished refitting. Run its training command again, "
                "or use the tested checkpoint with --tested, or tested=True in Python."
            )
        return self / "refit"

    def require_held_out_events(self) -> None:
        """Raises a JaxrecError if the directory is an update, which has no validation or test split."""
        if self.is_update:
            raise JaxrecError(
                f"{self.path} is an update: it was trained on all of its events, so it has no test split and no tested "
                f"checkpoint. Its {UPDATE_FILE} has each earlier model's score on the events that followed it, and the "
                "next update scores this one."
            )

    def read_metrics(self) -> dict[str, Any]:
        """Returns the content of `metrics.json`, migrated to the current format."""
        return migrate_metrics(self.read_json("metrics.json"))

    def read_rank_table(self, split: str) -> pl.DataFrame:
        """Returns the table of a split's targets and their ranks, migrated to the current format."""
        return migrate_rank_table(self.read_table(f"ranks/{split}.parquet"))

    def read_config(self) -> dict[str, Any]:
        """Returns the content of `config.json`, migrated to the current format."""
        metadata = self.read_json("data.json") if self.has_file("data.json") else None
        return migrate_config(self.read_json("config.json"), metadata)

    def write_config(
        self, model_name: str, components: dict[str, dict[str, str]], settings: dict[str, Any], devices: str
    ) -> None:
        """Writes `config.json` in the current format, and keeps the names of any pinned settings.

        Args:
            model_name: The name of the model's class.
            components: The `kind` and `scope` of each custom component, by class name.
            settings: Every field's value, by dotted name.
            devices: The number and kind of the devices.
        """
        versions = {name: version(name) for name in _RECORDED_LIBRARIES}
        saved_config = {
            "format": FORMAT,
            "model": model_name,
            "components": components,
            "settings": settings,
            "versions": versions | {"jaxrec": __version__, "python": platform.python_version()},
            "devices": devices,
        }
        if self.has_file("config.json") and (pinned_names := self.read_config().get("pinned")):
            saved_config["pinned"] = pinned_names
        self.write_json("config.json", saved_config)

    def require_data_fingerprint(self, fingerprint: str) -> None:
        """Raises a JaxrecError if the run was trained on a dataset with another fingerprint."""
        saved_fingerprint = self.read_json("data.json")["fingerprint"]
        if saved_fingerprint != fingerprint:
            raise JaxrecError(
                f"The data has changed since {self.path} was trained: its fingerprint was {saved_fingerprint} and is "
                f"now {fingerprint}. Point data.path at the original, or train in a new --workdir."
            )

    def select_components(self, components: Sequence[Component], required_kinds: Sequence[str]) -> list[Component]:
        """Returns those of `components` whose class the run uses, in the run's order.

        Raises:
            JaxrecError: If the run uses a component of one of `required_kinds` that is not among `components`.
        """
        components_by_name = {type(component).__name__: component for component in components}
        saved_components = self.read_config()["components"]
        for name, description in saved_components.items():
            if description["kind"] in required_kinds and name not in components_by_name:
                raise JaxrecError(
                    f"{self.path} uses the {description['kind']} {name}. Give the config file that defines it with "
                    "--config, or an instance of it in components= in Python."
                )
        return [components_by_name[name] for name in saved_components if name in components_by_name]

    def require_empty(self) -> None:
        """Raises a JaxrecError if the directory has any file besides a lock and temporary files."""
        if not self.is_empty:
            raise JaxrecError(f"{self.path} holds other files and is not a run directory. Choose another --workdir.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Creates the directory and holds its lock. Raises a JaxrecError if another process holds it."""
        with ExitStack() as exit_stack:
            try:
                exit_stack.enter_context(hold_lock(self.path / _LOCK_FILE, is_blocking=False))
            except LockHeldError:
                raise JaxrecError(
                    f"Another process is training in {self.path}. Wait, or choose another --workdir."
                ) from None
            yield
