"""Compares the time of a training step with and without item features, on Amazon Beauty 5-core."""

import argparse
import statistics
import tempfile
import time

import jaxrec
from benchmarks.measuring import get_raw_path, print_header, print_row
from benchmarks.training_setup import create_training_setup
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.workflows.catalogs import load_or_build_catalog
from jaxrec.workflows.datasets import load_run_dataset

STEP_COUNT, ROUND_COUNT = 30, 5


def measure_step_seconds(setups, clock):
    """Returns the median step time of each setup. They alternate, so that a change in load affects all of them."""
    states = [setup.run_steps(setup.initial_state, 1) for setup in setups]
    durations_s = [[] for _ in setups]
    for _ in range(ROUND_COUNT):
        for index, setup in enumerate(setups):
            start_s = clock()
            states[index] = setup.run_steps(states[index], STEP_COUNT)
            durations_s[index].append((clock() - start_s) / STEP_COUNT)
    return [statistics.median(values) for values in durations_s]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["tempo", "sasrec_sampled"])
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time instead of wall-clock time")
    args = parser.parse_args()
    overrides = {"data.path": get_raw_path("logs/beauty-5core.csv"), "data.split": "leave_one_out"}
    items_path = get_raw_path("items/beauty-5core.csv")
    print_header("Recipe", "Step with ids alone, ms", "Step with item features, ms", "Ratio")
    for recipe in args.recipes:
        config = jaxrec.get_config(f"log:{recipe}", overrides)
        dataset = load_run_dataset(config)
        with tempfile.TemporaryDirectory() as empty_directory:
            catalog = load_or_build_catalog(RunDirectory.from_path(empty_directory), config, dataset, items_path)
        setups = [create_training_setup(config, dataset), create_training_setup(config, dataset, catalog)]
        id_s, feature_s = measure_step_seconds(setups, time.process_time if args.cpu_time else time.perf_counter)
        print_row(f"`{recipe}`", 1000 * id_s, 1000 * feature_s, feature_s / id_s)


if __name__ == "__main__":
    main()
