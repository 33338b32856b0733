"""The training loop. Validation, checkpoints and logs are callbacks, so it accesses no file."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxrec.common.logs import get_logger
from jaxrec.parallel.processes import all_gather_processes, is_recoverable
from jaxrec.training.interrupts import defer_interrupts
from jaxrec.training.run import TrainingRun
from jaxrec.training.run_group import RunGrouper

logger = get_logger(__name__)

SYNC_INTERVAL_S = 2.0  # the host waits for the devices about this often, to call callbacks and handle signals


def run_training(runs: Sequence[TrainingRun]) -> None:
    """Trains every run until it finishes or fails. Runs of equal shape share a program.

    An exception in a run's batches or callbacks, or its divergence, is stored in its `error`, and ends only that run.
    With several processes, any but a divergence is raised at once, with no call of `on_train_end`.

    Raises:
        KeyboardInterrupt: After SIGINT or SIGTERM, once the callbacks have been able to save each state.
    """
    with ExitStack() as exit_stack:
        exit_stack.push(partial(_end_runs, runs))
        prefetcher = exit_stack.enter_context(ThreadPoolExecutor(min(len(runs), os.cpu_count() or 1)))
        _call_active_runs(runs, TrainingRun.begin_training, prefetcher)
        with defer_interrupts() as interrupt_event:
            _run_epochs(runs, prefetcher, interrupt_event)


def _end_runs(runs: Sequence[TrainingRun], _: object, error: BaseException | None, __: object) -> None:
    if isinstance(error, Exception) and not is_recoverable(error):
        return  # saving a checkpoint would wait for the other processes
    for run in runs:
        run.end_training()
        if isinstance(error, KeyboardInterrupt) and run.error is not None:  # the caller will not see this error
            logger.warning(f"The run in {run.context.output_directory} failed, and may not be saved: {run.error}")


def _run_epochs(runs: Sequence[TrainingRun], prefetcher: Executor, interrupt_event: threading.Event) -> None:
    grouper, loop_start_time, max_step_count = RunGrouper(len(runs)), time.monotonic(), 1
    while True:
        start_time = time.monotonic()
        _call_active_runs(runs, TrainingRun.load_epoch, prefetcher)
        runs = [run for run in runs if run.is_active]
        if not runs:
            return
        step_count = min(max_step_count, *(run.remaining_epoch_steps for run in runs))
        _dispatch_steps(grouper, runs, step_count)
        _call_active_runs(runs, TrainingRun.notify_steps_dispatched)
        epoch_losses = jax.device_get([run.context.state.epoch_loss for run in runs])
        duration_s = time.monotonic() - start_time
        for run, epoch_loss in zip(runs, epoch_losses, strict=True):
            _call_active_runs([run], TrainingRun.record_steps, float(epoch_loss), duration_s)

        # All processes must run the same steps and save together, whatever their own clocks and signals are.
        local_status = [duration_s, time.monotonic() - loop_start_time, interrupt_event.is_set()]
        duration_s, elapsed_s, is_interrupted = all_gather_processes(np.array([local_status], np.float32)).max(axis=0)
        max_step_count = max(1, int(step_count * SYNC_INTERVAL_S / duration_s))
        for run in runs:
            run.context.elapsed_s, run.context.is_interrupted = float(elapsed_s), bool(is_interrupted)
            if run.error is None:
                with run.capture_error():
                    run.notify_steps_ended()
            if not run.is_active:
                run.end_training()
        if is_interrupted:
            raise KeyboardInterrupt


def _dispatch_steps(grouper: RunGrouper, runs: Sequence[TrainingRun], step_count: int) -> None:
    """Dispatches the steps, and the updates of the average between them, without waiting for the devices."""
    while step_count:
        interval_step_count = min(step_count, *(run.remaining_interval_steps for run in runs))
        grouper.dispatch_steps(runs, interval_step_count)
        for run in runs:
            run.count_steps(interval_step_count)
        step_count -= interval_step_count


def _call_active_runs(runs: Sequence[TrainingRun], method: Callable[..., None], *arguments: Any) -> None:
    for run in runs:
        if run.is_active:
            with run.capture_error():
                method(run, *arguments)
