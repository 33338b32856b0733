"""`gs://` paths: `etils.epath` over gcsfs, which Orbax and TFDS use too."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from etils.epath.backend import fsspec_backend
from etils.epath.gpath import PosixGPath

from jaxrec.common.errors import JaxrecError

# gcsfs expands `*`, `?` and `[` as a glob, and Orbax ends a URL at `?` and `#`.
_URL_PATTERN = re.compile(r"gs://[a-z0-9][a-z0-9._-]+(/[^*?\[#]*)?")
_BUCKET_ROOT_PART_COUNT = 3  # epath represents gs://BUCKET as /gs/BUCKET


class BucketPath(PosixGPath):
    """An `epath.Path` in which the methods that jaxrec uses behave as they do in `pathlib.Path`."""

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Returns the path of `url`, and configures gcsfs for a directory that several processes write.

        Raises:
            JaxrecError: If `url` is invalid, its bucket does not exist, or gcsfs is not installed.
        """
        if not _URL_PATTERN.fullmatch(url) or ".." in url.split("/"):
            raise JaxrecError(f"{url} must have the form gs://BUCKET/PATH, without `..` or any of `*?[#`.")
        os.environ.setdefault("EPATH_USE_TF", "false")  # otherwise epath imports TensorFlow if it is installed
        path = cls(url)
        try:
            # gcsfs would cache each listing forever, and so miss what TensorStore and other hosts write.
            path.file_system.dircache.use_listings_cache = False
        except ImportError:
            raise JaxrecError(f'{url} needs gcsfs. In the jaxrec directory, run: pip install ".[gcs]"') from None
        _require_bucket(path.parts[_BUCKET_ROOT_PART_COUNT - 1])
        return path

    @property
    def file_system(self) -> Any:
        """The `gcsfs.GCSFileSystem` that epath shares among its users."""
        return fsspec_backend.fs(self)

    @property
    def parent(self) -> Self:
        """The parent directory. That of the bucket is the bucket itself."""
        return self if len(self.parts) <= _BUCKET_ROOT_PART_COUNT else super().parent

    @property
    def parents(self) -> tuple[Self, ...]:
        """The directories above this path, up to the bucket."""
        return () if self.parent == self else (self.parent, *self.parent.parents)

    def resolve(self, strict: bool = False) -> Self:
        """Returns this path, as does `absolute`. epath would prefix it with the working directory."""
        return self

    def iterdir(self) -> Iterator[Self]:
        """Yields the entries, except the placeholder object that gcsfuse creates for the directory itself."""
        entries = (type(self)(f"gs://{name}") for name in self.file_system.ls(str(self), detail=False))
        return (entry for entry in entries if entry != self)

    def rglob(self, pattern: str) -> Iterator[Self]:
        """Yields the files at any depth whose name matches `pattern`."""
        names = self.file_system.find(f"{self}/")
        paths = (type(self)(f"gs://{name}") for name in names if not name.endswith("/"))
        return (path for path in paths if path != self and path.match(pattern))

    def read_bytes(self) -> bytes:
        """Returns the object's content."""
        return self.file_system.cat_file(str(self))

    def create_exclusively(self, content: bytes) -> None:
        """Creates the object under the precondition that it does not exist, or raises FileExistsError."""
        self.file_system.pipe_file(str(self), content, mode="create")

    def upload_from(self, local_path: Path) -> None:
        """Creates or replaces the object. It changes only once the whole file has been sent."""
        self.file_system.put_file(str(local_path), str(self))

    def download_to(self, local_path: Path) -> None:
        """Copies the object to a local file."""
        self.file_system.get_file(str(self), str(local_path))


@functools.cache
def _require_bucket(name: str) -> None:
    """Lists one object, because reading the bucket's own metadata needs a further permission."""
    try:
        fsspec_backend.fs(f"gs://{name}").call("GET", "b/{}/o", name, maxResults=1)
    except FileNotFoundError:
        raise JaxrecError(f"The bucket gs://{name} does not exist. Check its name, or create it.") from None
