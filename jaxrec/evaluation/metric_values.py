"""Computes the per-example values of metrics from a split's ranks and top-K lists."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrec.data.catalog import ItemCatalog
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.evaluation.metric_set import MetricAtCutoff
from jaxrec.evaluation.metrics import GAINS, RankingOutput
from jaxrec.evaluation.records import MetricMeans


class TopKLists(NamedTuple):
    """The top-K lists of some or all baskets of a split, under the `full` protocol."""

    basket_indices: Int[np.ndarray, " L"]  # in ascending order
    item_indices: Int[np.ndarray, "L K"]  # best first, padded with 0


class MetricValues(NamedTuple):
    """One metric's values under one protocol, for the baskets that have a value."""

    protocol: str
    metric: MetricAtCutoff
    values: Float[np.ndarray, " B"]
    target_indices: Int[np.ndarray, " B"]  # the index in the split of one target of each basket

    def compute_mean(self) -> float | None:
        """Returns the mean over baskets, or None if no basket has a value."""
        return float(self.values.mean()) if len(self.values) else None


@dataclass(frozen=True)
class RankedExamples:
    """A split's examples with one model's ranks, by protocol, and any top-K lists."""

    examples: EvaluationExamples
    ranks: dict[str, Float[np.ndarray, " N"]]
    catalog: ItemCatalog
    lists: TopKLists | None = None

    @cached_property
    def training_counts(self) -> Int[np.ndarray, " V"]:
        """The number of training events by item index, with 0 for the items outside the catalog."""
        cold_item_count = len(self.examples.dataset.item_ids) - self.catalog.item_count
        return np.pad(self.catalog.event_counts, (0, cold_item_count))

    def compute_means(self, metrics: Sequence[MetricAtCutoff]) -> dict[str, MetricMeans]:
        """Returns the mean of each result of `iterate_values` that has one, by protocol and metric key."""
        has_single_targets = self.examples.basket_indices[-1] + 1 == len(self.examples)
        gain_metrics = [metric for metric in metrics if has_single_targets and metric.metric.name in GAINS]
        means = {protocol: _compute_mean_gains(ranks, gain_metrics) for protocol, ranks in self.ranks.items()}
        if other_metrics := [metric for metric in metrics if metric.key not in means["full"]]:
            for result in self.iterate_values(other_metrics):
                if (mean := result.compute_mean()) is not None:
                    means[result.protocol][result.metric.key] = mean
        return means

    def iterate_values(
        self, metrics: Sequence[MetricAtCutoff], mask: Bool[np.ndarray, " N"] | None = None
    ) -> Iterator[MetricValues]:
        """Yields the values of each metric under each protocol that it applies to.

        Args:
            metrics: Those that need top-K lists are skipped if there are none.
            mask: The targets to keep in each basket. Defaults to all.
        """
        mask = np.ones(len(self.examples), bool) if mask is None else mask
        rank_metrics = [metric for metric in metrics if not metric.metric.needs_top_k]
        for protocol in self.ranks:
            yield from self._compute_values(protocol, rank_metrics, mask, lists=None)
        if self.lists is not None:
            list_metrics = [metric for metric in metrics if metric.metric.needs_top_k]
            has_list = np.isin(self.examples.basket_indices, self.lists.basket_indices)
            yield from self._compute_values("full", list_metrics, mask & has_list, self.lists)

    def _compute_values(
        self, protocol: str, metrics: Sequence[MetricAtCutoff], mask: Bool[np.ndarray, " N"], lists: TopKLists | None
    ) -> Iterator[MetricValues]:
        target_indices = np.flatnonzero(mask)
        if not len(target_indices):
            yield from (MetricValues(protocol, metric, np.empty(0), target_indices) for metric in metrics)
            return
        ranking = self._create_ranking_output(protocol, target_indices, lists)
        first_target_indices = target_indices[ranking.start_offsets]
        for metric in metrics:
            top_item_indices = ranking.top_item_indices[:, : metric.cutoff]
            values = metric.compute_values(replace(ranking, cutoff=metric.cutoff, top_item_indices=top_item_indices))
            has_value = ~np.isnan(values)
            yield MetricValues(protocol, metric, values[has_value], first_target_indices[has_value])

    def _create_ranking_output(
        self, protocol: str, target_indices: Int[np.ndarray, " N"], lists: TopKLists | None
    ) -> RankingOutput:
        examples = self.examples
        is_basket_start = np.diff(examples.basket_indices[target_indices], prepend=-1) > 0
        first_target_indices = target_indices[is_basket_start]
        if lists is None:
            top_item_indices = np.zeros((len(first_target_indices), 0), np.int32)
        else:
            row_indices = np.searchsorted(lists.basket_indices, examples.basket_indices[first_target_indices])
            top_item_indices = lists.item_indices[row_indices]
        return RankingOutput(
            protocol=protocol,
            ranks=_make_read_only(self.ranks[protocol][target_indices]),
            basket_indices=_make_read_only(np.cumsum(is_basket_start) - 1),
            cutoff=0,
            target_item_indices=_make_read_only(examples.item_indices[target_indices]),
            histories=examples.histories[first_target_indices],
            training_counts=_make_read_only(self.training_counts),
            item_ids=examples.dataset.item_ids,
            top_item_indices=_make_read_only(top_item_indices),
        )


def _compute_mean_gains(ranks: Float[np.ndarray, " N"], metrics: Sequence[MetricAtCutoff]) -> MetricMeans:
    """Returns the means of accuracy metrics over baskets of one target, from one histogram of the ranks."""
    max_cutoff = max((metric.cutoff for metric in metrics), default=0)
    counts = np.bincount(ranks[ranks <= max_cutoff].astype(np.intp))
    means = {}
    for metric in metrics:
        hit_counts = counts[1 : metric.cutoff + 1]
        gains = GAINS[metric.metric.name](np.arange(1.0, len(hit_counts) + 1))  # type: ignore[operator]
        means[metric.key] = float((hit_counts * gains).sum() / len(ranks))
    return means


def _make_read_only(array: np.ndarray) -> np.ndarray:
    """Returns a read-only view, so that one metric cannot change the input of the next."""
    view = array.view()
    view.flags.writeable = False
    return view
