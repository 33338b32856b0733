"""The memory check under a container's or a scheduler's limit."""

import pytest

import jaxrec
from jaxrec.parallel import memory

V1_UNLIMITED = 9223372036854771712
CGROUP_LAYOUTS = {
    "v2 container": ("0::/", {"memory.max": 5000}, 5000),
    "v2 ancestor": ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": "max"}, 5000),
    "v2 unlimited": ("0::/job", {"job/memory.max": "max", "other/memory.max": 5000}, None),
    "v1 container": ("5:cpu:/docker/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 5000}, 5000),
    "v1 job": (
        "4:memory:/job\n0::/",
        {"memory/job/memory.limit_in_bytes": 5000, "memory/memory.limit_in_bytes": V1_UNLIMITED},
        5000,
    ),
}


@pytest.mark.parametrize("layout", CGROUP_LAYOUTS)
def test_cgroup_memory_limit_is_lowest_of_ancestors(layout, tmp_path):
    membership, limit_files, expected = CGROUP_LAYOUTS[layout]
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in limit_files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.read_cgroup_memory_limit(tmp_path) == expected


def test_cgroup_memory_limit_is_none_without_proc(tmp_path):
    assert memory.read_cgroup_memory_limit(tmp_path) is None


def test_memory_check_applies_cgroup_limit_on_cpu(monkeypatch):
    cpu_devices = memory.jax.devices("cpu")
    monkeypatch.setattr(memory.jax, "local_devices", lambda: cpu_devices)
    monkeypatch.setattr(memory, "read_cgroup_memory_limit", lambda: 500_000_000)
    memory.require_memory(400_000_000)
    with pytest.raises(jaxrec.JaxrecError, match=r"need 0\.6 GB, and the memory limit of this container.* 0\.5 GB"):
        memory.require_memory(600_000_000)
