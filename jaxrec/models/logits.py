"""Helpers for logits, shared by models and losses."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

MASKED_LOGIT = -1e30  # has zero probability, and unlike -inf causes no NaN gradient


def normalize_vectors(vectors: Float[Array, "... D"]) -> Float[Array, "... D"]:
    """Scales `vectors` to unit length, so that their dot products are cosine similarities."""
    return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-12)
