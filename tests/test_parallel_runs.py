"""Runs that train in one program, and the hyperparameters that may differ between them."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from builders import TINY, create_tiny_config, list_losses
from training_builders import assert_trees_close

import jaxrec
from jaxrec.parallel.memory import MemoryLimit
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import load_selected_params
from jaxrec.workflows.run_groups import get_program_key, is_traced_field

pytestmark = [pytest.mark.usefixtures("exact_products"), pytest.mark.xdist_group("parallel_runs")]

VARIANTS = {
    "": {},
    "other": {"train.learning_rate": 0.004, "model.dropout": 0.2, "train.weight_decay": 1e-3, "loss.weight": 2},
    "short": {"train.epochs": 9, "train.patience": 1, "train.learning_rate": 1e-12},  # never improves
    "diverging": {"train.learning_rate": 1e30},
}
RUN_NAMES = ["sasrec_softmax/seed0", "sasrec_softmax/seed1", "sasrec_softmax-other/seed0", "sasrec_softmax-short/seed0"]


@pytest.fixture(scope="module")
def overrides(interactions_csv):
    settings = {"model.blocks": 0, "data.path": str(interactions_csv), "data.split": "leave_one_out"}
    return TINY | settings | {"train.weight_decay": 1e-5, "train.averaging": 0.2, "train.epochs": 3}


@pytest.fixture(scope="module")
def grids(overrides):
    return [
        jaxrec.Sweep(["log"], ["sasrec_softmax"], VARIANTS, [0], overrides),
        jaxrec.Sweep(["log"], ["sasrec_softmax"], seeds=[1], overrides=overrides),
    ]


@pytest.fixture(scope="module")
def sweeps(grids, tmp_path_factory):
    """The directory and the result of the same sweep, by `parallel_runs`."""
    with jax.default_matmul_precision("highest"):
        paths = {count: tmp_path_factory.mktemp("sweep") for count in (1, 5)}
        return {count: (path / "log", jaxrec.sweep(grids, path, parallel_runs=count)) for count, path in paths.items()}


def assert_runs_close(actual_path, expected_path):
    np.testing.assert_allclose(list_losses(actual_path), list_losses(expected_path), rtol=1e-4)
    actual, expected = (load_selected_params(RunDirectory(path)) for path in (actual_path, expected_path))
    assert_trees_close(actual["item_table"], expected["item_table"], atol=1e-4)


def read_parallel_run_count(run_path):
    return RunDirectory(run_path).read_json("metrics.json")["timing"]["parallel_runs"]


@pytest.mark.parametrize("name", RUN_NAMES)
def test_run_in_a_group_matches_its_solo_run(sweeps, name):
    assert_runs_close(sweeps[5][0] / name, sweeps[1][0] / name)


def test_each_run_of_a_group_stops_by_its_own_rule(sweeps):
    assert [len(list_losses(sweeps[5][0] / name)) for name in RUN_NAMES] == [3, 3, 3, 2]


def test_runs_of_a_group_differ_from_each_other(sweeps):
    assert len({tuple(list_losses(sweeps[5][0] / name)) for name in RUN_NAMES}) == len(RUN_NAMES)


def test_results_record_the_number_of_parallel_runs(sweeps):
    assert [read_parallel_run_count(sweeps[count][0] / RUN_NAMES[0]) for count in (1, 5)] == [1, 5]


def test_divergence_ends_only_its_own_run(sweeps):
    path, result = sweeps[5]
    assert list(result.failed) == [path / "sasrec_softmax-diverging/seed0"]
    assert "NaN or infinite" in result.failed[path / "sasrec_softmax-diverging/seed0"]
    assert len(result.finished) == len(RUN_NAMES)


@pytest.mark.parametrize("module", ["jaxrec.workflows.run_groups", "jaxrec.workflows.fit", "jaxrec.training.run_group"])
def test_memory_bounds_the_size_of_a_group(module, overrides, sweeps, tmp_path, monkeypatch):
    monkeypatch.setattr(f"{module}.get_memory_limit", lambda: MemoryLimit(1, ""))
    grid = jaxrec.Sweep(["log"], ["sasrec_softmax"], seeds=[0, 1], overrides=overrides)
    assert list(map(read_parallel_run_count, jaxrec.sweep(grid, tmp_path, parallel_runs=2).finished)) == [1, 1]
    assert_runs_close(tmp_path / "log" / RUN_NAMES[1], sweeps[1][0] / RUN_NAMES[1])


def test_runs_at_different_steps_resume_together(overrides, sweeps, tmp_path):
    jaxrec.sweep(
        jaxrec.Sweep(["log"], ["sasrec_softmax"], seeds=[0], overrides=overrides), tmp_path, {"train.epochs": 1}
    )
    (tmp_path / "log" / RUN_NAMES[0] / "metrics.json").unlink()
    grid = jaxrec.Sweep(["log"], ["sasrec_softmax"], seeds=[0, 1], overrides=overrides)
    assert list(map(read_parallel_run_count, jaxrec.sweep(grid, tmp_path, parallel_runs=2).finished)) == [2, 2]
    for name in RUN_NAMES[:2]:
        assert_runs_close(tmp_path / "log" / name, sweeps[1][0] / name)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tempo", "temproxrec", "sasrec", "gsasrec"])
def test_recipe_in_a_group_matches_its_solo_run(recipe, interactions_csv, tmp_path):
    overrides = TINY | {"model.blocks": 1, "data.path": str(interactions_csv), "loss.negatives": 16}
    grid = jaxrec.Sweep(["log"], [recipe], seeds=[0, 1], overrides=overrides)
    group_path = jaxrec.sweep(grid, tmp_path / "group", parallel_runs=2).finished[1]
    (solo_path,) = jaxrec.sweep(grid, tmp_path / "solo", seeds=[1]).finished
    assert read_parallel_run_count(group_path) == 2
    for name in "", "refit":
        np.testing.assert_allclose(list_losses(group_path / name), list_losses(solo_path / name), rtol=1e-4)


@pytest.mark.slow
def test_trials_of_a_group_share_their_shape(overrides, tmp_path):
    pytest.importorskip("optuna")
    space = {"train.learning_rate": (1e-4, 1e-2), "model.dropout": (0.1, 0.6), "model.dim": [8, 16, 24, 32]}
    overrides = {name: value for name, value in overrides.items() if name != "model.dim"}
    jaxrec.tune("log:sasrec_softmax", tmp_path, trials=3, space=space, overrides=overrides, parallel_runs=3)
    runs = [RunDirectory(tmp_path / f"sasrec_softmax/trial{index}") for index in range(3)]
    settings = [run.read_config()["settings"] for run in runs]
    assert [len({values[name] for values in settings}) for name in space] == [3, 3, 1]
    assert [run.read_json("chosen.json")["parallel_runs"] for run in runs] == [3, 3, 3]


@dataclass(frozen=True)
class Penalty(jaxrec.Loss):
    exponent: float = 2.0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((f"train.{name}", True) for name in ("learning_rate", "weight_decay", "decoupled_decay")),
        *((f"contrastive.{name}", True) for name in ("weight", "window", "temperature")),
        ("loss.weight", True),
        ("model.dropout", True),
        ("components.Penalty.weight", True),
        ("components.Penalty.exponent", False),
        ("model.dim", False),
        ("train.batch_size", False),
    ],
)
def test_traced_fields_are_inputs_of_the_step(name, expected):
    config = create_tiny_config("temproxrec", train__weight_decay=1e-5, train__decoupled_decay=0.1)
    assert is_traced_field(config.with_components(Penalty()), name) == expected


def test_zero_weight_decay_has_its_own_program():
    keys = [get_program_key(create_tiny_config("sasrec", train__weight_decay=decay)) for decay in (0, 1e-5, 1e-4)]
    assert keys[0] != keys[1] == keys[2]


def test_group_size_below_one_is_rejected(grids, tmp_path):
    with pytest.raises(jaxrec.JaxrecError, match="parallel_runs must be at least 1"):
        jaxrec.sweep(grids, tmp_path, parallel_runs=0)
