"""The training step of a custom model: item indices, item tables, the mask token and auxiliary losses."""

import os
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import create_random_dataset, create_random_params, create_tiny_config
from custom_models import MeanModel, average_history, create_config
from training_builders import assert_trees_close, create_training_setup

import jaxrec
from jaxrec.data.sequences import MASK
from jaxrec.models import SASRec, Tempo, TemProxRec
from jaxrec.models.base import DatasetDimensions, is_item_table
from jaxrec.models.scores import Output

pytestmark = pytest.mark.usefixtures("exact_products")

SPARSE = {"recipe": "sasrec_sampled", "loss__negatives": 8, "train__batch_size": 8, "data__max_len": 6}


def get_frozen_vectors(model):
    return jnp.asarray(np.random.default_rng(0).normal(size=(model.sizes.items + 1, model.dim)), jnp.float32)


class FrozenInput(jaxrec.Model):
    @nn.compact
    def encode(self, batch, train):
        return nn.Dense(self.dim)(jnp.sin(batch.items[..., None] * jnp.arange(1.0, 5.0)))


class FrozenOutput(MeanModel):
    def output(self):
        return Output(self.item_table + get_frozen_vectors(self))


class OwnTables(jaxrec.Model):
    @nn.compact
    def encode(self, batch, train):
        row_count = self.sizes.items + 1
        gates = self.param("item_gates", nn.initializers.normal(1), (row_count,))[batch.items, None]
        vectors = nn.Embed(row_count, self.dim, name="item_input")(batch.items) + self.item_table[batch.items]
        return gates * vectors * jnp.log(self.sizes.items)


class AdjacentRows(jaxrec.Model):
    def encode(self, batch, train):
        return self.embed(batch.items % self.sizes.items + 1)


class Projection(jaxrec.Model):
    @nn.compact
    def encode(self, batch, train):
        return nn.Dense(self.dim, name="item_projection")(average_history(batch, self.embed(batch.items)))


class MaskedMean(MeanModel):
    masked = True


class Penalized(MeanModel):
    """The penalty is neither a sum nor a mean over rows, so it cannot be accumulated over microbatches."""

    def encode(self, batch, train):
        hidden = super().encode(batch, train)
        self.sow("losses", "spread", hidden.std())
        self.sow("losses", "weight_norm", 0.1 * jnp.sum(self.item_table**2))
        return hidden


def create_setup(config, item_count=2000):
    return create_training_setup(config, create_random_dataset(items=item_count))


@pytest.mark.parametrize("model_class", [FrozenInput, FrozenOutput, OwnTables, AdjacentRows, Projection])
def test_first_sparse_step_equals_dense_step(model_class):
    setup = create_setup(create_config(model_class(), **SPARSE))
    assert_trees_close(setup.run_steps(1), setup.with_dense_updates().run_steps(1))


@pytest.mark.parametrize("model_class", [SASRec, pytest.param(Tempo, marks=pytest.mark.slow)])
def test_sparse_steps_of_a_subclass_equal_those_of_the_built_in_model(model_class):
    states = []
    for cls in model_class, type("Subclass", (model_class,), {}):
        config = create_config(cls(blocks=0), train__decoupled_decay=0.1, train__weight_decay=0.01, **SPARSE)
        states.append(create_setup(config).run_steps(3))
    assert_trees_close(*states)


def test_sparse_step_of_a_built_in_model_computes_on_compact_tables():
    setup = create_setup(create_tiny_config(**SPARSE))
    table_type = f"{setup.model.sizes.items + 1}x{setup.model.dim}xf32"
    lines = setup.lower_step().splitlines()
    assert any(table_type in line for line in lines)
    assert not any(table_type in line for line in lines if "stablehlo.multiply" in line or "stablehlo.add" in line)


def test_layer_named_like_an_item_table_trains_with_dense_updates():
    setup = create_setup(create_config(Projection()))
    assert setup.run_steps(1).epoch_loss == pytest.approx(np.log(setup.model.sizes.items + 1), abs=0.05)


@pytest.mark.parametrize("dim", [4, 8], ids=["dim differs from the row count", "dim equals the row count"])
@pytest.mark.parametrize(
    ("model_class", "expected"), [(Projection, {"item_table"}), (OwnTables, {"item_table", "item_gates", "item_input"})]
)
def test_item_tables_are_identified_by_name_and_shape(model_class, expected, dim):
    shapes = jax.eval_shape(model_class(DatasetDimensions(items=7), dim=dim).init_params, jax.random.key(0))
    leaves = jax.tree.leaves_with_path(shapes)
    assert {path[0].key for path, leaf in leaves if is_item_table(path, leaf.shape, item_count=7)} == expected


def test_mask_token_has_its_own_vector():
    model = MaskedMean(DatasetDimensions(items=5), dim=4)
    params = model.init_params(jax.random.key(0))
    actual = model.apply({"params": params}, np.array([[MASK, 5]]), method="embed")[0]
    np.testing.assert_array_equal(actual, [params["embed_mask_vector"], params["item_table"][5]])


def test_mask_vector_is_trained():
    setup = create_setup(create_config(MaskedMean()))
    initial = setup.create_initial_state().params["embed_mask_vector"]
    assert (setup.run_steps(1).params["embed_mask_vector"] != initial).all()


def test_mask_token_can_be_pinned_to_the_last_item():
    model = MaskedMean(DatasetDimensions(items=5), dim=4, embed_mask_as="last_item")
    params = model.init_params(jax.random.key(0))
    assert params.keys() == {"item_table", "Dense_0"}
    actual = model.apply({"params": params}, np.array([[MASK]]), method="embed")[0, 0]
    np.testing.assert_array_equal(actual, params["item_table"][5])


def test_temproxrec_has_only_its_own_mask_vector():
    shapes = jax.eval_shape(TemProxRec(DatasetDimensions(items=5)).init_params, jax.random.key(0))
    assert [name for name in shapes if "mask" in name] == ["mask_vector"]


def assert_sown_losses_are_added(contrastive_weight, max_microbatch_tokens):
    results = []
    for model in MeanModel(), Penalized():
        config = create_config(model, contrastive__weight=contrastive_weight, train__batch_size=31)
        setup = create_setup(config, item_count=30)
        params = create_random_params(setup.model)
        results.append(setup.compute_gradients(params, max_microbatch_tokens=max_microbatch_tokens))

    def compute_penalty(params):
        hidden = setup.model.apply({"params": params}, setup.get_batch().inputs)[0].hidden
        return hidden.std() + 0.1 * jnp.sum(params["item_table"] ** 2)

    penalty = jax.jit(jax.value_and_grad(compute_penalty))(params)
    assert_trees_close(results[1], jax.tree.map(np.add, results[0], penalty))


@pytest.mark.parametrize(("contrastive_weight", "max_microbatch_tokens"), [(0, 2400), (0, 36), (0.5, 2400)])
def test_sown_losses_are_added_once_per_step(contrastive_weight, max_microbatch_tokens):
    assert_sown_losses_are_added(contrastive_weight, max_microbatch_tokens)


@pytest.mark.slow
def test_sown_losses_do_not_depend_on_the_device_count():
    program = (
        "import jax, test_custom_training; assert jax.device_count() == 5; "
        "test_custom_training.assert_sown_losses_are_added(contrastive_weight=0.5, max_microbatch_tokens=36)"
    )
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "5"}
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, env=environment, check=True)
