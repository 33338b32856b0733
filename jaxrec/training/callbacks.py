"""The callback interface of the training loop, and the callbacks for validation and early stopping."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from jaxtyping import ArrayLike

from jaxrec.common.components import Component
from jaxrec.common.errors import JaxrecError
from jaxrec.models.base import Params
from jaxrec.training.history import SelectionCriterion, TrainingHistory
from jaxrec.training.state import TrainState

ValidationFunction = Callable[[Params], dict[str, dict[str, float]]]  # returns metrics by protocol and name


@dataclass
class TrainingContext:
    """The progress of training. It has the same values in every process, apart from the timings in `history`.

    Attributes:
        state: The parameters and optimizer state. The next step deletes these arrays, so copy any that you keep.
            With `train.item_shards`, each item table has extra rows of zeros.
        history: The completed epochs, including those from before a resume.
        step: The number of completed steps.
        steps_per_epoch: The number of steps in an epoch.
        max_epoch_count: The value of `train.epochs`.
        output_directory: The run directory, if there is one.
        elapsed_s: The time since the loop started or resumed.
        is_finished: Whether the last epoch has ended, or a callback has stopped training.
        is_interrupted: Whether a signal has arrived, so that the loop exits after this call.
    """

    state: TrainState
    history: TrainingHistory
    step: int
    steps_per_epoch: int
    max_epoch_count: int
    output_directory: Path | None = None
    elapsed_s: float = 0.0
    is_finished: bool = False
    is_interrupted: bool = False

    def record_scalar(self, name: str, value: ArrayLike) -> None:
        """Adds a number to the last epoch's `scalars`, which are written to `history.json` and TensorBoard.

        Raises:
            JaxrecError: If no epoch has ended yet.
        """
        if not self.history.epochs:
            raise JaxrecError(
                f"record_scalar({name!r}) was called before the first epoch ended. A scalar belongs to a completed "
                "epoch, so record it in on_epoch_end."
            )
        self.history.epochs[-1].setdefault("scalars", {})[name] = float(value)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Callback(Component):
    """Observes or stops training. Every process calls it. An exception that it raises ends the run.

    Only `context.history` is checkpointed, so a callback that must resume keeps its state there with `record_scalar`.
    """

    kind: ClassVar[str] = "callback"

    def on_train_begin(self, context: TrainingContext) -> None:
        """Called before the first step, also when a run resumes."""

    def on_steps_dispatched(self, context: TrainingContext) -> None:
        """Called while the devices run steps, for slow host work such as writing files. It must not read the state."""

    def on_epoch_end(self, context: TrainingContext) -> None:
        """Called after each epoch and its validation. The epoch is `context.history.epochs[-1]`."""

    def on_steps_end(self, context: TrainingContext) -> None:
        """Called whenever the host waits for the devices: every few seconds, and after `on_epoch_end`."""

    def on_train_end(self, context: TrainingContext) -> None:
        """Called when the loop exits, also after an exception."""

    def should_stop(self, history: TrainingHistory) -> bool:
        """Returns whether training ends after the last epoch in `history`, which has at least one."""
        return False


class ValidationCallback(Callback):
    """Adds validation metrics to every `epoch_interval`-th epoch and to the last one."""

    def __init__(self, validate: ValidationFunction, epoch_interval: int):
        self._validate, self._epoch_interval = validate, epoch_interval

    def on_epoch_end(self, context: TrainingContext) -> None:
        epoch = context.history.epochs[-1]
        if epoch["epoch"] % self._epoch_interval == 0 or epoch["epoch"] == context.max_epoch_count:
            self._validate_last_epoch(context)

    def on_steps_end(self, context: TrainingContext) -> None:
        if context.is_finished and "validation" not in context.history.epochs[-1]:  # a callback has stopped training
            self._validate_last_epoch(context)

    def _validate_last_epoch(self, context: TrainingContext) -> None:
        epoch, start_time = context.history.epochs[-1], time.monotonic()
        epoch["validation"] = self._validate(context.state.evaluation_params)
        epoch["validation_s"] = time.monotonic() - start_time


class EarlyStoppingCallback(Callback):
    """Stops at a validated epoch that is at least `epoch_count` epochs and `step_count` steps after the best one."""

    def __init__(self, criterion: SelectionCriterion, epoch_count: int, step_count: int):
        self._criterion, self._epoch_count, self._step_count = criterion, epoch_count, step_count

    def should_stop(self, history: TrainingHistory) -> bool:
        best_epoch, last_epoch = self._criterion.find_best_epoch(history), history.epochs[-1]
        if best_epoch is None or "validation" not in last_epoch:
            return False
        return (
            last_epoch["epoch"] - best_epoch["epoch"] >= self._epoch_count
            and last_epoch["step"] - best_epoch["step"] >= self._step_count
        )
