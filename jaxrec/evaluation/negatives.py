"""Samples evaluation negatives. They are distinct, unseen, and a pure function of the data, the user and a seed."""

import numpy as np
from jaxtyping import Int, UInt64

from jaxrec.common.hashing import hash_splitmix64
from jaxrec.data.sequences import SeenItems

_BLOCK_USER_COUNT = 4096  # so that the samples of a block fit in the CPU cache


def sample_uniform_negatives(
    seen_items: SeenItems, user_indices: Int[np.ndarray, " U"], negative_count: int, seed: int
) -> Int[np.ndarray, "U K"]:
    """Samples each user's unseen items uniformly, without replacement.

    A user with fewer than `negative_count` unseen items gets all of them, padded with 0.
    """
    blocks = np.split(user_indices, range(_BLOCK_USER_COUNT, len(user_indices), _BLOCK_USER_COUNT))
    return np.concatenate([_sample_uniform_block(seen_items, block, negative_count, seed) for block in blocks])


def _sample_uniform_block(
    seen_items: SeenItems, user_indices: Int[np.ndarray, " U"], negative_count: int, seed: int
) -> Int[np.ndarray, "U K"]:
    """Floyd's algorithm, vectorized over users: exactly `negative_count` draws give a uniform subset."""
    unseen_counts = seen_items.unseen_counts[user_indices]
    draw_indices = np.arange(negative_count)[:, None]
    max_values = np.maximum(unseen_counts, negative_count) - negative_count + draw_indices
    draws = _scale_to_range(hash_splitmix64(seed, user_indices, draw_indices), max_values + 1)
    for draw_index in range(1, negative_count):
        is_duplicate = (draws[:draw_index] == draws[draw_index]).any(axis=0)
        draws[draw_index, is_duplicate] = max_values[draw_index, is_duplicate]
    unseen_indices = np.sort(draws.T, axis=1)
    item_indices = seen_items.get_nth_unseen_item(user_indices[:, None], unseen_indices)
    return np.where(unseen_indices < unseen_counts[:, None], item_indices, 0).astype(np.int32)


def _scale_to_range(random_bits: UInt64[np.ndarray, "..."], limits: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
    """Maps random bits to integers in [0, limit), as floor(high_32_bits * limit / 2**32)."""
    high_bits = (random_bits >> np.uint64(32)).astype(np.int64)
    return ((high_bits * limits) >> 32).astype(np.int32)


def sample_popular_negatives(
    seen_items: SeenItems,
    user_indices: Int[np.ndarray, " U"],
    negative_count: int,
    seed: int,
    training_counts: Int[np.ndarray, " V"],
) -> Int[np.ndarray, "U K"]:
    """Samples each user's unseen items without replacement, in proportion to `training_counts`.

    A user with fewer than `negative_count` unseen items that have a training event gets all of them, padded with 0.
    """
    cumulative_counts = np.cumsum(training_counts)
    negatives = np.zeros((len(user_indices), negative_count), np.int32)
    for row, user_index in zip(negatives, user_indices.tolist(), strict=True):
        rng, seen_indices = np.random.default_rng([seed, user_index]), seen_items.get_items(user_index)
        sample_points = rng.integers(cumulative_counts[-1], size=3 * negative_count)
        draws = np.searchsorted(cumulative_counts, sample_points, side="right")
        _, first_occurrences = np.unique(draws, return_index=True)
        draws = draws[np.sort(first_occurrences)]
        sampled = draws[~np.isin(draws, seen_indices)][:negative_count]
        if len(sampled) < negative_count:
            # Sorting by Exp(1) / count has the same distribution as further rejection sampling, and always terminates.
            remaining = np.setdiff1d(np.flatnonzero(training_counts), np.concatenate([sampled, seen_indices]))
            sort_keys = rng.exponential(size=len(remaining)) / training_counts[remaining]
            sampled = np.concatenate([sampled, remaining[np.argsort(sort_keys)]])[:negative_count]
        row[: len(sampled)] = sampled
    return negatives
