"""Locates, downloads and verifies a source's file."""

import hashlib
import http.client
import os
import shutil
import urllib.request
import zipfile
from pathlib import Path

from jaxrec.common.errors import JaxrecError
from jaxrec.common.files import copy_file, write_atomically
from jaxrec.common.logs import get_logger
from jaxrec.common.paths import get_cache_directory, is_bucket_path, parse_path
from jaxrec.datasets.sources import Source

logger = get_logger(__name__)

_TIMEOUT_S = 8
_SHA256_HEX_LENGTH = 64


def compute_git_blob_id(path: Path) -> str:
    """Returns the digest that `git hash-object` prints."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(b"blob %d\0" % path.stat().st_size)).hexdigest()


def compute_sha256(path: Path) -> str:
    """Returns the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_local_directory(download_directory: Path) -> Path:
    """Returns where the files of `download_directory` are read. The readers need a local copy of a bucket's files."""
    return get_cache_directory() / "downloads" if is_bucket_path(download_directory) else download_directory


def find_existing_file(source: Source, download_directory: Path) -> Path | None:
    """Returns the source's file in JAXREC_RAW_DIR or else among the downloads, or None if neither has it."""
    paths = (directory / source.relative_path for directory in list_search_directories(download_directory))
    return next((path for path in paths if path.is_file()), None)


def fetch_source(source: Source, download_directory: Path) -> Path:
    """Returns the verified and extracted local file of a source. It is downloaded if there is no copy.

    Raises:
        JaxrecError: If the download fails, or the file is not the published one.
    """
    local_directory = _get_local_directory(download_directory)
    path, existing_path = local_directory / source.relative_path, find_existing_file(source, download_directory)
    if existing_path is None:
        manual_path = list_search_directories(download_directory)[0] / source.relative_path
        _download_file(source, path, recovery_hint=f"Fetch {source.url} and save it as {manual_path}.")
        if is_bucket_path(download_directory):
            copy_file(path, download_directory / source.relative_path)
    else:
        error_prefix = f"{existing_path} is not the authors' file"
        recovery_hint = "Replace it, or read it anyway with data.path."
        if is_bucket_path(existing_path):
            with write_atomically(path) as temporary_path:
                copy_file(existing_path, temporary_path)
                _verify_file(temporary_path, source, error_prefix, recovery_hint)
        else:
            path = existing_path
            _verify_file(path, source, error_prefix, recovery_hint)
    if source.archive_member:
        return _extract_member(path, source.archive_member, local_directory / source.archive_member)
    return path


def list_search_directories(download_directory: Path) -> list[Path]:
    """Returns the directories that may have a source's file, in order of precedence."""
    raw_directories = [parse_path(directory)] if (directory := os.environ.get("JAXREC_RAW_DIR")) else []
    directories = dict.fromkeys([*raw_directories, _get_local_directory(download_directory), download_directory])
    return sorted(directories, key=is_bucket_path)


def _download_file(source: Source, path: Path, recovery_hint: str) -> None:
    logger.info(f"Downloading {source.url}")
    with write_atomically(path) as temporary_path:
        with temporary_path.open("wb") as file:
            try:
                with urllib.request.urlopen(source.url, timeout=_TIMEOUT_S) as response:
                    if response.length is None and not response.chunked and not source.digest:
                        raise http.client.HTTPException("without a Content-Length, truncation cannot be detected")
                    shutil.copyfileobj(response, file)
                    if response.length:
                        raise http.client.HTTPException(f"the last {response.length:,} bytes are missing")
            except (OSError, http.client.HTTPException) as error:
                raise JaxrecError(f"The download failed ({error}). {recovery_hint}") from None
        _verify_file(temporary_path, source, "The download is truncated or modified", recovery_hint)


def _verify_file(path: Path, source: Source, error_prefix: str, recovery_hint: str) -> None:
    if source.digest:
        digest = compute_sha256(path) if len(source.digest) == _SHA256_HEX_LENGTH else compute_git_blob_id(path)
        if digest != source.digest:
            raise JaxrecError(f"{error_prefix}: its digest is {digest}, not {source.digest}. {recovery_hint}")
    with path.open("rb") as file:
        if file.read(100).lstrip().startswith(b"<"):
            raise JaxrecError(f"{error_prefix}: it is a web page. {recovery_hint}")
        file.seek(max(0, path.stat().st_size - 1))
        if source.relative_path.endswith(".csv") and file.read() != b"\n":  # unlike gzip, CSV has no end-of-file marker
            raise JaxrecError(f"{error_prefix}: it ends in the middle of a line. {recovery_hint}")


def _extract_member(archive_path: Path, member: str, output_path: Path) -> Path:
    if not output_path.is_file():
        with (
            write_atomically(output_path) as temporary_path,
            zipfile.ZipFile(archive_path) as archive,
            temporary_path.open("wb") as file,
        ):
            shutil.copyfileobj(archive.open(member), file)
    return output_path
