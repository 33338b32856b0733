"""Reports on three seeds of three recipes. Two models are trained, and the other runs are edited copies."""

import io
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from builders import create_tiny_config
from scipy import stats

import jaxrec
from jaxrec.evaluation.metrics import BasketRanks
from jaxrec.reporting.significance import (
    apply_holm_correction,
    compute_bootstrap_interval,
    compute_corrected_p_values,
    compute_paired_p_values,
)
from jaxrec.storage.run_directory import RunDirectory

NAME_WITH_MARKUP = r"=<script>&_%$\input{x}|=[1] λ"
RELEASED_DIRECTORY = Path(__file__).parent / "released"
PAIRS = [(0, 1), (0, 2), (1, 2)]


def train_run(recipe, data_path, workdir, **overrides):
    config = create_tiny_config(recipe, **{"data.path": data_path, "data.split": "leave_one_out"} | overrides)
    jaxrec.train(config, workdir)
    return workdir


def copy_run(source, destination, settings=None, metrics=None, components=None, **rank_columns):
    """Copies a run, and replaces entries of its settings and metrics, its components, and columns of its ranks."""
    run = RunDirectory(shutil.copytree(source, destination, ignore=shutil.ignore_patterns("checkpoints")))
    saved_config = run.read_json("config.json")
    saved_config["settings"] |= settings or {}
    run.write_json("config.json", saved_config | ({"components": components} if components else {}))
    run.write_json("metrics.json", run.read_json("metrics.json") | (metrics or {}))
    run.write_table("ranks/test.parquet", run.read_rank_table("test").with_columns(**rank_columns))
    return destination


def get_row_names(*runs):
    return jaxrec.report(*runs).frame()["model"].unique(maintain_order=True).to_list()


@pytest.fixture(scope="module")
def counting_run(interactions_csv, tmp_path_factory):
    return train_run("popularity", interactions_csv, tmp_path_factory.mktemp("popularity"))


@pytest.fixture(scope="module")
def neural_run(interactions_csv, tmp_path_factory):
    return train_run("temproxrec", interactions_csv, tmp_path_factory.mktemp("temproxrec"))


@pytest.fixture(scope="module")
def grid(counting_run, tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("grid"), np.random.default_rng(0)
    target_count = len(RunDirectory(counting_run).read_rank_table("test"))
    for recipe, max_rank in ("first", 20), ("second", 22), ("third", 30):
        for seed in range(3):
            ranks = pl.Series(rng.integers(1, max_rank, target_count))
            copy_run(counting_run, directory / recipe / str(seed), {"recipe": recipe}, {"seed": seed}, full=ranks)
    return directory


@pytest.fixture(scope="module")
def user_values():
    values = np.random.default_rng(0).choice([0, 0.3, 0.5, 1], (3, 400), p=[0.7, 0.1, 0.1, 0.1])
    return values + np.array([[0], [0.02], [0.1]])


def test_paired_p_values_match_scipy(user_values):
    expected = np.array([stats.ttest_rel(user_values[first], user_values[second]).pvalue for first, second in PAIRS])
    pair_indices = np.triu_indices(3, 1)
    assert compute_paired_p_values(user_values)[pair_indices] == pytest.approx(expected)
    assert compute_corrected_p_values(user_values).T[pair_indices] == pytest.approx(apply_holm_correction(expected))


def test_holm_correction_is_monotonic():
    assert apply_holm_correction(np.array([0.01, 0.04, 0.03])) == pytest.approx([0.03, 0.06, 0.06])


def test_bootstrap_interval_matches_scipy(user_values):
    differences = user_values[2] - user_values[0]
    expected = stats.bootstrap([differences], np.mean, method="percentile", random_state=0).confidence_interval
    assert compute_bootstrap_interval(differences) == pytest.approx(tuple(expected), abs=0.004)


def test_table_statistics_match_the_stored_ranks(grid):
    table = jaxrec.report(grid, metrics=["NDCG@7"]).frame().filter(protocol="full").sort("mean", descending=True)
    values = np.array(
        [
            [
                BasketRanks.from_table(RunDirectory(run).read_rank_table("test"), "full").compute_values("ndcg@7")
                for run in (grid / name).iterdir()
            ]
            for name in table["model"]
        ]
    )
    assert table["mean"].to_list() == pytest.approx(values.mean(axis=(1, 2)))
    assert table["std"].to_list() == pytest.approx(values.mean(axis=2).std(axis=1, ddof=1))
    assert table["gain"][0] == pytest.approx(values[0].mean() / values[1].mean() - 1)
    user_means = values.mean(axis=1)
    p_values = np.array([stats.ttest_rel(user_means[first], user_means[second]).pvalue for first, second in PAIRS])
    assert table["p_against_best"][1:].to_list() == pytest.approx(apply_holm_correction(p_values)[:2])


def test_table_emphasizes_the_best_and_the_runner_up(grid):
    report = jaxrec.report(grid, metrics=["ndcg@7"])
    best, runner_up, _ = report.frame().filter(protocol="full")["mean"].sort(descending=True)
    assert f"**{best:.4f} ± " in report.markdown() and f"<u>{runner_up:.4f} ± " in report.markdown()
    assert "not variation over seeds" in report.latex()


def test_row_name_says_whether_the_model_had_the_request_time(neural_run, tmp_path):
    other_run = copy_run(neural_run, tmp_path / "run", metrics={"target_time": False})
    expected = ["temproxrec (with request timestamp)", "temproxrec (without request timestamp)"]
    assert get_row_names(neural_run, other_run) == expected


def test_run_compared_with_itself_has_no_difference(counting_run):
    report = jaxrec.report(counting_run, counting_run)
    table = report.frame()
    assert set(table["seeds"]) == set(table["p_against_best"].drop_nulls()) == {1}
    assert set(table["difference_low"].drop_nulls()) == set(table["difference_high"].drop_nulls()) == {0}
    assert "*" not in report.tables[0].render_html()


@pytest.mark.parametrize("truncated_recipe", [None, "worse", "better"])
def test_report_marks_truncated_runs_and_omits_stars(counting_run, tmp_path, truncated_recipe):
    for recipe, rank in ("worse", 50), ("better", 1):
        metrics = {"epochs": 9, "best_epoch": 9 if recipe == truncated_recipe else 5}
        copy_run(counting_run, tmp_path / recipe, {"recipe": recipe}, metrics, full=rank)
    report = jaxrec.report(tmp_path)
    html = report.tables[0].render_html()
    assert ("1.0000*" in html) == (truncated_recipe is None)
    assert (f"{truncated_recipe} †" in html and "best epoch" in html) == (truncated_recipe is not None)
    assert set(report.frame().filter("truncated")["model"]) == {truncated_recipe} - {None}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"data.split": "time"}, "data differs (data.split is time, not leave_one_out)"),
        ({"eval.seed": 1}, "protocol differs (eval.seed is 1, not 0)"),
    ],
)
def test_other_data_or_protocol_gets_its_own_table(counting_run, interactions_csv, tmp_path, overrides, expected):
    other_run = train_run("popularity", interactions_csv, tmp_path, **overrides)
    assert expected in jaxrec.report(counting_run, other_run).tables[1].caption


@pytest.mark.parametrize(
    ("name", "old", "new"), [("model.dim", 16, 99), ("data.max_len", 12, 5), ("eval.validation_users", 50_000, 10)]
)
def test_other_model_setting_gets_its_own_row(counting_run, tmp_path, name, old, new):
    other_run = copy_run(counting_run, tmp_path / "run", {name: new}, {"seed": 1})
    assert get_row_names(counting_run, other_run) == [f"popularity ({name}={old})", f"popularity ({name}={new})"]


def test_earlier_format_shares_a_row_with_a_new_run(counting_run, tmp_path):
    old_run = RunDirectory(copy_run(counting_run, tmp_path / "run", metrics={"seed": 1}))
    saved_config, released_config = (
        old_run.read_config(),
        RunDirectory(RELEASED_DIRECTORY / "format2").read_json("config.json"),
    )
    settings = {name: value for name, value in saved_config["settings"].items() if name in released_config["settings"]}
    old_run.write_json("config.json", {"format": 2, "model": saved_config["model"], "settings": settings})
    assert {"model.embed_mask_as", "data.popularity_half_life"} <= set(old_run.read_config()["pinned"])
    assert jaxrec.report(counting_run, old_run.path).frame()["seeds"].unique().to_list() == [2]


def test_model_components_and_their_fields_separate_rows(counting_run, tmp_path):
    for weight in 0.1, 0.2:
        components = {"Margin": {"kind": "loss", "scope": "model"}}
        settings = {"components.Margin.weight": weight, "components.Margin.power": 2}
        copy_run(counting_run, tmp_path / str(weight), settings, {"seed": 1}, components)
    assert get_row_names(counting_run, tmp_path) == [
        "popularity (components=none)",
        "popularity (components=Margin, components.Margin.weight=0.1)",
        "popularity (components=Margin, components.Margin.weight=0.2)",
    ]


def test_metric_component_does_not_separate_rows(counting_run, tmp_path):
    components = {"Diversity": {"kind": "metric", "scope": "protocol"}}
    other_run = copy_run(counting_run, tmp_path / "run", {"components.Diversity.power": 2}, {"seed": 1}, components)
    assert get_row_names(counting_run, other_run) == ["popularity"]


@pytest.fixture
def stored_metric_runs(counting_run, tmp_path):
    """Two runs have a metric `cost@5` on every second user, for which lower is better. A third run lacks it."""
    target_count, rng = len(RunDirectory(counting_run).read_rank_table("test")), np.random.default_rng(0)
    values = {"expensive": rng.normal(3, size=target_count), "cheap": rng.normal(2, size=target_count)}
    for recipe, run_values in values.items():
        run_values[::2] = np.nan
        metrics = {"metrics": {"cost@5": {"higher_is_better": False, "is_default": True}}}
        columns = {"full/cost@5": pl.Series(run_values, nan_to_null=True)}
        copy_run(counting_run, tmp_path / recipe, {"recipe": recipe}, metrics, **columns)
    return [counting_run, tmp_path / "expensive", tmp_path / "cheap"], values


def test_stored_metric_is_compared_in_its_direction_on_its_sample(stored_metric_runs):
    runs, values = stored_metric_runs
    report = jaxrec.report(*runs, metrics=["cost@5"])
    table, expensive, cheap = report.frame(), values["expensive"][1::2], values["cheap"][1::2]
    assert table["mean"].to_list() == [None, pytest.approx(expensive.mean()), pytest.approx(cheap.mean())]
    assert table["p_against_best"].to_list() == [None, pytest.approx(stats.ttest_rel(expensive, cheap).pvalue), None]
    assert f"<b>{cheap.mean():.4f}*</b>" in report._repr_html_()


def test_default_stored_metric_is_shown_unless_metrics_are_given(stored_metric_runs, cli):
    runs, _ = stored_metric_runs
    assert set(jaxrec.report(*runs).frame()["metric"]) == {"hr@10", "ndcg@10", "cost@5"}
    assert "COST@5" in cli("report", *runs)[1]
    assert "COST@5" not in cli("report", *runs, "--metrics", "hr@10,ndcg@10")[1]


def test_novelty_in_a_report_matches_the_results(counting_run):
    expected = RunDirectory(counting_run).read_json("metrics.json")["test"]["full"]["novelty@10"]
    assert jaxrec.report(counting_run, metrics=["novelty@10"]).frame()["mean"].to_list() == [pytest.approx(expected)]


def test_unknown_metric_error_lists_the_stored_metrics(counting_run):
    with pytest.raises(jaxrec.JaxrecError, match="no metric 'novelty@3'.*novelty@10"):
        jaxrec.report(counting_run, metrics=["novelty@3"])


@pytest.fixture(scope="module")
def report_with_markup(counting_run, neural_run, tmp_path_factory):
    run = copy_run(neural_run, tmp_path_factory.mktemp("markup") / "run", {"recipe": NAME_WITH_MARKUP})
    return jaxrec.report(counting_run, run)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.path, self.tags, self.texts = path, [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def page(report_with_markup, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    report_with_markup.save(path)
    return ParsedPage(path)


def test_page_escapes_names_and_has_no_external_resources(page):
    assert any(text.startswith(f"{NAME_WITH_MARKUP} (with request timestamp)") for text in page.texts)
    assert not {"script", "link"} & {tag for tag, _ in page.tags}


def test_page_has_the_audit_and_a_pdf_for_each_embedded_plot(page):
    images = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    pdf_paths = page.path.with_name("report-plots").glob("*.pdf")
    plots = {path.stem.removeprefix("1-") for path in pdf_paths if path.read_bytes().startswith(b"%PDF")}
    assert len(images) == len(plots) and all(image.startswith("data:") for image in images)
    assert {"learning", "cutoffs", "protocols", "cost", "slices-history-length", "attention-2", "similarity"} <= plots
    assert "Tied times" in page.texts


def test_text_formats_escape_names(report_with_markup):
    assert pl.read_csv(io.StringIO(report_with_markup.csv()))["model"][-1].startswith("'=")
    assert "<script>" not in report_with_markup.markdown() + report_with_markup._repr_html_()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_and_fits_the_page(report_with_markup, tmp_path):
    report_with_markup.save(tmp_path / "table.tex")
    preamble = r"\documentclass{article}\usepackage{booktabs}\textwidth=17cm"
    (tmp_path / "paper.tex").write_text(preamble + r"\begin{document}\input{table}\end{document}")
    command = ["pdflatex", "-halt-on-error", "paper"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, input="", text=True)
    assert process.returncode == 0 and "Overfull" not in process.stdout, process.stdout


def test_probes_measure_attention_relative_to_uniform(neural_run):
    probes = RunDirectory(neural_run).read_json("probes.json")
    assert [name.split()[-1] for name in probes["attention"]] == ["day", "position", "gap", "offset"]
    assert all(0.5 < np.median(curve["y"]) < 1.5 for curve in probes["attention"].values())
    assert len(probes["similarity"]["x"]) > 5 and max(map(abs, probes["similarity"]["y"])) <= 1
