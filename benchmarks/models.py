"""Measures an epoch of every recipe on one dataset, or of generated logs with the sizes of other datasets."""

import argparse
import tempfile
import time
from pathlib import Path

import jaxrec
from benchmarks.measuring import print_header, print_row
from benchmarks.peers import add_peer_python_flag, prepare_peer_python
from benchmarks.speed import measure_jaxrec, measure_peer
from jaxrec.config.models import build_catalog, build_model
from jaxrec.config.recipes import RECIPES
from jaxrec.workflows.datasets import load_run_dataset

PEER_MODEL_CLASSES = {"bert4rec": "BERT4RecModel", "hstu": "HSTUModel"}
# Arguments of `generate_log`, by config. The size of TemProxRec's Books is an estimate.
LOG_SIZES = {
    "sasrec_beauty": {"users": 52_024, "items": 57_289, "mean_events": 7.6},
    "sasrec_steam": {"users": 334_730, "items": 13_047, "mean_events": 11},
    "sasrec_ml1m": {"users": 6_040, "items": 3_416, "mean_events": 560},  # about 165 remain after removing repeats
    "book": {"users": 20_000, "items": 15_000, "mean_events": 45},
}


def benchmark_recipes(peer_python, temporary_directory):
    """Prints each recipe's epoch time on Video, and RecTools' for those in `PEER_MODEL_CLASSES`."""
    print_header("Recipe", "Epoch on Video, s", "RecTools, s", "Ratio")
    for recipe in RECIPES:
        if recipe == "content_neighbours":  # Video has no item table
            continue
        config = jaxrec.get_config(f"video:{recipe}")
        dataset = load_run_dataset(config)
        if not config.model.learns:
            start_time = time.perf_counter()
            build_model(config, build_catalog(config, dataset)).count(dataset.train)
            print_row(f"{recipe} (whole fit)", time.perf_counter() - start_time, "", "")
            continue
        epoch_s = measure_jaxrec(config, temporary_directory / recipe).epoch_s
        if recipe in PEER_MODEL_CLASSES:
            peer = measure_peer(peer_python, config, dataset, temporary_directory, PEER_MODEL_CLASSES[recipe])
            print_row(recipe, epoch_s, peer.epoch_s, f"{peer.epoch_s / epoch_s:.1f}x")
        else:
            print_row(recipe, epoch_s, "", "")


def benchmark_dataset_sizes(temporary_directory):
    """Prints the time of one epoch and one test pass for each of `LOG_SIZES`."""
    print_header(
        "Config, on generated data", "Users", "Items", "Events", "First epoch with compilation, s", "Test pass, s"
    )
    for config_name, log_size in LOG_SIZES.items():
        config = jaxrec.get_config(config_name, {"train.epochs": 1, "eval.validation_users": 1000})
        results = jaxrec.train(config, temporary_directory / config_name, jaxrec.generate_log(**log_size))
        counts = [f"{results['data'][key]:,}" for key in ("users", "items", "events")]
        print_row(config_name, *counts, results["timing"]["epoch_s"], results["timing"]["eval_s"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["models", "sizes"])
    add_peer_python_flag(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if args.table == "sizes":
            benchmark_dataset_sizes(Path(temporary_directory))
        else:
            benchmark_recipes(prepare_peer_python(args.peer_python), Path(temporary_directory))


if __name__ == "__main__":
    main()
