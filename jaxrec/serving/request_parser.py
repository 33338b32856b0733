"""Reads the arguments of a serving call with the settings that the run's own data was read with."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import FieldScope, iterate_fields, override_fields
from jaxrec.common.logs import get_logger
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.columns import parse_interactions
from jaxrec.data.readers.files import convert_to_polars
from jaxrec.data.readers.nested import list_nested_fields
from jaxrec.data.readers.roles import find_matching_columns
from jaxrec.serving.arguments import Histories, ItemSelection
from jaxrec.serving.attributes import ItemAttributes
from jaxrec.serving.item_lists import parse_item_list
from jaxrec.serving.requests import Requests
from jaxrec.serving.restrictions import Restrictions

logger = get_logger(__name__)


@dataclass(frozen=True)
class _DataSection:
    """Gives the fields of a `DataConfig` their dotted names."""

    data: DataConfig


@dataclass(frozen=True)
class RequestParser:
    """Converts histories and item lists to the indices of a run's catalog."""

    catalog: ItemCatalog
    attributes: ItemAttributes
    run_config: DataConfig
    run_shuffled_ties: bool

    def apply_overrides(self, overrides: Mapping[str, Any] | None) -> DataConfig:
        """Returns the run's data config with a call's `data.*` overrides.

        Raises:
            JaxrecError: If a field is unknown, has an invalid value, or determines the trained model.
        """
        config = self.run_config
        if self.catalog.event_types is None:
            config = replace(config, event_type_column="")
        if not overrides:
            return config
        section = _DataSection(config)
        model_field_names = {field.name for field in iterate_fields(section) if field.scope is not FieldScope.DATA}
        model_field_names |= {"data.event_types", "data.target_event_types"}
        if self.catalog.event_types is None:
            model_field_names.add("data.event_type_column")
        for name in overrides:
            if not name.startswith("data.") or name in model_field_names:
                raise JaxrecError(
                    f"{name} is part of the trained model. recommend takes only the data.* fields that control reading."
                )
        return override_fields(section, overrides).data

    def parse_histories(self, histories: Histories, config: DataConfig) -> Requests:
        """Parses the `histories` argument of `Recommender.recommend`."""
        if not hasattr(histories, "columns"):
            return Requests.from_lists(histories, self.catalog)
        frame = convert_to_polars(histories)
        config = self._omit_absent_columns(frame, config)
        interactions = parse_interactions(frame, config, "The frame")
        for note in interactions.notes:
            if note.startswith("Dropped"):
                logger.info(note)
        id_dtypes = dict(interactions.id_dtypes)
        for role in id_dtypes:  # parsing converts a categorical column to text before it records the type
            for name in find_matching_columns(role, frame.columns, config):
                if frame[name].dtype in (pl.Categorical, pl.Enum):
                    id_dtypes[role] = frame[name].dtype
        return self.create_requests(replace(interactions, id_dtypes=id_dtypes), config)

    def create_requests(self, interactions: Interactions, config: DataConfig) -> Requests:
        """Groups parsed events by user. With `data.ties=auto`, ties are shuffled if the run shuffled its own."""
        if (
            config.event_type_column not in (None, "", self.run_config.event_type_column)
            and not interactions.has_event_types
        ):
            raise JaxrecError(f"data.event_type_column is {config.event_type_column!r}, but there is no such column.")
        shuffle_ties = self.run_shuffled_ties if config.ties == "auto" else config.ties == "shuffle"
        return Requests.from_interactions(interactions, self.catalog, config, shuffle_ties)

    def parse_restrictions(
        self, allowed: ItemSelection | None, blocked: ItemSelection | None, config: DataConfig, key_role: str
    ) -> Restrictions:
        """Parses `allowed` and `blocked`. See `parse_item_list`."""
        return Restrictions(
            allowed=parse_item_list(allowed, "allowed", self.catalog, self.attributes, config, key_role),
            blocked=parse_item_list(blocked, "blocked", self.catalog, self.attributes, config, key_role),
        )

    def _omit_absent_columns(self, frame: pl.DataFrame, config: DataConfig) -> DataConfig:
        """Unsets the run's column names and minimum rating if `frame` lacks those columns. Overrides are kept."""
        nested_names = list_nested_fields(frame.schema)
        names = [*frame.columns, *nested_names, *(name.rpartition(".")[2] for name in nested_names)]
        for role in "user", "item", "time", "order":
            field = f"{role}_column"
            is_inherited = getattr(config, field) == getattr(self.run_config, field)
            if getattr(config, field) and is_inherited and not find_matching_columns(role, names, config):
                config = override_fields(config, {field: None})
        if config.min_rating == self.run_config.min_rating and not find_matching_columns("rating", names, config):
            config = override_fields(config, {"min_rating": None})
        return config
