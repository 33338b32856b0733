"""Converts timestamps to the integer time features of a batch. A "day" is one time unit, which depends on the data."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Int

from jaxrec.data.sequences import EventSequences

# Durations in microseconds.
SECOND_US = 1_000_000
UNIT_LENGTHS_US = {"second": SECOND_US, "minute": 60 * SECOND_US, "hour": 3600 * SECOND_US, "day": 86400 * SECOND_US}
DAY_US = UNIT_LENGTHS_US["day"]

MAX_ABSOLUTE_SECONDS = 2**30 - 1  # 34 years; the difference of two encoded seconds fits in int32
_MAX_ABSOLUTE_DAYS = 2**29  # the difference of two encoded days fits in int32
_MIN_SPAN_IN_UNITS = 100  # with fewer units, time intervals and contrastive windows have too little resolution


@dataclass(frozen=True)
class TimeEncoder:
    """The time unit and the training days of a run."""

    unit_us: int  # the length of a day, in microseconds
    trained_days: Int[np.ndarray, " C"]  # the days that have a training event, sorted, in units since 1970

    @classmethod
    def fit(cls, train: EventSequences, unit: str) -> Self:
        """Creates the encoder of the training sequences. `unit` is a key of `UNIT_LENGTHS_US`, or `auto`."""
        timestamps_us = train.timestamps_us[train.get_flat_indices()[1]]
        unit_us = _select_unit(timestamps_us) if unit == "auto" else UNIT_LENGTHS_US[unit]
        return cls(unit_us, np.unique(timestamps_us // unit_us))

    @property
    def unit_name(self) -> str:
        """The key of `unit_us` in `UNIT_LENGTHS_US`."""
        return next(name for name, unit_us in UNIT_LENGTHS_US.items() if unit_us == self.unit_us)

    @property
    def origin_seconds(self) -> int:
        """The start of the median training day, in seconds since 1970."""
        return int(self.trained_days[len(self.trained_days) // 2]) * self.unit_us // SECOND_US

    def encode_days(self, timestamps_us: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
        """Returns day numbers, where the first training day is 1."""
        days = timestamps_us // self.unit_us - self.trained_days[0] + 1
        return np.clip(days, -_MAX_ABSOLUTE_DAYS, _MAX_ABSOLUTE_DAYS).astype(np.int32)

    def encode_seconds(self, timestamps_us: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
        """Returns seconds since `origin_seconds`."""
        seconds = timestamps_us // SECOND_US - self.origin_seconds
        return np.clip(seconds, -MAX_ABSOLUTE_SECONDS, MAX_ABSOLUTE_SECONDS).astype(np.int32)

    def encode_calendar(self, timestamps_us: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
        """Returns indices, from 1, into `trained_days`. Any other day maps to the preceding training day, or to 1."""
        return np.searchsorted(self.trained_days, timestamps_us // self.unit_us, side="right").clip(1).astype(np.int32)


def _select_unit(timestamps_us: Int[np.ndarray, " E"]) -> int:
    """Returns the longest unit of which the data spans `_MIN_SPAN_IN_UNITS`, or that is its timestamps' resolution."""
    # Quantiles are used so that a few placeholder dates cannot extend the span.
    start_us, end_us = np.quantile(timestamps_us, [0.01, 0.99])
    for unit_us in sorted(UNIT_LENGTHS_US.values(), reverse=True):
        if end_us - start_us >= _MIN_SPAN_IN_UNITS * unit_us:
            return unit_us
        if not ((timestamps_us - timestamps_us[0]) % unit_us).any():
            return unit_us
    return SECOND_US
