"""The config of a run. A model's and a component's fields are declared on their classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from jaxrec.common.components import Component, validate_components
from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import ConfigField, FieldScope, define_field, flatten_fields, iterate_fields, override_fields
from jaxrec.config.training import ContrastiveConfig, LossConfig, TrainConfig
from jaxrec.data.options import DataConfig
from jaxrec.evaluation.options import EvalConfig

if TYPE_CHECKING:
    from jaxrec.models.base import Model

ComponentType = TypeVar("ComponentType", bound=Component)
Overrides = Mapping[str, Any]  # field values by dotted name


@dataclass(frozen=True)
class Config:
    """Everything that defines a run. `jaxrec.get_config` returns one."""

    model: "Model"
    label: str = define_field("custom", "The data's name in tables and directory names.", scope=FieldScope.IDENTITY)
    recipe: str = define_field("custom", "The model's name in tables and directory names.", scope=FieldScope.IDENTITY)
    seed: int = define_field(
        0, "Seeds the parameters, batches, masks and dropout.", scope=FieldScope.IDENTITY, ge=0, lt=2**32
    )
    data: DataConfig = DataConfig()
    loss: LossConfig = LossConfig()
    contrastive: ContrastiveConfig = ContrastiveConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    components: tuple[Component, ...] = field(default=(), metadata={"holds_components": True})

    def override(self, values: Overrides) -> Self:
        """Returns a copy with other field values.

        Args:
            values: New values by dotted name, such as `{"train.epochs": 5}`. Strings are converted.

        Raises:
            JaxrecError: If a name is unknown or a value is invalid.
        """
        return override_fields(self, values)

    def with_model(self, model: "Model", name: str) -> Self:
        """Returns a copy with another model, and the same data, loss and schedule.

        Args:
            model: An instance of a `jaxrec.Model` subclass.
            name: The model's name in tables.
        """
        return replace(self, model=model, recipe=name)

    def with_components(self, *components: Component, name: str | None = None) -> Self:
        """Returns a copy with additional components. Their fields are named `components.CLASS.FIELD`.

        Args:
            *components: Losses, augmentations, metrics and callbacks, which are added to the built-in ones. A task,
                negative sampler, optimizer factory or splitter replaces the built-in one.
            name: The recipe's new name in tables.

        Raises:
            JaxrecError: If an argument is not a component, or two components conflict.
        """
        validate_components((*self.components, *components))
        return replace(self, components=(*self.components, *components), recipe=name or self.recipe)

    def get_components(self, interface: type[ComponentType]) -> list[ComponentType]:
        """Returns the components that implement `interface`, in the order in which they were added."""
        return [component for component in self.components if isinstance(component, interface)]

    def get_fields(self) -> dict[str, ConfigField]:
        """Returns every field's declaration and value, by dotted name."""
        return {leaf.name: leaf for leaf in iterate_fields(self)}

    def validate(self) -> Self:
        """Checks every value, and returns a copy whose paths are absolute.

        Raises:
            JaxrecError: If a value is invalid, alone or in combination with others.
        """
        config = self.override(flatten_fields(self))
        config.model.check()
        if config.train.sparse_updates and config.loss.kind == "softmax" and config.loss.weight:
            raise JaxrecError("train.sparse_updates needs a sampled loss.kind: the full softmax uses every item.")
        paths = {name: leaf.value for name, leaf in config.get_fields().items() if leaf.is_path and leaf.value}
        return config.override({name: Path(path).expanduser().absolute() for name, path in paths.items()})


def create_default_config() -> Config:
    """Returns a config with default values and no model, for code that must not import JAX."""
    return Config(model=_NoModel())  # type: ignore[arg-type]


@dataclass(frozen=True)
class _NoModel:
    """A section with no fields."""
