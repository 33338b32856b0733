"""Evaluates another tool's recommendation lists on a run's test targets."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import polars as pl

from jaxrec import __version__
from jaxrec.common.components import Component
from jaxrec.common.errors import JaxrecError, translate_system_errors
from jaxrec.common.fields import FieldScope
from jaxrec.common.files import TEMPORARY_PREFIX, write_files_atomically
from jaxrec.common.logs import get_logger
from jaxrec.common.paths import iterate_files
from jaxrec.config.schema import Overrides, create_default_config
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.sequences import SeenItems
from jaxrec.reporting.finished_runs import FinishedRun
from jaxrec.reporting.list_ranking import rank_lists
from jaxrec.reporting.list_reader import read_lists
from jaxrec.reporting.list_results import create_scored_rank_table, summarize_scored_ranks
from jaxrec.reporting.list_summary import ListSummary
from jaxrec.reporting.results import Results
from jaxrec.storage.catalog_files import load_catalog
from jaxrec.storage.output_protection import validate_output_paths
from jaxrec.storage.run_directory import FORMAT, SCORED_KEY, RunDirectory
from jaxrec.workflows.run_data import find_trained_run, load_trained_dataset, validate_path_overrides

logger = get_logger(__name__)

_OUTPUT_FILES = ("config.json", "ranks/test.parquet", "metrics.json")
_DISPLAYED_CUTOFF = 10


@translate_system_errors()
def score(
    workdir: str | Path,
    lists: Any,
    name: str,
    output: str | Path,
    seed: int = 0,
    overrides: Overrides | None = None,
    components: Sequence[Component] = (),
) -> Results:
    """Evaluates another tool's lists on a run's test targets, and writes a directory that `report` accepts.

    Each list is restricted to the items that the run ranks: its catalog, without the history's items if the run
    excludes seen items. A request with no list is a miss, and a metric whose cutoff exceeds the longest list is None.

    Args:
        workdir: A finished run, or a directory in its `evaluations/`. No model is loaded.
        lists: A pandas or Polars frame, or the path of a CSV or Parquet file, with the columns `user`, `rank` and
            `item`. If a user has several test requests, it also needs the `request` column of `export_split`.
        name: The model's name in tables.
        output: A new or empty directory, or one that was scored with the same `name` and `seed`.
        seed: The tool's seed. Directories with one `name` and different seeds form one row of a report.
        overrides: The paths of the run's data, if it has moved. The data is read only to find seen items.
        components: The run's custom splitter, if it has one.

    Returns:
        The content of `metrics.json`. Its `lists` entry counts what was removed, missing or irregular.

    Raises:
        JaxrecError: If the run is unfinished, the lists are invalid or use other ids, or `output` has other files.
    """
    identity = create_default_config().override({"recipe": name, "seed": seed})  # validates both values
    if not identity.recipe.strip():
        raise JaxrecError("name must not be empty.")
    validate_path_overrides(overrides or {})
    run_directory = RunDirectory.open(workdir)
    trained_directory = find_trained_run(run_directory)
    run_directory.read_completed_run_file("metrics.json")
    run = FinishedRun.from_directory(run_directory)

    output_directory = RunDirectory.from_path(output)
    input_path = Path(lists).expanduser().absolute() if isinstance(lists, str | Path) else None
    _require_replaceable(output_directory, identity.recipe, identity.seed, input_path)
    output_paths = [output_directory.path / file_name for file_name in _OUTPUT_FILES]
    input_paths = [input_path, *(overrides or {}).values()]
    validate_output_paths(output_paths, input_paths, [run_directory, trained_directory], replaced_run=output_directory)

    entries, catalog = read_lists(lists), load_catalog(trained_directory).add_cold_items()
    excluded_items = _find_excluded_items(run, trained_directory, catalog, overrides or {}, components)
    ranked_lists = rank_lists(entries, run.test_baskets, catalog.item_ids, excluded_items)
    rank_table = create_scored_rank_table(run, ranked_lists, catalog)
    results = Results(
        recipe=identity.recipe,
        seed=identity.seed,
        data=run.metrics["data"],
        best_epoch=0,
        epochs=0,
        target_time=None,
        metrics={key: entry for key, entry in run.stored_metrics.items() if f"full/{key}" in rank_table.columns},
        test=summarize_scored_ranks(run, rank_table, ranked_lists.summary.max_length),
        lists=asdict(ranked_lists.summary),
    )
    saved_config = _create_saved_config(run, identity.recipe, identity.seed, input_path)
    with write_files_atomically(output_paths) as temporary_paths:
        config_path, ranks_path, metrics_path = temporary_paths.values()
        config_path.write_text(json.dumps(saved_config, indent=1) + "\n")
        rank_table.write_parquet(ranks_path)
        metrics_path.write_text(json.dumps(results, indent=1) + "\n")
    _log_summary(ranked_lists.summary, output_directory)
    return results


def _require_replaceable(output_directory: RunDirectory, name: str, seed: int, input_path: Path | None) -> None:
    """Rejects a directory with other files than the input. A report would not find the runs below a scored one."""
    path = output_directory.path
    if path.exists() and not path.is_dir():
        raise JaxrecError(f"The output, {path}, is a file. Choose a new directory.")
    saved_config = output_directory.read_json("config.json") if output_directory.has_file("config.json") else None
    if isinstance(saved_config, dict) and SCORED_KEY in saved_config:
        saved_name, saved_seed = saved_config["settings"]["recipe"], saved_config["settings"]["seed"]
        if (saved_name, saved_seed) != (name, seed):
            raise JaxrecError(
                f"The output, {path}, holds the scores of {saved_name} with seed {saved_seed}. Choose a new directory."
            )
        return
    for file in iterate_files(path):
        if not (file.name.startswith(TEMPORARY_PREFIX) or file.absolute() == input_path):
            raise JaxrecError(f"The output, {path}, holds other files, such as {file.name}. Choose a new directory.")


def _find_excluded_items(
    run: FinishedRun,
    trained_directory: RunDirectory,
    catalog: ItemCatalog,
    overrides: Overrides,
    components: Sequence[Component],
) -> pl.DataFrame | None:
    """Returns the `basket` and `item_index` pairs that the run excludes, or None if its data is unavailable."""
    if not run.metrics["test"]["protocol"]["exclude_seen"]:
        return pl.DataFrame(schema={"basket": pl.Int64, "item_index": pl.Int64})
    try:
        dataset = load_trained_dataset(trained_directory, overrides, components)
    except JaxrecError as error:
        if overrides or components:
            raise
        logger.warning(f"Can't read the run's data to find seen items. {error}")
        return None
    baskets, dataset = run.test_baskets, dataset.align_cold_items(catalog.item_ids)
    user_indices = baskets["user"].replace_strict(dataset.user_ids, pl.int_range(len(dataset.user_ids), eager=True))
    sequences = dataset.events[user_indices.to_numpy()]
    histories = replace(sequences, end_offsets=sequences.start_offsets + baskets["history_length"].to_numpy())
    seen_items = SeenItems(histories, catalog.item_count)
    return pl.DataFrame({"basket": seen_items.sequence_indices, "item_index": seen_items.item_indices})


def _create_saved_config(run: FinishedRun, name: str, seed: int, input_path: Path | None) -> dict[str, Any]:
    """Returns a `config.json` with the run's data and protocol, and none of its model's settings."""
    scopes = FieldScope.DATA, FieldScope.PROTOCOL, FieldScope.IDENTITY
    components = run.run_directory.read_config()["components"]
    return {
        "format": FORMAT,
        "model": "scored lists",
        "components": {key: entry for key, entry in components.items() if run.component_scopes[key] in scopes},
        "settings": run.select_settings(*scopes) | {"recipe": name, "seed": seed},
        "versions": {"jaxrec": __version__},
        SCORED_KEY: {
            "workdir": str(run.run_directory.path.absolute()),
            "input": str(input_path) if input_path else None,
        },
    }


def _log_summary(summary: ListSummary, output_directory: RunDirectory) -> None:
    for sentence in summary.describe_input() + summary.describe_adjustments(_DISPLAYED_CUTOFF):
        logger.info(sentence)
    logger.info(f"The longest list has {summary.max_length:,} items, so metrics at larger cutoffs are blank.")
    logger.info(f"Wrote the scores to {output_directory.path}.")
