"""Time outliers, repeats, and duplicates under an order column."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import jaxrec
from jaxrec.data.filters import filter_interactions, filter_ratings_and_duplicates
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.outliers import find_time_outliers
from jaxrec.data.readers.files import read_interaction_files
from jaxrec.data.time_encoding import DAY_US

START = 19_800 * DAY_US  # 2024-03-18


def create_dense_times(day_count, event_count=2000):
    return START + np.random.default_rng(0).integers(day_count * DAY_US, size=event_count)


@pytest.mark.parametrize("day_count", [14, 700])
@pytest.mark.parametrize("offsets_in_days", [[60], [60, 30_000, 30_000], [-20_000] * 15, [-20_000, 5000]])
def test_find_time_outliers_marks_isolated_times(day_count, offsets_in_days):
    times = create_dense_times(day_count)
    outliers = times.max() + np.array(offsets_in_days) * DAY_US
    assert np.flatnonzero(find_time_outliers(np.append(outliers, times))).tolist() == list(range(len(outliers)))


@pytest.mark.parametrize(
    ("gap_in_days", "count", "spacing"), [(5, 1, 0), (12, 1, 0), (12, 11, 0), (12, 11, DAY_US), (90, 11, DAY_US // 24)]
)
def test_find_time_outliers_marks_future_times_relative_to_typical_gaps(gap_in_days, count, spacing):
    times = create_dense_times(60, 2400)
    outliers = times.max() + gap_in_days * DAY_US + np.arange(count) * spacing
    assert np.flatnonzero(find_time_outliers(np.append(outliers, times))).tolist() == list(range(count))


@pytest.mark.parametrize(
    "times",
    [
        np.append(create_dense_times(60, 20), START + 400 * DAY_US),
        np.append(create_dense_times(60), create_dense_times(1, 15) + 100 * DAY_US),
        np.append(create_dense_times(7000), START - 430 * DAY_US),
        np.append(np.repeat(START + np.arange(12) * 30 * DAY_US, 100), START + 390 * DAY_US),
        np.full(200, START),
        np.append(create_dense_times(60, 150), START + 65 * DAY_US),
        np.append(create_dense_times(60) // DAY_US * DAY_US, START + 64 * DAY_US),
    ],
    ids=["small", "resumed", "early event", "monthly", "constant", "sparse", "dates"],
)
def test_find_time_outliers_keeps_ordinary_logs(times):
    assert not find_time_outliers(times).any()


@pytest.mark.parametrize("name", ["beauty-5core.csv", "toys-5core.csv.gz", "ml-latest-small.csv", "ml-1m.csv.gz"])
def test_real_logs_have_no_time_outliers(raw_dir, name):
    assert not find_time_outliers(
        read_interaction_files(raw_dir / "logs" / name, DataConfig()).events["time"].to_numpy()
    ).any()


@pytest.fixture
def outlier_log(tmp_path):
    rows = [f"u,i{index},{1_700_000_000 + 600 * index}\n" for index in range(200)]
    (tmp_path / "log.csv").write_text("user,item,time\nNA,a,1700000000\nu,late,2100000000\n" + "".join(rows))
    return read_interaction_files(tmp_path / "log.csv", DataConfig())


def test_time_outlier_is_dropped_and_its_row_is_named(outlier_log):
    interactions = filter_interactions(outlier_log, DataConfig())
    assert interactions.events.equals(outlier_log.events[1:])
    assert "row 3 (2036-07-18 13:20:00)" in interactions.notes[-1]


def test_time_outlier_is_kept_on_request(outlier_log):
    assert len(filter_interactions(outlier_log, DataConfig(time_outliers="keep")).events) == 201


def test_time_outlier_is_kept_in_serving_input(outlier_log):
    assert len(filter_ratings_and_duplicates(outlier_log, DataConfig()).events) == 201


@pytest.mark.parametrize("columns", [["order"], ["time", "order"]])
def test_duplicates_must_repeat_order_value(columns):
    events = pl.DataFrame({"user": "u", "item": "a", "time": 5, "order": [1, 2, 1]}).select("user", "item", *columns)
    assert filter_ratings_and_duplicates(Interactions(events), DataConfig()).events["order"].to_list() == [1, 2]


def test_sasrec_steam_raw_keeps_earliest_events_after_minimum_counts():
    config = replace(jaxrec.get_config("sasrec_steam_raw").data, min_user_events=3, min_item_events=1)
    events = pl.DataFrame({"user": "u", "item": ["a", "b", "a"], "time": [9, 5, 1]})
    assert filter_interactions(Interactions(events), config).events.rows() == [("u", "b", 5), ("u", "a", 1)]
