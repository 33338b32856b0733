"""A run of an earlier release keeps the protocol that it was made with.

`released/format2_tied_events` was written by 0.2.0 from a generated log with tied timestamps, an item named `NA`, a bot
and one row dated 2036. Today's defaults treat each of them differently.
"""

import shutil
from pathlib import Path

import polars as pl
import pytest
from builders import list_losses, mark_slow_except

import jaxrec
from jaxrec.storage.run_directory import FORMAT, RunDirectory

RELEASED_DIRECTORY = Path(__file__).parent / "released"
SETTINGS = {"model.dim": 8, "data.max_len": 8, "train.epochs": 2, "loss.negatives": 16, "train.refit": False}


@pytest.fixture
def released_run(tmp_path):
    return shutil.copytree(RELEASED_DIRECTORY / "format2_tied_events", tmp_path / "run")


def train_in(run_directory, overrides):
    log = pl.read_parquet(RELEASED_DIRECTORY / "format2_tied_events" / "log.parquet")
    return jaxrec.train(jaxrec.get_config("log", SETTINGS | overrides), run_directory, log)


@pytest.mark.parametrize(
    "name", mark_slow_except(["format1", "format2", "format2_tied_events"], "format1", "format2_tied_events")
)
def test_evaluate_repeats_the_metrics_of_a_released_run(name):
    expected = RunDirectory(RELEASED_DIRECTORY / name).read_json("metrics.json")["test"]
    actual = jaxrec.evaluate(RELEASED_DIRECTORY / name)["test"]
    assert actual["protocol"]["fingerprint"] == expected["protocol"]["fingerprint"]
    for protocol in "full", "sampled":
        assert {name: actual[protocol][name] for name in expected[protocol]} == pytest.approx(expected[protocol])


def test_original_command_resumes_a_released_run_with_its_protocol(released_run):
    original = train_in(released_run, {})
    for _ in range(2):  # the second call reads the rewritten config.json
        resumed = train_in(released_run, {"train.epochs": 3})
        assert resumed["epochs"] == 3
        assert resumed["data"]["fingerprint"] == original["data"]["fingerprint"]
        assert resumed["test"]["protocol"]["fingerprint"] == original["test"]["protocol"]["fingerprint"]
    assert RunDirectory(released_run).read_json("config.json")["format"] == FORMAT
    assert len(jaxrec.report(released_run, released_run / "earlier").tables) == 1


def test_explicit_change_of_a_pinned_field_is_rejected(released_run):
    with pytest.raises(jaxrec.JaxrecError, match="eval.tied_events was 'sequence' and is now 'basket'"):
        train_in(released_run, {"eval.tied_events": "basket"})


def test_released_run_on_a_log_sorted_by_item_still_evaluates(tmp_path):
    log = pl.DataFrame(
        [(user, user + index) for user in range(40) for index in range(5)], ["user", "item"], orient="row"
    )
    expected = jaxrec.train(jaxrec.get_config("log:popularity", {"data.ties": "keep"}), tmp_path, log)
    saved_config = RunDirectory(tmp_path).read_json("config.json")
    saved_config["settings"]["data.ties"] = "auto"
    RunDirectory(tmp_path).write_json("config.json", saved_config | {"format": 2})
    assert jaxrec.evaluate(tmp_path)["test"] == expected["test"]


def test_unfinished_refit_of_a_released_run_resumes_with_its_item_order(tmp_path):
    run_path = shutil.copytree(RELEASED_DIRECTORY / "format2_unfinished_refit", tmp_path / "run")
    settings = {"model.dim": 8, "model.blocks": 0, "data.max_len": 8, "train.epochs": 4, "train.validate_every": 4}
    jaxrec.train(jaxrec.get_config("log:sasrec_softmax", settings), run_path, pl.read_parquet(run_path / "log.parquet"))
    uninterrupted_losses = [5.901083, 5.895332, 5.894145, 5.897601]  # of the same run in 0.2.0
    assert list_losses(run_path / "refit") == pytest.approx(uninterrupted_losses, abs=2e-5)
