"""Shows the progress of training: a bar in a terminal or a notebook, and log records elsewhere."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from jaxrec.common.logs import console, get_logger
from jaxrec.parallel.processes import is_primary_process
from jaxrec.training.callbacks import Callback, TrainingContext
from jaxrec.training.history import SelectionCriterion

logger = get_logger(__name__)

_LOG_INTERVAL_S = 15


@contextmanager
def open_progress_bar() -> Iterator[Progress]:
    """Yields a display with one line for each run. It is disabled outside a terminal or a notebook."""
    is_interactive = is_primary_process() and (console.is_terminal or console.is_jupyter)
    columns = BarColumn(10), "up to", TimeRemainingColumn(), "left |", TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, disable=not is_interactive, speed_estimate_period=120)
    with bar if is_interactive else nullcontext():
        yield bar


class ProgressCallback(Callback):
    """Reports the epoch, the best validation score and the remaining time, after `prefix`."""

    def __init__(self, criterion: SelectionCriterion, bar: Progress, prefix: str = ""):
        self._criterion, self._bar, self._prefix = criterion, bar, prefix
        self._task_id = bar.add_task(f"{prefix}Compiling")
        self._last_log_time, self._first_epoch = time.monotonic(), 1

    def on_train_begin(self, context: TrainingContext) -> None:
        self._bar.reset(self._task_id, total=context.max_epoch_count * context.steps_per_epoch, completed=context.step)
        self._first_epoch = len(context.history.epochs) + 1

    def on_steps_end(self, context: TrainingContext) -> None:
        self._bar.update(self._task_id, completed=context.step)

    def on_epoch_end(self, context: TrainingContext) -> None:
        epoch, criterion = context.history.epochs[-1], self._criterion
        description = f"{self._prefix}Epoch {epoch['epoch']}/{context.max_epoch_count}"
        if best_epoch := criterion.find_best_epoch(context.history):
            description += f", best validation {criterion.protocol} {criterion.metric}"
            description += f" {criterion.get_score(best_epoch):.4f}"
        self._bar.update(self._task_id, description=description)
        if self._bar.disable and time.monotonic() - self._last_log_time > _LOG_INTERVAL_S:
            self._last_log_time = time.monotonic()
            description += f", loss {epoch['loss']:.4f}"
            if epoch["epoch"] > self._first_epoch:  # the first epoch's duration includes the compilation
                remaining_minutes = (context.max_epoch_count - epoch["epoch"]) * epoch["epoch_s"] / 60
                description += f", about {remaining_minutes:.1f} minutes left at most"
            logger.info(description)

    def on_train_end(self, context: TrainingContext) -> None:
        self._bar.remove_task(self._task_id)
