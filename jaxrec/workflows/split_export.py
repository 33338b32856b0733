"""Writes a run's or a config's split as files, for another tool to train on and to query."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
from jaxtyping import Int

from jaxrec.common.components import Component
from jaxrec.common.errors import JaxrecError, translate_system_errors
from jaxrec.common.files import write_files_atomically
from jaxrec.common.logs import get_logger
from jaxrec.common.paths import parse_path
from jaxrec.config.evaluation import resolve_eval_config
from jaxrec.config.schema import Config, Overrides
from jaxrec.data.dataset import SPLITS, Dataset
from jaxrec.data.indexing import find_basket_starts
from jaxrec.data.sequences import IS_TARGET_COLUMN, TYPE_COLUMN, WEIGHT_COLUMN
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.reporting.list_ranking import number_requests
from jaxrec.storage.output_protection import list_source_files, validate_output_paths
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.workflows.datasets import load_run_dataset
from jaxrec.workflows.run_data import find_trained_run, load_data_config, load_trained_dataset, validate_path_overrides

logger = get_logger(__name__)

_TABLE_NAMES = (*SPLITS, "test_histories", "test_requests", "items")
_FILE_FORMATS = ("csv", "parquet")
_EVENT_WEIGHT_NAME = "event_weight"


@translate_system_errors()
def export_split(
    source: str | Path | Config,
    output: str | Path,
    file_format: Literal["csv", "parquet"] = "csv",
    overrides: Overrides | None = None,
    components: Sequence[Component] = (),
) -> dict[str, Path]:
    """Writes a split as files, which are replaced together or not at all.

    `train`, `validation` and `test` have each split's events. A tool trains on `train`, and is queried with each row of
    `test_requests`, whose history is the first `history_length` rows of its user in `test_histories`. `items` is the
    catalog. `split.json` has the protocol, and the settings that read the first three files as a given split.

    Args:
        source: A run directory, or a config. No model is loaded.
        output: The directory to write to. Other files in it are kept.
        file_format: The format of the tables.
        overrides: Any fields for a config. For a run, only the paths of data that has moved.
        components: The run's custom splitter, if it has one.

    Returns:
        The path of each file, by its name without the extension.

    Raises:
        JaxrecError: If the run's data is unavailable or has changed, or a file would replace an input or a run's file.
    """
    if file_format not in _FILE_FORMATS:
        raise JaxrecError(f"file_format can't be {file_format!r}. The formats are {' and '.join(_FILE_FORMATS)}.")
    paths = list_output_paths(parse_path(output), file_format)
    if isinstance(source, Config):
        config = source.with_components(*components).override(overrides or {})
        validate_output_paths(paths.values(), _list_input_paths(config))
        dataset = load_run_dataset(config)
    else:
        validate_path_overrides(overrides or {})
        run_directory = RunDirectory.open(source)
        trained_directory = find_trained_run(run_directory)
        config = load_data_config(run_directory, overrides or {}, components)
        config = config.override({"eval.exclude_seen": _read_exclude_seen(run_directory)})
        validate_output_paths(paths.values(), _list_input_paths(config), [run_directory, trained_directory])
        dataset = load_trained_dataset(trained_directory, overrides or {}, components)

    examples = EvaluationExamples(dataset, "test", resolve_eval_config(config, dataset.metadata))
    tables = _create_tables(dataset, examples)
    with write_files_atomically(paths.values()) as temporary_paths:
        for name, table in tables.items():
            if file_format == "csv":
                table.write_csv(temporary_paths[paths[name]])
            else:
                table.write_parquet(temporary_paths[paths[name]])
        description = _describe_split(config, examples, tables, paths)
        temporary_paths[paths["split"]].write_text(json.dumps(description, indent=1) + "\n")

    sizes = ", ".join(f"{len(tables[split]):,} {split}" for split in SPLITS)
    logger.info(f"Wrote {sizes} events and {len(tables['test_requests']):,} test requests to {output}.")
    logger.info(
        f"Train on {paths['train'].name} only, and query with {paths['test_requests'].name} and "
        f"{paths['test_histories'].name}. {'Exclude' if examples.exclude_seen else 'Keep'} seen items in the lists."
    )
    if (event_types := dataset.metadata.event_types) is not None:
        logger.info(f"Only events of {', '.join(event_types.target_names)} are targets, and count as seen.")
    return paths


def list_output_paths(output_directory: Path, file_format: str) -> dict[str, Path]:
    """Returns the paths that `export_split` writes, by file name without the extension."""
    table_paths = {name: output_directory / f"{name}.{file_format}" for name in _TABLE_NAMES}
    return table_paths | {"split": output_directory / "split.json"}


def _list_input_paths(config: Config) -> list[str | Path | None]:
    field_paths = [field.value for field in config.get_fields().values() if field.is_path]
    return [*field_paths, *list_source_files(config.data.source)]


def _read_exclude_seen(run_directory: RunDirectory) -> bool:
    if run_directory.has_file("metrics.json"):  # a directory in `evaluations/` may have changed it
        return run_directory.read_metrics()["test"]["protocol"]["exclude_seen"]
    return run_directory.read_json("data.json")["exclude_seen"]


def _create_tables(dataset: Dataset, examples: EvaluationExamples) -> dict[str, pl.DataFrame]:
    events, tables = _create_event_table(dataset), {}
    for split, lengths in zip(SPLITS, dataset.split_lengths, strict=True):
        sequences = dataset.get_sequences_through_split(split)
        _, event_indices = replace(sequences, start_offsets=sequences.end_offsets - lengths).get_flat_indices()
        tables[split] = events[event_indices]

    # A user's histories are prefixes of one another, so only the last one is written.
    is_last_target = np.diff(examples.user_indices, append=-1) != 0
    _, event_indices = examples.histories[np.flatnonzero(is_last_target)].get_flat_indices()
    tables["test_histories"] = events[event_indices]
    tables["test_requests"] = _create_request_table(examples)
    tables["items"] = pl.DataFrame({"item": dataset.item_ids[: dataset.item_count]})
    return tables


def _create_event_table(dataset: Dataset) -> pl.DataFrame:
    """Returns every event in the dataset's order, with an `order` column if the times do not determine the baskets."""
    events = dataset.events
    user_indices, _ = events.get_flat_indices()
    table = pl.DataFrame(
        {"user": dataset.user_ids.gather(user_indices), "item": dataset.item_ids.gather(events.item_indices - 1)}
    )
    sort_keys = []
    if dataset.metadata.has_times:
        table = table.with_columns(time=_convert_to_datetimes(events.timestamps_us))
        sort_keys.append(events.timestamps_us)
    if not np.array_equal(dataset.basket_starts, find_basket_starts(events, sort_keys)):
        table = table.with_columns(order=pl.lit(pl.Series(dataset.basket_starts)))
        table = table.with_columns(pl.col("order").cum_sum().over("user"))
    if (event_types := dataset.metadata.event_types) is not None and events.type_indices is not None:
        table = table.with_columns(event_type=pl.Series(event_types.names).gather(events.type_indices - 1))
    if events.weights is not None:
        table = table.with_columns(pl.Series(_EVENT_WEIGHT_NAME, events.weights))
    # An extra column can also be the time or order column, which is already written.
    return table.with_columns(
        pl.Series(name, events.columns[name]) for name in _list_extra_columns(dataset) if name not in table.columns
    )


def _list_extra_columns(dataset: Dataset) -> list[str]:
    return [name for name in dataset.events.columns if name not in (TYPE_COLUMN, IS_TARGET_COLUMN, WEIGHT_COLUMN)]


def _create_request_table(examples: EvaluationExamples) -> pl.DataFrame:
    """Returns a row for each test basket, with the timestamp that a time-aware jaxrec model gets."""
    dataset, is_first_target = examples.dataset, np.diff(examples.basket_indices, prepend=-1) > 0
    histories = examples.histories[np.flatnonzero(is_first_target)]
    table = pl.DataFrame({"user": dataset.user_ids.gather(examples.user_indices[is_first_target])})
    table = table.with_columns(number_requests(pl.col("user")), history_length=histories.lengths)
    if not dataset.metadata.has_times:
        return table
    if examples.config.target_time:
        timestamps_us = examples.request_times[is_first_target]
    else:
        timestamps_us = histories.timestamps_us[histories.end_offsets - 1]
    return table.with_columns(time=_convert_to_datetimes(timestamps_us))


def _convert_to_datetimes(timestamps_us: Int[np.ndarray, " N"]) -> pl.Series:
    return pl.Series(timestamps_us).cast(pl.Datetime("us"))


def _describe_split(
    config: Config, examples: EvaluationExamples, tables: dict[str, pl.DataFrame], paths: dict[str, Path]
) -> dict[str, Any]:
    dataset, event_types = examples.dataset, examples.dataset.metadata.event_types
    settings = {
        "data.path": str(paths["train"].absolute()),
        "data.validation_path": str(paths["validation"].absolute()),
        "data.test_path": str(paths["test"].absolute()),
        "data.order_column": "order" if "order" in tables["train"].columns else "",
        "data.extra_columns": _list_extra_columns(dataset),
        "data.event_type_column": "" if event_types is None else "event_type",
        "data.target_event_types": [] if event_types is None else list(event_types.target_names),
        "data.weight_column": None if dataset.events.weights is None else _EVENT_WEIGHT_NAME,
        "data.null_values": [],
        "eval.targets": examples.config.targets if dataset.metadata.has_multi_event_periods else "last",
        "eval.tied_events": examples.config.tied_events,
        "eval.exclude_seen": examples.exclude_seen,
        "eval.target_time": examples.config.target_time,
    }
    return {
        "data": dataset.summarize() | {"label": config.label},
        "exclude_seen": examples.exclude_seen,
        "rows": {paths[name].name: len(table) for name, table in tables.items()},
        "settings": settings,
    }
