"""Attention and dropout in the built-in models."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import create_random_dataset, create_random_params, create_tiny_config
from training_builders import assert_trees_close, create_training_setup

from jaxrec.data.sequences import MASK
from jaxrec.models.layer_norm import LayerNorm
from jaxrec.models.layers import Dropout, apply_attention, merge_heads, visible


def create_encoder(model):
    variables = {"params": create_random_params(model)}
    return jax.jit(lambda inputs: model.apply(variables, inputs)[0].hidden)


@pytest.mark.parametrize(
    ("recipe", "max_len"),
    [("sasrec", 140), *((name, 12) for name in ("sasrec_softmax", "tempo", "gru4rec", "tisasrec", "hstu"))],
)
def test_causal_model_ignores_later_positions(recipe, max_len):
    config = create_tiny_config(recipe, data__max_len=max_len)
    setup = create_training_setup(config, create_random_dataset(longest=200, users=8))
    inputs, encode = setup.get_batch().inputs, create_encoder(setup.model)
    is_changed = inputs.positions >= max_len - 2
    # A position may read the timestamp of the next event, so that one is not changed.
    changed_inputs = inputs._replace(
        items=np.where(is_changed, inputs.items % 100 + 1, inputs.items),
        seconds=inputs.seconds + (inputs.positions == max_len - 1),
        next_seconds=inputs.next_seconds + 10**6 * is_changed,
    )
    original, changed = np.asarray(encode(inputs)), np.asarray(encode(changed_inputs))
    np.testing.assert_array_equal(original[~is_changed], changed[~is_changed])
    assert not np.allclose(original[is_changed], changed[is_changed])


@pytest.mark.usefixtures("exact_products")
def test_banded_attention_equals_full_attention(monkeypatch):
    setup = create_training_setup(create_tiny_config("sasrec"))
    expected = create_encoder(setup.model)(setup.get_batch().inputs)
    monkeypatch.setattr("jaxrec.models.layers._MAX_QUERY_CHUNK_SIZE", 5)
    assert_trees_close(create_encoder(setup.model)(setup.get_batch().inputs), expected, atol=2e-4)


@pytest.mark.parametrize("attention", ["mhar", "absolute", "relative", "plain"])
def test_temproxrec_attention_reads_positions_and_unless_plain_days(attention):
    setup = create_training_setup(create_tiny_config("temproxrec", model__attention=attention))
    inputs, encode = setup.get_batch().inputs, create_encoder(setup.model)
    assert (inputs.items == MASK).any()
    other_days = inputs._replace(days=inputs.days // 2, calendar=inputs.calendar // 2)
    assert np.allclose(encode(inputs), encode(other_days)) == (attention == "plain")
    assert not np.allclose(encode(inputs), encode(inputs._replace(positions=inputs.positions // 2)))


def test_dropout_has_its_rate_and_independent_masks():
    ones = np.ones((1000, 256), np.float32)
    first, second = (np.array(Dropout(0.3, True).apply({}, ones, rngs={"dropout": jax.random.key(k)})) for k in (0, 1))
    assert np.mean(first == 0) == pytest.approx(0.3, abs=0.004)
    assert first.mean() == pytest.approx(1, abs=0.006)
    for other_mask in second, *(np.roll(first, shift) for shift in (1, 2, 64, 256, 65_536)):
        assert abs(np.corrcoef(first.ravel(), other_mask.ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_traced_dropout_rate_equals_constant_rate(dtype):
    def apply_dropout(rate):
        return Dropout(rate, True).apply({}, jnp.ones((64, 64), dtype), rngs={"dropout": jax.random.key(0)})

    rates = [0.0, 0.3, 0.9]
    actual = jax.jit(jax.vmap(apply_dropout))(jnp.array(rates))
    assert actual.dtype == dtype
    np.testing.assert_allclose(np.float32(actual), np.float32([apply_dropout(rate) for rate in rates]), rtol=1e-6)


def compute_output_and_gradients(function, *arguments):
    def compute(*arguments):
        output, transpose = jax.vjp(function, *arguments)
        return output, transpose(jnp.cos(jnp.arange(output.size)).reshape(output.shape))

    return jax.jit(compute)(*arguments)


def test_layer_norm_and_its_gradients_match_flax():
    scale, bias, x = (np.random.default_rng(size).normal(1, 2, size) for size in (6, (1, 6), (2, 3, 6)))
    variables = {"params": {"scale": scale, "bias": bias[0]}}
    assert_trees_close(
        compute_output_and_gradients(LayerNorm(0.1).apply, variables, x),
        compute_output_and_gradients(nn.LayerNorm(0.1).apply, variables, x),
    )


@pytest.mark.usefixtures("exact_products")
def test_attention_and_its_gradients_match_the_softmax_formula():
    rng = np.random.default_rng(0)
    logits, values = rng.normal(size=(3, 2, 5, 5)), rng.normal(size=(3, 2, 5, 4))
    mask, dropout_factors = (rng.random((3, 5, 5)) < 0.5) | np.eye(5, dtype=bool), 2 * (rng.random(logits.shape) < 0.5)

    def attend(logits, values):
        return apply_attention(LayerNorm().bind({}), logits, values, mask, lambda x: x * dropout_factors)

    def attend_by_formula(logits, values):
        return merge_heads((jax.nn.softmax(logits / 2, where=mask[:, None]) * dropout_factors) @ values)

    assert_trees_close(
        compute_output_and_gradients(attend, logits, values),
        compute_output_and_gradients(attend_by_formula, logits, values),
    )


@pytest.mark.usefixtures("exact_products")
def test_single_head_sasrec_attention_equals_attention_with_projected_keys():
    setup = create_training_setup(create_tiny_config("sasrec", model__pre_norm=True))
    params, inputs = create_random_params(setup.model), setup.get_batch().inputs
    apply = partial(setup.model.apply, mutable="intermediates", capture_intermediates=True)
    block = jax.jit(lambda: apply({"params": params}, inputs)[1])()["intermediates"]["block0"]
    (y,) = block["attention_norm"]["__call__"]
    q, k = (y @ params["block0"][name]["kernel"] + params["block0"][name]["bias"] for name in ("query", "key"))
    expected = jax.nn.softmax(q @ k.mT / 4, where=visible(inputs, causal=True))
    assert_trees_close(block["attention"][0][:, 0], expected)
