"""Dispatches the steps of several runs in as few programs as their shapes and the device's memory allow."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from jaxrec.parallel.chunks import ceil_div
from jaxrec.parallel.memory import get_memory_limit
from jaxrec.training.compiled_step import measure_group_memory, run_group_steps
from jaxrec.training.run import TrainingRun

_PROGRAM_MEMORY_FRACTION = 0.4  # for a program's temporary arrays and results; the rest holds the runs' own arrays


class RunGrouper:
    """Trains runs of equal shape under one `vmap`.

    A program's size is the initial number of runs, halved any number of times. Copies of a run fill its unused
    entries, so that runs which stop early cause few compilations.
    """

    def __init__(self, run_count: int):
        self._run_count = run_count
        self._fits_in_memory: dict[Hashable, bool] = {}

    def dispatch_steps(self, runs: Sequence[TrainingRun], step_count: int) -> None:
        """Replaces the state of each run with its state after `step_count` more steps."""
        runs_by_signature = defaultdict(list)
        for run in runs:
            runs_by_signature[_get_signature(run) if len(runs) > 1 else None].append(run)
        for signature, equal_runs in runs_by_signature.items():
            self._dispatch_equal_runs(signature, equal_runs, step_count)

    def _dispatch_equal_runs(self, signature: Hashable, runs: list[TrainingRun], step_count: int) -> None:
        if len(runs) == 1:
            (run,) = runs
            run.context.state = run.compiled_step.run_steps(run.context.state, run.step_inputs, step_count)
            return
        program_size = self._run_count
        while ceil_div(program_size, 2) >= len(runs):
            program_size = ceil_div(program_size, 2)
        padded_runs = runs + runs[:1] * (program_size - len(runs))
        template = runs[0].compiled_step.template
        states, inputs = [run.context.state for run in padded_runs], [run.step_inputs for run in padded_runs]

        if (signature, program_size) not in self._fits_in_memory:
            max_bytes = _PROGRAM_MEMORY_FRACTION * get_memory_limit().size_bytes
            self._fits_in_memory[signature, program_size] = measure_group_memory(template, states, inputs) <= max_bytes
        if not self._fits_in_memory[signature, program_size]:
            half_size = ceil_div(program_size, 2)
            self._dispatch_equal_runs(signature, runs[:half_size], step_count)
            self._dispatch_equal_runs(signature, runs[half_size:], step_count)
            return
        for run, state in zip(runs, run_group_steps(template, states, inputs, step_count), strict=False):
            run.context.state = state
            run.max_parallel_run_count = max(run.max_parallel_run_count, len(runs))


def _get_signature(run: TrainingRun) -> Hashable:
    """Returns a value that is equal for runs that can share a program. An augmentation changes it between epochs."""
    leaves, structure = jax.tree.flatten(run.step_inputs)
    return run.compiled_step.template, structure, tuple(map(np.shape, leaves))
