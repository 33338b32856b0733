"""The order in which items are ranked. Ranking breaks ties by row, so its rows are in the catalog's tie-break order."""

from functools import cached_property
from typing import TypeVar

import numpy as np
from jaxtyping import Int

from jaxrec.models.scores import ScoreFunction

Values = TypeVar("Values", bound=np.ndarray)


class ItemOrder:
    """A permutation between item indices and item rows. Padding is 0 in both.

    If the indices are already in tie-break order, every method returns its argument.
    """

    def __init__(self, item_indices: Int[np.ndarray, " V"] | None):
        """Takes the item index of each row, or None for the identity."""
        self.item_indices = item_indices

    @cached_property
    def item_rows(self) -> Int[np.ndarray, " V"] | None:
        """The row of each item index, or None for the identity."""
        if self.item_indices is None:
            return None
        rows = np.empty(len(self.item_indices), np.int32)
        rows[self.item_indices] = np.arange(len(rows))
        return rows

    def get_rows(self, item_indices: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
        """Returns the rows of items of the catalog. The mask token becomes padding."""
        return item_indices if self.item_rows is None else self.item_rows.take(item_indices, mode="clip")

    def get_item_indices(self, item_rows: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
        """Inverts `get_rows`."""
        return item_rows if self.item_indices is None else self.item_indices.take(item_rows, mode="clip")

    def sort_values(self, values: Values) -> Values:
        """Reorders an array whose first axis is the item index, so that it is the item row."""
        return values if self.item_indices is None else values[self.item_indices]

    def sort_score_function(self, score_function: ScoreFunction) -> ScoreFunction:
        """Returns a score function that takes item rows instead of item indices."""
        return score_function if self.item_indices is None else score_function.select_items(self.item_indices)
