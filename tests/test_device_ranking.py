"""Validation stays on the devices, runs share its compilations and inputs, and item shards change no result."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from builders import create_random_dataset, create_random_params, create_tiny_config, shuffle_catalog

from jaxrec.config.models import build_catalog, build_model
from jaxrec.evaluation import example_blocks
from jaxrec.evaluation.metric_set import list_metrics
from jaxrec.evaluation.metric_values import RankedExamples
from jaxrec.inference.predictor import Predictor
from jaxrec.models.sasrec import SASRec
from jaxrec.models.sharding import ItemSharding
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.workflows.evaluate import RunEvaluator, create_examples


@pytest.fixture(scope="module")
def dataset():
    return shuffle_catalog(create_random_dataset())


def create_evaluator(dataset, recipe="tempo", **overrides):
    config = create_tiny_config(recipe, eval__tied_events="sequence", **overrides)
    catalog, examples = build_catalog(config, dataset), create_examples(config, dataset, None)
    return RunEvaluator(RunDirectory(Path("unused")), config, dataset, catalog, examples)


def create_device_params(evaluator, seed=0):
    params = create_random_params(build_model(evaluator.config, evaluator.catalog), seed)
    return ItemSharding(evaluator.catalog.item_count).shard_tree(params)


def record_results(monkeypatch, owner, name):
    results, function = [], getattr(owner, name)

    def call_and_record(*args):
        results.append(function(*args))
        return results[-1]

    monkeypatch.setattr(owner, name, call_and_record)
    return results


@pytest.mark.parametrize("selection_metric", ["ndcg@10", "novelty@10"])
def test_validation_transfers_only_its_results(dataset, selection_metric, monkeypatch):
    evaluator = create_evaluator(dataset, train__selection_metric=selection_metric)
    validate, params = evaluator.create_validation_function(), create_device_params(evaluator, seed=1)
    first_means = validate(create_device_params(evaluator))
    host_params, fetched = jax.device_get(params), record_results(monkeypatch, jax, "device_get")

    # A CPU does not guard copies to the host, but whatever goes through the host must return to the device.
    with jax.transfer_guard_device_to_host("disallow"), jax.transfer_guard_host_to_device("disallow_explicit"):
        assert validate(params) != first_means
        max_value_count = 64 * (2 if selection_metric == "ndcg@10" else 22) + 16  # ranks, lists and flags
        assert 0 < sum(values.size for values in jax.tree.leaves(fetched)) <= max_value_count
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device"):
            validate(host_params)


def test_validation_works_after_earlier_parameters_are_deleted(dataset):
    evaluator = create_evaluator(dataset)
    validate, params = evaluator.create_validation_function(), create_device_params(evaluator)
    expected = validate(params)
    jax.tree.map(lambda values: values.delete(), params)
    assert validate(create_device_params(evaluator)) == expected


def test_runs_with_other_hyperparameters_share_compilations_and_inputs(dataset, monkeypatch, caplog):
    first = create_evaluator(dataset)
    second = create_evaluator(dataset, seed=5, model__dropout=0.123, model__time_dropout=0.4, train__learning_rate=0.5)
    params = create_device_params(first)
    expected, validate = first.create_validation_function()(params), second.create_validation_function()
    blocks = record_results(monkeypatch, example_blocks, "prepare_block")
    with jax.log_compiles():
        assert validate(params) == expected
        assert not blocks and "Compiling" not in caplog.text
        jax.jit(lambda values: values + 1)(0)
        assert "Compiling" in caplog.text


@pytest.mark.parametrize("overrides", [{"eval__seed": 3}, {"eval__target_time": False}, {"eval__exclude_seen": False}])
def test_runs_with_another_protocol_do_not_share_inputs(dataset, overrides):
    settings = {"eval__exclude_seen": True}
    evaluators = create_evaluator(dataset, **settings), create_evaluator(dataset, **settings | overrides)
    first, second = (
        example_blocks.get_shared_block_cache(evaluator._create_predictor(None), evaluator.examples["validation"])
        for evaluator in evaluators
    )
    assert first is not second


def test_custom_model_keeps_its_dropout_rate(dataset):
    class CustomModel(SASRec):
        pass

    evaluator = create_evaluator(dataset)
    model = CustomModel(sizes=build_model(evaluator.config, evaluator.catalog).sizes, dropout=0.25)
    assert Predictor(model, None, evaluator.catalog).model.dropout == 0.25


def test_blocks_beyond_the_cache_limit_are_prepared_again(dataset, monkeypatch):
    monkeypatch.setattr("jaxrec.evaluation.examples._BLOCK_EVENT_COUNT", 128 * 20)
    monkeypatch.setattr(example_blocks, "_MAX_CACHED_BYTES", 1)
    evaluator = create_evaluator(dataset)
    examples, predictor = evaluator.examples["validation"], evaluator._create_predictor(None)
    cache = example_blocks.BlockCache(examples)
    first, second = (list(cache.iterate_blocks(predictor)) for _ in range(2))
    assert [block.targets for block in second] == examples.split_into_blocks()
    assert [earlier is later for earlier, later in zip(first, second, strict=True)] == [True, False, False]


def test_histogram_means_match_per_example_means(dataset):
    evaluator = create_evaluator(dataset)
    examples, metrics = evaluator.examples["validation"], list_metrics()
    ranks = np.random.default_rng(0).choice([*range(1, 30), np.inf], len(examples))
    ranked = RankedExamples(examples, {"full": ranks, "sampled": ranks + 20}, evaluator.catalog)
    means = ranked.compute_means(metrics)
    expected = {
        (result.protocol, result.metric.key): result.compute_mean() for result in ranked.iterate_values(metrics)
    }
    actual = {(protocol, key): mean for protocol in means for key, mean in means[protocol].items()}
    assert actual == pytest.approx(expected, rel=1e-12)


def test_shard_count_is_limited_to_the_devices(dataset):
    evaluator = create_evaluator(dataset)
    evaluator = replace(evaluator, config=evaluator.config.override({"train.item_shards": 4 * jax.device_count()}))
    assert evaluator._create_predictor(None).sharding.shard_count == jax.device_count()


@pytest.mark.slow
@pytest.mark.parametrize(("process_count", "device_count", "shard_count"), [(1, 8, 8), (2, 2, 4), (2, 2, 2)])
def test_sharded_ranks_and_lists_match_unsharded(process_count, device_count, shard_count):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    if process_count > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe_socket:
            address = f"127.0.0.1:{probe_socket.getsockname()[1]}"
        environment |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
        environment["JAX_NUM_PROCESSES"] = str(process_count)
    command = [sys.executable, str(Path(__file__).with_name("sharded_ranking.py")), str(shard_count)]
    processes = [
        subprocess.Popen(command, env=environment | {"JAX_PROCESS_ID": str(index)}) for index in range(process_count)
    ]
    try:
        assert [process.wait(timeout=500) for process in processes] == [0] * process_count
    finally:
        for process in processes:
            process.kill()
