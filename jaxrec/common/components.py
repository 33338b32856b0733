"""The base class of losses, metrics, splitters and the other parts of a run that a user can supply."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import FieldScope, list_config_fields


@dataclasses.dataclass(frozen=True)
class Component:
    """A frozen dataclass whose fields have defaults. A run stores its class name and fields, never its code.

    Subclass one of the interfaces that derive from this, such as `jaxrec.Loss`, and pass an instance to
    `Config.with_components`.
    """

    kind: ClassVar[str]  # the interface, such as `loss`
    scope: ClassVar[FieldScope] = FieldScope.MODEL
    is_exclusive: ClassVar[bool] = False  # whether a config can have only one component of this kind


def validate_components(components: Sequence[Component]) -> None:
    """Checks that a run can store each component, and address it by its class name.

    Raises:
        JaxrecError: If one is not a component instance or a frozen dataclass, has an invalid field, or two conflict.
    """
    for component in components:
        if not isinstance(component, Component) or not hasattr(component, "kind"):
            raise JaxrecError(
                f"{component!r} is not a component. Pass an instance of a subclass of an interface such as jaxrec.Loss."
            )
        _validate_fields(component)
    for name, count in Counter(type(component).__name__ for component in components).items():
        if count > 1:
            raise JaxrecError(f"The config has {count} components of class {name}. Give each its own subclass.")
    for kind, count in Counter(component.kind for component in components if component.is_exclusive).items():
        if count > 1:
            raise JaxrecError(f"The config has {count} components of kind {kind!r}, but can have only one.")


def _validate_fields(component: Component) -> None:
    component_class: type = type(component)
    if _list_annotated_names(component_class) - component.__dataclass_fields__.keys():
        raise JaxrecError(
            f"{component_class.__name__} declares fields but is not a dataclass. "
            "Decorate it with @dataclass(frozen=True)."
        )
    interface = next(base for base in component_class.__mro__ if Component in base.__bases__)
    member_names = _list_annotated_names(interface) | set(dir(interface))
    reserved_names = member_names - {field.name for field in dataclasses.fields(interface)}
    for field in dataclasses.fields(component):
        if field.name in reserved_names:
            raise JaxrecError(
                f"{component_class.__name__} can't have a field named {field.name}, which is a class variable or "
                f"method of {interface.__name__}. Rename the field. To set a class variable, omit its type annotation."
            )
    list_config_fields(component_class)  # rejects a class attribute that shadows a field


def _list_annotated_names(cls: type) -> set[str]:
    return {name for base in cls.__mro__ for name in inspect.get_annotations(base)}
