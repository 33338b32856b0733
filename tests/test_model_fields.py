"""A model's fields are either stored exactly or rejected."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrec
from jaxrec.common.fields import flatten_fields


@dataclasses.dataclass(frozen=True)
class Options:
    width: int = 1


@dataclasses.dataclass(frozen=True)
class OtherOptions(Options):
    pass


def create_config_with_model_field(annotation, default, **fields):
    namespace = {
        "__annotations__": {"option": annotation},
        "option": dataclasses.field(default_factory=lambda: default),
    }
    model_class = type("Custom", (jaxrec.Model,), namespace | {"__module__": __name__})
    return jaxrec.get_config("demo:sasrec").with_model(model_class(**fields), "custom")


UNSUPPORTED_FIELDS = {
    "function": (Callable, nn.gelu, {}),
    "tuple of functions": (tuple[Callable, ...], (nn.gelu, nn.relu), {}),
    "NumPy array": (np.ndarray, np.ones(3), {}),
    "JAX array": (jax.Array | None, None, {"option": jnp.ones(3)}),
    "dtype": (Any, jnp.float32, {}),
    "module class": (type, nn.LayerNorm, {}),
    "module": (nn.Module, nn.Dense(4), {}),
    "optional module": (nn.Module | None, None, {"option": nn.Dense(4)}),
    "dataclass of another class than the default": (Options, Options(), {"option": OtherOptions()}),
    "path": (Path, Path("vectors.npy"), {}),
    "integer keys": (Any, {1: 2}, {}),
    "undefined annotation": ("Undefined", 1, {}),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FIELDS)
def test_unsupported_field_is_rejected_before_run_directory_is_created(name, tmp_path):
    annotation, default, fields = UNSUPPORTED_FIELDS[name]
    with pytest.raises(jaxrec.JaxrecError, match=r"model\.option.* unsupported type.*string field"):
        jaxrec.train(create_config_with_model_field(annotation, default, **fields), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Sequence[int], (1, 2)),
        (Any, ((1, 2), "a")),
        (Any, np.float32(0.5)),
        (Callable | None, None),
        (Options, Options(2)),
    ],
)
def test_supported_field_is_equal_after_json_round_trip(annotation, value):
    config = create_config_with_model_field(annotation, value).validate()
    assert config.override(json.loads(json.dumps(flatten_fields(config)))).model.option == value


@dataclasses.dataclass(frozen=True)
class LayerOptions:
    name: str = "gelu"
    sizes: tuple[int, ...] = (8, 4)


def test_only_the_name_parent_and_sizes_of_the_model_itself_are_omitted():
    names = flatten_fields(create_config_with_model_field(LayerOptions, LayerOptions())).keys()
    assert {"model.option.name", "model.option.sizes"} <= names
    assert not {"model.name", "model.parent", "model.sizes.items"} & names


@pytest.mark.parametrize(
    ("namespace", "message"),
    [
        ({"dim": 32}, "Custom.dim has no type annotation"),
        ({"sizes": (8, 4)}, "Custom.sizes has no type annotation"),
        ({"__annotations__": {"sizes": tuple}, "sizes": (8, 4)}, "Custom can't declare a field named sizes"),
    ],
)
def test_class_attribute_that_would_be_ignored_is_rejected(namespace, message, tmp_path):
    model = type("Custom", (jaxrec.Model,), namespace)()
    with pytest.raises(jaxrec.JaxrecError, match=message):
        jaxrec.train(jaxrec.get_config("demo:sasrec").with_model(model, "custom"), tmp_path / "run")
    assert not (tmp_path / "run").exists()
