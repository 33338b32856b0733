"""Fits models in their run directories: connects the training loop to checkpoints, validation and logs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import jax
import numpy as np
from rich.progress import Progress

from jaxrec.common.errors import DivergenceError
from jaxrec.common.logs import get_logger
from jaxrec.config.models import build_model
from jaxrec.config.schema import Config
from jaxrec.config.training_components import build_batch_generator, build_selection_criterion, build_train_step
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.sequences import EventSequences
from jaxrec.models.base import Params
from jaxrec.parallel.memory import count_bytes, get_memory_limit, require_memory
from jaxrec.parallel.processes import catch_recoverable_error, is_primary_process, is_recoverable, synchronize_processes
from jaxrec.storage.catalog_files import save_catalog
from jaxrec.storage.checkpoints import Checkpoints
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.training_callbacks import CheckpointCallback, HistoryCallback
from jaxrec.training.callbacks import Callback, TrainingContext
from jaxrec.training.compiled_step import CompiledStep
from jaxrec.training.history import TrainingHistory
from jaxrec.training.loop import run_training
from jaxrec.training.progress_bar import ProgressCallback, open_progress_bar
from jaxrec.training.run import TrainingRun
from jaxrec.training.state import TrainState

logger = get_logger(__name__)

_RESIDENT_MEMORY_FRACTION = 0.25  # for the arrays that a group's runs keep between steps
_BATCH_BYTES_PER_TOKEN = 2 * 40  # in the current and the next epoch


@dataclass
class FitJob:
    """One model to fit.

    Attributes:
        run_directory: Where the catalog, checkpoints and history are stored.
        config: The validated config.
        sequences: The users' training events.
        catalog: The items of `sequences`.
        callbacks: Called before those that write files.
        create_initial_params: Returns the parameters to start from, instead of random ones.
        error: Set by `fit_models` if the job fails. It is a `DivergenceError` if the loss became NaN or infinite, now
            or in an earlier call.
    """

    run_directory: RunDirectory
    config: Config
    sequences: EventSequences
    catalog: ItemCatalog
    callbacks: Sequence[Callback] = ()
    create_initial_params: Callable[[], Params] | None = None
    error: Exception | None = None

    def capture_error(self) -> AbstractContextManager[None]:
        """Stores the first exception in `error` instead of raising it."""
        return catch_recoverable_error(self._store_error)

    def _store_error(self, error: Exception) -> None:
        self.error = self.error or error


def fit_model(job: FitJob) -> None:
    """Runs `fit_models` for one job, and raises its error."""
    fit_models([job])
    if job.error is not None:
        raise job.error


def fit_models(jobs: Sequence[FitJob]) -> None:
    """Trains each job from its last checkpoint, and writes its `chosen.json`. A finished directory is left unchanged.

    The selected epoch is the best validated one or, if no callback validates, the last. Jobs of equal shape train in
    one program, as far as the memory allows. A job that fails does not stop the others.
    """
    trainings_by_key = defaultdict(list)
    for job in jobs:
        with job.capture_error():
            if job.run_directory.has_file("chosen.json"):
                if divergence_message := job.run_directory.read_json("chosen.json").get("diverged"):
                    raise DivergenceError(divergence_message)
                continue
            if is_primary_process():
                save_catalog(job.run_directory, job.catalog)
            if job.config.model.learns:
                training = _Training(job)
                trainings_by_key[training.group_key].append(training)
            else:
                _fit_by_counting(job)
    for trainings in trainings_by_key.values():
        group_size = trainings[0].compute_max_group_size()
        for start in range(0, len(trainings), group_size):
            _train_group(trainings[start : start + group_size])
    synchronize_processes("fitted")


def _fit_by_counting(job: FitJob) -> None:
    with Checkpoints(job.run_directory.path / "checkpoints") as checkpoints:
        if checkpoints.latest_step is None:
            params = build_model(job.config, job.catalog).count(job.catalog.select_training_events(job.sequences))
            checkpoints.save(0, params, training_state={"step": 0}, history=asdict(TrainingHistory()), best_step=0)
    _write_selection(job.run_directory, TrainingHistory(), {"epoch": 0, "step": 0})


def _write_selection(run_directory: RunDirectory, history: TrainingHistory, selection: dict[str, Any]) -> None:
    if is_primary_process():
        run_directory.write_json("history.json", history.epochs)
        run_directory.write_json("chosen.json", selection)


class _Training:
    """The gradient descent of one job."""

    def __init__(self, job: FitJob):
        """Builds the step and the batch generator, and checks that one run fits in the memory of a device."""
        self.job, model = job, build_model(job.config, job.catalog)
        self._criterion = build_selection_criterion(job.config)
        self._batch_generator = build_batch_generator(job.config, job.sequences, job.catalog)
        self._step = CompiledStep(
            build_train_step(job.config, model, self._batch_generator.step_count), job.config.seed
        )
        self._buffers, self._sharding = model.create_buffers(job.catalog), self._step.template.item_sharding

        shapes = self._step.get_state_shapes()
        self._state_bytes = self._sharding.count_device_bytes(shapes)
        gradient_bytes = self._sharding.count_device_bytes(shapes.params)
        require_memory(2 * self._state_bytes + gradient_bytes)  # with the copy of the best state

    @property
    def group_key(self) -> Hashable:
        """A value that is equal for jobs that can share a program."""
        buffer_shapes = tuple(map(np.shape, jax.tree.leaves(self._buffers)))
        return self._step.template, self._batch_generator.shape_key, buffer_shapes

    def compute_max_group_size(self) -> int:
        """Returns the number of runs like this one whose arrays a device can keep."""
        if self._sharding.shard_count > 1:
            return 1
        batch_bytes = _BATCH_BYTES_PER_TOKEN * self._batch_generator.token_count
        run_bytes = 2 * self._state_bytes + count_bytes(self._buffers) + batch_bytes
        return max(1, int(_RESIDENT_MEMORY_FRACTION * get_memory_limit().size_bytes / run_bytes))

    def open_checkpoints(self) -> Checkpoints:
        return Checkpoints(self.job.run_directory.path / "checkpoints", self._sharding)

    def create_run(self, checkpoints: Checkpoints, bar: Progress, is_in_group: bool) -> TrainingRun:
        """Returns the run at its last checkpoint, or at its start."""
        job, config = self.job, self.job.config
        callbacks = [*job.callbacks, CheckpointCallback(checkpoints, self._criterion)]
        if is_primary_process():
            prefix = f"{'/'.join(job.run_directory.path.parts[-2:])}: " if is_in_group else ""
            callbacks += [HistoryCallback(job.run_directory), ProgressCallback(self._criterion, bar, prefix)]
        state, history = self._restore_or_initialize(checkpoints)
        context = TrainingContext(
            state=state,
            history=history,
            step=checkpoints.latest_step or 0,
            steps_per_epoch=self._batch_generator.step_count,
            max_epoch_count=config.train.epochs,
            output_directory=job.run_directory.path,
        )
        return TrainingRun(self._step, self._batch_generator, self._buffers, callbacks, context)

    def select_checkpoint(self, run: TrainingRun, checkpoints: Checkpoints) -> None:
        """Writes `chosen.json` for a run that finished, or that diverged after a validation. Raises the run's error."""
        history, error = run.context.history, run.error
        best_epoch = self._criterion.find_best_epoch(history)
        has_best_checkpoint = best_epoch is not None and checkpoints.has_step(best_epoch["step"])
        if error is not None and not (isinstance(error, DivergenceError) and has_best_checkpoint):
            raise error
        epoch = best_epoch or history.epochs[-1]
        selection: dict[str, Any] = {"epoch": epoch["epoch"], "step": epoch["step"]}
        if run.max_parallel_run_count > 1:
            selection["parallel_runs"] = run.max_parallel_run_count
        if error is not None:
            selection["diverged"] = (
                f"{error} The checkpoint of epoch {epoch['epoch']} is kept, for evaluate and recommend."
            )
        _write_selection(self.job.run_directory, history, selection)
        if error is not None:
            raise DivergenceError(selection["diverged"])

    def _restore_or_initialize(self, checkpoints: Checkpoints) -> tuple[TrainState, TrainingHistory]:
        step = checkpoints.latest_step
        if step is None and self.job.create_initial_params:
            return self._step.create_state(self.job.create_initial_params()), TrainingHistory()
        if step is None:
            return self._step.create_initial_state(), TrainingHistory()
        params, training_state, saved_history = checkpoints.restore(
            step, *self._step.get_state_shapes().to_checkpoint()
        )
        history = TrainingHistory(**saved_history)
        logger.info(f"Resuming from step {step:,}. Epochs finished: {len(history.epochs)}.")
        return self._sharding.shard_tree(TrainState.from_checkpoint(params, training_state)), history


def _train_group(trainings: Sequence[_Training]) -> None:
    """Trains jobs of equal shape together or, if their shared program fails, one after another."""
    try:
        _run_trainings(trainings)
        return
    except Exception as error:
        if not is_recoverable(error):
            raise
        if len(trainings) == 1:
            trainings[0].job.error = trainings[0].job.error or error
            return
        logger.info(f"{len(trainings)} runs failed to train in one program, so each continues alone. Cause: {error}")
    for training in trainings:
        if training.job.error is None:
            _train_group([training])


def _run_trainings(trainings: Sequence[_Training]) -> None:
    started_runs = []
    with ExitStack() as exit_stack:
        bar = exit_stack.enter_context(open_progress_bar())
        for training in trainings:
            with training.job.capture_error():
                checkpoints = exit_stack.enter_context(training.open_checkpoints())
                started_runs.append((training, training.create_run(checkpoints, bar, len(trainings) > 1), checkpoints))
        if started_runs:
            run_training([run for _, run, _ in started_runs])
        for training, run, checkpoints in started_runs:
            with training.job.capture_error():
                training.select_checkpoint(run, checkpoints)
