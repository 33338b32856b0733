"""Measures time and memory on generated logs of up to 10 million events, 500,000 users and 1 million items."""

import argparse
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

import jaxrec
from benchmarks.measuring import (
    measure_median_seconds,
    print_header,
    print_row,
    run_first_step,
    run_jaxrec,
    run_task,
    write_large_log,
)
from benchmarks.training_setup import create_training_setup
from jaxrec.workflows.datasets import load_run_dataset


def resize_catalog(dataset, item_count):
    """Returns `dataset` with the same sequence lengths, and items sampled uniformly from a catalog of `item_count`."""
    item_indices = dataset.events.item_indices
    sampled_indices = np.random.default_rng(0).integers(1, item_count + 1, len(item_indices))
    return replace(
        dataset,
        item_ids=pl.int_range(item_count, eager=True).cast(pl.String),
        events=replace(dataset.events, item_indices=sampled_indices.astype(item_indices.dtype)),
        metadata=replace(dataset.metadata, items=item_count),
    )


def measure_step_milliseconds(config, dataset):
    """Returns the duration of one training step, from the median of three epochs."""
    setup = create_training_setup(config, dataset)
    state = setup.initial_state

    def run_epoch():
        nonlocal state
        state = setup.run_steps(state, setup.steps_per_epoch)

    return 1000 * measure_median_seconds(run_epoch) / setup.steps_per_epoch


def benchmark_steps(recipes, temporary_directory):
    """Prints each recipe's step time on a small and a large catalog."""
    print_header("Recipe", "Step on 20,000 items, ms", "On 1,000,000, ms", "Ratio")
    log_path = temporary_directory / "steps.parquet"
    jaxrec.generate_log(users=8000, items=20_000, mean_events=21).write_parquet(log_path)
    for recipe in recipes:
        config = jaxrec.get_config(f"log:{recipe}", {"data.path": log_path, "data.split": "leave_one_out"})
        dataset = load_run_dataset(config)
        small_ms = measure_step_milliseconds(config, resize_catalog(dataset, 20_000))
        large_ms = measure_step_milliseconds(config, resize_catalog(dataset, 1_000_000))
        print_row(recipe, small_ms, large_ms, large_ms / small_ms)


def run_training(config_name, overrides, run_directory):
    """Measures a whole run in a subprocess, whose output is the content of `metrics.json`."""
    override_flags = [f"--config.{name}={value}" for name, value in overrides.items()]
    return run_jaxrec("--config", config_name, *override_flags, "--workdir", run_directory, "--json")


def benchmark_log_size(fraction, stops_at_first_step, temporary_directory):
    """Prints a row for `fraction` of the full log: start-up with cold and warm caches, and then a run of one epoch.

    The cold start is also given as a multiple of the time to read and sort the same file.
    """
    config_name, log_path = "log:sasrec_sampled", write_large_log(fraction, temporary_directory)
    overrides = {
        "data.path": log_path,
        "data.split": "leave_one_out",
        "train.epochs": 1,
        "eval.validation_users": 10_000,
    }
    reading_s = json.loads(run_task("read_and_sort_log", path=log_path).stdout)["duration_s"]
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(temporary_directory / f"{fraction}-xla")
    cold = run_first_step(config_name, overrides, temporary_directory / f"{fraction}-cold")
    warm = run_first_step(config_name, overrides, temporary_directory / f"{fraction}-warm")
    start_cells = reading_s, cold.duration_s, cold.duration_s / reading_s, warm.duration_s
    if stops_at_first_step:
        print_row(f"{fraction:.0%} of the log", "", "", *start_cells, "", "", cold.peak_memory_gb, "")
        return
    process = run_training(config_name, overrides, temporary_directory / f"{fraction}-run")
    results = json.loads(process.stdout)
    print_row(
        *(f"{results['data'][key]:,}" for key in ("events", "users", "items")),
        *start_cells,
        results["timing"]["epoch_s"],
        results["timing"]["eval_s"],
        cold.peak_memory_gb,
        process.peak_memory_gb,
    )


def benchmark_tempo(temporary_directory):
    """Trains Tempo on a million items: four events in five have a unique item. The last 0.2% of events are held out."""
    log = jaxrec.generate_log(users=60_000, items=20_000, mean_events=22).with_row_index()
    has_unique_item = pl.col("index") % 5 > 0
    log = log.with_columns(item=pl.when(has_unique_item).then(pl.format("r{}", "index")).otherwise("item"))
    log_path = temporary_directory / "million.parquet"
    log.drop("index").write_parquet(log_path)
    overrides = {"data.path": log_path, "data.validation_from": 0.998, "data.test_from": 0.999, "train.epochs": 1}
    process = run_training("log", overrides, temporary_directory / "tempo")
    results = json.loads(process.stdout)
    print_header("Events", "Items", "Test users", "Epoch, s", "Test pass, s", "Total with refit, s", "Peak memory, GB")
    print_row(
        f"{results['data']['events']:,}",
        f"{results['data']['items']:,}",
        f"{results['test']['users']:,}",
        results["timing"]["epoch_s"],
        results["timing"]["eval_s"],
        process.duration_s,
        process.peak_memory_gb,
    )


def benchmark_update(fraction, temporary_directory):
    """Prints a row for an update with the last 1% of a log, from a run of one epoch. Each update compiles its steps."""
    log_path, directory = write_large_log(fraction, temporary_directory), temporary_directory / f"{fraction}-update"
    directory.mkdir()
    old_path, new_path, run_directory = directory / "old.csv", directory / "new.csv", directory / "run"
    run_task("split_log", path=log_path, old_path=old_path, new_path=new_path)
    overrides = {"data.path": old_path, "data.validation_from": 0.998, "data.test_from": 0.999, "train.refit": False}
    training = run_training("log:sasrec_sampled", overrides | {"train.epochs": 1}, run_directory)

    def use_empty_compilation_cache(name):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory / f"{name}-xla")
        return directory / name

    new_events, whole_log = (
        run_jaxrec(
            "update",
            "--workdir",
            run_directory,
            "--input",
            path,
            "--output",
            use_empty_compilation_cache(name),
            "--json",
        )
        for name, path in (("new-events", new_path), ("whole-log", log_path))
    )
    arguments = {"run_directory": run_directory, "log_path": new_path}
    python_call = run_task("update_with_frame", **arguments, output_directory=use_empty_compilation_cache("frame"))
    results = json.loads(new_events.stdout)
    print_row(
        f"{results['data']['events']:,}",
        f"{results['added']['events']:,}",
        training.duration_s,
        new_events.duration_s,
        whole_log.duration_s,
        json.loads(python_call.stdout)["duration_s"],
        whole_log.peak_memory_gb,
        sum(path.stat().st_size for path in (run_directory / "dataset").iterdir()) / 1e6,
    )


def main(temporary_directory):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shares",
        dest="fractions",
        type=float,
        nargs="*",
        default=[0.1, 1],
        help="fractions of the full log size (default: 0.1 1)",
    )
    parser.add_argument(
        "--steps",
        dest="recipes",
        nargs="*",
        default=["sasrec_sampled", "gsasrec"],
        help="recipes whose step is measured",
    )
    parser.add_argument("--starts-only", action="store_true", help="stop each run after its first step")
    parser.add_argument("--tempo", action="store_true", help="only train and test Tempo on a million items")
    parser.add_argument("--update", action="store_true", help="only measure jaxrec update, as with --shares 0.01 1")
    args = parser.parse_args()
    os.environ.update(
        TFDS_DATA_DIR=str(temporary_directory / "tfds"), XDG_CACHE_HOME=str(temporary_directory / "cache")
    )
    if args.tempo:
        benchmark_tempo(temporary_directory)
        return
    if args.update:
        update_titles = "`jaxrec update`, s", "With the whole log, s", "`jaxrec.update`, s"
        print_header("Events", "New", "A run of one epoch, s", *update_titles, "Peak memory, GB", "Stored events, MB")
        for fraction in args.fractions:
            benchmark_update(fraction, temporary_directory)
        return

    duration_titles = "Reading and sorting, s", "First step cold, s", "Ratio", "Warm, s", "Epoch, s", "Test pass, s"
    print_header("Events", "Users", "Items", *duration_titles, "Build, GB", "Train and test, GB")
    for fraction in args.fractions:
        benchmark_log_size(fraction, args.starts_only, temporary_directory)
    if args.recipes:
        benchmark_steps(args.recipes, temporary_directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
