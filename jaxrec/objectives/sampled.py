"""Losses that compare each label with sampled negatives."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import softplus
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrec.common.errors import JaxrecError
from jaxrec.data.packing import Batch
from jaxrec.models.layers import create_basket_mask
from jaxrec.models.logits import MASKED_LOGIT
from jaxrec.objectives.batch import TrainingBatch
from jaxrec.objectives.loss import Loss, ModelOutputs, Partitioning

PointerScores = Float[Array, " N"] | None  # the joint score of the history's items other than the label


class SampledScores(NamedTuple):
    """The scores of the label and the K negatives of each of N positions."""

    has_label: Bool[Array, " N"]
    positive: Float[Array, " N"]
    negative: Float[Array, "N K"]
    is_valid_negative: Bool[Array, "N K"]  # false for padding, the label itself, and items in the history's column
    log_probabilities: Float[Array, "... K"] | float = 0.0  # see `Negatives`
    weights: Float[Array, " N"] | float = 1.0  # `TrainingBatch.label_weights`


def score_samples(outputs: ModelOutputs, batch: TrainingBatch) -> SampledScores:
    """Scores each position's label and negatives, which may be its own or shared. Positions are flattened.

    If the negatives are shared and the model has pointers, the other items of the history are one more negative: the
    last column holds the log-sum-exp of their scores, with a log-probability of 0.

    Raises:
        JaxrecError: If the batch has no negatives.
    """
    scores, pointer_logsumexp = score_samples_and_pointers(outputs, batch)
    if pointer_logsumexp is None:
        return scores
    has_pointers = pointer_logsumexp > MASKED_LOGIT / 2
    log_probabilities = jnp.broadcast_to(scores.log_probabilities, scores.negative.shape[1:])
    return scores._replace(
        negative=jnp.column_stack([scores.negative, jnp.where(has_pointers, pointer_logsumexp, 0)]),
        is_valid_negative=jnp.column_stack([scores.is_valid_negative, has_pointers]),
        log_probabilities=jnp.append(log_probabilities, 0.0),
    )


def score_samples_and_pointers(outputs: ModelOutputs, batch: TrainingBatch) -> tuple[SampledScores, PointerScores]:
    """Equals `score_samples`, but returns the history's column separately, which avoids a copy of the scores."""
    query, labels = outputs.query.flatten_positions(), jnp.ravel(batch.labels)
    score_function = outputs.score_function
    pointer_logsumexp = None
    if batch.negatives is not None:
        negatives = jax.tree.map(lambda x: jnp.reshape(x, (len(labels), -1)), batch.negatives)
        negative_scores = score_function.score_pairs(query, negatives.item_indices)
    elif batch.shared_negatives is not None:
        negatives = jax.tree.map(jnp.asarray, batch.shared_negatives)
        negative_scores = score_function.score_candidates(query, negatives.item_indices)
    else:
        raise JaxrecError("A loss needs negatives, but loss.kind=softmax draws none. Set a sampled loss.kind.")

    is_valid_negative = (negatives.item_indices > 0) & (negatives.item_indices != labels[:, None])
    if batch.negatives is None and query.pointers is not None:
        is_valid_negative &= ~_is_in_history(batch.inputs, negatives.item_indices)
        pointer_logsumexp = query.pointers.compute_logsumexp(query.pointers.items != labels[:, None])
    scores = SampledScores(
        has_label=labels > 0,
        positive=score_function.score_pairs(query, labels[:, None])[:, 0],
        negative=negative_scores,
        is_valid_negative=is_valid_negative,
        log_probabilities=0.0 if negatives.log_probabilities is None else negatives.log_probabilities,
        weights=1.0 if batch.label_weights is None else jnp.ravel(batch.label_weights),
    )
    return scores, pointer_logsumexp


def compute_binary_loss(
    scores: SampledScores, pointer_logsumexp: PointerScores = None, positive_exponent: float = 1.0
) -> Float[Array, ""]:
    """Returns the sum over labels of -log(sigmoid(positive) ** positive_exponent) - sum(log(1 - sigmoid(negative)))."""
    negative_losses = jnp.sum(softplus(scores.negative), axis=1, where=scores.is_valid_negative)
    losses = positive_exponent * softplus(-scores.positive) + negative_losses
    if pointer_logsumexp is not None:
        losses += softplus(pointer_logsumexp)
    return jnp.sum(losses * scores.has_label * scores.weights)


def compute_gbce_loss(
    scores: SampledScores, item_count: int, calibration: float, pointer_logsumexp: PointerScores = None
) -> Float[Array, ""]:
    """Returns the generalized binary cross-entropy of Petrov and Macdonald (2023), summed over labels.

    The positive's probability is raised to beta = 1 - calibration * (1 - K / (item_count - 1)).
    """
    negative_count = scores.negative.shape[1]
    sampling_rate = min(1, negative_count / max(1, item_count - 1))
    beta = 1 - calibration * (1 - sampling_rate)
    return compute_binary_loss(scores, pointer_logsumexp, positive_exponent=beta) / (negative_count + 1)


def compute_sampled_softmax_loss(scores: SampledScores, pointer_logsumexp: PointerScores = None) -> Float[Array, ""]:
    """Returns the cross-entropy with an unbiased estimate of the softmax's denominator, summed over labels."""
    corrected = jnp.where(scores.is_valid_negative, scores.negative - scores.log_probabilities, MASKED_LOGIT)
    negative_logsumexp = jax.nn.logsumexp(corrected, axis=1)
    if pointer_logsumexp is not None:
        negative_logsumexp = jnp.logaddexp(negative_logsumexp, pointer_logsumexp)
    return jnp.sum(softplus(negative_logsumexp - scores.positive) * scores.has_label * scores.weights)


@dataclass(frozen=True)
class _SampledLoss(Loss):
    partitioning: ClassVar[Partitioning] = Partitioning.MICROBATCH
    supports_compact_indices: ClassVar[bool] = True


@dataclass(frozen=True)
class BinaryLoss(_SampledLoss):
    """SASRec's binary cross-entropy."""

    def compute_loss(self, outputs: ModelOutputs, batch: TrainingBatch, key: PRNGKeyArray) -> Float[Array, ""]:
        return compute_binary_loss(*score_samples_and_pointers(outputs, batch))


@dataclass(frozen=True)
class GeneralizedBinaryLoss(_SampledLoss):
    """gSASRec's gBCE. `item_count` is the size of the full catalog."""

    item_count: int = 1
    calibration: float = 0.75

    def compute_loss(self, outputs: ModelOutputs, batch: TrainingBatch, key: PRNGKeyArray) -> Float[Array, ""]:
        scores, pointer_logsumexp = score_samples_and_pointers(outputs, batch)
        return compute_gbce_loss(scores, self.item_count, self.calibration, pointer_logsumexp)


@dataclass(frozen=True)
class SampledSoftmaxLoss(_SampledLoss):
    """Softmax cross-entropy over sampled negatives, with the log-probability correction."""

    def compute_loss(self, outputs: ModelOutputs, batch: TrainingBatch, key: PRNGKeyArray) -> Float[Array, ""]:
        return compute_sampled_softmax_loss(*score_samples_and_pointers(outputs, batch))


def _is_in_history(inputs: Batch, item_indices: Int[Array, " K"]) -> Bool[Array, "N K"]:
    """Whether each item is in the history of each position. A matrix product avoids an [N, T, K] array."""
    is_match = inputs.items[..., None] == item_indices
    occurrence_counts = create_basket_mask(inputs).astype(float) @ is_match.astype(float)
    if inputs.summary is not None:
        occurrence_counts += jnp.any(inputs.summary.items[..., None] == item_indices, axis=1, keepdims=True)
    return occurrence_counts.reshape(-1, len(item_indices)) > 0
