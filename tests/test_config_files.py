"""Config, sweep and space files, and the files that they import."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import jaxrec
from jaxrec.config.files import BUILT_IN_CONFIG_DIRECTORY, load_config_function
from jaxrec.config.recipes import RECIPES

CONFIG_TEMPLATE = """
import jaxrec
{imports}

def get_config():
    return jaxrec.get_config("demo", {{"train.epochs": {epochs}}})
"""


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_config(directory, imports, epochs, siblings, name="config.py"):
    write_files(directory, {name: CONFIG_TEMPLATE.format(imports=imports, epochs=epochs)} | siblings)
    return directory / name


@pytest.mark.parametrize(
    ("imports", "epochs", "siblings"),
    [
        ("import shared", "shared.EPOCHS", {"shared.py": "EPOCHS = 7"}),
        ("from shared import EPOCHS", "EPOCHS", {"shared.py": "from other import EPOCHS", "other.py": "EPOCHS = 7"}),
        ("from . import shared", "shared.EPOCHS", {"shared.py": "EPOCHS = 7"}),
        ("import lab.shared", "lab.shared.EPOCHS", {"lab/shared.py": "EPOCHS = 7"}),
        ("import lab.shared as shared", "shared.EPOCHS", {"lab/__init__.py": "", "lab/shared.py": "EPOCHS = 7"}),
        ("from lab import shared", "shared.EPOCHS", {"lab/__init__.py": "", "lab/shared.py": "EPOCHS = 7"}),
    ],
)
def test_config_file_imports_sibling(imports, epochs, siblings, tmp_path):
    assert jaxrec.get_config(write_config(tmp_path, imports, epochs, siblings)).train.epochs == 7


@pytest.mark.parametrize("function_name", ["get_sweep", "get_space"])
def test_import_inside_function_uses_own_directory_after_another_is_loaded(function_name, tmp_path):
    source = f"def {function_name}():\n    import shared\n    return shared.VALUE"
    for name in "first", "second":
        write_files(tmp_path / name, {"file.py": source, "shared.py": f"VALUE = {name!r}"})
    functions = [load_config_function(tmp_path / name / "file.py", function_name) for name in ("first", "second")]
    assert [function() for function in functions] == ["first", "second"]


def test_equally_named_config_files_resolve_their_own_annotations(tmp_path):
    source = """
import jaxrec
Value = {}
class Custom(jaxrec.Model):
    value: "Value" = 1
def get_config():
    return jaxrec.get_config("demo").with_model(Custom(), "custom")
"""
    write_files(tmp_path, {"first/config.py": source.format("int"), "second/config.py": source.format("str")})
    configs = [jaxrec.get_config(tmp_path / name / "config.py") for name in ("first", "second")]
    assert [config.override({"model.value": "2"}).model.value for config in configs] == [2, "2"]


@pytest.mark.parametrize("module_name", ["shared", "lab.shared"])
def test_edited_sibling_is_reloaded_by_next_get_config(module_name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # as for a notebook in the same directory
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    sibling = tmp_path / f"{module_name.replace('.', '/')}.py"
    path = write_config(tmp_path, f"from {module_name} import EPOCHS", "EPOCHS", {sibling: ""})
    for epochs in 7, 8:
        sibling.write_text(f"EPOCHS = {epochs}")
        os.utime(sibling, (1e9, 1e9))
        assert jaxrec.get_config(path).train.epochs == epochs


def test_sibling_is_not_importable_outside_config_file(tmp_path):
    jaxrec.get_config(write_config(tmp_path, "import shared", "7", {"shared.py": ""}))
    with pytest.raises(ModuleNotFoundError):
        __import__("shared")


@pytest.mark.parametrize("sibling", ["jaxrec/__init__.py", "math.py", "numpy/notes.txt"])
def test_sibling_does_not_shadow_library(sibling, tmp_path):
    path = write_config(tmp_path, "import math, numpy", "numpy.int64(math.isqrt(49))", {sibling: "raise ImportError"})
    assert jaxrec.get_config(path).train.epochs == 7


def test_config_file_imports_library_of_its_own_name(tmp_path):
    path = write_config(tmp_path, "import numpy", "numpy.int64(7)", {}, name="numpy.py")
    assert jaxrec.get_config(path).train.epochs == 7


@pytest.mark.parametrize(
    ("source", "message"),
    [("get_config = 1", "has no function get_config"), ("get_config = dict", "must return a jaxrec.Config.* dict")],
)
def test_invalid_config_function_is_rejected(source, message, tmp_path):
    write_files(tmp_path, {"config.py": source})
    with pytest.raises(jaxrec.JaxrecError, match=message):
        jaxrec.get_config(tmp_path / "config.py")


@pytest.mark.parametrize(("pattern", "function_name"), [("*.py", "get_config"), ("sweeps/*.py", "get_sweep")])
def test_built_in_file_gives_same_result_when_copied_alone(pattern, function_name, tmp_path):
    for path in BUILT_IN_CONFIG_DIRECTORY.glob(pattern):
        copy_path = shutil.copy(path, tmp_path / "copy.py")
        assert load_config_function(copy_path, function_name)() == load_config_function(path, function_name)()


def test_built_in_files_import_only_public_names():
    for path in BUILT_IN_CONFIG_DIRECTORY.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("jaxrec.") for alias in node.names), path
            elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "jaxrec":
                assert node.module == "jaxrec" and {alias.name for alias in node.names} <= set(jaxrec.__all__), path


@pytest.mark.parametrize("name", ["leaderboard", "leaderboard_video"])
def test_leaderboard_includes_every_model_class_that_needs_no_item_table_and_no_repeats(name):
    sweeps = load_config_function(f"sweeps/{name}", "get_sweep")()
    model_classes = {type(RECIPES[recipe].model) for sweep in sweeps for recipe in sweep.recipes}
    omitted = "content_neighbours", "frequent_items", "tifu_knn"
    assert model_classes == {type(recipe.model) for name, recipe in RECIPES.items() if name not in omitted}


@pytest.mark.slow
def test_main_module_trains_in_clone_that_is_not_installed(interactions_csv, tmp_path):
    dependency_directory = tmp_path / "dependencies"
    dependency_directory.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "jaxrec" not in entry.name:
            (dependency_directory / entry.name).symlink_to(entry)
    flags = ["--config", "log:popularity", f"--config.data.path={interactions_csv}", "--workdir", tmp_path / "run"]
    process = subprocess.run(
        [sys.executable, "-S", "-m", "jaxrec.main", *flags],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONPATH": str(dependency_directory), "TFDS_DATA_DIR": str(tmp_path / "tfds")},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert f'"jaxrec": "{jaxrec.__version__}"' in (tmp_path / "run" / "config.json").read_text()
