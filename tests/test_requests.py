"""Request times, popularity for new users, allowed and blocked items, and ids written as floats."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import create_tiny_config

import jaxrec
from jaxrec.common.errors import JaxrecError
from jaxrec.data.id_matching import KeyIndex, normalize_id
from jaxrec.data.recent_popularity import RecentPopularity

pytestmark = pytest.mark.xdist_group("requests")

START, DAY_US = 1_577_836_800, 86_400  # 2020-01-01
ITEMS = ["1", "2", "3", "4", "5", "5.0"]


def get_time(day):
    return START + day * DAY_US


@pytest.fixture(scope="module")
def log():
    """Item 1 leads until day 150, and in total. Item 2 leads until day 199. Each user's last event is on day 200."""
    rows = []
    for day in range(200):
        rows += [(f"u{day % 20 + offset}", "1" if day < 150 else "2", get_time(day) + offset) for offset in range(3)]
    rows += [(f"u{user}", ITEMS[2 + user % 4], get_time(200) + user) for user in range(22)]
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row")


def train_recommender(recipe, log, directory, **overrides):
    jaxrec.train(create_tiny_config(recipe, eval__exclude_seen=False, **overrides), directory, log)
    return jaxrec.load(directory)


@pytest.fixture(scope="module")
def recommender(log, tmp_path_factory):
    """Ranks the last item of the history first, which shows the events that were used."""
    return train_recommender("repeat_last", log, tmp_path_factory.mktemp("run"))


@pytest.fixture
def run_recommend(recommender, cli, tmp_path):
    """Runs the command on CSV rows, and returns its (user, item) rows and its standard error."""

    def run(rows, *flags):
        (tmp_path / "input.csv").write_text("user,item,time\n" + rows)
        paths = "--input", tmp_path / "input.csv", "--output", tmp_path / "top.csv"
        status, _, errors = cli("recommend", "--workdir", recommender.run_directory.path, *paths, *flags)
        assert status == 0, errors
        return get_pairs(pl.read_csv(tmp_path / "top.csv", infer_schema=False)), errors

    return run


def get_pairs(table):
    return table.select("user", "item").rows()


HISTORY = [("3", "2020-02-01"), ("4", "2020-03-01"), ("5", "2020-04-01")]
HISTORY_FORMS = [{"a": HISTORY}, pl.DataFrame([("a", *row) for row in HISTORY], ["user", "item", "time"], orient="row")]
HISTORY_CSV = "".join(f"a,{item},{time}\n" for item, time in HISTORY)


def test_end_of_training_includes_events_that_are_only_labels(recommender, log):
    assert recommender.catalog.end_time_us == (log["time"].max() + 1) * 10**6


@pytest.mark.parametrize("histories", HISTORY_FORMS)
def test_events_after_at_are_dropped_and_events_at_it_are_used(recommender, histories, capsys):
    assert get_pairs(recommender.recommend(histories, k=1, at="2020-03-01")) == [("a", "4")]
    assert "Dropped 1 events that are after `at`" in capsys.readouterr().err


def test_events_after_at_are_not_excluded_as_seen(recommender):
    assert set(recommender.recommend([HISTORY], at="2020-03-01", exclude_seen=True)["item"]) == set(ITEMS) - {"3", "4"}


@pytest.mark.parametrize("histories", HISTORY_FORMS)
def test_date_range_overrides_filter_the_histories(recommender, histories, capsys):
    overrides = {"data.since": "2020-03-01", "data.before": "2020-04-01"}
    actual = recommender.recommend(histories, exclude_seen=True, overrides=overrides)
    assert set(actual["item"]) == set(ITEMS) - {"4"}
    errors = capsys.readouterr().err
    assert "1 events that are not since" in errors and "1 events that are not before" in errors


@pytest.mark.parametrize("flag", ["--at=2020-03-15", "--config.data.before=2020-03-15"])
def test_command_filters_the_input_and_warns_of_later_training_events(run_recommend, flag):
    pairs, errors = run_recommend(HISTORY_CSV, "--k", 1, flag)
    assert pairs == [("a", "4")] and "Dropped 1 events" in errors and "weights have seen later events" in errors


@pytest.mark.parametrize(("at", "has_hint"), [(None, True), ("2020-03-10", False), ("2021-01-01", False)])
def test_early_data_before_without_at_notes_the_request_time(recommender, at, has_hint, capsys):
    recommender.recommend([HISTORY], at=at, overrides={"data.before": "2020-03-15"})
    assert ("request time is still the end of training. Set `at`" in capsys.readouterr().err) == has_hint


def test_request_at_the_last_training_event_prints_no_note(recommender, log, capsys):
    recommender.recommend([HISTORY], at=log["time"].max())
    assert capsys.readouterr().err == ""


def test_date_range_of_the_run_filters_only_histories_with_times(log, tmp_path):
    recommender = train_recommender("repeat_last", log, tmp_path, data__before="2020-07-01")
    history = [("1", "2020-06-01"), ("2", "2020-08-01")]
    assert recommender.recommend([history])["item"][0] == "1"
    assert recommender.recommend([history], overrides={"data.before": None})["item"][0] == "2"
    assert recommender.recommend([["1", "2"]], at="2020-08-01")["item"][0] == "2"


def test_frame_may_omit_the_runs_order_column(log, tmp_path):
    recommender = train_recommender("repeat_last", log.with_row_index("step"), tmp_path, data__order_column="step")
    frame = pl.DataFrame({"user": "a", "item": ["1", "2"], "time": [get_time(1), get_time(1)], "step": [2, 1]})
    assert recommender.recommend(frame)["item"][0] == "1"
    assert recommender.recommend(frame.drop("step"))["item"][0] == "2"


def test_new_user_gets_what_is_popular_at_the_end_of_training(recommender):
    ranking = recommender.recommend([[]])["item"]
    assert (ranking[0], ranking[-1]) == ("2", "1")


def test_new_users_get_what_was_popular_at_their_request_times(recommender):
    histories = {"early": [], "not yet seen": [("3", get_time(190))], "late": [], "blocked": []}
    at = {"early": get_time(149), "not yet seen": get_time(170), "late": get_time(300), "blocked": get_time(170)}
    actual = recommender.recommend(histories, k=1, at=at, blocked={"blocked": ["2"]})
    assert actual["item"].to_list() == ["1", "2", "2", "1"] and actual["popular"].all()


def test_no_half_life_gives_all_time_counts(log, tmp_path):
    recommender = train_recommender("repeat_last", log, tmp_path, data__popularity_half_life=None)
    assert recommender.recommend([[]], k=2)["item"].to_list() == ["1", "2"]


def test_popularity_recipe_keeps_its_all_time_order_for_users_with_events(log, tmp_path):
    histories = {"known": ["3"], "unknown": ["other"], "new": []}
    assert train_recommender("popularity", log, tmp_path).recommend(histories, k=1)["item"].to_list() == ["1", "1", "2"]


def test_recent_popularity_halves_each_half_life():
    counts = pl.DataFrame({"item": [1, 1, 2, 2], "end": [0, 30, 10, 30], "count": [8, 1, 4, 2]})
    popularity = RecentPopularity.from_period_counts(counts, item_count=2, half_life_s=10)
    actual = list(popularity.iterate_scores(popularity.count_ended_periods(np.array([-1, 10, 29, 30]))))
    np.testing.assert_allclose(actual, [[0, 0, 0], [0, 4, 4], [0, 4, 4], [0, 2, 3]], atol=1e-5)


PAIRS = {"user": ["a", "a", "b"], "item": [3, 4, 5]}
PER_USER_FORMS = [
    {"a": ["3", "4"], "b": {5}},
    pd.Series({"a": [3, 4], "b": [5]}),
    pl.DataFrame(PAIRS),
    pd.DataFrame(PAIRS),
    pl.DataFrame({"user": ["a", "b"], "item": [[3, 4], [5]]}),
]


@pytest.mark.parametrize("allowed", PER_USER_FORMS)
def test_allowed_per_user(recommender, allowed):
    actual = recommender.recommend({"b": [], "a": ["4"]}, allowed=allowed)
    assert get_pairs(actual) == [("b", "5"), ("a", "4"), ("a", "3")]


@pytest.mark.parametrize("blocked", PER_USER_FORMS)
def test_blocked_per_user(recommender, blocked):
    actual = recommender.recommend({"a": ["4"], "b": ["4"], "c": ["4"]}, allowed=[3, 4, 5], blocked=blocked)
    assert sorted(get_pairs(actual)) == [("a", "5"), ("b", "3"), ("b", "4"), ("c", "3"), ("c", "4"), ("c", "5")]


@pytest.mark.parametrize(
    "blocked", [["1", "2"], pd.Series([1, 2]), pl.DataFrame({"sku": [1, 2]}), np.array([1.0, 2.0])]
)
def test_blocked_for_all_users(recommender, blocked):
    assert set(recommender.recommend([["1"], []], blocked=blocked)["item"]) == set(ITEMS[2:])


def test_user_absent_from_allowed_gets_no_rows_and_is_counted(recommender, capsys):
    assert get_pairs(recommender.recommend({"a": ["1"], "b": ["1"]}, allowed={"a": ["3"]})) == [("a", "3")]
    assert "1 users have no entry in `allowed`" in capsys.readouterr().err


def test_unknown_ids_in_lists_are_counted(recommender, capsys):
    recommender.recommend({"a": ["1"]}, allowed=["3", "x", "y", "x"], blocked={"a": ["z"], "b": []})
    errors = capsys.readouterr().err
    assert "2 unknown item ids in `allowed`" in errors and "1 unknown item ids in `blocked`" in errors
    assert "1 users in `blocked` that are not in the request" in errors


def test_per_user_lists_match_filtered_rankings_across_blocks(recommender, monkeypatch):
    monkeypatch.setattr("jaxrec.serving.restrictions._MAX_BLOCK_PAIRS", 1200)
    rng = np.random.default_rng(0)
    histories, allowed, blocked = ({user: rng.choice(ITEMS, size) for user in range(400)} for size in (1, 4, 2))
    pairs = get_pairs(recommender.recommend(histories))
    expected = [(user, item) for user, item in pairs if item in allowed[user] and item not in blocked[user]]
    assert get_pairs(recommender.recommend(histories, allowed=allowed, blocked=blocked)) == expected


def test_command_reads_per_user_and_shared_lists(run_recommend, tmp_path):
    (tmp_path / "allowed.csv").write_text("user_id,item_id\r\n7.0,3.0\r\n7.0,4\r\n8,2\r\n\r\n")
    (tmp_path / "blocked.txt").write_text("4.0\nother\n")
    flags = "--allowed", tmp_path / "allowed.csv", "--blocked", tmp_path / "blocked.txt"
    pairs, errors = run_recommend("7,1,2021-01-01\n8,1,2021-01-01\n9,1,2021-01-01\n", *flags)
    assert pairs == [("7", "3"), ("8", "2")] and "1 unknown item ids" in errors and "1 users have no entry" in errors


def test_list_file_with_pairs_and_no_header_is_rejected(recommender, tmp_path):
    (tmp_path / "blocked.csv").write_text("a,3\nb,4\n")
    with pytest.raises(JaxrecError, match="header user,item"):
        recommender.recommend([["1"]], blocked=tmp_path / "blocked.csv")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed": {"3": 10}}, "must be a list of item ids"),
        ({"blocked": [("a", "3")]}, "must contain item ids"),
        ({"blocked": pl.DataFrame({"shopper": ["a"], "item": ["3"]})}, "needs one user column"),
        ({"at": {"b": "2020-01-01"}}, "no time for the user 'a'"),
        ({"overrides": {"data.before": "2020-01-01"}}, "these histories have no times"),
        ({"overrides": {"data.popularity_half_life": 1}}, "part of the trained model"),
        ({"overrides": {"model.dim": 1}}, "part of the trained model"),
        ({"overrides": {"data.befor": "2020"}}, "Did you mean data.before"),
    ],
)
def test_invalid_options_name_their_cause(recommender, options, message):
    with pytest.raises(JaxrecError, match=message):
        recommender.recommend({"a": ["1"]}, **options)


def test_float_item_ids_match_integer_ids_unless_they_match_exactly(recommender):
    actual = recommender.recommend([[3.0], ["4.00"], [np.float32(3)], ["5.0"], [5]], k=1)
    assert actual["item"].to_list() == ["3", "4", "3", "5.0", "5"]


def test_float_item_ids_in_a_file_match_integer_ids(run_recommend):
    pairs, _ = run_recommend("a,3.0,2021-01-01\nb,5.0,2021-01-01\n", "--k", 1)
    assert pairs == [("a", "3"), ("b", "5.0")]


def test_float_user_keys_of_at_match_integer_users(recommender):
    assert recommender.recommend({7: HISTORY}, k=1, at={7.0: "2020-03-01"})["item"].to_list() == ["4"]


def test_exact_key_wins_over_a_normalized_key():
    assert KeyIndex(["1", "1.0", 2]).get_indices([1, 1.0, "2.0", "02"]).tolist() == [0, 1, 2, -1]


@pytest.mark.parametrize("value", ["007.0", "1e3", "1.5", 2.0**53, np.float32(2**24), float("nan")])
def test_ambiguous_ids_are_not_normalized(value):
    assert normalize_id(value) == str(value)


@pytest.fixture(scope="module")
def integer_run(log, tmp_path_factory):
    integer_log = log.filter(pl.col("item") != "5.0")
    return train_recommender("repeat_last", integer_log, tmp_path_factory.mktemp("integers")).run_directory.path


@pytest.mark.parametrize("dtype", [pl.Int64, pl.UInt32, pl.Float64, pl.String, pl.Categorical])
def test_frame_ids_are_returned_in_their_own_type(integer_run, dtype):
    frame = pl.DataFrame({"user": ["7", "8"], "item": ["3", "4"]}).cast(dtype)
    assert jaxrec.load(integer_run).recommend(frame, k=1).select("user", "item").equals(frame)


def test_integer_ids_in_lists_are_returned_as_integers(integer_run):
    assert get_pairs(jaxrec.load(integer_run).recommend({7: [np.int32(3)], 8: []}, k=1)) == [(7, 3), (8, 2)]


def test_parquet_output_has_the_id_types_of_the_input(integer_run, tmp_path):
    frame = pl.DataFrame({"user": [8, 7], "item": [3, 4]}, {"user": pl.UInt64, "item": pl.Int16})
    frame.write_parquet(tmp_path / "input.parquet")
    for name in "top.parquet", "top.csv":
        jaxrec.recommend_file(jaxrec.load(integer_run), tmp_path / "input.parquet", tmp_path / name, k=1)
    actual = pl.read_parquet(tmp_path / "top.parquet").select("user", "item")
    assert (
        actual.schema == frame.schema and actual.rows() == get_pairs(pl.read_csv(tmp_path / "top.csv")) == frame.rows()
    )


def test_item_ids_stay_text_if_one_in_the_catalog_is_not_an_integer(recommender, capsys):
    assert get_pairs(recommender.recommend({7: [3]}, k=1)) == [(7, "3")]
    assert "returned as text" in capsys.readouterr().err


def test_item_dtype_fixes_the_type_of_every_result(integer_run, recommender):
    assert jaxrec.load(integer_run, item_dtype=int).recommend([[]], k=1)["item"].to_list() == [2]
    assert jaxrec.load(integer_run, item_dtype=str).recommend([[3]], k=1)["item"].to_list() == ["3"]
    with pytest.raises(JaxrecError, match="can't represent the item id '5.0'"):
        jaxrec.load(recommender.run_directory.path, item_dtype=int)
