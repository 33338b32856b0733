import json

import polars as pl
import pytest

import jaxrec


@pytest.fixture(scope="module")
def small_audit():
    rows = [("u", "a", 1), ("u", "b", 1), ("u", "c", 3), ("u", "c", 3), ("v", "a", 4), ("v", "b", 5), ("v", "d", 6)]
    return jaxrec.audit(pl.DataFrame([*rows, ("w", "<i>", 9)], ["user", "item", "time"], orient="row"))


def test_audit_counts_events_duplicates_and_ties(small_audit):
    statistics = small_audit["figures"]
    assert [statistics[name] for name in ("users", "items", "events", "median_length")] == [3, 5, 8, 3]
    assert [statistics[name] for name in ("duplicates", "repeats", "tied_pairs")] == [1, 1 / 8, 1]


def test_audit_describes_only_the_possible_splits(small_audit):
    expected = {"test_users": 2, "cold_targets": 1, "same_as_previous": 0.5, "train_after_target": 3 / 8}
    assert small_audit["figures"]["splits"] == {"leave_one_out": pytest.approx(expected | {"tied_targets": 0.5})}
    assert "can&#x27;t be used" in small_audit._repr_html_()


def test_audit_curves_cover_every_event(small_audit):
    assert sum(small_audit["curves"]["events_over_time"]["y"]) == 8
    assert small_audit["curves"]["popularity"]["y"] == [2, 2, 2, 1, 1]


def test_audit_is_a_json_dictionary_with_attributes(small_audit):
    expected = {name: getattr(small_audit, name) for name in ("figures", "findings", "curves", "notes")}
    assert json.loads(json.dumps(small_audit)) == expected


def test_only_the_time_split_has_no_training_event_after_a_target(cli, interactions_csv):
    splits = json.loads(cli("audit", "--input", interactions_csv, "--json")[1])["figures"]["splits"]
    assert splits["time"]["train_after_target"] == 0 < splits["leave_one_out"]["train_after_target"]
    assert "Nothing leaks" in cli("audit", "--input", interactions_csv)[1]


def test_audit_accepts_one_date_and_column_overrides():
    frame = pl.DataFrame({"who": ["u", "v"], "item": ["a", "b"], "date": "2021-03-04"})
    assert sum(jaxrec.audit(frame, {"data.user_column": "who"})["curves"]["events_over_time"]["y"]) == 2


def test_audit_reports_a_log_without_times(cli, tmp_path):
    (tmp_path / "log.txt").write_text("1 a b c\n2 b c\n")
    assert "There are no times" in cli("audit", "--input", tmp_path / "log.txt")[1]


@pytest.mark.parametrize("has_separate_files", [False, True])
def test_audit_reports_the_sizes_and_overlap_of_a_given_split(tmp_path, has_separate_files):
    rows = [("u", "a", 1, "train"), ("u", "b", 2, "train"), ("u", "c", 3, "validation"), ("u", "b", 2, "test")]
    rows += [("v", "a", 1, "train"), ("v", "d", 4, "test")]
    frame = pl.DataFrame(rows, ["user", "item", "time", "split"], orient="row")
    if has_separate_files:
        for split in "train", "validation", "test":
            frame.filter(split=split).drop("split").write_csv(tmp_path / f"{split}.csv")
        overrides = {f"data.{split}_path": tmp_path / f"{split}.csv" for split in ("validation", "test")}
        audit = jaxrec.audit(tmp_path / "train.csv", overrides)
    else:
        audit = jaxrec.audit(frame)
    given_split = audit.figures["given_split"]
    assert given_split["events"] == {"train": 3, "validation": 1, "test": 2}
    assert given_split["users"] == {"train": 2, "validation": 1, "test": 2}
    assert (given_split["overlap"]["test_in_train"], given_split["overlap"]["validation_in_train"]) == (1, 0)
    assert list(audit.figures["splits"]) == ["given"] and audit.figures["splits"]["given"]["cold_targets"] == 0.5
    assert "The given splits overlap" in audit._repr_html_()


def test_audit_finds_that_beauty_orders_ties_by_item_id(raw_dir):
    audit = jaxrec.audit(raw_dir / "logs" / "beauty-5core.csv")
    assert audit["figures"]["ties_follow_ids"] and audit["figures"]["ties_ascending"] == 1
    assert "Ties are ordered by item id" in audit._repr_html_()
