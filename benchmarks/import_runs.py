"""Adds the completed runs on one data set to results/accuracy.csv, with one row for each group of seeds."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.result_files import (
    ITEMS,
    REQUEST_TIMESTAMP,
    RESULTS_DIRECTORY,
    TIMESTAMPS,
    Row,
    get_row_key,
    read_rows,
    write_accuracy_rows,
)
from jaxrec.config.recipes import RECIPES
from jaxrec.evaluation.records import MetricResults
from jaxrec.reporting.results import Results
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.workflows.run_data import find_trained_run


@dataclass(frozen=True)
class Measurement:
    """The metrics of one seed of one model, with one set of inputs."""

    recipe: str  # in a sweep, followed by a space and the variant's name
    inputs: str
    seed: int
    test: MetricResults
    validation: MetricResults | None = None


def create_rows(paths: list[Path], study: str, data: str, hardware: str, variant: str = "") -> list[Row]:
    """Returns the rows of the completed runs in or under `paths`.

    Args:
        paths: Run directories or sweep directories.
        study: Value of the `study` field, by which a table selects its rows.
        data: Name of the data set in tables.
        hardware: Description of the machine that trained the runs.
        variant: Name of the variant, for runs that have none from a sweep.

    Raises:
        ValueError: If no run is complete, a recipe is not built in, the runs differ in their test data, or a row would
            have one seed twice.
    """
    files = [(path, file) for path in paths for file in path.rglob("metrics.json")]
    run_paths = sorted({file.parent for path, file in files if "evaluations" not in file.relative_to(path).parts})
    if not run_paths:
        raise ValueError(f"No metrics.json was found under {', '.join(map(str, paths))}.")
    results_by_path = {path: Results(RunDirectory.open(path).read_json("metrics.json")) for path in run_paths}
    fingerprints = {
        (results["data"]["fingerprint"], results["test"]["protocol"]["fingerprint"])
        for results in results_by_path.values()
    }
    if len(fingerprints) > 1:
        raise ValueError(f"The runs have {len(fingerprints)} data or protocol fingerprints. Import each separately.")

    groups = defaultdict(list)
    for path, results in results_by_path.items():
        for measurement in _iterate_measurements(find_trained_run(RunDirectory.open(path)), results):
            groups[measurement.recipe, measurement.inputs].append(measurement)
    first_results = results_by_path[run_paths[0]]
    test, split = first_results["test"], first_results["data"]["split"]
    if "popularity" in test and not variant:  # a learned model's run also evaluates this baseline
        groups.setdefault(("popularity", ITEMS), [Measurement("popularity", ITEMS, 0, test["popularity"])])

    shared_fields = {
        "study": study,
        "data": data,
        "protocol": "time split" if split == "time" else split.replace("_", "-"),
        "test_user_count": str(test["users"]),
        "cold_target_share": f"{test['cold_share']:.4f}",
        "hardware": hardware,
    }
    return [shared_fields | _summarize_seeds(measurements, variant) for measurements in groups.values()]


def merge_rows(existing_rows: list[Row], new_rows: list[Row]) -> list[Row]:
    """Returns `existing_rows` with each new row in place of the row with its key, or appended if there is none."""
    return list({get_row_key(row): row for row in [*existing_rows, *new_rows]}.values())


def _iterate_measurements(run_directory: RunDirectory, results: Results) -> Iterator[Measurement]:
    recipe = results["recipe"].partition(" ")[0]
    if recipe not in RECIPES:
        raise ValueError(f"The recipe {recipe!r} is not built in, so its inputs are unknown.")
    if not (RECIPES[recipe].model.reads_times and run_directory.read_json("data.json")["has_times"]):
        inputs = ITEMS
    elif results["target_time"]:
        inputs = REQUEST_TIMESTAMP
    else:
        inputs = TIMESTAMPS
    test = results["test"]
    yield Measurement(results["recipe"], inputs, results["seed"], test, results["validation"])
    if inputs == REQUEST_TIMESTAMP:
        yield Measurement(results["recipe"], TIMESTAMPS, results["seed"], test["without_target_time"])


def _summarize_seeds(measurements: list[Measurement], default_variant: str) -> Row:
    first, seeds = measurements[0], [measurement.seed for measurement in measurements]
    if len(set(seeds)) < len(seeds):
        raise ValueError(f"The runs of {first.recipe!r} have seeds {seeds}. Import each variant with its --variant.")
    model, _, variant = first.recipe.partition(" ")
    row = {"model": model, "variant": variant or default_variant, "inputs": first.inputs, "seed_count": str(len(seeds))}
    for protocol, metrics in {"sampled": ["hr", "ndcg"], "full": ["hr", "recall", "ndcg"]}.items():
        for metric in metrics:
            values = [measurement.test[protocol][f"{metric}@10"] for measurement in measurements]
            row[f"{protocol}_{metric}"] = f"{statistics.mean(values):.4f}"
            if metric == "ndcg" and len(values) > 1:
                row[f"{protocol}_ndcg_std"] = f"{statistics.stdev(values):.4f}"
        if all(measurement.validation for measurement in measurements):
            values = [measurement.validation[protocol]["ndcg@10"] for measurement in measurements]
            row[f"validation_{protocol}_ndcg"] = f"{statistics.mean(values):.4f}"
    return row | _summarize_cold_items([measurement.test for measurement in measurements])


def _summarize_cold_items(tests: list[Any]) -> Row:
    """Returns the fields on warm and cold targets, if every run has some targets outside its training catalog."""
    if not all(test.get("cold_share") and "target training" in test["slices"] for test in tests):
        return {}
    slices = [test["slices"]["target training"] for test in tests]
    values = {
        f"{name}_{metric}": [run_slices[name]["full"][f"{metric}@10"] for run_slices in slices]
        for name, metric in [("warm", "hr"), ("warm", "ndcg"), ("cold", "hr")]
    }
    values["cold_list_share"] = [test.get("cold_list_share", 0.0) for test in tests]
    return {name: f"{statistics.mean(run_values):.4f}" for name, run_values in values.items()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="run directories or sweep directories")
    parser.add_argument("--study", required=True, help="the study that a table in render_tables.py selects")
    parser.add_argument("--data", required=True, help="the data set's name in tables")
    parser.add_argument("--hardware", required=True, help="the machine that trained the runs")
    parser.add_argument("--variant", default="", help="the variant's name, for runs that have none from a sweep")
    parser.add_argument("--protocol", help="the protocol's name in tables (default: the name of the split)")
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "accuracy.csv")
    args = parser.parse_args(argv)
    try:
        rows = create_rows(args.paths, args.study, args.data, args.hardware, args.variant)
    except ValueError as error:
        parser.error(str(error))
    if args.protocol:
        rows = [row | {"protocol": args.protocol} for row in rows]
    existing_rows = read_rows(args.output) if args.output.exists() else []
    write_accuracy_rows(args.output, merge_rows(existing_rows, rows))
    print(f"Wrote {len(rows)} rows to {args.output}.")


if __name__ == "__main__":
    main()
