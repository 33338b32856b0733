"""A dataset: one event sequence for each user, divided into training, validation and test events."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.common.hashing import compute_fingerprint
from jaxrec.data.event_types import EventTypes
from jaxrec.data.id_map import IdMap
from jaxrec.data.indexing import argsort_lexicographically, find_basket_starts
from jaxrec.data.sequences import EventSequences, SeenItems

SPLITS = ("train", "validation", "test")
MAX_REPEAT_FRACTION = 0.05  # of a user's training events, averaged over users; above it, seen items are ranked


@dataclass(frozen=True)
class DatasetMetadata:
    """The properties of a dataset besides its events. The field names are keys of `data.json`."""

    items: int  # the size of the catalog; a higher item index has no training event
    split: str  # the splitter's name, for display only
    has_times: bool
    ties_shuffled: bool
    notes: tuple[str, ...]
    has_order: bool = False  # whether an order column takes part in defining baskets
    has_training_catalog: bool = False  # whether the catalog is only the items that have a training event
    requires_earlier_basket: bool = False  # whether events in a user's first basket are excluded from the targets
    has_multi_event_periods: bool = False  # whether `eval.targets` selects among a user's held-out events
    refits_by_default: bool = False  # the default of `train.refit`
    is_given_split: bool = False  # whether the input files assign each event to a split
    split_overlap: dict[str, int] = field(default_factory=dict)  # for a given split, event counts by kind of overlap
    event_types: EventTypes | None = None
    build: str | None = None  # the TFDS build that was read, relative to TFDS_DATA_DIR
    builder_config: str | None = None  # the name of that build in TFDS, such as `jaxrec/steam`, if it has one

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """Inverts `dataclasses.asdict` and JSON encoding."""
        event_types = EventTypes.from_json(values.get("event_types"))
        return replace(cls(**values), notes=tuple(values["notes"]), event_types=event_types)


@dataclass(frozen=True)
class Dataset:
    """Indexed and split events. Sequence `u` of `events` belongs to `user_ids[u]`, and the sequences are contiguous."""

    user_ids: pl.Series
    item_ids: pl.Series  # item index `i` has the id `item_ids[i - 1]`
    events: EventSequences
    split_lengths: Int[np.ndarray, "3 U"]  # each user's number of events in each split; the splits are consecutive
    metadata: DatasetMetadata
    basket_starts: Bool[np.ndarray, " E"]  # True at the first event of each basket

    @property
    def item_count(self) -> int:
        """The size of the catalog."""
        return self.metadata.items

    def get_sequences_through_split(self, split: str) -> EventSequences:
        """Returns each user's events up to the end of `split`, with their baskets."""
        lengths = self.split_lengths[: SPLITS.index(split) + 1].sum(axis=0)
        basket_numbers = np.cumsum(self.basket_starts, dtype=np.int32)
        return replace(self.events, end_offsets=self.events.start_offsets + lengths, basket_numbers=basket_numbers)

    @cached_property
    def train(self) -> EventSequences:
        """Each user's training events."""
        return self.get_sequences_through_split("train")

    @cached_property
    def seen_items(self) -> SeenItems:
        """The items of each user's target events, in any split."""
        return SeenItems(self.events, self.item_count)

    @cached_property
    def is_repeat(self) -> Bool[np.ndarray, " E"]:
        """Whether each event is a target event with the item of one of its user's earlier target events."""
        return self.events.find_repeats()

    @cached_property
    def repeat_fraction(self) -> float:
        """The fraction of a user's target events in training that are repeats, averaged over users."""
        targets = self.train.select_targets()
        return targets.compute_mean_per_sequence(self.is_repeat[self.train.get_target_indices()[1]])

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the ids, the ordered events and the split."""
        parts = [
            self.user_ids.to_list(),
            self.item_ids.to_list(),
            self.events.item_indices,
            self.events.timestamps_us,
            self.split_lengths,
        ]
        if self.metadata.has_order:  # otherwise the timestamps determine the baskets
            parts.append(self.basket_starts)
        if self.metadata.event_types is not None:
            parts.append(self.metadata.event_types.names)
        for name, values in sorted(self.events.columns.items()):
            parts += [name, _get_value_bits(values)]
        return compute_fingerprint(*parts)

    def summarize(self) -> dict[str, Any]:
        """Returns the counts and identifiers that `data.json` and `metrics.json` store."""
        return {
            "users": len(self.user_ids),
            "items": self.item_count,
            "events": len(self.events.item_indices),
            "fingerprint": self.fingerprint,
            "split": self.metadata.split,
        }

    def with_build(self, build: str, builder_config: str | None) -> Self:
        """Returns a copy whose metadata records the TFDS build that it was read from."""
        metadata = replace(self.metadata, build=build, builder_config=builder_config)
        return self._keep_fingerprint(replace(self, metadata=metadata))

    def _keep_fingerprint(self, dataset: Self) -> Self:
        vars(dataset)["fingerprint"] = self.fingerprint
        return dataset

    def reorder_items(self, order: Int[np.ndarray, " V"], item_count: int) -> Self:
        """Reindexes the items as `item_ids[order]`, of which the first `item_count` are the catalog."""
        new_indices = np.zeros(len(order) + 1, np.int32)
        new_indices[order + 1] = np.arange(1, len(order) + 1)
        return replace(
            self,
            item_ids=self.item_ids.gather(order),
            events=replace(self.events, item_indices=new_indices[self.events.item_indices]),
            metadata=replace(self.metadata, items=item_count),
        )

    def align_items(self, item_ids: pl.Series) -> Self:
        """Reindexes the items onto a stored catalog.

        Args:
            item_ids: The catalog, in index order. The dataset's other items follow it, outside the catalog.

        Raises:
            JaxrecError: If `item_ids` contains an id that the dataset does not have.
        """
        if item_ids.equals(self.item_ids[: self.item_count]):
            return self
        aligned_ids = IdMap(item_ids).append(self.item_ids).ids
        if len(aligned_ids) != len(self.item_ids):
            raise JaxrecError(
                f"The stored catalog has {len(aligned_ids) - len(self.item_ids):,} items that the data does not have. "
                "Point data.path at the original data, or train in a new --workdir."
            )
        return self.reorder_items(IdMap(self.item_ids).get_indices(aligned_ids) - 1, len(item_ids))

    def align_cold_items(self, item_ids: pl.Series) -> Self:
        """Reindexes the items outside the catalog, and keeps the catalog and the fingerprint.

        Args:
            item_ids: The catalog followed by further items, which may have no event. The other items follow them.
        """
        id_map = IdMap(item_ids).append(self.item_ids)
        new_indices = np.pad(id_map.get_indices(self.item_ids), (1, 0))
        events = replace(self.events, item_indices=new_indices[self.events.item_indices])
        return self._keep_fingerprint(replace(self, item_ids=id_map.ids, events=events))

    def merge_splits(self) -> Self:
        """Returns the dataset for a refit: every event is a training event, and every item is in the catalog.

        Every item keeps its index, so the new catalog is the old one followed by the items that were outside it.
        """
        split_lengths = np.zeros_like(self.split_lengths)
        split_lengths[0] = self.events.lengths
        merged = replace(self, split_lengths=split_lengths, metadata=replace(self.metadata, items=len(self.item_ids)))
        if self.metadata.is_given_split and self.metadata.has_times:  # its held-out events need not be the newest
            return merged._sort_by_timestamp()
        return merged

    def _sort_by_timestamp(self) -> Self:
        user_indices, _ = self.events.get_flat_indices()
        order = argsort_lexicographically(user_indices, self.events.timestamps_us)
        events = self.events.take_events(order, self.events.lengths)
        basket_starts = find_basket_starts(events, [events.timestamps_us])
        if self.metadata.has_order:
            basket_starts |= self.basket_starts[order]
        return replace(self, events=events, basket_starts=basket_starts)


def _get_value_bits(values: np.ndarray) -> Int[np.ndarray, " E"]:
    """Returns integers that identify `values`, because `compute_fingerprint` would truncate floats."""
    return values.astype(np.float64).view(np.int64) if values.dtype.kind == "f" else values
