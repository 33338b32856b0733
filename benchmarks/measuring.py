"""Shared helpers: input files, subprocess measurement, and Markdown tables that are printed row by row."""

import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ProcessResult:
    """The wall time, peak resident memory and standard output of a subprocess."""

    duration_s: float
    peak_memory_gb: float
    stdout: str


def get_raw_path(relative_path):
    """Returns the path of a file in `JAXREC_RAW_DIR`."""
    if not os.environ.get("JAXREC_RAW_DIR"):
        sys.exit(f"Set JAXREC_RAW_DIR to the directory that contains {relative_path}.")
    return str(Path(os.environ["JAXREC_RAW_DIR"]) / relative_path)


def run_python(*arguments):
    """Runs this interpreter in a subprocess and measures it. Exits if the subprocess fails."""
    command = [sys.executable, *map(str, arguments)]
    start_time = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        stdout = process.stdout.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode:
        sys.exit(f"{command} failed with exit status {process.returncode}.")
    return ProcessResult(time.monotonic() - start_time, usage.ru_maxrss * 1024 / 1e9, stdout)


def run_jaxrec(*arguments):
    """Runs a jaxrec command in a subprocess and measures it."""
    return run_python("-m", "jaxrec.main", *arguments)


def create_task_arguments(task_name, **arguments):
    """Returns the interpreter's arguments that call a function of `subprocess_tasks.py`. Paths become strings."""
    return ["-m", "benchmarks.subprocess_tasks", task_name, json.dumps(arguments, default=str)]


def run_task(task_name, **arguments):
    """Runs a function of `subprocess_tasks.py` in a subprocess and measures it."""
    return run_python(*create_task_arguments(task_name, **arguments))


def run_first_step(config_name, overrides, run_directory):
    """Measures a new process from its start to the end of the first training step."""
    return run_task("train_first_step", config_name=config_name, overrides=overrides, run_directory=run_directory)


def write_large_log(fraction, output_directory):
    """Writes a CSV file with `fraction` of 10 million events, 500,000 users and 1 million items, and returns its path.

    A subprocess generates it, because a child's peak memory is at least its parent's at the time of the fork.
    """
    path = output_directory / f"{fraction}.csv"
    run_task("write_log", user_count=int(500_000 * fraction), item_count=int(1_010_000 * fraction), path=path)
    return path


def measure_median_seconds(function, repeat_count=3):
    """Returns the median duration of `repeat_count` calls of `function`, after one warm-up call."""
    function()
    durations_s = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations_s.append(time.perf_counter() - start_time)
    return statistics.median(durations_s)


def compute_warm_median(durations_s):
    """Returns the median of the durations after the first, which includes the warm-up, or the only duration."""
    return statistics.median(durations_s[1:] or durations_s)


def print_header(*column_titles):
    """Starts a Markdown table."""
    print()
    print_row(*column_titles)
    print_row(*["---"] * len(column_titles))


def print_row(*cells):
    """Prints a row of a Markdown table. Floats have two decimals."""
    formatted_cells = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(formatted_cells)} |", flush=True)
