"""A negative sampler: popular negatives for each label, in place of negatives that a step shares."""

from dataclasses import dataclass

import numpy as np

import jaxrec


@dataclass(frozen=True)
class PerLabelPopularitySampler(jaxrec.NegativeSampler):
    """Draws with replacement, in proportion to (event count + 1) ** `power`."""

    negative_count: int = 16
    power: float = 0.75

    def sample_negatives(self, context, rng):
        weights = (context.event_counts[1:] + 1.0) ** self.power  # index 0 is padding
        probabilities = weights / weights.sum()
        offsets = rng.choice(context.item_count, (len(context.labels), self.negative_count), p=probabilities)
        return jaxrec.Negatives(offsets + 1, log_probabilities=np.log(self.negative_count * probabilities[offsets]))


def get_config(recipe="sasrec_softmax"):
    config = jaxrec.get_config(f"demo:{recipe}", {"loss.kind": "sampled_softmax"})
    return config.with_components(PerLabelPopularitySampler(), name=f"{recipe} popular negatives")
