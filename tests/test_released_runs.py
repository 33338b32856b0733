"""Run directories of earlier releases still load. `released/` has one for each format, trained on generated data."""

from pathlib import Path

import polars as pl
import pytest

import jaxrec

RELEASED_DIRECTORY = Path(__file__).parent / "released"
HISTORIES = {"a": [("i1", "2020-03-01"), ("i7", "2020-04-01"), ("i12", "2020-04-09")], "b": [("i30", "2025-01-01")]}
REQUEST_TIMES = {user: history[-1][1] for user, history in HISTORIES.items()}


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_recommendations_match_those_of_the_release(name):
    expected = pl.read_csv(RELEASED_DIRECTORY / f"{name}.csv")
    actual = jaxrec.load(RELEASED_DIRECTORY / name).recommend(HISTORIES, k=5, at=REQUEST_TIMES)
    assert actual["item"].to_list() == expected["item"].to_list()
    assert actual["score"].to_list() == pytest.approx(expected["score"].to_list(), abs=1e-4)


@pytest.mark.parametrize(("name", "recipe"), [("format1", "temproxrec"), ("format2", "tempo")])
def test_report_names_the_recipe(name, recipe):
    assert recipe in jaxrec.report(RELEASED_DIRECTORY / name).markdown()


@pytest.mark.parametrize(("name", "items_file"), [("format1", "items.parquet"), ("format2", "refit/items.parquet")])
def test_earlier_formats_rank_by_all_time_counts_for_an_empty_history(name, items_file):
    items = pl.read_parquet(RELEASED_DIRECTORY / name / items_file)
    expected = items.sort("count", descending=True, maintain_order=True)["item"]
    assert jaxrec.load(RELEASED_DIRECTORY / name).recommend([[]], k=5)["item"].to_list() == expected[:5].to_list()
