"""Basket targets, order columns, and logs whose row order is not the event order."""

import numpy as np
import polars as pl
import pytest
from builders import create_tiny_config, get_item_ids, split_with_config

import jaxrec
from jaxrec.config.data import uses_basket_targets
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.time_encoding import DAY_US
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.evaluation.metrics import BasketRanks
from jaxrec.evaluation.options import EvalConfig

CATEGORY_COUNT, CATEGORY_SIZE, BASKET_SIZE = 30, 6, 4
BASKETS = {"u": ["ab", "c", "de", "faf"], "short": ["a", "bcd"]}


def create_dataset(key_column, holds_out_baskets=True, **options):
    rows = [
        (user, item, index * DAY_US)
        for user, baskets in BASKETS.items()
        for index, basket in reversed(list(enumerate(baskets)))
        for item in basket
    ]
    interactions = Interactions(pl.DataFrame(rows, ["user", "item", key_column], orient="row"))
    return split_with_config(interactions, DataConfig(**{"split": "leave_one_out"} | options), holds_out_baskets)


def list_examples(examples):
    """Returns (history, target) pairs of item ids."""
    item_ids, histories = ["", *examples.dataset.item_ids], examples.histories
    offsets = zip(histories.start_offsets, histories.end_offsets, strict=True)
    history_ids = ["".join(item_ids[index] for index in histories.item_indices[start:end]) for start, end in offsets]
    return list(zip(history_ids, [item_ids[index] for index in examples.item_indices], strict=True))


@pytest.fixture(scope="module")
def independent_orders():
    """Each order has items of one random category, so earlier orders do not predict it."""
    rng = np.random.default_rng(0)
    rows = [
        (f"u{user}", f"i{category * CATEGORY_SIZE + offset}", 1_700_000_000 + int(day) * 86_400 + user)
        for user in range(1500)
        for day, category in zip(rng.choice(200, 4, replace=False), rng.integers(CATEGORY_COUNT, size=4), strict=True)
        for offset in rng.choice(CATEGORY_SIZE, BASKET_SIZE, replace=False)
    ]
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row")


@pytest.fixture(scope="module")
def basket_run(independent_orders, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("baskets")
    jaxrec.train(create_tiny_config("item_neighbours", train__refit=False), run_directory, independent_orders)
    return run_directory


@pytest.fixture(scope="module")
def split_results(basket_run):
    return jaxrec.evaluate(basket_run)["test"]


def test_full_metrics_of_a_basket_match_the_worked_example():
    means = BasketRanks("full", np.array([1.0, 3, 11]), np.zeros(3, int)).compute_means()
    assert (means["recall@10"], means["hr@10"], means["mrr@10"]) == pytest.approx((2 / 3, 1, 1))
    assert (means["ndcg@10"], means["ndcg@1"]) == pytest.approx((1.5 / 2.1309, 1), abs=1e-4)


def test_sampled_metrics_average_targets_within_each_basket():
    ranks = BasketRanks("sampled", np.array([1.0, 3, 11, 1]), np.array([0, 0, 0, 1]))
    assert ranks.compute_values("hr@10") == pytest.approx([2 / 3, 1])
    assert ranks.compute_values("ndcg@10") == pytest.approx([0.5, 1])


@pytest.mark.parametrize("key_column", ["time", "order"])
def test_leave_one_out_holds_out_the_last_two_baskets(key_column):
    dataset, config = create_dataset(key_column), EvalConfig(tied_events="basket")
    assert get_item_ids(dataset, dataset.train) == {"u": list("abc"), "short": list("abcd")}
    assert list_examples(EvaluationExamples(dataset, "validation", config)) == [("abc", "d"), ("abc", "e")]
    examples = EvaluationExamples(dataset, "test", config)
    assert list_examples(examples) == [("abcde", "f"), ("abcde", "a")]
    assert examples.is_repeat.tolist() == [False, True]


def test_time_split_predicts_each_basket_from_earlier_baskets():
    dataset = create_dataset("time", split="time", validation_from="1970-01-02", test_from="1970-01-03")
    examples = EvaluationExamples(dataset, "test", EvalConfig(tied_events="basket", targets="each"))
    assert list_examples(examples) == [("abc", "d"), ("abc", "e"), ("abcde", "f"), ("abcde", "a")]
    assert examples.basket_indices.tolist() == [0, 0, 1, 1]


def test_basket_targets_reject_a_split_that_divides_baskets():
    with pytest.raises(jaxrec.JaxrecError, match="keeps baskets whole"):
        EvaluationExamples(create_dataset("time", holds_out_baskets=False), "test", EvalConfig(tied_events="basket"))


def test_order_column_sorts_events_within_one_timestamp():
    rows = [("u", "c", DAY_US, 1), ("u", "b", 0, 9), ("u", "a", 0, 2), ("v", "a", 0, 0)]
    interactions = Interactions(pl.DataFrame(rows, ["user", "item", "time", "order"], orient="row"))
    dataset = split_with_config(interactions, DataConfig(split="leave_one_out"))
    assert get_item_ids(dataset, dataset.events)["u"] == list("abc")
    assert dataset.basket_starts.all()


@pytest.mark.parametrize(("split", "expected"), [("auto", True), ("time", True), ("leave_one_out", False)])
def test_auto_uses_baskets_unless_the_config_names_leave_one_out(split, expected):
    assert uses_basket_targets(jaxrec.get_config("log", {"data.split": split})) == expected


def test_default_protocol_is_at_chance_on_independent_orders(split_results):
    assert split_results["full"]["recall@10"] == pytest.approx(10 / (CATEGORY_COUNT * CATEGORY_SIZE), abs=0.03)
    assert split_results["targets"] == BASKET_SIZE * split_results["baskets"]
    assert split_results["tied_share"] == 0


def test_sequence_protocol_reports_its_tied_targets(basket_run):
    results = jaxrec.evaluate(basket_run, {"eval.tied_events": "sequence"})
    assert results["test"]["full"]["hr@10"] > 0.8
    assert "100.0% of targets are tied" in results._repr_html_()


@pytest.mark.slow
def test_sequence_protocol_prints_untied_targets_separately(independent_orders, tmp_path):
    is_odd_user = pl.col("time") % 2 == 1
    interactions = independent_orders.filter(~is_odd_user | pl.struct("user", "time").is_first_distinct())
    results = jaxrec.train(create_tiny_config("item_neighbours", data__split="leave_one_out"), tmp_path, interactions)
    slices = results["test"]["slices"]["ties"]
    assert results["test"]["tied_share"] == 0.5
    assert slices["untied"]["full"]["hr@10"] < 0.15 < 0.8 < slices["tied"]["full"]["hr@10"]
    assert f"untied targets only</td><td>{slices['untied']['full']['hr@10']:.4f}" in results._repr_html_()


def test_basket_metrics_match_recommend_lists(basket_run, split_results, independent_orders):
    rank_table = pl.read_parquet(basket_run / "ranks" / "test.parquet")
    is_last_basket = pl.col("time") == pl.col("time").max().over("user")
    lists = jaxrec.load(basket_run).recommend(independent_orders.filter(~is_last_basket), k=20)
    hits = rank_table.join(lists, left_on=["user", "target"], right_on=["user", "item"])
    assert split_results["full"]["hr@20"] == pytest.approx(hits["user"].n_unique() / split_results["users"])
    assert split_results["full"]["recall@20"] == pytest.approx(len(hits) / len(rank_table))


def test_report_repeats_the_basket_metrics_of_the_run(basket_run, split_results):
    table = jaxrec.report(basket_run, metrics=["hr@10", "recall@10", "ndcg@10", "mrr@10"]).frame()
    for protocol, metric, mean in table.select("protocol", "metric", "mean").rows():
        assert mean == pytest.approx(split_results[protocol][metric])


def test_audit_reports_the_leak_from_tied_targets(independent_orders):
    audit = jaxrec.audit(independent_orders)
    assert audit["figures"]["splits"]["time"]["tied_targets"] == 1
    assert "Nothing leaks" not in audit._repr_html_()


@pytest.mark.parametrize("overrides", [{"data.test_from": "90"}, {"data.test_from": "soon"}, {"data.test_from": 0.1}])
def test_audit_rejects_an_invalid_cutoff(independent_orders, overrides):
    with pytest.raises(jaxrec.JaxrecError, match="data.test_from"):
        jaxrec.audit(independent_orders, overrides)


@pytest.mark.parametrize("dtype", [pl.Int64, pl.String])
@pytest.mark.parametrize("descending", [False, True])
def test_log_without_times_that_is_sorted_by_item_is_rejected(dtype, descending, tmp_path):
    rng = np.random.default_rng(0)
    interactions = pl.DataFrame({"user": np.repeat(np.arange(40), 5), "item": rng.integers(1000, size=200)})
    interactions = interactions.cast({"item": dtype}).sort("user", "item", descending=descending)
    with pytest.raises(jaxrec.JaxrecError, match="sorted by item id.*data.ties=keep"):
        jaxrec.train(create_tiny_config("popularity"), tmp_path / "rejected", interactions)
    assert "sorted by item id" in jaxrec.audit(interactions)._repr_html_()
    results = jaxrec.train(create_tiny_config("popularity", data__ties="keep"), tmp_path / "kept", interactions)
    assert results["test"]["users"] == 40
