"""Every file in `configs/examples/` works with `sweep`, resuming, `evaluate` and two devices."""

import ast
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from builders import TINY, assert_same_run, list_losses, mark_slow_except

import jaxrec
from jaxrec.common.fields import flatten_fields
from jaxrec.config.files import BUILT_IN_CONFIG_DIRECTORY
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.workflows.train import open_run

EXAMPLE_PATHS = sorted((BUILT_IN_CONFIG_DIRECTORY / "examples").glob("*.py"))
LOSS_EXAMPLE_PATH = BUILT_IN_CONFIG_DIRECTORY / "examples" / "loss.py"
TRAIN_PROGRAM = """
import json, sys, jax, jaxrec
assert jax.device_count() == 2
jax.config.update("jax_default_matmul_precision", "highest")
for path, settings, workdir in json.loads(sys.argv[1]):
    jaxrec.train(jaxrec.get_config(path, settings), workdir)
"""

pytestmark = [pytest.mark.usefixtures("exact_products"), pytest.mark.xdist_group("examples")]


class InterruptAfterFirstEpoch(jaxrec.Callback):
    def on_epoch_end(self, context):
        signal.raise_signal(signal.SIGINT)


def create_settings(path, interactions_csv):
    """Dropout is disabled, because its masks depend on the number of devices."""
    field_names = flatten_fields(jaxrec.get_config(path))
    settings = TINY | {"data.path": str(interactions_csv), "model.blocks": 0, "model.dropout": 0, "train.refit": False}
    return {name: value for name, value in settings.items() if name in field_names}


@pytest.fixture(scope="module")
def train_in_sweep(interactions_csv, tmp_path_factory):
    """Returns a function that runs an example as a one-run sweep, or finds that it has, and gives its directory."""
    sweep_directory = tmp_path_factory.mktemp("examples")

    def train(path):
        grid = jaxrec.Sweep(
            [str(path)], ["sasrec_softmax"], seeds=[0], overrides=create_settings(path, interactions_csv)
        )
        result = jaxrec.sweep(grid, sweep_directory)
        assert not result.failed
        return result.finished[0]

    return train


@pytest.mark.parametrize("path", EXAMPLE_PATHS, ids=lambda path: path.stem)
def test_example_is_short_and_uses_only_public_names(path):
    source = path.read_text()
    nodes = list(ast.walk(ast.parse(source)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "jaxrec"}
    assert len(source.splitlines()) < 60
    assert not [module for module in modules if module.startswith("jaxrec.")]
    assert names <= set(jaxrec.__all__)


@pytest.mark.parametrize("path", mark_slow_except(EXAMPLE_PATHS, LOSS_EXAMPLE_PATH), ids=lambda path: path.stem)
def test_example_trains_in_a_sweep_and_evaluates_again(path, train_in_sweep, cli):
    run_path = train_in_sweep(path)
    losses = list_losses(run_path)
    status, output, errors = cli("evaluate", "--workdir", run_path, "--config", path, "--json")
    assert status == 0, errors
    assert losses[1] < losses[0]
    assert json.loads(output)["test"] == RunDirectory(run_path).read_json("metrics.json")["test"]


@pytest.mark.parametrize("path", mark_slow_except(EXAMPLE_PATHS, LOSS_EXAMPLE_PATH), ids=lambda path: path.stem)
def test_interrupted_example_resumes_bit_for_bit(path, train_in_sweep, interactions_csv, tmp_path):
    config = jaxrec.get_config(path, create_settings(path, interactions_csv))
    with pytest.raises(KeyboardInterrupt), open_run(config, tmp_path) as run:
        run.fit([InterruptAfterFirstEpoch()])
    assert len(list_losses(tmp_path)) == 1
    jaxrec.train(config, tmp_path)
    assert_same_run(tmp_path, train_in_sweep(path))


@pytest.mark.slow
def test_examples_have_the_same_losses_on_two_devices(train_in_sweep, interactions_csv, tmp_path):
    jobs = [(str(path), create_settings(path, interactions_csv), str(tmp_path / path.stem)) for path in EXAMPLE_PATHS]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", TRAIN_PROGRAM, json.dumps(jobs)], env=environment, check=True)
    for path in EXAMPLE_PATHS:
        actual, expected = list_losses(tmp_path / path.stem), list_losses(train_in_sweep(path))
        np.testing.assert_allclose(actual, expected, rtol=1e-3, err_msg=path.stem)


@pytest.mark.slow
def test_callback_scalars_are_written_to_the_history(train_in_sweep):
    history = RunDirectory(train_in_sweep(BUILT_IN_CONFIG_DIRECTORY / "examples" / "callback.py")).read_json(
        "history.json"
    )
    assert all(epoch["scalars"]["item_table_norm"] > 0 for epoch in history)


def test_run_with_a_custom_loss_is_evaluated_and_served_without_its_code(train_in_sweep):
    run_path = train_in_sweep(LOSS_EXAMPLE_PATH)
    assert jaxrec.evaluate(run_path)["test"] == RunDirectory(run_path).read_json("metrics.json")["test"]
    assert len(jaxrec.load(run_path).recommend([["i1"]])) == 10


def test_run_is_not_resumed_without_its_component(train_in_sweep):
    with pytest.raises(jaxrec.JaxrecError, match=r"components was \['BPRLoss'\] and is now \[\]"):
        jaxrec.train(jaxrec.get_config("demo:sasrec_softmax"), train_in_sweep(LOSS_EXAMPLE_PATH))


def test_non_causal_model_is_rejected_without_the_last_item_task(interactions_csv, tmp_path):
    path = BUILT_IN_CONFIG_DIRECTORY / "examples" / "last_item.py"
    with pytest.raises(jaxrec.JaxrecError, match="reads later positions.*train.task=last_item"):
        jaxrec.train(
            jaxrec.get_config(path, create_settings(path, interactions_csv) | {"train.task": "auto"}), tmp_path
        )
