"""Computes the numbers in a table: means over seeds, and paired tests over users."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrec.evaluation.metrics import BasketRanks
from jaxrec.reporting.finished_runs import is_rank_metric
from jaxrec.reporting.grouping import ComparisonGroup, SeedGroup
from jaxrec.reporting.results import PROTOCOLS, format_protocol_title
from jaxrec.reporting.significance import compute_bootstrap_interval, compute_corrected_p_values

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class MetricComparison:
    """One metric under one protocol: one column of a table. A row with no value is NaN, and is not compared.

    Attributes:
        protocol: One of `PROTOCOLS`, or `full_warm` or `full_cold` for a subset of the targets.
        protocol_title: The protocol's name in headers.
        metric: A name such as `ndcg@10`.
        means: Each row's mean over seeds.
        standard_deviations: Each row's standard deviation over seeds, which is NaN with one seed.
        p_values: Each row's corrected p-value against the best row, which is NaN for that row.
        best_index: The best row, or None if no row has a value.
        runner_up_index: The second best row, or None if fewer than two rows have a value.
        difference_interval: A 95% interval for the best row's mean minus the runner-up's.
    """

    protocol: str
    protocol_title: str
    metric: str
    means: Float[np.ndarray, " rows"]
    standard_deviations: Float[np.ndarray, " rows"]
    p_values: Float[np.ndarray, " rows"]
    best_index: int | None
    runner_up_index: int | None
    difference_interval: tuple[float, float] | None

    @property
    def is_best_significant(self) -> bool:
        """Whether the best row differs significantly from every other row that has a value."""
        p_values = self.p_values[~np.isnan(self.p_values)]
        return len(p_values) > 0 and bool((p_values < SIGNIFICANCE_LEVEL).all())

    @property
    def relative_gain(self) -> float | None:
        """(best - runner-up) / |runner-up|, which is negative if lower is better. None if it is undefined."""
        if self.best_index is None or self.runner_up_index is None or not self.means[self.runner_up_index]:
            return None
        best, runner_up = self.means[self.best_index], self.means[self.runner_up_index]
        return float(np.sign(runner_up) * (best / runner_up - 1))


def compare_rows(group: ComparisonGroup, metrics: Sequence[str]) -> list[MetricComparison]:
    """Returns a column for each metric under `full`, and under each other protocol for which some row has a value.

    If a run read item features, further columns show the warm and the cold targets apart.
    """
    negative_count = group.first_run.metrics["test"]["protocol"]["negatives"]
    user_indices = group.first_run.test_baskets["user"].rle_id().to_numpy()
    columns = []
    for protocol in PROTOCOLS:
        title = format_protocol_title(protocol, negative_count)
        for metric in metrics:
            compute_values = partial(SeedGroup.compute_values, protocol=protocol, metric=metric)
            columns.append(_compare_metric(group, protocol, title, metric, compute_values, user_indices))
    if group.has_item_features:
        columns += _compare_warm_and_cold_targets(group, list(filter(is_rank_metric, metrics)))
    return [column for column in columns if column.protocol == "full" or column.best_index is not None]


def _compare_warm_and_cold_targets(group: ComparisonGroup, metrics: Sequence[str]) -> Iterator[MetricComparison]:
    rank_table = group.first_run.test_rank_table
    is_cold = (rank_table["target_count"] == 0).to_numpy()
    if is_cold.all() or not is_cold.any():
        return
    for name, mask in {"warm": ~is_cold, "cold": is_cold}.items():
        baskets = rank_table.filter(mask).unique("basket", maintain_order=True)
        user_indices = baskets["user"].rle_id().to_numpy()
        for metric in metrics:
            compute_values = partial(_compute_slice_values, metric=metric, mask=mask)
            yield _compare_metric(group, f"full_{name}", f"{name} targets", metric, compute_values, user_indices)


def _compute_slice_values(
    row: SeedGroup, metric: str, mask: Bool[np.ndarray, " N"]
) -> Float[np.ndarray, "seeds B"] | None:
    if row.compute_values("full", metric) is None:
        return None
    ranks = [BasketRanks.from_table(run.test_rank_table, "full").select_targets(mask) for run in row.runs]
    return np.stack([run_ranks.compute_values(metric) for run_ranks in ranks])


def _compare_metric(
    group: ComparisonGroup,
    protocol: str,
    protocol_title: str,
    metric: str,
    compute_values: Callable[[SeedGroup], Float[np.ndarray, "seeds B"] | None],
    user_indices: Int[np.ndarray, " B"],
) -> MetricComparison:
    means, standard_deviations, p_values = np.full((3, len(group.rows)), np.nan)
    basket_values = {}  # averaged over seeds, by row index
    for row_index, row in enumerate(group.rows):
        if (values := compute_values(row)) is None:
            continue
        seed_means = np.nanmean(values, axis=1)
        means[row_index], basket_values[row_index] = seed_means.mean(), values.mean(axis=0)
        if len(seed_means) > 1:
            standard_deviations[row_index] = seed_means.std(ddof=1)

    ranked_indices = sorted(basket_values, key=lambda index: means[index], reverse=_is_higher_better(group, metric))
    difference_interval = None
    if len(ranked_indices) > 1:
        user_values = _sum_by_user(np.stack([basket_values[index] for index in ranked_indices]), user_indices)
        p_values[ranked_indices[1:]] = compute_corrected_p_values(user_values)[0, 1:]
        if user_values.size:
            difference_interval = compute_bootstrap_interval(user_values[0] - user_values[1])
    return MetricComparison(
        protocol=protocol,
        protocol_title=protocol_title,
        metric=metric,
        means=means,
        standard_deviations=standard_deviations,
        p_values=p_values,
        best_index=ranked_indices[0] if ranked_indices else None,
        runner_up_index=ranked_indices[1] if len(ranked_indices) > 1 else None,
        difference_interval=difference_interval,
    )


def _is_higher_better(group: ComparisonGroup, metric: str) -> bool:
    if is_rank_metric(metric):
        return True
    return all(run.stored_metrics[metric]["higher_is_better"] for run in group.runs if metric in run.stored_metrics)


def _sum_by_user(
    basket_values: Float[np.ndarray, "rows B"], user_indices: Int[np.ndarray, " B"]
) -> Float[np.ndarray, "rows U"]:
    """Returns each user's sum over baskets times user_count / basket_count, whose mean is the mean over baskets.

    A user with several baskets is thus one sample in a test. Baskets that are NaN in any row are omitted.
    """
    is_complete = ~np.isnan(basket_values).any(axis=0)
    if not is_complete.any():
        return basket_values[:, :0]
    unique_users, user_indices = np.unique(user_indices[is_complete], return_inverse=True)
    sums = np.stack([np.bincount(user_indices, values[is_complete]) for values in basket_values])
    return sums * len(unique_users) / len(user_indices)
