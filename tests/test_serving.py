"""`load`, `recommend`, `similar_items` and `recommend_file` on trained runs."""

import functools
import shutil
from datetime import datetime

import jax
import jax.export
import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import create_interactions, create_tiny_config, mark_slow_except
from polars.testing import assert_frame_equal

import jaxrec
from jaxrec.common.errors import JaxrecError
from jaxrec.storage.run_directory import RunDirectory

pytestmark = pytest.mark.xdist_group("serving")

LAST_EVENT_TIME = 1_640_000_000


@pytest.fixture(scope="module")
def log():
    """Times are truncated to the month and ties sorted by id, so the run shuffles them. The last items are new."""
    events = create_interactions().with_columns(pl.col("time") // 2_592_000 * 2_592_000).sort("user", "time", "item")
    late_rows = [
        ("u1", "=1+1", LAST_EVENT_TIME),
        ("u2", "=1+1", LAST_EVENT_TIME),
        ("@me", "007", LAST_EVENT_TIME),
        ("u3", "7", LAST_EVENT_TIME),
        ("u3", "7", LAST_EVENT_TIME),
    ]
    return pl.concat([events, pl.DataFrame(late_rows, events.schema, orient="row")])


@pytest.fixture(scope="module")
def get_run_path(log, tmp_path_factory):
    @functools.cache
    def train_run(recipe):
        path, refit = tmp_path_factory.mktemp(recipe), False if recipe == "temproxrec" else None
        jaxrec.train(create_tiny_config(recipe, train__refit=refit), path, log)
        return path

    return train_run


@pytest.fixture(scope="module")
def recommender(get_run_path):
    return jaxrec.load(get_run_path("tempo"))


@pytest.mark.parametrize("recipe", mark_slow_except(["tempo", "temproxrec", "popularity"], "tempo"))
def test_metrics_recomputed_from_recommend_match_evaluation(recipe, get_run_path, log):
    run_directory = RunDirectory(get_run_path(recipe))
    saved_ranks, results = run_directory.read_table("ranks/test.parquet"), run_directory.read_json("metrics.json")
    assert run_directory.read_json("data.json")["ties_shuffled"] and results["test"]["cold_share"] > 0
    targets = log.join(saved_ranks.select("user", item="target"), on=["user", "item"]).unique()
    histories = log.join(targets, on=["user", "item"], how="anti").join(targets, on="user", how="semi")

    recommender = jaxrec.load(run_directory.path, tested=True)
    top = recommender.recommend(histories, k=1000, at=dict(targets.select("user", "time").rows()))
    joined = saved_ranks.join(top, left_on=["user", "target"], right_on=["user", "item"], how="left")
    assert joined["rank"].to_list() == joined["full"].to_list()
    covered_count = top.filter(pl.col("rank") <= 10)["item"].n_unique()
    assert covered_count / recommender.catalog.item_count == results["test"]["coverage"]["full"]["coverage@10"]

    if recipe == "temproxrec":  # `without_target_time` is for the time of each user's last event
        last_times = dict(histories.group_by("user").agg(pl.col("time").max()).rows())
        hits = recommender.recommend(histories, k=10, at=last_times).join(targets, on=["user", "item"])
        first_hit_ranks = hits.group_by("user").agg(pl.col("rank").min())["rank"]  # each user has one basket
        expected = results["test"]["without_target_time"]["full"]["mrr@10"]
        assert (1 / first_hit_ranks).sum() / saved_ranks["basket"].n_unique() == pytest.approx(expected)


def test_load_returns_the_refitted_model_unless_tested(get_run_path, recommender):
    run_directory = RunDirectory(get_run_path("tempo"))
    tested = jaxrec.load(run_directory.path, tested=True)
    assert "refitted" in recommender.description and "tested" in tested.description
    assert recommender.recommend([["=1+1"]])["skipped"][0] == 0 and tested.recommend([["=1+1"]])["skipped"][0] == 1
    assert len(run_directory.read_json("refit/history.json")) == run_directory.read_json("metrics.json")["best_epoch"]


def test_unknown_items_are_skipped_and_empty_histories_get_popular_items(recommender, log):
    top = recommender.recommend({"a": ["i1", "i2"], "b": ["i1", "nothing", "i2"], "c": [], "d": ["nothing"]}, k=3)
    a, b, c, d = top.partition_by("user")
    assert a["item"].to_list() == b["item"].to_list() and c["item"].to_list() == d["item"].to_list()
    assert [(part["skipped"][0], part["popular"][0]) for part in (a, b, c, d)] == [
        (0, False),
        (1, False),
        (0, True),
        (1, True),
    ]
    weight = 0.5 ** ((LAST_EVENT_TIME - pl.col("time")) / (7 * 86_400))
    popularity = dict(log.unique().group_by("item").agg(weight.sum()).rows())
    assert [popularity[item] for item in c["item"]] == pytest.approx(sorted(popularity.values())[:-4:-1])
    assert c["score"].null_count() == 3
    assert a["rank"].to_list() == [1, 2, 3] and a["score"].is_sorted(descending=True)


def test_events_without_timestamps_get_the_request_time(recommender, log):
    end = log["time"].max() + 86_400
    assert recommender.recommend([["i1", "i2"]]).equals(recommender.recommend([[("i1", end), ("i2", end)]]))
    later = recommender.recommend([["i1", "i2"]], at="2025-01-01")
    assert later.equals(recommender.recommend([[("i1", "2025-01-01"), ("i2", "2025-01-01")]]))


def test_default_request_time_is_the_end_of_training(recommender):
    history = [("i1", "2020-03-01"), ("i2", "2020-04-01")]
    actual = recommender.recommend([history])
    assert actual.equals(recommender.recommend([history], at=LAST_EVENT_TIME + 1))
    assert not actual.equals(recommender.recommend([history], at="2020-04-01"))


def test_default_request_time_does_not_depend_on_other_users(recommender):
    histories = {"old": [("i1", LAST_EVENT_TIME - 10**7)], "recent": [("i2", 2 * LAST_EVENT_TIME)]}
    expected = recommender.recommend(histories, at={"old": LAST_EVENT_TIME + 1, "recent": 2 * LAST_EVENT_TIME})
    assert recommender.recommend(histories).equals(expected)


def test_similar_items_applies_shared_lists(recommender):
    ranking = recommender.similar_items("i3", k=6)["item"].to_list()
    actual = recommender.similar_items("i3", allowed=ranking[1:], blocked=[ranking[2]])
    assert actual["item"].to_list() == [ranking[1], *ranking[3:]]


def test_similar_items_applies_per_query_lists(recommender):
    allowed = pl.DataFrame({"query": ["i3", "i3", "i4", "i4"], "item": ["i5", "i6", "i7", "i4"]})
    actual = recommender.similar_items(["i3", "i4"], allowed=allowed, blocked={"i3": ["i5"]})
    assert actual.select("query", "item").rows() == [("i3", "i6"), ("i4", "i7")]


def test_similar_items_matches_float_ids(recommender):
    actual = recommender.similar_items([7.0], allowed={7: ["i1"]})
    assert actual["score"].to_list() == recommender.similar_items("7", allowed=["i1"])["score"].to_list()


def test_pandas_series_of_histories_keeps_its_index_as_users(recommender):
    histories = pd.Series({7: ["i1"], 3: ["i2"]})
    assert recommender.recommend(histories).equals(recommender.recommend(histories.to_dict()))


def test_exclude_seen_covers_events_beyond_max_len(recommender):
    history = [f"i{index}" for index in range(100)]
    assert not set(recommender.recommend([history], k=1000)["item"]) & set(history)
    assert len(recommender.recommend([history], k=1000, exclude_seen=False)) == recommender.catalog.item_count


def test_allowed_limits_results_to_known_unseen_items(recommender):
    assert set(recommender.recommend([["i1"]], allowed=["i1", "i5", 7, "007", "nothing"])["item"]) == {"i5", "7", "007"}


def test_history_length_causes_no_compilation(recommender):
    compilations = []
    recommender.recommend([["i1"]])
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compilations.append(event))
    for length in 2, 12, 13, 140, 5000:
        recommender.recommend([[f"i{index % 150}" for index in range(length)]])
    assert not compilations
    recommender.recommend([["i1"]], k=17)
    assert compilations


TIMED_HISTORY = [("i1", "2020-03-01"), ("i2", "2020-04-01")]


@pytest.fixture(scope="module")
def compute_temproxrec_scores(get_run_path):
    recommender = jaxrec.load(get_run_path("temproxrec"))
    return lambda history, **options: recommender.recommend([history], **options)["score"].to_list()


@pytest.mark.slow
def test_history_is_sorted_by_timestamps_of_any_type(compute_temproxrec_scores):
    reversed_history = [("i2", datetime(2020, 4, 1)), ("i1", datetime(2020, 3, 1))]
    assert compute_temproxrec_scores(TIMED_HISTORY) == compute_temproxrec_scores(reversed_history)


@pytest.mark.slow
def test_scores_depend_on_the_request_time_but_not_its_format(compute_temproxrec_scores):
    expected = compute_temproxrec_scores(TIMED_HISTORY, at="2020-04-01")
    assert compute_temproxrec_scores(TIMED_HISTORY, at=1_585_699_200) == expected
    assert compute_temproxrec_scores(TIMED_HISTORY, at="2020-06-01") != expected


@pytest.mark.slow
def test_request_times_long_after_training_give_equal_scores(compute_temproxrec_scores):
    expected = compute_temproxrec_scores(TIMED_HISTORY, at="2030-01-01")
    assert compute_temproxrec_scores(TIMED_HISTORY, at=[np.datetime64("2200-01-01")]) == expected


@pytest.mark.slow
def test_model_that_needs_timestamps_rejects_a_history_without_them(compute_temproxrec_scores):
    with pytest.raises(JaxrecError, match="needs the time of each event"):
        compute_temproxrec_scores(["i1"])


def test_similar_items_are_the_nearest_by_cosine(recommender):
    vectors, ids = recommender.predictor.compute_item_vectors()[1:, :-2], recommender.catalog.item_ids
    cosines = vectors @ vectors[ids.index_of("i3")] / np.linalg.norm(vectors, axis=1)
    assert recommender.similar_items("i3", k=5)["item"].to_list() == ids.gather(np.argsort(-cosines)[1:6]).to_list()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda recommender: recommender.recommend(["i1", "i2"]), "must be a list of items"),
        (lambda recommender: recommender.recommend([]), "No history"),
        (lambda recommender: recommender.recommend([["i1"]], k=0), "k can't be 0"),
        (lambda recommender: recommender.recommend([["i1", ("i2", 5)]]), "2 events but only 1 timestamps"),
        (lambda recommender: recommender.recommend([["i1"]], at=[1, 2]), "2 times for 1 users"),
        (lambda recommender: recommender.recommend([["i1"]], at="soon"), "'soon' is not a time"),
        (lambda recommender: recommender.recommend([["i1"]], allowed=["nothing"]), "none of the allowed"),
        (lambda recommender: recommender.similar_items("nothing"), "doesn't know the item 'nothing'"),
    ],
)
def test_invalid_request_error_names_its_cause(recommender, call, message):
    with pytest.raises(JaxrecError, match=message):
        call(recommender)


@pytest.fixture
def input_log(log, tmp_path, monkeypatch):
    """Writes `log.csv`, which is read in several blocks and parts, with each user's events spread over the file."""
    monkeypatch.setattr("jaxrec.serving.recommender._MAX_BLOCK_ROWS", 1280)
    monkeypatch.setattr("jaxrec.data.readers.partitioned_reader.PARTITION_ROW_COUNT", 1200)
    monkeypatch.setattr("jaxrec.data.readers.delimited.BLOCK_ROW_COUNT", 500)
    log = log.sort("time", maintain_order=True)
    log.write_csv(tmp_path / "log.csv")
    return log


@pytest.fixture
def run_recommend(get_run_path, input_log, tmp_path, cli):
    def run(output_name, *flags):
        paths = "--input", tmp_path / "log.csv", "--output", tmp_path / output_name
        return cli("recommend", "--workdir", get_run_path("tempo"), *paths, *flags)

    return run


def test_file_in_parts_matches_recommend(run_recommend, recommender, input_log, tmp_path):
    assert run_recommend("top.parquet")[0] == 0
    expected = recommender.recommend(input_log.to_pandas()).drop("popular", "skipped")
    assert_frame_equal(pl.read_parquet(tmp_path / "top.parquet"), expected, abs_tol=1e-4)
    assert len(expected) == 3010
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "top.parquet"]


def test_csv_output_escapes_spreadsheet_formulas(run_recommend, tmp_path):
    (tmp_path / "allowed.txt").write_text("=1+1\r\n007\r\n")
    _, _, errors = run_recommend("top.csv", "--allowed", tmp_path / "allowed.txt")
    actual = pl.read_csv(tmp_path / "top.csv", infer_schema=False)
    assert actual.columns == ["user", "rank", "item", "score"] and "2 ids" in errors and "Part 3: " in errors
    assert set(actual["item"]) == {"'=1+1", "007"} and "'@me" in actual["user"]


def test_output_must_not_replace_the_input(run_recommend):
    assert "would replace the input" in run_recommend("log.csv")[2]


def test_invalid_row_is_named_and_leaves_the_output_unchanged(run_recommend, input_log, tmp_path):
    (tmp_path / "top.csv").write_text("earlier output")
    (tmp_path / "log.csv").write_text((tmp_path / "log.csv").read_text() + "u1,i1,soon\n")
    assert f"row {len(input_log) + 2}, column 'time'" in run_recommend("top.csv")[2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "top.csv"]
    assert (tmp_path / "top.csv").read_text() == "earlier output"


def test_run_from_a_frame_needs_only_its_directory(get_run_path, tmp_path, monkeypatch):
    moved = shutil.copytree(get_run_path("popularity"), tmp_path / "moved")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "empty"))
    assert len(jaxrec.load(moved).recommend([["i1"]])) == 10 and not (tmp_path / "empty").exists()
    assert jaxrec.evaluate(moved)["test"] == RunDirectory(moved).read_json("metrics.json")["test"]
