"""A callback that records a value after each epoch, and stops training when the loss stops falling."""

from dataclasses import dataclass

import jax.numpy as jnp

import jaxrec


@dataclass(frozen=True)
class LossPlateauCallback(jaxrec.Callback):
    """It keeps no state of its own. It reads the history, which is checkpointed, so a resumed run stops alike."""

    min_improvement: float = 1e-4

    def on_epoch_end(self, context):
        # This goes to history.json and TensorBoard. context.output_directory is the run directory.
        context.record_scalar("item_table_norm", jnp.linalg.norm(context.state.params["item_table"]))

    def should_stop(self, history):
        losses = [epoch["loss"] for epoch in history.epochs]
        return len(losses) >= 2 and losses[-2] - losses[-1] < self.min_improvement


def get_config(recipe="sasrec_softmax"):
    return jaxrec.get_config(f"demo:{recipe}").with_components(LossPlateauCallback())
