"""Describes a log before any training."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxrec.config.schema import Config, Overrides, create_default_config
from jaxrec.data.filters import filter_interactions
from jaxrec.data.indexing import IndexedInteractions
from jaxrec.data.items.loading import load_item_table
from jaxrec.data.readers.columns import parse_interactions
from jaxrec.data.readers.files import convert_to_polars
from jaxrec.data.split_overlap import measure_split_overlap
from jaxrec.data.splitters import TimeSplitter
from jaxrec.datasets.loading import open_source
from jaxrec.reporting.audit_record import Audit, Finding
from jaxrec.reporting.data_statistics import describe_interactions


def audit(data: Any, overrides: Overrides | None = None, items: Any = None) -> Audit:
    """Describes a log's size, popularity, repeats, ties and splits, and how each affects results.

    The filters apply as in training, except that duplicates are kept and ties are not shuffled.

    Args:
        data: A config, the path of a log, or a pandas or Polars frame.
        overrides: `data.*` fields, such as `{"data.user_column": "customer"}`.
        items: An item table as a frame or a path, instead of `data.items_path`.

    Raises:
        JaxrecError: If the log or the item table cannot be read, or a cutoff of the time split is invalid.
    """
    config = data if isinstance(data, Config) else create_default_config()
    if isinstance(data, str | Path):
        config = config.override({"data.path": data})
    data_config = config.override(overrides or {}).data
    if hasattr(data, "columns"):
        interactions = parse_interactions(convert_to_polars(data), data_config, "The frame", for_training=True)
    else:
        _, read_interactions = open_source(data_config)
        interactions = read_interactions()

    interactions = filter_interactions(interactions, replace(data_config, duplicates="keep"))
    if interactions.has_times:  # an invalid cutoff is an error, not a finding
        splitter = TimeSplitter(data_config.validation_from, data_config.test_from)
        splitter.resolve_cutoffs(interactions.events["time"].to_numpy())
    overlap = measure_split_overlap(interactions) if interactions.has_split else None
    indexed = IndexedInteractions.from_interactions(interactions)
    description = describe_interactions(indexed, interactions.has_times, data_config, overlap, interactions.event_types)
    result = Audit(description, notes=list(interactions.notes))
    if (item_table := load_item_table(data_config, items)) is not None:
        result["item_table"] = {
            "items": len(item_table),
            "roles": {column.name: column.role for column in item_table.columns},
            "log_items_missing": int((item_table.get_row_indices(indexed.item_ids) < 0).sum()),
            "items_not_in_log": len(item_table.get_new_ids(indexed.item_ids)),
        }
        result.findings.append(
            Finding(
                topic="Item table",
                found=" ".join([*item_table.notes, *item_table.check_log_ids(indexed.item_ids)]),
                meaning="Items with no training event are ranked by their features. A table that was made after the "
                "test began reveals which items will exist.",
            )
        )
    return result
