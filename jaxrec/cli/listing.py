"""Lists the built-in configs, the recipes and the config fields, for the terminal or as the manual's reference."""

import ast
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from rich.console import Group
from rich.table import Table
from rich.text import Text

from jaxrec.common.fields import ConfigField, iterate_fields
from jaxrec.common.markup import format_markdown_table
from jaxrec.config.files import BUILT_IN_CONFIG_DIRECTORY
from jaxrec.config.recipes import RECIPES
from jaxrec.config.schema import Config, create_default_config
from jaxrec.data.readers.format_detection import FORMATS
from jaxrec.datasets.sources import SOURCE_NAMES
from jaxrec.models import BUILT_IN_MODELS

# String fields whose values come from a registry instead of a `Literal`.
_REGISTERED_CHOICES = {"data.format": ("auto", *FORMATS), "data.source": ("log", "demo", *SOURCE_NAMES)}
_BOUND_OPERATORS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def build_listing(config: Config) -> Group:
    """Returns terminal tables of the built-in configs, the recipes, and each field with its value in `config`."""
    config_rows = [
        (path.stem, ast.get_docstring(ast.parse(path.read_bytes())) or "")
        for path in sorted(BUILT_IN_CONFIG_DIRECTORY.glob("*.py"))
    ]
    field_rows = []
    for name, field in config.get_fields().items():
        description = field.description
        if choices := _get_choices(field):
            description += f" One of: {', '.join(choices)}."
        field_rows.append((name, str(field.value), description))
    return Group(
        _build_table(["Config", "Data"], config_rows),
        _build_table(["Recipe", "Model"], [(name, recipe.description) for name, recipe in RECIPES.items()]),
        _build_table(["Field", f"In {config.label}:{config.recipe}", "Meaning"], field_rows),
    )


def format_config_reference() -> str:
    """Returns Markdown with a table for each section of `Config` and for each built-in model.

    Each row has a field's type or choices, its default and its description. Recipes and configs override defaults.
    """
    sections: dict[str, list[ConfigField]] = defaultdict(list)
    for name, field in create_default_config().get_fields().items():
        section_name, separator, _ = name.partition(".")
        sections[f"`{section_name}.*`" if separator else "Top-level fields"].append(field)
    for name, model_class in BUILT_IN_MODELS.items():
        sections[f"`model.*` of {name}"] = list(iterate_fields(model_class(), "model."))
    return "\n".join(f"## {title}\n\n{_format_field_table(fields)}" for title, fields in sections.items())


def _build_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Group:
    table = Table(*header, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*map(Text, row))
    return Group(table, "")


def _get_choices(field: ConfigField) -> tuple[str, ...]:
    if field.name in _REGISTERED_CHOICES:
        return _REGISTERED_CHOICES[field.name]
    return tuple(map(str, get_args(field.field.type))) if get_origin(field.field.type) is Literal else ()


def _format_field_table(fields: Iterable[ConfigField]) -> str:
    rows = [
        [f"`{field.name}`", _format_field_type(field), _format_default(field.value), _get_description(field)]
        for field in fields
    ]
    escaped_rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    return format_markdown_table(["Field", "Type", "Default", "Description"], escaped_rows)


def _get_description(field: ConfigField) -> str:
    """Returns the field's description, or that of its base class if a subclass only changes the default."""
    for section_class in type(field.section).__mro__:
        if dataclasses.is_dataclass(section_class):
            for declaration in dataclasses.fields(section_class):
                if declaration.name == field.field.name and declaration.metadata.get("description"):
                    return declaration.metadata["description"]
    return ""


def _format_field_type(field: ConfigField) -> str:
    if choices := _get_choices(field):
        return ", ".join(f"`{choice}`" for choice in choices)
    bounds = field.field.metadata.get("bounds", {})
    type_name = _format_annotation(field.field.type)
    if field.is_path:
        type_name = type_name.replace("str", "path")
    return ", ".join([type_name, *(f"{_BOUND_OPERATORS[name]} {value}" for name, value in bounds.items())])


def _format_annotation(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return " or ".join(map(_format_annotation, arguments))
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is tuple:
        return f"list of {_format_annotation(arguments[0])}"
    return "`none`" if annotation is NoneType else annotation.__name__


def _format_default(value: Any) -> str:
    """Returns `value` as it is written after `--config.NAME=`."""
    if isinstance(value, tuple):
        text = ",".join(map(str, value))
    elif value is None or isinstance(value, bool):
        text = str(value).lower()
    else:
        text = str(value)
    return f"`{text}`" if text else "empty"
