"""Evaluating a finished run again, supplied negatives, and the targets of an explicit split."""

import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from builders import create_dataset, create_tiny_config

import jaxrec
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.workflows.datasets import load_run_dataset
from jaxrec.workflows.evaluate import create_examples


@pytest.fixture(scope="module")
def config(interactions_csv):
    return create_tiny_config("markov", data__path=interactions_csv, data__split="leave_one_out")


@pytest.fixture(scope="module")
def dataset(config):
    return load_run_dataset(config)


@pytest.fixture(scope="module")
def shared_run_path(config, tmp_path_factory):
    run_path = tmp_path_factory.mktemp("evaluate")
    jaxrec.train(config, run_path)
    return run_path


@pytest.fixture
def run_path(shared_run_path, tmp_path):
    return shutil.copytree(shared_run_path, tmp_path / "run")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def create_negatives_table(dataset, config, split, seed):
    """Returns the negatives that `eval.seed=seed` samples for `split`, as a `user,item` table."""
    examples = EvaluationExamples(dataset, split, replace(config.eval, seed=seed))
    user_indices, item_indices = np.repeat(examples.user_indices, 100), examples.negatives["sampled"].ravel()
    return pl.DataFrame(
        {"user": dataset.user_ids.gather(user_indices), "item": dataset.item_ids.gather(item_indices - 1)}
    )


def test_evaluate_without_overrides_repeats_the_results_and_writes_nothing(run_path, cli):
    files, expected = read_files(run_path), RunDirectory(run_path).read_json("metrics.json")
    _, output, errors = cli("evaluate", "--workdir", run_path, "--json")
    assert json.loads(output) | {"timing": None} == expected | {"timing": None}
    assert errors == "" and read_files(run_path) == files


def test_evaluate_with_overrides_writes_to_a_subdirectory(run_path, cli):
    files = read_files(run_path)
    status, output, _ = cli("evaluate", "--workdir", run_path, "--config.eval.seed=1", "--config.eval.popular", "true")
    original = RunDirectory(run_path).read_json("metrics.json")["test"]
    actual = RunDirectory(run_path).read_json("evaluations/popular=True,seed=1/metrics.json")["test"]
    assert status == 0 and "100 popular negatives" in output and files.items() <= read_files(run_path).items()
    assert actual["full"] == original["full"] and actual["sampled"] != original["sampled"]


@pytest.mark.parametrize("flag", ["--config.model.dim=8", "--config.train.selection_metric=hr@10"])
def test_evaluate_rejects_a_training_field(run_path, flag, cli):
    assert "part of the trained model" in cli("evaluate", "--workdir", run_path, flag)[2]


def test_evaluate_accepts_moved_data(run_path, interactions_csv, tmp_path):
    pl.read_csv(interactions_csv).write_parquet(tmp_path / "same.parquet")
    assert jaxrec.evaluate(run_path, {"data.path": str(tmp_path / "same.parquet")})["test"]["users"] == 300


def test_evaluate_rejects_changed_data(run_path, interactions_csv, tmp_path):
    pl.read_csv(interactions_csv).head(-1).write_csv(tmp_path / "changed.csv")
    with pytest.raises(jaxrec.JaxrecError, match="data has changed"):
        jaxrec.evaluate(run_path, {"data.path": tmp_path / "changed.csv"})


def test_supplied_negatives_replace_sampled_ones(run_path, dataset, config, tmp_path):
    create_negatives_table(dataset, config, "test", seed=1).reverse().write_csv(tmp_path / "supplied.csv")
    actual = jaxrec.evaluate(run_path, {"eval.negatives_path": tmp_path / "supplied.csv"})["test"]
    expected = jaxrec.evaluate(run_path, {"eval.seed": 1})["test"]
    assert actual["sampled"] == expected["sampled"] and list(run_path.glob("evaluations/negatives_path=supplied-*"))
    assert actual["protocol"]["fingerprint"] == expected["protocol"]["fingerprint"]


@pytest.mark.parametrize("has_split_column", [False, True])
def test_each_split_has_its_own_supplied_negatives(has_split_column, run_path, dataset, config, tmp_path):
    test_table, validation_table = (create_negatives_table(dataset, config, name, 1) for name in ("test", "validation"))
    overrides = {"eval.negatives_path": tmp_path / "supplied.csv"}
    if has_split_column:
        tables = [test_table.with_columns(split=pl.lit("test")), validation_table.with_columns(split=pl.lit("valid"))]
        pl.concat(tables).write_csv(tmp_path / "supplied.csv")
    else:
        test_table.write_csv(tmp_path / "supplied.csv")
        validation_table.write_csv(tmp_path / "valid.csv")
        overrides["eval.validation_negatives_path"] = tmp_path / "valid.csv"
    actual, expected = jaxrec.evaluate(run_path, overrides), jaxrec.evaluate(run_path, {"eval.seed": 1})
    for split in "validation", "test":
        assert actual[split]["sampled"] == expected[split]["sampled"]
        assert actual[split]["protocol"]["fingerprint"] == expected[split]["protocol"]["fingerprint"]


def test_resuming_rejects_changed_validation_negatives(dataset, config, tmp_path):
    supplied_config = config.override({"eval.validation_negatives_path": tmp_path / "valid.csv"})
    create_negatives_table(dataset, config, "validation", seed=1).write_csv(tmp_path / "valid.csv")
    assert "negatives_path" not in jaxrec.train(supplied_config, tmp_path / "run")["test"]["protocol"]
    create_negatives_table(dataset, config, "validation", seed=2).write_csv(tmp_path / "valid.csv")
    with pytest.raises(jaxrec.JaxrecError, match="other negatives"):
        jaxrec.train(supplied_config, tmp_path / "run")


@pytest.mark.parametrize(
    ("corrupt_table", "message"),
    [
        (lambda table, event: table.slice(100), "has 0 negatives for the user"),
        (lambda table, event: pl.concat([table, table.head(1)]), "listed twice"),
        (lambda table, event: pl.concat([table, event]), "own items"),
        (
            lambda table, event: pl.concat([table, event.with_columns(item=pl.lit(""))]),
            "a user and an item in every row",
        ),
        (lambda table, event: pl.concat([table, event.with_columns(item=pl.lit("x"))]), "'x'.*isn't in the catalog"),
    ],
)
def test_invalid_supplied_negatives_are_rejected(corrupt_table, message, run_path, dataset, config, tmp_path):
    event = pl.read_csv(config.data.path).select("user", "item").head(1)
    corrupt_table(create_negatives_table(dataset, config, "test", seed=1), event).write_csv(tmp_path / "supplied.csv")
    with pytest.raises(jaxrec.JaxrecError, match=message):
        jaxrec.evaluate(run_path, {"eval.negatives_path": tmp_path / "supplied.csv"})


def test_protocol_fingerprint_covers_popular_negatives_beside_supplied_ones(dataset, config, tmp_path):
    path = tmp_path / "supplied.csv"
    create_negatives_table(dataset, config, "test", seed=0).gather_every(20).write_csv(path)
    eval_configs = [replace(config.eval, negatives_path=str(path), popular=True, seed=seed) for seed in (0, 1)]
    first, second = (EvaluationExamples(dataset, "test", eval_config) for eval_config in eval_configs)
    assert first.describe_protocol()["fingerprint"] != second.describe_protocol()["fingerprint"]


@pytest.fixture(scope="module")
def given_split_dataset():
    """User `a` has events in each split, `b` has three test events and no other, and `c` has only one test event."""
    lengths_by_user = {"a": (2, 1, 2), "b": (0, 0, 3), "c": (0, 0, 1)}
    rows = [(user, day, day) for user, lengths in lengths_by_user.items() for day in range(sum(lengths))]
    dataset = create_dataset(rows)
    return replace(
        dataset,
        split_lengths=np.transpose([lengths_by_user[user] for user in dataset.user_ids]),
        metadata=replace(dataset.metadata, is_given_split=True, has_multi_event_periods=True),
    )


@pytest.mark.parametrize("tied_events", ["sequence", "basket"])
@pytest.mark.parametrize(
    ("targets", "expected", "skipped_target_count"),
    [("auto", [("a", 3), ("a", 4), ("b", 1), ("b", 2)], 2), ("last", [("a", 4), ("b", 2)], 1)],
)
def test_given_split_skips_and_counts_targets_without_history(
    given_split_dataset, config, tied_events, targets, expected, skipped_target_count
):
    config = config.override({"eval.targets": targets, "eval.tied_events": tied_events})
    examples = create_examples(config, given_split_dataset, None)["test"]
    user_ids = given_split_dataset.user_ids.gather(examples.user_indices)
    assert sorted(zip(user_ids, examples.histories.lengths.tolist(), strict=True)) == expected
    assert (examples.skipped_user_count, examples.skipped_target_count) == (1, skipped_target_count)


def test_auto_targets_are_the_last_events_under_a_time_split(config):
    config = config.override({"data.split": "time", "eval.targets": "auto"})
    assert create_examples(config, load_run_dataset(config), None)["test"].describe_protocol()["targets"] == "last"
