"""One run in the training loop: its batches, its position in the epoch, and its callbacks."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager

from jaxrec.common.errors import DivergenceError
from jaxrec.models.buffers import Buffers
from jaxrec.parallel.chunks import ceil_div
from jaxrec.parallel.mesh import replicate
from jaxrec.parallel.processes import catch_recoverable_error
from jaxrec.training.callbacks import Callback, TrainingContext
from jaxrec.training.compiled_step import CompiledStep, StepInputs
from jaxrec.training.history import EpochRecord
from jaxrec.training.input_pipeline import EpochBatchGenerator

_AVERAGE_UPDATES_PER_EPOCH = 8  # each is a pass over all parameters, which a sparse step otherwise avoids


class TrainingRun:
    """A run that `run_training` advances.

    Attributes:
        compiled_step: The run's step.
        context: Its progress, which may start in the middle of an epoch. Training deletes the arrays of the state.
        error: The exception that ended the run, if any.
        max_parallel_run_count: The largest number of runs that have shared a program with it, including itself.
    """

    step_inputs: StepInputs

    def __init__(
        self,
        compiled_step: CompiledStep,
        batch_generator: EpochBatchGenerator,
        buffers: Buffers | None,
        callbacks: Sequence[Callback],
        context: TrainingContext,
    ):
        self.compiled_step, self.context = compiled_step, context
        self.error: Exception | None = None
        self.max_parallel_run_count = 1
        self._batch_generator, self._callbacks = batch_generator, callbacks
        self._buffers = replicate(buffers, compiled_step.template.item_sharding.mesh)
        self._started_callbacks: list[Callback] = []
        self._next_inputs: Future[StepInputs] | None = None
        self._has_current_epoch = False

    @property
    def is_active(self) -> bool:
        return self.error is None and not self.context.is_finished

    @property
    def remaining_epoch_steps(self) -> int:
        """The number of steps until the end of the current epoch."""
        return self.context.steps_per_epoch - self.context.step % self.context.steps_per_epoch

    @property
    def remaining_interval_steps(self) -> int:
        """The number of steps until the next update of the average or, without one, the end of the epoch."""
        epoch_step = self.context.step % self.context.steps_per_epoch
        return min(self._interval_length - epoch_step % self._interval_length, self.remaining_epoch_steps)

    @property
    def _interval_length(self) -> int:
        update_count = _AVERAGE_UPDATES_PER_EPOCH if self.compiled_step.template.averaging else 1
        return ceil_div(self.context.steps_per_epoch, update_count)

    def capture_error(self) -> AbstractContextManager[None]:
        """Stores the first exception in `error` instead of raising it, so that other runs continue."""
        return catch_recoverable_error(self._store_error)

    def _store_error(self, error: Exception) -> None:
        self.error = self.error or error

    def begin_training(self, prefetcher: Executor) -> None:
        """Calls `on_train_begin`, and starts to generate the first epoch."""
        self.context.is_finished = self._should_stop()
        for callback in self._callbacks:
            callback.on_train_begin(self.context)
            self._started_callbacks.append(callback)
        self._prefetch_epoch(prefetcher, len(self.context.history.epochs))

    def load_epoch(self, prefetcher: Executor) -> None:
        """Makes `step_inputs` those of the current epoch, and starts to generate the next one."""
        if not self._has_current_epoch:
            assert self._next_inputs is not None
            self.step_inputs, self._has_current_epoch = self._next_inputs.result(), True
            self._prefetch_epoch(prefetcher, len(self.context.history.epochs) + 1)

    def count_steps(self, step_count: int) -> None:
        """Accounts for dispatched steps, of which there are at most `remaining_interval_steps`."""
        context, is_interval_end = self.context, step_count == self.remaining_interval_steps
        context.step += step_count
        if is_interval_end and self.compiled_step.template.averaging:
            interval_step_count = (context.step - 1) % context.steps_per_epoch % self._interval_length + 1
            context.state = self.compiled_step.update_average(context.state, interval_step_count)

    def notify_steps_dispatched(self) -> None:
        for callback in self._callbacks:
            callback.on_steps_dispatched(self.context)

    def record_steps(self, epoch_loss: float, duration_s: float) -> None:
        """Records completed steps, and ends the epoch if they were its last.

        Raises:
            DivergenceError: If `epoch_loss`, the sum of the epoch's losses so far, is NaN or infinite.
        """
        context, history = self.context, self.context.history
        if not math.isfinite(epoch_loss):
            raise DivergenceError(
                f"The loss turned NaN or infinite in epoch {len(history.epochs) + 1}. "
                "Lower train.learning_rate, and train in a new --workdir."
            )
        history.seconds_into_epoch += duration_s
        if context.step % context.steps_per_epoch:
            return
        epoch = EpochRecord(
            epoch=len(history.epochs) + 1,
            step=context.step,
            loss=epoch_loss / context.steps_per_epoch,
            epoch_s=history.seconds_into_epoch,
        )
        history.epochs.append(epoch)
        history.seconds_into_epoch, self._has_current_epoch = 0.0, False
        for callback in self._callbacks:
            callback.on_epoch_end(context)
        context.is_finished = self._should_stop()

    def notify_steps_ended(self) -> None:
        for callback in self._callbacks:
            callback.on_steps_end(self.context)

    def end_training(self) -> None:
        """Calls `on_train_end` in reverse order, once for each callback that has begun."""
        while self._started_callbacks:
            with self.capture_error():
                self._started_callbacks.pop().on_train_end(self.context)

    def _prefetch_epoch(self, prefetcher: Executor, epoch_index: int) -> None:
        def create_inputs() -> StepInputs:
            return self.compiled_step.create_inputs(self._batch_generator.generate_epoch(epoch_index), self._buffers)

        is_needed = not self.context.is_finished and epoch_index < self.context.max_epoch_count
        self._next_inputs = prefetcher.submit(create_inputs) if is_needed else None

    def _should_stop(self) -> bool:
        history = self.context.history
        if len(history.epochs) >= self.context.max_epoch_count:
            return True
        return bool(history.epochs) and any(callback.should_stop(history) for callback in self._callbacks)
