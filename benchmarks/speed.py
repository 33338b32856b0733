"""Measures jaxrec and RecTools one after the other, with the same data, model size, loss and batch size."""

import argparse
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

import jaxrec
from benchmarks import floor
from benchmarks.measuring import get_raw_path, measure_median_seconds, print_header, print_row, run_first_step
from benchmarks.peers import PeerOptions, add_peer_python_flag, prepare_peer_python, run_peer, write_peer_job
from jaxrec.workflows.datasets import load_run_dataset

LEAVE_ONE_OUT = {"data.split": "leave_one_out"}


@dataclass(frozen=True)
class Case:
    """A config to measure.

    Attributes:
        config_name: The argument of `jaxrec.get_config`.
        raw_path: The input file, relative to `JAXREC_RAW_DIR`, if the config does not name its own.
        is_generated: Whether the input is a generated log.
        overrides: Other field values.
    """

    config_name: str
    raw_path: str | None = None
    is_generated: bool = False
    overrides: dict = field(default_factory=dict)


@dataclass(frozen=True)
class JaxrecTiming:
    """The median epoch, the test pass, and validation's fraction of a run at the recipe's `train.validate_every`."""

    epoch_s: float
    test_s: float
    validation_fraction: float


CASES = {
    "games": Case("sasrec_games"),
    "video-temproxrec": Case("video"),  # RecTools has no TemProxRec, so its Games epoch is used
    "ml1m": Case("sasrec_ml1m", raw_path="logs/ml-1m-sequences.txt"),
    "ml1m-softmax": Case("sasrec_ml1m:sasrec_softmax", raw_path="logs/ml-1m-sequences.txt"),
    "video-softmax": Case("video:sasrec_softmax"),
    "toys": Case("log:sasrec", raw_path="logs/toys-5core-lines.txt"),
    "ml-small-softmax": Case("log:sasrec_softmax", raw_path="logs/ml-latest-small.csv", overrides=LEAVE_ONE_OUT),
    "generated": Case("log:sasrec", is_generated=True, overrides=LEAVE_ONE_OUT),
}
BENCHMARK_NAMES = [*CASES, "packing", "start"]


def create_case_overrides(case, temporary_directory):
    """Returns the field values of `case`, and writes its log if that is generated."""
    overrides = dict(case.overrides)
    if case.raw_path:
        overrides["data.path"] = get_raw_path(case.raw_path)
    if case.is_generated:
        overrides["data.path"] = temporary_directory / "generated.parquet"
        jaxrec.generate_log(users=8000, items=4000, mean_events=20, seed=5).write_parquet(overrides["data.path"])
    return overrides


def measure_peer(python, config, dataset, temporary_directory, model_class="SASRecModel", measures_top_10=False):
    """Trains RecTools' `model_class` for one epoch on `dataset`'s training events, with the sizes of `config`."""
    options = PeerOptions(model_class=model_class, measures_top_10=measures_top_10)
    return run_peer(python, "rectools", write_peer_job(config, dataset, temporary_directory), options)


def measure_jaxrec(config, run_directory):
    """Trains `config` for three epochs, and tests it."""
    timing = jaxrec.train(config.override({"train.epochs": 3, "train.validate_every": 2}), run_directory)["timing"]
    validation_s = json.loads((run_directory / "history.json").read_text())[-1]["validation_s"]
    validation_fraction = validation_s / (validation_s + config.train.validate_every * timing["epoch_s"])
    return JaxrecTiming(timing["epoch_s"], timing["eval_s"], validation_fraction)


def print_comparison(title, jaxrec_s, peer_s, floor_s, validation_fraction=None):
    """Prints one row of the main table."""
    print_row(
        title,
        jaxrec_s,
        peer_s,
        f"{peer_s / jaxrec_s:.1f}x",
        floor_s,
        f"{validation_fraction:.0%}" if validation_fraction else "",
    )


def measure_top_10_seconds(dataset, run_directory):
    """Returns the time to recommend 10 items to every user, from their training events."""
    user_indices, event_indices = dataset.train.get_flat_indices()
    item_ids = dataset.item_ids.gather(dataset.train.item_indices[event_indices] - 1)
    log = pl.DataFrame({"user": user_indices, "item": item_ids})
    recommender = jaxrec.load(run_directory)
    return measure_median_seconds(lambda: recommender.recommend(log))


def benchmark_cases(case_names, peer_python, temporary_directory):
    """Prints the main table, and returns jaxrec's timing of each case."""
    flops_per_second = floor.measure_peak_flops_per_second()
    print(f"Matrix multiplication: {flops_per_second / 1e9:.0f} GFLOP/s")
    print_header("Workload", "jaxrec, s", "RecTools, s", "Ratio", "Floor, s", "Validation fraction")
    timings, peer_timings = {}, {}
    for name in case_names:
        config = jaxrec.get_config(CASES[name].config_name, create_case_overrides(CASES[name], temporary_directory))
        dataset = load_run_dataset(config)
        timing = timings[name] = measure_jaxrec(config, temporary_directory / name)
        if name == "video-temproxrec":
            peer = peer_timings["games"]
        else:
            peer = measure_peer(peer_python, config, dataset, temporary_directory, measures_top_10=name == "games")
        peer_timings[name] = peer
        floor_s = floor.count_epoch_flops(config, dataset) / flops_per_second
        print_comparison(name, timing.epoch_s, peer.epoch_s, floor_s, timing.validation_fraction)
        if name == "games":
            floor_s = floor.count_ranking_flops(config, dataset) / flops_per_second
            print_comparison("games, both rankings", timing.test_s, peer.top_10_s, floor_s=floor_s)
            top_10_s = measure_top_10_seconds(dataset, temporary_directory / name)
            print_comparison("games, top 10", top_10_s, peer.top_10_s, floor_s=floor_s)
    return timings


def benchmark_packing(packed_epoch_s, temporary_directory):
    """Prints the Games epoch time without packing, relative to `packed_epoch_s`."""
    config = jaxrec.get_config("sasrec_games", {"train.users_per_row": 1})
    epoch_s = measure_jaxrec(config, temporary_directory / "padded").epoch_s
    print(f"\nGames with one user in each row: {epoch_s:.2f} s, {epoch_s / packed_epoch_s:.1f}x the packed epoch")


def benchmark_startup(temporary_directory):
    """Prints the time to the first step on Steam, after another process has filled the caches."""
    run_first_step("steam", {}, temporary_directory / "start-cold")
    process = run_first_step("steam", {}, temporary_directory / "start-warm")
    print(f"\nStart to first step on Steam, with warm caches: {process.duration_s:.1f} s")


def main(temporary_directory):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARK_NAMES)} (default: all)")
    add_peer_python_flag(parser)
    args = parser.parse_args()
    names = set(args.names or BENCHMARK_NAMES)
    if unknown_names := names - set(BENCHMARK_NAMES):
        parser.error(f"unknown names: {', '.join(sorted(unknown_names))}. Use any of {', '.join(BENCHMARK_NAMES)}.")
    if names & {"video-temproxrec", "packing"}:
        names.add("games")

    if case_names := [name for name in CASES if name in names]:
        timings = benchmark_cases(case_names, prepare_peer_python(args.peer_python), temporary_directory)
        if "packing" in names:
            benchmark_packing(timings["games"].epoch_s, temporary_directory)
    if "start" in names:
        benchmark_startup(temporary_directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
