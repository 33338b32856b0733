"""The windows of at most `data.max_len` events that a model reads in training."""

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from jaxrec.data.baskets import find_basket_bounds
from jaxrec.data.sequences import EventSequences


class InputWindows:
    """The last window of each non-empty sequence and, optionally, enough earlier windows to cover the rest.

    Attributes:
        lengths: The length of each window, which is the same in every epoch.
        user_indices: The user of each window.
    """

    def __init__(
        self, sequences: EventSequences, user_indices: Int[np.ndarray, " U"], max_length: int, covers_all_events: bool
    ):
        last_windows = sequences.truncate_to_last(max_length)
        earlier_event_counts = last_windows.start_offsets - sequences.start_offsets
        earlier_window_counts = (earlier_event_counts + max_length - 1) // max_length
        if not covers_all_events:
            earlier_window_counts = np.zeros_like(earlier_window_counts)
        sequence_indices = np.repeat(np.arange(len(sequences)), (last_windows.lengths > 0) + earlier_window_counts)

        self._last_windows = last_windows[sequence_indices]
        # Counted within each sequence, from 0 for its last window.
        self._window_indices = np.arange(len(sequence_indices)) - np.searchsorted(sequence_indices, sequence_indices)
        self._strides = (earlier_event_counts / np.maximum(earlier_window_counts, 1))[sequence_indices]
        self.lengths = self._last_windows.lengths
        self.user_indices = user_indices[sequence_indices]

    def sample(self, rng: np.random.Generator) -> EventSequences:
        """Returns one epoch's windows. Window i > 0 is the last one, shifted back by between i - 1 and i strides.

        A window that would end inside a basket moves forward to the end of that basket.
        """
        windows = self._last_windows
        if not self._window_indices.any():
            return windows
        stride_counts = (self._window_indices - rng.random(len(windows))).clip(0)
        shifts = np.ceil(stride_counts * self._strides - 1e-6).astype(int)
        _, basket_ends = find_basket_bounds(windows, windows.end_offsets - shifts - 1)
        shifts = (windows.end_offsets - basket_ends).clip(0)
        return replace(windows, start_offsets=windows.start_offsets - shifts, end_offsets=windows.end_offsets - shifts)
