"""Executes the notebooks in a Jupyter kernel, and tests their Colab-specific cells with mocks."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import nbformat
import pytest
from builders import TINY
from nbclient import NotebookClient

import jaxrec

NOTEBOOK_PATHS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
QUICK_START_PATH, EVALUATION_PATH, OWN_LOG_PATH, OWN_MODEL_PATH = NOTEBOOK_PATHS
TINY_OVERRIDES = TINY | {"train.epochs": 1, "model.blocks": 1}

pytestmark = pytest.mark.xdist_group("notebooks")  # so that one worker starts the kernel


def read_notebook(path):
    return nbformat.read(path, as_version=4)


def find_cell(notebook, tag):
    return next(cell for cell in notebook.cells if tag in cell.metadata.get("tags", []))


def execute_notebook(client, path, **parameters):
    """Executes a notebook in an empty namespace, with `parameters` assigned, and returns its HTML output."""
    notebook = client.nb = read_notebook(path)
    find_cell(notebook, "parameters").source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    for cell_index, cell in enumerate(notebook.cells):
        client.execute_cell(cell, cell_index)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return "".join(output.get("data", {}).get("text/html", "") for output in outputs)


def assert_has_table_and_plot(html):
    assert "<table>" in html and "NDCG@10" in html and "<img" in html


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """One kernel for all notebooks, so that the libraries are imported once."""
    resources = {"metadata": {"path": tmp_path_factory.mktemp("notebooks")}}
    client = NotebookClient(nbformat.v4.new_notebook(), timeout=250, resources=resources)
    with client.setup_kernel(
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    ):
        yield client


@pytest.fixture(scope="module")
def small_log_overrides(interactions_csv):
    return TINY_OVERRIDES | {"data.source": "log", "data.path": str(interactions_csv)}


@pytest.fixture(scope="module")
def quick_start_html(client, small_log_overrides):
    """Trains the first notebook's default config on a small log. The second notebook's default is that run."""
    return execute_notebook(client, QUICK_START_PATH, OVERRIDES=small_log_overrides)


@pytest.mark.slow
def test_quick_start_notebook_displays_table_and_plot(quick_start_html):
    assert_has_table_and_plot(quick_start_html)


@pytest.mark.usefixtures("quick_start_html")
@pytest.mark.slow
def test_evaluation_notebook_displays_table_and_plot(client):
    assert_has_table_and_plot(execute_notebook(client, EVALUATION_PATH))


@pytest.mark.slow
def test_own_log_notebook_displays_table_and_plot(client):
    assert_has_table_and_plot(execute_notebook(client, OWN_LOG_PATH, OVERRIDES=TINY_OVERRIDES))


@pytest.mark.slow
def test_own_model_notebook_displays_table_and_plot(client, small_log_overrides):
    assert_has_table_and_plot(execute_notebook(client, OWN_MODEL_PATH, OVERRIDES=small_log_overrides))


def execute_install_cell(jaxrec_source=""):
    cell = find_cell(read_notebook(QUICK_START_PATH), "install")
    exec(cell.source.replace('JAXREC_SOURCE = ""', f"JAXREC_SOURCE = {jaxrec_source!r}"), {})


@pytest.fixture
def pip_commands(monkeypatch):
    """Makes jaxrec appear uninstalled, and records subprocess commands instead of running them."""
    commands = []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("subprocess.run", lambda command, check: commands.append(command))
    return commands


def test_install_cell_is_identical_in_all_notebooks():
    assert len({find_cell(read_notebook(path), "install").source for path in NOTEBOOK_PATHS}) == 1


@pytest.mark.parametrize("jaxrec_source", ["", "jaxrec"])
def test_install_cell_rejects_empty_source_and_pypi_name(jaxrec_source, pip_commands):
    with pytest.raises(AssertionError, match="Set JAXREC_SOURCE"):
        execute_install_cell(jaxrec_source)
    assert pip_commands == []


def test_install_cell_pins_preinstalled_versions(pip_commands):
    execute_install_cell("jaxrec-0.1.0-py3-none-any.whl")
    (command,) = pip_commands
    assert {"jax", "numpy", "protobuf"} <= {argument.partition("==")[0] for argument in command}


@pytest.mark.parametrize("module_name", ["polars", "tensorflow_datasets"])
def test_install_cell_requests_restart_for_stale_import(module_name, monkeypatch):
    monkeypatch.setitem(sys.modules, module_name, SimpleNamespace(__version__="1.35.2"))
    with pytest.raises(RuntimeError, match=f"{module_name} .*Restart session"):
        execute_install_cell()


@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_notebook_mounts_drive_on_colab(path, monkeypatch):
    colab, namespace = Mock(), {"sys": sys}
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    exec(find_cell(read_notebook(path), "drive").source, namespace)
    colab.drive.mount.assert_called_once_with("/content/drive")
    assert namespace["runs_directory"] == "/content/drive/MyDrive/jaxrec"


def test_evaluation_notebook_rejects_directory_that_is_not_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook = read_notebook(EVALUATION_PATH)
    find_cell(notebook, "parameters").source += "\nWORKDIR = 'mistyped'"
    with pytest.raises(jaxrec.JaxrecError, match="mistyped is not a run"):
        exec("\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code"), {})
    assert not list(tmp_path.iterdir())
