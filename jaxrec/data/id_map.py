"""An append-only mapping between ids and indices."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from jaxtyping import Int

from jaxrec.common.hashing import hash_ids


def argsort_by_hash(ids: pl.Series) -> Int[np.ndarray, " N"]:
    """Returns the permutation that sorts `ids` by their hashes."""
    return np.argsort(hash_ids(ids))


@dataclass(frozen=True, eq=False)
class IdMap:
    """Maps distinct string ids to indices from 1. Index 0 is padding, and an assigned index never changes.

    Equal scores are ordered by the hash of the id, which is independent of the index. See `tie_break_ranks`.
    """

    ids: pl.Series  # index `i` has the id `ids[i - 1]`

    def __len__(self) -> int:
        return len(self.ids)

    def append(self, ids: pl.Series) -> Self:
        """Returns a map in which the unknown ones of `ids` follow the existing ids, in hash order."""
        new_ids = ids.filter(~ids.is_in(self.ids.implode())).unique()
        return type(self)(pl.concat([self.ids, new_ids.gather(argsort_by_hash(new_ids))], rechunk=True))

    def get_index(self, key: str, default: int = 0) -> int:
        """Returns the index of the id `key`, or `default` if it is unknown."""
        return self._indices_by_id.get(key, default)

    def get_indices(self, ids: Iterable[str], default: int = 0) -> Int[np.ndarray, " N"]:
        """Returns the index of each id, or `default` for an unknown one."""
        keys = ids.to_list() if isinstance(ids, pl.Series) else ids
        indices_by_id = self._indices_by_id
        return np.array([indices_by_id.get(key, default) for key in keys], np.int32)

    def get_ids(self, indices: Int[np.ndarray, " N"]) -> pl.Series:
        """Returns the id of each index, which must be between 1 and `len(self)`."""
        return self.ids.gather(indices - 1)

    @cached_property
    def tie_break_order(self) -> Int[np.ndarray, " N"]:
        """The indices, from 1, in the order in which equal scores are ranked."""
        return (argsort_by_hash(self.ids) + 1).astype(np.int32)

    @cached_property
    def tie_break_ranks(self) -> Int[np.ndarray, " N+1"]:
        """The position, from 1, of each index in `tie_break_order`. Entry 0 is 0. The lower rank wins a tie."""
        ranks = np.zeros(len(self) + 1, np.int32)
        ranks[self.tie_break_order] = np.arange(1, len(self) + 1)
        return ranks

    @cached_property
    def is_in_hash_order(self) -> bool:
        """Whether every index equals its tie-break rank, so that ordering ties by index is correct."""
        return bool((np.diff(self.tie_break_order) > 0).all())

    @cached_property
    def _indices_by_id(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self.ids.to_list(), 1)}
