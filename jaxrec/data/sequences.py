"""Variable-length event sequences, stored as slices of flat arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

MASK = -1  # the item index of a masked item; padding is 0

# Reserved keys of `EventSequences.columns`.
TYPE_COLUMN = "_event_type"
IS_TARGET_COLUMN = "_is_target"
WEIGHT_COLUMN = "_weight"


@dataclass(frozen=True)
class EventSequences:
    """Sequence `u` is the events from `start_offsets[u]` to `end_offsets[u]`, oldest first.

    An event index is an index into `item_indices`, `timestamps_us` and every array of `columns`. Sequences may overlap,
    and the arrays may contain events that belong to no sequence. Read events through `get_flat_indices`.
    """

    item_indices: Int[np.ndarray, " E"]  # from 1
    timestamps_us: Int[np.ndarray, " E"]  # microseconds since 1970; all zero for data without timestamps
    start_offsets: Int[np.ndarray, " U"]
    end_offsets: Int[np.ndarray, " U"]  # exclusive
    columns: Mapping[str, Shaped[np.ndarray, " E"]] = field(default_factory=dict)  # extra and reserved columns
    # Equal for the events of a basket, and different for consecutive baskets of a sequence. None: each event is one.
    basket_numbers: Int[np.ndarray, " E"] | None = None

    @classmethod
    def from_lengths(
        cls,
        item_indices: Int[np.ndarray, " E"],
        timestamps_us: Int[np.ndarray, " E"],
        lengths: Int[np.ndarray, " U"],
        columns: Mapping[str, Shaped[np.ndarray, " E"]] | None = None,
    ) -> Self:
        """Creates contiguous sequences: the first has the first `lengths[0]` events, and so on."""
        end_offsets = np.cumsum(lengths, dtype=np.int64)
        return cls(item_indices, timestamps_us, end_offsets - lengths, end_offsets, dict(columns or {}))

    def __len__(self) -> int:
        return len(self.start_offsets)

    def __getitem__(self, selection: slice | np.ndarray) -> Self:
        """Selects sequences. The event arrays are shared, so event indices remain valid."""
        return replace(self, start_offsets=self.start_offsets[selection], end_offsets=self.end_offsets[selection])

    @property
    def lengths(self) -> Int[np.ndarray, " U"]:
        """The number of events in each sequence."""
        return self.end_offsets - self.start_offsets

    @property
    def type_indices(self) -> Int[np.ndarray, " E"] | None:
        """Each event's index in `EventTypes`, from 1, or None if the data has no event types."""
        return self.columns.get(TYPE_COLUMN)

    @property
    def is_target(self) -> Bool[np.ndarray, " E"] | None:
        """Whether each event has one of `data.target_event_types`, or None if all events are targets."""
        values = self.columns.get(IS_TARGET_COLUMN)
        return None if values is None else values.astype(np.int8, copy=False).view(bool)

    @property
    def weights(self) -> Float[np.ndarray, " E"] | None:
        """Each event's value of `data.weight_column`, or None if that is not set."""
        return self.columns.get(WEIGHT_COLUMN)

    def select_targets(self) -> "EventSequences":
        """Returns the sequences with only their target events."""
        return self if self.is_target is None else self.filter_events(self.is_target)

    def get_target_indices(self) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
        """Returns the entries of `get_flat_indices` that belong to target events."""
        sequence_indices, event_indices = self.get_flat_indices()
        if self.is_target is None:
            return sequence_indices, event_indices
        is_target = self.is_target[event_indices]
        return sequence_indices[is_target], event_indices[is_target]

    def truncate_to_last(self, max_length: int) -> Self:
        """Keeps the newest `max_length` events of each sequence."""
        return replace(self, start_offsets=np.maximum(self.start_offsets, self.end_offsets - max_length))

    def get_flat_indices(self) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
        """Returns the sequence index and the event index of every event, sequence by sequence."""
        lengths = self.lengths
        sequence_indices = np.repeat(np.arange(len(self)), lengths)
        shifts = self.end_offsets - np.cumsum(lengths)  # from an index in the result to an event index
        return sequence_indices, np.arange(len(sequence_indices)) + shifts[sequence_indices]

    def take_events(self, event_indices: Int[np.ndarray, " N"], lengths: Int[np.ndarray, " S"]) -> "EventSequences":
        """Gathers events, with their timestamps and columns, into new contiguous sequences.

        Args:
            event_indices: The events of all new sequences, concatenated. An index may occur more than once.
            lengths: The number of events in each new sequence.

        Raises:
            ValueError: If a length is negative, or `lengths` does not sum to the number of event indices.
        """
        event_indices, lengths = _as_index_array(event_indices), _as_index_array(lengths)
        if lengths.sum() != len(event_indices) or (lengths < 0).any():
            raise ValueError(
                f"lengths must be non-negative and sum to len(event_indices), which is {len(event_indices)}, "
                f"but sums to {lengths.sum()}."
            )
        end_offsets = np.cumsum(lengths)
        return self._select_events(event_indices, end_offsets - lengths, end_offsets)

    def map_sequences(self, function: Callable[[Int[np.ndarray, " L"]], ArrayLike]) -> "EventSequences":
        """Rebuilds each sequence from the event indices that `function` returns for it.

        For example, `sequences.map_sequences(rng.permutation)` shuffles each sequence, and
        `sequences.map_sequences(lambda event_indices: event_indices[-5:])` crops it. This is a Python loop over the
        sequences; `take_events` and `filter_events` are vectorized.

        Args:
            function: Maps the event indices of one sequence, oldest first, to those of the sequence that replaces it.
        """
        offsets = zip(self.start_offsets.tolist(), self.end_offsets.tolist(), strict=True)
        results = [_as_index_array(function(np.arange(start, end))) for start, end in offsets]
        lengths = np.array([len(result) for result in results], np.int64)
        return self.take_events(np.concatenate([np.empty(0, np.int64), *results]), lengths)

    def filter_events(self, keep: Bool[np.ndarray, " E"]) -> "EventSequences":
        """Removes the events for which `keep`, which is indexed by event index, is false."""
        new_offsets = np.concatenate([[0], np.cumsum(keep)])
        return self._select_events(keep, new_offsets[self.start_offsets], new_offsets[self.end_offsets])

    def _select_events(
        self, selection: np.ndarray, start_offsets: Int[np.ndarray, " S"], end_offsets: Int[np.ndarray, " S"]
    ) -> "EventSequences":
        return EventSequences(
            self.item_indices[selection],
            self.timestamps_us[selection],
            start_offsets,
            end_offsets,
            {name: values[selection] for name, values in self.columns.items()},
            None if self.basket_numbers is None else self.basket_numbers[selection],
        )

    def find_repeats(self) -> Bool[np.ndarray, " N"]:
        """Returns, in the order of `get_flat_indices`, whether a target event has an earlier one's item."""
        sequence_indices, event_indices = self.get_flat_indices()
        keys = sequence_indices * (int(self.item_indices.max()) + 1) + self.item_indices[event_indices]
        if self.is_target is not None:  # every other event gets a key of its own
            keys = np.where(self.is_target[event_indices], keys, -1 - np.arange(len(keys)))
        _, first_occurrences = np.unique(keys, return_index=True)
        is_repeat = np.ones(len(event_indices), bool)
        is_repeat[first_occurrences] = False
        return is_repeat

    def compute_mean_per_sequence(self, values: Bool[np.ndarray, " N"]) -> float:
        """Averages `values`, in the order of `get_flat_indices`, within and then over the non-empty sequences."""
        is_nonempty = self.lengths > 0
        sums = np.bincount(self.get_flat_indices()[0], values, len(self))
        return float(np.mean(sums[is_nonempty] / self.lengths[is_nonempty]))

    def count_events_by_item(self, item_count: int) -> Int[np.ndarray, " V"]:
        """Returns the number of events of each item index, for a catalog of `item_count` items. Index 0 is padding."""
        return np.bincount(self.item_indices[self.get_flat_indices()[1]], minlength=item_count + 1)


def _as_index_array(values: ArrayLike) -> Int[np.ndarray, " N"]:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"Expected a one-dimensional integer array, but got {array.dtype} of shape {array.shape}.")
    return array.astype(np.int64, copy=False)


class SeenItems:
    """The distinct items of each sequence's target events, in ascending order, up to the index `item_count`."""

    def __init__(self, sequences: EventSequences, item_count: int):
        sequence_indices, event_indices = sequences.get_target_indices()
        item_indices = sequences.item_indices[event_indices]
        self._stride = item_count + 1
        keys = np.sort((sequence_indices * self._stride + item_indices)[item_indices <= item_count])
        self._keys = keys[np.diff(keys, prepend=-1) != 0]
        self.sequence_indices, self.item_indices = np.divmod(self._keys, self._stride)
        self.offsets = np.searchsorted(self.sequence_indices, np.arange(len(sequences) + 1))
        self.unseen_counts = item_count - np.diff(self.offsets)

    def get_items(self, sequence_index: int) -> Int[np.ndarray, " S"]:
        """Returns the distinct item indices of one sequence."""
        return self.item_indices[self.offsets[sequence_index] : self.offsets[sequence_index + 1]]

    def get_nth_unseen_item(
        self, sequence_indices: Int[np.ndarray, "..."], n: Int[np.ndarray, "..."]
    ) -> Int[np.ndarray, "..."]:
        """Returns the `n`-th item, counted from 0, that is not in each sequence.

        This maps a uniform sample of `n` to a uniform negative without rejection sampling.
        """
        search_keys = sequence_indices * self._stride + n
        seen_counts = (
            np.searchsorted(self._unseen_rank_keys, search_keys, side="right") - self.offsets[sequence_indices]
        )
        return n + 1 + seen_counts

    @cached_property
    def _unseen_rank_keys(self) -> Int[np.ndarray, " S"]:
        """For each seen item, `sequence_index * stride` plus the number of unseen items with a lower index."""
        ranks_in_sequence = np.arange(len(self._keys)) - self.offsets[self.sequence_indices]
        return self._keys - 1 - ranks_in_sequence
