"""The config reference, and the cost of `--help`."""

import subprocess
import sys

import jaxrec
from jaxrec.cli.listing import format_config_reference
from jaxrec.config.recipes import RECIPES
from jaxrec.models import BUILT_IN_MODELS


def test_reference_has_every_field_and_model():
    reference = format_config_reference()
    for recipe in RECIPES:
        assert all(f"| `{name}` |" in reference for name in jaxrec.get_config(f"log:{recipe}").get_fields())
    assert all(f"## `model.*` of {name}\n" in reference for name in BUILT_IN_MODELS)


def test_reference_rows_have_a_type_a_default_and_a_description(cli):
    status, output, _ = cli("list", "--format", "markdown")
    assert status == 0 and output == format_config_reference()
    assert "| `data.repeats` | `keep`, `drop` | `keep` | " in output
    assert "| `train.patience` | int or `none`, ≥ 1 | `10` | " in output
    assert [line for line in output.splitlines() if "|  |" in line] == []


def test_parsing_arguments_imports_no_numerical_library():
    program = (
        "import sys; from jaxrec.main import parse_arguments; parse_arguments(['list']);"
        "sys.exit(bool({'jax', 'numpy', 'polars'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
