"""Reads an item table that was made after training, and adds its items to a run's catalog."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxrec.common.errors import JaxrecError
from jaxrec.common.logs import get_logger
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.items.loading import load_item_table
from jaxrec.data.items.table import ItemTable
from jaxrec.data.options import DataConfig

logger = get_logger(__name__)


def load_later_table(items: Any, item_embeddings: str | Path | None, run_config: DataConfig) -> ItemTable:
    """Loads the arguments of `Recommender.add_items`. The run's own input files are not read."""
    embeddings_path = None if item_embeddings is None else os.fspath(item_embeddings)
    config = replace(
        run_config,
        items_path=None,
        item_embeddings_path=embeddings_path,
        item_roles=(),
        # As a log's column name, the run's id column is preferred but not required.
        item_id_column=None,
        item_column=run_config.item_id_column or run_config.item_column,
    )
    if (item_table := load_item_table(config, items)) is None:
        raise JaxrecError("add_items needs `items`, `item_embeddings` or both.")
    for note in item_table.notes:
        if note.startswith("Dropped"):
            logger.info(note)
    return item_table


def add_table_items(trained_catalog: ItemCatalog, catalog: ItemCatalog, item_table: ItemTable) -> ItemCatalog:
    """Returns `catalog` with the items of `item_table`.

    Trained items keep their features. Other known items take those of `item_table`, unless it lacks a column that the
    model reads. A table with none of those columns adds no item.

    Args:
        trained_catalog: The catalog of the run's checkpoint.
        catalog: That catalog with the items that were added so far.
        item_table: A result of `load_later_table`.

    Raises:
        JaxrecError: If the model reads no item features.
    """
    if catalog.feature_table is None:
        return catalog.add_cold_items(item_table)  # raises the error
    columns = catalog.feature_table.encoder.columns
    present_count = sum(item_table.has_column(column.name) for column in columns)
    new_count = len(item_table.get_new_ids(catalog.item_ids))
    if not present_count:
        logger.warning(
            f"{item_table.source} has none of the columns that the model reads, {[column.name for column in columns]}. "
            f"It is used only for conditions in `allowed` and `blocked`, and its {new_count:,} new items are not added."
        )
        return catalog
    if present_count == len(columns):
        catalog = replace(trained_catalog, feature_table=catalog.feature_table)
    catalog = catalog.add_cold_items(item_table)
    logger.info(f"Added {new_count:,} new items from {item_table.source}, which has {len(item_table):,}.")
    if new_count == len(item_table) > trained_catalog.item_count / 2:
        logger.warning(
            f"No id in {item_table.source} is one of the model's: compare {item_table.ids.head(3).to_list()} with "
            f"{catalog.item_ids.head(3).to_list()}."
        )
    return catalog
