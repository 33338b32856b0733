"""Adds item features to a model's item tables, for the inputs and the scores of every neural model."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrec.data.items.features import ItemFeatures

_initialize = nn.initializers.normal(0.02)

# `encode`, `query` and `output` have released signatures with no parameter for the features. An attribute of the
# module would be lost in the copy that a lifted transform such as `nn.remat` makes.
_bound_item_features: ContextVar[ItemFeatures | None] = ContextVar("item_features", default=None)


class ItemEncoder(nn.Module):
    """Computes each row of the item tables from that item's id rows, features and number of training events n.

        row = id_weight * id_row + feature_weight * (bias + vectors @ kernel
              + sqrt(category_weights) @ category_table[categories] + term_weights @ term_table[terms])

    The expected `id_weight` is n / (n + id_prior * feature_weight**2), which inference uses. Training draws it from
    {0, 1} for each item and step, so the model learns to score an item from its features alone. An item without
    features keeps its id row, unless n is 0. Only matrices get the feature terms, each with its own parameters.

    Attributes:
        category_count: The number of rows of a category table.
        term_count: The number of rows of a term table.
        first_vector_column: The first column of `ItemFeatures.vectors` that is read.
        id_prior: `Model.feature_id_prior`.
    """

    category_count: int
    term_count: int
    first_vector_column: int
    id_prior: float

    @nn.compact
    def __call__(
        self,
        id_tables: dict[str, Array],
        features: ItemFeatures,
        event_counts: Int[Array, " V"],
        feature_weight: Float[Array, ""] | float,
        train: bool,
    ) -> dict[str, Array]:
        """Returns the encoded tables, with the keys and shapes of `id_tables`."""
        features = features._replace(vectors=features.vectors[:, self.first_vector_column :])
        has_features = features.vectors.any(axis=1) | features.categories.any(axis=1) | features.terms.any(axis=1)
        id_weights = event_counts / jnp.maximum(event_counts + self.id_prior * feature_weight**2 * has_features, 1)
        if train:
            id_weights = jax.random.bernoulli(self.make_rng("dropout"), id_weights).astype(id_weights.dtype)
        tables = {}
        for name, id_table in id_tables.items():
            table = jnp.expand_dims(id_weights, range(1, id_table.ndim)) * id_table
            if id_table.ndim == 2:
                table += feature_weight * self._project_features(features, name, id_table.shape[1])
            tables[name] = table.astype(id_table.dtype)
        return tables

    @nn.nowrap
    def _project_features(self, features: ItemFeatures, table_name: str, dim: int) -> Float[Array, "V D"]:
        def create_parameter(kind: str, *leading_shape: int) -> Array:
            return self.param(f"{kind}_for_{table_name}", _initialize, (*leading_shape, dim))

        rows = jnp.broadcast_to(create_parameter("bias"), (len(features.vectors), dim))
        if features.vectors.size:
            rows += features.vectors @ create_parameter("kernel", features.vectors.shape[1])
        if features.categories.size:
            category_table = create_parameter("categories", self.category_count)
            rows = _add_embeddings(rows, category_table, features.categories, jnp.sqrt(features.category_weights))
        if features.terms.size:
            rows = _add_embeddings(
                rows, create_parameter("terms", self.term_count), features.terms, features.term_weights
            )
        return rows


def _add_embeddings(
    rows: Float[Array, "V D"], table: Float[Array, "_ D"], indices: Int[Any, "V S"], weights: Float[Any, "V S"]
) -> Float[Array, "V D"]:
    """Adds `weights @ table[indices]` to each row. On a CPU, one slot at a time is 4 times as fast as [V, S, D]."""

    def add_slot(rows: Float[Array, "V D"], slot: tuple[Array, Array]) -> tuple[Array, None]:
        slot_indices, slot_weights = slot
        return rows + slot_weights[:, None] * jnp.asarray(table)[slot_indices], None

    return jax.lax.scan(add_slot, rows, (indices.T, weights.T))[0]


@contextlib.contextmanager
def bind_item_features(item_features: ItemFeatures | None) -> Iterator[None]:
    """Makes `item_features` the result of `get_bound_item_features` while a model is applied."""
    token = _bound_item_features.set(item_features)
    try:
        yield
    finally:
        _bound_item_features.reset(token)


def get_bound_item_features() -> ItemFeatures | None:
    """Returns the features in the buffers that the current `apply` call received."""
    return _bound_item_features.get()
