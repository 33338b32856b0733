"""Results don't depend on how many devices or hosts there are."""

import json

import numpy as np
import pytest
from builders import create_tiny_flags
from clusters import run_cluster

from jaxrec.evaluation.metrics import BasketRanks
from jaxrec.storage.run_directory import RunDirectory

pytestmark = [pytest.mark.usefixtures("exact_products"), pytest.mark.slow]
TWO_CPUS = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}


@pytest.fixture(scope="module")
def flags(interactions_csv):
    return create_tiny_flags(
        "temproxrec", interactions_csv, model__dropout=0, data__split="leave_one_out", eval__popular=True
    )


def assert_runs_close(actual_path, expected_path):
    runs = RunDirectory(actual_path), RunDirectory(expected_path)
    actual_losses, expected_losses = ([epoch["loss"] for epoch in run.read_json("history.json")] for run in runs)
    np.testing.assert_allclose(actual_losses, expected_losses, rtol=1e-4)
    for protocol in "full", "sampled", "popular":
        actual, expected = (BasketRanks.from_table(run.read_rank_table("test"), protocol).ranks for run in runs)
        assert len(actual) == 300
        assert np.mean(actual == expected) > 0.97
        assert abs(actual - expected).max() <= 2


def test_two_processes_and_two_devices_match_one_device(flags, tmp_path, spawn, cli):
    primary_output, other_output = run_cluster(spawn, *flags, "--workdir", tmp_path / "hosts")
    assert "Test results" in primary_output and "Test results" not in other_output
    assert len(list((tmp_path / "hosts" / "tensorboard").iterdir())) == 1
    assert RunDirectory(tmp_path / "hosts").read_json("config.json")["devices"] == "2 x cpu"

    assert cli(*flags, "--workdir", tmp_path / "one")[0] == 0
    assert_runs_close(tmp_path / "hosts", tmp_path / "one")

    # One process with two devices evaluates a run that one device trained.
    output, errors = spawn("evaluate", "--workdir", tmp_path / "one", "--json", **TWO_CPUS).communicate()
    expected = RunDirectory(tmp_path / "one").read_json("metrics.json")["test"]
    for protocol in "full", "sampled", "popular":
        assert json.loads(output)["test"][protocol] == pytest.approx(expected[protocol], abs=1e-3), errors


def test_seven_users_on_two_devices_are_each_scored_once(tmp_path, spawn, cli):
    (tmp_path / "log.txt").write_text(
        "".join(f"u{u} " + " ".join(str(u * 2 + i) for i in range(4 + u)) + "\n" for u in range(7))
    )
    flags = create_tiny_flags("sasrec", tmp_path / "log.txt", train__batch_size=3, model__dropout=0)
    process = spawn(*flags, "--workdir", tmp_path / "two", "--json", **TWO_CPUS)
    expected = json.loads(cli(*flags, "--workdir", tmp_path / "one", "--json")[1])["test"]
    assert json.loads(process.communicate()[0])["test"] == expected
    assert expected["users"] == expected["short_of_negatives"]["sampled"] == 7
