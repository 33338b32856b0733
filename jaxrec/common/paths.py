"""Paths on a local file system, on a mounted bucket or in Google Cloud Storage, and operations that suit all three."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

from jaxrec.common.errors import JaxrecError

_BUCKET_PREFIX = "gs://"
_URL_PATTERN = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+):/+(?P<location>.*)")  # Path() reduces `://` to `:/`
_BUCKET_MOUNT_TYPES = ("fuse.gcsfuse", "fuse")  # a container may see only the generic type


def parse_path(path: str | os.PathLike[str]) -> Path:
    """Converts a user's output or run path to a path object, and expands `~`.

    Returns:
        A `pathlib.Path` or, for `gs://BUCKET/NAME`, a `BucketPath` with the same methods. Never pass the result to
        `Path()`, `open()` or Polars: the functions of this module and of `files` accept both kinds.

    Raises:
        JaxrecError: If `path` is a URL with another scheme, or is not a valid bucket path.
    """
    match = _URL_PATTERN.fullmatch(os.fspath(path))
    if match is None:
        return Path(path).expanduser()
    if match["scheme"] != "gs":
        raise JaxrecError(
            f"{path} has the URL scheme {match['scheme']}, but only local paths and gs:// are supported. "
            "Mount that storage, and give the path of the mount."
        )
    from jaxrec.common.buckets import BucketPath  # importing gcsfs takes a second

    return cast(Path, BucketPath.from_url(_BUCKET_PREFIX + match["location"]))


def is_bucket_path(path: Path) -> bool:
    """Returns whether `path` is a `gs://` path."""
    return os.fspath(path).startswith(_BUCKET_PREFIX)


def is_object_storage(path: Path) -> bool:
    """Returns whether `path` is in a bucket or on a mount of one, where locks and partial writes are not shared."""
    if is_bucket_path(path):
        return True
    import psutil

    real_path = Path(os.path.realpath(path))
    mount_types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    mount_point = next((directory for directory in (real_path, *real_path.parents) if directory in mount_types), None)
    return mount_point is not None and mount_types[mount_point] in _BUCKET_MOUNT_TYPES


def get_cache_directory() -> Path:
    """Returns jaxrec's directory in the user's local cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrec"


def path_exists(path: Path) -> bool:
    """Returns whether `path` exists, even if another host has only just created it.

    gcsfuse and NFS cache a failed lookup. Listing the parent directory bypasses that cache entry, and replaces it.
    """
    if path.exists():
        return True
    if is_bucket_path(path) or path.parent == path or not path_exists(path.parent):
        return False
    with suppress(OSError):
        return path in path.parent.iterdir() and path.exists()
    return False


def list_directory(directory: Path) -> list[Path]:
    """Returns the sorted entries of `directory`, or none if it does not exist. A bucket has no empty directories."""
    try:
        return sorted(directory.iterdir()) if path_exists(directory) else []
    except FileNotFoundError:  # another process has deleted its last file
        return []


def iterate_files(path: Path) -> Iterator[Path]:
    """Yields `path` if it is a file, and otherwise the files at any depth below it."""
    if path.is_file():
        yield path
    else:
        yield from sorted(entry for entry in path.rglob("*") if is_bucket_path(entry) or not entry.is_dir())
