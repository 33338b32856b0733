"""Runs with an item table: cold items, leakage, resuming and reports."""

import shutil

import jax
import numpy as np
import polars as pl
import pytest
from builders import create_dataset, create_frame, create_tiny_config, create_tiny_flags

import jaxrec
from jaxrec.common.errors import JaxrecError
from jaxrec.data.items.loading import load_item_table
from jaxrec.data.options import DataConfig
from jaxrec.evaluation.cold_offset import _ScoredLists, _select_offset
from jaxrec.storage.catalog_files import load_catalog
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import load_selected_params
from jaxrec.workflows.catalogs import load_or_build_catalog

CATEGORY_COUNT, WARM_COUNT, COLD_COUNT, USER_COUNT, SEQUENCE_LENGTH = 20, 200, 40, 400, 8
SETTINGS = {"train__epochs": 6, "train__validate_every": 6, "train__learning_rate": 0.02, "loss__negatives": 64}
SETTINGS |= {"data__validation_from": "0.75", "data__test_from": "0.875"}


def create_log(is_random=False, seed=0):
    """Each user keeps to one category. In the last two periods, which are held out, half of the items are cold."""
    rng, shape = np.random.default_rng(seed), (USER_COUNT, SEQUENCE_LENGTH)
    categories = rng.integers(CATEGORY_COUNT, size=shape if is_random else (USER_COUNT, 1))
    warm_offsets = rng.random((USER_COUNT, WARM_COUNT // CATEGORY_COUNT)).argsort(axis=1)[:, :SEQUENCE_LENGTH]
    cold_offsets = WARM_COUNT // CATEGORY_COUNT + (np.arange(SEQUENCE_LENGTH) + np.arange(USER_COUNT)[:, None] // 2) % 2
    is_cold = (np.arange(SEQUENCE_LENGTH) >= SEQUENCE_LENGTH - 2) & (rng.random(shape) < 0.5) & (not is_random)
    frame = create_frame(np.where(is_cold, cold_offsets, warm_offsets) * CATEGORY_COUNT + categories)
    return frame.with_columns(time=(18_000 + pl.int_range(pl.len()).over("user")) * 86_400)


def create_items(count=WARM_COUNT + COLD_COUNT + 5):
    """The last five items are not in the log."""
    return pl.DataFrame({"item": map(str, range(count)), "category": (f"c{i % CATEGORY_COUNT}" for i in range(count))})


def train_run(path, log, items, recipe="tempo", **overrides):
    config = create_tiny_config(recipe, **SETTINGS | {"train__refit": False} | overrides)
    return jaxrec.train(config, path, log, items=items)


def has_equal_params(first_path, second_path):
    first, second = (load_selected_params(RunDirectory(path)) for path in (first_path, second_path))
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


@pytest.fixture(scope="module")
def feature_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("features") / "run"
    train_run(path, create_log(), create_items())
    return path


@pytest.fixture(scope="module")
def counting_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("counts") / "run"
    train_run(path, create_log(), create_items(), "popularity")
    return path


def test_cold_targets_are_found_by_their_category(feature_run):
    results = RunDirectory(feature_run).read_metrics()
    slices = results["test"]["slices"]["target training"]
    assert slices["cold"]["full"]["hr@10"] > 0.8 and slices["warm"]["full"]["hr@10"] > 0.8
    assert results["test"]["cold_share"] == slices["cold"]["targets"] / results["test"]["targets"]
    assert results["features"]["cold_items"] == COLD_COUNT + 5 and 0 < results["test"]["cold_list_share"] < 1


def test_recommend_ranks_match_evaluation_ranks(feature_run):
    histories = create_log().filter(pl.col("time") < pl.col("time").max())
    lists = jaxrec.load(feature_run).recommend(histories, k=10, at=create_log()["time"].max())
    ranks = RunDirectory(feature_run).read_rank_table("test").filter(pl.col("full") <= 10)
    joined = ranks.join(lists, left_on=["user", "target"], right_on=["user", "item"], how="left")
    assert (joined["target_count"] == 0).any() and joined["full"].to_list() == joined["rank"].to_list()


def test_evaluate_reproduces_the_results_without_the_item_table(feature_run):
    expected, actual = RunDirectory(feature_run).read_metrics(), jaxrec.evaluate(feature_run)
    assert actual["test"]["full"] == expected["test"]["full"] and actual["features"] == expected["features"]


def test_runs_with_and_without_features_share_a_table(feature_run, counting_run):
    report = jaxrec.report(feature_run, counting_run)
    (table,) = report.tables
    names = ["tempo (item text + categories, with request timestamp)", "popularity (no item features)"]
    assert [row.name for row in table.group.rows] == names
    cold_hit_rates = report.frame().filter(protocol="full_cold", metric="hr@10")["mean"].to_list()
    expected = RunDirectory(feature_run).read_metrics()["test"]["slices"]["target training"]["cold"]["full"]["hr@10"]
    assert cold_hit_rates == pytest.approx([expected, 0]) and "Cold items fill" in table.caption


def test_popularity_baseline_of_a_feature_run_equals_the_recipe(feature_run, counting_run):
    baseline = RunDirectory(feature_run).read_metrics()["test"]["popularity"]
    expected = RunDirectory(counting_run).read_metrics()["test"]
    assert all(value == pytest.approx(expected["full"][key]) for key, value in baseline["full"].items())


@pytest.mark.parametrize("items", [None, create_items().with_columns(pl.col("category").reverse())])
def test_resuming_with_other_features_raises(feature_run, items):
    with pytest.raises(JaxrecError, match="other item features"):
        train_run(feature_run, create_log(), items)


def test_resuming_accepts_the_same_table_from_a_file(feature_run, tmp_path):
    shutil.copytree(feature_run, tmp_path / "run")
    create_items().reverse().write_csv(tmp_path / "items.csv")
    results = train_run(tmp_path / "run", create_log(), None, data__items_path=tmp_path / "items.csv")
    assert results == RunDirectory(feature_run).read_metrics()


def test_table_with_other_ids_raises_before_the_run_is_created(tmp_path):
    with pytest.raises(JaxrecError, match="has 0 of the log's"):
        train_run(tmp_path / "run", create_log(), create_items().with_columns(item="x" + pl.col("item")))
    assert not (tmp_path / "run").exists()


def test_added_items_keep_the_indices_and_features_of_trained_items(feature_run):
    catalog = load_catalog(RunDirectory(feature_run))
    later_items = create_items(300).with_columns(category=pl.lit("c1"))
    extended = catalog.add_cold_items(load_item_table(DataConfig(), later_items))
    assert extended.item_ids[:WARM_COUNT].equals(catalog.item_ids) and extended.added_item_count == 300 - WARM_COUNT
    before = catalog.feature_table.get_features(catalog.item_ids).categories
    after = extended.feature_table.get_features(extended.item_ids).categories
    assert np.array_equal(after[: WARM_COUNT + 1], before)
    assert (after[WARM_COUNT + 1 :] == before[catalog.id_map.get_index("1")]).all()


def test_later_table_replaces_the_features_of_a_catalog_item_with_no_event(feature_run):
    catalog = load_catalog(RunDirectory(feature_run)).add_cold_items()
    later_items = create_items().with_columns(category=pl.lit("c1"))
    extended = catalog.add_cold_items(load_item_table(DataConfig(), later_items))
    categories = extended.feature_table.get_features(extended.item_ids).categories
    assert (categories[WARM_COUNT + 1 :] == categories[catalog.id_map.get_index("1")]).all()


def test_test_events_do_not_affect_the_cold_offset(feature_run, tmp_path):
    is_test_event = pl.col("time") == pl.col("time").max()
    warm_items = pl.when(is_test_event).then(pl.lit("0")).otherwise("item")
    actual = train_run(tmp_path, create_log().with_columns(item=warm_items), create_items())["features"]["cold_offset"]
    assert actual == RunDirectory(feature_run).read_metrics()["features"]["cold_offset"] != 0


def test_held_out_events_do_not_affect_parameters(feature_run, tmp_path):
    is_held_out = pl.col("time") >= pl.col("time").max() - 86_400
    permuted_items = pl.when(is_held_out).then(pl.col("item").reverse().over("time")).otherwise("item")
    train_run(tmp_path, create_log().with_columns(item=permuted_items), create_items())
    assert has_equal_params(tmp_path, feature_run)


@pytest.mark.slow
def test_hit_rate_is_at_chance_on_random_sequences(tmp_path):
    results = train_run(tmp_path, create_log(is_random=True), create_items(WARM_COUNT))
    assert results["test"]["full"]["hr@10"] == pytest.approx(10 / WARM_COUNT, abs=0.035)


@pytest.mark.parametrize(("category_step", "is_shuffled"), [(0, False), (7, False), (0, True)])
def test_features_are_relevant_unless_they_are_shuffled(category_step, is_shuffled, tmp_path):
    """With a step of 7, consecutive items never share a category, but one determines the other."""
    rng, shape = np.random.default_rng(0), (USER_COUNT, SEQUENCE_LENGTH)
    categories = (np.arange(USER_COUNT)[:, None] + category_step * np.arange(SEQUENCE_LENGTH)) % CATEGORY_COUNT
    sequences = rng.integers(WARM_COUNT // CATEGORY_COUNT, size=shape) * CATEGORY_COUNT + categories
    dataset = create_dataset([(user, item, day) for user, row in enumerate(sequences) for day, item in enumerate(row)])
    items = create_items().with_columns(pl.col("category").shuffle(seed=0)) if is_shuffled else create_items()
    catalog = load_or_build_catalog(RunDirectory(tmp_path), create_tiny_config("tempo"), dataset, items)
    assert catalog.feature_table.weight == (0.1 if is_shuffled else 1)


@pytest.mark.slow
def test_random_features_leave_the_id_only_accuracy(tmp_path):
    random_items = create_items().with_columns(pl.col("category").shuffle(seed=0))
    hit_rates = [
        train_run(tmp_path / name, create_log(), items, train__epochs=18)["test"]["slices"]["target training"]["warm"]
        for name, items in {"ids": None, "random": random_items}.items()
    ]
    assert hit_rates[1]["full"]["hr@10"] == pytest.approx(hit_rates[0]["full"]["hr@10"], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["softmax", "sampled_softmax", "binary"])
def test_items_without_training_events_are_not_negatives(loss, tmp_path):
    """Under leave-one-out they are in the catalog, so exchanging their features would otherwise change the weights."""
    items = create_items(WARM_COUNT + COLD_COUNT).with_columns(size=pl.col("category").str.slice(1).cast(int) * 1.5)
    is_cold = pl.col("item").cast(int) >= WARM_COUNT
    exchanged = items.with_columns(pl.col("category", "size").reverse().over(is_cold))
    exchanged = pl.concat([items.filter(~is_cold), exchanged.filter(is_cold)])
    overrides = {"data__split": "leave_one_out", "loss__kind": loss, "data__item_inputs": "categories,numbers"}
    for name, table in {"first": items, "second": exchanged}.items():
        train_run(tmp_path / name, create_log(), table, "sasrec_softmax", train__epochs=1, **overrides)
    assert has_equal_params(tmp_path / "first", tmp_path / "second")


@pytest.mark.slow
def test_refit_serves_the_items_that_are_not_in_the_log(tmp_path):
    results = train_run(tmp_path, create_log(), create_items(), train__refit=True, train__sparse_updates=True)
    recommender = jaxrec.load(tmp_path)
    assert recommender.catalog.added_item_count == 5
    assert recommender.catalog.feature_table.cold_offset == results["features"]["cold_offset"]
    assert "240" in recommender.recommend([["0", "20", "40"]], k=12)["item"].to_list()


@pytest.mark.slow
def test_sharded_tables_match_one_device(feature_run, tmp_path, spawn):
    create_log().write_csv(tmp_path / "log.csv")
    create_items().write_csv(tmp_path / "items.csv")
    overrides = SETTINGS | {"data__items_path": tmp_path / "items.csv", "train__item_shards": 2, "train__refit": False}
    flags = create_tiny_flags("tempo", tmp_path / "log.csv", **overrides)
    process = spawn(*flags, "--workdir", tmp_path / "run", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    actual, expected = (RunDirectory(path).read_rank_table("test")["full"] for path in (tmp_path / "run", feature_run))
    assert (actual == expected).mean() > 0.95


class FeatureReader(jaxrec.Model):
    """Has no item table of its own, and scores items by their first category."""

    def setup(self):
        self.category_table = self.table("category_table", self.sizes.categories)

    def encode(self, batch, train):
        return self.output().vectors[batch.items]

    def output(self):
        return jaxrec.Output(self.category_table[self.item_features.categories[:, 0]])


@pytest.mark.slow
def test_custom_model_ranks_cold_items_from_the_feature_arrays(tmp_path):
    config = create_tiny_config("sasrec_softmax", train__refit=False, **SETTINGS).with_model(FeatureReader(), "reader")
    results = jaxrec.train(config, tmp_path, create_log(), items=create_items())
    assert results["test"]["slices"]["target training"]["cold"]["full"]["hr@10"] > 0.8


def select_offset(cold_target_count):
    """Each of 100 users has warm items with the scores 3, 2 and 1, and cold ones with the scores -4 and -9."""
    warm = _ScoredLists(np.tile([3.0, 2, 1], (100, 1)), np.tile([1, 2, 3], (100, 1)))
    cold = _ScoredLists(np.tile([-4.0, -9], (100, 1)), np.tile([4, 5], (100, 1)))
    return _select_offset(warm, cold, np.where(np.arange(100) < cold_target_count, 4, 3), np.arange(100))


def test_cold_offset_raises_cold_items_that_are_frequent_targets():
    assert select_offset(cold_target_count=80) > 5


def test_cold_offset_is_zero_without_evidence():
    assert select_offset(cold_target_count=1) == 0
