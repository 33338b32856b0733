"""Parity with the outputs of the authors' released code, through the code that training uses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from jaxrec.data.packing import Batch
from jaxrec.data.sequences import MASK
from jaxrec.models import SASRec, TemProxRec
from jaxrec.models.base import DatasetDimensions
from jaxrec.models.buffers import Buffers
from jaxrec.objectives.batch import Negatives, TrainingBatch
from jaxrec.objectives.contrastive import TemporalContrastiveLoss
from jaxrec.objectives.objective import Objective
from jaxrec.objectives.sampled import BinaryLoss
from jaxrec.objectives.softmax import SoftmaxLoss
from jaxrec.parallel.mesh import create_mesh
from jaxrec.training.gradients import GradientComputation

pytestmark = pytest.mark.usefixtures("exact_products")

SASREC = SASRec(DatasetDimensions(items=120, days=1, max_len=10), dim=16, heads=2, dropout=0)
TEMPROXREC = TemProxRec(DatasetDimensions(items=40, days=90, max_len=10), dim=16, clip=20, dropout=0)


def get_params(reference):
    weights = {name: reference[name] for name in reference if name.startswith("weights/")}
    return unflatten_dict(weights, sep="/")["weights"]


def create_left_padded_batch(item_indices, days):
    is_valid = (item_indices != 0).astype(np.int32)
    positions = is_valid * np.arange(item_indices.shape[1], dtype=np.int32)
    return Batch(item_indices, is_valid, positions, days=days, calendar=days, seconds=days, next_seconds=days)


def compute_loss_and_gradients(model, loss, params, batch):
    computation = GradientComputation(Objective(model, (loss,)), create_mesh(), max_microbatch_tokens=30)
    return jax.jit(computation.compute)(params, batch, Buffers(), jax.random.key(0))


@pytest.fixture
def sasrec_reference(reference_dir):
    reference = np.load(reference_dir / "sasrec.npz")
    item_indices = reference["inputs/items"]
    return reference, get_params(reference), create_left_padded_batch(item_indices, np.zeros_like(item_indices))


@pytest.fixture
def temproxrec_reference(reference_dir):
    """The authors' mask token is item 41, and their output layer is a dense layer."""
    reference = np.load(reference_dir / "temproxrec.npz")
    params = get_params(reference)
    output, table = params.pop("output"), params["item_table"]
    params.update(
        item_table=table[:41], mask_vector=table[41], item_output=output["kernel"].T, item_bias=output["bias"]
    )
    item_indices = np.where(reference["inputs/items"] == 41, MASK, reference["inputs/items"])
    return reference, params, create_left_padded_batch(item_indices, reference["inputs/days"])


def test_sasrec_hidden_states_match_reference(sasrec_reference):
    reference, params, inputs = sasrec_reference
    query, _ = jax.jit(SASREC.apply)({"params": params}, inputs)
    np.testing.assert_allclose(query.hidden * inputs.segments[..., None], reference["expected/hidden"], atol=1e-4)


def test_sasrec_loss_and_gradient_match_reference(sasrec_reference):
    reference, params, inputs = sasrec_reference
    batch = TrainingBatch(inputs, reference["inputs/targets"], Negatives(reference["inputs/negatives"][..., None]))
    loss, gradients = compute_loss_and_gradients(SASREC, BinaryLoss(), params, batch)
    np.testing.assert_allclose(loss, reference["expected/loss"], atol=1e-4)
    np.testing.assert_allclose(gradients["item_table"], reference["expected/item_table_grad"], atol=1e-4)


def test_temproxrec_hidden_states_and_logits_match_reference(temproxrec_reference):
    reference, params, inputs = temproxrec_reference
    query, score_function = jax.jit(TEMPROXREC.apply)({"params": params}, inputs)
    logits, is_valid = score_function.score_candidates(query, np.arange(41)), inputs.segments[..., None]
    np.testing.assert_allclose(query.hidden * is_valid, reference["expected/hidden"], atol=1e-3)
    np.testing.assert_allclose(logits * is_valid, reference["expected/logits"], atol=1e-3)


def test_temproxrec_masked_loss_matches_reference(temproxrec_reference):
    reference, params, inputs = temproxrec_reference
    batch = TrainingBatch(inputs, reference["inputs/labels"])
    loss, _ = compute_loss_and_gradients(TEMPROXREC, SoftmaxLoss(label_fraction=0.2), params, batch)
    np.testing.assert_allclose(loss, reference["expected/masked_loss"], atol=1e-3)


def test_contrastive_loss_and_gradient_match_reference(reference_dir):
    reference = np.load(reference_dir / "temproxrec.npz")

    def compute_loss(hidden):
        return TemporalContrastiveLoss(window=12, temperature=0.05, form="sequence").compute_mean_loss(
            hidden=hidden.reshape(60, 16),
            second_view=jnp.repeat(reference["contrastive/second_view"], 10, axis=0),
            days=jnp.ravel(reference["contrastive/days"]),
            is_valid=np.ones(60, bool),
            is_anchor=np.arange(60) % 10 == 9,
            max_sequence_count=8,
        )

    loss, gradient = jax.jit(jax.value_and_grad(compute_loss))(reference["contrastive/hidden"])
    np.testing.assert_allclose(loss, reference["contrastive/expected_loss"], atol=1e-4)
    np.testing.assert_allclose(gradient, reference["contrastive/expected_hidden_grad"], atol=1e-4)
