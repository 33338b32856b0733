"""Column choice, missing values, order columns and time patterns."""

from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pytest

from jaxrec.common.errors import JaxrecError
from jaxrec.data.options import NULL_MARKERS, DataConfig
from jaxrec.data.readers.columns import parse_interactions
from jaxrec.data.readers.files import convert_to_polars, read_interaction_files
from jaxrec.data.readers.partitioned_reader import read_partitions

SECOND_US = 10**6


@pytest.fixture
def read_text(tmp_path):
    def read_text(content, **options):
        (tmp_path / "log.csv").write_text(content)
        return read_interaction_files(tmp_path / "log.csv", DataConfig(**options))

    return read_text


@pytest.mark.parametrize("marker", ["", *NULL_MARKERS])
def test_rows_with_missing_user_item_or_time_are_dropped_and_counted(read_text, marker):
    interactions = read_text(f"user,item,time\n{marker},a,1\nu,{marker},2\nu,a, {marker}\nu,a,4\nu,b,5\nv,a,6\n")
    assert interactions.events.rows() == [
        ("u", "a", 4 * SECOND_US),
        ("u", "b", 5 * SECOND_US),
        ("v", "a", 6 * SECOND_US),
    ]
    assert "Dropped 3 rows" in interactions.notes[1] and "1 with no time in 'time'" in interactions.notes[1]


@pytest.mark.parametrize(("null_values", "expected"), [((), ["NA", "0", "u"]), (("0",), ["NA", "u"])])
def test_null_values_replaces_default_markers(read_text, null_values, expected):
    assert read_text("user,item\nNA,a\n0,a\n,a\nu,a\n", null_values=null_values).events["user"].to_list() == expected


def test_frame_rows_with_nan_nat_or_categorical_marker_are_dropped():
    frame = pd.DataFrame(
        {
            "user": [float("nan"), 1, 1, 2, 3, 4],
            "item": pd.Categorical(["a", "(not set)", "a", "a", "b", "c"]),
            "time": pd.to_datetime([1, 2, None, 4, 5, 6], unit="s"),
        }
    )
    assert parse_interactions(convert_to_polars(frame), DataConfig(), "frame").events["user"].to_list() == [
        "2",
        "3",
        "4",
    ]


def test_row_with_date_but_no_time_of_day_is_dropped(read_text):
    interactions = read_text("user,item,date,time\nu,a,1970-01-01,\nu,b,1970-01-01,00:01\n")
    assert interactions.events.rows() == [("u", "b", 60 * SECOND_US)]


def test_error_after_dropped_rows_names_original_row(read_text):
    with pytest.raises(JaxrecError, match="row 4, column 'time': 'soon'"):
        read_text("user,item,time\nNA,a,1\nu,a,2\nu,b,soon\n")


@pytest.mark.parametrize(
    "content",
    [
        "note,user_id,item,time,coupon,session\nx,u,a,1,,s\nx,NA,a,2,,t\nx,NA,b,3,,t\n",
        '{"note": "x", "user_id": "u", "item": "a", "time": 1, "session": "s"}\n'
        + '{"note": "x", "item": "a", "time": 2, "session": "t"}\n' * 2,
    ],
    ids=["csv", "jsonl"],
)
def test_mostly_missing_column_is_rejected_with_alternatives(read_text, content):
    with pytest.raises(JaxrecError, match=r"2 of 3 rows.*'user_id'.*data.user_column.*\['session', 'note'\]"):
        read_text(content)


def test_read_parts_counts_missing_values_over_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrec.data.readers.partitioned_reader._SAMPLE_STRIDE", 1)
    (path := tmp_path / "log.csv").write_text("user,item\n\\N,a\nu,NA\nv,a\nw,b\nx,c\n")
    parts = list(read_partitions(path, DataConfig(), tmp_path, partition_row_count=1))
    actual = sorted((rows.item(), *interactions.events.row(0)) for interactions, rows in parts)
    assert actual == [(4, "v", "a"), (5, "w", "b"), (6, "x", "c")]
    assert ["Dropped 2 rows" in " ".join(interactions.notes) for interactions, _ in parts] == [True, False, False]


@pytest.mark.parametrize("header", ["Customer ID,StockCode", "user_id,video_id", "session,aid"])
def test_fallback_names_are_recognized(read_text, header):
    assert read_text(f"{header}\nu,a\n").events.rows() == [("u", "a")]


def test_fallback_names_do_not_outrank_default_names(read_text):
    assert read_text("Customer,Video\nsession_id,video_id,uid,sku\ns,v,u,a\n").events.rows() == [("u", "a")]


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
def test_header_with_unusual_names_is_listed(read_text, delimiter):
    content = "Email,Lineitem sku,Customer note\na@example.com,A-1,leave it at the door\n".replace(",", delimiter)
    with pytest.raises(JaxrecError, match=r"\['Email', 'Lineitem sku', 'Customer note'\].*data.user_column"):
        read_text(content)


@pytest.mark.parametrize("delimiter", [",", "\t", " ", "::"])
def test_column_names_label_file_without_header(read_text, delimiter):
    content = "1,60,x,a,y\n1,70,x,b,y\n".replace(",", delimiter)
    interactions = read_text(content, column_names=("user", "timestamp", "x", "item", "x"))
    assert interactions.events.rows() == [("1", "a", 60 * SECOND_US), ("1", "b", 70 * SECOND_US)]


def test_header_takes_precedence_over_column_names(read_text):
    assert read_text("item,user\na,u\n", column_names=("user", "x", "item")).events.rows() == [("u", "a")]


@pytest.mark.parametrize("names", [("user", "item"), ("user", "item", "time", "x")])
def test_wrong_number_of_column_names_is_rejected(read_text, names):
    with pytest.raises(JaxrecError, match=f"data.column_names has {len(names)} names.*3 cells"):
        read_text("u,a,2024-01-01 10:00\n", column_names=names)


@pytest.mark.parametrize(
    "content", ["1,2024-03-14T01:05:28Z,77,3\n2,2024-03-15T01:05:28Z,78,0\n", "5,7,9\n1,3,2\n5,8,9\n"]
)
def test_data_row_is_not_taken_as_header(read_text, content):
    with pytest.raises(JaxrecError, match="data.column_names"):
        read_text(content, user_column="1", item_column="3")


def test_pandas_default_header_is_taken_as_header(read_text):
    assert read_text(",0,1\n0,7,8\n", user_column="0", item_column="1").events.rows() == [("7", "8")]


def test_format_that_misplaces_times_is_not_suggested(read_text):
    with pytest.raises(JaxrecError, match="data.column_names") as caught:
        read_text("1\tv1\tTue Apr 03 18:00:09 +0000 2012\t-240\n" * 2)
    assert "movielens" not in str(caught.value)


def test_format_that_misplaces_times_is_rejected(read_text):
    with pytest.raises(JaxrecError, match="times in another column.*data.column_names"):
        read_text("1\tv1\tTue Apr 03 18:00:09 +0000 2012\t-240\n", format="movielens")


@pytest.mark.parametrize("content", ['[{"user": 1, "item": 2}]', '[\n  {\n    "user": 1,\n    "item": 2\n  }\n]'])
def test_json_array_is_rejected_by_name(read_text, content):
    with pytest.raises(JaxrecError, match="is a JSON array.*one object per line"):
        read_text(content)


def test_possible_order_column_without_times_is_rejected(read_text):
    with pytest.raises(JaxrecError, match="'order_number' may give the order.*data.order_column"):
        read_text("user,item,order_number\nu,a,2\nu,b,1\n")


def test_empty_order_column_keeps_row_order(read_text):
    assert read_text("user,item,order_number\nu,a,2\nu,b,1\n", order_column="").events.rows() == [
        ("u", "a"),
        ("u", "b"),
    ]


def test_empty_column_options_do_not_select_unnamed_column(read_text):
    assert read_text(",user,item\n0,u,a\n", time_column="", order_column="").events.rows() == [("u", "a")]


def test_json_nan_is_missing_value(read_text):
    assert read_text('{"user": NaN, "item": 1}\n{"user": 7, "item": 2}\n').events.rows() == [("7", "2")]


def test_possible_order_column_beside_dates_is_noted(read_text):
    assert "'timeframe'" in read_text("user,item,timeframe,date\nu,a,5,2024-01-01\n").notes[0]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["10", "9"], pl.Series([10, 9])),
        (["10", "9.5"], pl.Series([10.0, 9.5])),
        (["1970-01-03", "1970-01-02"], pl.Series([172_800 * SECOND_US, 86_400 * SECOND_US])),
        (["10:00", "9:00"], pl.Series([36_000 * SECOND_US, 32_400 * SECOND_US])),
    ],
)
def test_order_column_is_read_as_numbers(read_text, values, expected):
    interactions = read_text(f"user,item,n\nu,a,{values[0]}\nu,b,NA\nu,c,{values[1]}\n", order_column="n")
    assert interactions.has_order and interactions.events["order"].equals(expected, check_dtypes=True)


@pytest.mark.parametrize("value", ["last", '"1,024"', "1.024"])
def test_invalid_order_value_is_rejected(read_text, value):
    with pytest.raises(JaxrecError, match="row 3, column 'n'"):
        read_text(f"user,item,n\nu,a,999\nu,b,{value}\n", order_column="n")


@pytest.mark.parametrize(
    ("value", "pattern", "expected"),
    [
        ("2024-03-14 01:05:28.5", "%Y-%m-%d %H:%M:%S.%f", "2024-03-14 01:05:28.5"),
        ("2024-03-14 01:05:28,25", "%Y-%m-%d %H:%M:%S,%f", "2024-03-14 01:05:28.25"),
        ("20240314010528123", "%Y%m%d%H%M%S%f", "2024-03-14 01:05:28.123"),
        ("2024-03-14 01:05 PM EST", "%Y-%m-%d %I:%M %p %Z", "2024-03-14 18:05"),
        ("2024-03-14 01:05 UTC", "%Y-%m-%d %H:%M %Z", "2024-03-14 01:05"),
        ("2024-07-14T03:05Europe/Paris", "%Y-%m-%dT%H:%M%Z", "2024-07-14 01:05"),
        ("Thu Mar 14 01:05:28 PDT 2024", "%a %b %d %H:%M:%S %Z %Y", "2024-03-14 08:05:28"),
        ("2024-03-14 09:05 +0800 (CST)", "%Y-%m-%d %H:%M %z (%Z)", "2024-03-14 01:05"),
        ("Thu Mar 14 02:05:28 +0100 2024", None, "2024-03-14 01:05:28"),
    ],
)
def test_time_pattern_applies_fraction_and_zone(read_text, value, pattern, expected):
    interactions = read_text(f'user,item,time\nu,a,"{value}"\n', time_format=pattern)
    assert interactions.events["time"].item() == round(
        datetime.fromisoformat(expected).replace(tzinfo=UTC).timestamp() * SECOND_US
    )


def test_ambiguous_zone_is_rejected(read_text):
    with pytest.raises(JaxrecError, match="row 3.*'IST' is unknown or ambiguous"):
        read_text("user,item,time\nu,a,2024-03-14 01:05 UTC\nu,b,2024-03-14 01:05 IST\n", time_format="%F %H:%M %Z")


def test_polars_dialect_ignores_zone(read_text):
    interactions = read_text(
        "user,item,time\nu,a,1970-01-01 00:01 EST\n", time_format="%F %H:%M %Z", time_format_dialect="polars"
    )
    assert interactions.events["time"].item() == 60 * SECOND_US
