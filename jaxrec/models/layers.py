"""Layers that the models share."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from jaxrec.data.packing import Batch
from jaxrec.models.fusion import materialize_on_cpu
from jaxrec.models.logits import MASKED_LOGIT
from jaxrec.parallel.chunks import compute_chunk_size

DropoutFunction = Callable[[Array], Array]

_MAX_QUERY_CHUNK_SIZE = 128  # the maximum size of a chunk of queries


class Dropout(nn.Module):
    """`nn.Dropout` with a cheaper random generator. On a CPU, Threefry costs more than the rest of the model.

    Renaming this class or reordering its instances changes the random stream. `rate` may be traced.
    """

    rate: float | Float[Array, ""]
    train: bool

    def __call__(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        if not self.train or (not isinstance(self.rate, jax.Array) and self.rate == 0):
            return x
        low, high = jax.random.key_data(self.make_rng("dropout"))[:2]
        bits = _hash_uint32((jax.lax.iota(jnp.uint32, x.size) + low) ^ high).reshape(x.shape)
        return jnp.where(bits >= jnp.uint32(self.rate * 2.0**32), x * jnp.asarray(1 / (1 - self.rate), x.dtype), 0)


def _hash_uint32(bits: UInt32[Array, " N"]) -> UInt32[Array, " N"]:
    """Returns a hash, with MurmurHash3's multipliers, whose high bits depend on every bit of the input."""
    bits = bits * jnp.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)


def apply_dense(
    x: Float[Array, "... I"], features: int, name: str, init: nn.initializers.Initializer
) -> Float[Array, "... O"]:
    """Creates a dense layer called `name` in the current compact method, and applies it in the dtype of `x`."""
    return nn.Dense(features, dtype=x.dtype, kernel_init=init, dot_general=_multiply_flattened, name=name)(x)


def _multiply_flattened(
    x: Float[Array, "... I"], kernel: Float[Array, "I O"], *_: Any, **__: Any
) -> Float[Array, "... O"]:
    # With the leading axes merged, the kernel's gradient needs no transposed copy of x.
    return (x.reshape(-1, x.shape[-1]) @ kernel).reshape(*x.shape[:-1], -1)


def visible(batch: Batch, causal: bool) -> Bool[Array, "R T T"]:
    """Returns the attention mask of packed rows, indexed by row, query and key.

    Args:
        batch: The packed rows. A query attends only to the keys of its own history.
        causal: Whether to also mask the keys after the query.
    """
    segments = materialize_on_cpu(jnp.asarray(batch.segments))  # a fused slice of the epoch is not vectorized
    is_same_history = segments[:, :, None] == segments[:, None, :]
    return jnp.tril(is_same_history) if causal else is_same_history


def create_basket_mask(batch: Batch) -> Bool[Array, "R T T"]:
    """Returns the causal attention mask in which a query also attends to the rest of its own basket."""
    if batch.baskets is None:
        return visible(batch, causal=True)
    return visible(batch, causal=False) & (batch.baskets[:, :, None] >= batch.baskets[:, None, :])


def split_heads(x: Float[Array, "R T D"], head_count: int) -> Float[Array, "R H T D/H"]:
    """Splits the last axis among the attention heads."""
    return x.reshape(*x.shape[:2], head_count, -1).swapaxes(1, 2)


def merge_heads(x: Float[Array, "R H T D/H"]) -> Float[Array, "R T D"]:
    """Inverts `split_heads`."""
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


def compute_dot_products(
    queries: Float[Array, "R H T D/H"], keys: Float[Array, "R H T D/H"]
) -> Float[Array, "R H T T"]:
    """Returns the unscaled dot product of every query and key of a row and head."""
    return jnp.einsum("rhid,rhjd->rhij", queries, keys)


def compute_softmax_terms(
    block: nn.Module, logits: Float[Array, "R H T T"], mask: Bool[Array, "R T T"], head_dim: int
) -> tuple[Float[Array, "R H T T"], Float[Array, "R H T 1"]]:
    """Returns the numerators and the denominators of the masked softmax(logits / sqrt(head_dim)).

    `block` sows their quotient as `attention`, which is computed only if `intermediates` is mutable.
    """
    numerators, denominators = _exponentiate_logits(logits, mask, head_dim)
    block.sow("intermediates", "attention", numerators / denominators)
    return numerators, denominators


def _exponentiate_logits(logits: Array, mask: Array, head_dim: int) -> tuple[Array, Array]:
    logits = jnp.where(mask[:, None], logits.astype(jnp.float32) / math.sqrt(head_dim), MASKED_LOGIT)
    numerators = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    return numerators, numerators.sum(axis=-1, keepdims=True)


def apply_attention(
    block: nn.Module,
    logits: Float[Array, "R H T T"],
    values: Float[Array, "R H T D/H"],
    mask: Bool[Array, "R T T"],
    dropout: DropoutFunction,
) -> Float[Array, "R T D"]:
    """Returns the softmax-weighted sum of `values`, with dropout on the weights and the heads merged.

    Every query must have a key that `mask` allows, as in the result of `visible`.
    """
    if block.is_mutable_collection("intermediates"):
        compute_softmax_terms(block, logits, mask, values.shape[-1])
    attended = _attend_to_values(
        logits.astype(jnp.float32), values, materialize_on_cpu(mask), dropout(jnp.ones(logits.shape))
    )
    return merge_heads(attended.astype(values.dtype))


@jax.custom_vjp
def _attend_to_values(logits: Array, values: Array, mask: Array, dropout_factors: Array) -> Float[Array, "R H T D/H"]:
    return _attend_with_residuals(logits, values, mask, dropout_factors)[0]


def _attend_with_residuals(
    logits: Array, values: Array, mask: Array, dropout_factors: Array
) -> tuple[Array, tuple[Array, ...]]:
    numerators, denominators = _exponentiate_logits(logits, mask, values.shape[-1])
    weights = (numerators * dropout_factors).astype(values.dtype)
    # Dividing after the product saves a pass over the [T, T] arrays.
    attended = jnp.einsum("rhij,rhjd->rhid", weights, values) / denominators
    return attended, (values, numerators, denominators, weights, attended)


def _compute_attention_gradients(residuals: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array, None, None]:
    """With g = cotangent / denominator, d logit_ij = weight_ij * (g_i . value_j) - numerator_ij * (g_i . attended_i).

    That is one pass over the [T, T] arrays, with no mask: a masked numerator and a dropped weight are already zero.
    """
    values, numerators, denominators, weights, attended = residuals
    cotangent = (cotangent / denominators).astype(values.dtype)
    offsets = (cotangent * attended).sum(axis=-1, keepdims=True)
    logits_gradient = weights * compute_dot_products(cotangent, values) - numerators * offsets
    values_gradient = jnp.einsum("rhij,rhid->rhjd", weights, cotangent)
    return logits_gradient / math.sqrt(values.shape[-1]), values_gradient, None, None


_attend_to_values.defvjp(_attend_with_residuals, _compute_attention_gradients)


def apply_causal_attention(
    block: nn.Module,
    queries: Float[Array, "R H T D/H"],
    keys: Float[Array, "R H T D/H"],
    values: Float[Array, "R H T D/H"],
    mask: Bool[Array, "R T T"],
    dropout: DropoutFunction,
) -> Float[Array, "R T D"]:
    """Applies dot-product attention with a causal `mask`. Each chunk of queries skips the keys after it."""
    sequence_length = queries.shape[2]
    chunk_size = compute_chunk_size(sequence_length, _MAX_QUERY_CHUNK_SIZE)
    outputs = []
    for start in range(0, sequence_length, chunk_size):
        end = start + chunk_size
        logits = compute_dot_products(queries[:, :, start:end], keys[:, :, :end])
        outputs.append(apply_attention(block, logits, values[:, :, :end], mask[:, start:end, :end], dropout))
    return jnp.concatenate(outputs, axis=1)
