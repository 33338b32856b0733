"""Extra columns, split columns and split files."""

import json

import polars as pl
import pytest

from jaxrec.common.errors import JaxrecError
from jaxrec.data.filters import filter_interactions
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.columns import parse_interactions
from jaxrec.data.readers.files import read_interaction_files, read_split_files
from jaxrec.data.readers.partitioned_reader import read_partitions

SECOND_US = 10**6


@pytest.fixture
def read_events(tmp_path):
    def read_events(content, **options):
        (tmp_path / "log.csv").write_text(content)
        return read_interaction_files(tmp_path / "log.csv", DataConfig(**options), for_training=True).events

    return read_events


@pytest.fixture
def read_files(tmp_path):
    def read_files(contents, **options):
        for field, content in contents.items():
            (tmp_path / f"{field}.csv").write_text(content)
        paths = {field: str(tmp_path / f"{field}.csv") for field in contents}
        return read_split_files(DataConfig(**paths, **options)).events

    return read_files


@pytest.mark.parametrize("is_nested", [False, True], ids=["flat", "nested"])
@pytest.mark.parametrize("file_format", ["jsonl", "parquet"])
def test_training_columns_are_read_from_json_and_parquet(tmp_path, file_format, is_nested):
    rows = [
        {"item": "a", "time": 1, "price": 1.5, "part": "train"},
        {"item": "b", "time": 2, "price": 2.0, "part": "test"},
    ]
    records = [{"user": "u", "hits": rows}] if is_nested else [{"user": "u"} | row for row in rows]
    prefix = "hits." if is_nested else ""
    if file_format == "parquet":
        pl.DataFrame(records).write_parquet(tmp_path / "log")
    else:
        (tmp_path / "log").write_text("\n".join(map(json.dumps, records)))
    config = DataConfig(extra_columns=(f"{prefix}price",), split_column=f"{prefix}part")
    events = read_interaction_files(tmp_path / "log", config, for_training=True).events
    assert events.select(f"extra.{prefix}price", "split").rows() == [(1.5, 0), (2.0, 2)]


def test_extra_column_is_not_mistaken_for_time_or_order(read_events):
    events = read_events("user,item,watch_time,position\nu,a,3.5,1\n", extra_columns=("watch_time", "position"))
    assert events.to_dicts() == [{"user": "u", "item": "a", "extra.watch_time": 3.5, "extra.position": 1}]


@pytest.mark.parametrize(
    ("value", "message"),
    [("", "missing"), ("NA", "missing"), ("free", "not a finite"), ("inf", "not a finite"), ('"1,250"', "separator")],
)
def test_invalid_extra_value_names_row(read_events, value, message):
    with pytest.raises(JaxrecError, match=f"row 3, column 'price'.*{message}"):
        read_events(f"user,item,price\nu,a,1\nu,b,{value}\n", extra_columns=("price",))


def test_split_labels_are_case_insensitive(read_events):
    labels = ["train", "Training", "VALID", "validation", " val ", "dev", "Test"]
    splits = read_events("user,item,Split\n" + "".join(f"u,a,{label}\n" for label in labels))["split"]
    assert splits.equals(pl.Series([0, 0, 1, 1, 1, 1, 2], dtype=pl.Int8), check_dtypes=True)


@pytest.mark.parametrize("label", ["holdout", "", "2"])
def test_invalid_split_label_names_row(read_events, label):
    with pytest.raises(JaxrecError, match=f"row 3, column 'split': '{label}' is not a split"):
        read_events(f"user,item,split\nu,a,train\nu,b,{label}\n")


@pytest.mark.parametrize(
    "options", [{"split": "column"}, {"split_column": "fold"}, {"extra_columns": ("price",)}], ids=str
)
def test_absent_training_column_is_rejected(read_events, options):
    with pytest.raises(JaxrecError, match=r"has no .*only \['user', 'item'\]"):
        read_events("user,item\nu,a\n", **options)


@pytest.mark.parametrize("split", ["time", "leave_one_out"])
def test_split_column_is_not_silently_ignored(read_events, split):
    with pytest.raises(JaxrecError, match=f"data.split={split} would ignore.*data.split_column"):
        read_events("user,item,split\nu,a,train\n", split=split)


@pytest.mark.parametrize("split", ["auto", "time"])
def test_empty_split_column_option_ignores_column(read_events, split):
    assert read_events("user,item,split\nu,a,x\n", split=split, split_column="").columns == ["user", "item"]


@pytest.mark.parametrize("content", ["user,item\nu,a\n", "user,item,split,watch_time\nu,a,x,\n"])
def test_serving_input_ignores_training_columns(tmp_path, content):
    (path := tmp_path / "log.csv").write_text(content)
    config = DataConfig(split="column", extra_columns=("watch_time",))
    [(partition, _)] = read_partitions(path, config, tmp_path)
    for interactions in (
        partition,
        read_interaction_files(path, config),
        parse_interactions(pl.read_csv(path), config, "frame"),
    ):
        assert interactions.events.rows() == [("u", "a")]


def test_split_files_share_one_date_format(read_files):
    contents = {"path": "u,a,13/01/1970", "validation_path": "u,b,01/02/1970", "test_path": "NA,x,\nu,c,02/02/1970"}
    events = read_files({field: f"user,item,date\n{rows}\n" for field, rows in contents.items()})
    assert events.select("item", pl.col("time") // (86_400 * SECOND_US), "split").rows() == [
        ("a", 12, 0),
        ("b", 31, 1),
        ("c", 32, 2),
    ]


@pytest.mark.parametrize(
    ("test_content", "options", "message"),
    [
        ("user,item,time\nu,b,soon\n", {}, "row 2 of test_path.csv, column 'time'"),
        ("user,item\nu,b\n", {}, "test_path.csv has the columns"),
        ("user,item,time\n", {}, "no events for the test split"),
        ("user,item,time\nu,b,2\n", {"split": "time"}, "data.split=time would ignore"),
    ],
)
def test_invalid_split_files_are_rejected(read_files, test_content, options, message):
    with pytest.raises(JaxrecError, match=message):
        read_files({"path": "user,item,time\nu,a,1\n", "test_path": test_content}, **options)


def test_split_column_must_agree_with_split_files(read_files):
    with pytest.raises(JaxrecError, match="contradicts the file's split in row 2 of test_path.csv"):
        read_files({"path": "user,item,split\nu,a,train\n", "test_path": "user,item,split\nu,b,dev\n"})


def test_file_in_two_splits_is_rejected(tmp_path):
    (tmp_path / "test.csv").write_text("user,item\nu,a\n")
    with pytest.raises(JaxrecError, match="both the train split and the test split"):
        read_split_files(DataConfig(path=str(tmp_path), test_path=str(tmp_path / "test.csv")))


@pytest.fixture
def given_split():
    """200 distinct events, one duplicate and one time outlier."""
    seconds = pl.Series([*range(200), 199, 10**9])
    columns = {
        "user": "u",
        "item": seconds.cast(pl.String),
        "time": seconds * SECOND_US,
        "extra.x": seconds,
        "split": 0,
    }
    return Interactions(pl.DataFrame(columns))


def test_given_split_is_not_filtered_by_default(given_split):
    assert filter_interactions(given_split, DataConfig()).events.equals(given_split.events)


def test_explicit_filters_apply_to_given_split_and_keep_its_columns(given_split):
    config = DataConfig(duplicates="drop", time_outliers="drop", repeats="drop", min_user_events=2)
    assert filter_interactions(given_split, config).events.equals(given_split.events[:200])
