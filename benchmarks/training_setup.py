"""The training step of a config with its inputs, for benchmarks that run steps without a run directory."""

from dataclasses import dataclass

import jax

from jaxrec.config.models import build_catalog, build_model
from jaxrec.config.training_components import build_batch_generator, build_train_step
from jaxrec.training.compiled_step import CompiledStep, StepInputs
from jaxrec.training.state import TrainState


@dataclass(frozen=True)
class TrainingSetup:
    """A step and the arguments of its `run_steps`, on the devices. The first call deletes `initial_state`'s arrays."""

    compiled_step: CompiledStep
    initial_state: TrainState
    inputs: StepInputs
    steps_per_epoch: int

    def run_steps(self, state, step_count):
        """Returns the state after `step_count` steps, once they have completed."""
        return jax.block_until_ready(self.compiled_step.run_steps(state, self.inputs, step_count))


def create_training_setup(config, dataset, catalog=None):
    """Returns the setup for the first training epoch. `catalog` defaults to one without features."""
    catalog = catalog or build_catalog(config, dataset)
    model = build_model(config, catalog)
    batch_generator = build_batch_generator(config, dataset.train, catalog)
    compiled_step = CompiledStep(build_train_step(config, model, batch_generator.step_count), seed=0)
    return TrainingSetup(
        compiled_step=compiled_step,
        initial_state=compiled_step.create_initial_state(),
        inputs=compiled_step.create_inputs(batch_generator.generate_epoch(0), model.create_buffers(catalog)),
        steps_per_epoch=batch_generator.step_count,
    )
