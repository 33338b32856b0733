"""No output replaces an input or a run's files, and the files of one output are replaced together."""

import json
import shutil
from pathlib import Path

import jax
import polars as pl
import pytest
from builders import create_interactions, create_tiny_config

import jaxrec
from jaxrec.common.errors import JaxrecError
from jaxrec.common.files import write_files_atomically
from jaxrec.config.schema import create_default_config
from jaxrec.storage.output_protection import validate_output_paths
from jaxrec.storage.run_directory import RunDirectory


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    jaxrec.train(create_tiny_config("popularity"), directory, create_interactions())
    return directory


@pytest.fixture
def workspace(trained_directory, interactions_csv, tmp_path, monkeypatch):
    """The working directory, with a run, its data and negatives, and the other inputs of `recommend`."""
    monkeypatch.chdir(tmp_path)
    for name in "run", "other_run":
        shutil.copytree(trained_directory, name)
    for name in "data.csv", "negatives.csv", "input.csv":
        shutil.copy(interactions_csv, name)
    for name in "allowed.csv", "blocked.csv":
        Path(name).write_text("i1\n")
    Path("config.py").write_text("import jaxrec\n\ndef get_config():\n    return jaxrec.get_config('log:popularity')\n")
    update_settings({"data.path": str(tmp_path / "data.csv"), "eval.negatives_path": str(tmp_path / "negatives.csv")})
    return tmp_path


def update_settings(settings):
    run = RunDirectory(Path("run"))
    saved_config = run.read_json("config.json")
    run.write_json("config.json", saved_config | {"settings": saved_config["settings"] | settings})


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


RECOMMEND = ["recommend", "--workdir", "run", "--input", "input.csv", "--config", "config.py"]
RECOMMEND += ["--allowed", "allowed.csv", "--blocked", "blocked.csv"]
INPUTS = ["input.csv", "allowed.csv", "blocked.csv", "data.csv", "negatives.csv"]
RUN_FILES = ["run/log.parquet", "run/ranks/test.parquet", "run/refit/items.parquet"]


@pytest.mark.parametrize("output", [*INPUTS, *RUN_FILES, "other_run/users.parquet", "run/ranks/../../data.csv"])
def test_recommend_rejects_a_protected_output(workspace, cli, output):
    expected = read_files(workspace)
    status, _, errors = cli(*RECOMMEND, "--output", output)
    assert status == 1 and "would replace" in errors and read_files(workspace) == expected


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("target", ["allowed.csv", "data.csv", "config.py", "run/ranks/test.parquet"])
def test_recommend_rejects_a_link_to_a_protected_file(workspace, cli, create_link, target):
    create_link(workspace / "top.csv", workspace / target)
    status, _, errors = cli(*RECOMMEND, "--output", "top.csv")
    assert status == 1 and "would replace" in errors


def test_recommend_replaces_its_own_output_in_the_run_directory(workspace, cli):
    for _ in range(2):
        assert cli(*RECOMMEND[:5], "--output", "run/top.parquet")[0] == 0


def test_every_file_that_training_writes_is_protected(trained_directory):
    for path in read_files(trained_directory):
        if path.name != ".lock":
            with pytest.raises(JaxrecError, match="a file of the run"):
                validate_output_paths([path])


@pytest.mark.parametrize("data_path", ["parts", "parts/*/*.csv", "parts/**/*.csv", "par*"])
@pytest.mark.parametrize(
    ("name", "message"), [("part-0.csv", "would replace"), ("top.csv", "would become a part file")]
)
def test_part_files_of_a_runs_data_are_protected(workspace, data_path, name, message):
    (workspace / "parts/day=1").mkdir(parents=True)
    shutil.copy("data.csv", "parts/day=1/part-0.csv")
    update_settings({"data.path": str(workspace / data_path)})
    with pytest.raises(JaxrecError, match=message):
        validate_output_paths([Path("parts/day=1", name)], runs=[RunDirectory(Path("run"))])


PATH_FIELD_NAMES = [name for name, field in create_default_config().get_fields().items() if field.is_path]


@pytest.mark.parametrize("name", [*PATH_FIELD_NAMES, "components.Margin.table_path", "model.vectors_path"])
def test_file_of_every_path_field_is_protected(workspace, name):
    update_settings({name: str(workspace / "input.csv")})
    with pytest.raises(JaxrecError, match=f"would replace the {name} of the run"):
        validate_output_paths([Path("input.csv")], runs=[RunDirectory(Path("run"))])


def test_output_that_a_glob_does_not_match_is_accepted(workspace):
    validate_output_paths([Path("top.parquet"), Path("output/top.csv")], ["*.csv"])


def test_downloaded_source_of_a_run_is_protected(workspace, monkeypatch):
    monkeypatch.setenv("JAXREC_RAW_DIR", str(workspace))
    (workspace / "amazon2014").mkdir()
    source_file = Path(shutil.copy("data.csv", "amazon2014/ratings_Toys.csv"))
    update_settings({"data.path": None, "data.source": "amazon2014_Toys"})
    with pytest.raises(JaxrecError, match="would replace the data.source"):
        jaxrec.report("run").save(source_file)


def test_export_to_the_default_directory_can_be_repeated_and_keeps_other_files(workspace, cli):
    assert cli("export", "--workdir", "run")[0] == 0
    Path("run/export/notes.txt").write_text("keep")
    assert cli("export", "--workdir", "run")[0] == 0
    names = sorted(path.name for path in Path("run/export").iterdir())
    assert names == ["export.json", "item_vectors.parquet", "notes.txt", "scorer.jaxexport"]


def test_export_records_the_jax_version(workspace):
    jaxrec.export(jaxrec.load("run"), "served")
    assert json.loads(Path("served/export.json").read_text())["jax_version"] == jax.__version__


def test_export_rejects_a_directory_of_the_run(workspace):
    with pytest.raises(JaxrecError, match="a file of the run"):
        jaxrec.export(jaxrec.load("run"), "run/checkpoints")


def test_failed_export_keeps_the_previous_files(workspace, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    Path("served").mkdir()
    for name in "scorer.jaxexport", "item_vectors.parquet", "export.json":
        Path("served", name).write_text("old")
    expected = read_files(workspace)
    monkeypatch.setattr(pl.DataFrame, "write_parquet", raise_disk_full)
    with pytest.raises(JaxrecError, match="disk is full"):
        jaxrec.export(jaxrec.load("run"), "served")
    assert read_files(workspace) == expected


@pytest.mark.parametrize("second_output", ["data.csv", "table.pdf", "run/ranks/table.csv", "directory.csv"])
def test_report_writes_nothing_if_one_output_is_rejected(workspace, cli, second_output):
    Path("directory.csv").mkdir()
    expected = read_files(workspace)
    assert cli("report", "run", "--output", "table.md", "--output", second_output)[0] == 1
    assert read_files(workspace) == expected


def test_report_rejects_a_plots_directory_that_links_into_a_run(workspace, monkeypatch):
    monkeypatch.setattr("jaxrec.reporting.plots.Plot.render", lambda *_: b"")
    Path("report-plots").symlink_to("run/ranks")
    expected = read_files(workspace)
    with pytest.raises(JaxrecError, match="a file of the run"):
        jaxrec.report("run").save("report.html")
    assert read_files(workspace) == expected


@pytest.mark.parametrize("failing_call", range(5))
def test_failed_rename_restores_every_file(tmp_path, monkeypatch, failing_call):
    paths = [tmp_path / name for name in ("first", "new", "last")]
    for path in paths[0], paths[2]:
        path.write_text("old")
    expected, calls, replace = read_files(tmp_path), [], Path.replace

    def replace_or_raise(source, target):
        calls.append(source)
        if len(calls) == failing_call + 1:
            raise OSError("rename failed")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_raise)
    with pytest.raises(OSError, match="rename failed"), write_files_atomically(paths) as temporary_paths:
        for temporary_path in temporary_paths.values():
            temporary_path.write_text("new")
    assert read_files(tmp_path) == expected
