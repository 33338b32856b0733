"""Any Optax optimizer, with the warm-up and gradient clipping of the config."""

from dataclasses import dataclass

import optax

import jaxrec


@dataclass(frozen=True)
class Lion(jaxrec.OptimizerFactory):
    """Chen and others, "Symbolic Discovery of Optimization Algorithms" (2023)."""

    weight_decay: float = 0.1

    def create_optimizer(self, learning_rate, total_step_count):
        return optax.lion(learning_rate, weight_decay=self.weight_decay)


def get_config(recipe="sasrec_softmax"):
    # Add "train.schedule": "cosine" or "linear" to decay the learning rate over train.epochs.
    settings = {"train.learning_rate": 1e-3, "train.warmup_steps": 10, "train.gradient_clip_norm": 1.0}
    return jaxrec.get_config(f"demo:{recipe}", settings).with_components(Lion(), name=f"{recipe} Lion")
