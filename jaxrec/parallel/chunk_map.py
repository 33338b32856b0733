"""Divides equal chunks among the devices of every process, and maps a function over them with `pmap`."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, Shaped

from jaxrec.parallel.chunks import ceil_div, next_power_of_two
from jaxrec.parallel.mesh import DEVICE_AXIS, ITEM_AXIS, REPLICA_AXIS

_MAX_CHUNKS_PER_CALL = 8  # on each device; enough to amortize the overhead of a call


@dataclass(frozen=True)
class DeviceGrid:
    """The devices of `create_item_mesh`. Each replica takes other chunks, and each of its devices holds other items.

    A call is the chunks that one execution of a compiled function takes. Its shape is bounded, so any number of chunks
    needs only a few compilations.
    """

    mesh: Mesh

    @property
    def replica_count(self) -> int:
        return self.mesh.shape[REPLICA_AXIS]

    @property
    def shard_count(self) -> int:
        return self.mesh.shape[ITEM_AXIS]

    @functools.cached_property
    def device_sharding(self) -> NamedSharding:
        """The sharding of an array whose leading axis has one entry for each device."""
        return NamedSharding(self.mesh, PartitionSpec((REPLICA_AXIS, ITEM_AXIS)))

    @functools.cached_property
    def replicated_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def transfer_replica_calls(self, chunks: Any) -> list[Any]:
        """Splits a host pytree of [chunks, ...] into calls of device arrays [replicas, chunks, ...], for `jit`."""
        return self._transfer_calls(chunks, NamedSharding(self.mesh, PartitionSpec(REPLICA_AXIS)), copy_count=1)

    def transfer_device_calls(self, chunks: Any) -> list[Any]:
        """Splits a host pytree of [chunks, ...] into calls of device arrays [devices, chunks, ...], for `pmap`."""
        return self._transfer_calls(chunks, self.device_sharding, copy_count=self.shard_count)

    def transfer_shards(self, shards: Any) -> Any:
        """Copies a host pytree of [shards, ...] to every replica, as device arrays [devices, ...]."""
        return jax.tree.map(
            lambda values: _transfer_array(np.concatenate([values] * self.replica_count), self.device_sharding), shards
        )

    def map_chunks(self, function: Callable, static_input: Hashable, shards: Any, calls: Sequence[Any]) -> Any:
        """Computes `function(self, static_input, shard, chunk)` for every chunk, on each device of its replica.

        Args:
            function: Returns a pytree whose leaves have a leading axis of rows, and are equal within a replica.
            static_input: A value that the function is compiled for.
            shards: A pytree of device arrays [devices, ...], whose entry is the device's `shard` for every chunk.
            calls: Pytrees in the layout of `transfer_device_calls`.

        Returns:
            The rows of all chunks and then of the calls' padding, concatenated on the host of every process.
        """
        if self.mesh.is_multi_process:
            shards, calls = jax.tree.map(self._get_local_entries, (shards, calls))
        pmapped_function = _pmap_chunk_function(self, function, static_input)
        results = jax.device_get([pmapped_function(shards, call) for call in calls])
        return jax.tree.map(lambda *values: np.concatenate(values), *results)

    def sum_over_shards(self, tree: Any) -> Any:
        """Sums a pytree over the devices of a replica, inside the function of `map_chunks`."""
        return tree if self.shard_count == 1 else jax.lax.psum(tree, DEVICE_AXIS, axis_index_groups=self._replicas)

    def concatenate_over_shards(self, values: Shaped[Array, "N K"]) -> Shaped[Array, "N shards*K"]:
        """Concatenates the columns of the devices of a replica, inside the function of `map_chunks`."""
        return jax.lax.all_gather(values, DEVICE_AXIS, axis_index_groups=self._replicas, axis=1, tiled=True)

    @property
    def _replicas(self) -> list[list[int]]:
        return np.arange(self.mesh.size).reshape(self.mesh.devices.shape).tolist()

    def _transfer_calls(self, chunks: Any, sharding: NamedSharding, copy_count: int) -> list[Any]:
        """Returns calls whose leading axis has `copy_count` adjacent copies of each replica's chunks."""
        leaves, structure = jax.tree.flatten(chunks)
        chunk_count, replica_count = len(leaves[0]), self.replica_count
        chunks_per_replica = min(_MAX_CHUNKS_PER_CALL, next_power_of_two(ceil_div(chunk_count, replica_count)))
        call_size = replica_count * chunks_per_replica

        def transfer_call(values: np.ndarray) -> Array:
            if len(values) < call_size:
                values = split_into_chunks(values, call_size)[0]
            values = values.reshape(replica_count, chunks_per_replica, *values.shape[1:])
            return _transfer_array(values if copy_count == 1 else values.repeat(copy_count, axis=0), sharding)

        return [
            jax.tree.unflatten(structure, [transfer_call(values[start : start + call_size]) for values in leaves])
            for start in range(0, chunk_count, call_size)
        ]

    def _get_local_entries(self, values: Array) -> Array:
        """Returns this process's entries of a [devices, ...] array without a copy, as `pmap` requires."""
        entries = [shard.data for shard in values.addressable_shards]
        sharding = NamedSharding(Mesh(np.array(self.mesh.local_devices), (DEVICE_AXIS,)), PartitionSpec(DEVICE_AXIS))
        return jax.make_array_from_single_device_arrays((len(entries), *values.shape[1:]), sharding, entries)


@functools.cache
def _pmap_chunk_function(grid: DeviceGrid, function: Callable, static_input: Hashable) -> Callable:
    def gather_rows(values: Shaped[Array, "chunks rows ..."]) -> Shaped[Array, "call_rows ..."]:
        row_shape = values.shape[2:]
        if grid.mesh.size > 1:  # the compiler keeps a collective of one device
            values = jax.lax.all_gather(values, DEVICE_AXIS)[:: grid.shard_count]
        return values.reshape(-1, *row_shape)

    def map_device_chunks(shard: Any, chunks: Any) -> Any:
        return jax.tree.map(gather_rows, jax.lax.map(functools.partial(function, grid, static_input, shard), chunks))

    return jax.pmap(map_device_chunks, DEVICE_AXIS, out_axes=None, devices=list(grid.mesh.devices.flat))


def _transfer_array(values: np.ndarray, sharding: NamedSharding) -> Array:
    """Equals `device_put` with a fraction of its overhead, which would dominate a request for one user."""
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def split_into_chunks(rows: np.ndarray, chunk_size: int) -> np.ndarray:
    """Reshapes [N, ...] to [chunks, chunk_size, ...], padded with zeros."""
    padded = np.zeros((ceil_div(len(rows), chunk_size) * chunk_size, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded.reshape(-1, chunk_size, *rows.shape[1:])


def pad_ragged_chunks(
    chunk_indices: Int[np.ndarray, " N"], values: Int[np.ndarray, "... N"], chunk_count: int, min_size: int
) -> tuple[Int[np.ndarray, "chunks ... C"], Int[np.ndarray, " N"]]:
    """Arranges `values` in one zero-padded row per chunk.

    Args:
        chunk_indices: The chunk of each value, in ascending order.
        values: The values, along the last axis.
        chunk_count: The number of rows.
        min_size: The minimum row length. The length is rounded up to a power of two.

    Returns:
        The rows, and the index of each value in the flattened rows.
    """
    columns = np.arange(len(chunk_indices)) - np.searchsorted(chunk_indices, np.arange(chunk_count))[chunk_indices]
    row_length = next_power_of_two(max(min_size, columns.max(initial=0) + 1))
    padded = np.zeros((chunk_count, *values.shape[:-1], row_length), np.int32)
    padded[chunk_indices, ..., columns] = np.moveaxis(values, -1, 0)
    return padded, chunk_indices * row_length + columns
