"""Migrations of run directories that earlier releases wrote. They apply on reading, and modify no file."""

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from jaxrec.common.fields import flatten_fields
from jaxrec.config.schema import Config
from jaxrec.data.options import DataConfig
from jaxrec.data.time_encoding import SECOND_US, TimeEncoder

if TYPE_CHECKING:
    from jaxrec.storage.run_directory import RunDirectory

# For each field that changed a default behavior, the value that gives the behavior from before the field existed.
_VALUES_BEFORE_FIELD_EXISTED = {
    "train.patience_steps": 0,
    "train.next_basket": False,
    "model.embed_mask_as": "last_item",
    "eval.tied_events": "sequence",
    "data.null_values": [],
    "data.order_column": "",
    "data.basket_column": "",
    "data.event_type_column": "",
    "data.split_column": "",
    "data.time_format_dialect": "polars",
    "data.time_outliers": "keep",
    "data.repeats": "keep",
    "data.popularity_half_life": None,
}
# Shipped configs that set one of those fields, by label. Their value is not a user's request for another run.
_SHIPPED_VALUES = {"sasrec_steam_raw": {"data.repeats": "drop"}}


def migrate_config(saved_config: dict[str, Any], metadata: dict[str, Any] | None) -> dict[str, Any]:
    """Pins a run of an earlier format to the behavior that it was trained with.

    Args:
        saved_config: Content of `config.json`.
        metadata: Content of `data.json`, or None if the directory has none.

    Returns:
        `saved_config` with the pinned values in `settings` and their names in `pinned`.
    """
    if saved_config["format"] >= 3:
        return saved_config
    settings = saved_config["settings"]
    pinned = {name: value for name, value in _VALUES_BEFORE_FIELD_EXISTED.items() if name not in settings}
    if settings["data.duplicates"] == "drop":
        pinned["data.duplicates"] = "drop"  # this was the default, which is now `auto`
    if metadata and not metadata["has_times"] and settings["data.ties"] == "auto":
        pinned["data.ties"] = "keep"  # `auto` rejects a log that is sorted by item id
    if settings["eval.targets"] == "last":
        pinned["eval.targets"] = "last"  # the default before `auto`
    return saved_config | {
        "settings": settings | pinned,
        "pinned": list(pinned),
        "components": {},
        "has_unprefixed_model_name": True,  # a custom class with a built-in's name was stored under that name
    }


def migrate_catalog_metadata(metadata: dict[str, Any], run_directory: "RunDirectory") -> dict[str, Any]:
    """Adds the keys of `clock.json` that run formats 1 and 2 lack. `last_event_time` becomes a lower bound."""
    if "last_event_time" in metadata:
        return metadata
    metadata = {"trends": False, "popularity_half_life": None} | metadata
    time_encoder = TimeEncoder(metadata["unit"], np.array(metadata["trained_days"]))
    if metadata["trends"]:
        last_period_end = int(run_directory.read_table("trends.parquet")["end"].to_numpy().max())
        return metadata | {"last_event_time": (time_encoder.origin_seconds + last_period_end) * SECOND_US}
    return metadata | {"last_event_time": int(time_encoder.trained_days[-1]) * time_encoder.unit_us}


def migrate_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys that `metrics.json` did not have before format 3, in which each target is a basket."""
    migrated: dict[str, Any] = {"metrics": {}} | metrics
    for split in metrics.keys() & {"validation", "test"}:
        results = metrics[split]
        defaults = {"baskets": results["targets"], "tied_share": None, "targets_left_out": None}
        migrated[split] = defaults | results | {"protocol": {"tied_events": "sequence"} | results["protocol"]}
    return migrated


def migrate_rank_table(table: pl.DataFrame) -> pl.DataFrame:
    """Adds the `basket` column to a rank table from before format 3, in which each target is a basket."""
    return table if "basket" in table.columns else table.with_columns(basket=pl.int_range(pl.len()))


def replace_equivalent_pinned_values(
    settings: dict[str, Any], saved_config: dict[str, Any], split_name: str
) -> dict[str, Any]:
    """Returns `settings` with defaults in place of the pinned values that must not separate a run from newer ones.

    Args:
        settings: The values that a report compares, by dotted name.
        saved_config: The result of `migrate_config`.
        split_name: The name of the run's split.
    """
    defaults: dict[str, Any] = {"model.embed_mask_as": "own_vector"}
    if split_name == "leave_one_out":  # every history contains an item of the catalog, so popularity is unused
        defaults["data.popularity_half_life"] = DataConfig.popularity_half_life
    return settings | {name: defaults[name] for name in saved_config.get("pinned", []) if name in defaults}


def find_unfingerprinted_seed(settings: dict[str, Any], protocol: dict[str, Any]) -> int | None:
    """Returns the seed of popular negatives drawn beside supplied ones, which fingerprints before format 3 omit."""
    return protocol["seed"] if settings["eval.popular"] and "negatives_path" in protocol else None


def apply_pinned_settings(config: Config, run_directory: "RunDirectory") -> Config:
    """Returns `config` with the pinned values of the run in `run_directory`, so that its command still resumes it.

    A pinned field that `config` sets to a non-default value is not replaced, and is reported as a difference later.
    """
    if not run_directory.has_file("config.json"):
        return config
    saved_config = run_directory.open(run_directory.path).read_config()
    values = flatten_fields(config)
    defaults = flatten_fields(Config(type(config.model)())) | _SHIPPED_VALUES.get(config.label, {})
    names = [name for name in saved_config.get("pinned", []) if name in values and values[name] == defaults[name]]
    return config.override({name: saved_config["settings"][name] for name in names})
