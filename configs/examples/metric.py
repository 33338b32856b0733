"""Two custom metrics: one on ranks, which also selects the checkpoint, and one on top-K lists.

jaxrec --config configs/examples/metric.py --workdir runs/metric
"""

from dataclasses import dataclass

import numpy as np

import jaxrec


@dataclass(frozen=True)
class RankBiasedPrecision(jaxrec.Metric):
    """(1 - p) * p ** (rank - 1) for a target within the cutoff, averaged over the targets of a basket."""

    name = "rbp"
    cutoffs = (10, 20)
    value_range = (0.0, 1.0)

    persistence: float = jaxrec.define_field(0.8, "The probability p that a user reads the next item.", gt=0, lt=1)

    def compute_values(self, ranking: jaxrec.RankingOutput) -> np.ndarray:
        gains = (1 - self.persistence) * self.persistence ** (ranking.ranks - 1)  # a miss has an infinite rank
        return ranking.average_by_basket(np.where(ranking.ranks <= ranking.cutoff, gains, 0.0))


@dataclass(frozen=True)
class HeadShare(jaxrec.Metric):
    """The fraction of a list that consists of the most popular items. Its key in results is `head_share@10`."""

    needs_top_k = True
    higher_is_better = False
    value_range = (0.0, 1.0)

    head_fraction: float = jaxrec.define_field(0.2, "The fraction of the trained items in the head.", gt=0, lt=1)

    def compute_values(self, ranking: jaxrec.RankingOutput) -> np.ndarray:
        counts = ranking.training_counts  # by item index
        is_head = counts > np.quantile(counts[counts > 0], 1 - self.head_fraction)
        return ranking.average_over_lists(is_head)  # the mean of is_head[ranking.top_item_indices], without padding


def get_config(recipe="sasrec_softmax"):
    config = jaxrec.get_config(f"demo:{recipe}").with_components(RankBiasedPrecision(), HeadShare())
    return config.override({"train.selection_metric": "rbp@10"})
