"""`sweep`: resuming, failed runs, and the overrides of counting baselines."""

import signal
import time

import pytest
from builders import TINY

import jaxrec
from jaxrec.storage.run_directory import RunDirectory

CUSTOM_COMPONENTS = """
from dataclasses import dataclass
import jaxrec

@dataclass(frozen=True)
class Penalty(jaxrec.Loss):
    weight: float = 0.5

@dataclass(frozen=True)
class Cost(jaxrec.Metric):
    scale: float = 1.0

    def compute_values(self, ranking):
        return self.scale * ranking.basket_sizes

def get_config(recipe):
    return jaxrec.get_config(f"log:{recipe}").with_components(Penalty(), Cost())
"""


@pytest.fixture(scope="module")
def overrides(interactions_csv):
    return TINY | {"model.blocks": 1, "data.path": str(interactions_csv), "data.split": "leave_one_out"}


@pytest.mark.slow
def test_killed_sweep_resumes_to_the_same_table(overrides, tmp_path, spawn, cli):
    sweep_file, complete_path, killed_path = tmp_path / "grid.py", tmp_path / "complete", tmp_path / "killed"
    arguments = f"['log'], ['popularity', 'sasrec_softmax'], seeds=[0, 1], overrides={overrides}"
    sweep_file.write_text(f"from jaxrec import Sweep\ndef get_sweep():\n    return Sweep({arguments})\n")
    result = jaxrec.sweep(sweep_file, complete_path)
    assert len(result.finished) == 4 and not result.failed

    process = spawn("sweep", "--config", sweep_file, "--workdir", killed_path)
    while not list(killed_path.glob("log/sasrec_softmax/seed1/checkpoints/*")) and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    status, output, errors = cli("sweep", "--config", sweep_file, "--workdir", killed_path)
    assert status == 0 and errors.count("has finished") == 3 and "Gain over the runner-up" in output
    assert jaxrec.report(killed_path).csv() == jaxrec.report(complete_path).csv()


def test_failed_run_does_not_stop_the_others(overrides, tmp_path):
    variants = {"broken": {"data.min_user_events": 999}, "v0.5": {"eval.seed": 1}}
    result = jaxrec.sweep(jaxrec.Sweep(["log"], ["popularity"], variants, [0], overrides), tmp_path)
    assert result.finished == [tmp_path / "log/popularity-v0.5/seed0"]
    assert "No event is left" in result.failed[tmp_path / "log/popularity-broken/seed0"]


def test_counting_baseline_ignores_only_the_fields_of_training_components(overrides, tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM_COMPONENTS)
    variant = {"components.Penalty.weight": 0.9, "components.Absent.weight": 0.9, "components.Cost.scale": 2}
    grid = jaxrec.Sweep([str(tmp_path / "custom.py")], ["popularity"], {"": variant}, [0], overrides)
    (run_path,) = jaxrec.sweep(grid, tmp_path / "grid").finished
    settings = RunDirectory(run_path).read_config()["settings"]
    assert (settings["components.Penalty.weight"], settings["components.Cost.scale"]) == (0.5, 2)
