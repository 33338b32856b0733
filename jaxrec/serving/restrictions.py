"""Applies `allowed` and `blocked` to a top-k search."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from jaxtyping import Bool, Float, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.common.logs import get_logger
from jaxrec.data.sequences import EventSequences
from jaxrec.inference.item_chunks import ItemChunks
from jaxrec.inference.predictor import Predictor
from jaxrec.models.scores import Query
from jaxrec.serving.item_lists import ItemList, PerUserLists, SharedList

logger = get_logger(__name__)

_MAX_BLOCK_PAIRS = 2**23  # users in a block x the length of its longest list


@dataclass(frozen=True)
class UserRestrictions:
    """The per-user lists of a sequence of users. None means that the argument is not per user."""

    allowed: EventSequences | None
    blocked: EventSequences | None

    def __getitem__(self, selection: slice | np.ndarray) -> Self:
        allowed, blocked = (None if lists is None else lists[selection] for lists in (self.allowed, self.blocked))
        return replace(self, allowed=allowed, blocked=blocked)

    def split_into_blocks(self, user_count: int, max_block_size: int) -> Iterator[slice]:
        """Yields consecutive slices of users whose lists, padded to the longest, have a bounded total size."""
        lengths = np.zeros(user_count, np.int64)
        for lists in self.allowed, self.blocked:
            if lists is not None:
                lengths += lists.lengths
        start = 0
        while start < user_count:
            max_lengths = np.maximum.accumulate(lengths[start : start + max_block_size])
            size = max(1, int(np.sum(max_lengths * np.arange(1, len(max_lengths) + 1) <= _MAX_BLOCK_PAIRS)))
            yield slice(start, start + size)
            start += size

    def find_top_k(
        self, predictor: Predictor, queries: Query, excluded: EventSequences | None, items: ItemChunks, k: int
    ) -> tuple[Float[np.ndarray, "U k"], Int[np.ndarray, "U k"]]:
        """Returns each query's best scores and item indices. A score of -inf marks an empty rank."""
        users = predictor.create_user_chunks(queries, excluded, self.allowed, self.blocked)
        return predictor.find_top_k(users, k, items)


class Restrictions:
    """The `allowed` and `blocked` arguments of one call, and counts of the keys that its users matched."""

    def __init__(self, allowed: ItemList | None, blocked: ItemList | None):
        if isinstance(allowed, SharedList) and not allowed.is_listed.any():
            raise JaxrecError("The model knows none of the allowed items.")
        self._lists = {name: value for name, value in (("allowed", allowed), ("blocked", blocked)) if value is not None}
        self._matched_key_counts = dict.fromkeys(self._lists, 0)
        self._absent_user_count = 0

    def create_shared_mask(self) -> Bool[np.ndarray, " V"] | None:
        """Returns whether the lists that all users share permit each item, or None if there is no such list."""
        masks = [
            item_list.is_listed if name == "allowed" else ~item_list.is_listed
            for name, item_list in self._lists.items()
            if isinstance(item_list, SharedList)
        ]
        return np.logical_and.reduce(masks) if masks else None

    def select_users(self, users: pl.Series | list) -> UserRestrictions:
        """Returns the lists of `users`. A user with no key has an empty list."""
        selected = {}
        for name, item_list in self._lists.items():
            if isinstance(item_list, PerUserLists):
                key_indices = item_list.keys.get_indices(users)
                selected[name] = item_list.lists[key_indices]
                self._matched_key_counts[name] += len(np.unique(key_indices[key_indices >= 0]))
                if name == "allowed":
                    self._absent_user_count += int(np.sum(key_indices < 0))
        return UserRestrictions(selected.get("allowed"), selected.get("blocked"))

    def log_notes(self, key_noun: str = "users") -> None:
        """Logs unknown item ids, unmatched keys, and users that a per-user `allowed` omits."""
        for name, item_list in self._lists.items():
            if unknown_ids := item_list.unknown_ids:
                logger.info(f"Ignored {len(unknown_ids):,} unknown item ids in `{name}`, such as {unknown_ids[0]!r}.")
            if isinstance(item_list, PerUserLists):
                unmatched_count = item_list.keys.key_count - self._matched_key_counts[name]
                if unmatched_count > 0:
                    logger.info(f"Ignored {unmatched_count:,} {key_noun} in `{name}` that are not in the request.")
        if self._absent_user_count:
            logger.info(f"{self._absent_user_count:,} {key_noun} have no entry in `allowed`, so they get no items.")
