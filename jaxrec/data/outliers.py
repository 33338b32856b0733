"""Detects isolated timestamps far from the rest of a log, such as placeholder dates and typing errors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from jaxrec.data.time_encoding import DAY_US

_MIN_EVENT_COUNT = 100
_MIN_REFERENCE_COUNT = 100
_PLACEHOLDER_GAP = 365 * DAY_US
# A gap that is long relative to the log's span, and its required ratio to the longest reference gap.
_MIN_LONG_GAP = 7 * DAY_US
_SUFFICIENT_TRAILING_GAP = 28 * DAY_US
_LONG_GAP_RATIO = 5
# After the log, a shorter gap suffices at a higher ratio.
_MIN_GAP = 2 * DAY_US
_SHORT_GAP_RATIO = 10
_MAX_RESUMED_RATE_RATIO = 10


@dataclass(frozen=True)
class _Gap:
    """A gap between consecutive timestamps near one end of a log. Times are in microseconds."""

    inner_time: int  # the timestamp on the side of the log's bulk
    duration: int
    ratio: float  # of `duration` to the longest reference gap
    has_few_outer_events: bool
    outer_rate_ratio: float  # of the event rate beyond the gap to the rate before it


def find_time_outliers(timestamps_us: Int[np.ndarray, " E"]) -> Bool[np.ndarray, " E"]:
    """Marks the earliest or latest events, at most 1% each, that an atypical gap separates from all others.

    A gap is compared with the reference gaps, which are those between the adjacent tenth of the distinct times, and
    with the span of the log without its first and last 1%. The criteria are more sensitive after the log, where an
    outlier moves the end of training and empties the recent item counts. Real logs often begin with a few early events.

    Args:
        timestamps_us: Each event's time in microseconds, in any order.

    Returns:
        A mask of the outliers. It is all False for fewer than 100 events.
    """
    if len(timestamps_us) < _MIN_EVENT_COUNT:
        return np.zeros(len(timestamps_us), bool)
    ascending = np.sort(timestamps_us)
    tail_count = max(3, len(ascending) // 100)
    span = int(ascending[-1 - tail_count] - ascending[tail_count])

    trailing_gaps = _iterate_tail_gaps(ascending, tail_count)
    latest = next((gap.inner_time for gap in trailing_gaps if _isolates_late_events(gap, span)), ascending[-1])
    leading_gaps = _iterate_tail_gaps(-ascending[::-1], tail_count)
    earliest = next((-gap.inner_time for gap in leading_gaps if _isolates_early_events(gap, span)), ascending[0])
    return (timestamps_us < earliest) | (timestamps_us > latest)


def _isolates_early_events(gap: _Gap, span: int) -> bool:
    is_long = gap.duration > max(_MIN_LONG_GAP, span // 4) and gap.ratio > _LONG_GAP_RATIO
    return is_long and (gap.has_few_outer_events or gap.duration > max(span, _PLACEHOLDER_GAP))


def _isolates_late_events(gap: _Gap, span: int) -> bool:
    is_long = gap.duration > max(_MIN_LONG_GAP, min(span // 4, _SUFFICIENT_TRAILING_GAP))
    if gap.ratio <= (_LONG_GAP_RATIO if is_long else _SHORT_GAP_RATIO):
        return False
    # Many events at a similar rate, after a gap shorter than the log itself, are a log that resumed.
    has_similar_rate = 1 / _MAX_RESUMED_RATE_RATIO <= gap.outer_rate_ratio <= _MAX_RESUMED_RATE_RATIO
    return gap.has_few_outer_events or gap.duration > span or not has_similar_rate


def _iterate_tail_gaps(ascending: Int[np.ndarray, " E"], tail_count: int) -> Iterator[_Gap]:
    """Yields those of the last `tail_count` gaps that exceed `_MIN_GAP`, earliest first."""
    gaps = np.diff(ascending)
    tail_start = len(gaps) - tail_count
    for index in tail_start + np.flatnonzero(gaps[tail_start:] > _MIN_GAP):
        reference_indices = tail_count + np.flatnonzero(gaps[tail_count:index])
        reference_indices = reference_indices[-max(_MIN_REFERENCE_COUNT, len(reference_indices) // 10) :]
        if not len(reference_indices):
            continue
        reference_gaps = gaps[reference_indices]
        inner_rate = (index - reference_indices[0]) / reference_gaps.sum()
        outer_count = len(gaps) - index
        # One median gap is added so that events with equal times, as in a log of dates, have a finite rate.
        outer_rate = outer_count / (ascending[-1] - ascending[index + 1] + np.median(reference_gaps))
        yield _Gap(
            inner_time=int(ascending[index]),
            duration=int(gaps[index]),
            ratio=float(gaps[index] / reference_gaps.max()),
            has_few_outer_events=bool(outer_count <= max(10, tail_count // 100)),
            outer_rate_ratio=float(outer_rate / inner_rate),
        )
