"""The top-k search of one chunk of users."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrec.inference.item_chunks import ITEM_GROUP_SIZE, ItemChunks
from jaxrec.inference.scoring import reduce_scores
from jaxrec.inference.user_chunks import UserChunk
from jaxrec.parallel.chunk_map import DeviceGrid

_TopK = tuple[Float[Array, "U k"], Int[Array, "U k"]]


def find_chunk_top_k(grid: DeviceGrid, k: int, items: ItemChunks, users: UserChunk) -> _TopK:
    """Returns each user's `k` highest scores and their item rows. Of equal scores, the lower row comes first."""
    user_count = len(users.queries.hidden)

    # lax.top_k keeps the earlier of equal scores, so the candidates are kept in the order of their rows.
    def merge_chunk(top_k: _TopK, scores: Float[Array, "I U"], start: Array, _: None) -> _TopK:
        top_scores, top_rows = top_k
        # Only the k groups with the highest maxima can hold a top-k score, and maxima are cheaper than a sort.
        maxima = scores.reshape(-1, ITEM_GROUP_SIZE, user_count).max(axis=1).T
        groups = jnp.sort(jax.lax.top_k(_normalize_zeros(maxima), min(k, maxima.shape[1]))[1])
        offsets = (groups[:, :, None] * ITEM_GROUP_SIZE + jnp.arange(ITEM_GROUP_SIZE)).reshape(user_count, -1)
        candidate_scores = _normalize_zeros(scores[offsets, jnp.arange(user_count)[:, None]])
        top_scores, indices = jax.lax.top_k(jnp.concatenate([top_scores, candidate_scores], axis=1), k)
        return top_scores, jnp.take_along_axis(jnp.concatenate([top_rows, start + offsets], axis=1), indices, axis=1)

    shape = user_count, k
    scores, rows = reduce_scores(items, users, merge_chunk, (jnp.full(shape, -jnp.inf), jnp.zeros(shape, jnp.int32)))
    if items.item_rows is None:
        return scores, rows
    candidates = grid.concatenate_over_shards(-scores), grid.concatenate_over_shards(items.item_rows[rows])
    negated_scores, rows = jax.lax.sort(candidates, num_keys=2)
    return -negated_scores[:, :k], rows[:, :k]


def _normalize_zeros(scores: Float[Array, "..."]) -> Float[Array, "..."]:
    """Replaces -0.0 with 0.0. `lax.top_k` orders the two, whereas the evaluator's comparison finds a tie."""
    return jnp.where(scores == 0, 0, scores)
