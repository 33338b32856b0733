"""Each item's number of training events in any time window."""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from jaxtyping import Array, Float, Int, UInt32

from jaxrec.data.time_encoding import SECOND_US, TimeEncoder
from jaxrec.parallel.chunks import compute_chunk_size

_WORD_BITS = 32
_GROUPS_PER_ITERATION = 8
_MAX_EXPANDED_COUNTS = 2**24  # items x periods, in one chunk of `Trends.count_events_by_expansion`


class Trends(NamedTuple):
    """A bitmap index of `ItemCatalog.period_counts`, which has a row for each item and period with an event.

    Bit `c % 32` of `bitmaps[c // 32, item]` is set if the item has a row for period `c`. A population count of the
    lower bits therefore locates the item's cumulative count before a period, with no search. C is the period count.
    """

    period_ends: Int[Array, " C"]  # in TimeEncoder.seconds
    seconds_per_day: Int[Array, ""]
    bitmaps: UInt32[Array, "C/32 V"]
    row_offsets: Int[Array, "C/32 V"]  # the number of rows before each word of `bitmaps`
    cumulative_counts: Int[Array, " rows+1"]  # the number of events before each row

    @classmethod
    def from_counts(cls, period_counts: pl.DataFrame, item_count: int, time_encoder: TimeEncoder) -> Self:
        """Indexes `period_counts`, which must be sorted by item and then by period."""
        period_ends, periods = np.unique(period_counts["end"].to_numpy(), return_inverse=True)
        word_indices, bit_indices = np.divmod(periods, _WORD_BITS)
        bitmaps = np.zeros((item_count + 1, len(period_ends) // _WORD_BITS + 1), np.uint32)
        np.bitwise_or.at(
            bitmaps, (period_counts["item"].to_numpy(), word_indices), (1 << bit_indices).astype(np.uint32)
        )
        row_counts = np.bitwise_count(bitmaps)
        row_offsets = np.cumsum(row_counts, dtype=np.int32).reshape(row_counts.shape) - row_counts
        cumulative_counts = np.cumsum(np.pad(period_counts["count"].to_numpy(), (1, 0)), dtype=np.int32)
        return cls(
            period_ends=jnp.asarray(period_ends),
            seconds_per_day=jnp.asarray(np.int32(time_encoder.unit_us // SECOND_US)),
            bitmaps=jnp.asarray(bitmaps.T),
            row_offsets=jnp.asarray(row_offsets.T),
            cumulative_counts=jnp.asarray(cumulative_counts),
        )

    def select_items(self, item_indices: Int[Array | np.ndarray, " K"]) -> Self:
        """Returns the index for a catalog of only `item_indices`, in that order."""
        return self._replace(bitmaps=self.bitmaps[:, item_indices], row_offsets=self.row_offsets[:, item_indices])

    def find_window_bounds(self, request_seconds: Int[Array, "..."], windows: tuple[int, ...]) -> Int[Array, "... W"]:
        """Returns the first period of each window, followed by the first period that has not ended at the request.

        Args:
            request_seconds: The ends of the windows. Times after the last training event are clipped to it.
            windows: Window lengths in days.
        """
        window_ends = jnp.minimum(request_seconds, self.period_ends[-1] + 1)[..., None]
        bound_seconds = window_ends - self.seconds_per_day * jnp.array([*windows, 0])
        search = partial(jnp.searchsorted, self.period_ends)
        return jax.lax.platform_dependent(  # a binary search gathers scalars
            bound_seconds, tpu=partial(search, method="compare_all"), default=partial(search, method="scan_unrolled")
        )

    def compute_log_counts(
        self, bounds: Int[Array, "N W"], item_indices: Int[Array, "... K"]
    ) -> list[Float[Array, "N K"]]:
        """Returns log(1 + count) for each window, and then for all time before the request.

        Args:
            bounds: The result of `find_window_bounds`.
            item_indices: K shared items, or K items for each row of `bounds`.
        """
        if item_indices.ndim == 1 and len(bounds) > _GROUPS_PER_ITERATION:  # an expansion serves many queries
            counts = jax.lax.platform_dependent(
                bounds, item_indices, tpu=self.count_events_by_expansion, default=self.count_events_by_gather
            )
        else:
            counts = self.count_events_by_gather(bounds, item_indices)
        *start_counts, end_counts = counts
        start_counts.append(self.cumulative_counts[self.row_offsets[0, item_indices]])
        return [jnp.log(1.0 + (end_counts - counts)) for counts in start_counts]

    def count_events_by_gather(
        self, bounds: Int[Array, "N W"], item_indices: Int[Array, "... K"]
    ) -> list[Int[Array, "N K"]]:
        """Returns the entry of `cumulative_counts` that precedes each column of `bounds`, for each item."""

        def gather_words(table: Array, word_indices: Int[Array, " N"]) -> Array:
            if item_indices.ndim == 1:
                return table[:, item_indices][word_indices]
            return table[word_indices[:, None], item_indices]

        def count_events_before(periods: Int[Array, " N"]) -> Int[Array, "N K"]:
            word_indices, masks = periods // _WORD_BITS, _create_low_bit_masks(periods % _WORD_BITS)
            row_counts = jax.lax.population_count(gather_words(self.bitmaps, word_indices) & masks[:, None])
            rows = gather_words(self.row_offsets, word_indices) + row_counts.astype(jnp.int32)
            return self.cumulative_counts.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)

        return list(map(count_events_before, bounds.T))

    def count_events_by_expansion(
        self, bounds: Int[Array, "N W"], item_indices: Int[Array, " K"]
    ) -> list[Int[Array, "N K"]]:
        """Equals `count_events_by_gather`, but gathers no scalar for a query and an item, which is slow on a TPU.

        It expands each item's rows to a count for every period. A query then reads one period of all items at once.
        """
        period_count = len(self.bitmaps) * _WORD_BITS
        padded_counts = jnp.pad(self.cumulative_counts, (0, period_count))
        masks = _create_low_bit_masks(jnp.arange(_WORD_BITS))

        def count_item_events(item_index: Int[Array, ""]) -> Int[Array, "W N"]:
            words, row_offsets = self.bitmaps[:, item_index, None], self.row_offsets[:, item_index, None]
            rows = jnp.ravel(row_offsets + jax.lax.population_count(words & masks).astype(jnp.int32))
            item_counts = jax.lax.dynamic_slice_in_dim(padded_counts, rows[0], period_count)
            return _gather_by_shifting(item_counts, rows - rows[0])[bounds.T]

        chunk_size = compute_chunk_size(len(item_indices), _MAX_EXPANDED_COUNTS // period_count)
        return list(jnp.moveaxis(jax.lax.map(count_item_events, item_indices, batch_size=chunk_size), 0, -1))

    def add_log_counts(
        self,
        scores: Float[Array, "N K"],
        bounds: Int[Array, "N W"],
        weights: Float[Array, "N W"],
        item_indices: Int[Array, "... K"],
    ) -> Float[Array, "N K"]:
        """Returns `scores` plus each query's weighted sum of `compute_log_counts`."""
        windows = zip(weights.T, self.compute_log_counts(bounds, item_indices), strict=True)
        return scores + sum(window_weights[:, None] * log_counts for window_weights, log_counts in windows)

    def add_grouped_log_counts(
        self,
        scores: Float[Array, "N K"],
        bounds: Int[Array, "N W"],
        weights: Float[Array, "N W"],
        item_indices: Int[Array, " K"],
    ) -> Float[Array, "N K"]:
        """Equals `add_log_counts`, but looks the counts up once for each run of queries with equal `bounds`.

        It is not differentiable, because the number of iterations depends on `bounds`. A single row of `bounds`
        applies to all queries.
        """
        group_indices = jnp.cumsum((bounds != jnp.roll(bounds, 1, axis=0)).any(axis=1))
        group_indices -= group_indices[0]
        group_count = 1 if bounds.shape[0] == 1 else _GROUPS_PER_ITERATION

        def add_groups(iteration: Array, transposed_scores: Float[Array, "K N"]) -> Float[Array, "K N"]:
            is_member = group_indices == iteration * group_count + jnp.arange(group_count)[:, None]
            log_counts = jnp.concatenate(self.compute_log_counts(bounds[is_member.argmax(axis=1)], item_indices))
            member_weights = jnp.concatenate([is_member * window_weights for window_weights in weights.T])
            return transposed_scores + jnp.einsum("mk,mn->kn", log_counts, member_weights, precision="highest")

        return jax.lax.fori_loop(0, group_indices[-1] // group_count + 1, add_groups, scores.T).T


def _gather_by_shifting(values: Int[Array, " C"], indices: Int[Array, " C"]) -> Int[Array, " C"]:
    """Returns `values[indices]` in log2(C) vector operations. `indices` must start at 0, and rise in steps of 0 or 1.

    Entry c is `values[c - shifts[c]]`, and each pass applies one bit of `shifts`, from the highest. If bit b of
    `shifts[c]` is set, then `shifts[c - 2**b]` has the same higher bits, so that entry has had the same passes.
    """
    shifts = jnp.arange(len(values)) - indices
    for bit in reversed(range((len(values) - 1).bit_length())):
        values = jnp.where(shifts & (1 << bit), jnp.roll(values, 1 << bit), values)
    return values


def _create_low_bit_masks(bit_counts: Int[Array, " N"]) -> UInt32[Array, " N"]:
    """Returns `2**bit_counts - 1`."""
    return (jnp.uint32(1) << bit_counts.astype(jnp.uint32)) - 1
