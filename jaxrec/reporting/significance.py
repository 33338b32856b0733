"""Paired comparisons of models over the same users."""

import numpy as np
from jaxtyping import Float
from scipy.special import stdtr

_RESAMPLE_COUNT = 2000
_RESAMPLES_PER_BATCH = 100  # bounds memory for a metric whose values are all distinct


def compute_paired_p_values(values: Float[np.ndarray, "models U"]) -> Float[np.ndarray, "models models"]:
    """Returns the p-value of a two-sided paired t-test between every two rows of `values`."""
    model_count, user_count = values.shape
    p_values = np.ones((model_count, model_count))
    if user_count < 2:
        return p_values
    for index, row in enumerate(values[:-1]):
        differences = values[index + 1 :] - row
        means = differences.mean(axis=1)
        standard_errors = differences.std(axis=1, ddof=1) / np.sqrt(user_count)
        t_statistics = np.where(abs(means) < 1e-12, 0, means / np.maximum(standard_errors, 1e-300))
        p_values[index, index + 1 :] = p_values[index + 1 :, index] = 2 * stdtr(user_count - 1, -abs(t_statistics))
    return p_values


def apply_holm_correction(p_values: Float[np.ndarray, " N"]) -> Float[np.ndarray, " N"]:
    """Applies Holm's step-down correction: .01, .04 and .03 become .03, .06 and .06."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)]


def compute_corrected_p_values(values: Float[np.ndarray, "models U"]) -> Float[np.ndarray, "models models"]:
    """Returns Holm-corrected p-values. The family is every pair, because the best model is selected from the data."""
    p_values, pairs = compute_paired_p_values(values), np.triu_indices(len(values), 1)
    p_values[pairs] = p_values.T[pairs] = apply_holm_correction(p_values[pairs])
    return p_values


def compute_bootstrap_interval(differences: Float[np.ndarray, " U"]) -> tuple[float, float]:
    """Returns a 95% percentile interval for the mean of `differences`, by resampling users."""
    # Rank metrics have few distinct values, so sampling a count for each is much faster than sampling users.
    unique_values, counts = np.unique(differences, return_counts=True)
    rng, user_count = np.random.default_rng(0), len(differences)
    sums = [
        rng.multinomial(user_count, counts / user_count, _RESAMPLES_PER_BATCH) @ unique_values
        for _ in range(_RESAMPLE_COUNT // _RESAMPLES_PER_BATCH)
    ]
    low, high = np.quantile(np.concatenate(sums) / user_count, [0.025, 0.975])
    return float(low), float(high)
