"""The built-in Adam against Optax's."""

import jax
import numpy as np
import optax
import pytest
from training_builders import assert_trees_close

from jaxrec.training.optimizers import Adam


@pytest.mark.parametrize(
    ("factory", "reference"),
    [
        (Adam(0.98), optax.adam(0.1, b2=0.98)),
        (Adam(0.98, 0.5), optax.adamw(0.1, b2=0.98, weight_decay=0.5, mask={"kernel": True, "bias": False})),
    ],
)
def test_adam_has_the_updates_and_state_of_optax(factory, reference):
    params = {"kernel": np.ones((2, 3), np.float32), "bias": np.ones(3, np.float32)}

    def run_updates(optimizer):
        def run_update(state, scale):
            gradients = jax.tree.map(lambda x: scale * x * np.array([1, 1e-8, 0]), params)  # around epsilon too
            updates, state = optimizer.update(gradients, state, params)
            return state, updates

        return jax.lax.scan(run_update, optimizer.init(params), np.array([1.0, -2.0, 0.0, 0.5]))

    assert_trees_close(run_updates(factory.create_optimizer(0.1, 0)), run_updates(reference), rtol=1e-5, atol=1e-7)
