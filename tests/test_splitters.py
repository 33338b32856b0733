"""Custom splitters and given splits."""

import json
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from builders import get_item_ids

import jaxrec
from jaxrec.config.data import create_splitter, uses_basket_targets
from jaxrec.config.files import BUILT_IN_CONFIG_DIRECTORY
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.splitting import create_dataset
from jaxrec.data.time_encoding import DAY_US
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.evaluation.options import EvalConfig
from jaxrec.workflows.datasets import load_run_dataset

TRAIN, VALIDATION, TEST = range(3)
EVENTS = [(user, item, day) for user in "uv" for day, item in enumerate("abcd")]
GIVEN_EVENTS = [(user, item, day, max(0, day - 1)) for user, item, day in EVENTS]


def create_interactions(rows):
    """Creates interactions from (user, item, day) or (user, item, day, split) rows."""
    table = pl.DataFrame(rows, ["user", "item", "time", "split"][: len(rows[0])], orient="row")
    return Interactions(table.with_columns(pl.col("time") * DAY_US, pl.col("^split$").cast(pl.Int8)))


def create_function_splitter(function):
    @dataclass(frozen=True)
    class FunctionSplitter(jaxrec.Splitter):
        def split_events(self, sequences):
            return function(sequences)

    return FunctionSplitter()


def split_with_function(function, rows=EVENTS):
    return create_dataset(create_interactions(rows), DataConfig(), create_function_splitter(function))


def split_with_config(rows, overrides=None, dropped_columns=()):
    config = jaxrec.get_config("log", overrides)
    interactions = Interactions(create_interactions(rows).events.drop(dropped_columns))
    return create_dataset(interactions, config.data, create_splitter(config))


def test_custom_splitter_receives_user_ids_and_baskets():
    def hold_out_user_v(sequences):
        assert sequences.basket_starts.all() and sequences.has_timestamps
        assert sequences[1:].user_ids.to_list() == sequences.user_ids[1:].to_list()
        is_held_out = np.repeat((sequences.user_ids == "v").to_numpy(), sequences.lengths)
        return jaxrec.SplitAssignment(np.tile([0, 0, 1, 2], 2) * is_held_out, refits_by_default=True)

    dataset = split_with_function(hold_out_user_v)
    assert get_item_ids(dataset, dataset.train) == {"u": list("abcd"), "v": list("ab")}
    assert dataset.metadata.split == "FunctionSplitter" and dataset.metadata.refits_by_default


def test_has_training_catalog_excludes_items_without_training_events():
    dataset = split_with_function(lambda _: jaxrec.SplitAssignment(np.tile([0, 0, 1, 2], 2), has_training_catalog=True))
    assert sorted(dataset.item_ids[: dataset.item_count]) == ["a", "b"]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.zeros(8, int), "must return a jaxrec.SplitAssignment"),
        (jaxrec.SplitAssignment(np.zeros(2, int)), r"one integer for each event, of shape \(8,\)"),
        (jaxrec.SplitAssignment(np.zeros(8, bool)), "returned bool"),
        (jaxrec.SplitAssignment(np.tile([0, 1, 2, 3], 2)), "the value 3"),
        (jaxrec.SplitAssignment(np.tile([0, 2, 0, 1], 2)), "a train event after a test event of user '[uv]'"),
        (jaxrec.SplitAssignment(np.tile([0, 0, 0, 2], 2)), "no event to the validation split"),
        (jaxrec.SplitAssignment(np.tile([0, 0, 1, 2], 2), notes="text"), "tuple of strings"),
    ],
)
def test_invalid_assignment_is_rejected(result, message):
    with pytest.raises(jaxrec.JaxrecError, match=message):
        split_with_function(lambda _: result)


def test_splitter_cannot_modify_the_events():
    with pytest.raises(ValueError, match="read-only"):
        split_with_function(lambda sequences: sequences.item_indices.sort())


def test_edited_splitter_is_not_served_from_the_cache(tmp_path):
    (path := tmp_path / "log.txt").write_text("u a b c d\nv a b c e\n")
    config = jaxrec.get_config("log", {"data.path": path})
    for event_splits, train_length in ([0, 0, 1, 2], 2), ([0, 1, 1, 2], 1):
        assignment = jaxrec.SplitAssignment(np.tile(event_splits, 2))
        splitter = create_function_splitter(lambda _, assignment=assignment: assignment)
        assert load_run_dataset(config.with_components(splitter)).train.lengths.tolist() == [train_length] * 2


def test_example_splitter_holds_out_a_fraction_of_users(interactions_csv):
    overrides = {"data.path": interactions_csv, "components.UserSampleSplitter.user_fraction": 0.2}
    dataset = load_run_dataset(jaxrec.get_config(BUILT_IN_CONFIG_DIRECTORY / "examples" / "splitter.py", overrides))
    assert set(dataset.split_lengths[TEST]) == {0, 2}
    assert np.mean(dataset.split_lengths[TEST] > 0) == pytest.approx(0.2, abs=0.07)


def test_held_out_event_older_than_training_events_stays_held_out():
    dataset = split_with_config([("w", "x", 0, TEST), ("w", "a", 5, TRAIN), ("w", "y", 1, VALIDATION), *GIVEN_EVENTS])
    assert get_item_ids(dataset, dataset.train)["w"] == ["a"]
    assert get_item_ids(dataset, dataset.events)["w"] == ["a", "y", "x"]
    assert dataset.metadata.split_overlap["before_earlier_split"] == 2


def test_merge_splits_orders_a_given_split_by_time():
    merged = split_with_config([("w", "a", 5, TRAIN), ("w", "x", 0, TEST), *GIVEN_EVENTS]).merge_splits()
    assert get_item_ids(merged, merged.train)["w"] == ["x", "a"]


def test_user_with_only_a_test_event_is_counted_and_skipped():
    dataset = split_with_config([("w", "a", 9, TEST), *GIVEN_EVENTS])
    assert get_item_ids(dataset, dataset.train)["w"] == []
    assert dataset.metadata.split_overlap["without_training_user"] == 1
    assert EvaluationExamples(dataset, "test", EvalConfig()).skipped_user_count == 1


def test_event_in_two_splits_is_kept_and_reported():
    dataset = split_with_config([("u", "a", 0, TEST), ("v", "c", 2, TEST), *GIVEN_EVENTS])
    assert dataset.split_lengths.sum(axis=1).tolist() == [4, 2, 4]
    expected = {"validation_in_train": 0, "test_in_train": 1, "test_in_validation": 1}
    assert dataset.metadata.split_overlap.items() >= expected.items()
    assert any("splits overlap" in note for note in dataset.metadata.notes)


def test_test_split_that_is_mostly_in_training_is_rejected():
    copies = [(f"u{user}", "a", 0, split) for user in range(100) for split in (TRAIN, TEST)]
    with pytest.raises(jaxrec.JaxrecError, match="100 of 102 test events are also training events"):
        split_with_config(copies + GIVEN_EVENTS)


SORTED_TIED_EVENTS = [
    (f"u{user}", item, 0, max(0, index - 3)) for user in range(40) for index, item in enumerate("abcdef")
]


@pytest.mark.parametrize("dropped_columns", [[], ["time"]])
def test_given_split_sorted_by_item_keeps_its_order_and_every_target(dropped_columns):
    dataset = split_with_config(SORTED_TIED_EVENTS, dropped_columns=dropped_columns)
    assert set(map("".join, get_item_ids(dataset, dataset.events).values())) == {"abcdef"}
    assert any("would learn" in note for note in dataset.metadata.notes)
    assert len(EvaluationExamples(dataset, "test", EvalConfig())) == 40


def test_requested_tie_shuffle_does_not_move_events_between_given_splits():
    dataset = split_with_config(SORTED_TIED_EVENTS, {"data.ties": "shuffle"})
    sequences = set(map("".join, get_item_ids(dataset, dataset.events).values()))
    assert len(sequences) > 1 and {sequence[-2:] for sequence in sequences} == {"ef"}


@pytest.mark.parametrize(("tied_events", "expected"), [("auto", "abc"), ("basket", "ab")])
def test_missing_validation_split_is_derived_from_training(tied_events, expected):
    rows = [("u", item, min(day, 2), TRAIN) for day, item in enumerate("abcd")]
    rows += [("u", "e", 9, TEST), ("v", "a", 0, TRAIN), ("w", "a", 0, TEST)]
    dataset = split_with_config(rows, {"eval.tied_events": tied_events})
    assert get_item_ids(dataset, dataset.train) == {"u": list(expected), "v": ["a"], "w": []}
    assert any("no validation events" in note for note in dataset.metadata.notes)


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (EVENTS, {"data.split": "column"}, "has no given split"),
        (GIVEN_EVENTS, {"data.split": "time"}, "has a given split, but the config selects TimeSplitter"),
        ([row for row in GIVEN_EVENTS if row[3] != TEST], {}, "0 test events"),
        ([("u", "a", 0, TRAIN), ("v", "b", 1, TEST)], {}, "no user has two training events"),
    ],
)
def test_unusable_given_split_is_rejected(rows, overrides, message):
    with pytest.raises(jaxrec.JaxrecError, match=message):
        split_with_config(rows, overrides)


@pytest.fixture
def split_files(tmp_path):
    """Writes one file with a split column and a file for each split. Returns the overrides that read the latter."""
    table = pl.DataFrame(GIVEN_EVENTS, ["user", "item", "time", "split"], orient="row").with_columns(
        pl.col("time") + 1_600_000_000, pl.col("split").replace_strict({0: "train", 1: "valid", 2: "test"})
    )
    table.write_csv(tmp_path / "all.csv")
    for name in "train", "valid", "test":
        table.filter(split=name).drop("split").write_csv(tmp_path / f"{name}.csv")
    names = {"data.path": "train", "data.validation_path": "valid", "data.test_path": "test"}
    return {field: tmp_path / f"{name}.csv" for field, name in names.items()}


def test_split_column_and_separate_files_give_the_same_dataset(split_files, tmp_path):
    from_column = load_run_dataset(jaxrec.get_config("log", {"data.path": tmp_path / "all.csv"}))
    assert get_item_ids(from_column, from_column.train) == {"u": ["a", "b"], "v": ["a", "b"]}
    assert load_run_dataset(jaxrec.get_config("log", split_files)).fingerprint == from_column.fingerprint


def test_edited_test_file_is_rebuilt(split_files):
    config, path = jaxrec.get_config("log", split_files), split_files["data.test_path"]
    original = load_run_dataset(config)
    path.write_text(path.read_text().replace(",d,", ",z,"))
    assert load_run_dataset(config).fingerprint != original.fingerprint


def test_detected_split_column_resolves_tied_events_to_sequence():
    config = jaxrec.get_config("log")
    assert uses_basket_targets(config)
    assert not uses_basket_targets(config, split_with_config(GIVEN_EVENTS).metadata)


def test_run_records_its_given_split(split_files, tmp_path):
    jaxrec.train(jaxrec.get_config("log:popularity", split_files), tmp_path / "run")
    metadata = json.loads((tmp_path / "run" / "data.json").read_text())
    assert metadata["is_given_split"] and not metadata["refit"]
    assert metadata["split_overlap"]["test_in_train"] == 0
