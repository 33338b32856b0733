"""Runs and datasets in a fake bucket and on a simulated gcsfuse mount. No test contacts another host."""

import errno
import fcntl
import json
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections import namedtuple
from pathlib import Path

import fsspec.config
import numpy as np
import polars as pl
import psutil
import pytest
from builders import assert_same_run, create_interactions, create_tiny_config, create_tiny_flags
from fake_gcs import BUCKET, FORBIDDEN_BUCKET, FakeGcsServer, StoredObject

import jaxrec
from jaxrec.common import files, locks
from jaxrec.common.errors import JaxrecError, translate_system_errors
from jaxrec.common.paths import iterate_files, list_directory, parse_path
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.workflows.datasets import load_run_dataset

Mount = namedtuple("Mount", ["mountpoint", "fstype"])


@pytest.fixture(scope="session")
def gcs_server():
    """The clients read their endpoints once, so the server and the variables remain until the process ends."""
    assert "gcsfs" not in sys.modules, "gcsfs was imported before it was directed to the fake server"
    server = FakeGcsServer()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(server.create_environment())
    fsspec.config.set_conf_env(fsspec.config.conf)
    return server


@pytest.fixture
def bucket(gcs_server, tmp_path, monkeypatch):
    """An unused `gs://` directory. The test must create no local directory in place of it."""
    (working_directory := tmp_path / "working_directory").mkdir()
    monkeypatch.chdir(working_directory)
    yield parse_path(f"gs://{BUCKET}/{uuid.uuid4().hex}")
    assert not gcs_server.unsupported_requests
    assert not any(working_directory.iterdir()) and not Path("/gs").exists()


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """A directory that is reported as a gcsfuse mount, and rejects directory renames, links and file locks."""
    (mount_point := tmp_path / "mount").mkdir()
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [Mount(str(mount_point), "fuse.gcsfuse")])

    def reject_calls(module, name, is_rejected):
        function = getattr(module, name)

        def call_function(*args, **kwargs):
            if is_rejected(*args[:2]):
                raise OSError(errno.EOPNOTSUPP, f"The mount does not support {name}{args}")
            return function(*args, **kwargs)

        monkeypatch.setattr(module, name, call_function)

    def is_mounted(path):
        return Path(path).absolute().is_relative_to(mount_point)

    for name in "rename", "replace":
        reject_calls(os, name, lambda source, destination: is_mounted(destination) and Path(source).is_dir())
    for name in "link", "symlink":
        reject_calls(os, name, lambda source, destination: is_mounted(destination))
    reject_calls(fcntl, "flock", lambda descriptor, _: is_mounted(os.path.realpath(f"/dev/fd/{descriptor}")))
    return mount_point


@pytest.fixture(params=["bucket", "mount"])
def storage(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL_INTERVAL_S", 0.05)
    monkeypatch.setattr(locks, "POLL_INTERVAL_S", 0.02)


def list_names(directory):
    return [file.relative_to(directory).as_posix() for file in iterate_files(directory)]


def write_lease(directory, number, remaining_s, host="other-host", process_id=1):
    lease = {"token": "other", "host": host, "process_id": process_id, "expiry_time_s": time.time() + remaining_s}
    files.write_json(directory / f".lock-lease-{number}", lease)


def test_bucket_path_stays_in_the_bucket(bucket):
    for path in bucket.absolute(), bucket.resolve(), bucket.expanduser(), parse_path(Path(str(bucket))):
        assert str(path) == str(bucket)
    assert [str(parent) for parent in (bucket / "run").parents] == [str(bucket), f"gs://{BUCKET}"]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://bucket/run", "only local paths and gs://"),
        ("https://example.invalid/run", "only local paths and gs://"),
        ("gs://", "gs://BUCKET/PATH"),
        (f"gs://{BUCKET}/run[1]", "gs://BUCKET/PATH"),
        (f"gs://{BUCKET}/../run", "gs://BUCKET/PATH"),
    ],
)
def test_unsupported_url_is_rejected_as_workdir_and_as_data_directory(bucket, cli, monkeypatch, url, message):
    for command in "train", "evaluate":
        status, _, errors = cli(command, "--config", "demo:popularity", "--workdir", url)
        assert status == 1 and message in errors
    monkeypatch.setenv("TFDS_DATA_DIR", url)
    with pytest.raises(JaxrecError, match=message):
        load_run_dataset(jaxrec.get_config("demo"))


@pytest.mark.parametrize(
    ("name", "message"), [(FORBIDDEN_BUCKET, "denied access"), ("absent-bucket", "does not exist")]
)
def test_inaccessible_bucket_is_reported_in_one_line(bucket, cli, interactions_csv, name, message):
    status, _, errors = cli(*create_tiny_flags("sasrec", interactions_csv), "--workdir", f"gs://{name}/run")
    assert status == 1 and message in errors.splitlines()[-1]


def test_run_directory_reads_what_it_wrote(storage):
    run_directory, table = RunDirectory.from_path(str(storage / "run")), pl.DataFrame({"a": [1], "b": [2]})
    assert not run_directory.has_file("nested")
    run_directory.write_json("a.json", [1])
    run_directory.write_array("nested/b.npy", np.eye(2))
    run_directory.write_table("nested/c.parquet", table)
    assert run_directory.read_json("a.json") == [1] and run_directory.has_file("nested")
    np.testing.assert_array_equal(run_directory.read_array("nested/b.npy"), np.eye(2))
    assert run_directory.read_table("nested/c.parquet", ["b"]).equals(table.select("b"))
    assert list_names(run_directory.path) == ["a.json", "nested/b.npy", "nested/c.parquet"]


def test_failed_write_keeps_the_old_files(storage):
    paths = [storage / "a", storage / "b"]
    with files.write_files_atomically(paths) as temporary_paths:
        for path in temporary_paths.values():
            path.write_text("old")
    with pytest.raises(ZeroDivisionError), files.write_files_atomically(paths) as temporary_paths:
        temporary_paths[paths[0]].write_text("new")
        raise ZeroDivisionError
    assert {path.name: path.read_text() for path in list_directory(storage)} == {"a": "old", "b": "old"}


def test_bucket_listing_includes_the_objects_of_another_client(bucket, gcs_server):
    files.write_text(bucket / "a", "")
    assert list_directory(bucket) == [bucket / "a"]
    for name in f"{bucket.name}/b", f"{bucket.name}/":  # the second is the placeholder that gcsfuse creates
        gcs_server.objects[name] = StoredObject(name, b"", 1)
    assert RunDirectory(bucket).has_file("b") and list_directory(bucket) == [bucket / "a", bucket / "b"]


def test_file_from_another_host_is_found_despite_a_cached_failed_lookup(mount, monkeypatch):
    """Like gcsfuse, the mount reports a path as missing until its parent directory is listed."""
    files.write_json(mount / "refit/chosen.json", {"step": 1})
    missing_paths = {mount / "refit", mount / "refit/chosen.json"}
    exists, read_bytes, iterdir = Path.exists, Path.read_bytes, Path.iterdir

    def list_entries(directory):
        missing_paths.difference_update(entries := list(iterdir(directory)))
        return iter(entries)

    monkeypatch.setattr(Path, "exists", lambda path: path not in missing_paths and exists(path))
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path if path.exists() else mount / "absent"))
    monkeypatch.setattr(Path, "iterdir", list_entries)
    assert RunDirectory(mount).read_json("refit/chosen.json") == {"step": 1}
    assert not RunDirectory(mount).has_file("refit/absent.json")


def test_lock_excludes_a_second_writer_and_leaves_no_file(storage):
    run_directory = RunDirectory(storage)
    for _ in range(2):
        with run_directory.lock(), pytest.raises(JaxrecError, match="Another process is training"):
            run_directory.require_empty()
            with run_directory.lock():
                pass
    assert not list_names(storage)


def test_lease_that_another_host_renews_is_not_taken(storage, monkeypatch):
    write_lease(storage, 0, remaining_s=100)
    monkeypatch.setattr(locks, "POLL_INTERVAL_S", 0.02)
    renewal = threading.Timer(0.5, write_lease, [storage, 0, 200])
    renewal.start()
    with pytest.raises(JaxrecError, match="Another process is training"), RunDirectory(storage).lock():
        pass
    renewal.join()


def test_lease_of_a_killed_host_is_taken_when_it_expires(storage, short_lease):
    expiry_time_s = time.time() + 0.3
    write_lease(storage, 9, remaining_s=0.3)
    with RunDirectory(storage).lock():
        assert time.time() > expiry_time_s and ".lock-lease-10" in list_names(storage)


def test_lease_of_a_killed_process_on_this_host_is_taken_at_once(storage):
    with subprocess.Popen(["true"]) as process:
        pass
    write_lease(storage, 0, remaining_s=3600, host=locks._get_host_id(), process_id=process.pid)
    with RunDirectory(storage).lock():
        assert ".lock-lease-1" in list_names(storage)


def test_holder_renews_its_lease(storage, short_lease):
    with RunDirectory(storage).lock():
        first_lease, deadline_s = files.read_json(storage / ".lock-lease-0"), time.monotonic() + 30
        while (lease := files.read_json(storage / ".lock-lease-0")) == first_lease and time.monotonic() < deadline_s:
            time.sleep(0.02)
        assert lease["expiry_time_s"] > first_lease["expiry_time_s"]


def test_holder_reports_a_lost_lease_and_keeps_its_successor(storage):
    with pytest.raises(JaxrecError, match="another took the lock"), RunDirectory(storage).lock():
        write_lease(storage, 1, remaining_s=100)
    assert ".lock-lease-1" in list_names(storage)


def test_blocking_lock_admits_one_contender_at_a_time(storage, short_lease):
    events = []

    def contend():
        with locks.hold_lock(storage / "build.lock", is_blocking=True):
            events.append("enter")
            time.sleep(0.05)
            events.append("exit")

    threads = [threading.Thread(target=contend) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert events == ["enter", "exit"] * 3


def test_named_dataset_is_downloaded_and_built_in_remote_data_directory(storage, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    from jaxrec.datasets import downloads

    source_urls = []

    def download_file(source, path, recovery_hint):
        source_urls.append(source.url)
        rows = (f"{user},i{item},5.0,{1_400_000_000 + 86_400 * item}\n" for user in range(3) for item in range(10))
        files.write_text(path, "".join(rows))

    monkeypatch.setattr(downloads, "_download_file", download_file)
    monkeypatch.setenv("TFDS_DATA_DIR", str(storage))
    monkeypatch.delenv("JAXREC_RAW_DIR", raising=False)
    fingerprints = set()
    for host in "first", "second":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / host))
        dataset = load_run_dataset(jaxrec.get_config("log", {"data.source": "amazon2014_Toys"}))
        fingerprints.add(dataset.fingerprint)
    assert len(source_urls) == len(fingerprints) == 1
    assert f"{dataset.metadata.build}/dataset_info.json" in list_names(storage)
    builder = tfds.builder("jaxrec/amazon2014_Toys", data_dir=str(storage))
    builder.download_and_prepare()
    assert builder.as_data_source("test")[0]["items"][-1] > 0


@pytest.mark.slow
def test_resumed_remote_run_equals_a_local_run(storage, tmp_path, monkeypatch):
    config, log = create_tiny_config("sasrec_softmax"), create_interactions()
    jaxrec.train(config, tmp_path / "local", log)
    monkeypatch.setenv("TFDS_DATA_DIR", str(storage / "tfds"))
    jaxrec.train(config.override({"train.epochs": 1}), str(storage / "run"), log)
    files.write_text(interrupted_save := storage / "run/checkpoints/999/params/_METADATA", "")
    jaxrec.train(config, str(storage / "run"))
    assert not interrupted_save.exists()
    assert_same_run(storage / "run", tmp_path / "local")
    assert jaxrec.evaluate(str(storage / "run/earlier/epochs=1"))["epochs"] == 1
    event_files = list_directory(storage / "run/tensorboard")
    assert event_files and all(b"train/loss" in file.read_bytes() for file in event_files)


@pytest.mark.slow
def test_commands_read_and_write_remote_directories(storage, interactions_csv, tmp_path, cli):
    def run_command(*argv):
        status, output, errors = cli(*argv)
        assert status == 0, errors
        return output

    run = storage / "runs/run"
    run_command(*create_tiny_flags("sasrec_softmax", interactions_csv), "--workdir", run)
    run_command("evaluate", "--workdir", run, "--config.eval.seed=1")
    run_command("export", "--workdir", run)
    run_command("split", "--workdir", run, "--output", storage / "split")
    run_command("recommend", "--workdir", run, "--input", interactions_csv, "--output", storage / "top.csv")
    files.copy_file(storage / "top.csv", lists := tmp_path / "top.csv")
    run_command("score", "--workdir", run, "--input", lists, "--name", "lists", "--output", storage / "runs/lists")
    table = run_command("report", storage / "runs", "--format", "csv", "--output", storage / "report.html")
    assert set(pl.read_csv(table.encode())["model"]) == {"sasrec_softmax", "lists"}
    expected = {"runs/run/export/scorer.jaxexport", "split/train.csv", "report.html", "report-plots/1-learning.pdf"}
    assert expected <= set(list_names(storage))
    assert len(list_directory(run / "evaluations")) == 1
    status, _, errors = cli("recommend", "--workdir", run, "--input", lists, "--output", run / "items.parquet")
    assert status == 1 and "would replace a file of the run" in errors


@pytest.mark.slow
def test_remote_study_resumes_and_its_best_config_is_swept(storage, interactions_csv):
    overrides = {"data.path": interactions_csv, "data.max_len": 12, "model.dim": 16, "model.blocks": 1}
    overrides |= {"train.epochs": 1, "train.batch_size": 32, "train.refit": False}
    study = storage / "study"
    for trial_count in 1, 2:
        space = {"train.learning_rate": (1e-3, 1e-2)}
        best = jaxrec.tune("log:sasrec_softmax", str(study), trials=trial_count, space=space, overrides=overrides)
    assert [path.name for path in list_directory(study / "sasrec_softmax")] == ["trial0", "trial1"]
    result = jaxrec.sweep(jaxrec.Sweep([f"{study}/best.py"], ["sasrec_softmax"], seeds=[0]), str(storage / "sweep"))
    assert not result.failed and result.finished == [storage / "sweep/study/sasrec_softmax/seed0"]
    settings = RunDirectory.open(result.finished[0]).read_config()["settings"]
    assert settings["train.learning_rate"] == best["sasrec_softmax"]["train.learning_rate"]


@pytest.mark.slow
def test_two_processes_train_in_one_bucket(bucket, interactions_csv, spawn):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    flags = [*create_tiny_flags("sasrec_softmax", interactions_csv), "--workdir", bucket / "run", "--distributed"]
    environment = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2", "JAX_PLATFORMS": "cpu"}
    environment |= {"TFDS_DATA_DIR": str(bucket / "tfds")}
    processes = [spawn(*flags, "--json", JAX_PROCESS_ID=str(index), **environment) for index in range(2)]
    outputs = [process.communicate(timeout=600) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert json.loads(outputs[0][0][outputs[0][0].index("{") :]) == RunDirectory(bucket / "run").read_metrics()


@pytest.mark.parametrize("wrapper", ["none", "cause", "group"])
def test_file_size_error_of_tensorstore_is_translated(wrapper):
    error = ValueError(
        'OUT_OF_RANGE: Error writing "item_table/0.0" in OCDBT database at local file "/run/d/1": '
        "[OS error 27: File too large] Failed to write to file [source locations='tensorstore/kvstore/kvstore.cc:373']"
    )
    with pytest.raises(JaxrecError, match="limits a file's size"), translate_system_errors():
        if wrapper == "cause":
            raise RuntimeError("The save failed.") from error
        raise ExceptionGroup("The save failed.", [error]) if wrapper == "group" else error


@pytest.mark.slow
def test_update_reads_and_writes_runs_in_a_bucket(bucket):
    log = create_interactions().sort("time")
    jaxrec.train(jaxrec.get_config("log:popularity"), str(bucket / "old"), log.head(-100))
    assert jaxrec.update(str(bucket / "old"), log, str(bucket / "new"))["added"]["events"] == 100
    assert jaxrec.load(str(bucket / "new")).catalog.event_counts.sum() == len(log)
    with pytest.raises(JaxrecError, match="must not change"):
        jaxrec.update(str(bucket / "old"), log, str(bucket / "old/next"))
    with pytest.raises(JaxrecError, match="input files must be local"):
        jaxrec.update(str(bucket / "old"), str(bucket / "log.csv"), str(bucket / "other"))
