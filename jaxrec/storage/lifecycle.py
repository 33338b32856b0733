"""Starts or resumes a run in a directory, without mixing two runs or losing a finished one."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import FieldScope
from jaxrec.common.files import copy_file, copy_tree, move_tree
from jaxrec.common.paths import list_directory
from jaxrec.config.schema import Config
from jaxrec.data.dataset import Dataset
from jaxrec.data.readers.files import convert_to_polars
from jaxrec.models import is_built_in
from jaxrec.models.base import Model
from jaxrec.models.probing import ModelProbe
from jaxrec.models.validation import validate_model
from jaxrec.objectives.tasks import Task
from jaxrec.storage.feature_files import FEATURES_DIRECTORY
from jaxrec.storage.model_probe import PROBE_FILE, require_same_model, save_model_probe
from jaxrec.storage.run_directory import FRAME_FILE, RunDirectory
from jaxrec.storage.saved_config import find_config_differences, save_config

# `chosen.json` is last, so that a run that is killed while moving these still counts as finished, and moves the rest.
_RESULT_ENTRIES = ("refit", "evaluations", "ranks", "metrics.json", "chosen.json")


@contextmanager
def write_temporary_frame(frame: Any) -> Iterator[Path | None]:
    """Yields the path of a temporary Parquet copy of a pandas or Polars frame, or None if `frame` is None."""
    if frame is None:
        yield None
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory) / FRAME_FILE
        convert_to_polars(frame).write_parquet(path)
        yield path


def require_compatible(run_directory: RunDirectory, config: Config) -> None:
    """Checks that `run_directory` is empty, or holds a run that `config` resumes.

    Raises:
        JaxrecError: If a field differs, other than the path of an input file, the division of work among devices, or
            a larger `train.epochs`.
    """
    if run_directory.is_update:
        raise JaxrecError(f"{run_directory.path} holds an update, which train can't resume. Choose another --workdir.")
    if not run_directory.has_file("config.json"):
        run_directory.require_empty()
        return
    differences = find_config_differences(RunDirectory.open(run_directory.path), config)
    for name, field in config.get_fields().items():
        if field.is_path or field.scope is FieldScope.EXECUTION:
            differences.pop(name, None)
    if "train.epochs" in differences and differences["train.epochs"][0] < config.train.epochs:
        del differences["train.epochs"]
    if differences:
        details = "; ".join(f"{name} was {old!r} and is now {new!r}" for name, (old, new) in differences.items())
        raise JaxrecError(f"{run_directory.path} holds a run with another config: {details}. Choose another --workdir.")


def initialize_run(
    run_directory: RunDirectory,
    config: Config,
    model: Model,
    task: Task,
    dataset: Dataset,
    resolved_options: dict[str, Any],
    frame_file: Path | None,
) -> None:
    """Writes the files that define a new run, or checks those of an existing one. The caller must hold the lock.

    Args:
        run_directory: An empty directory, or a run that `config` resumes.
        config: The validated config.
        model: `config.model` with its dimensions set.
        task: The training task, which determines whether the model must be causal.
        dataset: The run's dataset.
        resolved_options: Choices that depend on the data, which are stored in `data.json`.
        frame_file: The result of `write_temporary_frame`.
    """
    require_compatible(run_directory, config)
    is_initialized = run_directory.has_file("data.json")
    if is_initialized:
        run_directory.require_data_fingerprint(dataset.fingerprint)
        if run_directory.read_json("data.json").get("negatives") != resolved_options.get("negatives"):
            raise JaxrecError(f"{run_directory.path} holds a run with other negatives. Choose another --workdir.")

    has_config = run_directory.has_file("config.json")
    differences = find_config_differences(run_directory, config) if has_config else {}
    has_more_epochs = "train.epochs" in differences
    probe = _check_custom_model(run_directory, model, task, has_more_epochs)
    if has_more_epochs and run_directory.has_file("chosen.json"):
        _archive_results(run_directory, run_directory / f"earlier/epochs={differences['train.epochs'][0]}")
    if differences or not has_config:
        save_config(run_directory, config)
    if probe is not None:
        save_model_probe(run_directory, probe)
    if frame_file and not (is_initialized and run_directory.has_file(FRAME_FILE)):
        copy_file(frame_file, run_directory.path / FRAME_FILE)
    if not is_initialized:
        run_directory.write_table("users.parquet", dataset.user_ids.to_frame())
        run_directory.write_json("data.json", asdict(dataset.metadata) | dataset.summarize() | resolved_options)


def _check_custom_model(
    run_directory: RunDirectory, model: Model, task: Task, has_more_epochs: bool
) -> ModelProbe | None:
    """Rejects a custom model that leaks or whose code has changed. Returns its probe if the run must store it."""
    if is_built_in(type(model)):
        return None
    # Until the first checkpoint, nothing in the run depends on the code, so a corrected model can reuse the directory.
    is_finished = run_directory.has_file("chosen.json")
    if run_directory.has_file(PROBE_FILE) and (run_directory.has_checkpoint() or is_finished):
        require_same_model(run_directory, model, include_training=True)
        return None
    if is_finished and not has_more_epochs:  # a run without a probe, which only returns its stored results
        return None
    probe = ModelProbe(model)
    validate_model(probe, is_causal=task.requires_causal_model)
    return probe


def _archive_results(run_directory: RunDirectory, archive: RunDirectory) -> None:
    """Moves a finished run's results to `archive`, with copies of its selected checkpoint and its other files."""
    checkpoint = f"checkpoints/{run_directory.read_json('chosen.json')['step']}"
    for name in checkpoint, FEATURES_DIRECTORY:
        copy_tree(run_directory.path / name, archive.path / name)
    for file in list_directory(run_directory.path):
        if file.suffix in (".json", ".parquet") and file.name not in _RESULT_ENTRIES:
            copy_file(file, archive.path / file.name)
    for name in filter(run_directory.has_file, _RESULT_ENTRIES):
        move_tree(run_directory.path / name, archive.path / name)
