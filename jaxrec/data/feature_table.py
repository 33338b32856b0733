"""The encoded item table of a run: feature arrays by item id."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from jaxrec.data.id_map import IdMap
from jaxrec.data.items.features import FeatureEncoder, ItemFeatures
from jaxrec.data.items.table import ItemTable
from jaxrec.data.options import DataConfig


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """The features of every item of an item table, whether or not it has an event.

    Attributes:
        id_map: The row of each item in `features`. An id that the log has is written as in the log.
        features: Row 0 is zero, and stands for padding and absent items. `vectors` is in half precision.
        encoder: Encodes further items in the same way.
        attributes: The table that `encoder` was fitted on. A stored one has no text and no vectors.
        fingerprint: The digest of that table.
        cold_offset: What inference adds to the score of an item with no training event.
        weight: The factor of the features in an item's vector.
    """

    id_map: IdMap
    features: ItemFeatures
    encoder: FeatureEncoder
    attributes: ItemTable
    fingerprint: str
    cold_offset: float = 0.0
    weight: float = 1.0

    @classmethod
    def fit(cls, item_table: ItemTable, config: DataConfig, log_ids: pl.Series) -> Self:
        """Fits an encoder on `item_table` alone, and encodes it. `log_ids` only determines how ids are written."""
        encoder = FeatureEncoder.fit(item_table, config)
        ids = pl.concat([log_ids.filter(item_table.get_row_indices(log_ids) >= 0), item_table.get_new_ids(log_ids)])
        encoded = encoder.encode(item_table, ids)
        padding_row = ItemFeatures(*(np.zeros((1, values.shape[1]), values.dtype) for values in encoded))
        return cls(IdMap(ids), _concatenate_rows(padding_row, encoded), encoder, item_table, item_table.fingerprint)

    def get_features(self, item_ids: pl.Series) -> ItemFeatures:
        """Returns a row of zeros for padding, followed by a row for each of `item_ids`."""
        row_indices = np.pad(self.id_map.get_indices(item_ids), (1, 0))
        features = ItemFeatures(*(values[row_indices] for values in self.features))
        return features._replace(vectors=features.vectors.astype(np.float32))

    def add_items(self, item_table: ItemTable, trained_ids: pl.Series) -> Self:
        """Returns a table that also has the items of `item_table`, encoded by `encoder`.

        Args:
            item_table: Its rows replace those of the same items, except for `trained_ids`.
            trained_ids: The items that keep the features that a model was trained with.
        """
        added_ids = item_table.get_new_ids(trained_ids)
        is_kept = self.id_map.ids.is_in(trained_ids.implode()).to_numpy()
        is_kept = is_kept | (item_table.get_row_indices(self.id_map.ids) < 0)
        kept = ItemFeatures(*(values[np.append(True, is_kept)] for values in self.features))
        return replace(
            self,
            id_map=IdMap(pl.concat([self.id_map.ids.filter(is_kept), added_ids])),
            features=_concatenate_rows(kept, self.encoder.encode(item_table, added_ids)),
        )


def _concatenate_rows(first: ItemFeatures, second: ItemFeatures) -> ItemFeatures:
    vectors = np.concatenate([first.vectors, second.vectors], dtype=np.float16)
    return ItemFeatures(vectors, *map(np.concatenate, zip(first[1:], second[1:], strict=True)))
