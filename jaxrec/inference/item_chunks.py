"""The catalog as ranking holds it: divided into shards, and each shard into equal chunks.

A shard has the items of one shard of the item tables, so no item vector moves between devices. Its local rows hold
padding, then its items in the order of their rows in `ItemOrder`, and then padding again.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxrec.common.errors import DivergenceError
from jaxrec.inference.item_order import ItemOrder
from jaxrec.models.scores import ScoreFunction
from jaxrec.parallel.chunk_map import DeviceGrid
from jaxrec.parallel.chunks import ceil_div, compute_chunk_size
from jaxrec.parallel.mesh import ITEM_AXIS

ITEM_GROUP_SIZE = 16  # the size of an item chunk is a multiple of this, for top-k
_MAX_FACTOR_MAGNITUDE = 1e17  # the product of two smaller factors does not overflow float32


class ItemChunks(NamedTuple):
    """One shard's score function over its L local rows. Outside `pmap`, each array has a leading axis of devices."""

    score_function: ScoreFunction
    is_allowed: Bool[Array, "chunks I"]  # false for padding
    item_rows: Int[Array, " L"] | None  # of each local row, in ascending order; None if the only shard has every row

    def find_insertion_points(self, item_rows: Int[Array, "..."]) -> Int[Array, "..."]:
        """Returns the first local row whose item row is at least each of `item_rows`."""
        return item_rows if self.item_rows is None else jnp.searchsorted(self.item_rows, item_rows)

    def find_local_rows(self, item_rows: Int[Array, "..."]) -> Int[Array, "..."]:
        """Returns the local row of each of `item_rows`, or padding if it is in another shard."""
        if self.item_rows is None:
            return item_rows
        local_rows = self.find_insertion_points(item_rows)
        return jnp.where(self.item_rows.take(local_rows, mode="clip") == item_rows, local_rows, 0)


class ItemLayout:
    """Assigns each item to a local row of a shard. It does not depend on the parameters."""

    def __init__(self, grid: DeviceGrid, item_order: ItemOrder, item_count: int, max_chunk_size: int):
        self._grid, self._row_count = grid, item_count + 1
        sorted_indices = item_order.get_item_indices(np.arange(1, self._row_count))
        shard_indices = sorted_indices // ceil_div(self._row_count, grid.shard_count)
        shards = [sorted_indices[shard_indices == index] for index in range(grid.shard_count)]
        min_row_count = 1 + max(map(len, shards))
        chunk_size = ITEM_GROUP_SIZE * ceil_div(compute_chunk_size(min_row_count, max_chunk_size), ITEM_GROUP_SIZE)
        self._chunk_shape = grid.shard_count, ceil_div(min_row_count, chunk_size), chunk_size

        self._item_indices = np.zeros((grid.shard_count, self._chunk_shape[1] * chunk_size), np.int32)
        for local_indices, shard in zip(self._item_indices, shards, strict=True):
            local_indices[1 : 1 + len(shard)] = shard
        self.device_item_indices = grid.transfer_shards(self._item_indices)
        self._is_item = self.transfer_mask(np.arange(self._row_count) > 0)
        self._item_rows = None
        if grid.shard_count > 1:
            item_rows = np.where(self._item_indices > 0, item_order.get_rows(self._item_indices), self._row_count)
            item_rows[:, 0] = 0
            self._item_rows = grid.transfer_shards(item_rows.astype(np.int32))

    def create_chunks(self, shards: ScoreFunction) -> ItemChunks:
        """Returns chunks that allow every item, given the result of `select_shards` or `transfer_score_function`."""
        return ItemChunks(shards, self._is_item, self._item_rows)

    def transfer_mask(self, mask: Bool[np.ndarray, " V"]) -> Bool[Array, "devices chunks I"]:
        """Moves a mask by item index to the devices, in the layout of `ItemChunks.is_allowed`."""
        return self._grid.transfer_shards(mask[self._item_indices].reshape(self._chunk_shape))

    def transfer_score_function(self, score_function: ScoreFunction) -> ScoreFunction:
        """Equals `select_shards` for a score function on the host."""
        shards = map(score_function.select_items, self._item_indices)
        return self._grid.transfer_shards(jax.tree.map(lambda *values: np.stack(values), *shards))

    def fetch_vectors(self, items: ItemChunks) -> Float[np.ndarray, "V Q"]:
        """Returns the vectors of `items` on the host, by item index."""
        shards = multihost_utils.process_allgather(items.score_function.vectors, tiled=True)[: self._grid.shard_count]
        vectors = np.empty((self._row_count, shards.shape[-1]), np.float32)
        vectors[self._item_indices] = shards
        vectors[0] = shards[0, 0]  # the padding of a later shard has another vector
        return vectors


def select_shards(
    grid: DeviceGrid, score_function: ScoreFunction, item_indices: Int[Array, "devices L"]
) -> ScoreFunction:
    """Returns each device's score function over its local rows, inside a jitted function.

    Args:
        grid: The devices.
        score_function: A score function over the catalog, without a bias.
        item_indices: `ItemLayout.device_item_indices`.
    """
    device_spec = grid.device_sharding.spec
    in_specs = PartitionSpec(ITEM_AXIS), PartitionSpec(), device_spec

    @functools.partial(jax.shard_map, mesh=grid.mesh, in_specs=in_specs, out_specs=device_spec, check_vma=False)
    def select_shard(vectors: Float[Array, "S Q"], other_terms: ScoreFunction, indices: Int[Array, "1 L"]) -> object:
        shard = other_terms.select_items(indices[0])._replace(vectors=vectors[indices[0] % len(vectors)])
        return jax.tree.map(lambda values: values[None], shard)

    vectors = score_function.vectors
    padded_vectors = jnp.pad(vectors, ((0, -len(vectors) % grid.shard_count), (0, 0)))
    return select_shard(padded_vectors, score_function._replace(vectors=jnp.zeros((1, 1))), item_indices)


def is_finite_factor(values: Float[Array, "..."]) -> Bool[Array, "..."]:
    """Returns whether each value of a query or an item vector gives finite scores, which is cheaper to check."""
    return abs(values) < _MAX_FACTOR_MAGNITUDE


def require_finite(is_finite: Bool[np.ndarray, "..."]) -> None:
    """Raises a DivergenceError if any result of `is_finite_factor` is false."""
    if not is_finite.all():
        raise DivergenceError(
            "The model gives NaN or infinite scores. Train it again with a lower train.learning_rate."
        )
