"""Fits the score offset of cold items on the validation split.

Training never sees an item before its first event, so it cannot learn how likely a cold item is against a trained one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxrec.evaluation.example_blocks import prepare_example_users
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.evaluation.metrics import BasketRanks
from jaxrec.inference.predictor import Predictor

_CUTOFF = 50  # NDCG at a longer cutoff than 10 depends on more targets, so its maximum is less noisy
_PROTECTED_CUTOFF = 10  # an offset must not lower NDCG at this cutoff
_MAX_USER_COUNT = 20_000
_CANDIDATE_COUNT = 65
_SEPARATING_OFFSET = 1024.0  # exceeds any difference between scores, and keeps four of their decimal digits


class _ScoredLists(NamedTuple):
    """For each target, the best items of one group, with a score of -inf for a rank that has none."""

    scores: Float[np.ndarray, "N K"]
    item_indices: Int[np.ndarray, "N K"]


def fit_cold_offset(create_predictor: Callable[[float], Predictor], examples: EvaluationExamples) -> float:
    """Returns the offset with the best full NDCG@50, or 0 unless that beats 0 by a standard error.

    Offsets that lower NDCG@10 are not considered.

    Args:
        create_predictor: Returns the trained model's predictor with a given offset.
        examples: The validation targets, with the indices of the predictor's catalog.
    """
    target_indices = np.flatnonzero(examples.create_user_sample_mask(examples.user_indices, _MAX_USER_COUNT))
    _, first_indices, basket_indices = np.unique(
        examples.basket_indices[target_indices], return_index=True, return_inverse=True
    )

    def find_lists(offset: float) -> _ScoredLists:
        predictor = create_predictor(offset)
        users = prepare_example_users(predictor, examples, target_indices[first_indices], examples.config.target_time)
        scores, item_indices = predictor.find_top_k(predictor.encode_users(users), _CUTOFF)
        return _ScoredLists(scores[basket_indices], item_indices[basket_indices])

    # The groups are the items whose scores the offset changes, and the others. Pointers put a cold item in the latter.
    warm, cold = find_lists(-_SEPARATING_OFFSET), find_lists(_SEPARATING_OFFSET)
    warm = warm._replace(scores=np.where(warm.scores > -_SEPARATING_OFFSET / 2, warm.scores, -np.inf))
    cold = cold._replace(
        scores=np.where(cold.scores > _SEPARATING_OFFSET / 2, cold.scores - _SEPARATING_OFFSET, -np.inf)
    )
    return _select_offset(warm, cold, examples.item_indices[target_indices], basket_indices)


def _select_offset(
    warm: _ScoredLists, cold: _ScoredLists, target_items: Int[np.ndarray, " N"], basket_indices: Int[np.ndarray, " N"]
) -> float:
    item_indices = np.hstack([warm.item_indices, cold.item_indices])
    is_target = item_indices == target_items[:, None]

    def compute_ndcg(offset: float, cutoff: int = _CUTOFF) -> Float[np.ndarray, " B"]:
        scores = np.hstack([warm.scores, cold.scores + offset])
        target_scores = np.max(scores, axis=1, where=is_target, initial=-np.inf)
        ranks = np.where(np.isfinite(target_scores), np.sum(scores >= target_scores[:, None], axis=1), np.inf)
        return BasketRanks("full", ranks, basket_indices).compute_values(f"ndcg@{cutoff}")

    with np.errstate(invalid="ignore"):
        gaps = warm.scores - cold.scores[:, :1]  # the offsets at which the best cold item passes each warm one
    gaps = gaps[np.isfinite(gaps)]
    if not gaps.size:
        return 0.0
    min_gap, max_gap = np.quantile(gaps, [0.001, 0.999])
    offsets = np.linspace(min_gap, max_gap, _CANDIDATE_COUNT)
    min_ndcg = compute_ndcg(0.0, _PROTECTED_CUTOFF).mean()
    candidates = [offset for offset in offsets if compute_ndcg(offset, _PROTECTED_CUTOFF).mean() >= min_ndcg]
    best_offset = max(sorted([0.0, *candidates], key=abs), key=lambda offset: compute_ndcg(offset).mean())
    gains = compute_ndcg(best_offset) - compute_ndcg(0.0)
    return float(best_offset) if gains.mean() > gains.std() / np.sqrt(len(gains)) else 0.0
