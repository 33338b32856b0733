"""Lists and structs in JSON lines, Parquet and data frames."""

import json

import pandas as pd
import polars as pl
import pytest

from jaxrec.common.errors import JaxrecError
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.columns import parse_interactions
from jaxrec.data.readers.files import convert_to_polars, read_interaction_files
from jaxrec.data.readers.partitioned_reader import read_partitions

EXPECTED = [("u", "a", 1_000_000), ("u", "b", 2_000_000)]


@pytest.fixture(params=["jsonl", "parquet", "read_partitions", "polars", "pandas"])
def read_records(request, tmp_path):
    def read_records(records, **options):
        config, path = DataConfig(**options), tmp_path / "log"
        if request.param == "pandas":
            return parse_interactions(convert_to_polars(pd.DataFrame(records)), config, "frame").events.rows()
        frame = pl.DataFrame(records, infer_schema_length=None)
        if request.param == "polars":
            return parse_interactions(frame, config, "frame").events.rows()
        if request.param == "parquet":
            frame.write_parquet(path)
        else:
            path.write_text("\n".join(map(json.dumps, records)))
        if request.param == "read_partitions":
            return [
                row for interactions, _ in read_partitions(path, config, tmp_path) for row in interactions.events.rows()
            ]
        return read_interaction_files(path, config).events.rows()

    return read_records


def test_list_of_structs_takes_time_from_same_list(read_records):
    events = [{"aid": "a", "ts": 1}, {"aid": "b", "ts": 2}]
    assert read_records([{"session": "u", "timestamp": 9, "events": events}]) == EXPECTED


def test_parallel_lists_are_unnested_together(read_records):
    assert read_records([{"user": "u", "item": ["a", "b"], "time": [1, 2], "tags": ["x"]}]) == EXPECTED


def test_dotted_names_select_fields_at_any_depth(read_records):
    hits = [{"at": 1, "goods": [{"code": "a"}]}, {"at": 2, "goods": [{"code": "b"}]}]
    names = {"user_column": "who.key", "item_column": "hits.goods.code", "time_column": "hits.at"}
    assert read_records([{"who": {"key": "u"}, "hits": hits}], **names) == EXPECTED


def test_empty_lists_contribute_no_events(read_records):
    records = [{"user": "u", "time": 0, "items": []}] * 150
    records += [{"user": "u", "time": time, "items": [{"item_id": item}]} for time, item in [(1, "a"), (2, "b")]]
    assert read_records(records) == EXPECTED


def test_flat_columns_are_preferred_to_nested_fields(read_records):
    record = {"uid": "u", "sku": "a", "time": 1, "user": {"id": "x"}, "item": [{"id": "y", "timestamp": 5}] * 2}
    assert read_records([record]) == EXPECTED[:1]


def test_lists_of_unequal_length_are_rejected(read_records):
    with pytest.raises(JaxrecError, match=r"row 2: the lists \['item', 'time'\] have lengths \[2, 1\]"):
        read_records([{"user": "u", "item": ["a"], "time": [1]}, {"user": "v", "item": ["a", "b"], "time": [1]}])


def test_unknown_item_field_is_rejected_with_dotted_names(read_records):
    with pytest.raises(JaxrecError, match=r"no item column, only \['user', 'hits.code'\]"):
        read_records([{"user": "u", "hits": [{"code": "a"}]}])


def test_nested_time_beside_flat_columns_is_not_ignored(read_records):
    with pytest.raises(JaxrecError, match="'context.ts' may hold the events' times"):
        read_records([{"user": "u", "item": "a", "context": {"ts": 1}}])


def test_empty_order_column_accepts_unused_nested_time(read_records):
    assert read_records([{"user": "u", "item": "a", "context": {"ts": 1}}], order_column="") == [("u", "a")]


@pytest.mark.parametrize("extra", [[{}, {}], [{"a": 1}, {"a": "x"}], [[1], "x"], [{"a": {}, "b": 1}] * 2, [[], []]])
def test_irregular_pandas_column_can_be_stored_as_parquet(tmp_path, extra):
    frame = pd.DataFrame({"user": ["u", "u"], "item": ["a", "b"], "time": [1, 2], "extra": extra})
    convert_to_polars(frame).write_parquet(tmp_path / "frame.parquet")
    assert read_interaction_files(tmp_path / "frame.parquet", DataConfig()).events.rows() == EXPECTED
