"""Runs a custom model on synthetic inputs and parameters, which are the same on every platform.

Run directories store outputs for these inputs, so changing a value here needs a migration.
"""

import math
import re
import zlib
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrec.common.hashing import hash_splitmix64
from jaxrec.data.items.features import ItemFeatures
from jaxrec.data.packing import Batch
from jaxrec.data.sequences import MASK
from jaxrec.data.time_encoding import DAY_US, MAX_ABSOLUTE_SECONDS, SECOND_US
from jaxrec.models.base import LOSS_COLLECTION, DatasetDimensions, Model, Params, get_parameter_names
from jaxrec.models.buffers import Buffers

MAX_MAGNITUDE = 1e8  # larger values are taken for masked logits
_PARAMETER_PERIOD = 65_521  # larger parameters repeat their values; a prime, so that adjacent rows differ
_FEATURE_ROW_PERIOD = 61  # item features repeat after this many items
_MAX_GAP_EXPONENT = 22  # gaps between events are up to 2**22 seconds, or 48 days
_FREQUENT_ITEM_COUNT = 4
_SAMPLED_ITEM_COUNT = 32
_HALF_PRECISION_TOLERANCE = 0.05


@dataclass(frozen=True)
class ProbeOutputs:
    """A model's outputs, keyed by name."""

    per_position: dict[str, Float[np.ndarray, "R T _"]]  # the fields of `Query`; zero at padding
    shared: dict[str, Float[np.ndarray, "..."]]  # the fields of `Output` for a sample of items, and sown losses

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(values).all() for values in (self.per_position | self.shared).values())


class ModelProbe:
    """A model with probe parameters, compiled for the shape of the probe batch."""

    def __init__(self, model: Model):
        # Float32 keeps rounding errors far below the differences that callers look for.
        self.model = model.clone(dtype="float32") if model.dtype == "bfloat16" else model
        self.batch = create_probe_batch(model)
        # Not shared between instances: JAX would reuse the trace of a class whose code has been modified since.
        self._apply_model = jax.jit(partial(_apply_model, self.model), static_argnames="train")

    @cached_property
    def parameter_shapes(self) -> Params:
        """The shapes of the model's own parameters, without those of the item encoder."""
        variables = jax.eval_shape(self.model.init, jax.random.key(0), self.batch)
        return variables["params"]

    @cached_property
    def params(self) -> Params:
        """Non-zero values for every parameter, so that no branch of the model is inactive."""
        create_parameter = partial(_create_parameter, item_count=self.model.sizes.items)
        params = jax.device_put(jax.tree.map_with_path(create_parameter, self.parameter_shapes))
        if self.compute_outputs(self.batch, params=params).is_finite:
            return params
        return jax.tree.map(jnp.abs, params)  # for a model that takes the logarithm or the root of a parameter

    def compute_outputs(self, batch: Batch, train: bool = False, params: Params | None = None) -> ProbeOutputs:
        """Applies the model, with the same dropout masks in every call.

        Args:
            batch: Inputs with the shape of `self.batch`.
            train: The `train` argument of the model.
            params: Parameters to use instead of `self.params`.
        """
        with jax.default_matmul_precision("highest"):
            outputs = self._apply_model(self.params if params is None else params, batch, train=train)
        per_position, shared = jax.tree.map(lambda values: np.asarray(values, np.float64), outputs)
        return ProbeOutputs(per_position, shared)

    def describe_structure(self) -> dict[str, Any]:
        """Returns the parameter shapes, and the attributes that affect scores outside the model's own outputs."""
        model = self.model
        shapes = {
            f"parameter {'/'.join(get_parameter_names(path))}": list(leaf.shape)
            for path, leaf in jax.tree.leaves_with_path(self.parameter_shapes)
        }
        return shapes | {"masked": model.masked, "learns": model.learns, "trend_windows": list(model.trend_windows)}

    def get_tolerance(self, float32_tolerance: float) -> float:
        """Returns `float32_tolerance`, or a larger value if the model uses 16-bit floats whatever its `dtype`."""
        return _HALF_PRECISION_TOLERANCE if self._uses_half_precision else float32_tolerance

    @cached_property
    def _uses_half_precision(self) -> bool:
        with jax.default_matmul_precision("highest"):
            jaxpr = self._apply_model.trace(self.params, self.batch, train=False).jaxpr
        return re.search(r"\bb?f16\[", str(jaxpr)) is not None


def compute_max_magnitude(values: Float[np.ndarray, "..."]) -> float:
    """Returns the largest absolute value, ignoring non-finite values and masked logits."""
    magnitudes = np.abs(values)
    return float(np.max(magnitudes, where=magnitudes < MAX_MAGNITUDE, initial=0))


def create_probe_batch(model: Model, seed: int = 0) -> Batch:
    """Creates four packed rows with repeated items, tied timestamps and padding. The first row is one history.

    Args:
        model: A model with its `sizes` set.
        seed: Selects the items and the timestamps. The lengths of the histories are the same for every seed.
    """
    max_len = model.sizes.max_len
    lengths_by_row = [
        [max_len],
        [max_len // 2, max_len - max_len // 2],
        [max_len // 4, 1, max_len // 3],
        [2, min(3, max_len - 2)],
    ]
    arrays = np.zeros((Batch._fields.index("baskets"), len(lengths_by_row), max_len), np.int32)
    segment = 0
    for row, lengths in enumerate(lengths_by_row):
        start = 0
        for length in filter(None, lengths):
            segment += 1
            arrays[:, row, start : start + length] = _create_history(model, length, segment, seed)
            start += length
    batch = Batch(*arrays)
    return model.complete_batch(batch if model.sizes.event_types else batch._replace(event_types=None))


def _create_history(model: Model, length: int, segment: int, seed: int) -> Int[np.ndarray, "fields length"]:
    sizes = model.sizes
    item_draws, repeat_draws, mask_draws, gap_draws, type_draws = (
        _draw_uniform(length + 1, seed, segment, stream) for stream in range(5)
    )
    item_counts = np.where(repeat_draws < 0.5, min(_FREQUENT_ITEM_COUNT, sizes.items), sizes.items)
    items = 1 + (item_draws * item_counts).astype(np.int64)
    if model.masked:
        items = np.where(mask_draws < 0.2, MASK, items)
    gaps = 2 ** (gap_draws * (_MAX_GAP_EXPONENT + 1)).astype(np.int64) - 1
    seconds = np.minimum(np.cumsum(gaps), MAX_ABSOLUTE_SECONDS)
    days = 1 + seconds // (DAY_US // SECOND_US)
    history = Batch(
        items=items[:-1],
        segments=np.full(length, segment),
        positions=np.arange(sizes.max_len - length, sizes.max_len),
        days=days[:-1],
        calendar=1 + (days[:-1] - 1) % sizes.days,
        seconds=seconds[:-1],
        next_seconds=seconds[1:],
        event_types=np.where(items == MASK, 0, 1 + (type_draws * sizes.event_types).astype(np.int64))[:-1],
    )
    return np.stack([values for values in history if values is not None])


def _create_parameter(path: tuple, leaf: jax.ShapeDtypeStruct, item_count: int) -> np.ndarray:
    """Returns values that depend only on the parameter's path, shape and type."""
    names = get_parameter_names(path)
    draws = _draw_uniform(min(leaf.size, _PARAMETER_PERIOD), zlib.crc32("/".join(names).encode()))
    if not jnp.issubdtype(leaf.dtype, jnp.inexact):
        values = 1 + draws * item_count  # item indices
    elif leaf.ndim < 2:
        values = 0.25 + 0.75 * draws  # scales, temperatures and biases
    else:
        fan_in = math.prod(leaf.shape[:-1]) if names[-1] == "kernel" else leaf.shape[-1]
        values = (2 * draws - 1) * math.sqrt(3 / max(fan_in, 1))  # preserves the variance of a product
    return np.resize(values.astype(leaf.dtype), leaf.shape)


def _draw_uniform(count: int, *seeds: int) -> Float[np.ndarray, " count"]:
    """Returns values in [0, 1): the highest 53 bits of a hash of the seeds and the index, divided by 2**53."""
    return (hash_splitmix64(*seeds, np.arange(count)) >> np.uint64(11)) / 2**53


def _create_buffers(sizes: DatasetDimensions) -> Buffers:
    """Returns item features that differ between items, for a model that reads them directly."""
    if not sizes.has_features:
        return Buffers()

    def draw_rows(width: int, stream: int) -> Float[Array, "V _"]:
        rows = _draw_uniform(_FEATURE_ROW_PERIOD * width, stream).reshape(_FEATURE_ROW_PERIOD, width)
        return jnp.asarray(rows)[jnp.arange(sizes.items + 1) % _FEATURE_ROW_PERIOD]

    features = ItemFeatures(
        vectors=draw_rows(sizes.feature_dim, 0) - 0.5,  # type: ignore[arg-type]
        categories=(draw_rows(sizes.category_slots, 1) * sizes.categories).astype(jnp.int32),  # type: ignore[arg-type]
        category_weights=draw_rows(sizes.category_slots, 2),  # type: ignore[arg-type]
        terms=(draw_rows(sizes.term_slots, 3) * sizes.terms).astype(jnp.int32),  # type: ignore[arg-type]
        term_weights=draw_rows(sizes.term_slots, 4),  # type: ignore[arg-type]
    )
    return Buffers(item_features=features)


def _apply_model(model: Model, params: Params, batch: Batch, train: bool) -> tuple[dict[str, Array], dict[str, Array]]:
    rngs = {"dropout": jax.random.key(0, impl="threefry2x32")} if train else None
    (query, score_function), losses = model.apply(
        {"params": params}, batch, train, _create_buffers(model.sizes), rngs=rngs, mutable=[LOSS_COLLECTION]
    )
    per_position: dict[str, Any] = {"hidden": query.hidden, "trend_weights": query.trend_weights}
    if query.pointers is not None:
        per_position["pointers.items"] = query.pointers.items
        per_position["pointers.scores"] = jnp.where(query.pointers.items > 0, query.pointers.scores, 0)
    is_valid = batch.segments[..., None] > 0
    per_position = {name: jnp.where(is_valid, values, 0) for name, values in per_position.items() if values is not None}

    sampled_items = 1 + np.unique(np.arange(_SAMPLED_ITEM_COUNT) * (model.sizes.items - 1) // (_SAMPLED_ITEM_COUNT - 1))
    shared = {"vectors": jnp.asarray(score_function.vectors)[sampled_items]}
    if score_function.bias is not None:
        shared["bias"] = jnp.asarray(score_function.bias)[sampled_items]
    if train:
        shared[LOSS_COLLECTION] = jnp.asarray(sum(jax.tree.leaves(losses)))
    return per_position, shared
