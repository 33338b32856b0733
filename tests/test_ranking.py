"""Metrics, negatives, and ranks and top-k lists compared with a full sort."""

from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest
from builders import (
    create_dataset,
    create_random_dataset,
    create_tiny_config,
    create_untrained_predictor,
    shuffle_catalog,
)
from hypothesis import given
from hypothesis import strategies as st

from jaxrec.common.errors import JaxrecError
from jaxrec.data.sequences import EventSequences, SeenItems
from jaxrec.data.time_encoding import DAY_US
from jaxrec.evaluation.example_blocks import BlockCache, prepare_example_users
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.evaluation.metrics import BasketRanks, compute_confidence_interval
from jaxrec.evaluation.negatives import sample_popular_negatives, sample_uniform_negatives
from jaxrec.evaluation.options import EvalConfig
from jaxrec.evaluation.ranking import rank_blocks, rank_by_counts, rank_targets
from jaxrec.inference.predictor import Predictor
from jaxrec.parallel.chunks import ChunkSizes


def create_seen_items(histories, item_count):
    item_indices = np.array([item for history in histories for item in history], np.int32)
    lengths = np.array([len(history) for history in histories])
    return SeenItems(EventSequences.from_lengths(item_indices, np.zeros_like(item_indices), lengths), item_count)


def replace_params(predictor, params):
    return Predictor(predictor.model, params, predictor.catalog)


def create_test_examples(dataset, **options):
    return EvaluationExamples(dataset, "test", EvalConfig(**options))


def rank_with_top_k(predictor, examples, k):
    return rank_blocks(predictor, examples, BlockCache(examples).iterate_blocks(predictor), k)


def compute_means(ranks):
    return BasketRanks("full", ranks, np.arange(len(ranks))).compute_means()


def test_metrics_match_hand_computed_values():
    metrics = compute_means(np.array([1.0, 3, 11]))
    assert metrics["hr@10"] == metrics["recall@10"] == pytest.approx(2 / 3)
    assert (metrics["ndcg@10"], metrics["mrr@10"], metrics["hr@1"]) == pytest.approx((0.5, 4 / 9, 1 / 3))
    assert metrics["hr@20"] == 1


def test_miss_has_zero_gain():
    assert compute_means(np.array([np.inf]))["ndcg@20"] == 0


@pytest.mark.parametrize("targets_per_user", [1, 5])
def test_confidence_interval_has_nominal_coverage_for_few_users(targets_per_user):
    rng, users = np.random.default_rng(0), np.repeat(np.arange(40), targets_per_user)
    intervals = np.array(
        [compute_confidence_interval((rng.random(40) < 0.1)[users].astype(float), users) for _ in range(1000)]
    )
    assert 0.9 < np.mean((intervals[:, 0] <= 0.1) & (intervals[:, 1] >= 0.1)) < 0.995


def test_negatives_are_all_unseen_items_when_exactly_100_exist():
    seen, user = create_seen_items([[1, 2, 3, 4, 5]], 105), np.array([0])
    assert sorted(sample_uniform_negatives(seen, user, 100, 0)[0]) == list(range(6, 106))
    assert sorted(sample_popular_negatives(seen, user, 100, 0, np.arange(106) ** 3)[0]) == list(range(6, 106))


@given(st.lists(st.lists(st.integers(1, 30), max_size=60), min_size=1, max_size=6), st.integers(1, 35))
def test_negatives_are_distinct_unseen_and_independent_of_other_users(histories, negative_count):
    seen, users = create_seen_items(histories, 30), np.arange(len(histories))
    for sample in sample_uniform_negatives, lambda *args: sample_popular_negatives(*args, np.arange(31)):
        negatives = sample(seen, users, negative_count, 7)
        for history, row in zip(histories, negatives, strict=True):
            sampled = row[row > 0].tolist()
            assert len(set(sampled)) == len(sampled) == min(negative_count, 30 - len(set(history)))
            assert set(sampled) <= set(range(1, 31)) - set(history)
        assert np.array_equal(sample(seen, users[-1:], negative_count, 7), negatives[-1:])


def test_uniform_negatives_are_uniform_over_pairs():
    seen, users = create_seen_items([[2]] * 4000, 6), np.arange(4000)
    pair_counts = Counter(map(tuple, np.sort(sample_uniform_negatives(seen, users, 2, 0))))
    assert list(pair_counts.values()) == pytest.approx([400] * 10, rel=0.15)


def test_popular_negatives_are_proportional_to_event_counts():
    seen, users = create_seen_items([[2]] * 4000, 6), np.arange(4000)
    negatives = sample_popular_negatives(seen, users, 1, 0, np.array([0, 1, 50, 3, 0, 6, 0]))
    assert np.bincount(negatives[:, 0], minlength=7) / 4000 == pytest.approx([0, 0.1, 0, 0.3, 0, 0.6, 0], abs=0.025)


@pytest.mark.parametrize(("split", "seed"), [("validation", 1), ("test", 0)])
def test_negatives_and_fingerprint_depend_on_seed_and_split(split, seed):
    dataset = create_random_dataset()
    baseline = EvaluationExamples(dataset, "validation", EvalConfig(seed=0))
    other = EvaluationExamples(dataset, split, EvalConfig(seed=seed))
    assert not np.array_equal(baseline.negatives["sampled"], other.negatives["sampled"])
    assert baseline.describe_protocol()["fingerprint"] != other.describe_protocol()["fingerprint"]


def test_validation_negatives_exclude_test_targets():
    dataset = create_random_dataset()
    negatives = EvaluationExamples(dataset, "validation", EvalConfig()).negatives["sampled"]
    assert not (negatives == create_test_examples(dataset).item_indices[:, None]).any()


def sort_catalog(predictor, examples):
    """Yields, for each target, the catalog sorted by descending score, with and without the excluded items."""
    histories = predictor.filter_unknown_items(examples.histories)
    queries = predictor.encode_queries(histories, examples.request_times)
    scores = queries.hidden.astype(np.float64) @ predictor.compute_item_vectors().T
    tie_break_ranks = predictor.catalog.id_map.tie_break_ranks
    for row, start, end in zip(scores, histories.start_offsets, histories.end_offsets, strict=True):
        ranking = sorted(range(1, len(row)), key=lambda item: (-row[item], tie_break_ranks[item]))
        excluded = set(histories.item_indices[start:end]) if examples.exclude_seen else set()
        yield ranking, [item for item in ranking if item not in excluded]


@pytest.mark.parametrize("is_in_hash_order", [True, False])
@pytest.mark.parametrize(
    ("recipe", "exclude_seen", "split"),
    [("sasrec", True, "leave_one_out"), ("popularity", False, "leave_one_out"), ("popularity", True, "time")],
)
def test_chunked_ranks_and_top_k_match_a_full_sort(recipe, exclude_seen, split, is_in_hash_order, monkeypatch):
    monkeypatch.setattr("jaxrec.inference.predictor.get_chunk_sizes", lambda: ChunkSizes(36, 1, 3, 48))
    for module in "user_chunks", "scoring":
        monkeypatch.setattr(f"jaxrec.inference.{module}.MAX_ONLINE_USER_COUNT", 2)
    monkeypatch.setattr("jaxrec.evaluation.examples._BLOCK_EVENT_COUNT", 4096)
    dataset = create_random_dataset(items=200, split=split)
    dataset = dataset if is_in_hash_order else shuffle_catalog(dataset)
    predictor = create_untrained_predictor(dataset, create_tiny_config(recipe))
    if recipe == "popularity":  # counts have many ties
        predictor = replace_params(predictor, predictor.model.count(dataset.train))
    examples = create_test_examples(dataset, exclude_seen=exclude_seen, popular=True, negatives=20, targets="each")
    ranks, top_items = rank_with_top_k(predictor, examples, k=2)

    for index, (ranking, recommended) in enumerate(sort_catalog(predictor, examples)):
        target = examples.item_indices[index]
        rankings = {
            protocol: [item for item in ranking if item == target or item in negatives[index]]
            for protocol, negatives in examples.negatives.items()
        }
        for protocol, items in (rankings | {"full": recommended}).items():
            assert ranks[protocol][index] == (items.index(target) + 1 if target in items else np.inf)
        assert top_items[examples.basket_indices[index]].tolist() == recommended[:2]
    assert np.isinf(ranks["full"]).any() == exclude_seen
    np.testing.assert_equal(rank_targets(predictor, examples, target_time=True), ranks)
    if recipe == "popularity":
        catalog = predictor.catalog
        np.testing.assert_equal(rank_by_counts(catalog.event_counts, examples, catalog.tie_break_order), ranks)


def test_top_k_has_one_zero_padded_list_per_basket():
    rows = [("u", "a", 0), ("u", "b", 1), ("u", "c", 2), ("u", "d", 2), ("v", "c", 0), ("v", "c", 1), ("v", "d", 1)]
    dataset = create_dataset(rows, ties="keep")
    split_lengths = np.array([dataset.events.lengths - 2, [0, 0], [2, 2]])
    dataset = replace(dataset, split_lengths=split_lengths)
    predictor = create_untrained_predictor(dataset, create_tiny_config("popularity"))
    examples = create_test_examples(dataset, tied_events="basket", exclude_seen=True)
    ranks, top_items = rank_with_top_k(predictor, examples, k=6)
    assert len(ranks["full"]) == 4 and top_items.shape == (2, 6)
    list_lengths = dict(zip(dataset.user_ids, np.argmin(top_items > 0, axis=1), strict=True))
    assert list_lengths == {"u": 2, "v": 3}


def test_query_does_not_depend_on_packing():
    dataset = create_random_dataset(users=20)
    predictor = create_untrained_predictor(dataset, create_tiny_config("temproxrec"))
    examples = create_test_examples(dataset)

    def encode(selection):
        return predictor.encode_queries(examples.histories[selection], examples.request_times[selection]).hidden

    expected = [encode(slice(index, index + 1))[0] for index in range(len(examples))]
    np.testing.assert_allclose(encode(slice(None)), expected, atol=1e-4)


def test_model_with_constant_scores_is_at_chance():
    dataset = create_random_dataset(users=1500, items=400, longest=8)
    predictor = create_untrained_predictor(dataset, create_tiny_config("sasrec"))
    table = predictor.params["item_table"]
    predictor = replace_params(predictor, predictor.params | {"item_table": np.broadcast_to(table[1], table.shape)})
    ranks = rank_targets(predictor, create_test_examples(dataset), target_time=True)
    assert compute_means(ranks["sampled"])["hr@10"] == pytest.approx(10 / 101, abs=0.03)
    assert compute_means(ranks["full"])["hr@20"] == pytest.approx(20 / 400, abs=0.02)


@pytest.mark.parametrize(
    ("name", "value"), [("item_table", np.nan), ("item_table", np.inf), ("position_table", np.nan)]
)
def test_non_finite_score_is_rejected(name, value):
    dataset = create_random_dataset()
    predictor = create_untrained_predictor(dataset, create_tiny_config("sasrec"))
    params = jax.tree.map(np.array, predictor.params)
    params[name][-1, 0] = value
    with pytest.raises(JaxrecError, match="NaN or infinite"):
        rank_targets(replace_params(predictor, params), create_test_examples(dataset), target_time=True)


@pytest.mark.parametrize("recipe", ["temproxrec", "tempo", "hstu"])
def test_queries_depend_on_target_timestamp_only_with_target_time(recipe):
    dataset = create_random_dataset()
    timestamps_us = dataset.events.timestamps_us.copy()
    timestamps_us[dataset.events.end_offsets[dataset.split_lengths[2] > 0] - 1] += 9 * DAY_US
    delayed_dataset = replace(dataset, events=replace(dataset.events, timestamps_us=timestamps_us))
    predictor = create_untrained_predictor(dataset, create_tiny_config(recipe))

    def encode(data, target_time):
        users = prepare_example_users(predictor, create_test_examples(data), slice(None), target_time)
        return [call.queries for call in predictor.encode_users(users).calls]

    for target_time in False, True:
        original, delayed = encode(dataset, target_time), encode(delayed_dataset, target_time)
        assert jax.tree.all(jax.tree.map(np.array_equal, original, delayed)) != target_time


@pytest.mark.parametrize(("repeat_count", "expected"), [(5, True), (6, False)])
def test_seen_items_are_excluded_unless_over_5_percent_repeat(repeat_count, expected):
    rows = [(user, item) for user in "ab" for item in [*range(100 - repeat_count), *[0] * repeat_count, 200, 201]]
    assert create_test_examples(create_dataset(rows, ties="keep")).exclude_seen == expected


def test_one_bot_does_not_disable_exclusion_of_seen_items():
    rows = [(str(user), (7 * user + 3 * index) % 11) for user in range(40) for index in range(5)] + [("bot", 0)] * 900
    assert create_test_examples(create_dataset(rows)).exclude_seen


def test_user_sample_applies_only_to_validation():
    dataset = create_random_dataset()
    sample = EvaluationExamples(dataset, "validation", EvalConfig(validation_users=10))
    user_count = len(EvaluationExamples(dataset, "validation", EvalConfig()))
    assert (len(sample), sample.eligible_user_count) == (10, user_count)
    assert len(create_test_examples(dataset, validation_users=10)) == user_count


def test_user_sample_keeps_its_negatives_and_changes_the_fingerprint():
    dataset = create_random_dataset()
    sample = EvaluationExamples(dataset, "validation", EvalConfig(validation_users=10))
    all_users = EvaluationExamples(dataset, "validation", EvalConfig())
    is_sampled = np.isin(all_users.user_indices, sample.user_indices)
    assert np.array_equal(sample.negatives["sampled"], all_users.negatives["sampled"][is_sampled])
    assert sample.describe_protocol()["fingerprint"] != all_users.describe_protocol()["fingerprint"]
