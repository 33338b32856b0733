"""Profiles a training step with XLA's trace, and prints the fraction of its time in each category of operation."""

import argparse
import gzip
import json
import re
import tempfile
from collections import Counter
from pathlib import Path

import jax

import jaxrec
from benchmarks.measuring import print_header, print_row
from benchmarks.training_setup import create_training_setup
from jaxrec.workflows.datasets import load_run_dataset

STEP_COUNT = 40


def trace_run_steps(setup):
    """Returns JAX's trace of `run_steps`, which can be lowered for any platform."""
    return setup.compiled_step.trace_steps(setup.initial_state, setup.inputs)


def profile_steps(setup, trace_directory):
    """Runs `STEP_COUNT` steps after a warm-up, and returns the compiled HLO text and the trace events."""
    program_text = trace_run_steps(setup).lower().compile().as_text()
    state = setup.run_steps(setup.initial_state, STEP_COUNT)
    with jax.profiler.trace(trace_directory, create_perfetto_trace=True):
        setup.run_steps(state, STEP_COUNT)
    trace_path = next(trace_directory.rglob("perfetto_trace.json.gz"))
    return program_text, json.loads(gzip.decompress(trace_path.read_bytes()))["traceEvents"]


def classify_instruction(instruction, computation_bodies, item_count):
    """Returns the category of an HLO instruction, from its output shape and the computations that it calls."""
    if re.match(rf"\(?f32\[{item_count + 1},", instruction):
        return "Full item tables: gradient and Adam"
    instruction += "".join(computation_bodies[name] for name in re.findall(r"calls=%([\w.-]+)", instruction))
    if " dot(" in instruction:
        return "Matrix products"
    if " reduce(" in instruction:
        return "Reductions: norms, softmax and biases"
    return "Dropout, gathers and other operations"


def sum_durations_by_category(hlo_text, trace_events, item_count):
    """Returns microseconds by category. Loops and calls are skipped, because their bodies have their own events."""
    instructions = dict(re.findall(r"%(\S+) = (.*)", hlo_text))
    computation_bodies = dict(re.findall(r"^%(\S+) \(.*\{\n((?:  .*\n)*)", hlo_text, re.MULTILINE))
    durations_us = Counter()
    for event in trace_events:
        if "hlo_op" in event.get("args", {}) and not event["name"].startswith(("while", "call")):
            category = classify_instruction(instructions.get(event["name"], ""), computation_bodies, item_count)
            durations_us[category] += event.get("dur", 0)
    return durations_us


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="such as sasrec_games or video:tempo")
    config = jaxrec.get_config(parser.parse_args().config)
    dataset = load_run_dataset(config)
    with tempfile.TemporaryDirectory() as trace_directory:
        hlo_text, trace_events = profile_steps(create_training_setup(config, dataset), Path(trace_directory))
    durations_us = sum_durations_by_category(hlo_text, trace_events, dataset.item_count)
    print_header("Operations", "Fraction of a step")
    for category, duration_us in durations_us.most_common():
        print_row(category, f"{duration_us / durations_us.total():.0%}")


if __name__ == "__main__":
    main()
