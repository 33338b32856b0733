"""Imports point down the list of layers."""

import ast
import subprocess
import sys
from pathlib import Path

import jaxrec

# From the top. A module may import only from its own layer and those below it.
LAYERS = [
    "__init__ main cli",
    "workflows",
    "reporting",
    "serving",
    "storage",
    "config",
    "training",
    "evaluation",
    "inference",
    "objectives",
    "models",
    "parallel",
    "datasets",
    "data",
    "common __version__",
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
PACKAGE_DIRECTORY = Path(jaxrec.__file__).parent


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    violations = []
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        layer = path.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")
        for name in list_imports(path):
            if name.startswith("jaxrec.") and layer != "configs" and DEPTHS[name.split(".")[1]] < DEPTHS[layer]:
                violations.append(f"{path.relative_to(PACKAGE_DIRECTORY)} imports {name}")
    assert violations == []


def test_orbax_and_tfds_are_each_imported_by_one_package():
    for library, package in ("orbax", "storage"), ("tensorflow_datasets", "datasets"):
        importers = [
            path for path in PACKAGE_DIRECTORY.rglob("*.py") if any(x.startswith(library) for x in list_imports(path))
        ]
        assert {path.parent.name for path in importers} == {package}


def test_report_and_audit_do_not_import_jax():
    program = "import sys, jaxrec, jaxrec.main; jaxrec.report, jaxrec.audit; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
