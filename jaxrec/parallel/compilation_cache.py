"""The persistent cache of compiled steps."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from jaxrec.common.paths import get_cache_directory


def enable_compilation_cache() -> None:
    """Enables JAX's persistent cache in the user's cache directory, unless the program has configured a cache."""
    if getattr(jax.config, "jax_compilation_cache_dir") is None:  # noqa: B009
        cache_directory = get_cache_directory() / "xla"
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        _delete_unreadable_cache_entries(cache_directory)
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _delete_unreadable_cache_entries(cache_directory: Path) -> None:
    """Makes a failed cache read delete its entry, so that JAX stores the executable that it compiles next.

    JAX never overwrites an entry, even one that a kill or a full disk truncated. It has no public hook that receives
    the entry's key, so this wraps a private function, and does nothing on a JAX version without that function.
    """
    try:
        from jax._src import compilation_cache

        read_entry = compilation_cache.get_executable_and_time
    except (ImportError, AttributeError):
        return

    def read_or_delete_entry(cache_key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read_entry(cache_key, *args, **kwargs)
        except Exception:
            with suppress(OSError):
                (cache_directory / f"{cache_key}-cache").unlink()
            raise

    compilation_cache.get_executable_and_time = read_or_delete_entry
