"""Reduces vectors to partly whitened principal components."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

MAX_COMPONENT_COUNT = 256
MAX_FIT_ROW_COUNT = 100_000
_POWER_ITERATION_COUNT = 3
_MIN_RELATIVE_VARIANCE = 1e-6  # smaller components are rounding noise, which whitening would amplify


class Projection(NamedTuple):
    """Maps `x` to `normalize(x @ matrix - offset)`. The matrix is in half precision, which halves a run's files."""

    matrix: Float[np.ndarray, "D K"]
    offset: Float[np.ndarray, " K"]

    def project_rows(self, rows: Any) -> Float[np.ndarray, "N K"]:
        """Returns unit vectors for a dense or sparse matrix. A row of zeros, which is a missing value, stays zero."""
        projected = np.asarray(rows @ self.matrix.astype(np.float32)) - self.offset
        projected[~_find_nonzero_rows(rows)] = 0
        return normalize_rows(projected)


def fit_projection(rows: Any) -> Projection:
    """Fits a truncated SVD of the centered nonzero `rows`, a dense or sparse matrix.

    Each component is divided by the square root of its singular value, which is halfway to whitening.
    """
    rows = rows[_find_nonzero_rows(rows)]
    if rows.shape[0] < 2:
        return Projection(np.zeros((rows.shape[1], 0), np.float16), np.zeros(0, np.float32))
    # Centering would make a sparse matrix dense, so the rows are first reduced to their leading subspace.
    basis = _find_leading_subspace(rows)
    reduced_rows = np.asarray(rows @ basis, np.float64)
    mean = reduced_rows.mean(axis=0)
    reduced_rows -= mean
    variances, components = np.linalg.eigh(reduced_rows.T @ reduced_rows / len(reduced_rows))
    variances, components = variances[::-1][:MAX_COMPONENT_COUNT], components[:, ::-1][:, :MAX_COMPONENT_COUNT]
    is_kept = variances > _MIN_RELATIVE_VARIANCE * variances[0] + _MIN_RELATIVE_VARIANCE**2 * mean @ mean
    whitening = components[:, is_kept] * (variances[0] / variances[is_kept]) ** 0.25
    matrix = (basis @ whitening).astype(np.float16)
    return Projection(matrix, (np.asarray(rows.mean(axis=0, dtype=np.float64)).ravel() @ matrix).astype(np.float32))


def _find_leading_subspace(rows: Any) -> Float[np.ndarray, "D K"]:
    from sklearn.utils.extmath import randomized_svd

    dimension = min(MAX_COMPONENT_COUNT + 1, *rows.shape)  # the mean takes one dimension
    return randomized_svd(rows, dimension, n_iter=_POWER_ITERATION_COUNT, random_state=0)[2].T


def _find_nonzero_rows(rows: Any) -> Bool[np.ndarray, " N"]:
    return np.asarray(abs(rows).sum(axis=1)).ravel() > 0


def normalize_rows(rows: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N D"]:
    """Scales each nonzero row to unit length."""
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)


def select_fit_rows(row_count: int, max_row_count: int = MAX_FIT_ROW_COUNT) -> Int[np.ndarray, " M"]:
    """Returns the increasing indices of a fixed sample of at most `max_row_count` rows."""
    return np.linspace(0, row_count - 1, min(row_count, max_row_count)).astype(np.int64)
