"""Selects the sequences that an update trains on: those with untrained events, and a random sample of the others."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from jaxrec.data.sequences import EventSequences


def select_update_sequences(
    sequences: EventSequences,
    is_untrained: Bool[np.ndarray, " E"],
    max_length: int,
    replay_ratio: float,
    min_sequence_count: int,
    rng: np.random.Generator,
) -> EventSequences:
    """Returns prefixes of `sequences`, whose last `max_length` events are the windows to train on.

    Each sequence is divided into windows from its end. Every window with an untrained event is selected.

    Args:
        sequences: Each user's events.
        is_untrained: Whether the model has not been trained on an event, by event index.
        max_length: The number of events in a window.
        replay_ratio: The number of other windows to sample for each of those, so that the model does not forget them.
        min_sequence_count: More windows are sampled if the result would have fewer.
        rng: Samples the windows.
    """
    # A sequence's first event is never a next-item label, so it needs no window of its own.
    window_counts = (np.maximum(sequences.lengths - 1, 0) + max_length - 1) // max_length
    sequence_indices = np.repeat(np.arange(len(sequences)), window_counts)
    window_indices = np.arange(len(sequence_indices)) - np.searchsorted(sequence_indices, sequence_indices)
    prefixes = sequences[sequence_indices]
    prefixes = replace(prefixes, end_offsets=prefixes.end_offsets - max_length * window_indices)

    windows, untrained_counts = prefixes.truncate_to_last(max_length), np.pad(np.cumsum(is_untrained), (1, 0))
    is_selected = untrained_counts[windows.end_offsets] > untrained_counts[windows.start_offsets]
    selected_count = int(is_selected.sum())
    replay_count = max(round(replay_ratio * selected_count), min_sequence_count - selected_count)
    is_selected[rng.permutation(np.flatnonzero(~is_selected))[:replay_count]] = True
    return prefixes[is_selected]
