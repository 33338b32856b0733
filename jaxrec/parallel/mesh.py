"""The device meshes, and transfer of arrays to them."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrec.common.errors import JaxrecError

Tree = TypeVar("Tree")

DEVICE_AXIS = "devices"  # the mesh axis along which the rows of a batch are sharded
REPLICA_AXIS, ITEM_AXIS = "replicas", "items"  # the axes of `create_item_mesh`


def create_mesh() -> Mesh:
    """Returns a one-dimensional mesh of every device of every process."""
    return Mesh(_list_devices(), (DEVICE_AXIS,))


def create_item_mesh(shard_count: int) -> Mesh:
    """Returns every device, in groups of `shard_count` adjacent devices that share one copy of each item table.

    Raises:
        JaxrecError: If `shard_count` does not divide the number of devices.
    """
    if jax.device_count() % shard_count:
        raise JaxrecError(
            f"train.item_shards ({shard_count}) must divide the number of devices ({jax.device_count()})."
        )
    return Mesh(_list_devices().reshape(-1, shard_count), (REPLICA_AXIS, ITEM_AXIS))


def _list_devices() -> np.ndarray:
    """Orders the devices by process, as `pmap` does."""
    return np.array(sorted(jax.devices(), key=lambda device: device.process_index))


def transfer_array(array: Any, sharding: NamedSharding) -> jax.Array:
    """Returns `array` with `sharding`. Every process must pass equal values, and transfers only its own shards."""
    if sharding.is_fully_addressable or (isinstance(array, jax.Array) and not array.is_fully_addressable):
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(np.shape(array), sharding, np.asarray(array).__getitem__)


def replicate(tree: Tree, mesh: Mesh) -> Tree:
    """Copies each leaf of `tree` to every device of `mesh`. Every process must pass equal values."""
    sharding = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda leaf: transfer_array(leaf, sharding), tree)
