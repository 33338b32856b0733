"""`tune`: resuming and pruning, the search space, `best.py`, and the fingerprint of a study."""

import datetime
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from builders import create_frame, create_tiny_flags

import jaxrec
from jaxrec.common.fields import flatten_fields
from jaxrec.workflows.evaluate import RunEvaluator
from jaxrec.workflows.train import Run

optuna = pytest.importorskip("optuna")
SPACE = {"train.learning_rate": [1e-3, 1e-2]}
CUSTOM_MODEL = """
import jaxrec

class Custom(jaxrec.Model):
    widths: tuple[int, ...] = (8,)

def get_config():
    return jaxrec.get_config("demo:sasrec_softmax").with_model(Custom(), "custom")
"""
CUSTOM_COMPONENTS = """
from dataclasses import dataclass
import jaxrec

@dataclass(frozen=True)
class Penalty(jaxrec.Loss):
    weight: float = 0.5

@dataclass(frozen=True)
class Cost(jaxrec.Metric):
    higher_is_better = False
    scale: float = 1.0

    def compute_values(self, ranking):
        return self.scale * ranking.basket_sizes

def get_config():
    return jaxrec.get_config("demo:sasrec_softmax").with_components(Penalty(), Cost())
"""


@pytest.fixture
def trial_configs(monkeypatch):
    """Replaces training, and collects each trial's config. A later trial scores higher."""
    configs = []

    def record_trials(trials, trial_configs, directories):
        configs.extend(trial_configs)
        return list(range(len(configs) - len(trials) + 1, len(configs) + 1))

    monkeypatch.setattr("jaxrec.workflows.trials._train_trials", record_trials)
    return configs


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("data.since", datetime.date(2001, 2, 3), "2001-02-03"),
        ("data.since", datetime.datetime(2001, 2, 3, 4, 5), "2001-02-03 04:05:00"),
        ("data.since", np.datetime64("2001-02-03"), "2001-02-03"),
        ("train.epochs", np.int64(3), 3),
        ("model.dropout", np.float32(0.25), 0.25),
        ("eval.popular", np.True_, True),
        ("data.null_values", (np.str_("?"),), ("?",)),
    ],
)
def test_best_config_loads_with_override(name, value, expected, trial_configs, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrec.workflows.tune.load_run_dataset", lambda config: SimpleNamespace(fingerprint=""))
    jaxrec.tune("demo", tmp_path, trials=1, space=SPACE, overrides={name: value})
    assert flatten_fields(jaxrec.get_config(tmp_path / "best.py"))[name] == expected


@pytest.mark.parametrize("path_type", [str, Path])
def test_best_config_has_absolute_negatives_path(path_type, trial_configs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jaxrec.tune("demo", "study", trials=1, space=SPACE, overrides={"eval.negatives_path": path_type("negatives.csv")})
    assert jaxrec.get_config("study/best.py").eval.negatives_path == str(tmp_path / "negatives.csv")


def test_tuple_choices_resume_and_load(trial_configs, tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM_MODEL)
    for trial_count in 2, 3:
        space = {"model.widths": [(8,), (8, 4)]}
        jaxrec.tune(tmp_path / "custom.py", tmp_path / "study", trials=trial_count, space=space)
    assert len(trial_configs) == 3 and trial_configs[0].model.widths == (8,)
    assert jaxrec.get_config(tmp_path / "study" / "best.py").model.widths == trial_configs[-1].model.widths


@pytest.mark.parametrize("values", [np.array([0.1, 0.2]), (0.1, 0.2, 0.3), [], 0.1, (0.2, 0.1)])
def test_invalid_space_is_rejected(values, tmp_path):
    with pytest.raises(jaxrec.JaxrecError, match="for model.dropout must be"):
        jaxrec.tune("demo", tmp_path, space={"model.dropout": values})


@pytest.fixture
def resume_released_study(tmp_path):
    """Creates the stored state of a study that 0.2.0 began, and returns a function that resumes it."""
    released_directory = Path(__file__).parent / "released"
    (trial_directory := tmp_path / "sasrec_softmax" / "trial0").mkdir(parents=True)
    for name in "config.json", "data.json":
        (trial_directory / name).write_bytes((released_directory / "format2" / name).read_bytes())
    study = optuna.create_study(
        storage=f"sqlite:///{tmp_path}/study.db", study_name="sasrec_softmax", direction="maximize"
    )
    study.set_user_attr("search", "de642c194a7f02d5")  # what 0.2.0 stores for the arguments below
    create_frame([range(user, user + 6) for user in range(10)]).write_csv(tmp_path / "log.csv")

    def resume(overrides):
        overrides = {"data.path": tmp_path / "log.csv", "train.epochs": 1} | overrides
        jaxrec.tune("log:sasrec_softmax", tmp_path, trials=1, space=SPACE, overrides=overrides)

    return resume


def test_released_study_resumes_with_pinned_settings(resume_released_study, trial_configs):
    resume_released_study({})
    assert (trial_configs[0].eval.tied_events, trial_configs[0].data.null_values) == ("sequence", ())


def test_released_study_rejects_another_protocol(resume_released_study, trial_configs):
    with pytest.raises(jaxrec.JaxrecError, match="another config"):
        resume_released_study({"eval.tied_events": "basket"})


@pytest.fixture
def components_file(tmp_path):
    (tmp_path / "components.py").write_text(CUSTOM_COMPONENTS)
    return tmp_path / "components.py"


def test_field_of_a_training_component_is_tuned(components_file, trial_configs, tmp_path):
    name = "components.Penalty.weight"
    jaxrec.tune(components_file, tmp_path / "study", trials=2, space={name: (0.1, 0.9)})
    first, second = (flatten_fields(config)[name] for config in trial_configs)
    assert first == 0.5 != second == flatten_fields(jaxrec.get_config(tmp_path / "study" / "best.py"))[name]


def test_study_minimizes_a_metric_for_which_lower_is_better(components_file, trial_configs, tmp_path):
    overrides, space = {"train.selection_metric": "cost@10"}, {"model.dropout": (0.0, 0.9)}
    best_values = jaxrec.tune(components_file, tmp_path / "study", trials=3, space=space, overrides=overrides)
    assert best_values == {"sasrec_softmax": {"model.dropout": trial_configs[0].model.dropout}}


@pytest.mark.parametrize(
    "space",
    [
        {"components.Cost.scale": [1, 2]},
        {"train.selection_metric": ["hr@10", "ndcg@10"]},
        {"train.select_by": ["full", "sampled"]},
        {"eval.negatives": [10, 100]},
        {"data.min_user_events": [1, 5]},
        {"seed": [0, 1]},
    ],
)
def test_field_that_changes_the_evaluation_is_not_tunable(space, components_file, tmp_path):
    with pytest.raises(jaxrec.JaxrecError, match="can't be tuned"):
        jaxrec.tune(components_file, tmp_path / "study", space=space)


def test_study_rejects_other_components(components_file, trial_configs, tmp_path):
    jaxrec.tune(components_file, tmp_path / "study", trials=1, space=SPACE)
    with pytest.raises(jaxrec.JaxrecError, match="another config"):
        jaxrec.tune("demo:sasrec_softmax", tmp_path / "study", trials=2, space=SPACE)


def test_unknown_selection_metric_is_rejected_before_a_study_exists(tmp_path):
    with pytest.raises(jaxrec.JaxrecError, match="train.selection_metric can't be"):
        jaxrec.tune("demo", tmp_path / "study", overrides={"train.selection_metric": "cost@10"})
    assert not (tmp_path / "study").exists()


def test_interrupted_study_resumes_and_prunes_without_scoring_the_test(interactions_csv, tmp_path, monkeypatch, cli):
    create_fit_job, learning_rates = Run.create_fit_job, []

    def interrupt_second_fit(run, callbacks):
        learning_rates.append(run.config.train.learning_rate)
        if len(learning_rates) == 2:
            raise KeyboardInterrupt
        return create_fit_job(run, callbacks)

    monkeypatch.setattr(Run, "create_fit_job", interrupt_second_fit)
    monkeypatch.setattr(RunEvaluator, "evaluate_checkpoint", None)
    (tmp_path / "space.py").write_text("def get_space():\n    return {'train.learning_rate': [1e-3, 1e-6, 2e-2]}\n")
    study_path = tmp_path / "study"
    command = ["tune", *create_tiny_flags("sasrec_softmax", interactions_csv, data__split="leave_one_out")]
    command += ["--trials", 7, "--space", tmp_path / "space.py", "--workdir", study_path]
    assert cli(*command)[0] == 130
    status, output, _ = cli(*command)
    assert status == 0 and json.loads(output) == {"sasrec_softmax": {"train.learning_rate": 2e-2}}
    assert learning_rates[0] == 1e-3 and learning_rates[1] == learning_rates[2] and len(learning_rates) == 8

    trials = optuna.load_study(study_name="sasrec_softmax", storage=f"sqlite:///{study_path}/study.db").trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED", "FAIL"}
    best = jaxrec.get_config(study_path / "best.py")
    assert (best.train.learning_rate, best.model.dim, best.data.path) == (2e-2, 16, str(interactions_csv))


def test_finished_study_runs_no_more_trials(trial_configs, tmp_path):
    for _ in range(2):
        jaxrec.tune("demo", tmp_path, trials=2, space=SPACE)
    assert len(trial_configs) == 2


def test_study_rejects_another_config(trial_configs, tmp_path):
    jaxrec.tune("demo", tmp_path, trials=1, space=SPACE)
    with pytest.raises(jaxrec.JaxrecError, match="another config"):
        jaxrec.tune("demo", tmp_path, trials=1, space=SPACE, overrides={"train.epochs": 3})


def test_study_does_not_replace_its_config_file(trial_configs, tmp_path, cli):
    jaxrec.tune("demo", tmp_path, trials=1, space=SPACE)
    assert "would replace the input" in cli("tune", "--config", tmp_path / "best.py", "--workdir", tmp_path)[2]
