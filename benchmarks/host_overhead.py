"""Measures the host's work in an epoch that does not overlap the device's.

    python -m benchmarks.host_overhead [--config steam] [--epochs 4] [--as-accelerator]

The main thread sleeps while a device computes, so its CPU time is host work. The figure is that time, without the
callbacks that run during dispatched steps, plus any wait for the next epoch's batches. Every epoch is validated. The
first two epochs compile, and are left out. It is an upper bound: it includes dispatching to a busy device.
"""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import jaxrec
from jaxrec.training.run import TrainingRun

WARM_UP_EPOCH_COUNT = 2


def measure_host_milliseconds(config):
    """Returns the host's time in each epoch after the warm-up."""
    adjustments_s, totals_s = Counter(), []
    notify_steps_dispatched, load_epoch = TrainingRun.notify_steps_dispatched, TrainingRun.load_epoch

    def time_overlapped_work(run):
        start_s = time.thread_time()
        notify_steps_dispatched(run)
        adjustments_s["overlapped"] += time.thread_time() - start_s

    def time_batch_wait(run, prefetcher):
        start_s = time.monotonic() - time.thread_time()
        load_epoch(run, prefetcher)
        adjustments_s["waiting"] += time.monotonic() - time.thread_time() - start_s

    class EpochTimer(jaxrec.Callback):
        def on_epoch_end(self, context):
            totals_s.append(time.thread_time() - adjustments_s["overlapped"] + adjustments_s["waiting"])

    with (
        mock.patch.multiple(TrainingRun, notify_steps_dispatched=time_overlapped_work, load_epoch=time_batch_wait),
        tempfile.TemporaryDirectory() as run_directory,
    ):
        jaxrec.train(config.with_components(EpochTimer()), run_directory)
    return [1000 * (totals_s[index] - totals_s[index - 1]) for index in range(WARM_UP_EPOCH_COUNT, len(totals_s))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="steam")
    parser.add_argument("--epochs", type=int, default=4, help="the number of measured epochs")
    parser.add_argument(
        "--as-accelerator",
        action="store_true",
        help="on a CPU, use an accelerator's chunk sizes, and wait for the device once per epoch as its speed allows",
    )
    args = parser.parse_args()
    overrides = {"train.epochs": WARM_UP_EPOCH_COUNT + args.epochs, "train.validate_every": 1}
    with ExitStack() as exit_stack:
        if args.as_accelerator:
            exit_stack.enter_context(mock.patch("jax.default_backend", lambda: "gpu"))
            exit_stack.enter_context(mock.patch("jaxrec.training.loop.SYNC_INTERVAL_S", 1e6))
        durations_ms = measure_host_milliseconds(jaxrec.get_config(args.config, overrides))
    each_epoch = ", ".join(f"{duration_ms:.1f}" for duration_ms in durations_ms)
    print(f"Host work outside the device's: {statistics.mean(durations_ms):.1f} ms per epoch ({each_epoch})")


if __name__ == "__main__":
    main()
