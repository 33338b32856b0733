"""The weight of each event as a label, from its type and from `data.weight_column`."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxrec.data.sequences import EventSequences


@dataclass(frozen=True)
class LabelWeighting:
    """A label's weight is `type_weights[type index] * weight ** weight_power`. A weight of zero removes the label."""

    type_weights: tuple[float, ...] | None = None
    weight_power: float = 1.0

    def compute_column_weights(self, sequences: EventSequences) -> Float[np.ndarray, " E"] | None:
        """Returns each event's `weight ** weight_power`, or None if the data has no weight column."""
        return None if sequences.weights is None else sequences.weights**self.weight_power

    def compute_label_weights(self, sequences: EventSequences) -> Float[np.ndarray, " E"] | None:
        """Returns each event's weight as a label, or None if all are equal."""
        column_weights = self.compute_column_weights(sequences)
        if self.type_weights is None or sequences.type_indices is None:
            return column_weights
        type_weights = np.array(self.type_weights)[sequences.type_indices]
        return type_weights if column_weights is None else type_weights * column_weights


def normalize_weights(weights: Float[np.ndarray, " N"]) -> Float[np.ndarray, " N"]:
    """Scales the non-zero weights to a mean of 1, so that their unit changes neither the loss nor the gradients."""
    return weights * (np.count_nonzero(weights) / (weights.sum() or 1))
