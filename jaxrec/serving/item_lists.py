"""Parses `allowed` and `blocked`: one list of items for all users, or one list per user."""

import csv
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.common.logs import get_logger
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.id_matching import KeyIndex
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.files import convert_to_polars, translate_read_errors
from jaxrec.data.readers.roles import find_default_columns, find_matching_columns
from jaxrec.data.sequences import EventSequences
from jaxrec.serving.attributes import CONDITION_REGEX, ItemAttributes

logger = get_logger(__name__)

_DELIMITERS = ",\t;|"


@dataclass(frozen=True)
class SharedList:
    """One list for all users."""

    is_listed: Bool[np.ndarray, " V"]
    unknown_ids: list[str]


@dataclass(frozen=True)
class PerUserLists:
    """One list per key. A key is a user, or a query item in `similar_items`."""

    keys: KeyIndex
    lists: EventSequences  # one per key, and then an empty one, which index -1 selects
    unknown_ids: list[str]


ItemList = SharedList | PerUserLists


@dataclass
class _EntryResolver:
    """Converts the entries of one argument, which are ids or conditions, to item indices."""

    name: str
    catalog: ItemCatalog
    attributes: ItemAttributes
    unknown_ids: list[str] = field(default_factory=list)
    condition_items: list[Int[np.ndarray, " _"]] = field(default_factory=list)

    def look_up_entries(self, entries: list) -> Int[np.ndarray, " N"]:
        """Returns each entry's item index, `item_count + 1` if it is unknown, or `-1 - i` for `condition_items[i]`."""
        indices = self.catalog.get_item_indices(entries)
        resolved_indices: dict[str, int] = {}
        for position in np.flatnonzero(indices > self.catalog.item_count):
            entry = str(entries[position])
            if entry not in resolved_indices:
                resolved_indices[entry] = self._resolve_condition(entry)
            indices[position] = resolved_indices[entry]
        return indices

    def expand_conditions(self, indices: Int[np.ndarray, " N"]) -> Int[np.ndarray, " M"]:
        """Replaces each condition in a result of `look_up_entries` with its items."""
        return np.concatenate(
            [indices[indices > 0], *(self.condition_items[-1 - index] for index in indices[indices < 0])]
        )

    def expand_lists(self, lists: EventSequences) -> EventSequences:
        """Applies `expand_conditions` to each list. Equal lists share their items, which may be a whole category."""
        if not self.condition_items:
            return lists
        list_indices: dict[bytes, int] = {}
        expanded_lists: list[Int[np.ndarray, " _"]] = []
        selection = []
        for start, end in zip(lists.start_offsets, lists.end_offsets, strict=True):
            indices = lists.item_indices[start:end]
            selection.append(list_indices.setdefault(indices.tobytes(), len(list_indices)))
            if len(list_indices) > len(expanded_lists):
                expanded_lists.append(self.expand_conditions(indices))
        return _split_lists(np.concatenate(expanded_lists), list(map(len, expanded_lists)))[np.array(selection)]

    def _resolve_condition(self, entry: str) -> int:
        item_indices = self.attributes.find_items(entry, self.name)
        if item_indices is None:
            self.unknown_ids.append(entry)
            return self.catalog.item_count + 1
        if not len(item_indices):
            logger.warning(f"No item satisfies the condition {entry!r} in {self.name}.")
        self.condition_items.append(item_indices)
        return -len(self.condition_items)


def parse_item_list(
    value: Any, name: str, catalog: ItemCatalog, attributes: ItemAttributes, config: DataConfig, key_role: str = "user"
) -> ItemList | None:
    """Converts an `allowed` or `blocked` argument to item indices.

    Args:
        value: None, one entry, a list of entries, `{key: list of entries}`, a frame, or the `Path` of a file. An entry
            is an item id or a condition such as `category=Shoes`. One list for all keys may also contain paths.
        name: The argument's name, for error messages.
        catalog: The model's items.
        attributes: Evaluates conditions.
        config: Supplies the run's column names, which a frame or file may use.
        key_role: `user`, or `query` for lists that are keyed by query item.
    """
    if value is None:
        return None
    if isinstance(value, Path):
        name = f"{name} ({value})"
        with translate_read_errors(value):
            value = _read_file(value.expanduser(), name, catalog, config, key_role)
    resolver = _EntryResolver(name, catalog, attributes)
    if paths := list_files(value):
        parts = [*paths, [entry for entry in value if not isinstance(entry, Path)]]
        return _merge_lists(
            [parse_item_list(part, name, catalog, attributes, config, key_role) for part in parts], name
        )
    if isinstance(value, pl.LazyFrame) or hasattr(value, "columns"):
        return _parse_frame(convert_to_polars(value), resolver, config, key_role)
    # A pandas Series holds either item ids or, under an index of users, lists of them.
    if isinstance(value, Mapping) or (hasattr(value, "items") and any(map(_is_collection, value))):
        return _parse_mapping(list(value.items()), resolver, key_role)
    item_ids = list(value) if _is_collection(value) else [value]
    if item_ids and _is_collection(item_ids[0]):
        raise JaxrecError(
            f"{name} must contain item ids, not {item_ids[0]!r}. For one list per {key_role}, "
            f"pass {{{key_role}: [item, ...]}} or a frame with the columns {key_role} and item."
        )
    return _parse_list(item_ids, resolver)


def list_files(value: Any) -> list[Path]:
    """Returns the paths in an `allowed` or `blocked` argument."""
    return [entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, Path)]


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _merge_lists(item_lists: list[ItemList | None], name: str) -> SharedList:
    shared_lists = [item_list for item_list in item_lists if isinstance(item_list, SharedList)]
    if len(shared_lists) < len(item_lists):
        raise JaxrecError(
            f"{name} combines a file of per-user lists with other entries. Add them to that file instead."
        )
    return SharedList(
        np.logical_or.reduce([item_list.is_listed for item_list in shared_lists]),
        [item_id for item_list in shared_lists for item_id in item_list.unknown_ids],
    )


def _parse_list(item_ids: list, resolver: _EntryResolver) -> SharedList:
    is_listed = np.zeros(resolver.catalog.item_count + 2, bool)
    is_listed[resolver.expand_conditions(resolver.look_up_entries(item_ids))] = True
    return SharedList(is_listed[:-1], resolver.unknown_ids)


def _parse_mapping(entries: list[tuple[Any, Any]], resolver: _EntryResolver, key_role: str) -> PerUserLists:
    list_indices: dict[int, int] = {}  # by object identity, so that a list that many keys share is stored once
    item_ids: list = []
    lengths: list[int] = []
    for key, items in entries:
        if not _is_collection(items):
            raise JaxrecError(
                f"{resolver.name}[{key!r}] must be a list of item ids, not {items!r}. A dictionary maps each "
                f"{key_role} to a list. To select items by an attribute, pass a string such as 'category=Shoes'."
            )
        if id(items) not in list_indices:
            list_indices[id(items)] = len(lengths)
            start = len(item_ids)
            item_ids.extend(items)
            lengths.append(len(item_ids) - start)
    lists = resolver.expand_lists(_split_lists(resolver.look_up_entries(item_ids), lengths))
    selection = np.array([*(list_indices[id(items)] for _, items in entries), -1])
    return PerUserLists(KeyIndex(key for key, _ in entries), lists[selection], resolver.unknown_ids)


def _parse_frame(frame: pl.DataFrame, resolver: _EntryResolver, config: DataConfig, key_role: str) -> ItemList:
    if frame.width == 1:
        return _parse_list(frame.to_series().drop_nulls().to_list(), resolver)
    key_columns, item_columns = (_find_columns(role, frame.columns, config) for role in (key_role, "item"))
    if len(key_columns) != 1 or len(item_columns) != 1:
        raise JaxrecError(
            f"{resolver.name} has the columns {frame.columns}. It needs one {key_role} column and one item column, "
            "or a single column of item ids."
        )
    pairs = frame.select(key=key_columns[0], item=item_columns[0])
    if pairs["item"].dtype == pl.List:
        pairs = pairs.explode("item")
    if pairs["key"].has_nulls():
        raise JaxrecError(f"{resolver.name} has {pairs['key'].null_count():,} rows with no {key_role}.")
    # Each distinct id is looked up once. A row with no item gives its key an empty list.
    distinct_ids = pairs["item"].unique(maintain_order=True).drop_nulls()
    item_indices = resolver.look_up_entries(distinct_ids.to_list())
    to_index = pl.col("item").replace_strict(distinct_ids, pl.Series(item_indices), default=None, return_dtype=pl.Int32)
    groups = pairs.with_columns(to_index).group_by("key", maintain_order=True).agg(pl.col("item").drop_nulls())
    lists = _split_lists(groups["item"].explode().drop_nulls().to_numpy(), groups["item"].list.len().to_list())
    return PerUserLists(KeyIndex(groups["key"].to_list()), resolver.expand_lists(lists), resolver.unknown_ids)


def _split_lists(item_indices: Int[np.ndarray, " N"], lengths: list[int]) -> EventSequences:
    """Splits `item_indices` into lists of `lengths`, and appends an empty list."""
    timestamps_us = np.broadcast_to(np.int64(0), item_indices.shape)
    return EventSequences.from_lengths(item_indices, timestamps_us, np.array([*lengths, 0], np.int64))


def _find_columns(role: str, names: list[str], config: DataConfig) -> list[str]:
    if role == "query":
        return [name for name in names if name.strip().lower() == "query"]
    return find_matching_columns(role, names, config) or find_default_columns(role, names)


def _read_file(path: Path, name: str, catalog: ItemCatalog, config: DataConfig, key_role: str) -> pl.DataFrame | list:
    """Reads a Parquet table, a delimited table with a header, or one item id per line."""
    content = path.read_bytes()  # read once, since the path may be a pipe
    if content.startswith(b"PAR1"):
        return pl.read_parquet(content)
    header = content.partition(b"\n")[0].decode("utf-8-sig").partition("\r")[0]
    for delimiter in _DELIMITERS:
        names = next(csv.reader([header], delimiter=delimiter), [])
        if len(names) > 1 and any(_find_columns(role, names, config) for role in (key_role, "item")):
            table = pl.read_csv(content, separator=delimiter, infer_schema=False)
            table = table.with_columns(pl.all().str.strip_chars().replace("", None))
            return table.filter(pl.any_horizontal(pl.all().is_not_null()))

    item_ids = [line for line in content.decode("utf-8-sig").splitlines() if line.strip()]
    is_table = item_ids and all(set(line) & set(_DELIMITERS) and not CONDITION_REGEX.match(line) for line in item_ids)
    if is_table and (catalog.get_item_indices(item_ids) > catalog.item_count).all():
        raise JaxrecError(
            f"{name} has delimited lines, such as {item_ids[0][:80]!r}, and none is a known item id. "
            f"For one list per {key_role}, start the file with the header {key_role},item."
        )
    return item_ids
