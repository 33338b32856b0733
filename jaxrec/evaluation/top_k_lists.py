"""The top-K lists of a sample of users, for catalog coverage and the metrics on lists."""

from collections.abc import Sequence

import numpy as np

from jaxrec.evaluation.example_blocks import prepare_example_users
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.evaluation.metric_set import MetricAtCutoff
from jaxrec.evaluation.metric_values import TopKLists
from jaxrec.evaluation.ranking import find_padded_lists
from jaxrec.evaluation.records import CoverageResults
from jaxrec.inference.predictor import Predictor

MAX_USER_COUNT = 50_000
_COVERAGE_CUTOFF = 10


def create_top_k_lists(
    predictor: Predictor, examples: EvaluationExamples, metrics: Sequence[MetricAtCutoff]
) -> TopKLists:
    """Returns a list for each basket of a fixed sample of at most `MAX_USER_COUNT` users.

    The lists are long enough for coverage and for each of `metrics`.
    """
    k = max([_COVERAGE_CUTOFF, *(metric.cutoff for metric in metrics if metric.metric.needs_top_k)])
    is_basket_start = np.diff(examples.basket_indices, prepend=-1) > 0
    is_selected = is_basket_start & examples.create_user_sample_mask(examples.user_indices, MAX_USER_COUNT)
    block_lists = []
    for block in examples.split_into_blocks():
        target_indices = block.start + np.flatnonzero(is_selected[block])
        if len(target_indices):
            users = prepare_example_users(predictor, examples, target_indices, examples.config.target_time)
            block_lists.append(find_padded_lists(predictor, predictor.encode_users(users), k))
    return TopKLists(examples.basket_indices[is_selected], np.concatenate(block_lists))


def compute_coverage(lists: TopKLists, examples: EvaluationExamples) -> CoverageResults:
    """Returns the fraction of the catalog that is in the top 10 of at least one of `lists`."""
    listed_item_count = np.count_nonzero(np.unique(lists.item_indices[:, :_COVERAGE_CUTOFF]))
    has_list = np.isin(examples.basket_indices, lists.basket_indices)
    return CoverageResults(
        users=len(np.unique(examples.user_indices[has_list])),
        full={f"coverage@{_COVERAGE_CUTOFF}": int(listed_item_count) / examples.ranked_item_count},
    )
