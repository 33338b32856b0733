"""Trend counts, pointers, the score function, and the counting baselines that use them."""

from collections import Counter

import jax
import numpy as np
import polars as pl
import pytest
from builders import create_dataset, create_random_dataset, create_tiny_config, create_untrained_predictor
from scipy.special import logsumexp

import jaxrec
from jaxrec.config.models import build_catalog, build_model
from jaxrec.data.sequences import EventSequences
from jaxrec.data.time_encoding import DAY_US
from jaxrec.inference.predictor import EXTRA_COLUMN_COUNT, Predictor
from jaxrec.models.scores import Pointers, Query, ScoreFunction
from jaxrec.models.trends import Trends


def count_events_in_windows(catalog, request_days):
    """Returns the counts for windows of 7 days, 45 days and all time, indexed by window, request and item."""
    trends = Trends.from_counts(catalog.period_counts, catalog.item_count, catalog.time_encoder)
    seconds = catalog.time_encoder.encode_seconds(np.array(request_days) * DAY_US)

    @jax.jit
    def compute_log_counts():
        bounds = trends.find_window_bounds(seconds, (7, 45))
        return trends.compute_log_counts(bounds, np.arange(catalog.item_count + 1))

    return np.expm1(compute_log_counts()).round()


def test_trends_count_training_events_strictly_before_the_request_time():
    dataset = create_random_dataset(users=200, items=20)
    _, event_indices = dataset.train.get_flat_indices()
    item_indices, days = dataset.train.item_indices[event_indices], dataset.train.timestamps_us[event_indices] // DAY_US
    request_days = [-5, 0, 1, 31, 32, 33, 64, 150, days.max(), days.max() + 1, 5000]
    actual = count_events_in_windows(build_catalog(create_tiny_config("trending"), dataset), request_days)
    for window_counts, window in zip(actual, (7, 45, 1000), strict=True):
        for counts, end_day in zip(window_counts, np.minimum(request_days, days.max() + 1), strict=True):
            is_in_window = (days < end_day) & (days >= end_day - window)
            assert counts.tolist() == np.bincount(item_indices[is_in_window], minlength=21).tolist()


def test_multi_day_periods_count_only_earlier_events(monkeypatch):
    dataset = create_random_dataset(users=200, items=20)
    exact = count_events_in_windows(build_catalog(create_tiny_config("trending"), dataset), range(210))[-1]
    monkeypatch.setattr("jaxrec.data.catalog._MAX_ITEM_PERIODS", 1000)
    catalog = build_catalog(create_tiny_config("trending"), dataset)
    coarse = count_events_in_windows(catalog, range(210))[-1]
    assert catalog.period_counts["end"].n_unique() <= 50
    assert (coarse <= exact).all() and (coarse[4:] >= exact[:-4]).all()


def test_time_unit_of_trends_is_fitted_to_all_training_events():
    dataset = create_dataset([(user, index % 7, index / 20) for user in range(3) for index in range(4000)])
    assert build_catalog(create_tiny_config("tempo"), dataset).time_encoder.unit_name == "day"


def test_duplicate_pointers_merge_to_their_logsumexp():
    item_indices, scores = np.array([[3, 0, 5, 3]]), np.array([[100.0, 9, -200, 101]], np.float32)
    merged = jax.jit(Pointers.merge_duplicates)(Pointers(item_indices, scores))
    actual = dict(zip(merged.items[0].tolist(), merged.scores[0].tolist(), strict=True))
    assert (actual[3], actual[5]) == pytest.approx((logsumexp([100, 101]), -200))


SEQUENCES = ["abab", "acd", "eeeeeee", "ddd", "a"]
ROWS = [(user, item, 100 * user + index) for user, items in enumerate(SEQUENCES) for index, item in enumerate(items)]
ROWS += [(9, "d", 0)]


def rank_with_baseline(recipe, history, request_day=0, **overrides):
    """Counts `ROWS`, and returns the five item ids from best to worst as one string."""
    dataset, config = create_dataset(ROWS).merge_splits(), create_tiny_config(recipe, **overrides)
    catalog = build_catalog(config, dataset)
    model = build_model(config, catalog)
    predictor = Predictor(model, model.count(dataset.train), catalog)
    timestamps_us, lengths = np.zeros(len(history), np.int64), np.array([len(history)])
    histories = EventSequences.from_lengths(catalog.get_item_indices(history), timestamps_us, lengths)
    queries = predictor.encode_queries(histories, np.array([request_day * DAY_US]))
    _, item_indices = predictor.find_top_k(predictor.create_user_chunks(queries, None), 5)
    return "".join(catalog.id_map.get_ids(item_indices[0]))


def test_repeat_last_ranks_the_last_item_and_then_by_popularity():
    assert "".join(item for item, _ in Counter(item for _, item, _ in ROWS).most_common()) == "edabc"
    assert rank_with_baseline("repeat_last", "ab") == "bedac"


def test_markov_ranks_its_stored_neighbors_by_transition_count():
    assert rank_with_baseline("markov", "ea") == "bceda"
    assert rank_with_baseline("markov", "ea", model__neighbours=1) == "bedac"


def test_item_neighbors_ranks_by_summed_cosine_similarity():
    assert rank_with_baseline("item_neighbours", "c") == "adebc"  # 1/sqrt(4) and 1/sqrt(5)
    assert rank_with_baseline("item_neighbours", "bc").startswith("a")


def test_trending_ranks_by_counts_before_the_request_time():
    assert rank_with_baseline("trending", "a", request_day=102) == "acbde"  # without the d of day 102, or any e
    assert rank_with_baseline("trending", "a", request_day=9000) == "aedbc"  # the window ends at the last event


@pytest.fixture(scope="module")
def untimed_tempo_run(tmp_path_factory):
    """Each user repeats three items, and no event has a timestamp."""
    rng, rows = np.random.default_rng(0), []
    for user in range(600):
        rows += [(user, item) for item in rng.choice(rng.choice(2000, 3), 12)]
    config = create_tiny_config("tempo", train__epochs=3, train__validate_every=3, loss__negatives=32)
    run_directory = tmp_path_factory.mktemp("untimed_tempo")
    return run_directory, jaxrec.train(config, run_directory, pl.DataFrame(rows, ["user", "item"], orient="row"))


@pytest.mark.xdist_group("untimed_tempo")
def test_tempo_learns_to_predict_repeats(untimed_tempo_run):
    _, results = untimed_tempo_run
    assert not results["test"]["protocol"]["exclude_seen"] and results["test"]["full"]["hr@5"] > 0.9


@pytest.mark.xdist_group("untimed_tempo")
def test_tempo_without_timestamps_ignores_the_request_time(untimed_tempo_run):
    run_directory, results = untimed_tempo_run
    assert results["target_time"] is None and not (run_directory / "trends.parquet").exists()
    recommender = jaxrec.load(run_directory)
    histories = [recommender.catalog.item_ids[:2].to_list()]
    assert recommender.recommend(histories).equals(recommender.recommend(histories, at="2030-01-01"))


def test_ranking_scores_match_training_scores():
    dataset = create_random_dataset(items=30)
    predictor = create_untrained_predictor(dataset, create_tiny_config("tempo"))
    histories = dataset.train[dataset.train.lengths > 3]
    queries = predictor.encode_queries(histories, histories.timestamps_us[histories.end_offsets - 1] + DAY_US)
    assert 16 < len(np.unique(queries.trend_bounds, axis=0)) < len(histories)  # some queries share their counts
    scores, item_indices = predictor.find_top_k(predictor.create_user_chunks(queries, None), 30)

    variables = {"params": predictor.params}
    score_function = predictor.model.apply(variables, predictor.buffers, method="create_score_function")
    training_queries = queries._replace(hidden=queries.hidden[:, :-EXTRA_COLUMN_COUNT])
    expected = jax.jit(ScoreFunction.score_pairs)(score_function, training_queries, item_indices[: len(histories)])
    np.testing.assert_allclose(scores[: len(histories)], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("exact_products")
def test_score_function_layouts_give_equal_scores():
    catalog = build_catalog(create_tiny_config("trending"), create_random_dataset(items=30))
    trends = Trends.from_counts(catalog.period_counts, catalog.item_count, catalog.time_encoder)
    vectors, bias, hidden, trend_weights = map(np.random.default_rng(0).random, [(31, 4), 31, (3, 4), (3, 2)])
    item_indices, target_indices = np.arange(5, 15), np.array([2, 7, 30])

    @jax.jit
    def compute_scores(score_function, query):
        query = query._replace(trend_bounds=trends.find_window_bounds(np.array([-(10**6), 0, 10**6]), (30,)))
        return (
            score_function.score_pairs(query, np.tile(np.append(item_indices, target_indices), (3, 1))),
            score_function.score_candidates(query, item_indices),
            score_function.score_range(query, 5, 10, target_indices),
        )

    pair_scores, candidate_scores, range_scores = compute_scores(
        ScoreFunction(vectors, bias, trends), Query(hidden, trend_weights)
    )
    np.testing.assert_allclose(candidate_scores, pair_scores[:, :10], rtol=1e-5)
    np.testing.assert_allclose(range_scores.T, pair_scores, rtol=1e-5)
