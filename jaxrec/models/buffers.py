"""The non-trainable arrays of a model. They are passed to `apply`, so that they are not compiled in as constants."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrec.data.items.features import ItemFeatures
from jaxrec.models.trends import Trends

_COLD_TRAINING_BIAS = -1e4  # makes the gradient of a negative exactly zero under every built-in loss


class Buffers(NamedTuple):
    """A pytree that code outside this package passes on without reading it.

    Attributes:
        trends: The counts of the trend term.
        item_features: A row for each item, in a run with an item table.
        event_counts: Each item's number of training events, in a run with an item table.
        cold_offset: `FeatureTable.cold_offset`, in a run with an item table.
        feature_weight: `FeatureTable.weight`, in a run with an item table.
    """

    trends: Trends | None = None
    item_features: ItemFeatures | None = None
    event_counts: Int[Array, " V"] | None = None
    cold_offset: Float[Array, ""] | None = None
    feature_weight: Float[Array, ""] | None = None

    def select_items(self, item_indices: Int[Array, " K"]) -> "Buffers":
        """Returns the buffers for a catalog of only `item_indices`, in that order."""
        trends = None if self.trends is None else self.trends.select_items(item_indices)
        item_features, event_counts = jax.tree.map(
            lambda values: jnp.asarray(values)[item_indices], (self.item_features, self.event_counts)
        )
        return self._replace(trends=trends, item_features=item_features, event_counts=event_counts)

    def add_cold_bias(self, bias: Float[Array, " V"] | None, train: bool) -> Float[Array, " V"] | None:
        """Adds `cold_offset` for the items with no training event or, in training, removes them from the negatives."""
        if self.event_counts is None or self.cold_offset is None:
            return bias
        is_cold = (jnp.asarray(self.event_counts) == 0).at[0].set(False)
        cold_bias = jnp.where(is_cold, _COLD_TRAINING_BIAS if train else self.cold_offset, 0.0)
        return cold_bias if bias is None else bias + cold_bias
