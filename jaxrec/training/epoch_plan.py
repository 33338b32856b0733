"""Assigns an epoch's sequences to packed rows, and the rows to steps."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Int

from jaxrec.data.packing import PackingPlan
from jaxrec.parallel.chunks import ceil_div

_GROWTH_INCREMENTS = 4  # a repacked step grows by multiples of a quarter, so that few shapes are compiled


@dataclass(frozen=True)
class EpochPlan:
    """A packing of sequence lengths that every epoch reuses, so that the training step compiles once.

    Attributes:
        lengths: The packed lengths, in the order of `packing`.
        packing: The row and column of each length.
        max_sequences_per_row: The limit that `packing` was made with.
        step_count: The number of steps in an epoch.
        rows_per_step: The number of rows in a step, including padding rows.
        max_sequence_count: An upper bound on the number of sequences in a step.
    """

    lengths: Int[np.ndarray, " U"]
    packing: PackingPlan
    max_sequences_per_row: int | None
    step_count: int
    rows_per_step: int
    max_sequence_count: int

    @classmethod
    def from_batch_size(
        cls, lengths: Int[np.ndarray, " U"], row_length: int, max_sequences_per_row: int | None, batch_size: int
    ) -> Self:
        """Packs `lengths` into steps of `batch_size` sequences on average."""
        lengths, packing = _pack_lengths(lengths, row_length, max_sequences_per_row)
        row_count = packing.shape[0]
        rows_per_step = min(row_count, max(1, round(batch_size * row_count / len(lengths))))
        step_count = ceil_div(row_count, rows_per_step)
        max_sequence_count = _bound_sequence_count(packing, step_count)
        return cls(lengths, packing, max_sequences_per_row, step_count, rows_per_step, max_sequence_count)

    def repack(self, lengths: Int[np.ndarray, " U"]) -> Self:
        """Returns a plan for other `lengths` with the same number of steps and, if they fit, the same shapes."""
        lengths, packing = _pack_lengths(lengths, self.packing.shape[-1], self.max_sequences_per_row)
        return replace(
            self,
            lengths=lengths,
            packing=packing,
            rows_per_step=_grow_size(self.rows_per_step, ceil_div(packing.shape[0], self.step_count)),
            max_sequence_count=_grow_size(self.max_sequence_count, _bound_sequence_count(packing, self.step_count)),
        )

    def shuffle(self, lengths: Int[np.ndarray, " U"], rng: np.random.Generator) -> PackingPlan:
        """Returns one epoch's packing, of shape [steps, rows, T], for a permutation of `self.lengths`."""
        # Sequences of equal length are interchangeable.
        packed_indices = np.empty(len(lengths), np.int64)
        packed_indices[_argsort_with_random_ties(lengths, rng)] = np.argsort(self.lengths, kind="stable")

        # Sort rows by descending sequence count and assign one row to each step per round, in random order,
        # so that each step contains approximately the same number of sequences.
        sequence_counts = np.bincount(self.packing.row_indices)
        epoch_rows = np.arange(self.step_count * self.rows_per_step).reshape(self.step_count, self.rows_per_step)
        assignment_order = rng.permuted(epoch_rows.T, axis=1).ravel()
        row_assignments = np.empty(len(sequence_counts), np.int64)
        row_assignments[_argsort_with_random_ties(-sequence_counts, rng)] = assignment_order[: len(sequence_counts)]
        return PackingPlan(
            row_indices=row_assignments[self.packing.row_indices[packed_indices]],
            column_offsets=self.packing.column_offsets[packed_indices],
            shape=(self.step_count, self.rows_per_step, self.packing.shape[-1]),
        )


def _pack_lengths(
    lengths: Int[np.ndarray, " U"], row_length: int, max_sequences_per_row: int | None
) -> tuple[Int[np.ndarray, " U"], PackingPlan]:
    # The order is independent of the run's seed, so that every seed shares one compiled step.
    lengths = np.random.default_rng(0).permutation(np.sort(lengths))
    return lengths, PackingPlan.from_best_fit(lengths, row_length, max_sequences_per_row)


def _bound_sequence_count(packing: PackingPlan, step_count: int) -> int:
    """Returns the number of sequences in a step that gets the fullest row of every round."""
    return int(np.sort(np.bincount(packing.row_indices))[::-1][::step_count].sum())


def _grow_size(size: int, required_size: int) -> int:
    increment = ceil_div(size, _GROWTH_INCREMENTS)
    return size + increment * max(0, ceil_div(required_size - size, increment))


def _argsort_with_random_ties(values: Int[np.ndarray, " N"], rng: np.random.Generator) -> Int[np.ndarray, " N"]:
    permutation = rng.permutation(len(values))
    return permutation[np.argsort(values[permutation].astype(np.int16), kind="stable")]  # 16 bits use a radix sort
