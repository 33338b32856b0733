"""Scoring another tool's lists on a run's test targets, and writing a run's split for that tool."""

import gzip
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from builders import create_interactions, create_tiny_config

import jaxrec
from jaxrec.common.hashing import hash_ids
from jaxrec.evaluation.metrics import ACCURACY_METRIC_KEYS
from jaxrec.reporting.list_ranking import rank_lists
from jaxrec.reporting.list_reader import read_lists
from jaxrec.storage.run_directory import RunDirectory

RELEASED_DIRECTORY = Path(__file__).parent / "released"
MONTH_S = 30 * 86_400
PROTOCOLS = {
    "leave_one_out": {"data.split": "leave_one_out", "eval.exclude_seen": True},
    "time_with_seen_items": {"eval.exclude_seen": False},
    "each_basket": {"eval.targets": "each", "eval.exclude_seen": True},
}


def read_ranks(directory):
    return RunDirectory(directory).read_rank_table("test")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def recommend_for_requests(workdir, split_directory, k=20, **options):
    """Queries the tested checkpoint as another tool would, from the files of `export_split` alone."""
    paths = jaxrec.export_split(workdir, split_directory, "parquet")
    requests, events = pl.read_parquet(paths["test_requests"]), pl.read_parquet(paths["test_histories"])
    user_events = events.partition_by("user", as_dict=True)
    histories = [
        user_events[request["user"],].head(request["history_length"]).select("item", "time").rows()
        for request in requests.iter_rows(named=True)
    ]
    lists = jaxrec.load(workdir, tested=True).recommend(histories, k, at=requests["time"].to_list(), **options)
    return requests[lists["user"]].select("user", "request", lists["rank"], lists["item"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run of a counting recipe for each protocol. The basket run has monthly timestamps, so events are tied."""
    directory = tmp_path_factory.mktemp("runs")
    for name, overrides in PROTOCOLS.items():
        log = create_interactions()
        if name == "each_basket":
            log = log.with_columns(pl.col("time") // MONTH_S * MONTH_S)
        jaxrec.train(create_tiny_config("markov", train__refit=False, **overrides), directory / name, log)
    return directory


@pytest.fixture(scope="module")
def run(runs):
    return runs / "leave_one_out"


@pytest.fixture(scope="module")
def lists(run, tmp_path_factory):
    return recommend_for_requests(run, tmp_path_factory.mktemp("split")).drop("request")


def assert_same_full_metrics(results, workdir):
    expected = RunDirectory(workdir).read_json("metrics.json")["test"]["full"]
    assert {key: results["test"]["full"][key] for key in ACCURACY_METRIC_KEYS} == {
        key: expected[key] for key in ACCURACY_METRIC_KEYS
    }


@pytest.mark.parametrize("name", PROTOCOLS)
def test_scoring_recommend_lists_reproduces_the_full_catalog_results(runs, tmp_path, name):
    results = jaxrec.score(
        runs / name, recommend_for_requests(runs / name, tmp_path / "split"), "tool", tmp_path / "out"
    )
    expected = RunDirectory(runs / name).read_json("metrics.json")["test"]
    assert results["test"]["full"] == expected["full"]
    assert results["test"]["intervals"]["full"] == expected["intervals"]["full"]
    expected_ranks = read_ranks(runs / name).select(pl.when(pl.col("full") <= 20).then("full"))["full"]
    assert read_ranks(tmp_path / "out")["full"].to_list() == expected_ranks.to_list()


def test_seen_items_are_removed_if_the_run_excludes_them(runs, tmp_path):
    run = runs / "each_basket"
    lists = recommend_for_requests(run, tmp_path / "split", k=150, exclude_seen=False)
    results = jaxrec.score(run, lists, "tool", tmp_path / "out")
    assert results["lists"]["seen_item_count"] > 0 and results["lists"]["length_counts"] == []
    assert results["test"]["users"] < results["test"]["baskets"] < results["test"]["targets"]
    assert read_ranks(tmp_path / "out")["full"].to_list() == read_ranks(run)["full"].to_list()


@pytest.mark.slow
def test_listed_cold_targets_are_misses(tmp_path):
    log = create_interactions()
    log = log.with_columns(
        item=pl.when(pl.col("time") > pl.col("time").quantile(0.99)).then(pl.lit("new")).otherwise("item")
    )
    expected = jaxrec.train(create_tiny_config("markov", train__refit=False), tmp_path / "run", log)["test"]
    lists = read_ranks(tmp_path / "run").select("user", rank=1, item="target")
    actual = jaxrec.score(tmp_path / "run", lists, "oracle", tmp_path / "out")
    is_hit = read_ranks(tmp_path / "run")["full"].is_not_null()
    assert expected["cold_share"] > 0 and actual["lists"]["unknown_item_count"] > 0
    assert read_ranks(tmp_path / "out")["full"].is_not_null().to_list() == is_hit.to_list()


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_released_run_scores_lists_and_shares_their_table(name, tmp_path):
    run = RELEASED_DIRECTORY / name
    results = jaxrec.score(run, recommend_for_requests(run, tmp_path / "split"), "tool", tmp_path / "out")
    assert_same_full_metrics(results, run)
    report = jaxrec.report(run, tmp_path / "out")
    assert "tool" in results._repr_html_() and len(report.tables) == 1 and "| tool |" in report.markdown()


def test_missing_user_is_a_counted_miss(run, tmp_path):
    targets = read_ranks(run).filter(~pl.col("repeated"))
    results = jaxrec.score(run, targets.head(30).select("user", rank=1, item="target"), "oracle", tmp_path)
    user_count = results["test"]["users"]
    assert results["test"]["full"]["hr@1"] == 30 / user_count
    assert results["lists"]["missing_request_count"] == user_count - 30
    assert f"{user_count - 30} of {user_count} test requests have no list" in jaxrec.report(tmp_path).markdown()


def test_report_leaves_blanks_and_compares_the_other_rows(run, lists, tmp_path):
    jaxrec.score(run, lists.filter(pl.col("rank") <= 5), "short", tmp_path / "short")
    jaxrec.score(run, lists.with_columns(rank=21 - pl.col("rank")), "reversed", tmp_path / "reversed")
    report = jaxrec.report(tmp_path, run, metrics=["ndcg@5", "ndcg@20", "ndcg@21"], times=True)
    table = report.frame()
    has_value = (
        table.filter(pl.col("mean").is_not_null()).group_by("model").agg(pl.format("{} {}", "protocol", "metric"))
    )
    columns = dict(has_value.iter_rows())
    assert columns["short"] == ["full ndcg@5"] and columns["reversed"] == ["full ndcg@5", "full ndcg@20"]
    assert len(columns["markov"]) == 6
    assert table.filter(metric="ndcg@20", protocol="full")["p_against_best"].is_null().to_list() == [False, True, True]
    best = table.filter(metric="ndcg@20", protocol="full", model="markov")["mean"].item()
    assert f"<b>{best:.4f}*</b>" in report._repr_html_()
    assert "nan" not in report.markdown() + report.latex() + report.csv().lower()
    assert {"cutoffs", "protocols", "cost"} <= report.plots().keys()


def test_seeds_of_one_tool_form_one_row(run, lists, tmp_path, cli):
    lists.write_csv(tmp_path / "lists.csv")
    for seed in 0, 1:
        flags = ["--input", tmp_path / "lists.csv", "--name", "markov", "--output", tmp_path / str(seed)]
        status, output, _ = cli("score", "--workdir", run, *flags, "--seed", seed)
        assert status == 0 and "full catalog" in output
    rows = jaxrec.report(run, tmp_path).frame().select("model", "seeds").unique(maintain_order=True).rows()
    assert rows == [("markov", 1), ("markov (scored lists)", 2)]


def test_each_target_needs_a_request_column(runs, lists, tmp_path):
    with pytest.raises(jaxrec.JaxrecError, match="Add the request column"):
        jaxrec.score(runs / "each_basket", lists, "tool", tmp_path)


def test_evaluation_directory_supplies_its_own_protocol(runs, tmp_path):
    run = shutil.copytree(runs / "each_basket", tmp_path / "run")
    jaxrec.evaluate(run, {"eval.targets": "last"})
    evaluation = run / "evaluations/targets=last"
    requests = pl.read_csv(jaxrec.export_split(evaluation, tmp_path / "split")["test_requests"])
    lists = requests.select("user", rank=1, item=pl.lit(pl.read_csv(tmp_path / "split/items.csv")["item"][0]))
    assert jaxrec.score(evaluation, lists, "tool", tmp_path / "out")["lists"]["missing_request_count"] == 0
    assert len(jaxrec.report(evaluation, tmp_path / "out").tables) == 1


def test_scoring_needs_no_model_and_does_not_import_jax(run, lists, tmp_path):
    copy = RunDirectory(shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints")))
    copy.write_json("config.json", copy.read_json("config.json") | {"model": "MyModel"})
    lists.write_csv(tmp_path / "lists.csv")
    program = "import sys, jaxrec; jaxrec.score('run', 'lists.csv', 'tool', 'out'); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0
    assert_same_full_metrics(RunDirectory(tmp_path / "out").read_json("metrics.json"), run)


def test_report_says_if_seen_items_could_not_be_removed(run, lists, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("log.parquet"))
    assert_same_full_metrics(jaxrec.score(copy, lists, "tool", tmp_path / "out"), run)
    assert "Seen items were not removed" in jaxrec.report(tmp_path / "out").markdown()
    results = jaxrec.score(copy, lists, "tool", tmp_path / "out", overrides={"data.path": run / "log.parquet"})
    assert results["lists"]["seen_item_count"] == 0


def rank_one_list(entries):
    """Ranks `(rank, item)` pairs over the items a to f, of which `f` is seen."""
    table = pl.DataFrame(entries, ["rank", "item"], orient="row").with_columns(user=pl.lit("u"))
    baskets, excluded_items = pl.DataFrame({"basket": 0, "user": "u"}), pl.DataFrame({"basket": 0, "item_index": 6})
    ranked = rank_lists(read_lists(table), baskets, pl.Series(list("abcdef")), excluded_items)
    return {"abcdef"[index - 1]: rank for _, index, rank in ranked.entries.iter_rows()}, ranked.summary


@pytest.mark.parametrize(
    ("entries", "expected", "counter"),
    [
        ([(1, "b"), (0, "a")], {"a": 1, "b": 2}, ("first_rank", 0)),
        ([(2, "a"), (7, "b")], {"a": 2, "b": 7}, ("gapped_list_count", 1)),
        ([(1, "a"), (2, "a"), (3, "b")], {"a": 1, "b": 3}, ("duplicate_item_count", 1)),
        ([(1, "a"), (1, "a"), (2, "b")], {"a": 1, "b": 2}, ("duplicate_item_count", 1)),
        ([(1, "x"), (2, "a"), (3, "b")], {"a": 1, "b": 2}, ("unknown_item_count", 1)),
        ([(1, "f"), (2, "a"), (3, "b")], {"a": 1, "b": 2}, ("seen_item_count", 1)),
        ([(1, "f"), (2, "a"), (3, None)], {"a": 1}, ("max_length", 1)),
    ],
)
def test_irregular_list_is_ranked_and_counted(entries, expected, counter):
    ranks, summary = rank_one_list(entries)
    name, count = counter
    assert ranks == expected and getattr(summary, name) == count


@pytest.mark.parametrize("items", ["abc", "cba"])
def test_tied_items_are_ordered_by_the_hash_of_their_ids(items):
    ranks, summary = rank_one_list([*((1, item) for item in items), (2, "d")])
    hash_order = ["abc"[index] for index in np.argsort(hash_ids(pl.Series(list("abc"))))]
    assert ranks == dict(zip([*hash_order, "d"], [1, 2, 3, 4], strict=True)) and summary.tied_list_count == 1


def test_ids_written_as_floats_or_escaped_formulas_are_matched():
    table = pl.DataFrame({"user": [1001.0, 1001.0, 5.0], "rank": [1, 2, 1], "item": ["7.0", "'=a", "7"]})
    baskets = pl.DataFrame({"basket": 0, "user": "1001"})
    ranked = rank_lists(read_lists(table), baskets, pl.Series(["007", "7", "=a"]), None)
    assert ranked.entries["item_index"].to_list() == [2, 3] and ranked.summary.ignored_list_count == 1


@pytest.mark.parametrize(
    "content",
    [
        b"user,rank,item\nu,1,007\n",
        b"\xef\xbb\xbfsep=;\r\nUser ID; Rank; Item ID\r\n u ;1.0;007\r\n;;\r\n",
        b",user_id,item_id,score,rank\n0,u,007,0.5,1\n\n",
        '"user"\t"rank"\t"item"\n"u"\t1\t"007"'.encode("utf-16"),
        gzip.compress(b"item|user|rank\n007|u|1\n", mtime=0),
    ],
    ids=["plain", "excel", "pandas", "utf16", "gzip"],
)
def test_read_lists_accepts_csv_variants(tmp_path, content):
    (tmp_path / "lists.csv").write_bytes(content)
    assert read_lists(tmp_path / "lists.csv").to_dicts() == [{"user": "u", "rank": 1, "item": "007"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,item,score\nu1,i1,0.5\n", "exactly one rank column"),
        ("u1,1,i1\n", "exactly one user column"),
        ("user,rank,item\n", "no row with an item"),
        ("", "can't be read"),
        ("user,rank,item\nu1,1,i1\nu1,0.5,i2\n", "the rank in data row 2 is '0.5'"),
        ("user,rank,item\nu1,,i1\n", "the rank in data row 1 is ''"),
        ("user,rank,item\n,1,i1\n", "has an item but no user"),
        ("user,rank,item\n1,1,i1\n", "No list belongs to a test request"),
        ("user,rank,item\nu1,1,1\n", "not in the run's catalog"),
        ("user,request,rank,item\nu1,0,1,i1\n", "requests count from 1"),
    ],
)
def test_invalid_lists_are_rejected_before_writing(run, tmp_path, content, message):
    (tmp_path / "lists.csv").write_text(content)
    with pytest.raises(jaxrec.JaxrecError, match=message):
        jaxrec.score(run, tmp_path / "lists.csv", "tool", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("output", [".", "run", "run/ranks", "run/evaluations/new", "lists.parquet", "other_seed"])
def test_score_rejects_an_output_that_has_other_files(run, lists, tmp_path, output):
    copy = shutil.copytree(run, tmp_path / "run")
    lists.write_parquet(tmp_path / "lists.parquet")
    jaxrec.score(copy, lists, "tool", tmp_path / "other_seed", seed=1)
    expected = read_files(tmp_path)
    with pytest.raises(jaxrec.JaxrecError, match="The output"):
        jaxrec.score(copy, tmp_path / "lists.parquet", "tool", tmp_path / output)
    assert read_files(tmp_path) == expected


def test_commands_that_need_a_model_reject_a_scored_directory(run, lists, tmp_path, cli):
    jaxrec.score(run, lists, "tool", tmp_path)
    expected = read_files(tmp_path)
    for command in ["split", "--output", tmp_path / "split"], ["train", "--config", "demo:popularity"]:
        status, _, errors = cli(*command, "--workdir", tmp_path)
        assert status == 1 and "scored lists" in errors
    for command in ["evaluate"], ["recommend", "--input", "log.csv", "--output", "top.csv"]:
        status, _, errors = cli(*command, "--workdir", tmp_path)
        assert status == 1 and "scored lists" in errors
    assert read_files(tmp_path) == expected


def assert_split_reads_back(run, directory, file_format="csv"):
    paths = jaxrec.export_split(run, directory / "split", file_format)
    settings = json.loads(paths["split"].read_text())["settings"]
    jaxrec.train(create_tiny_config("markov", **settings), directory / "given")
    columns = ["user", "target", "history_length", "basket", "repeated", "tied"]
    assert read_ranks(directory / "given").select(columns).equals(read_ranks(run).select(columns))


@pytest.mark.parametrize("name", PROTOCOLS)
def test_split_files_read_back_with_equal_targets(runs, tmp_path, name):
    assert_split_reads_back(runs / name, tmp_path)


@pytest.mark.slow
def test_split_without_times_keeps_its_baskets(tmp_path):
    log = create_interactions().select("user", "item", visit=pl.col("time") // MONTH_S)
    jaxrec.train(create_tiny_config("markov", data__order_column="visit"), tmp_path / "run", log)
    assert_split_reads_back(tmp_path / "run", tmp_path, "parquet")


def test_split_files_partition_the_log_and_histories_omit_the_targets(run, tmp_path):
    paths = jaxrec.export_split(run, tmp_path, "parquet")
    train, validation, test, histories = (
        pl.read_parquet(paths[name]) for name in ("train", "validation", "test", "test_histories")
    )
    events = pl.concat([train, validation, test]).with_columns(pl.col("time").dt.epoch("s"))
    assert sorted(events.rows()) == sorted(create_interactions().select("user", "item", "time").unique().rows())
    assert sorted(histories.rows()) == sorted(pl.concat([train, validation]).join(test, "user", how="semi").rows())


def test_split_from_a_config_equals_the_split_of_its_run(run, tmp_path, cli):
    flags = ["--config", "log", f"--config.data.path={run / 'log.parquet'}", "--config.data.split=leave_one_out"]
    assert cli("split", *flags, "--output", tmp_path / "from_config")[0] == 0
    assert cli("split", "--workdir", run, "--output", tmp_path / "from_run")[0] == 0
    for path in (tmp_path / "from_run").glob("*.csv"):
        assert path.read_bytes() == (tmp_path / "from_config" / path.name).read_bytes()


def test_split_rejects_replacing_its_input_or_a_runs_files(run, interactions_csv, tmp_path):
    data_path = shutil.copy(interactions_csv, tmp_path / "train.csv")
    with pytest.raises(jaxrec.JaxrecError, match="would replace the input"):
        jaxrec.export_split(jaxrec.get_config("log", {"data.path": data_path}), tmp_path)
    with pytest.raises(jaxrec.JaxrecError, match="would replace a file of the run"):
        jaxrec.export_split(run, run)


def test_split_of_a_run_rejects_other_settings(run, tmp_path):
    with pytest.raises(jaxrec.JaxrecError, match="data.split can't be changed"):
        jaxrec.export_split(run, tmp_path, overrides={"data.split": "time"})


@dataclass(frozen=True)
class LastEventsSplitter(jaxrec.Splitter):
    test_length: int = 1

    def split_events(self, sequences):
        user_indices, event_indices = sequences.get_flat_indices()
        distances = sequences.end_offsets[user_indices] - event_indices
        return jaxrec.SplitAssignment((distances <= self.test_length + 1).astype(int) + (distances <= self.test_length))


@pytest.mark.slow
def test_split_of_a_run_needs_its_custom_splitter(tmp_path):
    config = create_tiny_config("markov").with_components(LastEventsSplitter(test_length=2))
    jaxrec.train(config, tmp_path / "run", create_interactions())
    with pytest.raises(jaxrec.JaxrecError, match="uses the splitter LastEventsSplitter"):
        jaxrec.export_split(tmp_path / "run", tmp_path / "split")
    paths = jaxrec.export_split(tmp_path / "run", tmp_path / "split", components=[LastEventsSplitter()])
    assert len(pl.read_csv(paths["test_requests"])) == len(read_ranks(tmp_path / "run"))
