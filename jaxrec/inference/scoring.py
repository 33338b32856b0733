"""Scores a chunk of users against a shard of the catalog, one chunk of items at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from jaxrec.inference.item_chunks import ItemChunks
from jaxrec.inference.user_chunks import MAX_ONLINE_USER_COUNT, UserChunk, UserItemPairs
from jaxrec.models.scores import get_range_offsets
from jaxrec.parallel.chunks import ceil_div

_WORD_BITS = 32


def reduce_scores(
    items: ItemChunks, users: UserChunk, update: Callable, initial: Any, target_rows: Int[Array, " U"] | None = None
) -> Any:
    """Reduces the scores of a whole shard, without holding them all in memory.

    Args:
        items: The shard.
        users: One chunk of users.
        update: Maps (state, scores [I, U], the chunk's first local row, target scores [U] or None) to the next state.
            An item that is excluded, blocked or not allowed has the score -inf.
        initial: The first state.
        target_rows: One local row for each user, to score along with every chunk.
    """
    users = _convert_to_local_rows(items, users)
    user_count, (excluded_users, excluded_rows) = len(users.queries.hidden), users.lists.excluded
    is_allowed = items.is_allowed
    if user_count <= MAX_ONLINE_USER_COUNT:  # slicing a chunk would cost more than scoring it
        is_allowed = is_allowed.reshape(1, -1)
    chunk_count, chunk_size = is_allowed.shape
    permitted_bits = _pack_permitted_pairs(users, is_allowed.size)

    def update_with_chunk(chunk_index: Array, state: Any) -> Any:
        start = chunk_index * chunk_size
        scores = items.score_function.score_range(users.queries, start, chunk_size, target_rows)
        excluded_offsets = get_range_offsets(excluded_rows, start, chunk_size, default=len(scores))
        scores = scores.at[excluded_offsets, excluded_users].set(-jnp.inf, mode="drop")
        target_scores = None if target_rows is None else jnp.diagonal(scores[chunk_size:])
        scores = jnp.where(is_allowed[chunk_index][:, None], scores[:chunk_size], -jnp.inf)
        if permitted_bits is not None:
            chunk_bits = jax.lax.dynamic_slice_in_dim(permitted_bits, start, chunk_size)
            scores = jnp.where(_unpack_bits(chunk_bits)[:, :user_count], scores, -jnp.inf)
        return update(state, scores, start, target_scores)

    return jax.lax.fori_loop(0, chunk_count, update_with_chunk, initial)


def _convert_to_local_rows(items: ItemChunks, users: UserChunk) -> UserChunk:
    def convert_pairs(pairs: UserItemPairs) -> UserItemPairs:
        user_offsets, item_rows = pairs
        return jnp.stack([user_offsets, items.find_local_rows(item_rows)])

    return UserChunk(users.queries.map_item_indices(items.find_local_rows), jax.tree.map(convert_pairs, users.lists))


def _pack_permitted_pairs(users: UserChunk, row_count: int) -> UInt32[Array, "V U/32"] | None:
    """Returns a mask in which bit `u % 32` of `[i, u // 32]` is set if user `u` may get item `i`, or None if all may.

    The pairs are scattered once, not once per chunk of items, so the cost does not multiply with the catalog's size.
    """
    _, allowed, blocked = users.lists
    if allowed is None and blocked is None:
        return None
    zeros = jnp.zeros((row_count, ceil_div(len(users.queries.hidden), _WORD_BITS)), jnp.uint32)

    def pack_pairs(pairs: UserItemPairs) -> UInt32[Array, "V U/32"]:
        # The pairs are distinct, so adding bits sets them. Padding changes only row 0, which is never ranked.
        user_offsets, item_rows = pairs
        bits = jnp.uint32(1) << (user_offsets % _WORD_BITS).astype(jnp.uint32)
        return zeros.at[item_rows, user_offsets // _WORD_BITS].add(bits)

    allowed_bits = ~zeros if allowed is None else pack_pairs(allowed)
    return allowed_bits if blocked is None else allowed_bits & ~pack_pairs(blocked)


def _unpack_bits(packed_bits: UInt32[Array, "I U/32"]) -> Bool[Array, "I U"]:
    """Element `[i, u]` is bit `u % 32` of `packed_bits[i, u // 32]`."""
    bits = (packed_bits[:, :, None] >> jnp.arange(_WORD_BITS, dtype=jnp.uint32)) & 1
    return bits.reshape(len(packed_bits), -1) > 0
