"""The built-in metrics on top-K lists."""

import math

import numpy as np
from jaxtyping import Float

from jaxrec.evaluation.metrics import Metric, RankingOutput


class Novelty(Metric):
    """The mean self-information of the listed items, in bits: -log2(max(count, 1) / total).

    `count` is an item's number of training events, and `total` is the number of all training events.
    """

    needs_top_k = True
    value_range = (0.0, math.inf)

    def compute_values(self, ranking: RankingOutput) -> Float[np.ndarray, " B"]:
        counts = ranking.training_counts
        return ranking.average_over_lists(np.log2(counts.sum() / np.maximum(counts, 1)))


class AveragePopularity(Metric):
    """The mean number of training events of the listed items."""

    higher_is_better = False
    needs_top_k = True
    value_range = (0.0, math.inf)

    def compute_values(self, ranking: RankingOutput) -> Float[np.ndarray, " B"]:
        return ranking.average_over_lists(ranking.training_counts)


LIST_METRICS = {metric.name: metric for metric in (Novelty(), AveragePopularity())}
