"""Updates that modify only the item rows that a step uses.

If the model and the losses use item indices only as row indices, the step runs on a compact catalog of its own items.
Otherwise it gets global indices and full tables, and the update of unused rows is discarded.
"""

from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrec.models.base import Params, get_parameter_names, is_item_table
from jaxrec.objectives.batch import Negatives, TrainingBatch

Tree = TypeVar("Tree")
RowMasks = dict[tuple[str, ...], Bool[Array, " V"]]  # keyed by `get_parameter_names`


def compact_item_indices(batch: TrainingBatch, item_count: int) -> tuple[Int[Array, " K"], TrainingBatch]:
    """Returns the step's distinct items, and `batch` with each item replaced by its index among them.

    The distinct items are sorted, start with the padding index, and are padded with `item_count + 1`.
    """
    all_indices = _concatenate_item_indices(batch)
    item_indices = jnp.unique(all_indices, size=min(len(all_indices), item_count + 1), fill_value=item_count + 1)

    def renumber(indices: Any) -> Any:
        return jnp.where(indices > 0, jnp.searchsorted(item_indices, indices), indices)

    def renumber_negatives(negatives: Negatives | None) -> Negatives | None:
        return None if negatives is None else negatives._replace(item_indices=renumber(negatives.item_indices))

    inputs = batch.inputs._replace(items=renumber(batch.inputs.items))
    if inputs.summary is not None:
        inputs = inputs._replace(summary=inputs.summary._replace(items=renumber(inputs.summary.items)))
    return item_indices, replace(
        batch,
        inputs=inputs,
        labels=renumber(batch.labels),
        negatives=renumber_negatives(batch.negatives),
        shared_negatives=renumber_negatives(batch.shared_negatives),
    )


def gather_item_rows(tree: Tree, item_indices: Int[Array, " K"], item_count: int) -> Tree:
    """Returns `tree` with only the rows `item_indices` of each item table."""

    def gather(path: Any, leaf: Array) -> Array:
        return leaf.at[item_indices].get(mode="clip") if is_item_table(path, leaf.shape, item_count) else leaf

    return jax.tree.map_with_path(gather, tree)


def scatter_item_rows(tree: Tree, item_indices: Int[Array, " K"], compact_tree: Tree, item_count: int) -> Tree:
    """Returns `compact_tree`, with its item tables written to the rows `item_indices` of those in `tree`."""

    def scatter(path: Any, full_leaf: Array, compact_leaf: Array) -> Array:
        if is_item_table(path, full_leaf.shape, item_count):
            return full_leaf.at[item_indices].set(compact_leaf, mode="drop")
        return compact_leaf

    return jax.tree.map_with_path(scatter, tree, compact_tree)


def create_row_masks(gradients: Params, batch: TrainingBatch, item_count: int) -> RowMasks:
    """Marks the rows to update in each item table: those of the step's items, and any other with a gradient."""
    is_in_step = jnp.zeros(item_count + 1, bool).at[_concatenate_item_indices(batch)].set(True)
    return {
        get_parameter_names(path): is_in_step | (gradient != 0).reshape(item_count + 1, -1).any(axis=1)
        for path, gradient in jax.tree.leaves_with_path(gradients)
        if is_item_table(path, gradient.shape, item_count)
    }


def select_updated_rows(previous: Tree, updated: Tree, row_masks: RowMasks) -> Tree:
    """Returns `updated`, with the values of `previous` in the item rows that `row_masks` does not mark.

    Args:
        previous: Parameters and optimizer state before the step.
        updated: The same tree after a dense update.
        row_masks: The result of `create_row_masks`.
    """

    def select(path: Any, previous_leaf: Array, updated_leaf: Array) -> Array:
        row_mask = row_masks.get(get_parameter_names(path))
        if row_mask is None or updated_leaf.shape[:1] != row_mask.shape:  # such as Adafactor's column statistics
            return updated_leaf
        return jnp.where(jnp.expand_dims(row_mask, range(1, updated_leaf.ndim)), updated_leaf, previous_leaf)

    return jax.tree.map_with_path(select, previous, updated)


def _concatenate_item_indices(batch: TrainingBatch) -> Int[Array, " N"]:
    """Returns the padding index and every item index of the step, with duplicates. `MASK` counts as padding."""
    arrays: list[Any] = [jnp.zeros(1, jnp.int32), batch.inputs.items, batch.labels]
    arrays += [negatives.item_indices for negatives in (batch.negatives, batch.shared_negatives) if negatives]
    if batch.inputs.summary is not None:
        arrays.append(batch.inputs.summary.items)
    return jnp.maximum(jnp.concatenate([jnp.ravel(array) for array in arrays]), 0)
