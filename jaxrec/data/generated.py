"""Synthetic logs from a mixture of item transitions, monthly trends, user preference clusters and noise."""

import numpy as np
import polars as pl

_FIRST_DAY = 18_262  # 2020-01-01
_DAY_COUNT = 720
_TREND_DAY_COUNT = 30
_TRENDING_ITEM_COUNT = 8
_CLUSTER_ITEM_COUNT = 40
_COMPONENT_WEIGHTS = {"transition": 0.35, "trend": 0.25, "preference": 0.35, "uniform": 0.05}


def generate_log(users: int = 3000, items: int = 600, mean_events: float = 12, seed: int = 0) -> pl.DataFrame:
    """Generates a synthetic log that spans about two years.

    Args:
        users: The number of users.
        items: The number of items to sample from.
        mean_events: The mean number of events per user, before each user's repeated items are removed. At least 5.
        seed: The random seed.

    Returns:
        A table with the columns `user`, `item` and `time`.
    """
    rng = np.random.default_rng(seed)
    lengths = 4 + rng.geometric(1 / (mean_events - 4), users)
    successors = rng.permutation(items)
    trending_items = rng.integers(items, size=(_DAY_COUNT // _TREND_DAY_COUNT, _TRENDING_ITEM_COUNT))
    cluster_offsets = rng.integers(max(1, items // _CLUSTER_ITEM_COUNT), size=users) * _CLUSTER_ITEM_COUNT

    user_indices = np.arange(users)
    days = rng.uniform(0, 0.8 * _DAY_COUNT, users)
    item_indices = rng.integers(items, size=users)
    step_tables = []
    for step in range(lengths.max()):
        is_active = lengths[user_indices] > step
        user_indices, days, item_indices = user_indices[is_active], days[is_active], item_indices[is_active]
        days = days + (_DAY_COUNT - days) * rng.uniform(0, 0.08, len(user_indices))
        candidates_by_component = [
            successors[item_indices],
            trending_items[
                (days // _TREND_DAY_COUNT).astype(int), rng.integers(_TRENDING_ITEM_COUNT, size=len(user_indices))
            ],
            (cluster_offsets[user_indices] + (_CLUSTER_ITEM_COUNT * rng.random(len(user_indices)) ** 1.5).astype(int))
            % items,
            rng.integers(items, size=len(user_indices)),
        ]
        item_indices = np.choose(
            rng.choice(len(_COMPONENT_WEIGHTS), len(user_indices), p=list(_COMPONENT_WEIGHTS.values())),
            candidates_by_component,
        )
        step_tables.append(
            pl.DataFrame(
                {"user": user_indices, "item": item_indices, "time": ((_FIRST_DAY + days) * 86400).astype(np.int64)}
            )
        )

    events = pl.concat(step_tables).filter((pl.col("user") * items + pl.col("item")).is_first_distinct())
    return events.select(user=pl.format("u{}", "user"), item=pl.format("i{}", "item"), time=pl.from_epoch("time"))
