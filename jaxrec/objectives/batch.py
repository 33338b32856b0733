"""The inputs, labels and negatives of a training step."""

from typing import NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from jaxrec.data.packing import Batch


class Negatives(NamedTuple):
    """K sampled items for each label, or for all labels of a step. Item 0 is padding."""

    item_indices: Int[np.ndarray | Array, "... K"]
    # The log of each item's expected number of occurrences among the K, for the sampled softmax's correction.
    log_probabilities: Float[np.ndarray | Array, "... K"] | None = None


@struct.dataclass
class TrainingBatch:
    """One step's packed rows. An epoch is one `TrainingBatch` whose arrays have a leading axis of steps.

    Attributes:
        inputs: What the model reads.
        labels: The item to predict at each position, or 0 where there is none.
        negatives: Negatives of shape [R, T, K], if the sampler draws them for each label.
        shared_negatives: Negatives of shape [K], if the sampler draws them for the whole step.
        columns: The value of each of `data.extra_columns` for each label's event.
        max_sequence_count: An upper bound on the number of sequences in the whole step.
        label_weights: The factor of each label's loss, from its event type and `data.weight_column`. Their mean over
            an epoch's labels is 1. None if all are 1.
        input_weights: The value of `data.weight_column` for each input event, also with a mean of 1.
    """

    inputs: Batch
    labels: Int[np.ndarray | Array, "R T"]
    negatives: Negatives | None = None
    shared_negatives: Negatives | None = None
    columns: dict[str, Float[np.ndarray | Array, "R T"]] = struct.field(default_factory=dict)
    max_sequence_count: int = struct.field(pytree_node=False, default=1)
    label_weights: Float[np.ndarray | Array, "R T"] | None = None
    input_weights: Float[np.ndarray | Array, "R T"] | None = None
