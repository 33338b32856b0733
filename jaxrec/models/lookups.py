"""Lookups of scalars along the last axis of a table, in the form that suits each platform.

| Platform | `gather_scalars` | `scatter_add_scalars` |
|----------|------------------|-----------------------|
| CPU      | gather           | scatter               |
| GPU      | gather           | one-hot sum           |
| TPU      | one-hot sum      | one-hot sum           |

A TPU gathers and scatters one index at a time. A GPU's scatter serializes colliding indices, and adds them in no fixed
order. A one-hot sum selects instead of multiplying, so it is exact at any matrix precision. Each function is the
other's gradient, so the backward pass stores only the indices.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrec.parallel.chunks import ceil_div, compute_chunk_size

_MAX_ONE_HOT_TABLE_SIZE = 4096  # a one-hot sum's work is proportional to the table's size
_MAX_ONE_HOT_ELEMENTS = 2**27  # bounds the memory, if the compiler does not fuse the selection into the sum


def gather_scalars(table: Float[Array, "*batch N"], indices: Int[Array, "*#batch M"]) -> Float[Array, "*batch M"]:
    """Returns `table[..., indices[..., m]]` for each m, as `jnp.take_along_axis` does.

    Args:
        table: N values for each entry of the leading axes.
        indices: Indices in [0, N). A leading axis of size 1 is broadcast.
    """
    return _gather_entries(table, indices, table.shape[-1])


def scatter_add_scalars(
    values: Float[Array, "*batch M"], indices: Int[Array, "*#batch M"], table_size: int
) -> Float[Array, "*batch N"]:
    """Returns, for each n below `table_size`, the sum of the `values` whose index is n.

    Args:
        values: M values for each entry of the leading axes.
        indices: Indices in [0, table_size). A leading axis of size 1 is broadcast.
        table_size: The size N of the result's last axis.
    """
    return _scatter_add_entries(values, indices, table_size)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _gather_entries(table: Array, indices: Array, table_size: int) -> Array:
    if table_size > _MAX_ONE_HOT_TABLE_SIZE:
        return _gather_by_index(table, indices)
    return jax.lax.platform_dependent(table, indices, tpu=_gather_one_hot, default=_gather_by_index)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _scatter_add_entries(values: Array, indices: Array, table_size: int) -> Array:
    by_index, one_hot = (partial(form, table_size=table_size) for form in (_scatter_add_by_index, _scatter_add_one_hot))
    if table_size > _MAX_ONE_HOT_TABLE_SIZE:
        return by_index(values, indices)
    return jax.lax.platform_dependent(values, indices, cpu=by_index, default=one_hot)


_gather_entries.defvjp(
    lambda table, indices, table_size: (_gather_entries(table, indices, table_size), indices),
    lambda table_size, indices, cotangent: (_scatter_add_entries(cotangent, indices, table_size), None),
)
_scatter_add_entries.defvjp(
    lambda values, indices, table_size: (_scatter_add_entries(values, indices, table_size), indices),
    lambda table_size, indices, cotangent: (_gather_entries(cotangent, indices, table_size), None),
)


def _gather_by_index(table: Array, indices: Array) -> Array:
    return jnp.take_along_axis(table, indices, axis=-1, mode="promise_in_bounds")


def _scatter_add_by_index(values: Array, indices: Array, table_size: int) -> Array:
    table_shape = jax.ShapeDtypeStruct((*values.shape[:-1], table_size), values.dtype)
    return jax.linear_transpose(partial(_gather_by_index, indices=indices), table_shape)(values)[0]


def _gather_one_hot(table: Array, indices: Array) -> Array:
    values = jnp.zeros((*table.shape[:-1], indices.shape[-1]), table.dtype)
    entry_chunks = _split_table_entries(table.shape[-1], values.size)
    padded_table = jnp.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, entry_chunks.size - table.shape[-1])])
    table_chunks = jnp.moveaxis(padded_table.reshape(*table.shape[:-1], *entry_chunks.shape), -2, 0)

    def add_chunk(values: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        entries, table_chunk = chunk
        return values + jnp.where(_encode_one_hot(indices, entries), table_chunk[..., None], 0).sum(axis=-2), None

    return jax.lax.scan(add_chunk, values, (entry_chunks, table_chunks))[0]


def _scatter_add_one_hot(values: Array, indices: Array, table_size: int) -> Array:
    def sum_chunk(entries: Array) -> Array:
        return jnp.where(_encode_one_hot(indices, entries), values[..., None, :], 0).sum(axis=-1)

    table_chunks = jax.lax.map(sum_chunk, _split_table_entries(table_size, values.size))
    return jnp.moveaxis(table_chunks, 0, -2).reshape(*values.shape[:-1], -1)[..., :table_size]


def _split_table_entries(table_size: int, value_count: int) -> Int[Array, "chunks n"]:
    """Returns the indices from 0 to at least `table_size - 1`, in chunks of bounded one-hot size."""
    chunk_size = compute_chunk_size(table_size, _MAX_ONE_HOT_ELEMENTS // max(1, value_count))
    return jnp.arange(ceil_div(table_size, chunk_size) * chunk_size).reshape(-1, chunk_size)


def _encode_one_hot(indices: Int[Array, "... M"], entries: Int[Array, " n"]) -> Bool[Array, "... n M"]:
    return indices[..., None, :] == entries[:, None]
