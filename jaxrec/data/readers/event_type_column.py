"""Reads `data.event_type_column`."""

from dataclasses import replace

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.event_types import count_types, format_type_counts, normalize_type_names
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.roles import choose_annotation_column
from jaxrec.data.readers.row_numbers import ROW

_MAX_DETECTED_TYPE_COUNT = 100
_MAX_TYPE_COUNT = 1000


def apply_event_type_column(
    interactions: Interactions, table: pl.DataFrame, config: DataConfig, source: str, *, for_training: bool
) -> Interactions:
    """Adds the column `event_type`, if the table has one.

    Args:
        interactions: The parsed rows of `table`.
        table: A result of `drop_incomplete_rows`.
        config: Supplies `data.event_type_column`.
        source: The table's name in error messages.
        for_training: Whether an explicit column must be present, and the number of types is limited.

    Returns:
        The events in the same row order. The first note also lists the types with their counts.

    Raises:
        JaxrecError: If an explicit column is absent, or has too many distinct values.
    """
    column, is_explicit = choose_annotation_column("event_type", table.drop(ROW).columns, config, source, for_training)
    if column is None or table[column].null_count() == len(table):
        return interactions

    event_names = normalize_type_names(table[column])
    counts = count_types(event_names)
    if for_training and is_explicit and len(counts) > _MAX_TYPE_COUNT:
        raise JaxrecError(
            f"data.event_type_column is {column!r}, which has {len(counts):,} distinct values in {source}. "
            f"The maximum is {_MAX_TYPE_COUNT:,}."
        )
    if for_training and not is_explicit and len(counts) > _MAX_DETECTED_TYPE_COUNT:
        return interactions.extend_first_note(
            f"Ignored {column!r}, which has {len(counts):,} distinct values. If they are event types, set "
            "data.event_type_column."
        )
    interactions = replace(interactions, events=interactions.events.with_columns(event_type=event_names))
    return interactions.extend_first_note(
        f"Took event types from {column!r} (data.event_type_column): {format_type_counts(counts)}."
    )
