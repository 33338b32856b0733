"""`train.item_shards` in training and checkpoints."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import TINY, list_losses
from clusters import run_cluster
from training_builders import assert_trees_close

import jaxrec
from jaxrec.models.sharding import ItemSharding
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import load_selected_params

pytestmark = pytest.mark.usefixtures("exact_products")

RECIPE_SETTINGS = {
    "tempo": {"loss.negatives": 16, "train.sparse_updates": True},
    "temproxrec": {},
    "sasrec": {"train.averaging": 0.5},
}


def create_settings(recipe, interactions_csv):
    data_settings = {"data.path": str(interactions_csv), "data.split": "leave_one_out"}
    return TINY | {"model.blocks": 1} | data_settings | RECIPE_SETTINGS[recipe]


def assert_runs_close(actual_path, expected_path):
    np.testing.assert_allclose(list_losses(actual_path), list_losses(expected_path), rtol=1e-4)
    actual, expected = RunDirectory(actual_path), RunDirectory(expected_path)
    assert_trees_close(*(load_selected_params(run)["item_table"] for run in (actual, expected)), atol=5e-4)
    for protocol in "full", "sampled":
        expected_metrics = expected.read_metrics()["test"][protocol]
        assert actual.read_metrics()["test"][protocol] == pytest.approx(expected_metrics, abs=0.004)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "shard_count"), [("tempo", 8), ("temproxrec", 8), ("sasrec", 4)])
def test_sharded_run_on_eight_devices_equals_one_device_and_resumes_on_it(
    recipe, shard_count, interactions_csv, tmp_path
):
    settings = create_settings(recipe, interactions_csv)
    sharded_settings = json.dumps(settings | {"train.item_shards": shard_count})
    command = [sys.executable, Path(__file__).with_name("sharded_training.py"), f"log:{recipe}", sharded_settings]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    process = subprocess.run([*command, tmp_path / "sharded"], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    layout = json.loads(process.stdout)
    table_fractions = [fraction for path, fraction in layout["shard_fractions"].items() if "'item_" in path]
    assert len(table_fractions) >= 4 and set(table_fractions) == {1 / shard_count}
    assert layout["whole_table_count"] == 0
    assert RunDirectory(tmp_path / "sharded").read_metrics()["timing"]["item_shards"] == shard_count

    for epoch_count in 2, 3:
        config = jaxrec.get_config(f"log:{recipe}", settings | {"train.epochs": epoch_count})
        for name in "sharded", "one":
            jaxrec.train(config, tmp_path / name)
        assert_runs_close(tmp_path / "sharded", tmp_path / "one")


@pytest.mark.slow
def test_two_processes_resume_a_run_of_one_device_with_sharded_tables(interactions_csv, tmp_path, spawn):
    settings = create_settings("tempo", interactions_csv) | {"train.epochs": 3}
    jaxrec.train(jaxrec.get_config("log:tempo", settings), tmp_path / "one")
    jaxrec.train(jaxrec.get_config("log:tempo", settings | {"train.epochs": 1}), tmp_path / "hosts")
    flags = [f"--config.{name}={value}" for name, value in (settings | {"train.item_shards": 2}).items()]
    run_cluster(spawn, "--config", "log:tempo", *flags, "--workdir", tmp_path / "hosts")
    assert_runs_close(tmp_path / "hosts", tmp_path / "one")
    step = RunDirectory(tmp_path / "hosts").read_json("chosen.json")["step"]
    assert len(list(tmp_path.glob(f"hosts/checkpoints/{step}/params/ocdbt.process_*/d"))) == 2


def test_padding_changes_only_item_tables_and_is_inverted():
    sharding, tree = ItemSharding(item_count=9, shard_count=4), {"item_table": np.ones((10, 3)), "other": np.ones(10)}
    padded = sharding.pad_tables(tree)
    assert (padded["item_table"].shape, padded["item_table"].sum(), padded["other"].shape) == ((12, 3), 30, (10,))
    assert_trees_close(sharding.trim_padding(padded), tree)


def test_shard_count_that_does_not_divide_the_device_count_is_rejected(interactions_csv, tmp_path):
    config = jaxrec.get_config("log:tempo", create_settings("tempo", interactions_csv) | {"train.item_shards": 1000})
    with pytest.raises(jaxrec.JaxrecError, match=r"train.item_shards \(1000\) must divide the number of devices"):
        jaxrec.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()
