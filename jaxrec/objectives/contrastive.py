"""Temporal-proximity-aware contrastive learning (TCL), from the TemProxRec paper."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrec.models.logits import MASKED_LOGIT, normalize_vectors
from jaxrec.objectives.batch import TrainingBatch
from jaxrec.objectives.loss import Loss, ModelOutputs, Partitioning
from jaxrec.parallel.mesh import DEVICE_AXIS


@dataclass(frozen=True)
class TemporalContrastiveLoss(Loss):
    """The mean over anchors of the mean of -log p(positive). Each sequence's last position is an anchor.

    An anchor's positives are its own second view, and the positions of other sequences within `window` days.

    Attributes:
        window: The largest distance of a positive from its anchor, in days.
        temperature: The divisor of cosine similarities.
        form: Under `sequence`, p is a softmax over the sequence that contains the positive. Under `batch`, it is a
            softmax over the positive and every position outside the window.
    """

    window: int = 30
    temperature: float = 0.05
    form: Literal["sequence", "batch"] = "sequence"

    partitioning: ClassVar[Partitioning] = Partitioning.DEVICE
    view_count: ClassVar[int] = 2
    traced_fields: ClassVar[tuple[str, ...]] = ("weight", "window", "temperature")
    needs_times: ClassVar[bool] = True
    supports_compact_indices: ClassVar[bool] = True

    def compute_loss(self, outputs: ModelOutputs, batch: TrainingBatch, key: PRNGKeyArray) -> Float[Array, ""]:
        is_valid = batch.inputs.segments > 0
        is_anchor = is_valid & (batch.inputs.positions == batch.labels.shape[1] - 1)
        step_loss = self.compute_mean_loss(
            hidden=_gather_positions(outputs.views[0].hidden),
            second_view=_gather_positions(outputs.views[1].hidden),
            days=_gather_positions(batch.inputs.days),
            is_valid=_gather_positions(is_valid),
            is_anchor=_gather_positions(is_anchor),
            max_sequence_count=batch.max_sequence_count,
            weights=None if batch.input_weights is None else _gather_positions(batch.input_weights),
        )
        return step_loss / jax.lax.axis_size(DEVICE_AXIS)  # every device computes the whole step's loss

    def count_terms(self, batch: TrainingBatch) -> int:
        return 1

    def compute_mean_loss(
        self,
        hidden: Float[Array, "N D"],
        second_view: Float[Array, "N D"],
        days: Int[Array, " N"],
        is_valid: Bool[Array, " N"],
        is_anchor: Bool[Array, " N"],
        max_sequence_count: int,
        weights: Float[Array, " N"] | None = None,
    ) -> Float[Array, ""]:
        """Returns the loss of concatenated sequences, each of which ends at an anchor. A is `max_sequence_count`."""
        (anchor_indices,) = jnp.nonzero(is_anchor, size=max_sequence_count, fill_value=0)
        is_valid_anchor = jnp.arange(max_sequence_count) < is_anchor.sum()
        sequence_indices = jnp.minimum(jnp.cumsum(is_anchor) - is_anchor, max_sequence_count - 1)

        # Each of these is [N, A]. At an anchor's own position, the candidate is its second view.
        is_same_sequence = sequence_indices[:, None] == jnp.arange(max_sequence_count)
        is_own_position = is_same_sequence & is_anchor[:, None]
        unit_hidden = normalize_vectors(hidden)
        view_cosines = jnp.sum(unit_hidden[anchor_indices] * normalize_vectors(second_view[anchor_indices]), axis=1)
        cosines = jnp.where(is_own_position, view_cosines, unit_hidden @ unit_hidden[anchor_indices].T)
        similarities = cosines / self.temperature
        is_in_window = abs(days[:, None] - days[anchor_indices]) <= self.window
        is_positive = is_own_position | (is_in_window & ~is_same_sequence & is_valid[:, None])

        if self.form == "sequence":
            logits = jnp.where(is_valid[:, None], similarities, MASKED_LOGIT)
            losses = -_compute_segment_log_softmax(logits, sequence_indices, max_sequence_count)
        else:
            negative_logits = jnp.where(is_valid[:, None] & ~is_in_window, similarities, MASKED_LOGIT)
            losses = jax.nn.softplus(jax.nn.logsumexp(negative_logits, axis=0) - similarities)

        anchor_losses = jnp.where(is_positive, losses, 0).sum(axis=0) / jnp.maximum(is_positive.sum(axis=0), 1)
        if weights is not None:
            anchor_losses *= weights[anchor_indices]
        return jnp.sum(anchor_losses * is_valid_anchor) / jnp.maximum(is_valid_anchor.sum(), 1)


def _compute_segment_log_softmax(
    logits: Float[Array, "N A"], segment_indices: Int[Array, " N"], segment_count: int
) -> Float[Array, "N A"]:
    """Returns the log-softmax of each column within each segment of rows."""
    max_logits = jax.ops.segment_max(jax.lax.stop_gradient(logits), segment_indices, segment_count)[segment_indices]
    normalizers = jax.ops.segment_sum(jnp.exp(logits - max_logits), segment_indices, segment_count)
    # Only an empty segment has a normalizer below 1. Its log must stay finite for the gradient.
    return logits - (jnp.log(jnp.maximum(normalizers, 0.5))[segment_indices] + max_logits)


def _gather_positions(values: Array | np.ndarray) -> Array:
    """Flattens the axes [R, T], and concatenates the positions of all devices."""
    return jax.lax.all_gather(values.reshape(-1, *values.shape[2:]), DEVICE_AXIS, tiled=True)
