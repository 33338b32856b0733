"""Converts interactions to indexed, ordered sequences, finds their baskets, and orders the events of a basket."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from jaxtyping import Bool, Int, UInt64

from jaxrec.common.hashing import hash_ids, hash_splitmix64
from jaxrec.data.id_map import argsort_by_hash
from jaxrec.data.interactions import EXTRA_PREFIX, Interactions
from jaxrec.data.readers import limits
from jaxrec.data.sequences import EventSequences

_MIN_SORTED_FRACTION = 0.95
_MIN_SORTED_PAIR_COUNT = 100
_MIN_ORDER_BIAS = 0.1
_MIN_ORDER_Z_SCORE = 3


@dataclass(frozen=True)
class PairOrder:
    """The order of item ids in a set of pairs. A pair is two consecutive events of one user with different items."""

    pair_count: int  # the number of pairs
    ascending_fraction: float  # the fraction of pairs whose item ids ascend

    @property
    def follows_ids(self) -> bool:
        """Whether `ascending` differs from 0.5 by a large and statistically significant amount."""
        bias = abs(self.ascending_fraction - 0.5)
        z_score = bias * 2 * math.sqrt(self.pair_count)
        return bias > _MIN_ORDER_BIAS and z_score > _MIN_ORDER_Z_SCORE

    @property
    def is_sorted_by_id(self) -> bool:
        """Whether nearly all pairs ascend, or nearly all descend."""
        return (
            self.pair_count >= _MIN_SORTED_PAIR_COUNT
            and max(self.ascending_fraction, 1 - self.ascending_fraction) > _MIN_SORTED_FRACTION
        )


@dataclass(frozen=True)
class IndexedInteractions:
    """One contiguous sequence for each user.

    Users and items are indexed in the order of their ids' hashes, so indices are independent of the order of the rows
    and of which events are held out.
    """

    user_ids: pl.Series
    item_ids: pl.Series  # item index `i` has the id `item_ids[i - 1]`
    sequences: EventSequences
    basket_starts: Bool[np.ndarray, " E"]  # True at the first event of each basket
    given_splits: Int[np.ndarray, " E"] | None = None  # for a given split, each event's index in `SPLITS`

    @classmethod
    def from_interactions(cls, interactions: Interactions) -> Self:
        """Indexes the ids, and stably sorts each user's events by given split, timestamp and order value."""
        table = interactions.events
        user_ids, user_indices = _index_ids(table["user"])
        item_ids, item_offsets = _index_ids(table["item"], limits.check_item_count)
        timestamps_us = table["time"].to_numpy() if interactions.has_times else np.zeros(len(table), np.int64)
        lengths = np.bincount(user_indices)
        if len(lengths):
            limits.check_history_length(user_ids[int(lengths.argmax())], int(lengths.max()))

        sort_keys = [timestamps_us] if interactions.has_times else []
        if interactions.has_order:
            sort_keys.append(table["order"].rank("dense").cast(pl.Int64).to_numpy())
        split_keys = [table["split"].to_numpy()] if interactions.has_split else []
        order = argsort_lexicographically(user_indices, *split_keys, *sort_keys)

        columns = {
            name.removeprefix(EXTRA_PREFIX): table[name].to_numpy()[order]
            for name in table.columns
            if name.startswith(EXTRA_PREFIX)
        }
        sequences = EventSequences.from_lengths(item_offsets[order] + 1, timestamps_us[order], lengths, columns)
        basket_starts = find_basket_starts(sequences, [key[order] for key in sort_keys])
        return cls(user_ids, item_ids, sequences, basket_starts, split_keys[0][order] if split_keys else None)

    def measure_tie_order(self) -> PairOrder:
        """Measures the id order of consecutive events within baskets."""
        return self._measure_pair_order(~self.basket_starts[1:])

    def measure_history_order(self) -> PairOrder:
        """Measures the id order of all consecutive events of a user."""
        is_same_user = np.ones(len(self.sequences.item_indices) - 1, bool)
        is_same_user[self.sequences.end_offsets[:-1] - 1] = False
        return self._measure_pair_order(is_same_user)

    def _measure_pair_order(self, pair_mask: Bool[np.ndarray, " E-1"]) -> PairOrder:
        item_indices = self.sequences.item_indices
        pair_mask = pair_mask & (item_indices[1:] != item_indices[:-1])
        if not pair_mask.any():
            return PairOrder(pair_count=0, ascending_fraction=0.5)
        first_offsets, second_offsets = item_indices[:-1][pair_mask] - 1, item_indices[1:][pair_mask] - 1
        # A file may have been sorted with its ids as strings or as numbers.
        id_representations = self.item_ids, self.item_ids.cast(pl.Float64, strict=False)
        id_ranks = [ids.rank().to_numpy() for ids in id_representations if not ids.has_nulls()]
        fractions = [float(np.mean(ranks[second_offsets] > ranks[first_offsets])) for ranks in id_ranks]
        return PairOrder(
            pair_count=len(first_offsets), ascending_fraction=max(fractions, key=lambda fraction: abs(fraction - 0.5))
        )

    def shuffle_ties(self, seed: int) -> Self:
        """Shuffles each basket. The new order depends only on `seed`, and on each event's ids and timestamp."""
        sequences = self.sequences
        user_indices, _ = sequences.get_flat_indices()
        keys = hash_splitmix64(
            seed,
            hash_ids(self.user_ids)[user_indices],
            hash_ids(self.item_ids)[sequences.item_indices - 1],
            sequences.timestamps_us,
        )
        group_starts = self.basket_starts
        if self.given_splits is not None:  # an event must not move to another split
            group_starts = group_starts | find_basket_starts(sequences, [self.given_splits])
        order = argsort_lexicographically(np.cumsum(group_starts), keys)
        return replace(self, sequences=sequences.take_events(order, sequences.lengths))


def find_basket_starts(sequences: EventSequences, sort_keys: list[Int[np.ndarray, " E"]]) -> Bool[np.ndarray, " E"]:
    """Marks the first event of each basket: consecutive events of one user that are equal in every sort key.

    Args:
        sequences: Contiguous, non-empty sequences.
        sort_keys: The timestamps and order values that the data has. With neither, each event is a basket.
    """
    basket_starts = np.full(len(sequences.item_indices), not sort_keys)
    basket_starts[sequences.start_offsets] = True
    for key in sort_keys:
        basket_starts[1:] |= key[1:] != key[:-1]
    return basket_starts


def _index_ids(
    column: pl.Series, check_id_count: Callable[[int], None] | None = None
) -> tuple[pl.Series, Int[np.ndarray, " E"]]:
    """Returns the distinct ids in hash order, and each row's offset in them."""
    unique_ids = column.unique()
    if check_id_count:
        check_id_count(len(unique_ids))  # before hashing, which creates a Python object for each id
    ids = unique_ids.gather(argsort_by_hash(unique_ids))
    return ids, column.cast(pl.Enum(ids)).to_physical().cast(pl.Int32).to_numpy()


def argsort_lexicographically(*keys: Int[np.ndarray, " E"] | UInt64[np.ndarray, " E"]) -> Int[np.ndarray, " E"]:
    """Returns the stable sort order of integer keys, of which the first is the most significant.

    This is `np.lexsort(keys[::-1])`, computed as a least-significant-digit radix sort. NumPy's `sort` is many times
    faster than its `argsort`, so each pass sorts the values `digit << position_bit_count | position`.
    """
    order = positions = np.arange(len(keys[0]), dtype=np.uint64)
    if not len(order):
        return order.view(np.int64)
    position_bit_count = len(order).bit_length()
    for key in reversed(keys):
        key = (key - key.min()).astype(np.uint64)
        for shift in range(0, int(key.max()).bit_length(), 64 - position_bit_count):
            packed = key[order.view(np.int64)] >> shift << position_bit_count | positions
            packed.sort()
            order = order[(packed & (2**position_bit_count - 1)).view(np.int64)]
    return order.view(np.int64)
