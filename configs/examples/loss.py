"""A custom loss that replaces the built-in one: Bayesian personalized ranking (BPR)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

import jaxrec


@dataclass(frozen=True)
class BPRLoss(jaxrec.Loss):
    """-log sigmoid(positive - negative - margin), averaged over each label's negatives."""

    margin: float = 0.0  # set with --config.components.BPRLoss.margin=1

    partitioning = jaxrec.Partitioning.MICROBATCH  # each term depends on one sequence only

    def compute_loss(self, outputs, batch, key):
        scores = jaxrec.score_samples(outputs, batch)
        pair_losses = jax.nn.softplus(scores.negative - scores.positive[:, None] + self.margin)
        negative_counts = jnp.maximum(scores.is_valid_negative.sum(axis=1), 1)
        label_losses = pair_losses.sum(axis=1, where=scores.is_valid_negative) / negative_counts
        return (scores.weights * label_losses).sum(where=scores.has_label)


def get_config(recipe="sasrec_softmax"):
    # loss.kind=binary draws one negative for each label, and loss.weight=0 removes the binary loss itself.
    config = jaxrec.get_config(f"demo:{recipe}", {"loss.kind": "binary", "loss.weight": 0})
    return config.with_components(BPRLoss(), name=f"{recipe} BPR")
