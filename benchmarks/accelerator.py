"""Measures jaxrec on JAX's default devices. Each result is printed and appended to a CSV file as it arrives.

epochs       an epoch, against RecTools with loader workers and against the PyTorch SASRec of torch_peer.py
steam        configs/steam.py from start to results, with empty dataset and compilation caches
seeds        a sweep of sasrec_games over 16 seeds in parallel, against one seed
determinism  the cost of deterministic GPU operations, and whether two runs with one seed have equal parameters
metrics      the test metrics of full recipes, against the CPU's in results/accuracy.csv

Every measurement runs in a subprocess with a timeout. A failure is recorded, and the other measurements continue.
"""

import argparse
import csv
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np

from benchmarks.measuring import compute_warm_median, create_task_arguments, print_header, print_row
from benchmarks.peers import PeerOptions, add_peer_python_flag, prepare_peer_python, run_peer, write_peer_job
from benchmarks.result_files import RESULTS_DIRECTORY, get_row_key, read_rows
from benchmarks.speed import CASES, Case, create_case_overrides
from jaxrec import get_config
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import load_selected_params
from jaxrec.workflows.datasets import load_run_dataset

WORKLOADS = {name: CASES[name] for name in ("games", "ml1m-softmax", "video-softmax")} | {"steam": Case("steam")}
CPU_ROW_KEYS = {
    "games": ("sasrec", "Games", "leave-one-out", "sasrec", "", "items"),
    "video-softmax": ("temproxrec", "Video", "leave-one-out", "sasrec_softmax", "", "items"),
    "steam": ("temproxrec", "Steam", "leave-one-out", "temproxrec", "", "request timestamp"),
}
COLUMNS = ("part", "workload", "quantity", "value")
TIMED_EPOCH_COUNT = 8
TIMING_OVERRIDES = {"train.epochs": TIMED_EPOCH_COUNT, "train.validate_every": TIMED_EPOCH_COUNT}
RECTOOLS_EPOCH_COUNT = 3


class Benchmark:
    """Starts the subprocesses, and records the results.

    Attributes:
        args: The command's arguments.
        overrides: Field values that take precedence in every run.
        failure_count: The number of measurements that raised an exception.
        peer_device: PyTorch's name for the kind of device that JAX uses, or `cpu` if it has none.
    """

    def __init__(self, args, temporary_directory):
        self.args, self.temporary_directory = args, temporary_directory
        self.overrides = dict(args.override)
        self.failure_count = 0
        self.peer_device = "cpu"
        self._row_prefix = ()
        self._shared_cache_directory = self.create_directory()

    def create_directory(self):
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))

    def record_value(self, quantity, value):
        row = (*self._row_prefix, quantity, f"{value:.4g}" if isinstance(value, float) else value)
        print_row(*row)
        with self.args.output.open("a", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerows([row] if file.tell() else [COLUMNS, row])

    @contextmanager
    def start_measurement(self, part_name, workload):
        """Labels the values that the block records, and records any exception instead of raising it."""
        self._row_prefix = part_name, workload
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failure_count += 1
            self.record_value("error", type(error).__name__)

    def run_python(self, arguments, has_cold_cache=False, environment=None):
        """Runs this interpreter, and returns its wall time and output. A cold compilation cache is a new directory."""
        cache_directory = self.create_directory() if has_cold_cache else self._shared_cache_directory
        variables = os.environ | {"XDG_CACHE_HOME": str(cache_directory)} | (environment or {})
        variables.pop("JAX_COMPILATION_CACHE_DIR", None)
        command, start_time = [sys.executable, *map(str, arguments)], time.monotonic()
        stdout = subprocess.check_output(command, env=variables, timeout=self.args.timeout, text=True)
        return time.monotonic() - start_time, stdout

    def filter_workloads(self, *workloads):
        return [workload for workload in workloads if not self.args.workload or workload in self.args.workload]

    def get_overrides(self, workload, overrides):
        return create_case_overrides(WORKLOADS[workload], self.temporary_directory) | overrides | self.overrides

    def train_runs(self, workload, overrides, run_count=1, environment=None):
        """Trains one config `run_count` times in one subprocess, and returns each `RunDirectory`."""
        paths = [self.create_directory() / "run" for _ in range(run_count)]
        arguments = create_task_arguments(
            "train_runs",
            config_name=WORKLOADS[workload].config_name,
            overrides=self.get_overrides(workload, overrides),
            run_directories=paths,
        )
        self.run_python(arguments, environment=environment)
        return [RunDirectory(path) for path in paths]

    def record_setup(self):
        with self.start_measurement("setup", ""):
            self.record_value("start_time", time.strftime("%Y-%m-%dT%H:%M:%S%z"))
            self.record_value("arguments", " ".join(sys.argv[1:]))
            self.record_value("xla_flags", os.environ.get("XLA_FLAGS", ""))
            _, stdout = self.run_python(create_task_arguments("print_devices"))
            devices = json.loads(stdout.splitlines()[-1])
            self.peer_device = "cuda" if devices["platform"] == "gpu" else "cpu"
            for name, value in (devices | {"peer_device": self.peer_device}).items():
                self.record_value(name, value)


def read_epoch_seconds(run_directory):
    """Returns the median duration of a run's epochs after the first, which includes compilation."""
    return compute_warm_median([epoch["epoch_s"] for epoch in run_directory.read_json("history.json")])


def record_test_metrics(benchmark, workload, run_directory):
    """Records a run's test NDCG@10 with the CPU's mean and, if that has several seeds, their standard deviation."""
    cpu_rows = {get_row_key(row): row for row in read_rows(RESULTS_DIRECTORY / "accuracy.csv")}
    cpu_row, test_results = cpu_rows[CPU_ROW_KEYS[workload]], run_directory.read_json("metrics.json")["test"]
    for protocol in ("sampled", "full"):
        field = f"{protocol}_ndcg"
        benchmark.record_value(field, test_results[protocol]["ndcg@10"])
        benchmark.record_value(f"cpu_{field}", cpu_row[field])
        if cpu_row[f"{field}_std"]:
            benchmark.record_value(f"cpu_{field}_std", cpu_row[f"{field}_std"])


def benchmark_epochs(benchmark):
    args = benchmark.args
    peer_options = {
        "torch": PeerOptions(benchmark.peer_device, TIMED_EPOCH_COUNT),
        "rectools": PeerOptions(benchmark.peer_device, RECTOOLS_EPOCH_COUNT, loader_worker_count=args.loader_workers),
    }
    for workload in benchmark.filter_workloads("games", "ml1m-softmax", "video-softmax"):
        job = None
        with benchmark.start_measurement("epochs", workload):
            (run_directory,) = benchmark.train_runs(workload, TIMING_OVERRIDES)
            epoch_s = read_epoch_seconds(run_directory)
            benchmark.record_value("jaxrec_epoch_s", epoch_s)
            benchmark.record_value("jaxrec_last_loss", run_directory.read_json("history.json")[-1]["loss"])
            config = get_config(WORKLOADS[workload].config_name, benchmark.get_overrides(workload, {}))
            job = write_peer_job(config, load_run_dataset(config), benchmark.create_directory())
        if job is None:
            continue
        for peer_name, options in peer_options.items():
            with benchmark.start_measurement("epochs", workload):
                timing = run_peer(prepare_peer_python(args.peer_python), peer_name, job, options, args.timeout)
                benchmark.record_value(f"{peer_name}_epoch_s", timing.epoch_s)
                benchmark.record_value(f"speedup_over_{peer_name}", timing.epoch_s / epoch_s)
                if timing.losses:
                    benchmark.record_value(f"{peer_name}_last_loss", timing.losses[-1])


def benchmark_steam(benchmark):
    with benchmark.start_measurement("steam", "steam"):
        run_directory = RunDirectory(benchmark.create_directory() / "run")
        flags = [f"--config.{name}={value}" for name, value in benchmark.overrides.items()]
        duration_s, _ = benchmark.run_python(
            ["-m", "jaxrec.main", "--config", "steam", "--workdir", run_directory.path, *flags],
            has_cold_cache=True,
            environment={"TFDS_DATA_DIR": str(benchmark.create_directory())},
        )
        benchmark.record_value("start_to_results_s", duration_s)
        benchmark.record_value("first_epoch_s", run_directory.read_json("history.json")[0]["epoch_s"])
        timing = run_directory.read_json("metrics.json")["timing"]
        for name in ("epoch_s", "train_s", "validation_s", "eval_s"):
            benchmark.record_value(name, timing[name])
        record_test_metrics(benchmark, "steam", run_directory)


def measure_sweep(benchmark, seed_count):
    """Returns the wall time of a sweep with a cold compilation cache, and the time for one epoch of every seed."""
    output_directory = benchmark.create_directory()
    arguments = create_task_arguments(
        "sweep_seeds",
        config_name="sasrec_games",
        recipe="sasrec",
        overrides={"train.epochs": benchmark.args.sweep_epochs} | benchmark.overrides,
        seed_count=seed_count,
        output_directory=output_directory,
    )
    duration_s, _ = benchmark.run_python(arguments, has_cold_cache=True)
    run_directory = RunDirectory(min(output_directory.rglob("metrics.json")).parent)
    group_size = run_directory.read_json("metrics.json")["timing"]["parallel_runs"]
    epoch_s = read_epoch_seconds(run_directory) * math.ceil(seed_count / group_size)
    benchmark.record_value(f"parallel_runs_with_{seed_count}_seeds", group_size)
    benchmark.record_value(f"start_to_results_s_with_{seed_count}_seeds", duration_s)
    benchmark.record_value(f"epoch_s_with_{seed_count}_seeds", epoch_s)
    return duration_s, epoch_s


def benchmark_seeds(benchmark):
    with benchmark.start_measurement("seeds", f"games, {benchmark.args.sweep_epochs} epochs"):
        load_run_dataset(get_config("sasrec_games", benchmark.overrides))  # so that neither sweep builds the dataset
        single_duration_s, single_epoch_s = measure_sweep(benchmark, seed_count=1)
        duration_s, epoch_s = measure_sweep(benchmark, benchmark.args.seeds)
        benchmark.record_value("start_to_results_ratio", duration_s / single_duration_s)
        benchmark.record_value("epoch_ratio", epoch_s / single_epoch_s)


def benchmark_determinism(benchmark):
    for workload in benchmark.filter_workloads("games", "steam"):
        with benchmark.start_measurement("determinism", workload):
            epoch_s = {}
            for mode, flag_value in {"nondeterministic": "false", "deterministic": "true"}.items():
                flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops={flag_value}".strip()
                runs = benchmark.train_runs(workload, TIMING_OVERRIDES, run_count=2, environment={"XLA_FLAGS": flags})
                epoch_s[mode] = read_epoch_seconds(runs[-1])
                benchmark.record_value(f"{mode}_epoch_s", epoch_s[mode])
                is_equal = jax.tree.map(np.array_equal, *map(load_selected_params, runs))
                benchmark.record_value(f"{mode}_parameters_are_equal", jax.tree.all(is_equal))
            benchmark.record_value("epoch_ratio", epoch_s["deterministic"] / epoch_s["nondeterministic"])


def benchmark_metrics(benchmark):
    for workload in benchmark.filter_workloads("games", "video-softmax"):
        with benchmark.start_measurement("metrics", workload):
            (run_directory,) = benchmark.train_runs(workload, {})
            record_test_metrics(benchmark, workload, run_directory)


PARTS = {
    "epochs": benchmark_epochs,
    "steam": benchmark_steam,
    "seeds": benchmark_seeds,
    "determinism": benchmark_determinism,
    "metrics": benchmark_metrics,
}


def parse_override(text):
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, but got {text!r}")
    return name, value


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="the parts to run, in this order (default: all)")
    parser.add_argument(
        "--workload", choices=WORKLOADS, action="append", help="limits epochs, determinism and metrics. May be repeated"
    )
    parser.add_argument("--output", type=Path, default="runs/accelerator.csv", help="default: %(default)s")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for a subprocess (default: %(default)s)")
    parser.add_argument("--loader-workers", type=int, default=4, help="for RecTools (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=16, help="for the seeds part (default: %(default)s)")
    parser.add_argument("--sweep-epochs", type=int, default=40, help="for the seeds part (default: %(default)s)")
    parser.add_argument(
        "--override",
        type=parse_override,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a config field for every run, such as model.dtype=bfloat16. May be repeated",
    )
    add_peer_python_flag(parser)
    args = parser.parse_args()
    if unknown_names := set(args.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown_names))}. Use any of {', '.join(PARTS)}.")
    return args


def main():
    args = parse_arguments()
    jax.config.update("jax_platforms", "cpu")  # only the subprocesses use the accelerator, one at a time
    args.output.parent.mkdir(parents=True, exist_ok=True)
    print_header(*COLUMNS)
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(args, Path(directory))
        benchmark.record_setup()
        for part_name in args.parts or PARTS:
            PARTS[part_name](benchmark)
    if benchmark.failure_count:
        sys.exit(f"{benchmark.failure_count} measurements failed. The other results are in {args.output}.")


if __name__ == "__main__":
    main()
