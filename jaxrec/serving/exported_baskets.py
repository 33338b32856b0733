"""`sort_baskets` and `summarize_prefixes` in JAX, for one left-padded history of the exported scorer."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrec.data.item_summary import EventWeighting
from jaxrec.data.packing import ItemSummary


def number_baskets(is_valid: Bool[Array, " L"], ticks: Int[Array, " L"] | None) -> Int[Array, " L"]:
    """Numbers each run of equal `ticks` from 1, or each event if `ticks` is None. Padding has the number 0."""
    if ticks is None:
        return jnp.cumsum(is_valid)
    is_first = is_valid & (jnp.cumsum(is_valid) == 1)
    return jnp.cumsum(is_first | (is_valid & (ticks != jnp.roll(ticks, 1))))


def summarize_events(
    item_indices: Int[Array, " L"],
    seconds: Int[Array, " L"],
    baskets: Int[Array, " L"],
    weighting: EventWeighting,
    item_count: int,
) -> ItemSummary:
    """Returns a summary of one row. An event whose item index is 0 is omitted."""
    log_weights = weighting.compute_log_weights(seconds[-1] - seconds, baskets[-1] - baskets, baskets[-1])
    row_count = max(item_count + 1, weighting.max_item_count)
    last_indices = jnp.zeros(row_count, jnp.int32).at[item_indices].max(jnp.arange(item_indices.shape[0]))
    relative_weights = jnp.exp(log_weights - log_weights[last_indices[item_indices]])
    counts = jax.ops.segment_sum(relative_weights, item_indices, row_count).at[0].set(0)
    _, top_items = jax.lax.top_k(jnp.log(counts[:, 0]) + log_weights[last_indices, 0], weighting.max_item_count)
    is_present, top_events = counts[top_items, 0] > 0, last_indices[top_items]
    columns = (jnp.where(is_present, values, 0) for values in (top_items, seconds[top_events], baskets[top_events]))
    return ItemSummary(*(values[None] for values in (*columns, counts[top_items])))  # type: ignore[arg-type]
