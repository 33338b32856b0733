"""Callbacks that write training's checkpoints and logs to the run directory, while the devices run steps."""

import copy
import socket
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxrec.common.files import WorkingCopy
from jaxrec.storage.checkpoints import Checkpoints
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.training.callbacks import Callback, TrainingContext
from jaxrec.training.history import EpochRecord, SelectionCriterion, TrainingHistory
from jaxrec.training.state import TrainState

SAVE_INTERVAL_S = 45.0  # leaves time for the steps and the write that follow, so that a kill loses under a minute
_LOG_INTERVAL_S = 5.0


@dataclass(frozen=True)
class _Snapshot:
    """A checkpoint that has not been saved. Its arrays are on the devices."""

    step: int
    best_step: int | None
    state: TrainState
    history: TrainingHistory
    elapsed_s: float


class CheckpointCallback(Callback):
    """Keeps a copy of the best state on the devices, and saves in the background.

    It saves when the last saved state is `SAVE_INTERVAL_S` seconds old, on a signal, and at the end. An unsaved best
    state is saved before any later one, so every checkpoint's best step is on disk.
    """

    def __init__(self, checkpoints: Checkpoints, criterion: SelectionCriterion):
        self._checkpoints, self._criterion = checkpoints, criterion
        self._snapshot: _Snapshot | None = None
        self._is_save_due = False
        self._deadline_s: float | None = SAVE_INTERVAL_S
        self._saved_state_age_s = 0.0

    def on_steps_end(self, context: TrainingContext) -> None:
        if self._deadline_s is None:  # the interval excludes any time for which the previous save blocked training
            self._deadline_s = context.elapsed_s + SAVE_INTERVAL_S - self._saved_state_age_s
        self._is_save_due = context.elapsed_s >= self._deadline_s
        best_epoch = self._criterion.find_best_epoch(context.history)
        best_step = None if best_epoch is None else best_epoch["step"]
        if context.step == best_step:
            self._snapshot = None

        current = _Snapshot(context.step, best_step, context.state, context.history, context.elapsed_s)
        if context.is_finished or context.is_interrupted:
            self._save_snapshot()
            self._snapshot = current
        elif self._snapshot is None and (self._is_save_due or context.step == best_step):
            self._snapshot = replace(current, state=_copy_arrays(context.state), history=_copy_history(context.history))

    def on_steps_dispatched(self, context: TrainingContext) -> None:
        if self._is_save_due and self._snapshot is not None:
            self._saved_state_age_s, self._deadline_s = context.elapsed_s - self._snapshot.elapsed_s, None
            self._save_snapshot()

    def on_train_end(self, context: TrainingContext) -> None:
        self._save_snapshot()
        self._checkpoints.wait_until_saved()

    def _save_snapshot(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is not None:
            params, training_state = snapshot.state.to_checkpoint()
            self._checkpoints.save(snapshot.step, params, training_state, asdict(snapshot.history), snapshot.best_step)


@jax.jit
def _copy_arrays(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)


def _copy_history(history: TrainingHistory) -> TrainingHistory:
    """Only the last epoch can still change."""
    return replace(history, epochs=history.epochs[:-1] + copy.deepcopy(history.epochs[-1:]))


class HistoryCallback(Callback):
    """Writes new epochs to `history.json` and `tensorboard/`, at most every few seconds and at the end."""

    def __init__(self, run_directory: RunDirectory):
        self._run_directory = run_directory
        self._tensorboard = _TensorBoardWriter(run_directory)
        self._written_epoch_count, self._next_write_s = 0, 0.0

    def on_train_begin(self, context: TrainingContext) -> None:
        self._written_epoch_count = len(context.history.epochs)

    def on_steps_dispatched(self, context: TrainingContext) -> None:
        if context.elapsed_s >= self._next_write_s:
            self._write_new_epochs(context)

    def on_train_end(self, context: TrainingContext) -> None:
        self._write_new_epochs(context)
        self._tensorboard.close()

    def _write_new_epochs(self, context: TrainingContext) -> None:
        epochs = context.history.epochs
        if new_epochs := epochs[self._written_epoch_count :]:
            self._written_epoch_count, self._next_write_s = len(epochs), context.elapsed_s + _LOG_INTERVAL_S
            self._run_directory.write_json("history.json", epochs)
            self._tensorboard.write_epochs(new_epochs)


class _TensorBoardWriter:
    """Writes each epoch's loss, validation metrics and scalars.

    It does not use SummaryWriter, whose thread prints a traceback on a full disk. tensorboardX is imported after the
    first epoch, so that it does not delay the first step.
    """

    def __init__(self, run_directory: RunDirectory):
        self._directory = run_directory.path / "tensorboard"
        self._file: WorkingCopy | None = None
        self._writer: Any = None

    def write_epochs(self, epochs: list[EpochRecord]) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter
        from tensorboardX.summary import scalar

        def write_event(**content: Any) -> None:
            self._writer.write(Event(wall_time=time.time(), **content).SerializeToString())

        if self._file is None:
            self._file = WorkingCopy(self._directory / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}")
            self._writer = RecordWriter(str(self._file.local_path))
            write_event(file_version="brain.Event:2")
            # A resumed run repeats the epochs after its last checkpoint. This makes TensorBoard show them once.
            write_event(step=epochs[0]["epoch"], session_log=SessionLog(status=SessionLog.START))
        for epoch in epochs:
            for name, value in ({"loss": epoch["loss"]} | epoch.get("scalars", {})).items():
                write_event(step=epoch["epoch"], summary=scalar(f"train/{name}", value))
            for protocol, metrics in epoch.get("validation", {}).items():
                for name, value in metrics.items():
                    tag = f"validation_{protocol}/{name.replace('@', '_at_')}"
                    write_event(step=epoch["epoch"], summary=scalar(tag, value))
        self._writer.flush()
        self._file.upload()

    def close(self) -> None:
        if self._file is not None:
            self._writer.close()
            self._file.close()
