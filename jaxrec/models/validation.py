"""Checks of a custom model before training: its Flax collections, and what each position's output depends on."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jaxtyping import Bool

from jaxrec.common.errors import JaxrecError
from jaxrec.common.logs import get_logger
from jaxrec.data.packing import Batch
from jaxrec.data.time_encoding import DAY_US, SECOND_US
from jaxrec.models.base import LOSS_COLLECTION, get_parameter_names
from jaxrec.models.probing import ModelProbe, ProbeOutputs, compute_max_magnitude, create_probe_batch
from jaxrec.parallel.memory import require_memory

logger = get_logger(__name__)

_SUPPORTED_COLLECTIONS = {"params", "intermediates", LOSS_COLLECTION}
# Relative to the largest output. A causal convolution by FFT changes earlier outputs by about 1e-6.
_LEAK_TOLERANCE = 1e-4
_OFFSET_TOLERANCE = 1e-2  # moving a history within its row changes the rounding of every sum
_DELAY_DAYS = 1000

_ROW_RULE = (
    "It mixes the rows of a batch: a position's output changed when the users of other rows were replaced. "
    "Do not normalize, pool or attend over axis 0."
)
_USER_RULE = (
    "It mixes the users of a packed row: a position's output changed when the other users of its row were replaced. "
    "A row holds several histories, and evaluation and serving always pack them. Restrict every operation along "
    "axis 1 (attention, convolution, FFT, pooling, recurrence) to one history, with jaxrec.visible(batch, causal) or "
    "batch.segments."
)
_CAUSALITY_RULE = (
    "It reads later positions: a position's output changed when later items and timestamps of its history were "
    "replaced, so training would see its own labels. Make every operation along axis 1 causal, with "
    "jaxrec.visible(batch, causal=True), or set `masked = True` to predict masked items from both sides, or pass "
    "--config.train.task=last_item to train on every prefix with a label at its last position only."
)


@dataclass(frozen=True)
class _Perturbation:
    batch: Batch
    is_invariant: Bool[np.ndarray, "R T"]  # the positions whose outputs must not change


def validate_model(probe: ModelProbe, is_causal: bool = True) -> None:
    """Checks that a model can be trained and evaluated without leaking information.

    Args:
        probe: The model to check.
        is_causal: Whether the training task has labels before the last position of a history. If it has none, a
            next-item model may read later positions.

    Raises:
        JaxrecError: The model uses an unsupported Flax collection, or a position's output depends on another user or,
            in a next-item model with `is_causal`, on a later position.
    """
    _validate_collections(probe)
    array_count = 4 if probe.model.learns else 1  # parameters, gradients and two Adam moments
    parameter_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(probe.parameter_shapes))
    require_memory(array_count * parameter_bytes)
    _validate_isolation(probe, is_causal)
    _warn_if_offset_dependent(probe)


def _validate_collections(probe: ModelProbe) -> None:
    model, key = probe.model, jax.random.key(0)
    name = type(model).__name__
    collections = jax.eval_shape(partial(model.init, mutable=True), key, probe.batch)
    if model.learns:
        apply_in_training = partial(model.apply, train=True, rngs={"params": key, "dropout": key}, mutable=True)
        training_collections = jax.eval_shape(apply_in_training, {"params": collections["params"]}, probe.batch)[1]
        if len(jax.tree.leaves(training_collections["params"])) > len(jax.tree.leaves(collections["params"])):
            raise JaxrecError(
                f"{name} creates parameters with train=True that it does not create with train=False. "
                "Parameters are initialized with train=False, so create all of them in both modes."
            )
        collections |= training_collections

    if unsupported := sorted(collections.keys() - _SUPPORTED_COLLECTIONS):
        raise JaxrecError(
            f"{name} writes to the Flax collection {unsupported[0]!r}, but jaxrec trains and stores only 'params'. "
            "Use nn.LayerNorm instead of nn.BatchNorm, and an array outside the module for a constant. "
            f"Sow an auxiliary loss into {LOSS_COLLECTION!r}, and a diagnostic value into 'intermediates'."
        )
    for path, loss in jax.tree.leaves_with_path(collections.get(LOSS_COLLECTION, {})):
        if loss.shape:
            raise JaxrecError(
                f"{name} sows {'/'.join(get_parameter_names(path))!r} into {LOSS_COLLECTION!r} with shape "
                f"{loss.shape}. An auxiliary loss must be a scalar: reduce it over the positions where "
                "batch.segments > 0."
            )


def _validate_isolation(probe: ModelProbe, is_causal: bool) -> None:
    model, batch = probe.model, probe.batch
    replacement = _create_replacement_batch(probe)
    perturbations_by_rule = {
        _ROW_RULE: list(_perturb_other_rows(batch, replacement)),
        _USER_RULE: list(_perturb_other_users(batch, replacement)),
    }
    # A counting model has no labels, and only its last position is read.
    if is_causal and model.learns and not model.masked:
        perturbations_by_rule[_CAUSALITY_RULE] = list(_perturb_later_positions(batch, replacement, model.sizes.days))

    name = type(model).__name__
    for train in (False, True) if model.learns else (False,):
        expected = probe.compute_outputs(batch, train)
        violations = [
            f"{rule} (Changed with train={train}: {', '.join(changed_fields)}.)"
            for rule, perturbations in perturbations_by_rule.items()
            if (changed_fields := _find_changed_fields(probe, train, expected, perturbations))
        ]
        if violations:
            raise JaxrecError(f"The model {name} leaks information, so it was not trained. {' '.join(violations)}")
        if not expected.is_finite:
            logger.info(
                f"{name} has non-finite outputs for random parameters with train={train}. They were not leak-checked."
            )


def _find_changed_fields(
    probe: ModelProbe, train: bool, expected: ProbeOutputs, perturbations: Iterable[_Perturbation]
) -> list[str]:
    """Returns the names of the `Query` fields that changed at an invariant position of any perturbation."""
    changed_fields = set()
    for perturbation in perturbations:
        actual = probe.compute_outputs(perturbation.batch, train)
        for field, values in expected.per_position.items():
            tolerance = 0 if field == "pointers.items" else probe.get_tolerance(_LEAK_TOLERANCE)
            absolute_tolerance = tolerance * compute_max_magnitude(values)
            is_close = np.isclose(
                actual.per_position[field], values, rtol=tolerance, atol=absolute_tolerance, equal_nan=True
            )
            if not is_close[perturbation.is_invariant].all():
                changed_fields.add(field)
    return sorted(changed_fields)


def _create_replacement_batch(probe: ModelProbe) -> Batch:
    """Returns a batch with the layout of the probe batch, other timestamps, and another item at every position."""
    replacement = create_probe_batch(probe.model, seed=1)
    items = probe.batch.items
    next_items = np.maximum(items, 0) % probe.model.sizes.items + 1
    is_unchanged = (replacement.items == items) & (probe.batch.segments > 0)
    return replacement._replace(items=np.where(is_unchanged, next_items, replacement.items))


def _replace_events(batch: Batch, replacement: Batch, is_replaced: Bool[np.ndarray, "R T"]) -> Batch:
    return _map_token_arrays(partial(np.where, is_replaced), batch, replacement)


def _map_token_arrays(function: Callable, batch: Batch, *others: Batch) -> Batch:
    """Replaces each [R, T] array of `batch` by `function` of the same arrays of `others`, followed by its own."""
    batches = [source._replace(summary=None) for source in (*others, batch)]
    return jax.tree.map(function, *batches)._replace(summary=batch.summary)


def _perturb_other_rows(batch: Batch, replacement: Batch) -> Iterator[_Perturbation]:
    row_indices = np.indices(batch.items.shape)[0]
    for row in range(len(batch.items)):
        yield _Perturbation(_replace_events(batch, replacement, row_indices != row), row_indices == row)


def _perturb_other_users(batch: Batch, replacement: Batch) -> Iterator[_Perturbation]:
    for segment in range(1, batch.segments.max() + 1):
        is_in_segment = batch.segments == segment
        is_neighbor = is_in_segment.any(axis=1, keepdims=True) & ~is_in_segment & (batch.segments > 0)
        if is_neighbor.any():
            yield _Perturbation(_replace_events(batch, replacement, is_neighbor), is_in_segment)


def _perturb_later_positions(batch: Batch, replacement: Batch, day_count: int) -> Iterator[_Perturbation]:
    """Replaces what follows a position of the first row, except the time of the next event, which it may read."""
    row_indices, columns = np.indices(batch.items.shape)
    is_first_row, max_len = row_indices == 0, batch.items.shape[1]
    # Delaying the later events keeps the timestamps of the history sorted.
    delayed = batch._replace(
        days=batch.days + _DELAY_DAYS,
        calendar=batch.calendar % day_count + 1,
        seconds=batch.seconds + _DELAY_DAYS * (DAY_US // SECOND_US),
        next_seconds=batch.next_seconds + _DELAY_DAYS * (DAY_US // SECOND_US),
    )
    for column in np.unique(
        np.clip([0, 1, 2, max_len // 2 - 1, max_len // 2, max_len - 3, max_len - 2], 0, max_len - 2)
    ):
        is_later = is_first_row & (columns > column)
        perturbed = _replace_events(batch, delayed, is_later & (columns > column + 1))._replace(
            items=np.where(is_later, replacement.items, batch.items),
            next_seconds=np.where(is_later, delayed.next_seconds, batch.next_seconds),
        )
        yield _Perturbation(perturbed, is_first_row & ~is_later)


def _warn_if_offset_dependent(probe: ModelProbe) -> None:
    """Moves the padding of each row to its start, and warns if that changes an output."""
    order = np.argsort(probe.batch.segments > 0, axis=1, kind="stable")
    left_padded = _map_token_arrays(lambda values: np.take_along_axis(values, order, axis=1), probe.batch)
    expected = np.take_along_axis(probe.compute_outputs(probe.batch).per_position["hidden"], order[..., None], axis=1)
    actual = probe.compute_outputs(left_padded).per_position["hidden"]
    tolerance = probe.get_tolerance(_OFFSET_TOLERANCE) * compute_max_magnitude(expected)
    if not np.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
        logger.info(
            f"The outputs of {type(probe.model).__name__} depend on the offset of a history in its packed row, so a "
            "user's scores vary with the other users of a call. Use batch.positions instead of the index along axis 1."
        )
