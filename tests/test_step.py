"""The training step of the built-in models."""

from dataclasses import replace

import jax
import jax.export
import numpy as np
import pytest
from builders import create_random_dataset, create_random_params, create_tiny_config, mark_slow_except
from training_builders import assert_trees_close, create_training_setup

from jaxrec.config.recipes import RECIPES
from jaxrec.training.compiled_step import apply_steps

NEURAL_RECIPES = [name for name, recipe in RECIPES.items() if recipe.model.learns]


def unpack_rows(batch):
    """Returns the same inputs, labels and negatives with one left-padded sequence in each row."""
    segments = batch.inputs.segments
    segment_ids = np.unique(segments[segments > 0])

    def unpack(packed):
        rows = np.zeros((len(segment_ids), *packed.shape[1:]), packed.dtype)
        for row, segment_id in zip(rows, segment_ids, strict=True):
            row[-(segments == segment_id).sum() :] = packed[segments == segment_id]
        return rows

    return replace(jax.tree.map(unpack, replace(batch, shared_negatives=None)), shared_negatives=batch.shared_negatives)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("sasrec", {}),
        ("temproxrec", {}),
        ("sasrec_softmax", {"contrastive__weight": 0.5, "contrastive__form": "batch"}),
        ("tempo", {"model__time_dropout": 0, "loss__negatives": 32}),
        ("gru4rec", {}),
        ("tisasrec", {}),
        ("hstu", {}),
    ],
)
@pytest.mark.usefixtures("exact_products")
def test_packed_and_padded_batches_have_equal_loss_and_gradients(recipe, overrides):
    setup = create_training_setup(create_tiny_config(recipe, model__dropout=0, **overrides))
    packed, params = setup.get_batch(), create_random_params(setup.model)
    padded = unpack_rows(packed)
    assert len(padded.labels) > packed.inputs.segments.any(axis=1).sum()

    expected_loss, expected_gradients = setup.compute_gradients(params, padded, max_microbatch_tokens=60)
    assert_trees_close(setup.compute_gradients(params, packed), (expected_loss, expected_gradients), atol=2e-4)
    assert expected_loss > 0
    assert np.abs(expected_gradients["item_table"]).max() > 1e-3


@pytest.mark.parametrize("recipe", mark_slow_except(["sasrec", "tempo", "bert4rec"], "sasrec"))
@pytest.mark.usefixtures("exact_products")
def test_sparse_step_equals_dense_step_and_keeps_unused_rows(recipe):
    settings = {"model.dropout": 0, "loss.negatives": 8, "train.batch_size": 8, "train.decoupled_decay": 0}
    settings |= {"train.sparse_updates": True, "loss.kind": "binary" if recipe == "sasrec" else "sampled_softmax"}
    setup = create_training_setup(create_tiny_config(recipe).override(settings), create_random_dataset(items=2000))
    initial_state = setup.create_initial_state()
    sparse, dense = setup.run_steps(1, initial_state), setup.with_dense_updates().run_steps(1, initial_state)
    assert_trees_close(sparse.optimizer_state, dense.optimizer_state, rtol=1e-6, atol=1e-6)
    assert_trees_close(sparse.params["item_table"], dense.params["item_table"], rtol=1e-5, atol=1e-5)

    # In the second step, dense Adam's momentum would move the first step's rows again.
    is_updated = (setup.run_steps(1, sparse).params["item_table"] != sparse.params["item_table"]).any(axis=1)
    batch = setup.get_batch(1)
    used_items = [batch.inputs.items, batch.labels, (batch.negatives or batch.shared_negatives).item_indices]
    assert is_updated.any()
    assert set(np.flatnonzero(is_updated)) <= set(np.concatenate([indices.ravel() for indices in used_items]))


def test_temproxrec_step_has_no_vector_for_each_pair_of_positions():
    setup = create_training_setup(create_tiny_config("temproxrec", data__max_len=13, model__dim=28))
    program, row_count = setup.lower_step(), setup.epoch.labels.shape[1]
    assert "x13x13xf32" in program
    for shape in "13x13x28", "13x13x7x", f"{row_count}x{row_count}x13x13", f"{row_count * 13}x{row_count * 13}x":
        assert shape not in program


@pytest.mark.parametrize("recipe", NEURAL_RECIPES)
def test_bfloat16_step_lowers_for_tpu_and_cuda(recipe):
    setup = create_training_setup(create_tiny_config(recipe, model__dtype="bfloat16"))
    state = setup.compiled_step.get_state_shapes()
    leaves, structure = jax.tree.flatten((state, setup.step_inputs))

    def run_step(*leaves):
        return jax.tree.leaves(apply_steps(setup.compiled_step.template, *structure.unflatten(leaves), 1))

    assert "bf16" in jax.export.export(jax.jit(run_step), platforms=["tpu", "cuda"])(*leaves).mlir_module()
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.params)} == {"float32"}


def test_average_weights_parameters_by_their_step_counts():
    setup = create_training_setup(create_tiny_config("sasrec", train__averaging=1))
    state = setup.create_initial_state()
    for step, step_count, value in (2, 2, 1.0), (4, 2, 4.0), (5, 1, 10.0):
        params = jax.tree.map(lambda x, value=value: np.full(x.shape, value, np.float32), state.params)
        state = setup.train_step.update_average(state._replace(params=params, step=np.int32(step)), step_count)
    np.testing.assert_allclose(state.evaluation_params["item_table"], (2 * 1 + 2 * 4 + 10) / 5, rtol=1e-5)
