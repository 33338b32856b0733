"""Tests whether item features predict anything in a log, so that irrelevant ones cost a model no accuracy."""

import numpy as np
from jaxtyping import Float, Int

from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.items.features import ItemFeatures
from jaxrec.data.sequences import EventSequences

IRRELEVANT_FEATURE_WEIGHT = 0.1  # not 0, so that cold items with different features still have different vectors
_MAX_PAIR_COUNT = 20_000
_PERMUTATION_COUNT = 20
_MIN_Z_SCORE = 4.0
_SKETCH_DIMENSION = 32


def has_relevant_features(catalog: ItemCatalog, train: EventSequences) -> bool:
    """Returns whether the features of consecutive training items depend on each other, by a permutation test.

    The statistics are the mean similarity of a pair's features, and the norm of their cross-covariance, which also
    detects that one kind of item follows another. Each is compared with random assignments of the features to items.
    """
    assert catalog.feature_table is not None
    rng = np.random.default_rng(0)
    pairs = _sample_consecutive_pairs(train, rng)
    if not pairs.size:
        return False
    item_indices, pair_rows = np.unique(pairs, return_inverse=True)
    features = catalog.feature_table.get_features(catalog.id_map.get_ids(item_indices))
    vectors = _create_dense_vectors(features, catalog.feature_table.encoder.category_count, rng)[1:]
    vectors -= vectors.mean(axis=0)
    sketches = vectors @ rng.standard_normal((vectors.shape[1], _SKETCH_DIMENSION), np.float32)

    def compute_statistics(rows: Int[np.ndarray, "2 N"]) -> tuple[float, float]:
        similarity = np.einsum("nd,nd->n", vectors[rows[0]], vectors[rows[1]]).mean()
        return similarity, np.linalg.norm(sketches[rows[0]].T @ sketches[rows[1]])

    null = np.array([compute_statistics(rng.permutation(len(vectors))[pair_rows]) for _ in range(_PERMUTATION_COUNT)])
    return bool((compute_statistics(pair_rows) > null.mean(axis=0) + _MIN_Z_SCORE * null.std(axis=0, ddof=1)).any())


def _sample_consecutive_pairs(train: EventSequences, rng: np.random.Generator) -> Int[np.ndarray, "2 N"]:
    """Returns distinct pairs of unequal items."""
    sequence_indices, event_indices = train.get_flat_indices()
    item_indices = train.item_indices[event_indices]
    first_indices = np.flatnonzero((np.diff(sequence_indices) == 0) & (np.diff(item_indices) != 0))
    first_indices = rng.choice(first_indices, min(len(first_indices), _MAX_PAIR_COUNT), replace=False)
    return np.unique(np.stack([item_indices[first_indices], item_indices[first_indices + 1]]), axis=1)


def _create_dense_vectors(
    features: ItemFeatures, category_count: int, rng: np.random.Generator
) -> Float[np.ndarray, "N _"]:
    """Returns `features.vectors`, followed by a sum of random unit vectors for the categories."""
    basis = rng.standard_normal((category_count, _SKETCH_DIMENSION), np.float32) / _SKETCH_DIMENSION**0.5
    category_vectors = np.einsum("nc,ncd->nd", np.sqrt(features.category_weights), basis[features.categories])
    return np.hstack([features.vectors, category_vectors])
