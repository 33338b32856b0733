"""A sequence augmentation: each epoch trains on a different subset of the events."""

from dataclasses import dataclass

import jaxrec


@dataclass(frozen=True)
class EventDropout(jaxrec.Augmentation):
    """Drops each event with probability `rate`. Its timestamp and extra columns are dropped with it."""

    rate: float = 0.1

    def augment_sequences(self, sequences, rng):
        # For an operation on one sequence at a time, use sequences.map_sequences(function).
        return sequences.filter_events(rng.random(len(sequences.item_indices)) >= self.rate)


def get_config(recipe="sasrec_softmax"):
    return jaxrec.get_config(f"demo:{recipe}").with_components(EventDropout(), name=f"{recipe} augmented")
