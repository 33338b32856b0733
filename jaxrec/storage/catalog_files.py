"""Saves a run's item catalog to its run directory, and loads it."""

from dataclasses import asdict

import numpy as np
import polars as pl

from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.event_types import EventTypes
from jaxrec.data.id_map import IdMap
from jaxrec.data.time_encoding import TimeEncoder
from jaxrec.storage.feature_files import load_feature_table, save_feature_table
from jaxrec.storage.migrations import migrate_catalog_metadata
from jaxrec.storage.run_directory import RunDirectory

_TIE_BREAK_COLUMN = "tie_break_rank"  # of items.parquet, from 1; absent if it would equal the row number
_TARGET_COUNT_COLUMN = "target_count"  # of items.parquet; absent if all events are targets


def save_catalog(run_directory: RunDirectory, catalog: ItemCatalog) -> None:
    """Writes `items.parquet`, `clock.json`, and any counts by period and item features."""
    save_feature_table(run_directory, catalog.feature_table)
    items = pl.DataFrame({"item": catalog.item_ids, "count": catalog.event_counts[1:]})
    if catalog.tie_break_order is not None:
        items = items.with_columns(pl.Series(_TIE_BREAK_COLUMN, np.argsort(catalog.tie_break_order)[1:], pl.Int32))
    if catalog.target_counts is not None:
        items = items.with_columns(pl.Series(_TARGET_COUNT_COLUMN, catalog.target_counts[1:]))
    run_directory.write_table("items.parquet", items)
    if catalog.period_counts is not None:
        run_directory.write_table("trends.parquet", catalog.period_counts)
    metadata = {
        "unit": catalog.time_encoder.unit_us,
        "trained_days": catalog.time_encoder.trained_days.tolist(),
        "last_event_time": catalog.last_event_time,
        "trends": catalog.period_counts is not None,
        "popularity_half_life": catalog.popularity_half_life,
        "has_baskets": catalog.has_baskets,
        "has_repurchases": catalog.has_repurchases,
    }
    if catalog.event_types is not None:
        metadata["event_types"] = asdict(catalog.event_types)
    run_directory.write_json("clock.json", metadata)


def load_catalog(run_directory: RunDirectory) -> ItemCatalog:
    """Reads the files that `save_catalog` wrote, in this or an earlier run format."""
    items = run_directory.read_table("items.parquet")
    metadata = migrate_catalog_metadata(run_directory.read_json("clock.json"), run_directory)
    tie_break_order = None
    if _TIE_BREAK_COLUMN in items.columns:
        tie_break_order = np.pad(items[_TIE_BREAK_COLUMN].arg_sort().to_numpy().astype(np.int32) + 1, (1, 0))
    target_counts = None
    if _TARGET_COUNT_COLUMN in items.columns:
        target_counts = np.pad(items[_TARGET_COUNT_COLUMN].to_numpy(), (1, 0))
    return ItemCatalog(
        id_map=IdMap(items["item"]),
        event_counts=np.concatenate([[0], items["count"].to_numpy()]),
        time_encoder=TimeEncoder(metadata["unit"], np.array(metadata["trained_days"])),
        last_event_time=metadata["last_event_time"],
        period_counts=run_directory.read_table("trends.parquet") if metadata["trends"] else None,
        popularity_half_life=metadata["popularity_half_life"],
        tie_break_order=tie_break_order,
        has_baskets=metadata.get("has_baskets", False),
        has_repurchases=metadata.get("has_repurchases", False),
        feature_table=load_feature_table(run_directory),
        event_types=EventTypes.from_json(metadata.get("event_types")),
        target_counts=target_counts,
    )
