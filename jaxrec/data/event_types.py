"""The event types of a log: which are read, which are predicted, and their indices."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.interactions import EXTRA_PREFIX, Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.sequences import IS_TARGET_COLUMN, TYPE_COLUMN, EventSequences

MISSING_TYPE = "(missing)"  # the type of a row whose cell is blank or a null marker
_MAX_LISTED_TYPE_COUNT = 20

# Both patterns match a name in lower case without separators, such as `removefromcart`.
_PURCHASE_REGEX = re.compile(
    r"(product|item|ecommerce|inapp|complete|completed|place|placed)?"
    r"(purchase[ds]?|buys?|bought|orders?|ordered|transactions?|sales?|paid|booking|booked)"
    r"(product|item|placed|complete|completed)?|checkoutcompleted?|alipay"
)
_NEGATIVE_REGEX = re.compile(
    r".*(remov|refund|cancel|delete|dislike|downvote|thumbs?down|notinterested).*"
    r"|(product|item|order|purchase|track)?(returns?|returned|skips?|skipped|hide|hidden|block|blocked)(product|item)?"
    r"|un(like|follow|subscribe|favou?rite|fav|save)(d|ed)?"
)


@dataclass(frozen=True)
class EventTypes:
    """The types of a dataset's events. The field names are stored keys.

    Attributes:
        names: In lower case. Type index `i` is `names[i - 1]`, and 0 is padding or a masked event.
        target_names: The types that are predicted. An event that is passed with no type has the first of them.
        history_names: The types that a model reads.
    """

    names: tuple[str, ...]
    target_names: tuple[str, ...]
    history_names: tuple[str, ...]

    @classmethod
    def from_json(cls, values: Mapping[str, Any] | None) -> Self | None:
        """Inverts `dataclasses.asdict` and JSON encoding."""
        return None if values is None else cls(**{key: tuple(names) for key, names in values.items()})

    @property
    def default_name(self) -> str:
        """The type of an event that is passed with none."""
        return self.target_names[0]

    @property
    def negative_names(self) -> tuple[str, ...]:
        """The types, other than targets, that express no interest in their item."""
        return tuple(name for name in self.names if is_negative_type(name) and name not in self.target_names)

    def get_indices(self, names: Sequence[str]) -> list[int]:
        """Returns the type index of each of `names`."""
        return [self.names.index(name) + 1 for name in names]

    def create_columns(self, event_names: pl.Series) -> dict[str, np.ndarray]:
        """Returns the entries of `EventSequences.columns` for events whose types are all in `names`."""
        type_indices = event_names.cast(pl.Enum(self.names)).to_physical().cast(pl.Int16).to_numpy() + np.int16(1)
        if len(self.target_names) == len(self.names):
            return {TYPE_COLUMN: type_indices}
        is_target = np.isin(type_indices, self.get_indices(self.target_names))
        return {TYPE_COLUMN: type_indices, IS_TARGET_COLUMN: is_target.view(np.int8)}

    def encode(self, interactions: Interactions) -> Interactions:
        """Adds the type columns. Events of other types are dropped, and events with none get `default_name`."""
        if not interactions.has_event_types:
            events = interactions.events.with_columns(event_type=pl.lit(self.default_name))
            interactions = replace(interactions, events=events)
        is_known = interactions.events["event_type"].is_in(self.names)
        if not is_known.all():
            counts = format_type_counts(count_types(interactions.events["event_type"].filter(~is_known)))
            description = f"events of types that the run does not read (data.event_types): {counts}"
            interactions = interactions.replace_events(interactions.events.filter(is_known), description)
        columns = self.create_columns(interactions.events["event_type"])
        events = interactions.events.with_columns(pl.Series(EXTRA_PREFIX + key, columns[key]) for key in columns)
        return replace(interactions, events=events, event_types=self)

    def select_events(self, sequences: EventSequences, names: Sequence[str]) -> EventSequences:
        """Returns `sequences` with only the events whose type is one of `names`."""
        if sequences.type_indices is None or set(names) == set(self.names):
            return sequences
        return sequences.filter_events(np.isin(sequences.type_indices, self.get_indices(names)))


def normalize_type_names(values: pl.Series) -> pl.Series:
    """Converts a column of types to text in lower case. The numeric codes 4 and 4.0 are both `4`."""
    names = values.cast(pl.String).str.strip_chars().str.to_lowercase()
    if names.str.ends_with(".0").any():
        names = names.str.replace(r"^(\d+)\.0$", "$1")
    return names.fill_null(MISSING_TYPE)


def is_purchase_type(name: str) -> bool:
    """Returns whether `name` is a usual name for a purchase."""
    return bool(_PURCHASE_REGEX.fullmatch(re.sub(r"[\W_]", "", name)))


def is_negative_type(name: str) -> bool:
    """Returns whether `name` is a usual name for a removal, a return or a rejection."""
    return bool(_NEGATIVE_REGEX.fullmatch(re.sub(r"[\W_]", "", name)))


def count_types(event_names: pl.Series) -> dict[str, int]:
    """Returns the number of events of each type, most frequent first."""
    counts = event_names.alias("name").value_counts().sort("count", "name", descending=[True, False])
    return dict(counts.iter_rows())


def format_type_counts(counts: Mapping[str, int]) -> str:
    """Returns a list such as `view (1,200), buy (30)`."""
    entries = [f"{name} ({count:,})" for name, count in counts.items()]
    text, omitted_count = ", ".join(entries[:_MAX_LISTED_TYPE_COUNT]), len(entries) - _MAX_LISTED_TYPE_COUNT
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def validate_type_names(requested_names: Sequence[str], names: Sequence[str], field_name: str) -> tuple[str, ...]:
    """Returns the distinct values of a config field in lower case. Raises `JaxrecError` if one is not in `names`."""
    normalized_names = tuple(dict.fromkeys(name.strip().lower() for name in requested_names))
    if requested_names and not names:
        raise JaxrecError(f"{field_name} is set, but this data has no event types. Set data.event_type_column.")
    for name in normalized_names:
        if name not in names:
            raise JaxrecError(f"{field_name} has {name!r}, but the types that are read are {list(names)}.")
    return normalized_names


def resolve_event_types(interactions: Interactions, config: DataConfig) -> Interactions:
    """Applies `data.event_types` and `data.target_event_types` to training data, and notes the targets.

    Raises:
        JaxrecError: If either field names a type that the data does not have.
    """
    log_names = tuple(count_types(interactions.events["event_type"])) if interactions.has_event_types else ()
    requested_names = validate_type_names(config.event_types, log_names, "data.event_types")
    names = tuple(name for name in log_names if name in (requested_names or log_names))
    target_names = validate_type_names(config.target_event_types, names, "data.target_event_types")
    if not names:
        return interactions
    reason = "as data.target_event_types requests"
    if not target_names:
        target_names, reason = _choose_default_targets(names)
    sorted_names = tuple(sorted(names))
    interactions = EventTypes(sorted_names, target_names, sorted_names).encode(interactions)
    note = f"The target event types are {', '.join(target_names)}, {reason}."
    if other_names := [name for name in names if name not in target_names]:
        note += f" Events of {', '.join(other_names)} are history: they are not evaluated, and do not count as seen."
    return interactions.add_note(note)


def _choose_default_targets(names: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
    if purchase_names := tuple(filter(is_purchase_type, names)):
        return purchase_names, "which name a purchase (data.target_event_types)"
    positive_names = tuple(name for name in names if not is_negative_type(name))
    return positive_names or names, "because no type has a usual name for a purchase (data.target_event_types)"
