"""Killed processes, full disks, corrupt files and oversized input lose no data."""

import errno
import gzip
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from builders import assert_same_run, create_tiny_config, create_tiny_flags

import jaxrec
from jaxrec.common.errors import translate_system_errors
from jaxrec.common.files import write_text
from jaxrec.data.readers import limits
from jaxrec.main import main
from jaxrec.storage import training_callbacks
from jaxrec.storage.checkpoints import Checkpoints
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.training import loop

pytestmark = pytest.mark.xdist_group("sasrec_softmax")

KILL_COUNT = int(os.environ.get("JAXREC_KILLS", "3"))
# With averaged weights, a trend term, early stopping and a refit, so that all of them have to resume.
OPTIONS = {"train__epochs": 12, "train__patience": 1, "train__learning_rate": 0.03, "loss__negatives": 32}


def run_command(flags, environment):
    os.environ.update(environment)
    training_callbacks.SAVE_INTERVAL_S = 0.05
    os._exit(main(flags))


@pytest.mark.slow
def test_run_that_is_killed_at_random_times_equals_an_uninterrupted_run(interactions_csv, tmp_path):
    # Each attempt is forked with its imports done, so that the kills fall on real work.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["jaxrec.workflows.train", "jaxrec.datasets.builder", "tensorboardX", "pytest"])

    def run_attempt(name, timeout_s=None):
        flags = [*create_tiny_flags("tempo", interactions_csv, **OPTIONS), "--workdir", str(tmp_path / name)]
        environment = dict(os.environ, TFDS_DATA_DIR=str(tmp_path / f"{name}-data"))
        process = processes.Process(target=run_command, args=(flags, environment))
        process.start()
        start_time = time.monotonic()
        process.join(timeout_s)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        return process.exitcode == 0, time.monotonic() - start_time

    max_duration_s = run_attempt("uninterrupted")[1]
    assert RunDirectory(tmp_path / "uninterrupted").read_json("metrics.json")["epochs"] < 12
    rng, kill_count, round_count = random.Random(0), 0, 0
    while kill_count < KILL_COUNT:
        name, round_count = f"round{round_count}", round_count + 1
        while not (
            outcome := run_attempt(name, max_duration_s * rng.random() ** 2 if kill_count < KILL_COUNT else None)
        )[0]:
            kill_count += 1
            print("Killed with", sorted(path.name for path in tmp_path.glob(f"{name}/checkpoints/*")))
        max_duration_s = min(max_duration_s, outcome[1] * 1.5)  # compiled steps are cached by now
        assert_same_run(tmp_path / name, tmp_path / "uninterrupted")
        recommendations = (
            jaxrec.load(tmp_path / run_name).recommend([["i1"], ["i2", "i3"]]) for run_name in (name, "uninterrupted")
        )
        assert pl.DataFrame.equals(*recommendations)


@pytest.fixture(scope="module")
def config(interactions_csv):
    return create_tiny_config(
        "sasrec_softmax", data__path=str(interactions_csv), train__epochs=4, data__split="leave_one_out"
    )


def fail_from_call(call_number, function, failure):
    calls = []

    def patched(*arguments):
        calls.append(None)
        return failure(*arguments) if len(calls) >= call_number else function(*arguments)

    return patched


@pytest.mark.slow
def test_run_resumes_after_a_full_disk_and_a_corrupt_checkpoint(config, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    jaxrec.train(config, tmp_path / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(jaxrec.JaxrecError, match="disk is full.*same command"):
        patch.setattr(training_callbacks, "SAVE_INTERVAL_S", 0)
        patch.setattr(loop, "SYNC_INTERVAL_S", 0)
        patch.setattr(Checkpoints, "save", fail_from_call(14, Checkpoints.save, raise_disk_full))
        jaxrec.train(config, tmp_path / "run")

    best, latest = sorted((tmp_path / "run" / "checkpoints").iterdir(), key=lambda path: int(path.name))
    shutil.rmtree(latest / "rest" / "d")
    with pytest.raises(jaxrec.JaxrecError, match=f"corrupt.*Delete that directory to resume from step {best.name}"):
        jaxrec.train(config, tmp_path / "run")
    shutil.rmtree(latest)
    jaxrec.train(config, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")

    zipped = shutil.make_archive(tmp_path / "zipped", "zip", tmp_path / "run")
    shutil.unpack_archive(zipped, tmp_path / "unzipped")
    assert (
        jaxrec.evaluate(tmp_path / "unzipped")["test"]
        == RunDirectory(tmp_path / "uninterrupted").read_json("metrics.json")["test"]
    )
    assert not any(path.read_bytes().startswith(b"\x80\x04") for path in tmp_path.glob("run/**/*") if path.is_file())


@pytest.mark.parametrize("part", ["params", "rest", "progress"])
def test_checksum_detects_one_changed_bit(part, tmp_path):
    # Random bytes don't compress, so they can be found in the files. Those also hold bytes that nothing reads again.
    params, training_state = ({"x": x} for x in np.random.default_rng(0).integers(256, size=(2, 4096), dtype=np.uint8))
    pattern = {"params": params["x"][:32].tobytes(), "rest": training_state["x"][:32].tobytes(), "progress": b"271828"}[
        part
    ]
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, params, training_state, {"loss": 0.271828}, best_step=1)
        assert checkpoints.restore(1, params, training_state)[2] == {"loss": 0.271828}
        for path in filter(Path.is_file, tmp_path.glob(f"1/{part}/**/*")):
            path.write_bytes(path.read_bytes().replace(pattern, bytes([pattern[0] ^ 1]) + pattern[1:]))
        with pytest.raises(jaxrec.JaxrecError, match="corrupt .its checksum is wrong"):
            checkpoints.restore(1, params, training_state)


@pytest.mark.slow
def test_file_size_limit_prints_one_message_and_no_traceback(interactions_csv, tmp_path):
    flags = [*create_tiny_flags("sasrec_softmax", interactions_csv, model__dim=256), "--workdir", str(tmp_path)]
    command = ["bash", "-c", 'ulimit -f 1000; exec "$@"', "bash", sys.executable, "-m", "jaxrec.main"]
    process = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert process.returncode == 1 and "limits a file's size" in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr and list(tmp_path.glob("checkpoints/*"))


def test_best_checkpoint_of_a_diverged_run_is_evaluated_and_served(config, tmp_path, monkeypatch):
    class InjectNaN(jaxrec.Callback):
        def on_steps_end(self, context):
            if context.step == 2 * context.steps_per_epoch + 1:
                context.state.params["item_table"] *= float("nan")

    monkeypatch.setattr(loop, "SYNC_INTERVAL_S", 0)
    config = config.with_components(InjectNaN())
    for _ in range(2):
        with pytest.raises(jaxrec.JaxrecError, match=r"NaN or infinite in epoch 3.*checkpoint of epoch \d is kept"):
            jaxrec.train(config, tmp_path)
    assert "Training stopped early" in jaxrec.evaluate(tmp_path)._repr_html_()
    assert len(jaxrec.load(tmp_path).recommend([["i1"]])) == 10


def test_model_that_exceeds_the_memory_is_rejected_before_allocation(config, tmp_path):
    with pytest.raises(jaxrec.JaxrecError, match="memory would run out.*model.dim"):
        jaxrec.train(config.override({"model.dim": 1_000_000}), tmp_path)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda: Path("/dev/full").write_text("x"), "disk is full"),
        (lambda: pl.DataFrame({"a": [1]}).write_parquet("/dev/full"), "disk is full"),
        (lambda: bytearray(2**60), "memory ran out"),
        (lambda: __import__("jax").numpy.zeros((2**25, 2**20)).block_until_ready(), "memory ran out"),
    ],
)
def test_system_errors_of_each_library_are_translated(operation, message):
    with pytest.raises(jaxrec.JaxrecError, match=message), translate_system_errors():
        operation()


def test_temporary_file_of_a_killed_writer_is_removed_after_a_day(tmp_path):
    for name, hours in (".partial-0000aaaa-top.csv", 25), (".partial-0000bbbb-top.csv", 1), ("notes-top.csv", 25):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, time.time() - 3600 * hours))
    write_text(tmp_path / "top.csv", "")
    assert {path.name for path in tmp_path.iterdir()} == {".partial-0000bbbb-top.csv", "notes-top.csv", "top.csv"}


def test_input_over_a_size_limit_is_rejected(tmp_path, monkeypatch, cli):
    (tmp_path / "line.csv").write_bytes(b"user,item\na," + b"b" * (limits.MAX_LINE_BYTES + 2**20))
    (tmp_path / "bomb.csv.gz").write_bytes(gzip.compress(b"user,item\n") + gzip.compress(b"a,b\n" * 2**20) * 2500)
    pl.select(user=pl.repeat(1, 10**7), item=1).write_parquet(tmp_path / "bomb.parquet")
    (tmp_path / "small.txt").write_text("u a b c d\nv a b e\n")
    for name, message in ("line.csv", "line of over 16 MB"), ("bomb.csv.gz", "expands"), ("bomb.parquet", "expands"):
        assert message in cli("audit", "--input", tmp_path / name)[2]
    monkeypatch.setattr(limits, "MAX_HISTORY_LENGTH", 3)
    assert "The user 'u' has 4 events" in cli("audit", "--input", tmp_path / "small.txt")[2]
    monkeypatch.setattr(limits, "MAX_ITEM_COUNT", 4)
    assert "5 items, and the limit is 4" in cli("audit", "--input", tmp_path / "small.txt")[2]


@dataclass(frozen=True)
class RaiseAfterFirstEpoch(jaxrec.Callback):
    is_signal: bool = False

    def on_epoch_end(self, context):
        if not self.is_signal:
            raise OSError("only this process failed")
        signal.raise_signal(signal.SIGINT)


def test_failed_save_after_a_signal_is_reported(config, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Checkpoints, "save", lambda *_: Path("/dev/full").write_text("x"))
    with pytest.raises(KeyboardInterrupt):
        jaxrec.train(config.with_components(RaiseAfterFirstEpoch(is_signal=True)), tmp_path)
    assert "may not be saved: [Errno 28] No space left" in caplog.text


def test_error_in_one_of_several_processes_is_raised_before_any_barrier(config, tmp_path, monkeypatch):
    barrier_names = []
    monkeypatch.setattr("jaxrec.workflows.fit.synchronize_processes", barrier_names.append)
    for module in "parallel.processes", "training.loop", "workflows.fit":
        monkeypatch.setattr(f"jaxrec.{module}.is_recoverable", lambda error: False)
    with pytest.raises(OSError, match="only this process failed"):
        jaxrec.train(config.with_components(RaiseAfterFirstEpoch()), tmp_path)
    assert not barrier_names
