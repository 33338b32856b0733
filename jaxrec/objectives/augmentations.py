"""Augmentations of training sequences."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jaxrec.common.components import Component
from jaxrec.common.errors import JaxrecError
from jaxrec.data.sequences import EventSequences


@dataclass(frozen=True)
class Augmentation(Component):
    """Modifies the training sequences in each epoch, before they are labeled and packed."""

    kind: ClassVar[str] = "augmentation"

    def augment_sequences(self, sequences: EventSequences, rng: np.random.Generator) -> EventSequences:
        """Returns one sequence for each of `sequences`, in the same order. Lengths may change.

        Args:
            sequences: A copy of every user's training events.
            rng: This augmentation's generator for this epoch. Use no other, or a resumed run will differ.
        """
        raise NotImplementedError


def apply_augmentation(
    augmentation: Augmentation, sequences: EventSequences, item_count: int, rng: np.random.Generator
) -> EventSequences:
    """Applies `augmentation` and validates its result.

    Raises:
        JaxrecError: If the result has another number of sequences, or an item index outside the catalog.
    """
    augmented, name = augmentation.augment_sequences(sequences, rng), type(augmentation).__name__
    if not isinstance(augmented, EventSequences) or len(augmented) != len(sequences):
        raise JaxrecError(f"{name}.augment_sequences must return an EventSequences of {len(sequences):,} sequences.")
    item_indices = augmented.item_indices[augmented.get_flat_indices()[1]]
    if ((item_indices < 1) | (item_indices > item_count)).any():
        raise JaxrecError(f"{name}.augment_sequences returned an item index outside 1 to {item_count:,}.")
    return augmented
