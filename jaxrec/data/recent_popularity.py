"""Time-decayed popularity, which ranks items for a history with no known item."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from jaxtyping import Float, Int

_TIE_BREAK_WEIGHT = 1e-6


@dataclass(frozen=True)
class RecentPopularity:
    """Training event counts by item and period, sorted by period. C is the number of periods."""

    period_ends: Int[np.ndarray, " C"]  # in TimeEncoder.seconds
    row_offsets: Int[np.ndarray, " C+1"]  # period c has rows row_offsets[c] to row_offsets[c + 1]
    item_indices: Int[np.ndarray, " rows"]
    event_counts: Int[np.ndarray, " rows"]
    item_count: int
    half_life_s: float | None

    @classmethod
    def from_period_counts(cls, period_counts: pl.DataFrame, item_count: int, half_life_s: float | None) -> Self:
        """Indexes the table that `count_by_period` returns."""
        table = period_counts.sort("end")
        runs = table["end"].rle().struct.unnest()
        row_offsets = np.pad(runs["len"].cast(pl.Int64).cum_sum().to_numpy(), (1, 0))
        period_ends = runs["value"].to_numpy().astype(np.int64)
        return cls(
            period_ends, row_offsets, table["item"].to_numpy(), table["count"].to_numpy(), item_count, half_life_s
        )

    def count_ended_periods(self, seconds: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        """Returns the number of periods whose last event is at or before each of `seconds`."""
        return np.searchsorted(self.period_ends, seconds, side="right")

    def iterate_scores(self, period_limits: Int[np.ndarray, " N"]) -> Iterator[Float[np.ndarray, " V"]]:
        """Yields every item's popularity over the first `limit` periods, for each of `period_limits`.

        A period's events have weight 0.5 ** (age / half_life_s), where age is measured from the end of the last
        included period. A term under 1e-6 orders items with no recent event by their undecayed counts.

        Args:
            period_limits: Numbers of periods, in ascending order, so that each row is read once.
        """
        totals, decayed = np.zeros((2, self.item_count + 1))
        start = 0
        for limit in period_limits:
            if limit > start:
                rows = slice(self.row_offsets[start], self.row_offsets[limit])
                item_indices, event_counts = self.item_indices[rows], self.event_counts[rows]
                totals += np.bincount(item_indices, event_counts, len(totals))
                if self.half_life_s is not None:
                    weights = 0.5 ** ((self.period_ends[limit - 1] - self.period_ends[:limit]) / self.half_life_s)
                    row_weights = np.repeat(weights[start:], np.diff(self.row_offsets[start : limit + 1]))
                    decayed *= weights[max(start - 1, 0)]
                    decayed += np.bincount(item_indices, event_counts * row_weights, len(totals))
                start = limit
            scores = totals if self.half_life_s is None else decayed + _TIE_BREAK_WEIGHT * totals / (totals.max() + 1)
            yield scores.astype(np.float32)
