"""The `Metric` interface, the built-in metrics on lists, confidence intervals, and checkpoint selection."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from builders import create_tiny_config
from scipy import stats

import jaxrec
from jaxrec.config.evaluation import is_higher_better
from jaxrec.evaluation.metrics import compute_confidence_interval
from jaxrec.storage.run_directory import RunDirectory

EXAMPLE_PATH = Path(__file__).parents[1] / "configs" / "examples" / "metric.py"


@dataclass(frozen=True)
class ClippedRank(jaxrec.Metric):
    cutoffs = (50,)
    higher_is_better = False

    offset: float = 0.0

    def compute_values(self, ranking):
        return ranking.average_by_basket(np.minimum(ranking.ranks, ranking.cutoff)) + self.offset


class ListedHit(jaxrec.Metric):
    """HR@K, computed from the lists instead of the ranks."""

    cutoffs = (5, 20)
    needs_top_k = True
    value_range = (0.0, 1.0)

    def compute_values(self, ranking):
        is_listed = (ranking.top_item_indices[ranking.basket_indices] == ranking.target_item_indices[:, None]).any(1)
        return ranking.sum_by_basket(is_listed) > 0


def define_metric(function=lambda ranking: np.zeros(len(ranking.histories)), **attributes):
    return type("Custom", (jaxrec.Metric,), {"compute_values": lambda _, ranking: function(ranking)} | attributes)()


@pytest.fixture(scope="module")
def interactions():
    """Weekly timestamps give baskets of several items."""
    return jaxrec.generate_log(users=200, items=150).with_columns(pl.col("time").dt.truncate("1w"))


@pytest.fixture(scope="module")
def config():
    return create_tiny_config("markov", data__split="leave_one_out", eval__tied_events="basket")


@pytest.fixture(scope="module")
def shared_run(config, interactions, tmp_path_factory):
    run_path = tmp_path_factory.mktemp("metrics")
    jaxrec.train(config.with_components(ClippedRank(), ListedHit()), run_path, interactions)
    return RunDirectory(run_path)


@pytest.fixture
def run(shared_run, tmp_path):
    return RunDirectory(shutil.copytree(shared_run.path, tmp_path / "run"))


@pytest.fixture
def results(shared_run):
    return jaxrec.Results(shared_run.read_json("metrics.json"))


def test_lists_agree_with_ranks(results):
    test = results["test"]
    assert test["baskets"] < test["targets"]
    for metrics in test["full"], test["slices"]["target popularity"]["head"]["full"]:
        assert metrics["listed_hit@5"] < metrics["listed_hit@20"]
    assert [test["full"][f"listed_hit@{k}"] for k in (5, 20)] == [test["full"][f"hr@{k}"] for k in (5, 20)]


def test_novelty_and_average_popularity_match_recommend_lists(shared_run, results, interactions):
    basket_number = pl.col("time").rank("dense", descending=True).over("user")
    test_users = shared_run.read_rank_table("test")["user"].implode()
    histories = interactions.filter(basket_number > 1).filter(pl.col("user").is_in(test_users))
    items = shared_run.read_table("items.parquet")
    lists = jaxrec.load(shared_run.path).recommend(histories, k=10)
    counts = lists.join(items, on="item")["count"].to_numpy()
    novelty = -np.log2(np.maximum(counts, 1) / items["count"].sum())
    assert results["test"]["full"]["average_popularity@10"] == pytest.approx(counts.mean())
    assert results["test"]["full"]["novelty@10"] == pytest.approx(novelty.mean())
    assert results["test"]["coverage"]["full"]["coverage@10"] == lists["item"].n_unique() / len(items)


def test_validation_has_rank_metrics_but_no_list_metrics(results):
    assert results["test"]["full"].keys() - results["validation"]["full"].keys() == {
        "novelty@10",
        "average_popularity@10",
        "listed_hit@5",
        "listed_hit@20",
    }
    assert "clipped_rank@50" in results["validation"]["sampled"]


def test_rank_table_stores_values_that_ranks_do_not_determine(shared_run, results):
    baskets = shared_run.read_rank_table("test").unique("basket")
    column_names = [name for name in baskets.columns if "/" in name]
    assert set(column_names) == {f"full/{key}" for key in results["metrics"]} | {"sampled/clipped_rank@50"}
    for name in column_names:
        protocol, key = name.split("/")
        assert baskets[name].mean() == pytest.approx(results["test"][protocol][key])


def test_results_describe_stored_metrics(results):
    assert results["metrics"]["novelty@10"] == {"higher_is_better": True, "is_default": False}
    assert results["metrics"]["clipped_rank@50"] == {"higher_is_better": False, "is_default": True}


def test_results_display_custom_metric_with_interval(results):
    mean = results["test"]["sampled"]["clipped_rank@50"]
    low, high = results["test"]["intervals"]["sampled"]["clipped_rank@50"]
    assert 1 < low < mean < high
    assert f"clipped_rank@50</td><td>{mean:.4f}</td><td>{low:.3f}-{high:.3f}" in results._repr_html_()


def test_results_display_without_optional_records(results):
    for key in "validation", "timing", "metrics":
        del results[key]
    del results["test"]["sampled"], results["test"]["coverage"]
    results["test"]["full"]["ndcg@10"] = None
    assert "<td></td><td></td></tr>" in results._repr_html_()
    assert "100 negatives" not in results._repr_html_()


def test_list_metrics_are_null_outside_the_user_sample(run, monkeypatch):
    monkeypatch.setattr("jaxrec.evaluation.top_k_lists.MAX_USER_COUNT", 20)
    results = jaxrec.evaluate(run.path, {"eval.seed": 1})
    table = (run / "evaluations/seed=1").read_rank_table("test")
    assert table.drop_nulls("full/novelty@10")["user"].n_unique() == results["test"]["coverage"]["users"] == 20
    assert "fixed sample of 20 of" in results._repr_html_()


def test_evaluate_with_the_metrics_of_the_run_writes_nothing(run, results):
    assert jaxrec.evaluate(run.path, components=[ClippedRank(), ListedHit()])["test"] == results["test"]
    assert not run.has_file("evaluations")


def test_evaluate_skips_a_metric_that_is_not_supplied(run, results, cli):
    status, output, errors = cli("evaluate", "--workdir", run.path, "--json")
    assert status == 0 and "Skipping the run's metric ClippedRank" in errors
    assert json.loads(output)["test"]["full"].items() < results["test"]["full"].items()


def test_evaluate_overrides_a_field_of_a_metric(run, results):
    jaxrec.evaluate(run.path, {"components.ClippedRank.offset": 2}, components=[ClippedRank()])
    actual = (run / "evaluations/ClippedRank.offset=2.0").read_json("metrics.json")["test"]["full"]
    assert actual["clipped_rank@50"] == pytest.approx(results["test"]["full"]["clipped_rank@50"] + 2)


def test_evaluate_adds_the_metrics_of_a_config_file(run):
    metrics = jaxrec.get_config(EXAMPLE_PATH, {"components.HeadShare.head_fraction": 0.5}).components
    jaxrec.evaluate(run.path, components=metrics)
    evaluation = run / "evaluations/HeadShare.head_fraction=0.5,metrics=head_share+rbp"
    assert {"rbp@10", "rbp@20", "head_share@10"} <= evaluation.read_json("metrics.json")["test"]["full"].keys()
    saved_config = evaluation.read_config()
    assert saved_config["components"]["HeadShare"] == {"kind": "metric", "scope": "protocol"}
    assert saved_config["settings"]["components.HeadShare.head_fraction"] == 0.5


@pytest.mark.parametrize(("even_value", "expected"), [(3.0, 3.0), (np.nan, None)])
def test_nan_excludes_an_example(run, even_value, expected):
    metric = define_metric(lambda ranking: np.where(ranking.histories.lengths % 2, np.nan, even_value))
    results = jaxrec.evaluate(run.path, components=[metric])
    assert results["test"]["full"]["custom@10"] == expected
    assert "custom@10" in results._repr_html_()


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (define_metric(lambda ranking: ranking.ranks <= 10), "one value for each example"),
        (define_metric(lambda ranking: ranking.basket_sizes * np.inf), "infinite value"),
        (define_metric(value_range=(1, 2)), r"returned 0.0, outside value_range=\(1, 2\)"),
    ],
)
def test_invalid_metric_values_are_rejected(run, metric, message):
    with pytest.raises(jaxrec.JaxrecError, match=message):
        jaxrec.evaluate(run.path, components=[metric])


@pytest.mark.parametrize(
    ("metrics", "overrides", "message"),
    [
        ([], {"train.selection_metric": "ndgc@10"}, "can't be 'ndgc@10'.*hr, recall, ndcg, mrr, novelty"),
        ([], {"train.selection_metric": "ndcg"}, "Give NAME@K"),
        ([], {"train.selection_metric": "novelty@10", "train.select_by": "sampled"}, "Set train.select_by=full"),
        ([jaxrec.Metric()], {}, "must implement compute_values"),
        ([define_metric(name="ndcg")], {}, "which another metric has"),
        ([define_metric(name="mine@10")], {}, "name must be lowercase"),
        ([define_metric(cutoffs=10)], {}, "cutoffs must be a tuple"),
        ([define_metric(value_range=(1, 0))], {}, "value_range must be"),
    ],
)
def test_invalid_metric_config_is_rejected_before_training(config, interactions, metrics, overrides, message, tmp_path):
    with pytest.raises(jaxrec.JaxrecError, match=message):
        jaxrec.train(config.with_components(*metrics).override(overrides), tmp_path / "run", interactions)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("key", "expected"), [("mrr@7", True), ("novelty@10", True), ("average_popularity@5", False)])
def test_is_higher_better_follows_the_selection_metric(config, key, expected):
    assert is_higher_better(config.override({"train.selection_metric": key})) == expected


def test_custom_list_metric_selects_the_checkpoint(interactions_csv, tmp_path):
    metric = define_metric(
        lambda ranking: ranking.average_over_lists(ranking.training_counts), needs_top_k=True, higher_is_better=False
    )
    config = create_tiny_config("sasrec_softmax", data__path=interactions_csv, data__split="leave_one_out")
    config = config.with_components(metric).override({"train.selection_metric": "custom@10", "train.epochs": 3})
    results = jaxrec.train(config, tmp_path)
    history = RunDirectory(tmp_path).read_json("history.json")
    best_epoch = min(history, key=lambda epoch: epoch["validation"]["full"]["custom@10"])
    assert results["best_epoch"] == best_epoch["epoch"] != 3
    assert results["validation"]["full"] == pytest.approx(best_epoch["validation"]["full"], rel=1e-9)
    assert jaxrec.evaluate(tmp_path)["test"]["sampled"] == results["test"]["sampled"]  # without the metric's class


def test_interval_for_an_infinite_range_is_the_t_interval():
    values = np.random.default_rng(0).normal(50, 9, size=8)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert compute_confidence_interval(values, np.arange(8), (-math.inf, math.inf)) == pytest.approx(list(expected))
    assert compute_confidence_interval(values, np.zeros(8, int), (0, math.inf)) is None


def test_interval_scales_with_a_finite_range():
    values, user_indices = np.array([0.0, 0, 1, 0.5, 0]), np.arange(5)
    expected = 10 * np.array(compute_confidence_interval(values, user_indices)) - 5
    assert compute_confidence_interval(10 * values - 5, user_indices, (-5, 5)) == pytest.approx(expected)
