"""The main job: train, select a checkpoint on validation, test once, and refit."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrec.common.errors import JaxrecError, translate_system_errors
from jaxrec.common.logs import get_logger
from jaxrec.config.models import build_model
from jaxrec.config.schema import Config
from jaxrec.config.training_components import (
    build_losses,
    build_negative_sampler,
    build_optimizer_spec,
    build_selection_criterion,
    build_task,
    uses_full_softmax,
)
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.dataset import Dataset
from jaxrec.models.base import Model
from jaxrec.objectives.loss import Loss
from jaxrec.parallel.compilation_cache import enable_compilation_cache
from jaxrec.parallel.mesh import create_item_mesh
from jaxrec.parallel.processes import (
    all_gather_processes,
    catch_recoverable_error,
    is_primary_process,
    synchronize_processes,
)
from jaxrec.reporting.results import Results
from jaxrec.storage import lifecycle
from jaxrec.storage.dataset_files import save_dataset
from jaxrec.storage.migrations import apply_pinned_settings
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.training.callbacks import Callback, EarlyStoppingCallback, ValidationCallback
from jaxrec.workflows.catalogs import load_or_build_catalog, load_or_build_refit_catalog
from jaxrec.workflows.datasets import load_run_dataset
from jaxrec.workflows.evaluate import RunEvaluator, create_examples
from jaxrec.workflows.fit import FitJob, fit_model, fit_models

logger = get_logger(__name__)

_LARGE_CATALOG_SIZE = 200_000
_VISIBILITY_TIMEOUT_S = 10.0  # by default, gcsfuse caches a failed lookup for 5 s


@translate_system_errors()
def train(config: Config, workdir: str | Path | None = None, log: Any = None, items: Any = None) -> Results:
    """Trains and tests a model. A second call resumes from the last checkpoint, or returns the stored results.

    Args:
        config: The result of `jaxrec.get_config`.
        workdir: The run directory. Defaults to `runs/LABEL-RECIPE`.
        log: A pandas or Polars frame to use instead of `data.path`. A copy is stored in the run directory.
        items: An item table as a pandas or Polars frame, to use instead of `data.items_path`. Give it again to resume.

    Returns:
        The content of `metrics.json`.

    Raises:
        JaxrecError: If the config or the data is invalid, `workdir` holds another run, or training diverges.
    """
    with open_run(config, workdir, log, items) as run:
        (error,) = complete_runs([run])
        if error is not None:
            raise error
        return Results(run.run_directory.read_metrics())


@dataclass(frozen=True)
class Run:
    """An initialized run whose directory is locked."""

    run_directory: RunDirectory
    config: Config
    dataset: Dataset
    catalog: ItemCatalog
    evaluator: RunEvaluator

    def create_fit_job(self, callbacks: Sequence[Callback] = ()) -> FitJob:
        """Returns the job that trains on the training split, and selects a checkpoint on validation.

        Args:
            callbacks: Called after the config's own.
        """
        train, criterion = self.config.train, build_selection_criterion(self.config)
        validation = ValidationCallback(self.evaluator.create_validation_function(), train.validate_every)
        all_callbacks = [validation, *self.config.get_components(Callback), *callbacks]
        if train.patience is not None:
            all_callbacks.append(EarlyStoppingCallback(criterion, train.patience, train.patience_steps))
        return FitJob(self.run_directory, self.config, self.dataset.train, self.catalog, all_callbacks)

    def fit(self, callbacks: Sequence[Callback] = ()) -> None:
        """Runs the job of `create_fit_job`."""
        fit_model(self.create_fit_job(callbacks))

    def create_refit_job(self) -> FitJob | None:
        """Returns the job that trains the model to serve on every event, for as many epochs as validation selected.

        It is None if the run has no refit, or has finished it.
        """
        refit_directory = self.run_directory / "refit"
        if not self.run_directory.read_json("data.json")["refit"] or refit_directory.has_file("chosen.json"):
            return None
        epoch_count = max(1, self.run_directory.read_json("chosen.json")["epoch"])
        duration = f" to epoch {epoch_count}" if self.config.model.learns else ""
        logger.info(f"Refitting on all events{duration}, for recommend to use.")
        # The tested model's time unit is kept, because the settings were validated with it.
        time_unit = self.catalog.time_encoder.unit_name
        config = self.config.override({"train.epochs": epoch_count, "data.time_unit": time_unit})
        dataset = self.dataset.merge_splits()
        catalog = load_or_build_refit_catalog(self.run_directory, config, dataset)
        return FitJob(refit_directory, config, dataset.align_items(catalog.item_ids).train, catalog)


def complete_runs(runs: Sequence[Run]) -> list[Exception | None]:
    """Fits, tests and refits each run, unless it has done so already. Runs of equal shape train in one program.

    Returns:
        For each run, the exception that ended it, or None.
    """
    errors: list[Exception | None] = [None] * len(runs)

    def run_stage(create_job: Callable[[Run], FitJob | None]) -> None:
        jobs = {}
        for index, run in enumerate(runs):
            with catch_recoverable_error(partial(errors.__setitem__, index)):
                if errors[index] is None and (job := create_job(run)):
                    jobs[index] = job
        fit_models(list(jobs.values()))
        for index, job in jobs.items():
            errors[index] = job.error

    def create_fit_job(run: Run) -> FitJob | None:
        if run.run_directory.has_file("metrics.json"):
            return None
        # A log file changes before an update needs its events. A named source does not.
        if run.config.data.source == "log" and is_primary_process():
            save_dataset(run.run_directory, run.dataset)
        return run.create_fit_job()

    def test_and_create_refit_job(run: Run) -> FitJob | None:
        if not run.run_directory.has_file("metrics.json"):
            run.evaluator.evaluate_checkpoint(run.run_directory)
        return run.create_refit_job()

    run_stage(create_fit_job)
    run_stage(test_and_create_refit_job)
    return errors


@contextlib.contextmanager
def open_run(config: Config, workdir: str | Path | None, log: Any = None, items: Any = None) -> Iterator[Run]:
    """Validates the config and the data, initializes the run directory, and holds its lock. See `train`."""
    enable_compilation_cache()
    if log is not None:
        config = config.override({"data.source": "log", "data.path": None})
    run_directory = RunDirectory.from_path(workdir or f"runs/{config.label}-{config.recipe}")
    config = apply_pinned_settings(config.validate(), run_directory)

    with lifecycle.write_temporary_frame(log) as frame_file:
        lifecycle.require_compatible(run_directory, config)
        dataset = load_run_dataset(config, run_directory, frame_file)
        _validate_components(config, dataset)
        examples = create_examples(config, dataset, run_directory)
        catalog = load_or_build_catalog(run_directory, config, dataset, items)
        model = build_model(config, catalog)
        _require_extendable_schedule(run_directory, config, model)
        evaluator = RunEvaluator(run_directory, config, dataset, catalog, examples)
        if is_primary_process() and not run_directory.has_file("metrics.json"):
            _log_dataset_summary(config, dataset, catalog)
        synchronize_processes("validated")

        with run_directory.lock() if is_primary_process() else contextlib.nullcontext():
            if is_primary_process():
                refit = dataset.metadata.refits_by_default if config.train.refit is None else config.train.refit
                resolved_options = evaluator.describe_protocol_choices() | {"refit": refit}
                task = build_task(config)
                lifecycle.initialize_run(run_directory, config, model, task, dataset, resolved_options, frame_file)
            synchronize_processes("initialized")
            is_visible = run_directory.wait_for_file("data.json", _VISIBILITY_TIMEOUT_S)
            if not all_gather_processes(np.array([is_visible])).all():
                raise JaxrecError(
                    f"Not every host sees {run_directory.path}. The --workdir must be on a shared file system."
                )
            yield Run(run_directory, config, dataset, catalog, evaluator)


def _validate_components(config: Config, dataset: Dataset) -> None:
    """Builds the components that can reject a config, so that they do so before the run directory is created."""
    create_item_mesh(config.train.item_shards)
    build_negative_sampler(config)
    build_selection_criterion(config)
    components: list[Model | Loss] = [config.model, *build_losses(config, dataset.item_count)]
    for component in components:
        if component.needs_times and not dataset.metadata.has_times:
            raise JaxrecError(
                f"{type(component).__name__} needs times, and {config.label} has none. "
                "Try the recipe tempo or sasrec_softmax."
            )


def _require_extendable_schedule(run_directory: RunDirectory, config: Config, model: Model) -> None:
    """Rejects a larger `train.epochs` if the completed steps would have had other learning rates under it."""
    if not (config.model.learns and run_directory.has_checkpoint()):
        return
    saved_epoch_count = run_directory.read_config()["settings"]["train.epochs"]
    if saved_epoch_count == config.train.epochs:
        return
    if build_optimizer_spec(config).depends_on_step_count(jax.eval_shape(model.init_params, jax.random.key(0))):
        raise JaxrecError(
            f"{run_directory.path} was trained with a schedule that spans train.epochs={saved_epoch_count}, so it "
            f"cannot be extended to {config.train.epochs}. Train in a new --workdir."
        )


def _log_dataset_summary(config: Config, dataset: Dataset, catalog: ItemCatalog) -> None:
    for note in dataset.metadata.notes:
        logger.info(note)
    counts = dataset.summarize()
    logger.info(f"{config.label}: {counts['users']:,} users, {counts['items']:,} items, {counts['events']:,} events.")
    time_unit = catalog.time_encoder.unit_name
    reads_times = config.model.reads_times or any(loss.needs_times for loss in build_losses(config, dataset.item_count))
    if reads_times and time_unit != "day":
        logger.info(f"The log spans a short period, so the model counts time in {time_unit}s (data.time_unit).")
    if config.model.learns and uses_full_softmax(config) and dataset.item_count > _LARGE_CATALOG_SIZE:
        logger.info("The full softmax is slow on a catalog of this size. The recipe sasrec_sampled is faster.")
