"""Cross-entropy over the whole catalog, computed for a chunk of labels at a time."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrec.objectives.batch import Negatives, TrainingBatch
from jaxrec.objectives.loss import Loss, ModelOutputs, Partitioning
from jaxrec.objectives.sampled import compute_sampled_softmax_loss, score_samples
from jaxrec.parallel.chunks import compute_chunk_size

Gradients = tuple[Float[Array, "N D"], Float[Array, "V D"], Float[Array, " V"] | None]  # of hidden, vectors and bias

_MIN_CHUNK_SIZE = 32


@dataclass(frozen=True)
class SoftmaxLoss(Loss):
    """Softmax cross-entropy over every item.

    Attributes:
        label_fraction: The expected fraction of positions that have a label.
        max_score_count: The largest number of scores to hold at once.
    """

    label_fraction: float = 1.0
    max_score_count: int = 2**22

    partitioning: ClassVar[Partitioning] = Partitioning.MICROBATCH

    def compute_loss(self, outputs: ModelOutputs, batch: TrainingBatch, key: PRNGKeyArray) -> Float[Array, ""]:
        score_function = outputs.score_function
        item_count = len(score_function.vectors) - 1
        if not outputs.query.has_dot_product_scores:
            # The sampled softmax with every item sampled once is the full softmax.
            all_items = replace(batch, negatives=None, shared_negatives=Negatives(jnp.arange(1, item_count + 1)))
            return compute_sampled_softmax_loss(score_samples(outputs, all_items))
        hidden, labels = outputs.query.flatten_positions().hidden, jnp.ravel(batch.labels)
        chunk_size = self._compute_chunk_size(len(labels), item_count)
        weights = None if batch.label_weights is None else jnp.ravel(batch.label_weights)
        return compute_softmax_loss(hidden, score_function.vectors, score_function.bias, labels, chunk_size, weights)

    def _compute_chunk_size(self, position_count: int, item_count: int) -> int:
        """Returns a size that evenly divides the expected number of labels plus two standard deviations."""
        mean = position_count * self.label_fraction
        label_count = math.ceil(mean + 2 * math.sqrt(mean * (1 - self.label_fraction)))
        return compute_chunk_size(label_count, max(_MIN_CHUNK_SIZE, self.max_score_count // item_count))


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def compute_softmax_loss(
    hidden: Float[Array, "N D"],
    vectors: Float[Array, "V D"],
    bias: Float[Array, " V"] | None,
    labels: Int[Array, " N"],
    chunk_size: int,
    weights: Float[Array, " N"] | None = None,
) -> Float[Array, ""]:
    """Returns the sum of -log softmax(hidden @ vectors.T + bias)[label] over the positions whose label is not 0.

    Each term is multiplied by any `weights`. At most `chunk_size` x V scores exist at once.
    """
    return _compute_loss_and_gradients(hidden, vectors, bias, labels, chunk_size, weights)[0]


def _compute_loss_and_gradients(
    hidden: Float[Array, "N D"],
    vectors: Float[Array, "V D"],
    bias: Float[Array, " V"] | None,
    labels: Int[Array, " N"],
    chunk_size: int,
    weights: Float[Array, " N"] | None,
) -> tuple[Float[Array, ""], Gradients]:
    # Each chunk's gradient is computed while its scores are in cache, so no score is stored or recomputed.
    # The loop also ends at the last label, which automatic differentiation does not support.
    position_chunks, label_chunks = _split_labeled_positions(labels, chunk_size)

    def add_chunk(chunk_index: Array, totals: tuple[Array, Gradients]) -> tuple[Array, Gradients]:
        loss, (hidden_gradient, vectors_gradient, bias_gradient) = totals
        positions, chunk_labels = position_chunks[chunk_index], label_chunks[chunk_index]
        chunk_hidden = hidden[positions]
        label_weights = (chunk_labels != 0) * (1.0 if weights is None else weights[positions])
        scores = chunk_hidden @ vectors.T
        label_scores = (chunk_hidden * vectors[chunk_labels]).sum(axis=1)
        if bias is not None:
            scores, label_scores = scores + bias, label_scores + bias[chunk_labels]
        max_scores = scores.max(axis=1)
        unnormalized_weights = jnp.exp(scores - max_scores[:, None])
        normalizers = unnormalized_weights.sum(axis=1)
        loss += jnp.sum(label_weights * (max_scores + jnp.log(normalizers) - label_scores))

        # d loss / d scores = unnormalized_weights / normalizers - one_hot(label). Each part is applied to the factors.
        scales = label_weights / normalizers
        chunk_gradient = scales[:, None] * (unnormalized_weights @ vectors)
        chunk_gradient -= label_weights[:, None] * vectors[chunk_labels]
        hidden_gradient = hidden_gradient.at[positions].set(chunk_gradient, mode="drop")
        vectors_gradient += unnormalized_weights.T @ (scales[:, None] * chunk_hidden)
        vectors_gradient = vectors_gradient.at[chunk_labels].add(-chunk_hidden * label_weights[:, None])
        if bias_gradient is not None:
            bias_gradient = (bias_gradient + scales @ unnormalized_weights).at[chunk_labels].add(-label_weights)
        return loss, (hidden_gradient, vectors_gradient, bias_gradient)

    chunk_count = (jnp.count_nonzero(labels) + chunk_size - 1) // chunk_size
    zero_gradients = jax.tree.map(jnp.zeros_like, (hidden, vectors, bias))
    return jax.lax.fori_loop(0, chunk_count, add_chunk, (jnp.zeros(()), zero_gradients))


def _split_labeled_positions(
    labels: Int[Array, " N"], chunk_size: int
) -> tuple[Int[Array, "chunks chunk_size"], Int[Array, "chunks chunk_size"]]:
    """Returns the positions that have a label and their labels, padded with the position N and the label 0."""
    padded_labels = jnp.pad(labels, (0, -len(labels) % chunk_size))
    positions = jnp.where(padded_labels != 0, jnp.arange(len(padded_labels)), len(labels))
    # `jnp.nonzero` would scatter a scalar for each position, which is slow on a TPU.
    positions, sorted_labels = jax.lax.sort_key_val(positions, padded_labels)
    return positions.reshape(-1, chunk_size), sorted_labels.reshape(-1, chunk_size)


def _scale_gradients(chunk_size: int, gradients: Gradients, cotangent: Float[Array, ""]) -> tuple[Array | None, ...]:
    return *jax.tree.map(lambda gradient: cotangent * gradient, gradients), None, None


compute_softmax_loss.defvjp(_compute_loss_and_gradients, _scale_gradients)
