"""The `Metric` interface and the built-in accuracy metrics. Ranks start at 1, and a miss has an infinite rank."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import polars as pl
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

from jaxrec.common.components import Component
from jaxrec.common.fields import FieldScope
from jaxrec.data.sequences import EventSequences

DEFAULT_METRICS = ("hr@10", "ndcg@10")


@dataclass(frozen=True)
class BasketRanks:
    """The ranks of N targets under one protocol, grouped into B baskets. A next-item target is a basket of one.

    Attributes:
        protocol: Under `full`, a basket's targets share one ranking. Under `sampled` and `popular`, each target is
            ranked alone against the negatives.
        ranks: Rank of each target, from 1. A miss is infinite.
        basket_indices: Basket of each target, in ascending order.
    """

    protocol: str
    ranks: Float[np.ndarray, " N"]
    basket_indices: Int[np.ndarray, " N"]

    @classmethod
    def from_table(cls, rank_table: pl.DataFrame, protocol: str) -> Self:
        """Reads one protocol's column of a run's rank table, in which a miss is null."""
        ranks = rank_table[protocol].cast(pl.Float64).fill_null(np.inf).to_numpy()
        return cls(protocol, ranks, rank_table["basket"].to_numpy())

    @cached_property
    def start_offsets(self) -> Int[np.ndarray, " B"]:
        """Index of each basket's first target."""
        return np.flatnonzero(np.diff(self.basket_indices, prepend=-1))

    @property
    def basket_sizes(self) -> Int[np.ndarray, " B"]:
        """Number of targets in each basket."""
        return np.diff(self.start_offsets, append=len(self.ranks))

    def sum_by_basket(self, values: Float[np.ndarray, " N"] | Bool[np.ndarray, " N"]) -> Float[np.ndarray, " B"]:
        """Sums `values`, which has one element for each target, within each basket."""
        return np.add.reduceat(values, self.start_offsets, dtype=np.float64)

    def average_by_basket(self, values: Float[np.ndarray, " N"] | Bool[np.ndarray, " N"]) -> Float[np.ndarray, " B"]:
        """Averages `values`, which has one element for each target, within each basket."""
        return self.sum_by_basket(values) / self.basket_sizes

    def select_targets(self, mask: Bool[np.ndarray, " N"]) -> "BasketRanks":
        """Returns the baskets restricted to the targets in `mask`. A basket with none of them is dropped."""
        return BasketRanks(self.protocol, self.ranks[mask], self.basket_indices[mask])

    def compute_values(self, metric: str) -> Float[np.ndarray, " B"]:
        """Returns each basket's value of `hr`, `recall`, `ndcg` or `mrr` at a cutoff, such as `ndcg@10`."""
        name, cutoff = metric.split("@")
        return ACCURACY_METRICS[name].compute_from_ranks(self, int(cutoff))

    def compute_means(self) -> dict[str, float]:
        """Returns the mean over baskets of each accuracy metric, at each of its cutoffs."""
        return {key: float(self.compute_values(key).mean()) for key in ACCURACY_METRIC_KEYS}


@dataclass(frozen=True)
class RankingOutput(BasketRanks):
    """A model's ranking of B examples with N targets in total, which is the input of `Metric.compute_values`.

    An example is a history and the basket of targets that follows it. If each basket has one target, N equals B.
    Item indices start at 1, and 0 is padding.

    Attributes:
        protocol: `full`, `sampled` or `popular`.
        ranks: Rank of each target, from 1. A miss is infinite.
        basket_indices: Example of each target, in ascending order from 0 to B - 1.
        cutoff: The K at which the metric is computed.
        target_item_indices: Item of each target.
        histories: The events before each example, not truncated to `data.max_len`.
        training_counts: Number of training events of each item, by item index.
        item_ids: The ids in the log. Item index `i` has the id `item_ids[i - 1]`.
        top_item_indices: Each example's top `cutoff` items under `full`, best first, and padded with 0 if there are
            fewer candidates. It has no columns unless the metric sets `needs_top_k`.
    """

    cutoff: int
    target_item_indices: Int[np.ndarray, " N"]
    histories: EventSequences
    training_counts: Int[np.ndarray, " V"]
    item_ids: pl.Series
    top_item_indices: Int[np.ndarray, "B K"]

    def average_over_lists(self, item_values: Float[np.ndarray, " V"]) -> Float[np.ndarray, " B"]:
        """Averages `item_values`, by item index, over each top-K list without its padding. An empty list gives NaN."""
        is_listed = self.top_item_indices > 0
        sums = np.where(is_listed, item_values[self.top_item_indices], 0.0).sum(axis=1)
        lengths = is_listed.sum(axis=1)
        return np.divide(sums, lengths, out=np.full(len(sums), np.nan), where=lengths > 0)


@dataclass(frozen=True)
class Metric(Component):
    """A metric with one value for each evaluation example. Results have its mean under the key `NAME@CUTOFF`.

    Subclass it as a frozen dataclass, implement `compute_values`, and pass an instance to `Config.with_components`.

    Attributes:
        name: Lowercase letters, digits and underscores. Defaults to the class name in snake case.
        cutoffs: The values of K at which the metric is reported.
        higher_is_better: The direction for checkpoint selection, tuning and reports.
        needs_top_k: Whether `compute_values` reads `top_item_indices`. Such a metric has only the `full` protocol.
        value_range: The lowest and the highest possible value, which determine the confidence interval.
    """

    kind: ClassVar[str] = "metric"
    scope: ClassVar[FieldScope] = FieldScope.PROTOCOL

    name: ClassVar[str]
    cutoffs: ClassVar[tuple[int, ...]] = (10,)
    higher_is_better: ClassVar[bool] = True
    needs_top_k: ClassVar[bool] = False
    value_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower().lstrip("_")

    def compute_values(self, ranking: RankingOutput) -> Float[np.ndarray, " B"]:
        """Returns the value of each example at `ranking.cutoff`. NaN excludes an example from the mean."""
        raise NotImplementedError(f"{type(self).__name__} must implement compute_values.")


# The gain of a target at a rank within the cutoff.
GAINS = {
    "hr": np.ones_like,
    "recall": np.ones_like,
    "ndcg": lambda ranks: 1 / np.log2(ranks + 1),
    "mrr": lambda ranks: 1 / ranks,
}


class AccuracyMetric(Metric):
    """A built-in metric that depends only on ranks, so that a report can recompute it at any cutoff.

    Under the sampled protocols, a basket's value is the mean gain of its targets. Each subclass states its value under
    `full`. For a basket of one target, the two are equal.
    """

    cutoffs = (1, 5, 10, 20)
    value_range = (0.0, 1.0)

    def compute_values(self, ranking: RankingOutput) -> Float[np.ndarray, " B"]:
        return self.compute_from_ranks(ranking, ranking.cutoff)

    def compute_from_ranks(self, baskets: BasketRanks, cutoff: int) -> Float[np.ndarray, " B"]:
        """Returns each basket's value at `cutoff`."""
        gains = np.where(baskets.ranks <= cutoff, GAINS[self.name](baskets.ranks), 0.0)  # type: ignore[operator]
        if baskets.protocol == "full":
            return self._combine_gains(baskets, gains, cutoff)
        return baskets.average_by_basket(gains)

    def _combine_gains(self, baskets: BasketRanks, gains: np.ndarray, cutoff: int) -> Float[np.ndarray, " B"]:
        raise NotImplementedError


class HitRate(AccuracyMetric):
    """1 if any target has a rank of at most K, and otherwise 0."""

    name = "hr"

    def _combine_gains(self, baskets: BasketRanks, gains: np.ndarray, cutoff: int) -> Float[np.ndarray, " B"]:
        return np.maximum.reduceat(gains, baskets.start_offsets)


class Recall(AccuracyMetric):
    """The fraction of targets with a rank of at most K."""

    def _combine_gains(self, baskets: BasketRanks, gains: np.ndarray, cutoff: int) -> Float[np.ndarray, " B"]:
        return baskets.average_by_basket(gains)


class NormalizedDiscountedGain(AccuracyMetric):
    """The sum of 1 / log2(rank + 1) over ranks of at most K, divided by that sum for ranks 1 to min(basket size, K)."""

    name = "ndcg"

    def _combine_gains(self, baskets: BasketRanks, gains: np.ndarray, cutoff: int) -> Float[np.ndarray, " B"]:
        ideal_hit_counts = np.minimum(baskets.basket_sizes, cutoff)
        ideal_ranks = np.arange(1, ideal_hit_counts.max() + 1)
        ideal_gains = np.cumsum(1 / np.log2(ideal_ranks + 1))
        return baskets.sum_by_basket(gains) / ideal_gains[ideal_hit_counts - 1]


class ReciprocalRank(AccuracyMetric):
    """1 / rank of the best-ranked target if that rank is at most K, and otherwise 0."""

    name = "mrr"

    def _combine_gains(self, baskets: BasketRanks, gains: np.ndarray, cutoff: int) -> Float[np.ndarray, " B"]:
        return np.maximum.reduceat(gains, baskets.start_offsets)


ACCURACY_METRICS = {
    metric.name: metric for metric in (HitRate(), Recall(), NormalizedDiscountedGain(), ReciprocalRank())
}
ACCURACY_METRIC_KEYS = tuple(f"{name}@{cutoff}" for name in ACCURACY_METRICS for cutoff in AccuracyMetric.cutoffs)


def compute_confidence_interval(
    values: Float[np.ndarray, " B"], user_indices: Int[np.ndarray, " B"], value_range: Sequence[float] = (0.0, 1.0)
) -> list[float] | None:
    """Returns a 95% confidence interval for the mean of `values`, with the standard error clustered by user.

    For a finite range, two users at each bound are added, as in the Agresti-Coull interval, so that a small log with
    no hit does not get an interval of zero width. Otherwise it is Student's t interval.

    Args:
        values: The value of each example.
        user_indices: The user of each example.
        value_range: The lowest and the highest possible value. The interval is clipped to it.

    Returns:
        The lower and upper bound, or None if there is no user, or only one and the range is infinite.
    """
    low, high = value_range
    counts = np.bincount(user_indices)
    sums, counts = np.bincount(user_indices, values)[counts > 0], counts[counts > 0]
    if len(counts) >= 1 and math.isfinite(low) and math.isfinite(high):
        sums, counts = np.append(sums, [low, low, high, high]), np.append(counts, [1, 1, 1, 1])
        critical_value = 1.96
    elif len(counts) >= 2:
        degrees_of_freedom = len(counts) - 1
        critical_value = stdtrit(degrees_of_freedom, 0.975) * math.sqrt(len(counts) / degrees_of_freedom)
    else:
        return None
    mean = sums.sum() / counts.sum()
    margin = critical_value * np.sqrt(np.sum((sums - mean * counts) ** 2)) / counts.sum()
    return [float(max(low, mean - margin)), float(min(high, mean + margin))]
