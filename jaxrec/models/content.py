"""A baseline that reads only item features, and so ranks cold items like any others."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import define_field
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.items.features import ItemFeatures
from jaxrec.data.items.projection import normalize_rows
from jaxrec.data.packing import Batch
from jaxrec.models.buffers import Buffers
from jaxrec.models.counting import PopularityFallback, get_recent_items
from jaxrec.models.scores import Output

_MAX_CATEGORY_DIMENSION = 256


class ContentNeighbours(PopularityFallback):
    """Ranks items by the summed cosine similarity of their features to those of the history's most recent items."""

    recent: int = define_field(10, "The number of most recent items that are compared.", ge=1, le=100)
    fading: float = define_field(0.8, "The factor by which an item's weight decays with each later event.", gt=0, le=1)
    category_weight: float = define_field(0.25, "The length of the category vector, where the text's is 1.", ge=0)
    number_weight: float = define_field(0.25, "The length of a number's vector, where the text's is 1.", ge=0)

    @property
    def reads_item_features(self) -> bool:
        return True

    def encode(self, batch: Batch, train: bool) -> Float[Array, "R T D"]:
        vectors, recent_items = self._get_vectors(), get_recent_items(batch, self.recent)
        return sum(self.fading**lag * vectors[recent_items[..., lag]] for lag in range(self.recent))  # type: ignore[return-value]

    def output(self) -> Output:
        return Output(self._get_vectors(), super().output().vectors[:, 0])

    @nn.nowrap
    def create_buffers(self, catalog: ItemCatalog) -> Buffers:
        """Returns buffers in which `item_features.vectors` are unit vectors of all features together."""
        if catalog.feature_table is None:
            raise JaxrecError("content_neighbours needs an item table. Set data.items_path, or choose another recipe.")
        features, encoder = catalog.feature_table.get_features(catalog.item_ids), catalog.feature_table.encoder
        features.vectors[:, encoder.vector_dimension - encoder.number_dimension :] *= self.number_weight
        category_vectors = self.category_weight * _embed_categories(features, encoder.category_count)
        vectors = normalize_rows(np.hstack([features.vectors, category_vectors]))
        return Buffers(item_features=features._replace(vectors=jnp.asarray(vectors)))  # type: ignore[arg-type]

    @nn.nowrap
    def _get_vectors(self) -> Float[Array, "V D"]:
        assert self.item_features is not None
        return jnp.asarray(self.item_features.vectors)


def _embed_categories(features: ItemFeatures, category_count: int) -> Float[np.ndarray, "V K"]:
    """Returns each item's category weights as a unit vector. A large vocabulary is reduced by a random projection."""
    if category_count <= _MAX_CATEGORY_DIMENSION:
        basis = np.eye(category_count, dtype=np.float32)
    else:
        # Unlike that of `default_rng`, this generator's stream is the same in every NumPy version.
        basis = np.random.RandomState(0).standard_normal((category_count, _MAX_CATEGORY_DIMENSION)).astype(np.float32)
    vectors = np.zeros((len(features.categories), basis.shape[1]), np.float32)
    for categories, weights in zip(features.categories.T, features.category_weights.T, strict=True):
        vectors += np.sqrt(weights)[:, None] * basis[categories]
    return normalize_rows(vectors)
