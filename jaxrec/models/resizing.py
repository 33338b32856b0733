"""Transfers trained parameters to the same model with more items and more training days."""

from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Int

from jaxrec.common.errors import JaxrecError
from jaxrec.models.base import DatasetDimensions, Model, Params, get_parameter_names


def transfer_params(
    trained_params: Params,
    trained_sizes: DatasetDimensions,
    model: Model,
    calendar_rows: Int[np.ndarray, " days"],
    seed: int,
) -> Params:
    """Returns parameters for `model` that have every value of `trained_params`.

    Along an axis of items, the new items get their initial values. Along an axis of days, a new day gets the values of
    a trained one. A parameter that only `model` has keeps its initial value.

    Args:
        trained_params: The parameters, on the host.
        trained_sizes: The dimensions of `trained_params`. Its items are the first of `model`'s.
        model: The model with the new dimensions.
        calendar_rows: For each of `model`'s days, its `Batch.calendar` value in the trained model.
        seed: Seeds the initial values.

    Raises:
        JaxrecError: If an axis does not grow by exactly one entry for each new item or each new day.
    """
    trained_leaves = dict(jax.tree.leaves_with_path(trained_params))
    trained_item_count, trained_day_count = trained_sizes.items, trained_sizes.days
    added_item_count = model.sizes.items - trained_item_count
    # Equally many items and days may have been added, so shapes with only the new days tell the two axes apart.
    model_with_new_days = model.clone(sizes=replace(model.sizes, items=trained_item_count))
    shapes_with_new_days = dict(
        jax.tree.leaves_with_path(jax.eval_shape(model_with_new_days.init_params, jax.random.key(0)))
    )

    def transfer_leaf(path: tuple, initial: np.ndarray) -> np.ndarray:
        if path not in trained_leaves:
            return initial
        values, shape = trained_leaves[path], shapes_with_new_days[path].shape
        for axis, size in enumerate(values.shape):
            if size != shape[axis] and size > trained_day_count:
                rows = np.concatenate([[0], calendar_rows, np.arange(trained_day_count + 1, size)])
                values = values.take(rows, axis)
        for axis, size in enumerate(values.shape):
            if initial.shape[axis] - size == added_item_count > 0:
                start = min(size, trained_item_count + 1)  # any rows after the items, such as a mask token's, stay last
                window = [slice(length) for length in values.shape]
                window[axis] = slice(start, start + added_item_count)
                before, after = np.split(values, [start], axis)
                values = np.concatenate([before, initial[tuple(window)], after], axis)
        if values.shape != initial.shape:
            raise JaxrecError(
                f"The parameter {'/'.join(get_parameter_names(path))} of {type(model).__name__} has the shape "
                f"{trained_leaves[path].shape}, and needs {initial.shape} for the new data. An update can only add one "
                "entry for each new item or day. Train a new run."
            )
        return values

    return jax.tree.map_with_path(transfer_leaf, jax.device_get(jax.jit(model.init_params)(jax.random.key(seed))))
