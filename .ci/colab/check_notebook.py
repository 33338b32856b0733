"""Runs the first notebook, with its install cell, in this interpreter's environment. The argument is jaxrec's wheel."""

import importlib.metadata
import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "1_quick_start.ipynb"
REPLACEABLE_PACKAGES = {"tensorflow-metadata", "polars", "polars-runtime-32"}
# Colab's kernel may have imported these before the install cell runs.
FIRST_CELL = "import google.protobuf.descriptor_pb2, numpy"
DEMO_PARAMETERS = "CONFIG, OVERRIDES = 'demo', {'train.epochs': 1, 'model.blocks': 1}"
LAST_CELL = """
import json

with open(f"{workdir}/metrics.json") as file:
    assert jaxrec.evaluate(workdir)["test"] == json.load(file)["test"]
assert "tensorflow" not in sys.modules, "TensorFlow would reserve the GPU's memory."
if importlib.util.find_spec("tensorflow"):
    import tensorflow as tf

    assert int(tf.add(1, 2)) == 3
"""


def get_installed_versions():
    return {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}


def run_notebook(wheel_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace('JAXREC_SOURCE = ""', f"JAXREC_SOURCE = {wheel_path!r}")
        if "parameters" in cell.metadata.get("tags", []):
            cell.source = DEMO_PARAMETERS
    notebook.cells = [nbformat.v4.new_code_cell(FIRST_CELL), *notebook.cells, nbformat.v4.new_code_cell(LAST_CELL)]
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(TFDS_DATA_DIR=f"{directory}/tfds", XDG_CACHE_HOME=f"{directory}/cache")
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": directory}}).execute()


def main():
    initial_versions = get_installed_versions()
    run_notebook(sys.argv[1])
    final_versions = get_installed_versions()
    replaced = {name for name, version in initial_versions.items() if final_versions[name] != version}
    assert "jaxrec" in final_versions, "The notebook imported jaxrec from outside the environment."
    assert replaced <= REPLACEABLE_PACKAGES, f"The install cell replaced {sorted(replaced - REPLACEABLE_PACKAGES)}."
    print(f"{NOTEBOOK.name} passed in {sys.prefix}. The install cell replaced {sorted(replaced)}.")


if __name__ == "__main__":
    main()
