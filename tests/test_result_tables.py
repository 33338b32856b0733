"""The generated tables in the manual, and the import of runs into the result files."""

import json
import shutil
from collections import Counter

import pytest

import jaxrec
from benchmarks import import_runs
from benchmarks.render_tables import PAGES, REGION_PATTERN, TABLES, load_accuracy_rows, render_page, select_cells
from benchmarks.result_files import ACCURACY_FIELDS, RESULTS_DIRECTORY, get_row_key, read_rows

METRIC_FIELDS = [name for name in ACCURACY_FIELDS if name.endswith(("_hr", "_recall", "_ndcg"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_regions_are_up_to_date(page):
    text = page.read_text(encoding="utf-8")
    assert text == render_page(text, load_accuracy_rows()), "Run `python -m benchmarks.render_tables`."


def test_render_page_replaces_only_region_content():
    text = "before\n<!-- generated: sasrec -->\nstale\n<!-- end generated -->\nafter\n"
    rendered = render_page(text, load_accuracy_rows())
    assert rendered.startswith("before\n") and rendered.endswith("\nafter\n")
    assert "stale" not in rendered and "| Games | `sasrec` |" in rendered


def test_each_table_appears_once():
    actual = [match[2] for page in PAGES for match in REGION_PATTERN.finditer(page.read_text(encoding="utf-8"))]
    timings = [f"timings/{path.stem}" for path in RESULTS_DIRECTORY.glob("timings/*.csv")]
    assert sorted(actual) == sorted([*TABLES, *timings, "headline_accuracy", "headline_speed"])


def test_each_figure_appears_in_at_most_one_cell():
    rows = load_accuracy_rows()
    cell_counts = Counter(
        (get_row_key(row), row["source"], column.field_name)
        for table in TABLES.values()
        for line in select_cells(table, rows)
        for row, column in zip(line, table.columns, strict=True)
        if row and column.field_name in METRIC_FIELDS
    )
    assert [cell for cell, count in cell_counts.items() if count > 1] == []


def test_accuracy_rows_have_unique_keys():
    keys = [get_row_key(row) for row in read_rows(RESULTS_DIRECTORY / "accuracy.csv")]
    assert len(keys) == len(set(keys))


@pytest.fixture(scope="module")
def trending_run(interactions_csv, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("trending")
    overrides = {"data.path": interactions_csv, "train.refit": False}
    jaxrec.train(jaxrec.get_config("log:trending", overrides), run_directory)
    return run_directory


def copy_run(source, destination, seed=0, ndcg=0.1, fingerprint="a"):
    """Copies a run, and sets its seed, full-catalog test NDCG@10 and data fingerprint in metrics.json."""
    path = shutil.copytree(source, destination) / "metrics.json"
    results = json.loads(path.read_text())
    results["seed"], results["test"]["full"]["ndcg@10"], results["data"]["fingerprint"] = seed, ndcg, fingerprint
    path.write_text(json.dumps(results))


def import_rows(runs_directory, output_path):
    import_runs.main([str(runs_directory), "--study=s", "--data=d", "--hardware=h", f"--output={output_path}"])
    return read_rows(output_path)


@pytest.mark.slow
def test_import_adds_rows_with_and_without_request_timestamp(trending_run, tmp_path):
    test = json.loads((trending_run / "metrics.json").read_text())["test"]
    rows = import_rows(trending_run, tmp_path / "out.csv")
    assert {(row["model"], row["inputs"]): row["full_ndcg"] for row in rows} == {
        ("trending", "request timestamp"): f"{test['full']['ndcg@10']:.4f}",
        ("trending", "timestamps"): f"{test['without_target_time']['full']['ndcg@10']:.4f}",
    }


def test_import_adds_the_popularity_baseline_of_a_run(trending_run, tmp_path):
    path = shutil.copytree(trending_run, tmp_path / "run") / "metrics.json"
    results = json.loads(path.read_text())
    results["test"]["popularity"] = {
        "sampled": results["test"]["sampled"],
        "full": results["test"]["full"] | {"ndcg@10": 0.25},
    }
    path.write_text(json.dumps(results))
    row = import_rows(path.parent, tmp_path / "out.csv")[-1]
    assert (row["model"], row["inputs"], row["full_ndcg"]) == ("popularity", "items", "0.2500")


def test_import_replaces_a_row_with_the_mean_over_seeds(trending_run, tmp_path):
    copy_run(trending_run, tmp_path / "runs" / "seed0", seed=0, ndcg=0.1)
    row_count = len(import_rows(tmp_path / "runs", tmp_path / "out.csv"))
    copy_run(trending_run, tmp_path / "runs" / "seed1", seed=1, ndcg=0.3)
    rows = import_rows(tmp_path / "runs", tmp_path / "out.csv")
    assert len(rows) == row_count
    assert (rows[0]["seed_count"], rows[0]["full_ndcg"], rows[0]["full_ndcg_std"]) == ("2", "0.2000", "0.1414")


@pytest.mark.parametrize(("changes", "message"), [({}, "seeds"), ({"seed": 1, "fingerprint": "b"}, "fingerprints")])
def test_import_rejects_runs_that_cannot_be_averaged(trending_run, tmp_path, changes, message):
    copy_run(trending_run, tmp_path / "first")
    copy_run(trending_run, tmp_path / "second", **changes)
    with pytest.raises(ValueError, match=message):
        import_runs.create_rows([tmp_path], study="s", data="d", hardware="h")


def test_import_rejects_a_directory_without_completed_runs(tmp_path):
    with pytest.raises(ValueError, match="No metrics.json"):
        import_runs.create_rows([tmp_path], study="s", data="d", hardware="h")
