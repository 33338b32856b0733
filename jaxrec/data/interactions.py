"""The table of events that every reader produces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Self

import polars as pl

if TYPE_CHECKING:
    from jaxrec.data.event_types import EventTypes

EXTRA_PREFIX = "extra."


@dataclass(frozen=True)
class Interactions:
    """A log's events in input order. No column has nulls, and every filter keeps all columns.

    | Column | Type | Present |
    |---|---|---|
    | `user`, `item` | String | Always |
    | `time` | Int64, microseconds since 1970 in UTC | If the log has times |
    | `order` | Int64 or Float64; sorts a user's events after `time` | With an order column, or baskets without times |
    | `rating` | Numeric | With `data.min_rating` |
    | `event_type` | String in lower case | With an event type column |
    | `extra.NAME` | Int64 or Float64 | For each entry of `EventSequences.columns` |
    | `split` | Int8: 0 train, 1 validation, 2 test | With a given split, in training |
    """

    events: pl.DataFrame
    notes: tuple[str, ...] = ()  # messages for the user on how the events were read and filtered
    # Maps an index of `events` to its row in the input. None once events have been filtered.
    format_row: Callable[[int], str] | None = field(default=None, compare=False, repr=False)
    # The types that the `user` and `item` columns had in the input.
    id_dtypes: Mapping[str, pl.DataType] = field(default_factory=dict, compare=False, repr=False)
    event_types: "EventTypes | None" = None  # set by `EventTypes.encode`

    @property
    def has_event_types(self) -> bool:
        return "event_type" in self.events.columns

    @property
    def has_times(self) -> bool:
        return "time" in self.events.columns

    @property
    def has_order(self) -> bool:
        return "order" in self.events.columns

    @property
    def has_split(self) -> bool:
        return "split" in self.events.columns

    @property
    def sort_columns(self) -> list[str]:
        """The columns that sort a user's events, primary key first."""
        return list_sort_columns(self.events)

    def add_note(self, note: str) -> Self:
        """Returns a copy with `note` appended."""
        return replace(self, notes=(*self.notes, note))

    def extend_first_note(self, text: str) -> Self:
        """Returns a copy with `text` appended to the note on the selected columns."""
        return replace(self, notes=(f"{self.notes[0]} {text}", *self.notes[1:]))

    def replace_events(self, remaining_events: pl.DataFrame, description: str) -> Self:
        """Returns a copy with a subset of the events, and the note `Dropped COUNT DESCRIPTION.` if it is smaller."""
        dropped_count = len(self.events) - len(remaining_events)
        if not dropped_count:
            return self
        return replace(self, events=remaining_events, format_row=None).add_note(
            f"Dropped {dropped_count:,} {description}."
        )


def list_sort_columns(events: pl.DataFrame) -> list[str]:
    """Returns those of `time` and `order` that `events` has."""
    return [name for name in ("time", "order") if name in events.columns]


def list_event_keys(events: pl.DataFrame) -> list[str]:
    """Returns the columns in which two rows of `events` are equal if they are the same event."""
    return [name for name in ("user", "item", "event_type", "time", "order") if name in events.columns]


def format_iso_timestamp(timestamp_us: int) -> str:
    """Formats microseconds since 1970 as an ISO date and time, or as a date at midnight."""
    return (datetime(1970, 1, 1) + timedelta(microseconds=int(timestamp_us))).isoformat(" ").removesuffix(" 00:00:00")
