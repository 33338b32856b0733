"""Functions that the benchmarks run in a new process, through `measuring.run_task`."""

import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import jax
import polars as pl

import jaxrec
from jaxrec.data.indexing import IndexedInteractions
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.files import read_interaction_files


@dataclass(frozen=True)
class ExitAfterFirstStep(jaxrec.Callback):
    """Ends the process without cleanup. The loop first calls `on_steps_end` after a single step."""

    def on_steps_end(self, context):
        os._exit(0)


def train_first_step(config_name, overrides, run_directory):
    """Starts a run, and exits after its first training step."""
    jaxrec.train(jaxrec.get_config(config_name, overrides).with_components(ExitAfterFirstStep()), run_directory)
    sys.exit(f"{config_name} finished in {run_directory} without a training step.")


def train_runs(config_name, overrides, run_directories):
    """Trains and tests one config in each of `run_directories`."""
    for run_directory in run_directories:
        jaxrec.train(jaxrec.get_config(config_name, overrides), run_directory)


def sweep_seeds(config_name, recipe, overrides, seed_count, output_directory):
    """Trains `seed_count` seeds in parallel. Exits with an error if any run fails."""
    grid = jaxrec.Sweep([config_name], [recipe], seeds=range(seed_count), overrides=overrides)
    if failed_runs := jaxrec.sweep(grid, output_directory, parallel_runs=seed_count).failed:
        sys.exit(f"These runs failed: {failed_runs}")


def update_with_frame(run_directory, log_path, output_directory):
    """Prints the duration of `jaxrec.update` on a log that is in memory, without imports, as JSON."""
    log, update = pl.read_csv(log_path), jaxrec.update
    start_time = time.perf_counter()
    update(run_directory, log, output_directory)
    print(json.dumps({"duration_s": time.perf_counter() - start_time}))


def split_log(path, old_path, new_path):
    """Writes the last 1% of a log's events to `new_path`, and the others to `old_path`."""
    log, is_new = pl.read_csv(path), pl.col("time") > pl.col("time").quantile(0.99)
    log.filter(~is_new).write_csv(old_path)
    log.filter(is_new).write_csv(new_path)


def print_devices():
    """Prints JAX's version and default devices, as JSON."""
    devices = jax.devices()
    description = f"{len(devices)} x {devices[0].device_kind}"
    print(json.dumps({"jax_version": jax.__version__, "platform": devices[0].platform, "devices": description}))


def write_log(user_count, item_count, path):
    """Writes a generated log as CSV, with timestamps in epoch seconds."""
    log = jaxrec.generate_log(user_count, item_count, mean_events=22)
    log.with_columns(pl.col("time").dt.epoch("s")).write_csv(path)


def read_and_sort_log(path):
    """Prints the event count of a log and the time to read, index and sort it, as JSON."""
    start_time = time.perf_counter()
    interactions = read_interaction_files(Path(path), DataConfig())
    IndexedInteractions.from_interactions(interactions)
    print(json.dumps({"event_count": len(interactions.events), "duration_s": time.perf_counter() - start_time}))


TASKS = {
    task.__name__: task
    for task in (
        train_first_step,
        train_runs,
        sweep_seeds,
        print_devices,
        write_log,
        read_and_sort_log,
        split_log,
        update_with_frame,
    )
}

if __name__ == "__main__":
    TASKS[sys.argv[1]](**json.loads(sys.argv[2]))
