"""Sequence packing: several sequences share a row, which minimizes padding."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxrec.data.baskets import mark_basket_starts
from jaxrec.data.sequences import MASK, EventSequences
from jaxrec.data.time_encoding import TimeEncoder


class ItemSummary(NamedTuple):
    """M distinct items of the history in each row, with zeros at padding. See `summarize_prefixes`."""

    items: Int[np.ndarray, "R M"]
    seconds: Int[np.ndarray, "R M"]  # of the item's last event
    baskets: Int[np.ndarray, "R M"]  # of the item's last event
    counts: Float[np.ndarray, "R M F"]  # the total weights of the item's events, divided by those of its last event


class Batch(NamedTuple):
    """The input of a model. Every array is zero at padding."""

    items: Int[np.ndarray, "R T"]  # item indices; MASK where the item is masked
    segments: Int[np.ndarray, "R T"]  # equal within a sequence, and different between the sequences of a row
    positions: Int[np.ndarray, "R T"]  # as if left-padded: each sequence's newest event is at T - 1
    days: Int[np.ndarray, "R T"]  # TimeEncoder.encode_days
    calendar: Int[np.ndarray, "R T"]  # TimeEncoder.encode_calendar
    seconds: Int[np.ndarray, "R T"]  # TimeEncoder.encode_seconds
    next_seconds: Int[np.ndarray, "R T"]  # of the next event or basket or, after the last one, of the request
    event_types: Int[np.ndarray, "R T"] | None = None  # type indices, if the data has them; 0 where the item is masked
    baskets: Int[np.ndarray, "R T"] | None = None  # numbered from 1 in the whole history, if the model reads baskets
    summary: ItemSummary | None = None  # if the model has an `event_weighting`


@dataclass(frozen=True)
class PackingPlan:
    """Sequence `u` starts at column `column_offsets[u]` of row `row_indices[u]`."""

    row_indices: Int[np.ndarray, " U"]
    column_offsets: Int[np.ndarray, " U"]
    shape: tuple[int, ...]  # the last axis is a row; a row index is a flat index over the other axes

    @classmethod
    def from_best_fit(
        cls, lengths: Int[np.ndarray, " U"], row_length: int, max_sequences_per_row: int | None = None
    ) -> Self:
        """Best-fit bin packing: assigns each whole sequence to the fullest row that has enough free tokens."""
        # Long sequences are assigned first, so that short ones fill the remaining gaps.
        order = np.argsort(lengths <= row_length // 4, kind="stable")
        rows_by_free_count: list[list[int]] = [[] for _ in range(row_length + 1)]
        free_count_bits = 0  # bit `n` is set if `rows_by_free_count[n]` is not empty
        sequence_counts: list[int] = []  # by row
        first_token_indices = []
        for length in lengths[order].tolist():
            if fitting_bits := free_count_bits >> length:
                free_count = length + _find_lowest_set_bit(fitting_bits)
                row_index = rows_by_free_count[free_count].pop()
                if not rows_by_free_count[free_count]:
                    free_count_bits ^= 1 << free_count
            else:
                row_index, free_count = len(sequence_counts), row_length
                sequence_counts.append(0)
            first_token_indices.append((row_index + 1) * row_length - free_count)
            sequence_counts[row_index] += 1
            if sequence_counts[row_index] != max_sequences_per_row:
                rows_by_free_count[free_count - length].append(row_index)
                free_count_bits |= 1 << (free_count - length)
        row_indices, column_offsets = np.divmod(np.array(first_token_indices, np.int64)[np.argsort(order)], row_length)
        return cls(row_indices, column_offsets, (len(sequence_counts), row_length))


def _find_lowest_set_bit(bits: int) -> int:
    """Returns the number of trailing zeros. `bits & -bits` clears every set bit except the lowest."""
    return (bits & -bits).bit_length() - 1


class Packer:
    """Scatters per-event values of `sequences` to their tokens in the rows of `plan`."""

    def __init__(self, sequences: EventSequences, plan: PackingPlan):
        self.sequences, self.plan = sequences, plan
        self.sequence_indices, self.event_indices = sequences.get_flat_indices()
        first_token_indices = plan.row_indices * plan.shape[-1] + plan.column_offsets
        shifts = first_token_indices - sequences.start_offsets  # from an event index to a token index
        self._token_indices = self.event_indices + shifts[self.sequence_indices]
        self.last_token_indices = first_token_indices + sequences.lengths - 1

    def scatter_to_rows(self, values: Shaped[np.ndarray, " N"]) -> Shaped[np.ndarray, "R T"]:
        """Returns zero-padded rows of `values`, which has one entry for each of `self.event_indices`.

        The result is float32 for floating-point values, and int32 otherwise.
        """
        is_float = np.issubdtype(np.asarray(values).dtype, np.floating)
        rows = np.zeros(self.plan.shape, np.float32 if is_float else np.int32)
        rows.reshape(-1)[self._token_indices] = values
        return rows

    def create_batch(
        self,
        item_indices: Int[np.ndarray, " N"],
        time_encoder: TimeEncoder,
        request_times: Int[np.ndarray, " U"] | None = None,
    ) -> Batch:
        """Packs the sequences into a model's input.

        Args:
            item_indices: The input item of each of `self.event_indices`.
            time_encoder: Converts timestamps to the batch's time features.
            request_times: The timestamp to predict for after each sequence. Defaults to that of its last event.
        """
        timestamps_us = self.sequences.timestamps_us[self.event_indices]
        positions = self.plan.shape[-1] + self.event_indices - self.sequences.end_offsets[self.sequence_indices]
        seconds = time_encoder.encode_seconds(timestamps_us)
        last_indices = np.cumsum(self.sequences.lengths) - 1
        next_seconds = np.roll(seconds, -1)
        if request_times is None:
            next_seconds[last_indices] = seconds[last_indices]
        else:
            next_seconds[last_indices] = time_encoder.encode_seconds(request_times)
        event_types = None
        if (type_indices := self.sequences.type_indices) is not None:
            event_types = self.scatter_to_rows(np.where(item_indices == MASK, 0, type_indices[self.event_indices]))
        baskets = None
        if self.sequences.basket_numbers is not None:
            is_start = mark_basket_starts(self.sequences)
            next_seconds = next_seconds[np.roll(is_start, -1)][np.cumsum(is_start) - 1]  # of each basket's last event
            baskets = self.scatter_to_rows(self.sequences.basket_numbers[self.event_indices])
        return Batch(
            items=self.scatter_to_rows(item_indices),
            segments=self.scatter_to_rows(self.sequence_indices + 1),
            positions=self.scatter_to_rows(positions),
            days=self.scatter_to_rows(time_encoder.encode_days(timestamps_us)),
            calendar=self.scatter_to_rows(time_encoder.encode_calendar(timestamps_us)),
            seconds=self.scatter_to_rows(seconds),
            next_seconds=self.scatter_to_rows(next_seconds),
            event_types=event_types,
            baskets=baskets,
        )
