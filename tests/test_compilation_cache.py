"""The compilation cache recovers from an interrupted write."""

import os
import subprocess
import sys

PROGRAM = """
from pathlib import Path

import jax
from jaxrec.parallel.compilation_cache import enable_compilation_cache

enable_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(jax.lax.sin)(1.0)
(entry,) = Path(jax.config.jax_compilation_cache_dir).glob("*sin*-cache")
entry.write_bytes(entry.read_bytes()[:100])

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for _ in range(2):
    jax.clear_caches()
    jax.jit(jax.lax.sin)(1.0)
print(events.count("/jax/compilation_cache/cache_hits"))
"""


def test_truncated_cache_entry_is_rewritten(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    process = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert process.stdout.strip() == "1", process.stderr
