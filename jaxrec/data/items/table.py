"""The item table: one row of normalized cells for each item id."""

import hashlib
import io
import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from jaxtyping import Float, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.common.hashing import compute_fingerprint
from jaxrec.data.id_matching import KeyIndex, normalize_ids
from jaxrec.data.items.cells import parse_lists, parse_quantities, parse_text, parse_vectors
from jaxrec.data.items.roles import ItemColumn
from jaxrec.data.readers.roles import find_named_columns, normalize_name

ID = "\0id"
_MIN_MATCHED_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class ItemTable:
    """Item text and attributes.

    Attributes:
        cells: The distinct ids under ID, in sorted order, and a result of `normalize_cells` for every other column.
        columns: The role of each column.
        source: The table's name in messages.
        notes: What was read, inferred and dropped, to print.
    """

    cells: pl.DataFrame
    columns: tuple[ItemColumn, ...]
    source: str
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def ids(self) -> pl.Series:
        return self.cells[ID].alias("item")

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the ids, roles and values that are read, whatever the path, format, or row and column order."""
        parts = [hash_values(self.ids)]
        for column in self.columns:
            if column.role != "ignored":
                parts += [normalize_name(column.name), column.role, hash_values(self.parse_column(column))]
        return compute_fingerprint(*parts)

    def has_column(self, name: str) -> bool:
        """Returns whether a column matches `name`, ignoring case and punctuation."""
        return bool(find_named_columns(name, self.cells.drop(ID).columns))

    def parse_column(self, column: ItemColumn) -> pl.Series:
        """Parses a column by a role, which may be that of another table. An absent column has only nulls.

        Returns:
            Strings for text, floats for a number, arrays of floats for a vector, and otherwise lists of strings.
        """
        names = find_named_columns(column.name, self.cells.drop(ID).columns)
        cells = self.cells[names[0]] if names else pl.repeat(None, len(self), dtype=pl.String, eager=True)
        if column.role == "text":
            return parse_text(cells)
        if column.role == "number":
            return parse_quantities(cells)
        if column.role == "vector":
            return pl.Series(parse_vectors(cells, self.source))
        return parse_lists(cells, column.separator or ("|" if column.role == "list" else ""))

    def get_row_indices(self, item_ids: pl.Series) -> Int[np.ndarray, " N"]:
        """Returns the row of each id, or -1 if the table lacks it. `1001.0` matches `1001` if no id matches exactly."""
        row_indices = item_ids.replace_strict(self.ids, pl.int_range(len(self), eager=True), default=-1).to_numpy()
        if (row_indices >= 0).all() or all(normalize_ids(ids).equals(ids) for ids in (item_ids, self.ids)):
            return row_indices
        return KeyIndex(self.ids).get_indices(item_ids)

    def get_new_ids(self, item_ids: pl.Series) -> pl.Series:
        """Returns the table's ids that match none of `item_ids`, in sorted order."""
        is_new = np.ones(len(self) + 1, bool)
        is_new[self.get_row_indices(item_ids)] = False
        return self.ids.filter(is_new[:-1])

    def select_rows(self, row_indices: Int[np.ndarray, " N"]) -> Self:
        """Returns the table with only the rows at `row_indices`, which must be increasing."""
        return type(self)(self.cells[row_indices], self.columns, self.source)

    def check_log_ids(self, item_ids: pl.Series) -> tuple[str, ...]:
        """Compares the table's ids with the distinct `item_ids` of a log.

        Returns:
            One note with the counts of the items that either side lacks.

        Raises:
            JaxrecError: If the table has under a tenth of the log's items.
        """
        missing_ids, new_ids = item_ids.filter(self.get_row_indices(item_ids) < 0), self.get_new_ids(item_ids)
        matched_count = len(item_ids) - len(missing_ids)
        summary = f"{self.source} has {matched_count:,} of the log's {len(item_ids):,} items"
        if matched_count < _MIN_MATCHED_FRACTION * len(item_ids):
            raise JaxrecError(
                f"{summary}. The log has ids such as {missing_ids.sort().head(3).to_list()}, and the table has ids "
                f"such as {(new_ids if len(new_ids) else self.ids).head(3).to_list()}. Check data.item_id_column "
                "and data.item_column, and that no program removed leading zeros."
            )
        if len(missing_ids):
            summary += f". The other {len(missing_ids):,}, such as {missing_ids.min()!r}, have no features"
        if len(new_ids):
            summary += f". {len(new_ids):,} of its items, such as {new_ids[0]!r}, are not in the log"
        return (f"{summary}.",)

    def to_files(self) -> dict[str, bytes]:
        """Serializes the ids and the attributes by which items can be selected. Text and vectors are left out."""
        columns = [column for column in self.columns if column.role not in ("text", "vector")]
        buffer = io.BytesIO()
        self.cells.select(self.cells[ID], *(self.cells[column.name] for column in columns)).write_parquet(buffer)
        return {
            "attributes.parquet": buffer.getvalue(),
            "attributes.json": json.dumps([asdict(column) for column in columns]).encode(),
        }

    @classmethod
    def from_files(cls, files: dict[str, bytes]) -> Self:
        """Restores a result of `to_files`. Other entries of `files` are ignored."""
        columns = tuple(ItemColumn(**fields) for fields in json.loads(files["attributes.json"]))
        return cls(pl.read_parquet(files["attributes.parquet"]), columns, "The run's item table")


def hash_values(values: pl.Series) -> str:
    """Returns a stable SHA-256 digest of a result of `ItemTable.parse_column`."""
    if values.dtype == pl.Array or values.dtype.is_float():
        numbers: Float[np.ndarray, "N ..."] = (
            values.fill_null(np.inf).to_numpy() if values.dtype.is_float() else values.to_numpy()
        )
        return hashlib.sha256(np.ascontiguousarray(numbers + 0.0, "<f4").data).hexdigest()
    text = values.list.join("\1") if values.dtype == pl.List else values
    return hashlib.sha256(text.fill_null("").str.join("\0").item().encode()).hexdigest()
