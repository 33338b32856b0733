"""An additional loss that encodes the batch again, with its own random stream: InfoNCE between two views."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

import jaxrec


@dataclass(frozen=True)
class SubstitutionContrastLoss(jaxrec.Loss):
    """Each sequence must match its copy with substituted items, among the copies of all sequences in the step."""

    substitution_rate: float = 0.2
    temperature: float = 1.0

    def compute_loss(self, outputs, batch, key):
        selection_key, item_key, dropout_key = jax.random.split(key, 3)
        inputs, item_count = batch.inputs, len(outputs.score_function.vectors) - 1
        is_substituted = jax.random.bernoulli(selection_key, self.substitution_rate, inputs.items.shape)
        random_items = jax.random.randint(item_key, inputs.items.shape, 1, item_count + 1)
        items = jnp.where(is_substituted & (inputs.items > 0), random_items, inputs.items)
        second_view = outputs.encode(inputs._replace(items=items), dropout_key)

        # A row holds several sequences. Each is represented by its last position.
        is_last = find_last_positions(batch)
        last_positions = jnp.nonzero(is_last, size=batch.max_sequence_count)
        is_sequence = jnp.arange(batch.max_sequence_count) < is_last.sum()
        logits = outputs.query.hidden[last_positions] @ second_view.hidden[last_positions].T / self.temperature
        log_probabilities = jax.nn.log_softmax(jnp.where(is_sequence, logits, -1e30))
        return -jnp.diagonal(log_probabilities).sum(where=is_sequence)

    def count_terms(self, batch):
        return find_last_positions(batch).sum()


def find_last_positions(batch):
    return batch.inputs.positions == batch.labels.shape[1] - 1


def get_config(recipe="sasrec_softmax"):
    loss = SubstitutionContrastLoss(weight=0.1)
    return jaxrec.get_config(f"demo:{recipe}").with_components(loss, name=f"{recipe} contrastive")
