"""Layer normalization with a closed-form gradient."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrec.models.fusion import materialize_on_cpu

# The standardized inputs, the reciprocals of the standard deviations, and the scale.
_Residuals = tuple[Float[Array, "N D"], Float[Array, "N 1"], Float[Array, " D"]]


class LayerNorm(nn.Module):
    """`nn.LayerNorm`, with the same parameters and fewer passes over the activations.

    It computes in float32, and returns the dtype of its input.
    """

    epsilon: float = 1e-6

    @nn.compact
    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        dim = x.shape[-1]
        scale, bias = (
            self.param("scale", nn.initializers.ones, (dim,)),
            self.param("bias", nn.initializers.zeros, (dim,)),
        )
        normalized = _normalize(x.reshape(-1, dim).astype(jnp.float32), scale, bias, self.epsilon)
        return normalized.reshape(x.shape).astype(x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _normalize(x: Array, scale: Array, bias: Array, epsilon: float) -> Float[Array, "N D"]:
    return _normalize_with_residuals(x, scale, bias, epsilon)[0]


def _normalize_with_residuals(
    x: Float[Array, "N D"], scale: Float[Array, " D"], bias: Float[Array, " D"], epsilon: float
) -> tuple[Float[Array, "N D"], _Residuals]:
    x = materialize_on_cpu(x)
    mean = x.mean(axis=1, keepdims=True)
    inverse_std = jax.lax.rsqrt(jnp.maximum((x * x).mean(axis=1, keepdims=True) - mean * mean, 0) + epsilon)
    standardized = (x - mean) * inverse_std
    return standardized * scale + bias, (standardized, inverse_std, scale)


def _compute_gradients(epsilon: float, residuals: _Residuals, cotangent: Float[Array, "N D"]) -> tuple[Array, ...]:
    """With z the standardized inputs and g = cotangent * scale, dx = (g - mean(g) - z * mean(g * z)) / std."""
    standardized, inverse_std, scale = residuals
    cotangent = materialize_on_cpu(cotangent)
    products = cotangent * standardized

    def compute_scaled_mean(values: Float[Array, "N D"]) -> Float[Array, "N 1"]:
        return jnp.dot(values, scale / len(scale), precision="highest")[:, None]

    centered = cotangent * scale - compute_scaled_mean(cotangent) - standardized * compute_scaled_mean(products)
    return inverse_std * centered, products.sum(axis=0), cotangent.sum(axis=0)


_normalize.defvjp(_normalize_with_residuals, _compute_gradients)
