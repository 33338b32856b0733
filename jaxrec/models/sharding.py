"""Divides the rows of item tables among devices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrec.models.base import is_item_table
from jaxrec.parallel.chunks import ceil_div
from jaxrec.parallel.memory import count_bytes
from jaxrec.parallel.mesh import ITEM_AXIS, create_item_mesh, transfer_array

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class ItemSharding:
    """The layout of parameters and optimizer state: item tables are sharded by row, and other arrays are replicated.

    JAX requires equal shards outside a jitted function, so tables are padded with zeros to `padded_row_count` there.

    Attributes:
        item_count: The number of items. A table has one more row, for the padding index.
        shard_count: The number of devices that share each table. It must divide the number of devices.
    """

    item_count: int
    shard_count: int = 1

    @property
    def mesh(self) -> Mesh:
        return create_item_mesh(self.shard_count)

    @property
    def padded_row_count(self) -> int:
        return ceil_div(self.item_count + 1, self.shard_count) * self.shard_count

    def get_shardings(self, tree: Any) -> Any:
        """Returns the sharding of each leaf of `tree`, which may be padded, and may hold shapes instead of arrays."""
        mesh = self.mesh

        def get_sharding(path: tuple, leaf: Any) -> NamedSharding:
            is_sharded = self.shard_count > 1 and self._is_table(path, leaf)
            return NamedSharding(mesh, PartitionSpec(ITEM_AXIS) if is_sharded else PartitionSpec())

        return jax.tree.map_with_path(get_sharding, tree)

    def count_device_bytes(self, tree: Any) -> int:
        """Returns the size of one device's part of `tree`, which may hold shapes instead of arrays."""
        return sum(
            count_bytes(leaf) // (self.shard_count if self._is_table(path, leaf) else 1)
            for path, leaf in jax.tree.leaves_with_path(tree)
        )

    def shard_tree(self, tree: Tree) -> Tree:
        """Pads the tables of `tree`, and moves it to the devices. Every process must pass equal values."""
        return jax.tree.map(transfer_array, self.pad_tables(tree), self.get_shardings(tree))

    def constrain_tree(self, tree: Tree) -> Tree:
        """Makes the compiler keep `tree` in this layout, inside a jitted function."""
        return tree if self.shard_count == 1 else jax.lax.with_sharding_constraint(tree, self.get_shardings(tree))

    def pad_tables(self, tree: Tree) -> Tree:
        """Appends rows of zeros to each table, up to `padded_row_count`."""

        def pad_table(table: Any) -> Any:
            padding = [(0, self.padded_row_count - len(table))] + [(0, 0)] * (table.ndim - 1)
            return table.__array_namespace__().pad(table, padding)

        return self._resize_tables(pad_table, tree, self.padded_row_count)

    def trim_padding(self, tree: Tree) -> Tree:
        """Inverts `pad_tables`. Call it on host arrays, or inside a jitted function."""
        return self._resize_tables(lambda table: table[: self.item_count + 1], tree, self.item_count + 1)

    def _resize_tables(self, resize: Callable, tree: Tree, row_count: int) -> Tree:
        def resize_leaf(path: tuple, leaf: Any) -> Any:
            return resize(leaf) if self._is_table(path, leaf) and len(leaf) != row_count else leaf

        return jax.tree.map_with_path(resize_leaf, tree)

    def _is_table(self, path: tuple, leaf: Any) -> bool:
        return any(is_item_table(path, np.shape(leaf), count) for count in (self.item_count, self.padded_row_count - 1))
