"""Passes the event types of a batch to `Model.embed`, whose released signature has only the items."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import jax
import numpy as np
from jaxtyping import Array, Float, Int

TypeIndices = Int[Array | np.ndarray, "R T"]

_bound_type_indices: ContextVar[TypeIndices | None] = ContextVar("type_indices", default=None)


@contextlib.contextmanager
def bind_type_indices(type_indices: TypeIndices | None) -> Iterator[None]:
    """Makes `type_indices` the result of `get_bound_type_indices` while a model encodes their batch."""
    token = _bound_type_indices.set(type_indices)
    try:
        yield
    finally:
        _bound_type_indices.reset(token)


def get_bound_type_indices() -> TypeIndices | None:
    """Returns `Batch.event_types` of the batch that is being encoded."""
    return _bound_type_indices.get()


def look_up_type_vectors(table: Float[Array, "types D"], type_indices: TypeIndices) -> Float[Array, "R T D"]:
    """Returns `table[type_indices - 1]`, and zeros for the index 0. Unlike a gather's, its gradient is no scatter."""
    return jax.nn.one_hot(type_indices - 1, len(table), dtype=table.dtype) @ table
