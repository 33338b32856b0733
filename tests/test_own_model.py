"""Runs the example of docs/how-to/custom-model.md unedited, through the command line."""

import contextlib
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from jaxrec.main import main

PAGE_PATH = Path(__file__).parents[1] / "docs" / "how-to" / "custom-model.md"


@dataclass(frozen=True)
class TrainedRun:
    config_path: Path
    run_directory: Path
    test_results: dict


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom_model")
    config_path, run_directory = directory / "custom_model.py", directory / "run"
    config_path.write_text(re.search(r"```python\n(.*?)```", PAGE_PATH.read_text(), re.DOTALL)[1])
    override_flags = ["--config.model.decay=0.5", "--config.train.epochs=3"]
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert main([f"--config={config_path}", f"--workdir={run_directory}", *override_flags, "--json"]) == 0
    return TrainedRun(config_path, run_directory, json.loads(stdout.getvalue())["test"])


def test_custom_model_outperforms_popularity(trained_run):
    results = trained_run.test_results
    assert results["full"]["ndcg@10"] > 2 * results["popularity"]["full"]["ndcg@10"]


def test_evaluate_without_config_file_requests_it(trained_run, cli):
    _, _, stderr = cli("evaluate", "--workdir", trained_run.run_directory)
    assert "Give the config file that defines it" in stderr


def test_evaluate_with_config_file_reproduces_test_results(trained_run, cli):
    _, stdout, _ = cli(
        "evaluate", "--workdir", trained_run.run_directory, "--config", trained_run.config_path, "--json"
    )
    assert json.loads(stdout)["test"] == trained_run.test_results


def test_report_includes_custom_model_without_config_file(trained_run, cli):
    _, stdout, _ = cli("report", trained_run.run_directory.parent)
    assert f"{trained_run.test_results['full']['ndcg@10']:.4f}" in stdout
