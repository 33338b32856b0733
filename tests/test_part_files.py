"""Directories and globs of part files."""

import polars as pl
import pytest

from jaxrec.common.errors import JaxrecError
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.files import list_input_files, read_interaction_files
from jaxrec.data.readers.partitioned_reader import read_partitions


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.csv"])
def test_list_input_files_sorts_by_name_and_skips_marker_and_hidden_files(tmp_path, pattern):
    directory = tmp_path / "_export"
    names = ["b.csv", "a.csv", "c/0.csv", "_SUCCESS", ".a.csv.crc", "_temporary/0.csv"]
    write_files(directory, dict.fromkeys(names, ""))
    assert list_input_files(directory / pattern) == [directory / name for name in ("a.csv", "b.csv", "c/0.csv")]


def test_list_input_files_prefers_existing_file_to_glob(tmp_path):
    write_files(tmp_path, {"log[1].csv": "", "log1.csv": ""})
    assert list_input_files(tmp_path / "log[1].csv") == [tmp_path / "log[1].csv"]


@pytest.mark.parametrize("pattern", ["", "*.csv", "log.csv"])
def test_list_input_files_rejects_path_without_data_files(tmp_path, pattern):
    write_files(tmp_path, {"_SUCCESS": ""})
    with pytest.raises(JaxrecError, match="There is no (data )?file"):
        list_input_files(tmp_path / pattern)


@pytest.fixture(params=["read_interaction_files", "read_partitions"])
def read_rows(request, tmp_path_factory):
    def read_rows(path):
        if request.param == "read_interaction_files":
            return read_interaction_files(path, DataConfig()).events.rows()
        parts = read_partitions(path, DataConfig(), tmp_path_factory.mktemp("scratch"), partition_row_count=1)
        return (
            pl.concat(interactions.events.with_columns(row=rows) for interactions, rows in parts)
            .sort("row")
            .drop("row")
            .rows()
        )

    return read_rows


@pytest.mark.parametrize(
    "contents",
    [
        ["user,item\nu,1\nv,2\n", "user,item\n", 'item,note,user\n3,32" TV,u\n'],
        ['{"user": "u", "item": 1}\n{"user": "v", "item": 2}\n', '{"item": 9}\n', '{"item": 3, "user": "u"}\n'],
        ["", "u 1\nv 2\n", "u 3\n"],
    ],
    ids=["csv", "jsonl", "user_item"],
)
def test_text_parts_are_read_in_name_order(tmp_path, read_rows, contents):
    write_files(tmp_path, {"_SUCCESS": "done"} | {f"part-{index}": text for index, text in enumerate(contents)})
    assert read_rows(tmp_path) == read_rows(tmp_path / "part-*") == [("u", "1"), ("v", "2"), ("u", "3")]


def test_integer_and_float_ids_in_parquet_parts_are_equal(tmp_path, read_rows):
    pl.DataFrame({"user": [1], "item": ["a"]}).write_parquet(tmp_path / "0.parquet")
    pl.DataFrame({"user": [1.0, None], "item": ["b", "c"]}).write_parquet(tmp_path / "1.parquet")
    assert read_rows(tmp_path) == [("1", "a"), ("1", "b")]


def test_partition_directory_adds_column(tmp_path, read_rows):
    write_files(tmp_path, {"date=1970-01-02/0.csv": "user,item\nu,a\n"})
    assert read_rows(tmp_path) == [("u", "a", 86_400 * 10**6)]


def test_invalid_value_names_part_file_and_row(tmp_path, read_rows):
    write_files(tmp_path, {"a.csv": "user,item,time\nu,a,1\n", "b.csv": "user,item,time\nu,a,2\nu,b,soon\n"})
    with pytest.raises(JaxrecError, match="row 3 of b.csv, column 'time'"):
        read_rows(tmp_path)


def test_part_without_time_column_is_rejected(tmp_path, read_rows):
    write_files(tmp_path, {"a.csv": "user,item,time\nu,a,1\n", "b.csv": "user,item\nu,b\n"})
    with pytest.raises(JaxrecError, match="b.csv has the columns.*a.csv has"):
        read_rows(tmp_path)


def test_parts_with_different_time_types_are_rejected(tmp_path, read_rows):
    frame = pl.DataFrame({"user": ["u"], "item": ["a"], "time": [1]})
    frame.write_parquet(tmp_path / "0.parquet")
    frame.with_columns(pl.from_epoch("time")).write_parquet(tmp_path / "1.parquet")
    with pytest.raises(JaxrecError, match="1.parquet: column 'time' has type Datetime"):
        read_rows(tmp_path)
