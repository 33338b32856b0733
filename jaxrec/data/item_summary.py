"""Per-item statistics of a history of any length, in arrays of a fixed size."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxrec.data.indexing import argsort_lexicographically
from jaxrec.data.packing import ItemSummary, PackingPlan
from jaxrec.data.sequences import EventSequences
from jaxrec.data.time_encoding import DAY_US, SECOND_US, TimeEncoder

_CARRY_FACTOR = 2  # a prefix passes this many times `max_item_count` items on to the next longer prefix
_SECONDS_PER_DAY = DAY_US // SECOND_US


@dataclass(frozen=True)
class EventWeighting:
    """Defines the F weighted counts of an `ItemSummary`.

    Attributes:
        max_item_count: The number M of items in a summary: those with the largest first weighted count.
    """

    max_item_count: int

    # Whether the summary is of the whole history, and the model reads no other event than the last one. Otherwise it
    # is of the events before the last `data.max_len`.
    covers_whole_history: ClassVar[bool] = False

    def compute_log_weights(self, age_seconds: Any, basket_ages: Any, basket_counts: Any) -> Float[Any, "... F"]:
        """Returns the logarithms of events' weights. The arguments are all NumPy arrays or all JAX arrays.

        Args:
            age_seconds: The time from each event to the last event of its history.
            basket_ages: The number of baskets after each event's basket.
            basket_counts: The number of baskets in each event's history.
        """
        raise NotImplementedError

    def create_empty_summary(self, row_count: int) -> ItemSummary:
        """Returns a summary that has only padding."""
        shape, column_count = (row_count, self.max_item_count), self.compute_log_weights(*np.ones((3, 1), int)).size
        items, seconds, baskets = np.zeros((3, *shape), np.int32)
        return ItemSummary(items, seconds, baskets, np.zeros((*shape, column_count), np.float32))


@dataclass(frozen=True)
class ExponentialDecay(EventWeighting):
    """Weights that halve with time and with later baskets.

    Attributes:
        half_lives: For each of the F counts, a half-life in days of 24 hours and one in baskets, or infinity.
    """

    half_lives: tuple[tuple[float, float], ...]

    def compute_log_weights(self, age_seconds: Any, basket_ages: Any, basket_counts: Any) -> Float[Any, "... F"]:
        day_rates, basket_rates = -np.log(2) / np.array(self.half_lives).T
        return age_seconds[..., None] * (day_rates / _SECONDS_PER_DAY) + basket_ages[..., None] * basket_rates


class _Entries(NamedTuple):
    """Each entry stands for one or more events of one item in one prefix."""

    prefix_indices: Int[np.ndarray, " N"]
    event_indices: Int[np.ndarray, " N"]  # of the last of the events
    counts: Float[np.ndarray, "N F"]  # the events' total weight, divided by the weight of the last one

    def select(self, selection: np.ndarray) -> Self:
        return type(self)(*(values[selection] for values in self))


def summarize_prefixes(
    prefixes: EventSequences, plan: PackingPlan, weighting: EventWeighting, time_encoder: TimeEncoder
) -> ItemSummary:
    """Summarizes each non-empty prefix of a history in its row of `plan`, which no other non-empty prefix may share.

    If several prefixes have one start offset, as the training windows of a user do, each extends the summary of the
    next shorter one, so the cost is linear in the length of the history. An item's counts then restart if it was
    outside the top `_CARRY_FACTOR * max_item_count` of a shorter prefix.

    Args:
        prefixes: Slices of a result of `sort_baskets`, which start where their histories do.
        plan: Has a row for each prefix.
        weighting: Defines the counts and the number of items.
        time_encoder: Converts timestamps to seconds.
    """
    assert prefixes.basket_numbers is not None
    order = np.lexsort([prefixes.end_offsets, prefixes.start_offsets])
    order = order[prefixes.lengths[order] > 0]
    prefixes, row_indices = prefixes[order], plan.row_indices[order]
    depths = np.arange(len(prefixes)) - np.searchsorted(prefixes.start_offsets, prefixes.start_offsets)
    has_successor = np.append(depths[1:] > 0, False)
    increments = replace(
        prefixes, start_offsets=np.where(depths > 0, np.roll(prefixes.end_offsets, 1), prefixes.start_offsets)
    )

    items, seconds, baskets, counts = summary = weighting.create_empty_summary(math.prod(plan.shape[:-1]))
    column_count = counts.shape[-1]
    carried = _Entries(np.empty(0, int), np.empty(0, int), np.empty((0, column_count)))
    prefix_indices = np.flatnonzero(depths == 0)
    while len(prefix_indices):
        sequence_indices, event_indices = increments[prefix_indices].get_flat_indices()
        added = _Entries(prefix_indices[sequence_indices], event_indices, np.ones((len(event_indices), column_count)))
        entries = _merge_entries(_Entries(*map(np.concatenate, zip(carried, added, strict=True))), prefixes, weighting)
        ranks = np.arange(len(entries.counts)) - np.searchsorted(entries.prefix_indices, entries.prefix_indices)

        top = entries.select(ranks < weighting.max_item_count)
        cells = row_indices[top.prefix_indices], ranks[ranks < weighting.max_item_count]
        items[cells], counts[cells] = prefixes.item_indices[top.event_indices], top.counts
        seconds[cells] = time_encoder.encode_seconds(prefixes.timestamps_us[top.event_indices])
        baskets[cells] = prefixes.basket_numbers[top.event_indices]  # type: ignore[index]

        is_carried = has_successor[entries.prefix_indices] & (ranks < _CARRY_FACTOR * weighting.max_item_count)
        carried = entries._replace(prefix_indices=entries.prefix_indices + 1).select(is_carried)
        prefix_indices = prefix_indices[has_successor[prefix_indices]] + 1
    return ItemSummary(*(values.reshape(*plan.shape[:-1], *values.shape[1:]) for values in summary))


def _merge_entries(entries: _Entries, prefixes: EventSequences, weighting: EventWeighting) -> _Entries:
    """Returns one entry for each prefix and item, sorted by prefix and then by descending first weighted count.

    The entries of one prefix and item must be in the order of their events.
    """
    assert prefixes.basket_numbers is not None
    keys = entries.prefix_indices * 2**31 + prefixes.item_indices[entries.event_indices]
    order = argsort_lexicographically(keys)
    entries, group_starts = entries.select(order), np.flatnonzero(np.diff(keys[order], prepend=-1))
    group_sizes = np.diff(group_starts, append=len(keys))

    last_events = prefixes.end_offsets[entries.prefix_indices] - 1
    basket_counts = prefixes.basket_numbers[last_events]
    log_weights = weighting.compute_log_weights(
        (prefixes.timestamps_us[last_events] - prefixes.timestamps_us[entries.event_indices]) // SECOND_US,
        basket_counts - prefixes.basket_numbers[entries.event_indices],
        basket_counts,
    )
    last_indices = group_starts + group_sizes - 1
    relative_weights = np.exp(log_weights - np.repeat(log_weights[last_indices], group_sizes, axis=0))
    counts = np.add.reduceat(entries.counts * relative_weights, group_starts)
    merged = entries.select(last_indices)._replace(counts=counts)
    return merged.select(np.lexsort([-np.log(counts[:, 0]) - log_weights[last_indices, 0], merged.prefix_indices]))
