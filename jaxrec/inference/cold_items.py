"""Encodes the item tables of a trained model for a catalog that may have more items than it was trained with."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrec.models.base import Model, Params, is_item_table
from jaxrec.models.buffers import Buffers
from jaxrec.models.sharding import ItemSharding


@partial(jax.jit, static_argnums=(0, 1))
def encode_catalog(model: Model, trained_sharding: ItemSharding, params: Params, buffers: Buffers) -> Params:
    """Returns the parameters for inference, in which each item table has the features of every item of `model`.

    Args:
        model: A model with the dimensions of a result of `ItemCatalog.add_cold_items`.
        trained_sharding: The layout of `params`. The items after its `item_count` get id rows of zeros.
        params: The trained parameters.
        buffers: The result of `model.create_buffers`.
    """
    added_item_count = model.sizes.items - trained_sharding.item_count

    def append_rows(path: tuple, leaf: Array) -> Array:
        if not is_item_table(path, leaf.shape, trained_sharding.item_count):
            return leaf
        return jnp.pad(leaf, [(0, added_item_count)] + [(0, 0)] * (leaf.ndim - 1))

    params = jax.tree.map_with_path(append_rows, trained_sharding.trim_padding(params))
    with jax.default_matmul_precision("highest"):
        params = model.encode_item_tables(params, buffers)
    sharding = replace(trained_sharding, item_count=model.sizes.items)
    return sharding.constrain_tree(sharding.pad_tables(params))
