"""Continues a served model on new events, in a new run directory."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxrec.common.components import Component, validate_components
from jaxrec.common.errors import DivergenceError, JaxrecError, translate_system_errors
from jaxrec.common.files import copy_file
from jaxrec.common.hashing import compute_fingerprint
from jaxrec.common.logs import get_logger
from jaxrec.config.evaluation import replace_unavailable_selection_metric
from jaxrec.config.models import build_model
from jaxrec.config.schema import Config, Overrides
from jaxrec.config.update import UpdateConfig, UpdateOverrides, create_input_config, create_training_config
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.dataset import Dataset
from jaxrec.data.interactions import Interactions, format_iso_timestamp
from jaxrec.data.merging import MergedEvents, merge_events
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.columns import parse_interactions
from jaxrec.data.readers.files import convert_to_polars, read_interaction_files
from jaxrec.datasets.sources import resolve_reading_options
from jaxrec.models.base import Model, Params
from jaxrec.models.resizing import transfer_params
from jaxrec.objectives.augmentations import Augmentation
from jaxrec.objectives.loss import Loss
from jaxrec.objectives.samplers import NegativeSampler
from jaxrec.objectives.tasks import Task
from jaxrec.parallel.compilation_cache import enable_compilation_cache
from jaxrec.reporting.update_results import Score, UpdateResults, create_score, format_drift
from jaxrec.serving.added_items import load_later_table
from jaxrec.serving.arguments import ItemTableSource
from jaxrec.storage.catalog_files import load_catalog
from jaxrec.storage.dataset_files import load_saved_dataset, save_dataset
from jaxrec.storage.model_probe import PROBE_FILE
from jaxrec.storage.output_protection import validate_output_paths
from jaxrec.storage.run_directory import UPDATE_FILE, RunDirectory
from jaxrec.storage.saved_config import load_config, load_selected_params, save_config
from jaxrec.training.optimizers import OptimizerFactory
from jaxrec.training.replay import select_update_sequences
from jaxrec.workflows.drift import score_new_events
from jaxrec.workflows.fit import FitJob, fit_model
from jaxrec.workflows.run_data import load_trained_dataset
from jaxrec.workflows.update_catalog import extend_catalog

logger = get_logger(__name__)

_TRAINING_KINDS = tuple(kind.kind for kind in (Loss, Task, Augmentation, NegativeSampler, OptimizerFactory))
_MIN_STEPS_PER_EPOCH = 4  # so that a few new events do not make up whole batches


@translate_system_errors()
def update(
    workdir: str | Path,
    log: Any,
    output: str | Path,
    *,
    items: ItemTableSource | None = None,
    item_embeddings: str | Path | None = None,
    overrides: Overrides | None = None,
    model: Model | type[Model] | None = None,
    components: Sequence[Component] = (),
) -> UpdateResults:
    """Scores a run's served model on new events, and then trains it on them in a new run directory.

    A second call resumes from the last checkpoint, or returns the stored results.

    Args:
        workdir: A finished run or update. It is only read.
        log: The new events alone or a longer log, as a path or a pandas or Polars frame. Events that the run already
            has are skipped.
        output: The new run directory. It does not depend on `workdir` once the update has finished.
        items: A later item table, as a path or a frame, for a run that was trained with one.
        item_embeddings: The path of the new items' vectors, for a run with `data.item_embeddings_path`.
        overrides: `update.*` fields, and `data.*` fields for reading `log`. For a run that stores no events,
            `data.path` is the new path of its original log.
        model: The class of a custom model, or an instance of it.
        components: The run's custom losses, task, augmentations, negative sampler and optimizer.

    Returns:
        The content of `update.json`.

    Raises:
        JaxrecError: If the run is unfinished, `log` is invalid or has no new event, `output` holds anything but this
            update, or training diverges.
    """
    validate_components(components)
    enable_compilation_cache()
    source, destination = RunDirectory.open(workdir), RunDirectory.from_path(output)
    _validate_output(source, destination, [log, items, item_embeddings])
    served_directory = source.get_served_directory()
    run_config = replace_unavailable_selection_metric(load_config(source, model, components, _TRAINING_KINDS))
    options = UpdateOverrides.parse(overrides or {}, run_config)
    config = run_config.override({"data.before": None, **options.settings})  # the old end of the log no longer applies

    served = _ServedModel(load_catalog(served_directory), load_selected_params(served_directory))
    dataset = _load_events(source, options.paths, components)
    if served_directory != source:
        dataset = dataset.merge_splits()
    dataset = dataset.align_cold_items(served.catalog.item_ids)
    input_config = create_input_config(config, dataset.metadata, options.input_range)
    merged = merge_events(dataset, _read_input(log, input_config), input_config)
    has_item_table = items is not None or item_embeddings is not None
    item_table = load_later_table(items, item_embeddings, config.data) if has_item_table else None
    for note in merged.dataset.metadata.notes:
        logger.info(note)
    catalog, updated_dataset = extend_catalog(config, served.catalog, merged.dataset, item_table)

    identity = {
        "source run": _compute_run_identity(source),
        "events": updated_dataset.fingerprint,
        "item table": None if item_table is None else item_table.fingerprint,
        **{f"update.{name}": value for name, value in asdict(options.update).items()},
    }
    with destination.lock():
        results = _read_results(destination, identity)
        if results is None:
            results = _score_old_model(source, config, served, merged)
            results["added"] = {
                "events": int(merged.is_new.sum()),
                "users": len(updated_dataset.user_ids) - len(dataset.user_ids),
                "items": catalog.item_count - served.catalog.item_count,
            }
            results |= {"data": updated_dataset.summarize(), "identity": identity}
            destination.write_json(UPDATE_FILE, results)
        if not destination.has_file("data.json"):
            _initialize_run(source, destination, config, updated_dataset)
        try:
            fit_model(_create_fit_job(destination, config, options.update, served, merged, catalog))
        except DivergenceError:
            raise DivergenceError(
                f"The loss turned NaN or infinite. Keep serving {source.path}, and update it again with a lower "
                "update.learning_rate_scale and another --output."
            ) from None
    logger.info(f"The updated model is in {destination.path}.")
    return UpdateResults(destination.read_json(UPDATE_FILE))


@dataclass
class _ServedModel:
    """The model that `jaxrec.load` returns for a run. `catalog` includes the item table's items with no event."""

    catalog: ItemCatalog
    params: Params

    def __post_init__(self) -> None:
        self.catalog = self.catalog.add_cold_items()


def _validate_output(source: RunDirectory, destination: RunDirectory, inputs: Sequence[Any]) -> None:
    if source.contains(destination):
        raise JaxrecError(
            f"The output, {destination.path}, is within the run that is updated, which must not change. "
            "Choose a new directory."
        )
    if destination.path.is_file():
        raise JaxrecError(f"{destination.path} is a file. The output must be a directory.")
    if not (destination.is_update or destination.is_empty):
        raise JaxrecError(f"{destination.path} holds other files and is not an update. Choose another --output.")
    input_paths = [path for path in inputs if isinstance(path, str | Path)]
    validate_output_paths([destination.path / UPDATE_FILE], input_paths, [source], replaced_run=destination)


def _load_events(source: RunDirectory, paths: Overrides, components: Sequence[Component]) -> Dataset:
    """Returns the run's stored events or, if it has none, reads its data again."""
    if (dataset := load_saved_dataset(source)) is not None:
        return dataset
    if source.is_update:
        raise JaxrecError(f"{source.path} has lost its events, which an update needs. Restore it from a copy.")
    try:
        return load_trained_dataset(source, paths, components)
    except JaxrecError as error:
        raise JaxrecError(
            f"{source.path} stores no events, so an update needs the data that it was trained on. Set data.path to an "
            f"unchanged copy, or train a new run on the whole log. Cause: {error}"
        ) from None


def _read_input(log: Any, config: DataConfig) -> Interactions:
    if not isinstance(log, str | os.PathLike):
        return parse_interactions(convert_to_polars(log), config, "The frame", for_training=True)
    config, first_day = resolve_reading_options(config)
    return read_interaction_files(Path(log).expanduser(), config, first_day=first_day, for_training=True)


def _compute_run_identity(source: RunDirectory) -> str:
    """Returns a digest that differs between any two trainings, whatever the path."""
    served_directory = source.get_served_directory()
    contents = (
        source.read_json("config.json"),
        source.read_json("data.json"),
        served_directory.read_json("history.json"),
    )
    return compute_fingerprint(json.dumps(contents))


def _read_results(destination: RunDirectory, identity: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the results of an earlier call, if there was one. Rejects those of another update."""
    if not destination.is_update:
        return None
    results = destination.read_json(UPDATE_FILE)
    if names := [name for name, value in identity.items() if results["identity"].get(name) != value]:
        raise JaxrecError(
            f"{destination.path} holds an update that differs in: {', '.join(names)}. Choose another --output."
        )
    return results


def _score_old_model(
    source: RunDirectory, config: Config, served: _ServedModel, merged: MergedEvents
) -> dict[str, Any]:
    """Logs the old model's score on the new events, and returns the entries of `update.json` that record it."""
    number = 1
    scores: list[Score] = []
    if source.is_update:
        previous = source.read_json(UPDATE_FILE)
        number, scores = previous["number"] + 1, previous["scores"]
    elif source.has_file("metrics.json"):
        scores = [create_score("the test split", source.read_metrics()["test"])]

    exclude_seen = source.read_json("data.json")["exclude_seen"]
    new_results = score_new_events(config, served.catalog, served.params, merged, exclude_seen)
    if new_results is None:
        logger.info("No new target has a history and follows the run's last event, so the old model is not scored.")
    else:
        period = ""
        if merged.dataset.metadata.has_times:
            period = f" (to {format_iso_timestamp(merged.dataset.events.timestamps_us.max())})"
        score = create_score(f"update {number}{period}", new_results)
        logger.info(format_drift(score, scores))
        scores = [*scores, score]
    return {"number": number, "source": str(source.path.absolute()), "before_update": new_results, "scores": scores}


def _initialize_run(source: RunDirectory, destination: RunDirectory, config: Config, dataset: Dataset) -> None:
    """Writes the files that define the new run. `data.json` is last."""
    save_config(destination, config)
    if source.has_file(PROBE_FILE):
        copy_file(source.path / PROBE_FILE, destination.path / PROBE_FILE)
    save_dataset(destination, dataset)
    destination.write_table("users.parquet", dataset.user_ids.to_frame())
    resolved_options = {"exclude_seen": source.read_json("data.json")["exclude_seen"], "refit": False}
    destination.write_json("data.json", asdict(dataset.metadata) | dataset.summarize() | resolved_options)


def _create_fit_job(
    destination: RunDirectory,
    config: Config,
    update_config: UpdateConfig,
    served: _ServedModel,
    merged: MergedEvents,
    catalog: ItemCatalog,
) -> FitJob:
    """Returns the job that continues from the served parameters or, for a counting model, counts every event again."""
    sequences = merged.dataset.train
    if not config.model.learns:
        return FitJob(destination, config, sequences, catalog)
    seed = int(np.random.default_rng([config.seed, len(merged.is_new)]).integers(2**32))  # differs between updates
    sequences = select_update_sequences(
        sequences,
        merged.is_untrained,
        max_length=config.data.max_len,
        replay_ratio=update_config.replay,
        min_sequence_count=_MIN_STEPS_PER_EPOCH * config.train.batch_size,
        rng=np.random.default_rng(seed),
    )
    served_sizes, days = build_model(config, served.catalog).sizes, catalog.time_encoder
    create_initial_params = partial(
        transfer_params,
        served.params,
        trained_sizes=replace(served_sizes, items=served_sizes.items - served.catalog.added_item_count),
        model=build_model(config, catalog),
        calendar_rows=served.catalog.time_encoder.encode_calendar(days.trained_days * days.unit_us),
        seed=seed,
    )
    training_config = replace(create_training_config(config, update_config), seed=seed)
    return FitJob(destination, training_config, sequences, catalog, create_initial_params=create_initial_params)
