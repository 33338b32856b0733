"""Builds the item catalog of an update from that of the served model."""

from dataclasses import replace

import numpy as np
import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.common.hashing import compute_fingerprint
from jaxrec.common.logs import get_logger
from jaxrec.config.models import build_catalog
from jaxrec.config.schema import Config
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.dataset import Dataset
from jaxrec.data.feature_table import FeatureTable
from jaxrec.data.id_map import IdMap
from jaxrec.data.items.cells import parse_lists
from jaxrec.data.items.table import ID, ItemTable
from jaxrec.data.readers.roles import normalize_name
from jaxrec.data.time_encoding import TimeEncoder

logger = get_logger(__name__)


def extend_catalog(
    config: Config, served: ItemCatalog, dataset: Dataset, item_table: ItemTable | None
) -> tuple[ItemCatalog, Dataset]:
    """Returns the catalog of all events, and `dataset` with the same items.

    The served items keep their indices, and their order among equal scores, which is that of an export's rows. New
    items follow them in both.

    Args:
        config: The run's config.
        served: The served catalog.
        dataset: The merged events. Its first items are those of `served`.
        item_table: A later item table.

    Raises:
        JaxrecError: If `item_table` is given for a run without one, or has none of the columns that the model reads.
    """
    feature_table = _extend_features(served, item_table)
    if feature_table is not None:
        item_ids = IdMap(dataset.item_ids).append(feature_table.id_map.ids).ids
        dataset = replace(dataset, item_ids=item_ids, metadata=replace(dataset.metadata, items=len(item_ids)))
        new_ids = item_ids[served.item_count :]
        if missing_count := int((~new_ids.is_in(feature_table.id_map.ids.implode())).sum()):
            logger.info(f"{missing_count:,} new items have no features. --items, or items= in Python, adds them.")

    # A parameter with a row for each day needs the time unit and all earlier days to stay.
    days = build_catalog(config.override({"data.time_unit": served.time_encoder.unit_name}), dataset).time_encoder
    time_encoder = TimeEncoder(days.unit_us, np.union1d(days.trained_days, served.time_encoder.trained_days))
    catalog = ItemCatalog.from_dataset(dataset, time_encoder, served.popularity_half_life)
    catalog = replace(catalog, has_baskets=served.has_baskets, has_repurchases=served.has_repurchases)
    tie_break_order = served.tie_break_order
    if tie_break_order is not None:
        new_indices = np.arange(served.item_count + 1, catalog.item_count + 1, dtype=tie_break_order.dtype)
        tie_break_order = np.concatenate([tie_break_order, new_indices])
    catalog = replace(catalog, event_types=served.event_types, feature_table=feature_table)
    return replace(catalog, tie_break_order=tie_break_order), dataset


def _extend_features(served: ItemCatalog, item_table: ItemTable | None) -> FeatureTable | None:
    """Adds the items of `item_table`. An item with a training event keeps the features that it was trained with."""
    table = served.feature_table
    if item_table is None:
        return table
    if table is None:
        raise JaxrecError(
            f"The items of {item_table.source} can't be added, because the model reads no item features. Omit the item "
            "table: an update adds the items of the new events without it."
        )
    kept_ids = table.id_map.ids
    if all(item_table.has_column(column.name) for column in table.encoder.columns):
        kept_ids = kept_ids.filter(kept_ids.is_in(served.item_ids.filter(served.event_counts[1:] > 0).implode()))
    extended = table.add_items(item_table, kept_ids)
    return replace(
        extended,
        attributes=_merge_attributes(table.attributes, item_table),
        fingerprint=compute_fingerprint(table.fingerprint, item_table.fingerprint),
    )


def _merge_attributes(older: ItemTable, newer: ItemTable) -> ItemTable:
    """Returns the rows and columns of both tables. A cell is that of `newer` if it has the row and the column."""
    ids = pl.concat([older.cells[ID], newer.cells[ID]]).unique().sort()
    older_cells, newer_cells = (
        ids.to_frame().join(table.cells, ID, "left", maintain_order="left") for table in (older, newer)
    )
    is_newer = ids.is_in(newer.ids.implode())
    columns = {normalize_name(column.name): column for column in older.columns}
    cells = {key: older_cells[column.name] for key, column in columns.items()}
    for column in newer.columns:
        key, values = normalize_name(column.name), newer_cells[column.name]
        if key not in columns:
            columns[key], cells[key] = column, values
            continue
        old_values = cells[key]
        if values.dtype != old_values.dtype:  # one table has lists, and the other has separated text
            separator = columns[key].separator or "|"
            values, old_values = parse_lists(values, separator), parse_lists(old_values, separator)
        cells[key] = values.zip_with(is_newer, old_values).alias(old_values.name)
    return ItemTable(pl.DataFrame([ids, *cells.values()]), tuple(columns.values()), older.source)
