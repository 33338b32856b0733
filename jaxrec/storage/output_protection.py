"""Rejects an output path that would overwrite an input, a run's data or a run's own files."""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from jaxrec.common.errors import JaxrecError
from jaxrec.common.files import read_json
from jaxrec.common.paths import is_bucket_path, iterate_files, list_directory, parse_path
from jaxrec.config.schema import create_default_config
from jaxrec.data.readers.files import list_input_files
from jaxrec.datasets.downloads import list_search_directories
from jaxrec.datasets.loading import get_download_directory
from jaxrec.datasets.sources import find_source
from jaxrec.storage.run_directory import RunDirectory, is_run_config

_RUN_DIRECTORIES = ("checkpoints", "dataset", "earlier", "evaluations", "features", "ranks", "refit", "tensorboard")
_RUN_TABLES = ("items.parquet", "log.parquet", "trends.parquet", "users.parquet")
_PATH_FIELD_NAMES = {name for name, field in create_default_config().get_fields().items() if field.is_path}


def validate_output_paths(
    outputs: Iterable[Path],
    inputs: Iterable[str | Path | None] = (),
    runs: Iterable[RunDirectory] = (),
    replaced_run: RunDirectory | None = None,
) -> None:
    """Checks that writing `outputs` loses no data. Files are compared by inode, so links are detected.

    Args:
        outputs: The files that will be written.
        inputs: The files, directories and globs that the operation reads. None is skipped.
        runs: The runs that the operation reads. A run whose directory contains an output is also protected.
        replaced_run: A run whose own files the operation is meant to replace.

    Raises:
        JaxrecError: If an output is an input, a run's data or one of a run's own files, or would be read as a new
            part file of an input directory or glob.
    """
    # Both the directory entry and, for a symbolic link, its target are checked.
    locations = {output: {_resolve_links(output), _resolve_links(output.parent) / output.name} for output in outputs}
    run_directories = {_resolve_links(run.path) for run in runs if _is_run_directory(run.path)}
    replaced_directory = _resolve_links(replaced_run.path) if replaced_run else None
    for output, paths in locations.items():
        for path in paths:
            for directory in filter(_is_run_directory, path.parents):
                if directory == replaced_directory:
                    continue
                run_directories.add(directory)
                if _is_run_entry(path.relative_to(directory).parts[0]):
                    raise _create_error(output, f"would replace a file of the run in {directory}")

    sources = {parse_path(path): f"the input {path}" for path in inputs if path}
    for directory in run_directories:
        for path, name in _list_run_inputs(directory):
            sources.setdefault(path.expanduser(), f"the {name} of the run in {directory}")

    existing_outputs = {inode: output for output in locations if (inode := _get_inode(output))}
    if existing_outputs:
        for file, description in _list_protected_files(sources, run_directories):
            if (inode := _get_inode(file)) in existing_outputs:
                raise _create_error(existing_outputs[inode], f"would replace {description}")
    for source, description in sources.items():
        for output, paths in locations.items():
            if any(_is_part_of(path, source) for path in paths):
                raise _create_error(output, f"would become a part file of {description}")


def _create_error(output: Path, consequence: str) -> JaxrecError:
    return JaxrecError(f"The output, {output}, {consequence}. Choose another path.")


def _resolve_links(path: Path) -> Path:
    if is_bucket_path(path):
        return path
    return Path(os.path.realpath(path))  # before Python 3.13, Path.resolve raises on a loop of links


def _get_inode(path: Path) -> tuple[int, int] | Path | None:
    """Returns a key that is equal for two paths of one file, or None if there is no local file."""
    if is_bucket_path(path):
        return path  # without a request for each file, because an object has only one name
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else _resolve_links(path)  # some mounts report no inodes


def _is_run_directory(directory: Path) -> bool:
    try:
        return is_run_config(read_json(directory / "config.json"))
    except (OSError, ValueError):
        return False


def _list_run_inputs(directory: Path) -> Iterator[tuple[Path, str]]:
    """Yields each path that a run reads, with the name of its field."""
    settings = read_json(directory / "config.json")["settings"]
    for name, value in settings.items():
        if value and (name in _PATH_FIELD_NAMES or _is_custom_path_field(name, value)):
            yield Path(value), name
    if not settings.get("data.path"):
        yield from ((path, "data.source") for path in list_source_files(settings["data.source"]))


def _is_custom_path_field(name: str, value: object) -> bool:
    """A model's or component's declarations are not stored, but `Config.validate` makes their paths absolute."""
    return name.startswith(("model.", "components.")) and isinstance(value, str) and Path(value).is_absolute()


def list_source_files(source_name: str) -> Iterator[Path]:
    """Yields each path at which the download of a named `data.source` may be."""
    if source := find_source(source_name):
        for source_directory in list_search_directories(get_download_directory()):
            for file in source.relative_path, source.archive_member:
                if file:
                    yield source_directory / file


def _is_run_entry(name: str) -> bool:
    """Whether a name at the top of a run directory is the run's. Users may keep other files there."""
    name = name.lower()  # the file system may ignore case
    return name in (*_RUN_DIRECTORIES, *_RUN_TABLES) or (name.endswith(".json") and name != "export.json")


def _list_protected_files(sources: dict[Path, str], run_directories: set[Path]) -> Iterator[tuple[Path, str]]:
    for source, description in sources.items():
        try:
            files = [source] if is_bucket_path(source) else list_input_files(source)
        except JaxrecError:  # the data may have moved since training
            continue
        yield from ((file, description) for file in files)
    for directory in run_directories:
        for entry in list_directory(directory):
            if _is_run_entry(entry.name):
                for file in iterate_files(entry):
                    yield file, f"a file of the run in {directory}"


def _is_part_of(path: Path, source: Path) -> bool:
    """Whether `list_input_files(source)` would include a new file at the resolved `path`."""
    if is_bucket_path(path) or is_bucket_path(source):  # input directories and globs are local
        return False
    source = _resolve_links(source)
    if any(name.startswith((".", "_")) for name in set(path.parts) - set(source.parts)):
        return False
    if source.exists():
        return source in path.parents
    # A glob also includes the contents of each directory that it matches.
    return any(_matches_glob(candidate.parts, source.parts) for candidate in (path, *path.parents))


def _matches_glob(names: tuple[str, ...], patterns: tuple[str, ...]) -> bool:
    if not patterns:
        return not names
    if patterns[0] == "**":
        return any(_matches_glob(names[start:], patterns[1:]) for start in range(len(names) + 1))
    return bool(names) and fnmatch(names[0], patterns[0]) and _matches_glob(names[1:], patterns[1:])
