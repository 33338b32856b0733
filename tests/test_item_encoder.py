"""The item encoder adds features to the item tables of every neural model."""

from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxrec.common.errors import JaxrecError
from jaxrec.data.items.features import ItemFeatures
from jaxrec.models import BUILT_IN_MODELS, SASRec
from jaxrec.models.base import DatasetDimensions, Model
from jaxrec.models.buffers import Buffers
from jaxrec.models.probing import create_probe_batch

ID_SIZES = DatasetDimensions(items=40, days=30, max_len=12)
SIZES = replace(ID_SIZES, feature_dim=5, category_slots=2, categories=7, term_slots=3, terms=9)
COLD_ITEM, FEATURELESS_ITEM = 3, 4


class EmbedModel(Model):
    """Declares its item table with a Flax layer."""

    def setup(self):
        self.item_embedding = nn.Embed(self.sizes.items + 1, self.dim)

    def encode(self, batch, train):
        return self.item_embedding(batch.items)

    @property
    def item_table(self):
        return self.item_embedding.embedding


class DirectReader(Model):
    """Reads the feature arrays itself."""

    def encode(self, batch, train):
        return self.item_features.vectors[batch.items]


def create_buffers(seed=0):
    rng = np.random.default_rng(seed)
    categories, terms = rng.integers(7, size=(41, 2)), rng.integers(9, size=(41, 3))
    features = ItemFeatures(rng.normal(size=(41, 5)), categories, rng.random((41, 2)), terms, rng.random((41, 3)))
    for values in features:
        values[[0, FEATURELESS_ITEM]] = 0
    event_counts = np.where(np.isin(np.arange(41), [0, COLD_ITEM]), 0, 10)
    return jax.device_put(Buffers(None, features, event_counts, np.float32(2), np.float32(1)))


def create_params(model):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init_params, jax.random.key(0))
    return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), shapes)


@pytest.mark.parametrize("model_class", [*(c for c in BUILT_IN_MODELS.values() if c.learns), EmbedModel])
def test_features_reach_every_item_matrix_and_no_other_parameter(model_class):
    model = model_class(SIZES, dim=8)
    params = create_params(model)
    first, second = (model.encode_item_tables(params, create_buffers(seed)) for seed in (0, 1))
    assert jax.tree.structure(first) == jax.tree.structure(create_params(model.clone(sizes=ID_SIZES)))
    for (path, leaf), other in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True):
        assert np.array_equal(leaf, other) != (path[0].key.startswith("item_") and leaf.ndim == 2)


def test_id_rows_are_weighted_by_event_count():
    model, buffers = SASRec(SIZES, dim=8, feature_id_prior=30), create_buffers()
    params = create_params(model)
    shifted = params | {"item_table": params["item_table"] + 1}
    change = np.subtract(*(model.encode_item_tables(values, buffers)["item_table"] for values in (shifted, params)))
    np.testing.assert_allclose(change[[1, COLD_ITEM, FEATURELESS_ITEM], 0], [10 / 40, 0, 1], atol=1e-5)


def test_encoding_a_subset_of_items_gives_the_same_rows():
    model, buffers, item_indices = SASRec(SIZES, dim=8), create_buffers(), np.array([0, 9, 3])
    params = create_params(model)
    subset = model.clone(sizes=replace(SIZES, items=2)).encode_item_tables(
        params | {"item_table": params["item_table"][item_indices]}, buffers.select_items(item_indices)
    )
    expected = model.encode_item_tables(params, buffers)["item_table"][item_indices]
    np.testing.assert_allclose(subset["item_table"], expected, atol=1e-5)


def test_cold_bias_masks_in_training_and_offsets_in_inference():
    buffers = create_buffers()
    assert np.flatnonzero(buffers.add_cold_bias(None, train=True) < -1000).tolist() == [COLD_ITEM]
    assert buffers.add_cold_bias(np.ones(41), train=False)[:5].tolist() == [1, 1, 1, 3, 1]


def test_custom_model_reads_feature_arrays():
    model, buffers = DirectReader(SIZES, dim=5), create_buffers()
    batch, params = create_probe_batch(model), model.encode_item_tables(create_params(model), buffers)
    query, _ = model.apply({"params": params}, batch, buffers=buffers)
    np.testing.assert_array_equal(query.hidden, buffers.item_features.vectors[batch.items])
    assert DirectReader(ID_SIZES).item_features is None


def test_applying_unencoded_parameters_raises():
    model = SASRec(SIZES, dim=8)
    with pytest.raises(JaxrecError, match="encode_item_tables"):
        model.apply({"params": create_params(model)}, create_probe_batch(model))
