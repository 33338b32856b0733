"""The forms of scalar lookups for each platform."""

import importlib
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import create_dataset, create_random_dataset, create_random_params, create_tiny_config
from training_builders import assert_trees_close, create_training_setup

import jaxrec
from jaxrec.config.models import build_catalog
from jaxrec.models.lookups import gather_scalars, scatter_add_scalars
from jaxrec.models.trends import Trends

RECIPES_WITH_LOOKUPS = ["temproxrec", "tisasrec", "hstu", "tempo"]


@pytest.fixture
def select_platform(monkeypatch):
    """Returns a function that makes the device run the form of another platform."""

    def select(platform):
        def run_branch(*arguments, default, **branches):
            return branches.get(platform, default)(*arguments)

        monkeypatch.setattr(jax.lax, "platform_dependent", run_branch)

    return select


@pytest.fixture
def count_scalar_lookups(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("benchmarks.scalar_lookups").count_scalar_lookups


@pytest.mark.parametrize(("platform", "max_elements"), [("cpu", 2**27), ("cuda", 2**27), ("tpu", 2**27), ("tpu", 200)])
def test_lookups_and_their_gradients_match_numpy_under_vmap(platform, max_elements, select_platform, monkeypatch):
    select_platform(platform)
    monkeypatch.setattr("jaxrec.models.lookups._MAX_ONE_HOT_ELEMENTS", max_elements)
    rng = np.random.default_rng(0)
    table, values = rng.random((2, 3, 2, 7), np.float32), rng.random((2, 3, 2, 9), np.float32)
    indices = rng.integers(7, size=(2, 3, 1, 9))

    def compute_lookups(table, values, indices):
        gathered, transpose_gather = jax.vjp(lambda table: gather_scalars(table, indices), table)
        sums, transpose_scatter = jax.vjp(lambda values: scatter_add_scalars(values, indices, 7), values)
        return (gathered, *transpose_scatter(table)), (sums, *transpose_gather(values))

    gathered, sums = jax.jit(jax.vmap(compute_lookups))(table, values, indices)
    np.testing.assert_array_equal(gathered, [np.take_along_axis(table, indices, axis=-1)] * 2)
    np.testing.assert_allclose(sums, [(values[..., None] * np.eye(7)[indices]).sum(axis=-2)] * 2, rtol=1e-6)


def test_one_hot_form_has_no_array_above_its_size_limit(monkeypatch):
    monkeypatch.setattr("jaxrec.models.lookups._MAX_ONE_HOT_ELEMENTS", 2**16)
    differentiate = jax.value_and_grad(lambda table, indices: gather_scalars(table, indices).sum())
    traced = jax.jit(differentiate).trace(jnp.zeros((64, 257)), jnp.zeros((64, 50), jnp.int32))
    shapes = re.findall(r"tensor<((?:\d+x)+)", traced.lower(lowering_platforms=("tpu",)).as_text())
    assert 2**15 < max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) <= 2**16


@pytest.mark.parametrize("max_counts", [2**24, 2000])
def test_expanded_trend_counts_equal_gathered_counts(max_counts, monkeypatch):
    monkeypatch.setattr("jaxrec.models.trends._MAX_EXPANDED_COUNTS", max_counts)
    catalog = build_catalog(create_tiny_config("trending"), create_random_dataset(users=200, items=20))
    trends = Trends.from_counts(catalog.period_counts, catalog.item_count, catalog.time_encoder)
    periods = np.arange(len(trends.period_ends) + 1)
    arguments = trends, np.column_stack([periods, periods[::-1]]), np.array([7, *range(catalog.item_count + 1), 7])
    np.testing.assert_array_equal(
        jax.jit(Trends.count_events_by_expansion)(*arguments), jax.jit(Trends.count_events_by_gather)(*arguments)
    )


@pytest.mark.slow
@pytest.mark.usefixtures("exact_products")
@pytest.mark.parametrize("recipe", RECIPES_WITH_LOOKUPS)
def test_tpu_form_gives_the_loss_and_gradients_of_the_cpu_form(recipe, select_platform):
    setup = create_training_setup(create_tiny_config(recipe))
    params, results = create_random_params(setup.model), {}
    for platform in "cpu", "tpu":
        select_platform(platform)
        results[platform] = jax.jit(lambda params: setup.compute_gradients(params))(params)
    assert_trees_close(results["tpu"], results["cpu"])


def test_lookup_count_includes_every_loop_iteration_and_no_row_lookup(count_scalar_lookups):
    def look_up(table, indices):
        return jax.lax.map(lambda chunk: (table[chunk, 0], table[chunk], table[0].at[chunk[:2]].add(1)), indices)

    traced = jax.jit(look_up).trace(jnp.zeros((4, 32)), jnp.zeros((3, 5), jnp.int32))
    assert count_scalar_lookups(traced, "tpu") == {"gather": 15, "scatter": 6}


@pytest.mark.parametrize("recipe", RECIPES_WITH_LOOKUPS)
def test_step_for_tpu_has_a_hundredth_of_the_scalar_lookups(recipe, count_scalar_lookups):
    # 256 users with 11 events each over four years, which fill two steps.
    item_indices, days = np.random.default_rng(0).integers([[1000], [1460]], size=(2, 256 * 11)).tolist()
    dataset = create_dataset(
        [(index // 11, *event) for index, event in enumerate(zip(item_indices, days, strict=True))]
    )
    setup = create_training_setup(jaxrec.get_config(f"log:{recipe}", {"data.max_len": 50}), dataset)
    traced = jax.jit(setup.compute_gradients).trace(jax.eval_shape(setup.model.init_params, jax.random.key(0)))
    cpu_counts, gpu_counts, tpu_counts = (count_scalar_lookups(traced, name) for name in ("cpu", "cuda", "tpu"))
    assert 100 * tpu_counts["gather"] < cpu_counts["gather"]
    assert 100 * max(tpu_counts["scatter"], gpu_counts["scatter"]) < cpu_counts["scatter"]
