"""Building blocks for tests of custom models."""

import flax.linen as nn
import jax.numpy as jnp
from builders import create_tiny_config, to_dotted_names

import jaxrec


def average_history(batch, vectors, causal=True):
    """Returns, for each position, the mean of `vectors` over the visible positions of its history."""
    mask = jaxrec.visible(batch, causal).astype(vectors.dtype)
    return mask @ vectors / mask.sum(axis=-1, keepdims=True)


class MeanModel(jaxrec.Model):
    @nn.compact
    def encode(self, batch, train):
        return nn.Dense(self.dim)(jnp.tanh(average_history(batch, self.embed(batch.items), causal=not self.masked)))


def create_config(model, recipe="sasrec_softmax", **overrides):
    """Returns a one-epoch config for `model`. Overrides are written with `__` for the dot."""
    config = create_tiny_config(recipe, train__epochs=1, train__refit=False).with_model(model, "custom")
    return config.override({"model.dim": 8} | to_dotted_names(overrides))
