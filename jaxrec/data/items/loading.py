"""Loads the item table and the user's item vectors."""

import os
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.id_matching import normalize_ids
from jaxrec.data.items.cells import normalize_cells, parse_quantities, parse_text, parse_vectors
from jaxrec.data.items.roles import FUTURE_REASON, ROLES, ItemColumn, assign_roles, may_reveal_later_events
from jaxrec.data.items.table import ID, ItemTable
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.columns import parse_float_ids
from jaxrec.data.readers.files import require_file, translate_read_errors
from jaxrec.data.readers.limits import MAX_ITEM_COUNT
from jaxrec.data.readers.missing_values import replace_null_markers
from jaxrec.data.readers.roles import find_default_columns, find_item_id_columns, find_named_columns
from jaxrec.data.readers.tables import UNNAMED_PREFIX, convert_table, read_table

EMBEDDINGS_COLUMN = "item_embeddings"
_TOTAL_LABELS = ("total", "totals", "grand total", "sum")


def load_item_table(config: DataConfig, frame: Any = None) -> ItemTable | None:
    """Loads `data.items_path` and `data.item_embeddings_path` as one table.

    Args:
        config: The options for reading.
        frame: A pandas or Polars frame, a dictionary of columns or a path, to read instead of `data.items_path`.

    Returns:
        The table, or None if there is neither an item table nor a file of vectors.

    Raises:
        JaxrecError: If a file is unreadable, has no rows or no id column, or `data.item_roles` does not fit it.
    """
    items = config.items_path if frame is None else frame
    table = None if items is None else _load_attributes(items, config)
    if config.item_embeddings_path is None:
        return table
    embeddings = _load_embeddings(Path(config.item_embeddings_path).expanduser(), config)
    return embeddings if table is None else _join_embeddings(table, embeddings)


def _load_attributes(items: Any, config: DataConfig) -> ItemTable:
    if isinstance(items, str | os.PathLike):
        path = Path(items).expanduser()
        source = path.name
        raw_table = read_table(path, lambda names: bool(find_item_id_columns(names, config)), config.item_column_names)
    else:
        source, raw_table = "The item frame", convert_table(items)
    id_column = _choose_id_column(raw_table.columns, config, source)
    cells, row_notes = _normalize_rows(raw_table, id_column, config, source)
    columns = assign_roles(
        cells.drop(ID), config.item_roles, source, _find_event_columns(cells.drop(ID).columns, config)
    )
    table = ItemTable(cells, columns, source)
    summary = f"{source} has {len(table):,} items, with ids from {id_column!r}."
    return replace(table, notes=(summary, *_describe_columns(table), *row_notes))


def _find_event_columns(names: Sequence[str], config: DataConfig) -> set[str]:
    """Returns the log's columns in a table that was cut from the log, as by `log.drop_duplicates("item")`."""

    def find_columns(*roles: str) -> set[str]:
        configured_names = [name for role in roles if (name := getattr(config, f"{role}_column"))]
        matches = [find_default_columns(role, names) for role in roles]
        return set().union(*matches, *(find_named_columns(name, names) for name in configured_names))

    event_columns = find_columns("user", "time")
    # Without those, a column such as `action` is more likely a genre.
    return event_columns | find_columns("basket", "event_type", "order") if event_columns else set()


def _choose_id_column(names: Sequence[str], config: DataConfig, source: str) -> str:
    matches = find_item_id_columns(names, config)
    if len(matches) > 1:
        raise JaxrecError(f"{source}: the id could be in {matches[0]!r} or {matches[1]!r}. Set data.item_id_column.")
    if not matches:
        expected = f"column {config.item_id_column!r}" if config.item_id_column else "item id column"
        raise JaxrecError(
            f"{source} has no {expected}, only {[name[:80] for name in names[:50]]}. Set data.item_id_column to one of "
            "them. If the file has no header, set data.item_column_names to a name for each column, such as item,title."
        )
    return matches[0]


def _normalize_rows(
    raw_table: pl.DataFrame, id_column: str, config: DataConfig, source: str
) -> tuple[pl.DataFrame, list[str]]:
    """Returns one row of normalized cells for each id, sorted by id, and notes on the rows that were dropped."""
    cells = pl.DataFrame(
        [_parse_ids(raw_table[id_column], config, source)]
        + [normalize_cells(column, config.null_values) for column in raw_table if column.name != id_column]
    )
    has_id = cells[ID].is_not_null()
    has_value = cells.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    notes = []
    if missing_count := (has_value & ~has_id).sum():
        notes.append(f"Dropped {missing_count:,} rows of {source} with no id (data.null_values).")
    cells = cells.filter(has_id & (cells[ID] != id_column))  # a concatenation of exports repeats the header
    if len(cells) and cells[ID][-1].lower().rstrip(":") in _TOTAL_LABELS:
        notes.append(f"Dropped the last row of {source}, {cells[ID][-1]!r}, which is not an item.")
        cells = cells.head(-1)
    if cells.is_empty():
        raise JaxrecError(f"{source} has column names but no row with an id in {id_column!r}.")
    if len(cells) > MAX_ITEM_COUNT:
        raise JaxrecError(f"{source} has {len(cells):,} rows, and the limit is {MAX_ITEM_COUNT:,}.")
    is_repeated = cells[ID].is_duplicated()
    if not is_repeated.any():
        return cells.sort(ID), notes

    repeated_rows = cells.filter(is_repeated)
    if len(repeated_rows) > len(cells) / 2 and (user_columns := find_default_columns("user", cells.columns)):
        raise JaxrecError(
            f"{source} repeats item ids and has the user column {user_columns[0]!r}, so it looks like a log. Features "
            "from it could reveal held-out events. Give a table with one row per item."
        )
    kept_rows, note = _drop_duplicate_ids(repeated_rows, source)
    return pl.concat([cells.filter(~is_repeated), kept_rows]).sort(ID), [*notes, note]


def _parse_ids(values: pl.Series, config: DataConfig, source: str) -> pl.Series:
    if values.dtype.is_nested():
        raise JaxrecError(f"{source}: {values.name!r} holds lists, not ids. Set data.item_id_column.")
    if values.dtype.is_float():
        values = parse_float_ids(
            values.fill_nan(None), lambda index: f"{source}, row {index + 1}, column {values.name!r}"
        )
    ids = replace_null_markers(values.cast(pl.String).str.strip_chars(), config.null_values).alias(ID)
    normalized_ids = normalize_ids(ids)
    return normalized_ids if (normalized_ids != ids).all() else ids  # a whole column that was written as floats


def _drop_duplicate_ids(rows: pl.DataFrame, source: str) -> tuple[pl.DataFrame, str]:
    """Keeps the row of each id with the most values. Their text breaks a tie, so that row order has no effect."""
    sort_keys = [parse_text(rows[name]) for name in sorted(rows.columns)]
    null_count = pl.sum_horizontal(pl.all().is_null())
    kept_rows = rows.sort(null_count, *sort_keys).unique(ID, keep="first", maintain_order=True)
    distinct_ids = rows.unique()[ID]
    conflicting_ids = distinct_ids.filter(distinct_ids.is_duplicated()).unique()
    note = f"Dropped {len(rows) - len(kept_rows):,} rows of {source} that repeat an id."
    if len(conflicting_ids):
        note += (
            f" The rows of {len(conflicting_ids):,} ids, such as {conflicting_ids.min()!r}, differ: kept the one with "
            "the fewest empty cells."
        )
    return kept_rows, note


def _describe_columns(table: ItemTable) -> list[str]:
    def describe_column(column: ItemColumn) -> str:
        cells = table.cells[column.name]
        details = [column.reason] if column.reason else []
        if column.role in ("category", "list"):
            details.append(f"{table.parse_column(column).explode().drop_nulls().n_unique():,} values")
        if column.role != "ignored" and cells.has_nulls():
            details.append(f"{cells.null_count():,} empty")
        if column.role == "number" and (invalid_count := cells.count() - parse_quantities(cells).count()):
            details.append(f"{invalid_count:,} not numbers")
        return f"{column.name!r} ({', '.join(details)})" if details else repr(column.name)

    descriptions = [
        f"{role}: " + ", ".join(describe_column(column) for column in table.columns if column.role == role)
        for role in ROLES
        if any(column.role == role for column in table.columns)
    ]
    notes = [f"Item columns (data.item_roles): {'; '.join(descriptions)}."] if descriptions else []
    if name := next((column.name for column in table.columns if FUTURE_REASON in column.reason), None):
        notes.append(
            f"If a column was known before the held-out events, name it to use it: data.item_roles={name}:ROLE."
        )
    return notes


def _load_embeddings(path: Path, config: DataConfig) -> ItemTable:
    """Loads a .npz file, or a table with an id column and either one column of lists or a column per component."""
    source = path.name

    def find_id_columns(names: list[str]) -> list[str]:
        return find_item_id_columns(names, config) or find_item_id_columns(names, DataConfig())

    if path.suffix in (".npz", ".npy"):
        raw_table, id_column = _read_npz(path), "ids"
    else:
        raw_table = read_table(path, lambda names: bool(find_id_columns(names)))
        id_column = next(iter(find_id_columns(raw_table.columns)), None) or _choose_id_column(
            raw_table.columns, config, source
        )
    values = raw_table.drop(id_column, pl.selectors.starts_with(UNNAMED_PREFIX))  # such as a pandas index
    list_names = [name for name in values.columns if normalize_cells(values[name].head(1000), ()).dtype == pl.List]
    if len(list_names) > 1 or not values.width:
        raise JaxrecError(
            f"{source} must have an id column, and either one column of lists or a column for each component. It has "
            f"{raw_table.columns[:50]}."
        )
    if list_names or values.width == 1:
        vectors = values[(list_names or values.columns)[0]]
    elif future_names := list(filter(may_reveal_later_events, values.columns)):
        raise JaxrecError(
            f"{source} has a column for each component, but {future_names[0]!r} {FUTURE_REASON}. Remove or rename it."
        )
    else:
        components = (column.cast(pl.Float64, strict=False) for column in values)
        vectors = pl.select(pl.concat_list(components)).to_series()
    raw_table = pl.DataFrame([raw_table[id_column], vectors.alias(EMBEDDINGS_COLUMN)])
    cells, row_notes = _normalize_rows(raw_table, id_column, config, source)
    dimension = parse_vectors(cells[EMBEDDINGS_COLUMN], source).shape[1]
    summary = f"{source} has vectors of {dimension:,} numbers for {cells[EMBEDDINGS_COLUMN].count():,} items."
    return ItemTable(cells, (ItemColumn(EMBEDDINGS_COLUMN, "vector"),), source, (summary, *row_notes))


def _read_npz(path: Path) -> pl.DataFrame:
    require_file(path)
    hint = "Write it with numpy.savez(path, ids=ids, vectors=vectors), with ids of an integer or str dtype."
    try:
        with translate_read_errors(path), path.open("rb") as file:
            arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
            ids, vectors = arrays["ids"], arrays["vectors"].astype(np.float32)
    except (KeyError, ValueError, zipfile.BadZipFile) as error:
        raise JaxrecError(f"{path.name} can't be read: {error}. {hint}") from None
    if ids.ndim != 1 or vectors.ndim != 2 or len(ids) != len(vectors):
        raise JaxrecError(f"{path.name} has ids of shape {ids.shape} and vectors of shape {vectors.shape}. {hint}")
    return pl.DataFrame({"ids": ids, "vectors": pl.Series(vectors).arr.to_list()})


def _join_embeddings(table: ItemTable, embeddings: ItemTable) -> ItemTable:
    if table.has_column(EMBEDDINGS_COLUMN):
        raise JaxrecError(
            f"{table.source} has a column {EMBEDDINGS_COLUMN!r}. Rename it, or unset data.item_embeddings_path."
        )
    cells = table.cells.join(embeddings.cells, on=ID, how="full", coalesce=True).sort(ID)
    matched_count = len(table) + len(embeddings) - len(cells)
    summary = f"{embeddings.source} has vectors for {matched_count:,} of the {len(table):,} items of {table.source}."
    if matched_count < min(len(table), len(embeddings)) / 10:
        raise JaxrecError(
            f"{summary} Their ids differ: {embeddings.ids.head(3).to_list()} and {table.ids.head(3).to_list()}."
        )
    notes = (*table.notes, *embeddings.notes, summary)
    return ItemTable(cells, (*table.columns, *embeddings.columns), table.source, notes)
