"""The metrics of a run, each at each of its cutoffs, and the validation of custom ones."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxrec.common.errors import JaxrecError
from jaxrec.evaluation.list_metrics import LIST_METRICS
from jaxrec.evaluation.metrics import ACCURACY_METRICS, Metric, RankingOutput

BUILT_IN_METRICS: dict[str, Metric] = {**ACCURACY_METRICS, **LIST_METRICS}
_NAME_PATTERN = "[a-z][a-z0-9_]*"
_RANGE_TOLERANCE = 1e-6  # for float rounding


@dataclass(frozen=True)
class MetricAtCutoff:
    """A metric at one value of K."""

    metric: Metric
    cutoff: int

    @property
    def key(self) -> str:
        """The key in results, such as `ndcg@10`."""
        return f"{self.metric.name}@{self.cutoff}"

    @property
    def is_custom(self) -> bool:
        return self.metric.name not in BUILT_IN_METRICS

    @property
    def is_stored(self) -> bool:
        """Whether the rank table stores its values, because a report cannot recompute them from the ranks."""
        return self.metric.name not in ACCURACY_METRICS

    def compute_values(self, ranking: RankingOutput) -> Float[np.ndarray, " B"]:
        """Returns the metric's value for each example of `ranking`.

        Raises:
            JaxrecError: If the result has another shape, or a value is infinite or outside `value_range`.
        """
        values = np.asarray(self.metric.compute_values(ranking), np.float64)
        method_name, example_count = f"{type(self.metric).__name__}.compute_values", len(ranking.histories)
        if values.shape != (example_count,):
            raise JaxrecError(
                f"{method_name} returned the shape {values.shape} for {example_count} examples with "
                f"{len(ranking.ranks)} targets. Return one value for each example. ranking.average_by_basket(values) "
                "converts one value for each target."
            )
        if np.isinf(values).any():
            raise JaxrecError(
                f"{method_name} returned an infinite value. A miss has an infinite rank: clip it to ranking.cutoff, "
                "or return NaN to exclude the example."
            )
        low, high = self.metric.value_range
        is_outside = (values < low - _RANGE_TOLERANCE) | (values > high + _RANGE_TOLERANCE)
        if is_outside.any():
            raise JaxrecError(f"{method_name} returned {values[is_outside][0]}, outside value_range=({low}, {high}).")
        return values


def list_metrics(custom_metrics: Sequence[Metric] = ()) -> list[MetricAtCutoff]:
    """Returns the built-in metrics and `custom_metrics`, each at each of its cutoffs.

    Raises:
        JaxrecError: If a custom metric has an invalid attribute, or the name of another metric.
    """
    metrics = dict(BUILT_IN_METRICS)
    for metric in custom_metrics:
        _validate_metric(metric)
        if metric.name in metrics or metric.name == "coverage":
            raise JaxrecError(f"{type(metric).__name__}.name is {metric.name!r}, which another metric has. Change it.")
        metrics[metric.name] = metric
    return [MetricAtCutoff(metric, cutoff) for metric in metrics.values() for cutoff in dict.fromkeys(metric.cutoffs)]


def find_metric(metrics: Sequence[MetricAtCutoff], key: str) -> MetricAtCutoff | None:
    """Returns the metric that `key` names, at any positive cutoff, or None if `key` names none of `metrics`."""
    if match := re.fullmatch(f"({_NAME_PATTERN})@([1-9][0-9]*)", key):
        for candidate in metrics:
            if candidate.metric.name == match[1]:
                return MetricAtCutoff(candidate.metric, int(match[2]))
    return None


def _validate_metric(metric: Metric) -> None:
    class_name, cutoffs, value_range = type(metric).__name__, metric.cutoffs, metric.value_range
    if type(metric).compute_values is Metric.compute_values:
        raise JaxrecError(f"{class_name} must implement compute_values(self, ranking).")
    if not isinstance(metric.name, str) or not re.fullmatch(_NAME_PATTERN, metric.name):
        raise JaxrecError(
            f"{class_name}.name must be lowercase letters, digits and underscores, with no cutoff, not {metric.name!r}."
        )
    if not (isinstance(cutoffs, tuple | list) and cutoffs and all(type(k) is int and k > 0 for k in cutoffs)):
        raise JaxrecError(f"{class_name}.cutoffs must be a tuple of positive integers, such as (10,), not {cutoffs!r}.")
    if not (isinstance(value_range, tuple | list) and len(value_range) == 2 and value_range[0] < value_range[1]):
        raise JaxrecError(f"{class_name}.value_range must be a (low, high) tuple with low < high, not {value_range!r}.")
