"""Memory limits of devices and containers."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import jax

from jaxrec.common.errors import MEMORY_HINT, JaxrecError


def read_cgroup_memory_limit(root: Path = Path("/")) -> int | None:
    """Reads the memory limit that a container or a job scheduler has set for this process.

    Args:
        root: The directory that contains `proc` and `sys`.

    Returns:
        The lowest limit in bytes of the process's cgroup (v1 or v2) and its ancestors, or None if none is set.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return None
    limits = []
    for membership in memberships:
        _, controllers, cgroup_path = membership.split(":", 2)
        if not controllers:
            mount, file_name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, file_name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # A container mounts its own cgroup as the root, so only the last ancestor may exist.
        cgroup = PurePosixPath(cgroup_path.lstrip("/"))
        for directory in cgroup, *cgroup.parents:
            with suppress(OSError, ValueError):  # in v2, "max" means no limit
                limits.append(int((mount / directory / file_name).read_text()))
    return min(limits, default=None)


class MemoryLimit(NamedTuple):
    """The memory that one device can use."""

    size_bytes: int
    description: str  # completes a sentence, before the size


def get_host_memory_limit() -> MemoryLimit:
    """Returns the memory of the host, or that of the cgroup if it is less."""
    host_bytes, cgroup_limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), read_cgroup_memory_limit()
    if cgroup_limit is not None and cgroup_limit < host_bytes:
        return MemoryLimit(cgroup_limit, "the memory limit of this container or job (its cgroup) is")
    return MemoryLimit(host_bytes, "the CPU has")


def get_memory_limit() -> MemoryLimit:
    """Returns the memory of an accelerator or, on a CPU, that of the host."""
    device = jax.local_devices()[0]
    device_limit = (device.memory_stats() or {}).get("bytes_limit")
    return MemoryLimit(device_limit, f"the {device.platform.upper()} has") if device_limit else get_host_memory_limit()


def count_bytes(tree: Any) -> int:
    """Returns the total size of the leaves of `tree`, which are arrays or shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def require_memory(required_bytes: int) -> None:
    """Checks that the parameters and the optimizer state fit on a device, before they are allocated.

    Linux overcommits memory and later kills the process with no message, and a GPU compiler's error is obscure.

    Raises:
        JaxrecError: If `required_bytes` exceeds the memory of the device, the host or the cgroup.
    """
    limit = get_memory_limit()
    if required_bytes > limit.size_bytes:
        sharding_hint = " train.item_shards divides item tables among devices." if jax.device_count() > 1 else ""
        raise JaxrecError(
            f"The memory would run out: the parameters and the optimizer state need {required_bytes / 1e9:,.1f} GB, "
            f"and {limit.description} {limit.size_bytes / 1e9:,.1f} GB. {MEMORY_HINT}{sharding_hint}"
        )
