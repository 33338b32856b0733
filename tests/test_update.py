"""`jaxrec update` continues a served model on new events."""

import json
import shutil
import signal
import time
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import polars as pl
import pytest
from builders import create_frame, create_interactions, create_tiny_config

import jaxrec
from jaxrec.storage.catalog_files import load_catalog
from jaxrec.storage.dataset_files import load_saved_dataset
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import load_selected_params

RELEASED_DIRECTORY = Path(__file__).parent / "released"
LOG = create_interactions()
CUTOFF = LOG["time"].quantile(0.9)
OLD_EVENTS = LOG.filter(pl.col("time") < CUTOFF)
NEW_ROWS = pl.DataFrame(
    {"user": "new user", "item": ["i1", "new item"], "time": [LOG["time"].max() + n for n in (1, 2)]}
)
NEW_EVENTS = pl.concat([LOG.filter(pl.col("time") >= CUTOFF), NEW_ROWS], how="diagonal_relaxed")
WHOLE_LOG = pl.concat([OLD_EVENTS, NEW_EVENTS])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_item_counts(path):
    catalog = load_catalog(RunDirectory(path))
    return dict(zip(catalog.item_ids, catalog.event_counts[1:], strict=True))


def create_later_events(rows):
    return pl.DataFrame(
        [(*row, LOG["time"].max() + 10 + n) for n, row in enumerate(rows)], LOG.columns[:3], orient="row"
    )


@pytest.fixture(scope="module")
def counting_run(tmp_path_factory):
    """A run whose log file no longer exists."""
    directory = tmp_path_factory.mktemp("counting")
    OLD_EVENTS.write_csv(directory / "log.csv")
    jaxrec.train(jaxrec.get_config("log:popularity", {"data.path": directory / "log.csv"}), directory / "run")
    (directory / "log.csv").unlink()
    return directory / "run"


@pytest.fixture(scope="module")
def counting_update(counting_run):
    jaxrec.update(counting_run, NEW_EVENTS, counting_run.parent / "updated")
    return counting_run.parent / "updated"


@pytest.fixture(scope="module")
def neural_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("neural") / "run"
    jaxrec.train(create_tiny_config("tempo"), directory, OLD_EVENTS)
    return directory


@pytest.fixture(scope="module")
def neural_update(neural_run):
    files = read_files(neural_run)
    jaxrec.update(neural_run, NEW_EVENTS, neural_run.parent / "updated")
    assert read_files(neural_run) == files
    return neural_run.parent / "updated"


def test_counting_model_counts_every_event_once(counting_update):
    assert get_item_counts(counting_update) == dict(WHOLE_LOG["item"].value_counts().iter_rows())


def test_whole_log_and_new_events_give_the_same_update(counting_run, counting_update, tmp_path, cli):
    WHOLE_LOG.write_csv(tmp_path / "log.csv")
    flags = "--workdir", counting_run, "--input", tmp_path / "log.csv", "--output", tmp_path / "new"
    status, output, _ = cli("update", *flags, "--json")
    assert status == 0
    assert json.loads(output) == RunDirectory(counting_update).read_json("update.json")
    assert json.loads(output)["added"]["events"] == len(NEW_EVENTS)
    assert "the test split" in cli("update", *flags)[1]


def test_updates_chain_without_the_earlier_directories(counting_update, tmp_path):
    shutil.copytree(counting_update, tmp_path / "first")
    results = jaxrec.update(tmp_path / "first", create_later_events([("new user", "i2")]), tmp_path / "second")
    shutil.rmtree(tmp_path / "first")
    assert (results["number"], results["data"]["events"]) == (2, len(WHOLE_LOG) + 1)
    assert [score["events"][:8] for score in results["scores"]] == ["the test", "update 1", "update 2"]
    assert len(jaxrec.load(tmp_path / "second").recommend([["new item"]])) == 10


def test_items_keep_their_indices_and_the_end_of_training_moves(neural_run, neural_update):
    old, new = jaxrec.load(neural_run).catalog, jaxrec.load(neural_update).catalog
    assert new.item_ids[: old.item_count].equals(old.item_ids)
    assert "new item" in new.item_ids[old.item_count :]
    assert new.last_event_time == WHOLE_LOG["time"].max() * 10**6
    assert new.period_counts["count"].sum() == len(WHOLE_LOG)


def test_items_keep_their_export_rows(counting_run, counting_update, tmp_path):
    for path in counting_run, counting_update:
        jaxrec.export(jaxrec.load(path), tmp_path / path.name)
    old, new = (pl.read_parquet(tmp_path / name / "item_vectors.parquet")["item"] for name in ("run", "updated"))
    assert len(new) > len(old)
    assert new[: len(old)].equals(old)


def test_training_continues_from_the_served_parameters(neural_run, neural_update):
    old = load_selected_params(RunDirectory(neural_run / "refit"))["item_table"]
    new = load_selected_params(RunDirectory(neural_update))["item_table"][: len(old)]
    assert 0 < np.linalg.norm(new - old) < 0.5 * np.linalg.norm(old)


def test_score_before_the_update_matches_the_old_recommendations(neural_run, neural_update):
    events = WHOLE_LOG.sort("time")
    is_last = pl.col("time") == pl.col("time").max().over("user")
    histories = events.filter(~is_last)
    targets = events.filter(is_last & (pl.col("time") >= CUTOFF) & pl.col("user").is_in(histories["user"].implode()))
    request_times = dict(targets.select("user", "time").iter_rows())
    histories = histories.filter(pl.col("user").is_in(list(request_times)))
    lists = jaxrec.load(neural_run).recommend(histories, at=request_times)
    actual = RunDirectory(neural_update).read_json("update.json")["before_update"]
    assert actual["users"] == len(request_times)
    assert actual["full"]["hr@10"] == pytest.approx(
        lists.join(targets, ["user", "item"])["user"].n_unique() / actual["users"]
    )


def test_late_event_is_inserted_in_time_order_and_not_scored(counting_run, tmp_path):
    user, time_s = OLD_EVENTS.sort("time").select("user", "time").row(len(OLD_EVENTS) // 2)
    results = jaxrec.update(counting_run, {"user": [user], "item": ["late"], "time": [time_s - 1]}, tmp_path)
    dataset = load_saved_dataset(RunDirectory(tmp_path))
    events = dataset.events[np.flatnonzero(dataset.user_ids == user)]
    assert (np.diff(events.timestamps_us[events.get_flat_indices()[1]]) >= 0).all()
    assert (results["added"]["events"], results["before_update"]) == (1, None)


def test_isolated_timestamp_does_not_move_the_end_of_training(counting_run, tmp_path):
    outlier = pl.DataFrame({"user": ["u1"], "item": ["i1"], "time": [4_000_000_000]})
    jaxrec.update(counting_run, pl.concat([NEW_EVENTS, outlier], how="diagonal_relaxed"), tmp_path)
    assert load_catalog(RunDirectory(tmp_path)).last_event_time == WHOLE_LOG["time"].max() * 10**6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("user,item,time\n", "no events"),
        (OLD_EVENTS.write_csv(), "no new event"),
        ("user,item\nu1,i1\n", "run's log had times"),
        ("a,b,time\nu1,i1,1700000000\n", "data.user_column"),
        (WHOLE_LOG.with_columns(pl.col("time") + 3600).write_csv(), "counted twice"),
        (WHOLE_LOG.rename({"user": "item", "item": "user"}).write_csv(), "knows no user and no item"),
    ],
    ids=["blank", "header", "known", "no_times", "renamed", "shifted", "swapped"],
)
def test_unusable_input_is_rejected_before_anything_is_written(counting_run, tmp_path, content, message):
    (tmp_path / "log.csv").write_text(content)
    with pytest.raises(jaxrec.JaxrecError, match=message):
        jaxrec.update(counting_run, tmp_path / "log.csv", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_overrides_name_changed_columns_and_limit_the_input(counting_run, tmp_path):
    overrides = {"data.user_column": "a", "data.before": str(LOG["time"].max() + 1)}
    results = jaxrec.update(counting_run, NEW_EVENTS.rename({"user": "a"}), tmp_path, overrides=overrides)
    assert results["added"]["events"] == len(NEW_EVENTS) - len(NEW_ROWS)
    settings = RunDirectory(tmp_path).read_config()["settings"]
    assert (settings["data.user_column"], settings["data.before"]) == ("a", None)


def test_override_of_the_trained_model_is_rejected(counting_run, tmp_path):
    with pytest.raises(jaxrec.JaxrecError, match=r"data\.max_len is part of the trained run"):
        jaxrec.update(counting_run, NEW_EVENTS, tmp_path, overrides={"data.max_len": 5})


def test_output_must_not_replace_or_enter_a_run(counting_run, counting_update):
    for source, output, message in (
        (counting_run, counting_run, "must not change"),
        (counting_run, counting_run / "next", "must not change"),
        (counting_update, counting_run, "is not an update"),
        (counting_run, counting_update, "differs in: events"),
    ):
        with pytest.raises(jaxrec.JaxrecError, match=message):
            jaxrec.update(source, create_later_events([("u1", "i1")]), output, overrides={"data.time_outliers": "keep"})


def test_commands_that_need_a_test_split_explain_its_absence(counting_run, counting_update, tmp_path, cli):
    for command in (
        ("evaluate", "--workdir", counting_update),
        ("split", "--workdir", counting_update, "--output", tmp_path),
        ("export", "--workdir", counting_update, "--output", tmp_path, "--tested"),
        ("train", "--config", "log:popularity", "--workdir", counting_update),
    ):
        status, _, error = cli(*command)
        assert status == 1
        assert "an update" in error
    assert "popularity" in jaxrec.report(counting_update.parent).markdown()


def test_log_without_times_is_matched_by_position(tmp_path):
    old = create_frame([[(user + step) % 9 for step in range(6)] for user in range(40)]).drop("time")
    old = old.with_columns(pl.col("item").shuffle(0))
    new = pl.concat([old.filter(user="u0").head(1), pl.DataFrame({"user": ["u0", "x"], "item": ["new", "1"]})])
    jaxrec.train(jaxrec.get_config("log:popularity"), tmp_path / "old", old)
    results = [jaxrec.update(tmp_path / "old", log, tmp_path / str(len(log))) for log in (new, pl.concat([old, new]))]
    assert results[0]["data"] == results[1]["data"]
    assert results[0]["added"] == {"events": 3, "users": 1, "items": 1}
    with pytest.raises(jaxrec.JaxrecError, match="no new event"):
        jaxrec.update(tmp_path / "3", new, tmp_path / "again")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format2", "format2_tied_events"])
def test_released_run_is_updated(name, tmp_path):
    source = RELEASED_DIRECTORY / name
    log, files = pl.read_parquet(source / "log.parquet"), read_files(source)
    later = log.sort("time").tail(40).with_columns(pl.col("time") + (log["time"].max() - log.sort("time")["time"][-60]))
    results = jaxrec.update(source, pl.concat([log, later]), tmp_path)
    assert results["added"]["events"] == len(later.unique(["user", "item", "time"]))
    assert read_files(source) == files
    assert len(jaxrec.load(tmp_path).recommend([[]])) == 10


def test_released_run_without_its_data_names_the_remedy(tmp_path):
    shutil.copytree(RELEASED_DIRECTORY / "format2", tmp_path / "old", ignore=shutil.ignore_patterns("log.parquet"))
    with pytest.raises(jaxrec.JaxrecError, match=r"stores no events.*Set data\.path"):
        jaxrec.update(tmp_path / "old", NEW_EVENTS, tmp_path / "new")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["temproxrec", "sasrec", "gsasrec"])
def test_run_without_a_refit_is_updated(recipe, tmp_path):
    jaxrec.train(create_tiny_config(recipe, train__refit=False, train__epochs=1), tmp_path / "old", OLD_EVENTS)
    jaxrec.update(tmp_path / "old", NEW_EVENTS, tmp_path / "new", overrides={"update.epochs": 1})
    assert sum(get_item_counts(tmp_path / "new").values()) == len(WHOLE_LOG)
    assert jaxrec.load(tmp_path / "new").recommend(NEW_ROWS)["skipped"].sum() == 0


class BagOfItems(jaxrec.Model):
    """Has an axis of days, an axis of items that is not the first, and a row after the items."""

    @nn.compact
    def encode(self, batch, train):
        day_table = self.table("day_table", self.sizes.days + 1)
        offsets = self.param("offsets", nn.initializers.normal(), (self.dim, self.sizes.items + 2))
        return self.embed(batch.items) + day_table[batch.calendar] + offsets.T[batch.items]


def test_transfer_keeps_trained_values_along_item_and_day_axes():
    from jaxrec.models.base import DatasetDimensions
    from jaxrec.models.resizing import transfer_params

    sizes = DatasetDimensions(items=3, days=3)
    old = jax.device_get(jax.jit(BagOfItems(sizes, dim=2).init_params)(jax.random.key(1)))
    new = transfer_params(old, sizes, BagOfItems(DatasetDimensions(5, 5), dim=2), np.array([1, 1, 2, 3, 3]), seed=0)
    np.testing.assert_array_equal(new["item_table"][:4], old["item_table"])
    np.testing.assert_array_equal(new["day_table"], old["day_table"][[0, 1, 1, 2, 3, 3]])
    np.testing.assert_array_equal(new["offsets"][:, [0, 1, 2, 3, 6]], old["offsets"])
    assert not np.isin(new["item_table"][4:], old["item_table"]).any()


@pytest.mark.slow
def test_custom_model_is_updated_when_its_class_is_given(tmp_path):
    config = create_tiny_config("sasrec_softmax", train__refit=False).with_model(BagOfItems(dim=8), "bag")
    jaxrec.train(config, tmp_path / "old", OLD_EVENTS)
    with pytest.raises(jaxrec.JaxrecError, match="--config"):
        jaxrec.update(tmp_path / "old", NEW_EVENTS, tmp_path / "new")
    jaxrec.update(tmp_path / "old", NEW_EVENTS, tmp_path / "new", model=BagOfItems)
    assert jaxrec.load(tmp_path / "new", BagOfItems).recommend(NEW_ROWS)["skipped"].sum() == 0


@pytest.mark.slow
def test_later_item_table_adds_items_and_replaces_attributes(tmp_path):
    ids = [*OLD_EVENTS["item"].unique().sort(), "cold"]
    items = pl.DataFrame({"item": ids, "title": [f"soft shoe model {n % 7}" for n in range(len(ids))], "stock": 1})
    later = pl.DataFrame({"item": ["i1", "new item", "unsold"], "title": "soft shoe model 1", "stock": [0, 0, 0]})
    jaxrec.train(create_tiny_config("tempo", train__epochs=1), tmp_path / "old", OLD_EVENTS, items)
    jaxrec.update(tmp_path / "old", NEW_EVENTS, tmp_path / "new", items=later)
    old, new = jaxrec.load(tmp_path / "old"), jaxrec.load(tmp_path / "new")
    assert new.catalog.item_ids[: old.catalog.item_count].equals(old.catalog.item_ids)
    assert new.catalog.feature_table.get_features(later["item"]).vectors[1:].any(axis=1).all()
    assert set(new.recommend([["i2"]], allowed=["stock<1"])["item"]) == set(later["item"])


@pytest.mark.slow
def test_killed_update_resumes_to_the_same_parameters(neural_run, tmp_path, spawn, cli):
    NEW_EVENTS.write_csv(tmp_path / "log.csv")
    command = "update", "--workdir", neural_run, "--input", tmp_path / "log.csv", "--config.update.epochs=60"
    killed = RunDirectory(tmp_path / "killed")
    for signal_number, has_progress in (
        (signal.SIGKILL, lambda: killed.is_update),
        (signal.SIGTERM, lambda: killed.has_file("history.json")),
    ):
        process = spawn(*command, "--output", killed.path)
        while process.poll() is None and not has_progress():
            time.sleep(0.01)
        process.send_signal(signal_number)
        process.wait()
        with pytest.raises(jaxrec.JaxrecError, match="hasn't finished updating"):
            jaxrec.load(killed.path)
    assert killed.has_checkpoint()

    assert cli(*command, "--output", killed.path)[0] == cli(*command, "--output", tmp_path / "whole")[0] == 0
    expected = load_selected_params(RunDirectory(tmp_path / "whole"))
    jax.tree.map(np.testing.assert_array_equal, load_selected_params(killed), expected)


def test_dropped_repeats_stay_dropped(tmp_path):
    jaxrec.train(jaxrec.get_config("log:popularity", {"data.repeats": "drop"}), tmp_path / "old", OLD_EVENTS)
    user, item = OLD_EVENTS.select("user", "item").row(0)
    log = create_later_events([(user, item), (user, "new item"), (user, "new item")])
    results = jaxrec.update(tmp_path / "old", log, tmp_path / "new", overrides={"data.time_outliers": "keep"})
    assert results["added"]["events"] == 1


@pytest.mark.parametrize("recipe", ["popularity", pytest.param("tempo", marks=pytest.mark.slow)])
def test_update_keeps_event_types_and_baskets(recipe, tmp_path):
    orders = LOG.with_columns(pl.col("time") // (20 * 86_400) * 20 * 86_400)  # several items have each timestamp
    log = pl.concat([orders.with_columns(event=pl.lit(name)) for name in ("view", "purchase")])
    is_old = pl.col("time") < orders["time"].quantile(0.9)
    config = create_tiny_config("tempo", train__epochs=1) if recipe == "tempo" else jaxrec.get_config("log:popularity")
    jaxrec.train(
        config.override({"train.refit": False, "train.next_basket": True}), tmp_path / "old", log.filter(is_old)
    )
    unknown = log.tail(1).with_columns(event=pl.lit("share"))
    results = jaxrec.update(tmp_path / "old", pl.concat([log, unknown]), tmp_path / "new")
    assert results["added"]["events"] == len(log.filter(~is_old))
    assert results["before_update"]["baskets"] < results["before_update"]["targets"] <= len(orders.filter(~is_old))

    dataset, recommender = load_saved_dataset(RunDirectory(tmp_path / "new")), jaxrec.load(tmp_path / "new")
    assert dataset.basket_starts.sum() == log.n_unique(["user", "time"])
    assert recommender.catalog.popularity_counts.sum() == len(orders)
    assert recommender.catalog.has_baskets
    assert recommender.catalog.event_types == jaxrec.load(tmp_path / "old").catalog.event_types
    assert len(recommender.recommend(log.filter(user="u1"))) == 10
    with pytest.raises(jaxrec.JaxrecError, match="had event types"):
        jaxrec.update(tmp_path / "old", orders, tmp_path / "untyped")
