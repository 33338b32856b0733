"""Saves a run's config to its directory, and loads it. Classes are stored by name, never as code."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxrec.common.components import Component
from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import flatten_fields
from jaxrec.config.schema import Config, Overrides
from jaxrec.models import BUILT_IN_MODELS, is_built_in
from jaxrec.models.base import Model, Params
from jaxrec.storage.checkpoints import read_params
from jaxrec.storage.model_probe import require_same_model
from jaxrec.storage.run_directory import RunDirectory


def save_config(run_directory: RunDirectory, config: Config) -> None:
    """Writes `config.json`."""
    run_directory.write_config(
        model_name=_get_saved_name(type(config.model)),
        components=_describe_components(config.components),
        settings=flatten_fields(config),
        devices=_describe_devices(),
    )


def copy_config(
    source: RunDirectory, destination: RunDirectory, overrides: Overrides, added_components: Sequence[Component]
) -> None:
    """Writes the config of `source` to `destination` with changes. Components that are not loaded are kept."""
    saved_config = source.read_config()
    destination.write_config(
        model_name=saved_config["model"],
        components=saved_config["components"] | _describe_components(added_components),
        settings=saved_config["settings"] | dict(overrides),
        devices=_describe_devices(),
    )


def load_config(
    run_directory: RunDirectory,
    model: Model | type[Model] | None = None,
    components: Sequence[Component] = (),
    required_kinds: Sequence[str] = (),
) -> Config:
    """Reads a run's config.

    Args:
        run_directory: The run.
        model: The class of a custom model, or an instance of it.
        components: Instances that supply the classes of the run's components. Their fields are set from the run.
        required_kinds: The kinds of component that the caller needs. Others are omitted unless they are supplied.

    Raises:
        JaxrecError: If the model's class or a required component is not available, or the model's code has changed.
    """
    saved_config = run_directory.read_config()
    model_class = _resolve_model_class(run_directory, saved_config, model)
    available = run_directory.select_components(components, required_kinds)
    config = _restore_settings(Config(model_class()).with_components(*available), saved_config)
    require_same_model(run_directory, config.model)
    return config


def find_config_differences(run_directory: RunDirectory, config: Config) -> dict[str, tuple[Any, Any]]:
    """Returns the saved and the new value of each field in which `config` differs from the run's config."""
    saved_config, model_class = run_directory.read_config(), type(config.model)
    if not _is_saved_class(saved_config, model_class):
        return {"model": (saved_config["model"], _get_saved_name(model_class))}
    saved_names, new_names = list(saved_config["components"]), list(_describe_components(config.components))
    if saved_names != new_names:
        return {"components": (saved_names, new_names)}
    saved = flatten_fields(_restore_settings(Config(model_class(), components=config.components), saved_config))
    return {name: (saved[name], value) for name, value in flatten_fields(config).items() if saved[name] != value}


def load_selected_params(run_directory: RunDirectory) -> Params:
    """Reads the parameters of the checkpoint that validation selected."""
    return read_params(run_directory.path / "checkpoints", run_directory.read_completed_run_file("chosen.json")["step"])


def _restore_settings(config: Config, saved_config: dict[str, Any]) -> Config:
    absent_names = saved_config["components"].keys() - _describe_components(config.components).keys()
    absent_prefixes = tuple(f"components.{name}." for name in absent_names)
    settings = saved_config["settings"]
    return config.override({name: value for name, value in settings.items() if not name.startswith(absent_prefixes)})


def _resolve_model_class(
    run_directory: RunDirectory, saved_config: dict[str, Any], model: Model | type[Model] | None
) -> type[Model]:
    saved_name = saved_config["model"]
    given_class = model if model is None or isinstance(model, type) else type(model)
    model_class = given_class or BUILT_IN_MODELS.get(saved_name)
    if model_class is not None and _is_saved_class(saved_config, model_class):
        return model_class
    if saved_name in BUILT_IN_MODELS and given_class is not None and not is_built_in(given_class):
        raise JaxrecError(
            f"{run_directory.path} was trained with the built-in model {saved_name}, not with the custom class "
            f"{given_class.__name__}. Omit --config, or model= in Python."
        )
    raise JaxrecError(
        f"{run_directory.path} was trained with the model {saved_name}. "
        "Give the config file that defines it with --config, or its class as model= in Python."
    )


def _describe_components(components: Sequence[Component]) -> dict[str, dict[str, str]]:
    return {
        type(component).__name__: {"kind": component.kind, "scope": component.scope.value} for component in components
    }


def _describe_devices() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def _get_saved_name(model_class: type[Model]) -> str:
    """Returns the class name, with a prefix if it is a custom class with the name of a built-in one."""
    name = model_class.__name__
    return f"custom.{name}" if name in BUILT_IN_MODELS and not is_built_in(model_class) else name


def _is_saved_class(saved_config: dict[str, Any], model_class: type[Model]) -> bool:
    if saved_config.get("has_unprefixed_model_name"):
        return bool(saved_config["model"] == model_class.__name__)
    return bool(saved_config["model"] == _get_saved_name(model_class))
