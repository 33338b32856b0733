"""CRC-32 checksums of arrays. TensorStore verifies its index, but not every byte of an array."""

import zlib
from typing import Any

import jax
import numpy as np

from jaxrec.parallel.processes import all_gather_processes


def compute_checksum(tree: Any) -> int:
    """Returns the sum of the leaves' checksums. With a row-sharded leaf, every process must call it."""
    return sum(
        _compute_sharded_checksum(leaf) if isinstance(leaf, jax.Array) else _update_checksum(0, leaf)
        for leaf in jax.tree.leaves(tree)
    )


def verify_checksum(tree: Any, checksum: int) -> None:
    """Raises a ValueError unless `tree` has `checksum`."""
    if checksum != compute_checksum(tree):
        raise ValueError("its checksum is wrong")


def _update_checksum(checksum: int, values: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8), checksum)


def _compute_sharded_checksum(array: jax.Array) -> int:
    """Passes the running checksum through the shards in row order, so that no process reads another's shard."""
    indices_by_device: Any = array.sharding.devices_indices_map(array.shape)
    devices_by_start_row = {index[0].start or 0: device for device, index in indices_by_device.items()}
    local_shards = {shard.device: shard.data for shard in array.addressable_shards}
    checksum = 0
    for _, device in sorted(devices_by_start_row.items()):
        if device in local_shards:
            checksum = _update_checksum(checksum, local_shards[device])
        checksum = int(all_gather_processes(np.array([checksum], np.uint32))[device.process_index])
    return checksum
