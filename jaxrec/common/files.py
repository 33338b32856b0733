"""File access for local and `gs://` paths. A crash leaves the old file or the new one, never a partial file."""

import glob
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from jaxrec.common.errors import JaxrecError
from jaxrec.common.paths import is_bucket_path, is_object_storage, iterate_files, path_exists

if TYPE_CHECKING:
    import polars as pl

    from jaxrec.common.buckets import BucketPath

TEMPORARY_PREFIX = ".partial-"
_MAX_TEMPORARY_FILE_AGE_S = 24 * 3600  # an older temporary file is assumed to belong to a killed process


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a local temporary path to write, and moves it to `path` if the block raises no exception."""
    if is_bucket_path(path):
        with _create_staging_path(path) as staging_path:
            yield staging_path
            path.parent.mkdir(parents=True, exist_ok=True)  # for a bucket with a hierarchical namespace
            cast("BucketPath", path).upload_from(staging_path)
        return
    temporary_path = _prepare_temporary_path(path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_files_atomically(paths: Iterable[Path]) -> Iterator[dict[Path, Path]]:
    """Replaces several files together, or none of them. Other files in their directories are not touched.

    Every old file is renamed to a backup before any new one is renamed, and an exception restores the backups. A
    process that is killed between the renames can leave files missing, but never a mix of old and new files.

    Args:
        paths: The files to create or replace.

    Yields:
        The local temporary path to write for each of `paths`.

    Raises:
        JaxrecError: If one of `paths` is a directory.
    """
    temporary_paths = {}
    for path in paths:
        if path.is_dir():
            raise JaxrecError(f"The output, {path}, is a directory. Choose another path.")
        temporary_paths[path] = _prepare_temporary_path(path)
    try:
        with ExitStack() as uploads:
            yield {
                path: uploads.enter_context(write_atomically(temporary_path))
                if is_bucket_path(path)
                else temporary_path
                for path, temporary_path in temporary_paths.items()
            }
        _replace_files(temporary_paths)
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def _replace_files(temporary_paths: dict[Path, Path]) -> None:
    backup_paths: dict[Path, Path] = {}
    new_paths = []
    needs_backups = len(temporary_paths) > 1  # a single rename is already atomic
    try:
        for path in temporary_paths:
            if needs_backups and _has_entry(path):
                backup_paths[path] = _generate_temporary_path(path)
                path.replace(backup_paths[path])
        for path, temporary_path in temporary_paths.items():
            if not _has_entry(path):
                new_paths.append(path)
            temporary_path.replace(path)
    except BaseException:
        for path in new_paths:
            path.unlink(missing_ok=True)
        for path, backup_path in backup_paths.items():
            if _has_entry(backup_path):
                backup_path.replace(path)
        raise
    for backup_path in backup_paths.values():
        backup_path.unlink()


def _has_entry(path: Path) -> bool:
    return path.exists() if is_bucket_path(path) else os.path.lexists(path)


@contextmanager
def _create_staging_path(path: Path) -> Iterator[Path]:
    """Yields an unused local path with the name of `path`, and deletes its file afterwards."""
    with tempfile.TemporaryDirectory(prefix="jaxrec-") as staging_directory:
        yield Path(staging_directory, path.name)


def _prepare_temporary_path(path: Path) -> Path:
    """Creates the parent directory, removes temporary files of killed processes, and returns an unused path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_bucket_path(path):
        return _generate_temporary_path(path)
    for temporary_path in path.parent.glob(f"{TEMPORARY_PREFIX}????????-{glob.escape(path.name)}"):
        with suppress(OSError):
            if time.time() - temporary_path.stat().st_mtime <= _MAX_TEMPORARY_FILE_AGE_S:
                continue
            if temporary_path.is_dir():
                shutil.rmtree(temporary_path)
            else:
                temporary_path.unlink()
    return _generate_temporary_path(path)


def _generate_temporary_path(path: Path) -> Path:
    return path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")


def write_bytes(path: Path, content: bytes) -> None:
    """Writes `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically, as UTF-8."""
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    """Writes `value` to `path` atomically, as indented JSON."""
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_bytes(path: Path) -> bytes:
    """Returns the content of a file, even if another host has only just created it."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        if not path_exists(path):
            raise
        return path.read_bytes()


def read_json(path: Path) -> Any:
    """Returns the parsed content of a JSON file."""
    return json.loads(read_bytes(path))


def read_parquet(path: Path, columns: list[str] | None = None) -> "pl.DataFrame":
    """Returns the content of a Parquet file, or only its `columns`."""
    import polars as pl  # the command line imports this module at its start

    if not path_exists(path):
        raise FileNotFoundError(f"No such file: {path}")
    with open_local_file(path) as local_path:
        return pl.read_parquet(local_path, columns=columns, glob=False)


@contextmanager
def open_local_file(path: Path) -> Iterator[Path]:
    """Yields `path` if it is local, and otherwise the path of a temporary download."""
    if not is_bucket_path(path):
        yield path
        return
    with _create_staging_path(path) as staging_path:
        cast("BucketPath", path).download_to(staging_path)
        yield staging_path


def copy_file(source: Path, destination: Path) -> None:
    """Creates or replaces `destination` atomically."""
    with open_local_file(source) as local_source, write_atomically(destination) as temporary_path:
        shutil.copyfile(local_source, temporary_path)


def copy_tree(source: Path, destination: Path) -> None:
    """Copies every file below the directory `source`. Other files in `destination` are kept."""
    for file in iterate_files(source):
        copy_file(file, destination / file.relative_to(source))


def move_tree(source: Path, destination: Path) -> None:
    """Moves a file or a directory, one file at a time, because object storage cannot rename a directory."""
    if source.is_file():
        destination.parent.mkdir(parents=True, exist_ok=True)
        if is_bucket_path(source):
            copy_file(source, destination)  # epath's `replace` needs an existing destination directory
            source.unlink()
        else:
            source.replace(destination)
        return
    for file in iterate_files(source):
        move_tree(file, destination / file.relative_to(source))
    remove_tree(source)


def remove_tree(directory: Path) -> None:
    """Deletes a directory and its content, if it exists."""
    if is_bucket_path(directory):
        cast("BucketPath", directory).rmtree(missing_ok=True)
    elif directory.exists():
        shutil.rmtree(directory)


class WorkingCopy:
    """A local file for a library that modifies it in place, such as SQLite, which object storage does not support.

    Attributes:
        local_path: The file to modify. On an ordinary file system, this is the stored file itself.
    """

    def __init__(self, path: Path):
        """Copies `path`, if it exists and is in object storage."""
        self._path, self.local_path, self._exit_stack = path, path, ExitStack()
        if is_object_storage(path):
            self.local_path = self._exit_stack.enter_context(_create_staging_path(path))
            if path_exists(path):
                copy_file(path, self.local_path)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)

    def upload(self) -> None:
        """Stores the current content atomically. Call it when the library has flushed a consistent state."""
        if self.local_path != self._path and self.local_path.exists():
            copy_file(self.local_path, self._path)

    def close(self) -> None:
        """Uploads and deletes the copy."""
        with self._exit_stack:
            self.upload()
