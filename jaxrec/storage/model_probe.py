"""A custom model's outputs for fixed inputs. A run stores no code, so these detect that the code has changed."""

from dataclasses import asdict
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxrec import __version__
from jaxrec.common.errors import JaxrecError
from jaxrec.models.base import DatasetDimensions, Model, Params
from jaxrec.models.probing import MAX_MAGNITUDE, ModelProbe, compute_max_magnitude
from jaxrec.storage.run_directory import RunDirectory

PROBE_FILE = "model_probe.json"
_SAMPLED_POSITION_COUNT = 24
_TOLERANCE = 1e-3  # relative to the largest value of an output
# An ill-conditioned output, such as the sine of a timestamp, also gets a multiple of its change under rounding errors.
_ROUNDING_ERROR = 2**-22
_SENSITIVITY_FACTOR = 10


class _SavedOutput(NamedTuple):
    values: Float[np.ndarray, "..."]
    tolerance: float


def save_model_probe(run_directory: RunDirectory, probe: ModelProbe) -> None:
    """Writes the model's outputs for the probe inputs, each with the absolute tolerance that applies to it.

    Args:
        run_directory: The run that the model is about to be trained in.
        probe: The model.
    """
    saved_probe = {
        "sizes": asdict(probe.model.sizes),
        "structure": probe.describe_structure(),
        "random_stream": _describe_random_stream(),
        "outputs": _record_outputs(probe, train=False),
        "training_outputs": _record_outputs(probe, train=True) if probe.model.learns else {},
    }
    run_directory.write_json(PROBE_FILE, saved_probe)


def require_same_model(run_directory: RunDirectory, model: Model, include_training: bool = False) -> None:
    """Checks that `model` gives the outputs that the run stored. A run without stored outputs accepts any model.

    Args:
        run_directory: A run of a model with the name of `model`'s class.
        model: The current code, with the fields that the run stored.
        include_training: Whether to compare the outputs and auxiliary losses of `train=True` too. They depend on the
            dropout masks, so they are compared only under the library versions that stored them.

    Raises:
        JaxrecError: The parameters or the outputs of `model` differ from the stored ones.
    """
    if not run_directory.has_file(PROBE_FILE):
        return
    saved_probe = run_directory.read_json(PROBE_FILE)
    try:
        sizes, structure = DatasetDimensions(**saved_probe["sizes"]), dict(saved_probe["structure"])
        outputs, training_outputs = (_parse_outputs(saved_probe[key]) for key in ("outputs", "training_outputs"))
        has_same_random_stream = saved_probe["random_stream"] == _describe_random_stream()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise JaxrecError(f"{run_directory.path / PROBE_FILE} is corrupt: {error!r}. Restore it from a copy.") from None
    probe = ModelProbe(model.clone(sizes=sizes))
    difference = _find_structure_difference(probe, structure) or _find_output_difference(probe, outputs, train=False)
    if difference is None and include_training and training_outputs and has_same_random_stream:
        difference = _find_output_difference(probe, training_outputs, train=True)
    if difference is not None:
        raise JaxrecError(
            f"The code of {type(model).__name__} has changed since {run_directory.path} was trained: {difference}. "
            "Restore the code that the run was trained with, or train in a new --workdir."
        )


def _find_structure_difference(probe: ModelProbe, expected: dict[str, Any]) -> str | None:
    actual = probe.describe_structure()
    for name in sorted(expected.keys() | actual.keys()):
        if expected.get(name) != actual.get(name):
            return f"{name} was {expected.get(name, 'absent')} and is now {actual.get(name, 'absent')}"
    return None


def _find_output_difference(probe: ModelProbe, expected: dict[str, _SavedOutput], train: bool) -> str | None:
    actual = _sample_outputs(probe, probe.params, train)
    if expected.keys() != actual.keys():
        return f"its outputs were {sorted(expected)} and are now {sorted(actual)}"
    for name, (values, tolerance) in expected.items():
        subject = f"its output {name!r} for a fixed input with train={train}"
        if values.shape != actual[name].shape:
            return f"{subject} had shape {values.shape} and now has shape {actual[name].shape}"
        if (error := np.abs(actual[name] - values).max(initial=0)) > tolerance:
            return f"{subject} differs by {error:.3g} (tolerance {tolerance:.3g})"
    return None


def _record_outputs(probe: ModelProbe, train: bool) -> dict[str, dict[str, Any]]:
    perturbed_outputs = _sample_outputs(probe, jax.tree.map(_add_rounding_error, probe.params), train)
    records = {}
    for name, values in _sample_outputs(probe, probe.params, train).items():
        tolerance = max(
            probe.get_tolerance(_TOLERANCE) * compute_max_magnitude(values),
            _SENSITIVITY_FACTOR * compute_max_magnitude(perturbed_outputs[name] - values),
        )
        records[name] = {"tolerance": 0 if name == "pointers.items" else tolerance, "values": values.tolist()}
    return records


def _parse_outputs(records: dict[str, dict[str, Any]]) -> dict[str, _SavedOutput]:
    return {
        name: _SavedOutput(np.array(record["values"], np.float64), float(record["tolerance"]))
        for name, record in records.items()
    }


def _describe_random_stream() -> dict[str, Any]:
    """Returns everything that dropout masks depend on besides the key. They do not depend on the device."""
    versions = {"jax": jax.__version__, "flax": flax.__version__, "jaxrec": __version__}
    return versions | {"threefry_partitionable": jax.threefry_partitionable.value}


def _sample_outputs(probe: ModelProbe, params: Params, train: bool) -> dict[str, Float[np.ndarray, "..."]]:
    """Returns the outputs at evenly spaced positions and at the end of each history. NaN becomes zero."""
    outputs, batch = probe.compute_outputs(probe.batch, train, params), probe.batch
    valid_indices = np.flatnonzero(batch.segments)
    is_sampled = batch.positions == probe.model.sizes.max_len - 1
    is_sampled.flat[valid_indices[:: max(1, len(valid_indices) // _SAMPLED_POSITION_COUNT)]] = True
    sampled = {name: values[is_sampled] for name, values in outputs.per_position.items()} | outputs.shared
    return {name: np.nan_to_num(values).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE) for name, values in sampled.items()}


def _add_rounding_error(parameter: jax.Array) -> jax.Array:
    return parameter * (1 + _ROUNDING_ERROR) if jnp.issubdtype(parameter.dtype, jnp.inexact) else parameter
