"""Results do not depend on the item indices: equal scores are ordered by the hash of the item's id."""

import json
from dataclasses import replace
from pathlib import Path

import jax.export
import numpy as np
import polars as pl
import pytest
from builders import create_random_dataset, create_tiny_config
from polars.testing import assert_frame_equal

import jaxrec
from jaxrec.config.models import build_catalog
from jaxrec.data.id_map import IdMap
from jaxrec.storage.catalog_files import load_catalog, save_catalog
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import load_selected_params

pytestmark = pytest.mark.xdist_group("tie_break")

TEMPO_RUN = Path(__file__).parent / "released" / "format2"
HISTORIES = {"a": [("i1", "2020-03-01"), ("i7", "2020-04-01")], "b": [("i30", "2020-02-01")], "new": []}


def reindex_catalog(catalog, old_indices):
    """Returns the catalog in which item index `i` is the former `old_indices[i]`."""
    id_map = IdMap(catalog.id_map.get_ids(old_indices[1:]))
    new_indices = np.argsort(old_indices)
    period_counts = catalog.period_counts.with_columns(item=new_indices[catalog.period_counts["item"].to_numpy()])
    return replace(
        catalog,
        id_map=id_map,
        event_counts=catalog.event_counts[old_indices],
        period_counts=period_counts.sort("item", "end"),
        tie_break_order=np.pad(id_map.tie_break_order, (1, 0)),
    )


@pytest.fixture(scope="module")
def recommenders():
    """Tempo with three distinct item vectors, indexed in hash order and in a random order."""
    run_directory = RunDirectory.open(TEMPO_RUN)
    catalog, params = load_catalog(run_directory), load_selected_params(run_directory)
    table = np.asarray(params["item_table"])[1 + np.arange(catalog.item_count + 1) % 3]
    old_indices = np.pad(1 + np.random.default_rng(0).permutation(catalog.item_count), (1, 0))

    def load(catalog, table):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("jaxrec.serving.recommender.load_catalog", lambda _: catalog)
            patch.setattr("jaxrec.serving.recommender.load_selected_params", lambda _: params | {"item_table": table})
            return jaxrec.load(TEMPO_RUN, tested=True)

    return load(catalog, table), load(reindex_catalog(catalog, old_indices), table[old_indices])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"exclude_seen": False},
        {"at": "2020-04-02", "blocked": ["i2", "i3"]},
        {"allowed": {"a": ["i2", "i3", "i4", "i7"], "new": ["i5", "i6"]}, "blocked": {"a": ["i3"]}},
    ],
    ids=["default", "pointers", "early request and shared list", "per-user lists"],
)
def test_recommend_does_not_depend_on_item_indices(recommenders, options):
    expected, actual = (recommender.recommend(HISTORIES, k=1000, **options) for recommender in recommenders)
    assert_frame_equal(actual, expected)
    assert "allowed" in options or expected.select("user", "score").drop_nulls().is_duplicated().any()


def test_similar_items_does_not_depend_on_item_indices(recommenders):
    expected, actual = (recommender.similar_items(["i1", "i7"], blocked=["i2"]) for recommender in recommenders)
    assert_frame_equal(actual, expected)
    assert expected["score"].is_duplicated().all()


@pytest.mark.slow
def test_export_does_not_depend_on_item_indices(recommenders, tmp_path):
    def export_and_score(recommender, directory):
        jaxrec.export(recommender, directory)
        scorer = jax.export.deserialize(bytearray((directory / "scorer.jaxexport").read_bytes()))
        items, ticks = np.zeros((2, 2, json.loads((directory / "export.json").read_text())["max_len"]), np.int32)
        items[0, -3:] = 5, 2, 5
        return pl.read_parquet(directory / "item_vectors.parquet"), *scorer.call(items, ticks, np.ones(2, np.int32))

    expected_table, *expected_outputs = export_and_score(recommenders[0], tmp_path / "hash order")
    actual_table, *actual_outputs = export_and_score(recommenders[1], tmp_path / "random order")
    assert_frame_equal(actual_table, expected_table)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_catalog_in_hash_order_stores_no_tie_break_order(tmp_path):
    catalog = build_catalog(create_tiny_config("popularity"), create_random_dataset())
    save_catalog(RunDirectory(tmp_path), catalog)
    assert pl.read_parquet(tmp_path / "items.parquet").columns == ["item", "count"]
    assert catalog.tie_break_order is None and load_catalog(RunDirectory(tmp_path)).tie_break_order is None


def test_tie_break_order_is_loaded_without_hashing(recommenders, tmp_path, monkeypatch):
    catalog = recommenders[1].catalog
    save_catalog(RunDirectory(tmp_path), catalog)
    monkeypatch.delattr("jaxrec.data.id_map.hash_ids")
    assert np.array_equal(load_catalog(RunDirectory(tmp_path)).tie_break_order, catalog.tie_break_order)
