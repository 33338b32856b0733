"""When checkpoints are saved, and which epoch is selected."""

from dataclasses import dataclass

import jax.numpy as jnp
import pytest
from builders import create_tiny_config

import jaxrec
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.training_callbacks import CheckpointCallback
from jaxrec.training.history import SelectionCriterion, TrainingHistory
from jaxrec.training.state import TrainState


class RecordingCheckpoints:
    def __init__(self):
        self.saves = []

    def save(self, step, params, training_state, history, best_step):
        assert int(params["weight"]) == len(history["epochs"]) == step
        self.saves.append((step, best_step))

    def wait_until_saved(self):
        pass


def simulate_training(scores, epoch_s):
    """Runs one step for each score. Returns each save's step and best step, and the largest unsaved duration."""
    checkpoints = RecordingCheckpoints()
    callback = CheckpointCallback(checkpoints, SelectionCriterion("full", "ndcg@10"))
    context, max_unsaved_s = jaxrec.TrainingContext(None, TrainingHistory(), 0, 1, len(scores)), 0
    for step, score in enumerate(scores, 1):
        if context.state is not None:
            context.state.params["weight"].delete()  # as the next step does
        callback.on_steps_dispatched(context)
        context.state = TrainState({"weight": jnp.array(step)}, (), jnp.array(step), jnp.zeros(()))
        context.step, context.elapsed_s, context.is_finished = step, step * epoch_s, step == len(scores)
        context.history.epochs.append({"epoch": step, "step": step, "validation": {"full": {"ndcg@10": score}}})
        callback.on_steps_end(context)
        saved_step = checkpoints.saves[-1][0] if checkpoints.saves else 0
        max_unsaved_s = max(max_unsaved_s, (step - saved_step) * epoch_s)
    callback.on_train_end(context)
    return checkpoints.saves, max_unsaved_s


def test_short_run_saves_only_its_best_and_last_states():
    assert simulate_training([1, 2, 3, 2, 1], epoch_s=1)[0] == [(3, 3), (5, 3)]


@pytest.mark.parametrize("scores", [range(200), [1, 2, *[0] * 198], [step * (step % 30 == 1) for step in range(200)]])
def test_kill_loses_under_a_minute_and_never_the_best_state(scores):
    saves, max_unsaved_s = simulate_training(scores, epoch_s=2)
    assert max_unsaved_s < 55
    assert len(saves) < 20
    assert all(best_step in dict(saves[: index + 1]) for index, (_, best_step) in enumerate(saves))


@dataclass(frozen=True)
class StopAfterTwoEpochs(jaxrec.Callback):
    def should_stop(self, history):
        return len(history.epochs) == 2


@pytest.mark.xdist_group("sasrec_softmax")
def test_epoch_at_which_a_callback_stops_is_validated(interactions_csv, tmp_path):
    settings = {"data.path": interactions_csv, "data.split": "leave_one_out", "train.validate_every": 5}
    config = create_tiny_config("sasrec_softmax", train__epochs=9).override(settings)
    assert jaxrec.train(config.with_components(StopAfterTwoEpochs()), tmp_path)["best_epoch"] == 2
    assert ["validation" in epoch for epoch in RunDirectory(tmp_path).read_json("history.json")] == [False, True]
