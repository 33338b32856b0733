"""Learned attention biases for the distance between a query and a key, in events or baskets and in time."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrec.data.packing import Batch
from jaxrec.models.lookups import gather_scalars

TIME_BUCKET_COUNT = 33  # covers every difference of TimeEncoder.seconds


def compute_time_bucket(seconds: Int[Array | np.ndarray, "..."]) -> Int[Array, "..."]:
    """Returns `floor(log2(seconds)) + 1`, or 0 if `seconds` is not positive."""
    return 32 - jax.lax.clz(jnp.maximum(seconds, 0))


def create_relative_biases(model: nn.Module, batch: Batch, bias_count: int, uses_time: bool) -> Float[Array, "R B T T"]:
    """Creates the bias parameters in `model`, and returns B biases for each query and key.

    Args:
        model: The module whose compact method is running.
        batch: The packed rows.
        bias_count: The number B of independent biases.
        uses_time: Whether to add a bias for the key's age at the query's next event to the bias for their distance.
    """
    sequence_length = batch.items.shape[1]
    token_indices = jnp.arange(sequence_length)
    distances = jnp.maximum(token_indices[:, None] - token_indices, 0)[None]  # the tokens of a history are contiguous
    if batch.baskets is not None:
        distances = jnp.clip(batch.baskets[:, :, None] - batch.baskets[:, None, :], 0, sequence_length - 1)
    distance_biases = model.param("distance_bias", nn.initializers.zeros, (bias_count, sequence_length))
    biases = _gather_biases(distance_biases, distances)
    if not uses_time:
        return biases
    age_buckets = compute_time_bucket(batch.next_seconds[:, :, None] - batch.seconds[:, None, :])
    age_biases = model.param("age_bias", nn.initializers.zeros, (TIME_BUCKET_COUNT, bias_count))
    return biases + _gather_biases(age_biases.T, age_buckets)


def _gather_biases(table: Float[Array, "B N"], indices: Int[Array, "R T T"]) -> Float[Array, "R B T T"]:
    return gather_scalars(table, indices.reshape(1, -1)).reshape(-1, *indices.shape).swapaxes(0, 1)
