"""Replays the last 10% of a log in updates, and compares them with full refits and with no update.

The base run is trained on the first 90% of the events, and slice N is the Nth further percent. A model that has
learned slice N is scored on slice N + 1, with every basket that has a history as a target. A full refit is only the
last stage of `jaxrec train`: the selected number of epochs on all events so far, with no validation and no test.

Each row is appended to WORKDIR/results.csv when it is measured, and the same command resumes.
"""

import argparse
import csv
import resource
import shutil
from fractions import Fraction
from functools import partial
from pathlib import Path

import jax
import numpy as np
import polars as pl

import jaxrec
from benchmarks.measuring import get_raw_path, print_header, print_row, run_jaxrec, run_python
from benchmarks.result_files import read_rows
from jaxrec.common.files import write_atomically
from jaxrec.config.models import build_catalog
from jaxrec.data.merging import merge_events
from jaxrec.data.readers.files import read_interaction_files
from jaxrec.parallel.compilation_cache import enable_compilation_cache
from jaxrec.storage.catalog_files import load_catalog
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import load_config, load_selected_params
from jaxrec.workflows.datasets import load_run_dataset
from jaxrec.workflows.drift import score_new_events
from jaxrec.workflows.fit import FitJob, fit_model

BASE_PERCENT, SLICE_COUNT = 90, 10
SMALL_UPDATE_COUNT = 30  # they divide the first nine slices, so every tenth ends where a slice does
# The tested checkpoint has the first 80% of the log, so that an update's settings can be selected on the next 10%.
BASE_SETTINGS = {"data.validation_from": "0.889", "data.test_from": "0.945"}
REFIT_SCRIPT = "import sys; from benchmarks.update_replay import refit_model; refit_model(*sys.argv[1:])"


def write_events(log, start_percent, end_percent, path):
    """Writes the events between two percentiles of the timestamps, and returns `path`."""
    start, end = np.percentile(log["timestamp"], [start_percent, end_percent], method="lower")
    is_selected = pl.col("timestamp").is_between(start, end, "both" if end_percent == 100 else "left")
    with write_atomically(path) as temporary_path:  # stages may run in parallel
        log.filter(is_selected).write_csv(temporary_path)
    return path


def refit_model(base_directory, log_path, output_directory):
    """Trains the base run's config from its initialization on every event of `log_path`."""
    enable_compilation_cache()
    base = RunDirectory.open(base_directory)
    overrides = {"data.path": log_path, "train.epochs": base.read_json("chosen.json")["epoch"]}
    config = load_config(base).override(overrides)
    dataset = load_run_dataset(config).merge_splits()
    fit_model(FitJob(RunDirectory.from_path(output_directory), config, dataset.train, build_catalog(config, dataset)))


class Replay:
    """The models and the measurements in one directory. A model's name is that of its subdirectory."""

    def __init__(self, log_path, directory):
        self.log = pl.read_csv(log_path, schema_overrides={"user": pl.String, "item": pl.String})
        self.directory, self.results_path = directory, directory / "results.csv"
        if not self.results_path.exists():
            directory.mkdir(parents=True, exist_ok=True)
            self.results_path.write_text("model,measure,value\n")

    def get_value(self, model_name, measure):
        """Returns a stored measurement, or None."""
        rows = read_rows(self.results_path)
        return next(
            (float(row["value"]) for row in rows if (row["model"], row["measure"]) == (model_name, measure)), None
        )

    def add_value(self, model_name, measure, value):
        with self.results_path.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow([model_name, measure, value])

    def write_slices(self, start, end, name):
        """Writes the events after slice `start`, through slice `end`. A `start` of None is the start of the log."""
        start_percent = 0 if start is None else BASE_PERCENT + start
        return write_events(self.log, start_percent, BASE_PERCENT + end, self.directory / f"{name}.csv")

    def train_base(self):
        if not (self.directory / "base/refit/chosen.json").exists():
            config = jaxrec.get_config("log", BASE_SETTINGS | {"data.path": self.write_slices(None, 0, "base")})
            jaxrec.train(config, self.directory / "base")

    def measure_process(self, model_name, run_process):
        """Creates a model from nothing in a new process, unless its durations are stored."""
        if self.get_value(model_name, "cpu_s") is None:
            shutil.rmtree(self.directory / model_name, ignore_errors=True)
            start_s = get_child_cpu_seconds()
            self.add_value(model_name, "wall_s", run_process().duration_s)
            self.add_value(model_name, "cpu_s", get_child_cpu_seconds() - start_s)

    def measure_score(self, model_name, slice_number):
        """Stores a model's NDCG@10 on a slice. The histories have every earlier event, whichever the model."""
        if self.get_value(model_name, f"ndcg_slice_{slice_number}") is not None:
            return
        base, model_directory = RunDirectory(self.directory / "base"), RunDirectory(self.directory / model_name)
        history_path = self.write_slices(None, slice_number - 1, f"through-{slice_number - 1}")
        overrides = {"data.path": history_path, "eval.targets": "each"}
        config, catalog = load_config(base).override(overrides), load_catalog(model_directory)
        dataset = load_run_dataset(config).merge_splits().align_cold_items(catalog.item_ids)
        targets = read_interaction_files(
            self.write_slices(slice_number - 1, slice_number, f"slice-{slice_number}"), config.data
        )
        merged, params = merge_events(dataset, targets, config.data), load_selected_params(model_directory)
        results = score_new_events(config, catalog, params, merged, base.read_json("data.json")["exclude_seen"])
        self.add_value(model_name, f"ndcg_slice_{slice_number}", results["full"]["ndcg@10"])
        self.add_value(model_name, f"baskets_slice_{slice_number}", results["baskets"])

    def run_updates(self):
        source = self.directory / "base"
        for number in range(1, SLICE_COUNT + 1):
            name, log_path = f"update-{number}", self.write_slices(number - 1, number, f"slice-{number}")
            flags = "--workdir", source, "--input", log_path, "--output", self.directory / name
            self.measure_process(name, partial(run_jaxrec, "update", *flags))
            source = self.directory / name
            if number < SLICE_COUNT:
                self.measure_score(name, number + 1)
                self.measure_score("base/refit", number + 1)

    def run_small_updates(self):
        source, slices_per_update = self.directory / "base", Fraction(SLICE_COUNT - 1, SMALL_UPDATE_COUNT)
        for number in range(1, SMALL_UPDATE_COUNT + 1):
            name, end = f"small-update-{number}", number * slices_per_update
            if self.get_value(name, "bytes") is None:
                log_path = self.write_slices(float(end - slices_per_update), float(end), "small")
                results = jaxrec.update(source, log_path, self.directory / name)
                self.add_value(name, "events", results["data"]["events"])
                self.add_value(name, "items", results["data"]["items"])
                files = (path for path in (self.directory / name).rglob("*") if path.is_file())
                self.add_value(name, "bytes", sum(path.stat().st_size for path in files))
                jax.clear_caches()  # each catalog size has its own programs
            source = self.directory / name
            if end.denominator == 1:
                self.measure_score(name, int(end) + 1)

    def run_refit(self, number):
        name = f"refit-{number}"
        arguments = self.directory / "base", self.write_slices(None, number, "refit"), self.directory / name
        self.measure_process(name, partial(run_python, "-c", REFIT_SCRIPT, *arguments))
        self.measure_score(name, number + 1)

    def print_tables(self):
        """Prints every measured slice, the means over those that have a refit, and the sizes of the small updates."""
        rows = {}
        for number in range(1, SLICE_COUNT):
            measure, update, refit = f"ndcg_slice_{number + 1}", f"update-{number}", f"refit-{number}"
            small_update = f"small-update-{Fraction(number * SMALL_UPDATE_COUNT, SLICE_COUNT - 1)}"
            scores = [self.get_value(name, measure) for name in ("base/refit", update, small_update, refit)]
            rows[number + 1] = [*scores, self.get_value(update, "cpu_s"), self.get_value(refit, "cpu_s")]
        table = np.array(list(rows.values()), float)
        rows["Mean"] = table.mean(axis=0)
        if (has_refit := ~np.isnan(table[:, 3])).any():
            rows["Mean of the slices with a refit"] = table[has_refit].mean(axis=0)
        print_header("Slice", "No update", "Updates", "Small updates", "Full refit", "Update, CPU s", "Refit, CPU s")
        for title, values in rows.items():
            cells = zip(np.array(values, float), [4, 4, 4, 4, 0, 0], strict=True)
            print_row(title, *("" if np.isnan(value) else f"{value:.{digits}f}" for value, digits in cells))

        print_header("Small update", "Events", "Items", "Directory, bytes")
        for number in 1, SMALL_UPDATE_COUNT:
            values = [self.get_value(f"small-update-{number}", measure) for measure in ("events", "items", "bytes")]
            print_row(number, *("" if value is None else f"{value:,.0f}" for value in values))


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--log", type=Path, help="a user,item,timestamp file (default: logs/beauty-5core.csv)")
    parser.add_argument("--workdir", type=Path, default=Path("runs/update-replay"))
    stages = "updates", "small-updates"
    parser.add_argument("--stages", nargs="*", choices=stages, default=stages, help="default: both")
    parser.add_argument(
        "--refits",
        type=int,
        nargs="*",
        default=range(1, SLICE_COUNT),
        help="the slices to refit after (default: 1 to 9)",
    )
    args = parser.parse_args()
    enable_compilation_cache()
    replay = Replay(args.log or get_raw_path("logs/beauty-5core.csv"), args.workdir.absolute())
    replay.train_base()
    if "updates" in args.stages:
        replay.run_updates()
    if "small-updates" in args.stages:
        replay.run_small_updates()
    for number in args.refits:
        replay.run_refit(number)
    replay.print_tables()


if __name__ == "__main__":
    main()
