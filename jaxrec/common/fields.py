"""Config fields: their declaration, validation and overriding by dotted name."""

import dataclasses
import difflib
import enum
import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from datetime import date
from pathlib import PurePath
from typing import Annotated, Any, NamedTuple, TypeVar, get_origin, get_type_hints

import numpy as np
import pydantic

from jaxrec.common.errors import JaxrecError

Section = TypeVar("Section")

# Base classes with dataclass fields that are not config fields. They are named, because importing them imports JAX.
_FLAX_MODULE_CLASS_NAME = "flax.linen.module.Module"
_MODEL_CLASS_NAME = "jaxrec.models.base.Model"
_SUPPORTED_TYPES_HINT = (
    "A run stores its fields as JSON, so a field must be a number, a string, a Boolean, None or a tuple of these. "
    "Create a function, class, array or layer inside the class's methods, and select it with a string field."
)


class FieldScope(enum.Enum):
    """What a field determines. Resuming, `evaluate`, `recommend`, `tune` and `report` all decide by this.

    A section sets the default for its fields with the class variable `scope`. Without one, it is `MODEL`.
    """

    MODEL = "model"  # the trained parameters
    SELECTION = "selection"  # which checkpoint is tested
    DATA = "data"  # the dataset, which the data fingerprint covers
    PROTOCOL = "protocol"  # the evaluation, which the protocol fingerprint covers
    IDENTITY = "identity"  # the run's labels and seed
    EXECUTION = "execution"  # how the work is divided among devices, which changes no result


class ConfigField(NamedTuple):
    """One leaf of a nested config."""

    name: str  # dotted, such as `train.epochs`
    section: Any  # the dataclass instance that declares it
    field: dataclasses.Field

    @property
    def value(self) -> Any:
        return getattr(self.section, self.field.name)

    @property
    def description(self) -> str:
        return self.field.metadata.get("description", "")

    @property
    def scope(self) -> FieldScope:
        return self.field.metadata.get("scope") or get_section_scope(type(self.section))

    @property
    def is_path(self) -> bool:
        """Whether the field names an input file. A file may move, because a fingerprint identifies its content."""
        return self.field.metadata.get("is_path", False)


def define_field(
    default: Any, description: str, *, scope: FieldScope | None = None, is_path: bool = False, **bounds: float
) -> Any:
    """Declares a dataclass field that `jaxrec list` describes and `Config.override` validates.

    Args:
        default: The default value.
        description: One or two sentences for the config reference.
        scope: What the field determines, if that differs from its section's scope.
        is_path: Whether the value is the path of an input file.
        **bounds: Any of `ge`, `gt`, `le` and `lt`.
    """
    metadata = {"description": description, "scope": scope, "is_path": is_path, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


def get_section_scope(section_class: type) -> FieldScope:
    """Returns the default scope of a dataclass's fields."""
    scope = getattr(section_class, "scope", None)  # on a Flax module, `scope` is Flax's own attribute
    return scope if isinstance(scope, FieldScope) else FieldScope.MODEL


@functools.cache
def list_config_fields(section_class: type) -> tuple[dataclasses.Field, ...]:
    """Returns the fields of a dataclass that a run stores.

    These exclude the `name` and `parent` of a Flax module, and the `sizes` of a model, which its dataset determines.

    Raises:
        JaxrecError: If the class assigns a value to an inherited field in a way that has no effect.
    """
    fields = {field.name: field for field in dataclasses.fields(section_class)}
    bases: dict[str, Any] = {f"{base.__module__}.{base.__qualname__}": base for base in section_class.__mro__}
    if _FLAX_MODULE_CLASS_NAME in bases:
        del fields["name"], fields["parent"]
    for name in fields:
        _require_declared_default(section_class, name)
    if _MODEL_CLASS_NAME in bases and fields.pop("sizes") is not bases[_MODEL_CLASS_NAME].__dataclass_fields__["sizes"]:
        raise JaxrecError(
            f"{section_class.__name__} can't declare a field named sizes, which holds the dataset's dimensions. "
            "Rename the field."
        )
    return tuple(fields.values())


def iterate_fields(section: Any, prefix: str = "") -> Iterator[ConfigField]:
    """Yields every leaf of nested dataclasses. A component in a tuple is named by its class."""
    section_class: type = type(section)
    for field in list_config_fields(section_class):
        value = getattr(section, field.name)
        if field.metadata.get("holds_components"):
            for component in value:
                yield from iterate_fields(component, f"{prefix}{field.name}.{type(component).__name__}.")
        elif _is_nested_section(value, field):
            yield from iterate_fields(value, f"{prefix}{field.name}.")
        else:
            yield ConfigField(prefix + field.name, section, field)


def flatten_fields(section: Any) -> dict[str, Any]:
    """Returns the value of every leaf, by dotted name."""
    return {leaf.name: leaf.value for leaf in iterate_fields(section)}


def override_fields(section: Section, values: Mapping[str, Any]) -> Section:
    """Returns a copy of `section` with `values` set.

    Args:
        section: A dataclass instance, which may be nested.
        values: New values by dotted name. A string is converted to the field's type.

    Raises:
        JaxrecError: If a name is unknown, or a value is invalid for its field.
    """
    leaves = {leaf.name: leaf for leaf in iterate_fields(section)}
    for name, value in values.items():
        if name not in leaves:
            similar_names = difflib.get_close_matches(name, leaves, n=1)
            hint = f"Did you mean {similar_names[0]}?" if similar_names else "`jaxrec list` shows the fields."
            raise JaxrecError(f"There is no config field {name}. {hint}")
        section = _replace_field(section, name, _validate_value(leaves[name], value))
    return section


def _require_declared_default(section_class: type, name: str) -> None:
    """Rejects a class attribute that shadows the field `name`: `__init__` replaces it with the inherited default."""
    owner = next(base for base in section_class.__mro__ if name in vars(base) or name in inspect.get_annotations(base))
    if inspect.ismemberdescriptor(vars(owner).get(name)):  # a slot, not a value
        return
    if name not in inspect.get_annotations(owner):
        raise JaxrecError(
            f"{owner.__name__}.{name} has no type annotation, so it does not change the default of the inherited "
            f"field {name}. Declare it as `{name}: TYPE = VALUE` in a dataclass, or pass {name}= to the constructor."
        )
    if "__dataclass_fields__" not in vars(owner):
        raise JaxrecError(
            f"{owner.__name__} declares the field {name} but is not a dataclass. "
            "Decorate it with @dataclass(frozen=True)."
        )


def _is_nested_section(value: Any, field: dataclasses.Field) -> bool:
    """Whether `value` is a dataclass instance that can be rebuilt from the field's default and its own leaves."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return False
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return default is dataclasses.MISSING or type(default) is type(value)


def _validate_value(leaf: ConfigField, value: Any) -> Any:
    try:
        converted = _convert_value(leaf, value)
    except pydantic.ValidationError as error:
        raise JaxrecError(f"{leaf.name} can't be {value!r}: {error.errors()[0]['msg']}.") from None
    except (pydantic.PydanticUserError, NameError):
        raise JaxrecError(
            f"{leaf.name} has the unsupported type annotation {leaf.field.type}. {_SUPPORTED_TYPES_HINT}"
        ) from None
    if not _is_json_round_trip_safe(leaf, converted):
        raise JaxrecError(
            f"{leaf.name} has a value of the unsupported type {type(value).__name__}. {_SUPPORTED_TYPES_HINT}"
        )
    return converted


def _is_json_round_trip_safe(leaf: ConfigField, value: Any) -> bool:
    try:
        return _convert_value(leaf, json.loads(json.dumps(value))) == value
    except (TypeError, ValueError):
        return False


def _convert_value(leaf: ConfigField, value: Any) -> Any:
    section_class: type = type(leaf.section)
    value, adapter = _convert_to_builtin(value), _create_type_adapter(section_class, leaf.field)
    if isinstance(value, str):
        if get_origin(leaf.field.type) is tuple:
            value = value.split(",") if value else ()
        elif value in ("none", "None") and adapter.validator.isinstance_python(None):
            return None
    return adapter.validate_python(value)


def _convert_to_builtin(value: Any) -> Any:
    """Converts paths and dates to strings, NumPy scalars to Python scalars, and lists to tuples."""
    if isinstance(value, PurePath | date | np.datetime64):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        return tuple(_convert_to_builtin(element) for element in value)
    return value


@functools.cache
def _create_type_adapter(section_class: type, field: dataclasses.Field) -> pydantic.TypeAdapter:
    # Only this field's annotation is resolved, because some annotations of a Flax module cannot be.
    namespace = {"__annotations__": {"value": field.type}, "__module__": section_class.__module__}
    annotation = get_type_hints(type("SingleField", (), namespace))["value"]
    bounded_type: Any = Annotated[annotation, pydantic.Field(**field.metadata.get("bounds", {}))]
    config = pydantic.ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(bounded_type, config=config)


def _replace_field(section: Any, name: str, value: Any) -> Any:
    head, _, tail = name.partition(".")
    if isinstance(section, tuple):
        return tuple(
            _replace_field(component, tail, value) if type(component).__name__ == head else component
            for component in section
        )
    if tail:
        value = _replace_field(getattr(section, head), tail, value)
    return dataclasses.replace(section, **{head: value})
