"""Selects items by a condition on the item table, such as `category=Shoes` or `price<=20`."""

import operator
import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.data.items.cells import normalize_cells, parse_lists, parse_quantities
from jaxrec.data.items.roles import ItemColumn
from jaxrec.data.items.table import ItemTable
from jaxrec.data.readers.roles import normalize_name

CONDITION_REGEX = re.compile(r"^([^=<>!]+?)\s*(!=|<=|>=|=|<|>)\s*([^=<>\s].*)$")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True, eq=False)
class ItemAttributes:
    """The attributes of a catalog's items.

    Attributes:
        item_ids: The catalog's ids.
        tables: The item tables, oldest first. The newest that has an item and a column gives its value.
    """

    item_ids: pl.Series
    tables: tuple[ItemTable, ...]

    def find_items(self, entry: str, argument_name: str) -> Int[np.ndarray, " N"] | None:
        """Returns the indices of the items that satisfy `entry`, or None if it is not a condition.

        `=` ignores case, and is true if any element of a list matches. `!=` is its negation, so an item with no value
        satisfies only `!=`.

        Raises:
            JaxrecError: If the column is unknown, or an inequality has no number or date to compare with.
        """
        if not (match := CONDITION_REGEX.match(entry.strip())):
            return None
        name, comparison, value = match.groups()
        tables = [(table, row_indices) for table, row_indices in self._indexed_tables if table.has_column(name)]
        if not tables:
            if self._has_ids_like_conditions:
                return None
            names = sorted({column.name for table in self.tables for column in table.columns})
            hint = f"The attributes are {names}" if names else "The run has no item table"
            raise JaxrecError(f"{argument_name} has the condition {entry!r}, but no item has {name!r}. {hint}.")
        if comparison in _COMPARISONS and not parse_quantities(pl.Series([value])).count():
            raise JaxrecError(f"{argument_name} has the condition {entry!r}, but {value!r} is not a number or a date.")

        column = self._choose_column(name)
        is_selected = np.zeros(len(self.item_ids), bool)
        for table, row_indices in tables:
            is_present = row_indices >= 0
            is_selected[is_present] = _match_rows(table, column, comparison, value)[row_indices[is_present]]
        return (np.flatnonzero(~is_selected if comparison == "!=" else is_selected) + 1).astype(np.int32)

    def _choose_column(self, name: str) -> ItemColumn:
        """Returns the column's oldest role, so that a later table is split into lists as the run's own was."""
        columns = (column for table in self.tables for column in table.columns)
        return next(column for column in columns if normalize_name(column.name) == normalize_name(name))

    @cached_property
    def _indexed_tables(self) -> list[tuple[ItemTable, Int[np.ndarray, " N"]]]:
        return [(table, table.get_row_indices(self.item_ids)) for table in self.tables]

    @cached_property
    def _has_ids_like_conditions(self) -> bool:
        return bool(self.item_ids.str.contains(CONDITION_REGEX.pattern).any())


def _match_rows(table: ItemTable, column: ItemColumn, comparison: str, value: str) -> Bool[np.ndarray, " N"]:
    number = parse_quantities(pl.Series([value]))[0]
    if comparison in _COMPARISONS or (column.role == "number" and number is not None):
        numbers = table.parse_column(replace(column, role="number"))
        return _COMPARISONS.get(comparison, operator.eq)(numbers, number).fill_null(False).to_numpy()
    lists = table.parse_column(column if column.role == "list" else replace(column, role="category"))
    expected_value = parse_lists(normalize_cells(pl.Series([value]), ()), "").explode()
    return lists.list.eval(pl.element() == expected_value.item()).list.any().fill_null(False).to_numpy()
