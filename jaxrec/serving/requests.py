"""Converts the histories of a serving call to sequences of item indices."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl
from jaxtyping import Int

from jaxrec.common.errors import JaxrecError
from jaxrec.common.logs import get_logger
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.event_types import EventTypes, normalize_type_names
from jaxrec.data.filters import filter_ratings_and_duplicates
from jaxrec.data.indexing import IndexedInteractions
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.timestamps import parse_time_arguments
from jaxrec.data.sequences import EventSequences
from jaxrec.serving.arguments import History
from jaxrec.serving.id_types import cast_user_ids, infer_id_dtype

logger = get_logger(__name__)


@dataclass(frozen=True)
class Requests:
    """One history for each user of a call."""

    user_ids: pl.Series  # in the type that the caller passed
    histories: EventSequences  # an unknown item has the index `item_count + 1`
    has_times: bool
    item_dtype: pl.DataType  # the type of the item ids that the caller passed

    @classmethod
    def from_lists(cls, histories: Mapping[Any, History] | Iterable[History], catalog: ItemCatalog) -> Self:
        """Parses histories that hold item ids, oldest first, or (item id, timestamp) pairs in any order.

        A third element is the event's type. The timestamps may then all be None.
        """
        user_ids, lengths = [], []
        item_ids: list = []
        timestamps: list = []
        type_names: list = []
        for user_id, history in histories.items() if hasattr(histories, "items") else enumerate(histories):
            if isinstance(history, str) or not isinstance(history, Iterable):
                raise JaxrecError(f"A history must be a list of items, not {history!r}. For one user, pass [history].")
            events = list(history)
            user_ids.append(user_id)
            lengths.append(len(events))
            item_ids += [event[0] if isinstance(event, tuple | list) else event for event in events]
            tuples = [event for event in events if isinstance(event, tuple | list)]
            timestamps += [event[1] for event in tuples if len(event) == 2 or event[1] is not None]
            type_names += [event[2] for event in tuples if len(event) > 2]
        if 0 < len(timestamps) < len(item_ids):
            raise JaxrecError(
                f"histories contains {len(item_ids):,} events but only {len(timestamps):,} timestamps. "
                "Pass every event as an (item_id, timestamp) pair, or every event as an item_id."
            )

        item_indices = catalog.get_item_indices(item_ids)
        timestamps_us = parse_time_values(timestamps, "histories") if timestamps else np.zeros(len(item_ids), np.int64)
        order = np.lexsort([timestamps_us, np.repeat(np.arange(len(user_ids)), lengths)])
        sequences = EventSequences.from_lengths(item_indices[order], timestamps_us[order], np.array(lengths, np.int64))
        if timestamps:
            sequences = replace(sequences, basket_numbers=sequences.timestamps_us)
        if catalog.event_types is not None and item_ids:
            sequences = _add_event_types(sequences, type_names, order, catalog.event_types)
        return cls(
            pl.Series("user", user_ids, strict=False),
            sequences,
            len(timestamps) == len(item_ids),
            infer_id_dtype(item_ids),
        )

    @classmethod
    def from_interactions(
        cls, interactions: Interactions, catalog: ItemCatalog, config: DataConfig, shuffle_ties: bool
    ) -> Self:
        """Groups events by user, in order of first appearance. Ratings, duplicates and ties are as in training."""
        filtered = _restore_integer_ids(interactions, catalog)
        if catalog.event_types is not None:
            filtered = _encode_event_types(filtered, catalog.event_types)
        filtered = filter_ratings_and_duplicates(filtered, config)
        indexed = IndexedInteractions.from_interactions(filtered)
        if shuffle_ties and (interactions.has_times or interactions.has_order):
            indexed = indexed.shuffle_ties(config.seed)
        catalog_indices = catalog.get_item_indices(indexed.item_ids.to_list())
        histories = replace(indexed.sequences, item_indices=catalog_indices[indexed.sequences.item_indices - 1])
        if interactions.has_times or interactions.has_order:
            histories = replace(histories, basket_numbers=np.cumsum(indexed.basket_starts))

        user_ids = interactions.events["user"].unique(maintain_order=True)
        history_indices = user_ids.replace_strict(
            indexed.user_ids, range(len(histories)), default=-1, return_dtype=pl.Int64
        )
        # A user whose events were all filtered out has the index -1, which selects this appended empty history.
        histories = replace(
            histories,
            start_offsets=np.append(histories.start_offsets, 0),
            end_offsets=np.append(histories.end_offsets, 0),
        )
        user_dtype, item_dtype = (interactions.id_dtypes.get(role, pl.String()) for role in ("user", "item"))
        return cls(
            cast_user_ids(user_ids, user_dtype),
            histories[history_indices.to_numpy()],
            interactions.has_times,
            item_dtype,
        )


def _encode_event_types(interactions: Interactions, event_types: EventTypes) -> Interactions:
    """Applies `EventTypes.encode`, and logs what it assumed or dropped."""
    if not interactions.has_event_types and len(event_types.names) > 1:
        logger.info(f"The histories have no event types, so every event is read as {event_types.default_name}.")
    encoded = event_types.encode(interactions)
    for note in encoded.notes[len(interactions.notes) :]:
        logger.info(note)
    return encoded


def _add_event_types(
    sequences: EventSequences, type_names: list, order: Int[np.ndarray, " E"], event_types: EventTypes
) -> EventSequences:
    """Gives event `i` of `sequences` the type `type_names[order[i]]`, or the default type if there are no names."""
    if 0 < len(type_names) < len(order):
        raise JaxrecError(
            f"histories contains {len(order):,} events but only {len(type_names):,} event types. "
            "Pass every event as an (item_id, timestamp, event_type) triple, or none."
        )
    events = pl.DataFrame({"event_index": np.arange(len(order))})
    if type_names:
        events = events.with_columns(event_type=normalize_type_names(pl.Series(type_names, strict=False))[order])
    events = _encode_event_types(Interactions(events), event_types).events
    known_events = sequences.filter_events(np.isin(np.arange(len(order)), events["event_index"].to_numpy()))
    return replace(known_events, columns=event_types.create_columns(events["event_type"]))


def _restore_integer_ids(interactions: Interactions, catalog: ItemCatalog) -> Interactions:
    """Rewrites `1001.0` as the catalog's `1001`, so that duplicates and ties are handled as in training."""
    item_ids = interactions.events["item"]
    candidates = item_ids.filter(item_ids.str.contains(".0", literal=True)).unique()
    item_indices = catalog.get_item_indices(candidates.to_list())
    is_known = item_indices <= catalog.item_count
    if not is_known.any():
        return interactions
    restored_ids = item_ids.replace(candidates.filter(is_known), catalog.id_map.get_ids(item_indices[is_known]))
    return replace(interactions, events=interactions.events.with_columns(restored_ids))


def parse_time_values(values: list, name: str) -> Int[np.ndarray, " N"]:
    """Converts the times in the argument `name` to microseconds since 1970."""
    if not values:
        raise JaxrecError(f"`{name}` has no times.")
    is_numpy = isinstance(values[0], np.datetime64)
    series = pl.Series(np.array(values, "datetime64[us]") if is_numpy else values, strict=False)
    return parse_time_arguments(series, f"In `{name}`").to_numpy()
