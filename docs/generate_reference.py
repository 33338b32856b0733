"""Writes docs/reference/api.md and docs/reference/config.md from the code. A test fails if they are out of date."""

import dataclasses
import inspect
from pathlib import Path

import jaxrec
from jaxrec.cli.listing import format_config_reference

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
NOTICE = "Generated from the code by `python docs/generate_reference.py`."


def format_signature(name, function):
    """Returns the parameter names and defaults, whose text does not depend on the Python version as types do."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(inspect.unwrap(function)).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def get_summary(value):
    return " ".join((value.__doc__ or "").split("\n\n")[0].split())


def list_field_names(cls):
    if dataclasses.is_dataclass(cls):
        flax_field_names = ("parent", "name") if issubclass(cls, jaxrec.Model) else ()
        return [field.name for field in dataclasses.fields(cls) if field.name not in flax_field_names]
    return list(getattr(cls, "_fields", ()))


def format_class(name, cls):
    lines = [f"### `{name}`", "", get_summary(cls), ""]
    if field_names := list_field_names(cls):
        lines += [f"Fields: {', '.join(f'`{field_name}`' for field_name in field_names)}.", ""]
    methods = [
        f"- `{format_signature(method_name, method)}`: {get_summary(method)}"
        for method_name, method in vars(cls).items()
        if inspect.isfunction(method) and method.__doc__ and not method_name.startswith("_")
        if inspect.unwrap(method).__module__.startswith("jaxrec")
    ]
    return [*lines, *methods, ""] if methods else lines


def format_api_reference():
    values = {name: getattr(jaxrec, name) for name in jaxrec.__all__}
    lines = ["# Python API", "", f"{NOTICE} `help(jaxrec.NAME)` has the types and describes each argument.", ""]
    lines += ["## Functions", ""]
    lines += [
        f"- `{format_signature(name, value)}`: {get_summary(value)}"
        for name, value in values.items()
        if inspect.isfunction(value)
    ]
    lines += ["", "## Constants", ""]
    lines += [f"- `{name}`: `{value}`" for name, value in values.items() if isinstance(value, dict)]
    lines += ["", "## Classes", ""]
    for name, value in values.items():
        if inspect.isclass(value):
            lines += format_class(name, value)
    return "\n".join(lines)


def render_pages():
    """Returns the content of each generated page, by path."""
    return {
        REFERENCE_DIRECTORY / "api.md": format_api_reference(),
        REFERENCE_DIRECTORY / "config.md": f"# Config fields\n\n{NOTICE}\n\n{format_config_reference()}",
    }


if __name__ == "__main__":
    for path, content in render_pages().items():
        path.write_text(content, encoding="utf-8")
