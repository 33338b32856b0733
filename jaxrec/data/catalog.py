"""The items of a trained model and their training statistics. A run stores them, so serving needs no dataset."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from jaxtyping import Float, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.data.dataset import Dataset
from jaxrec.data.event_types import EventTypes
from jaxrec.data.feature_table import FeatureTable
from jaxrec.data.id_map import IdMap
from jaxrec.data.id_matching import normalize_id
from jaxrec.data.items.table import ItemTable
from jaxrec.data.recent_popularity import RecentPopularity
from jaxrec.data.sequences import EventSequences
from jaxrec.data.time_encoding import SECOND_US, TimeEncoder

_MAX_ITEM_PERIODS = 2**30  # items x periods. Above it, a period is several days.


@dataclass(frozen=True)
class ItemCatalog:
    """The items that a model can rank."""

    id_map: IdMap
    event_counts: Int[np.ndarray, " V"]  # of training events
    time_encoder: TimeEncoder
    last_event_time: int  # of training, in microseconds
    period_counts: pl.DataFrame | None = None  # of target events, for data with times
    popularity_half_life: float | None = None  # in the time encoder's days
    # Padding and then the item indices, in the order in which equal scores are ranked. None if that is the index order.
    # It is stored, because `id_map.tie_break_order` hashes every id.
    tie_break_order: Int[np.ndarray, " V"] | None = None
    feature_table: FeatureTable | None = None  # in a run with an item table
    added_item_count: int = 0  # the last items are from `add_cold_items`, and have no rows in the trained parameters
    event_types: EventTypes | None = None
    target_counts: Int[np.ndarray, " V"] | None = None  # of target events in training, if there are other events
    has_baskets: bool = False  # whether the model is trained on, and asked for, each next basket
    has_repurchases: bool = False  # whether, in addition, repeats are common in the training events

    @classmethod
    def from_dataset(cls, dataset: Dataset, time_encoder: TimeEncoder, popularity_half_life: float | None) -> Self:
        """Returns the catalog of the training split of `dataset`."""
        train, item_count, has_times = dataset.train, dataset.item_count, dataset.metadata.has_times
        id_map, targets = IdMap(dataset.item_ids[:item_count]), train.select_targets()
        return cls(
            id_map=id_map,
            event_counts=train.count_events_by_item(item_count),
            time_encoder=time_encoder,
            last_event_time=int(train.timestamps_us[train.get_flat_indices()[1]].max()),
            period_counts=count_by_period(targets, item_count, time_encoder) if has_times else None,
            popularity_half_life=popularity_half_life if has_times else None,
            tie_break_order=_get_tie_break_order(id_map),
            event_types=dataset.metadata.event_types,
            target_counts=None if train.is_target is None else targets.count_events_by_item(item_count),
        )

    def add_cold_items(self, item_table: ItemTable | None = None) -> Self:
        """Returns the catalog followed by the other items of the run's item table. Existing indices do not change.

        Args:
            item_table: A later table, whose items are added too. If it has every column that the model reads, it
                also replaces the features of the items with no training event.

        Raises:
            JaxrecError: If `item_table` is given for a run without an item table, or has none of its columns.
        """
        feature_table = self.feature_table
        if feature_table is None:
            if item_table is not None:
                raise JaxrecError(
                    f"The items of {item_table.source} can't be added, because the model reads no item features. "
                    "Train a neural model with data.items_path."
                )
            return self
        if item_table is not None:
            kept_ids = self.item_ids
            if all(item_table.has_column(column.name) for column in feature_table.encoder.columns):
                kept_ids = kept_ids.filter(self.event_counts[1:] > 0)
            feature_table = feature_table.add_items(item_table, kept_ids)
        id_map = self.id_map.append(feature_table.id_map.ids)
        added_count = len(id_map) - self.item_count
        return replace(
            self,
            id_map=id_map,
            event_counts=np.pad(self.event_counts, (0, added_count)),
            target_counts=None if self.target_counts is None else np.pad(self.target_counts, (0, added_count)),
            tie_break_order=_get_tie_break_order(id_map) if added_count else self.tie_break_order,
            feature_table=feature_table,
            added_item_count=self.added_item_count + added_count,
        )

    def with_cold_offset(self, cold_offset: float) -> Self:
        """Returns a copy with another `FeatureTable.cold_offset`, if the catalog has features."""
        if self.feature_table is None:
            return self
        return replace(self, feature_table=replace(self.feature_table, cold_offset=cold_offset))

    @property
    def item_ids(self) -> pl.Series:
        """Item index `i` has the id `item_ids[i - 1]`."""
        return self.id_map.ids

    @property
    def item_count(self) -> int:
        """The number of items, without padding."""
        return len(self.id_map)

    @property
    def popularity_counts(self) -> Int[np.ndarray, " V"]:
        """Each item's number of target events in training."""
        return self.event_counts if self.target_counts is None else self.target_counts

    @property
    def end_time_us(self) -> int:
        """The first whole second after the last training event, in microseconds."""
        return (self.last_event_time // SECOND_US + 1) * SECOND_US

    @cached_property
    def recent_popularity(self) -> RecentPopularity | None:
        """Popularity at any time, or None if the run has no counts by period."""
        if self.period_counts is None:
            return None
        half_life = self.popularity_half_life
        half_life_s = None if half_life is None else half_life * self.time_encoder.unit_us / SECOND_US
        return RecentPopularity.from_period_counts(self.period_counts, self.item_count, half_life_s)

    @cached_property
    def popularity(self) -> Float[np.ndarray, " V"]:
        """Each item's popularity at the end of training."""
        if self.popularity_half_life is None or self.recent_popularity is None:
            return self.popularity_counts.astype(np.float32)
        return next(self.recent_popularity.iterate_scores(np.array([len(self.recent_popularity.period_ends)])))

    def select_history_events(self, sequences: EventSequences) -> EventSequences:
        """Returns `sequences` with only the events of the types that the model reads."""
        types = self.event_types
        return sequences if types is None else types.select_events(sequences, types.history_names)

    def select_training_events(self, sequences: EventSequences) -> EventSequences:
        """Returns `sequences` with only the events of the types that the model reads or predicts."""
        types = self.event_types
        return sequences if types is None else types.select_events(sequences, types.history_names + types.target_names)

    def get_item_indices(self, ids: Iterable) -> Int[np.ndarray, " N"]:
        """Returns the index of each id, or `item_count + 1` if it is unknown.

        `1001.0` matches `1001`, unless it is itself an id.
        """
        get_index, unknown_index = self.id_map.get_index, self.item_count + 1
        indices = [
            get_index(str(item_id).strip()) or get_index(normalize_id(item_id), unknown_index) for item_id in ids
        ]
        return np.array(indices, np.int32)


def _get_tie_break_order(id_map: IdMap) -> Int[np.ndarray, " V"] | None:
    return None if id_map.is_in_hash_order else np.pad(id_map.tie_break_order, (1, 0))


def count_by_period(train: EventSequences, item_count: int, time_encoder: TimeEncoder) -> pl.DataFrame:
    """Counts the events of each item in each period, which is one day unless the catalog is very large.

    Returns:
        The columns `item`, `end` and `count`, sorted, with no row for a count of zero. `end` identifies the period by
        the time of its last event, in `TimeEncoder.seconds`.
    """
    _, event_indices = train.get_flat_indices()
    seconds = time_encoder.encode_seconds(train.timestamps_us[event_indices])
    days = seconds // (time_encoder.unit_us // SECOND_US)
    days_per_period = math.ceil(item_count * len(time_encoder.trained_days) / _MAX_ITEM_PERIODS)
    periods = np.searchsorted(pl.Series(days).unique().sort().to_numpy(), days) // days_per_period
    period_ends = np.full(periods.max() + 1, seconds.min())
    np.maximum.at(period_ends, periods, seconds)
    # Sorting one integer key is several times faster than grouping by two columns.
    keys = train.item_indices[event_indices] * np.int64(len(period_ends)) + periods
    keys, counts = np.unique(keys, return_counts=True)
    item_indices, periods = np.divmod(keys, len(period_ends))
    return pl.DataFrame(
        {"item": item_indices.astype(np.int32), "end": period_ends[periods], "count": counts.astype(np.uint32)}
    )
