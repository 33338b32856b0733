"""Operations on the baskets of event sequences, which `EventSequences.basket_numbers` identifies."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Int

from jaxrec.data.indexing import argsort_lexicographically
from jaxrec.data.sequences import TYPE_COLUMN, EventSequences

_SHUFFLE_KEY_COUNT = 2**16


def sort_baskets(sequences: EventSequences) -> EventSequences:
    """Returns a copy that is independent of the order within each basket, with each sequence's baskets numbered from 1.

    The events of a basket are sorted by item index, event type and the other columns. Without
    `basket_numbers`, each event is a basket.
    """
    _, event_indices = sequences.get_flat_indices()
    names = sorted(sequences.columns, key=lambda name: (name != TYPE_COLUMN, name))
    columns = [np.unique(sequences.columns[name][event_indices], return_inverse=True)[1] for name in names]
    return _reorder_baskets(sequences, [sequences.item_indices[event_indices], *columns])


def shuffle_baskets(sequences: EventSequences, rng: np.random.Generator) -> EventSequences:
    """Equals `sort_baskets`, but orders the events of each basket randomly."""
    return _reorder_baskets(sequences, [rng.integers(_SHUFFLE_KEY_COUNT, size=sequences.lengths.sum())])


def _reorder_baskets(sequences: EventSequences, sort_keys: list[Int[np.ndarray, " N"]]) -> EventSequences:
    sequence_indices, event_indices = sequences.get_flat_indices()
    basket_indices = np.cumsum(mark_basket_starts(sequences), dtype=np.int32)
    order = argsort_lexicographically(basket_indices, *sort_keys)
    reordered = sequences.take_events(event_indices[order], sequences.lengths)
    basket_numbers = basket_indices - basket_indices[reordered.start_offsets[sequence_indices]] + 1
    return replace(reordered, basket_numbers=basket_numbers)


def mark_basket_starts(sequences: EventSequences) -> Bool[np.ndarray, " N"]:
    """Returns, in the order of `get_flat_indices`, whether an event is the first of its basket or of its sequence."""
    sequence_indices, event_indices = sequences.get_flat_indices()
    if sequences.basket_numbers is None:
        return np.ones(len(event_indices), bool)
    is_start = np.diff(sequence_indices, prepend=-1) != 0
    is_start[1:] |= np.diff(sequences.basket_numbers[event_indices]) != 0
    return is_start


def find_basket_bounds(
    sequences: EventSequences, event_indices: Int[np.ndarray, " N"]
) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    """Returns the start offset and the end offset of the basket of each of `event_indices`.

    The bounds are those of a run of equal `basket_numbers`, so they may lie outside the event's sequence.
    """
    basket_numbers = sequences.basket_numbers
    if basket_numbers is None:
        return event_indices, event_indices + 1
    offsets = np.concatenate(
        [[0], np.flatnonzero(basket_numbers[1:] != basket_numbers[:-1]) + 1, [len(basket_numbers)]]
    )
    basket_indices = np.searchsorted(offsets[:-1], event_indices, side="right") - 1
    return offsets[basket_indices], offsets[basket_indices + 1]


def select_last_baskets(sequences: EventSequences) -> EventSequences:
    """Returns the last basket of each sequence, as a slice of it."""
    start_offsets, _ = find_basket_bounds(sequences, sequences.end_offsets - 1)
    return replace(sequences, start_offsets=start_offsets.clip(sequences.start_offsets, sequences.end_offsets))
