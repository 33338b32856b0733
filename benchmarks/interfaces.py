"""Measures each command and Python call, on a small and a large generated log."""

import argparse
import gzip
import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxrec
from benchmarks.measuring import (
    measure_median_seconds,
    print_header,
    print_row,
    run_jaxrec,
    run_python,
    run_task,
    write_large_log,
)
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.files import read_interaction_files
from jaxrec.storage.run_directory import RunDirectory

LOG_SIZES = {"small": (1000, 500), "large": (30_000, 25_500)}  # user count and item count
LARGE_LOG_FRACTIONS = (0.3, 1)
STEAM_REVIEW_COUNT = 300_000
LOAD_SCRIPT = "import sys, jaxrec; jaxrec.load(sys.argv[1])"


def write_steam_reviews(path):
    """Writes generated lines of about 550 bytes, in the format of the raw Steam download."""
    word_indices = np.random.default_rng(0).integers(5000, size=(1000, 70))
    texts = [" ".join(f"w{word_index}" for word_index in row[:-1]) for row in word_indices]
    with gzip.open(path, "wt", compresslevel=1) as file:
        for n in range(STEAM_REVIEW_COUNT):
            file.write(
                f"{{u'username': u'player{n % 90_000}', u'hours': 2.5, u'product_id': u'{n % 7000}', u'page': 3, "
                f"u'date': u'2016-07-{1 + n % 28:02}', u'text': u'{texts[n % 1000]}', u'early_access': False}}\n"
            )


def write_run_copies(run_directory, output_directory):
    """Writes 100 copies of a run without its checkpoints, labeled as 20 recipes with 5 seeds each."""
    for copy_index in range(100):
        recipe_index, seed = divmod(copy_index, 5)
        copy = RunDirectory(output_directory / str(copy_index))
        shutil.copytree(run_directory, copy.path, ignore=shutil.ignore_patterns("checkpoints"))
        saved_config = copy.read_json("config.json")
        saved_config["settings"]["recipe"] = f"model{recipe_index}"
        copy.write_json("config.json", saved_config)
        copy.write_json("metrics.json", copy.read_json("metrics.json") | {"seed": seed})


def measure_operations(user_count, item_count, directory):
    """Trains a run in `directory`, and returns a table column: each operation's duration by its row title."""
    directory.mkdir()
    log = jaxrec.generate_log(user_count, item_count)
    log_path, run_directory = directory / "log.csv", directory / "run"
    log.write_csv(log_path)
    overrides = {"data.path": log_path, "data.split": "leave_one_out", "train.epochs": 1}
    jaxrec.train(jaxrec.get_config("log", overrides), run_directory)
    write_run_copies(run_directory, directory / "copies")
    recommender = jaxrec.load(run_directory)
    recommender.recommend(log)
    requests = iter([[f"i{item}" for item in range(1 + index % 80)]] for index in range(201))

    commands = {
        "`jaxrec --help`, s": ["--help"],
        "`jaxrec audit`, s": ["audit", "--input", log_path],
        "`jaxrec evaluate`, s": ["evaluate", "--workdir", run_directory],
        "`jaxrec recommend`, s": [
            "recommend",
            "--workdir",
            run_directory,
            "--input",
            log_path,
            "--output",
            directory / "top.csv",
        ],
        "`jaxrec export`, s": ["export", "--workdir", run_directory, "--output", directory / "export"],
        "`jaxrec report` of 100 runs, s": ["report", directory / "copies"],
        "`jaxrec report` of one run, with HTML, s": ["report", run_directory, "--output", directory / "report.html"],
    }
    command_durations_s = {title: run_jaxrec(*arguments).duration_s for title, arguments in commands.items()}
    cold_load_s = run_python("-c", LOAD_SCRIPT, run_directory).duration_s
    warm_load_s = measure_median_seconds(lambda: jaxrec.load(run_directory))
    all_users_s = measure_median_seconds(lambda: recommender.recommend(log), repeat_count=1)
    one_user_s = measure_median_seconds(lambda: recommender.recommend(next(requests)), repeat_count=200)
    similar_items_s = measure_median_seconds(lambda: recommender.similar_items(log["item"][0]), repeat_count=50)
    return {
        "Items": f"{recommender.catalog.item_count:,}",
        **command_durations_s,
        "`jaxrec.load` in a new process, with imports, s": cold_load_s,
        "`jaxrec.load`, s": warm_load_s,
        "`recommend`, every user, s": all_users_s,
        "`recommend`, one user, ms": 1000 * one_user_s,
        "`similar_items`, one item, ms": 1000 * similar_items_s,
    }


def benchmark_operations(temporary_directory):
    """Prints the duration of every operation, with one column for each of `LOG_SIZES`."""
    columns = [
        measure_operations(user_count, item_count, temporary_directory / name)
        for name, (user_count, item_count) in LOG_SIZES.items()
    ]
    print_header("Operation", *(f"{user_count:,} users" for user_count, _ in LOG_SIZES.values()))
    for title in columns[0]:
        print_row(title, *(column[title] for column in columns))


def benchmark_large_files(run_directory, temporary_directory):
    """Prints the time to read large files, and to recommend for their users with the run in `run_directory`."""
    print_header("CSV rows", "Reading and sorting, s", "`jaxrec recommend` with the small run, s", "Peak memory, GB")
    output_path = temporary_directory / "top.parquet"
    for fraction in LARGE_LOG_FRACTIONS:
        log_path = write_large_log(fraction, temporary_directory)
        reading = json.loads(run_task("read_and_sort_log", path=log_path).stdout)
        process = run_jaxrec("recommend", "--workdir", run_directory, "--input", log_path, "--output", output_path)
        print_row(f"{reading['event_count']:,}", reading["duration_s"], process.duration_s, process.peak_memory_gb)

    reviews_path = temporary_directory / "steam.json.gz"
    write_steam_reviews(reviews_path)
    start_time = time.perf_counter()
    line_count = len(read_interaction_files(reviews_path, DataConfig()).events)
    print(f"\nGzipped Steam reviews: {line_count / (time.perf_counter() - start_time):,.0f} lines per second")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-large-files", action="store_true", help="skip the files with millions of rows")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_operations(Path(temporary_directory))
        if not args.no_large_files:
            benchmark_large_files(Path(temporary_directory, "small", "run"), Path(temporary_directory))


if __name__ == "__main__":
    main()
