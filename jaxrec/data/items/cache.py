"""A disk cache of encoded text, keyed by content. Deleting it costs only time."""

import hashlib
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from jaxrec.common.errors import JaxrecError
from jaxrec.common.files import write_atomically
from jaxrec.common.hashing import compute_fingerprint
from jaxrec.common.paths import get_cache_directory

Arrays = dict[str, np.ndarray]

MIN_CACHED_ROW_COUNT = 1000
_MAX_CACHE_BYTES = 2**32
_CACHE_VERSION = 1  # increase it when the encoding of a text changes


def get_cached_arrays(key_parts: list[str], row_count: int, compute_arrays: Callable[[], Arrays]) -> Arrays:
    """Loads the arrays of a key, or computes and stores them. A corrupt or unwritable cache only causes a miss.

    Args:
        key_parts: Digests of all inputs of `compute_arrays`.
        row_count: The number of texts. Fewer than `MIN_CACHED_ROW_COUNT` are not cached.
        compute_arrays: Computes the arrays.
    """
    if row_count < MIN_CACHED_ROW_COUNT:
        return compute_arrays()
    cache_directory = get_cache_directory() / "text"
    path = cache_directory / f"{compute_fingerprint(_CACHE_VERSION, key_parts)}.npz"
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
        return dict(np.lib.npyio.NpzFile(file))
    arrays = compute_arrays()
    with suppress(OSError, JaxrecError):
        _evict_oldest_entries(cache_directory)
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, **arrays)  # type: ignore[arg-type]
    return arrays


def hash_arrays(arrays: Arrays) -> str:
    """Returns a digest of `arrays`, for a cache key."""
    return compute_fingerprint({name: hashlib.sha256(arrays[name].tobytes()).hexdigest() for name in sorted(arrays)})


def _evict_oldest_entries(cache_directory: Path) -> None:
    total_bytes = 0
    for path in sorted(cache_directory.glob("*.npz"), key=lambda path: -path.stat().st_mtime):
        total_bytes += path.stat().st_size
        if total_bytes > _MAX_CACHE_BYTES:
            path.unlink()
