"""The training objects of a config, for tests that run steps without a run directory."""

from dataclasses import dataclass, replace

import jax
import numpy as np
from builders import create_random_dataset

from jaxrec.config.models import build_catalog, build_model
from jaxrec.config.training_components import build_batch_generator, build_train_step
from jaxrec.training.compiled_step import CompiledStep


@dataclass(frozen=True)
class TrainingSetup:
    train_step: object
    epoch: object
    buffers: object

    @property
    def model(self):
        return self.train_step.gradients.objective.model

    def get_batch(self, index=0):
        return jax.tree.map(lambda x: x[index], self.epoch)

    def with_dense_updates(self):
        return replace(self, train_step=replace(self.train_step, uses_sparse_updates=False))

    @property
    def compiled_step(self):
        return CompiledStep(self.train_step, seed=0)

    @property
    def step_inputs(self):
        return self.compiled_step.create_inputs(self.epoch, self.buffers)

    def create_initial_state(self):
        return self.compiled_step.create_initial_state()

    def run_steps(self, step_count, state=None):
        if state is None:
            state = self.create_initial_state()
        else:
            state = self.train_step.item_sharding.shard_tree(jax.tree.map(np.array, state))
        return self.compiled_step.run_steps(state, self.step_inputs, step_count)

    def lower_step(self):
        return self.compiled_step.trace_steps(self.compiled_step.get_state_shapes(), self.step_inputs).lower().as_text()

    def compute_gradients(self, params, batch=None, max_microbatch_tokens=2400):
        gradients = replace(self.train_step.gradients, max_microbatch_tokens=max_microbatch_tokens)
        batch = self.get_batch() if batch is None else batch
        return jax.jit(gradients.compute)(params, batch, self.buffers, jax.random.key(0))


def create_batch_generator(config, dataset):
    return build_batch_generator(config, dataset.train, build_catalog(config, dataset))


def create_training_setup(config, dataset=None):
    dataset = dataset or create_random_dataset()
    catalog = build_catalog(config, dataset)
    generator, model = build_batch_generator(config, dataset.train, catalog), build_model(config, catalog)
    train_step = build_train_step(config, model, generator.step_count)
    return TrainingSetup(train_step, generator.generate_epoch(0), model.create_buffers(catalog))


def assert_trees_close(actual, expected, rtol=2e-4, atol=2e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=rtol, atol=atol), actual, expected)
