"""Users as ranking holds them: in equal chunks on the devices, with their queries and item lists."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxrec.data.sequences import EventSequences, SeenItems
from jaxrec.inference.item_chunks import ItemChunks, is_finite_factor, require_finite
from jaxrec.inference.item_order import ItemOrder
from jaxrec.models.scores import Query
from jaxrec.parallel.chunk_map import DeviceGrid, pad_ragged_chunks, split_into_chunks
from jaxrec.parallel.chunks import ceil_div, next_power_of_two

MAX_ONLINE_USER_COUNT = 8  # a chunk of up to this many users is optimized for latency
_MAX_RESERVED_PAIR_COUNT = 2**15


# The distinct (user, item) pairs of a chunk of users: offsets within the chunk, and item rows, padded with 0.
UserItemPairs = Int[Array | np.ndarray, "2 S"]


class ItemLists(NamedTuple):
    """The items that a chunk of users may get."""

    excluded: UserItemPairs  # seen items, which are not ranked
    allowed: UserItemPairs | None  # if given, no other pair is ranked
    blocked: UserItemPairs | None


class UserChunk(NamedTuple):
    """The queries of U users, and their item lists. Items are identified by their rows in `ItemOrder`."""

    queries: Query
    lists: ItemLists


class UserLayout:
    """Assigns each user to a position in a chunk. It does not depend on the parameters."""

    def __init__(self, grid: DeviceGrid, order: Int[np.ndarray, " U"], max_chunk_size: int):
        """Takes the index of the user at each position, in `order`."""
        self.grid, self._order = grid, order
        self._positions = np.argsort(order)
        # XLA multiplies by two columns faster than by one.
        self._chunk_size = min(max_chunk_size, next_power_of_two(max(2, len(order))))

    def transfer_values(self, tree: Any) -> list[Any]:
        """Moves a pytree with a row for each user to the devices, as calls of zero-padded chunks."""
        chunks = jax.tree.map(lambda values: split_into_chunks(values[self._order], self._chunk_size), tree)
        return self.grid.transfer_device_calls(chunks)

    def transfer_item_lists(
        self,
        item_order: ItemOrder,
        item_count: int,
        excluded: EventSequences | None,
        allowed: EventSequences | None,
        blocked: EventSequences | None,
    ) -> list[ItemLists]:
        """Moves each user's lists of item indices to the devices, as calls of chunks."""
        chunk_size, chunk_count = self._chunk_size, ceil_div(len(self._order), self._chunk_size)
        # A small request reserves pairs for any history, so that no history length causes a compilation.
        is_online = chunk_size <= MAX_ONLINE_USER_COUNT
        min_pair_count = min(item_count * chunk_size, _MAX_RESERVED_PAIR_COUNT) if is_online else 1

        def create_pairs(item_lists: EventSequences | None) -> UserItemPairs:
            user_indices = item_indices = np.zeros(0, np.int64)
            if item_lists is not None:
                distinct_items = SeenItems(item_lists[self._order], item_count)
                user_indices, item_indices = distinct_items.sequence_indices, distinct_items.item_indices
            chunk_indices, user_offsets = np.divmod(user_indices, chunk_size)
            pairs = np.stack([user_offsets, item_order.get_rows(item_indices)])
            return pad_ragged_chunks(chunk_indices, pairs, chunk_count, min_pair_count)[0]

        lists = ItemLists(
            excluded=create_pairs(excluded),
            allowed=None if allowed is None else create_pairs(allowed),
            blocked=None if blocked is None else create_pairs(blocked),
        )
        return self.grid.transfer_device_calls(lists)

    def restore_order(self, results: Any) -> Any:
        """Maps a host pytree with a row for each position to one with a row for each user."""
        return jax.tree.map(lambda values: values[self._positions], results)


@dataclass(frozen=True)
class UserChunks:
    """Users that are ready for ranking."""

    layout: UserLayout
    calls: list[UserChunk]  # each array has the leading axes [devices, chunks]

    def map_chunks(self, function: Callable, static_input: Hashable, items: ItemChunks, *inputs: Sequence[Any]) -> Any:
        """Computes `function(grid, static_input, items, users, *inputs)` for each chunk of users, with `pmap`.

        Args:
            function: Returns a pytree with a row for each user of the chunk.
            static_input: A value that the function is compiled for.
            items: The catalog.
            *inputs: Results of `layout.transfer_values`.

        Returns:
            The function's rows for all users, on the host.

        Raises:
            DivergenceError: If a query is not finite.
        """
        calls = list(zip(self.calls, *inputs, strict=True))
        results, is_finite = self.layout.grid.map_chunks(_apply_and_check, (function, static_input), items, calls)
        require_finite(is_finite)
        return self.layout.restore_order(results)


def _apply_and_check(
    grid: DeviceGrid, static_inputs: tuple[Callable, Hashable], items: ItemChunks, chunk: tuple
) -> tuple[Any, Bool[Array, " leaves"]]:
    function, static_input = static_inputs
    is_finite = jnp.stack([is_finite_factor(values).all() for values in jax.tree.leaves(chunk[0].queries)])
    return function(grid, static_input, items, *chunk), is_finite
