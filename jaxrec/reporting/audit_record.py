"""The result of an audit, which is also the content of a run's `audit.json`."""

import math
from typing import Any, NotRequired, TypedDict

from rich.console import Group
from rich.table import Table
from rich.text import Text

from jaxrec.common.markup import format_html_table

CURVE_TITLES = {
    "events_over_time": "Events over time",
    "popularity": "Events of each item, by its rank",
    "history_lengths": "Users with at least this many events",
}
_BAR_CHARACTERS = " ▁▂▃▄▅▆▇█"


class SplitStatistics(TypedDict):
    """The test targets of one way to split the log. Floats are fractions."""

    test_users: int
    cold_targets: float  # whose item has no training event
    same_as_previous: float  # whose item is that of the event before
    tied_targets: float  # that share a basket with the event before
    train_after_target: NotRequired[float]  # training events later than a target, averaged over targets


class GivenSplitStatistics(TypedDict):
    """The split that the data itself defines."""

    events: dict[str, int]  # by split
    users: dict[str, int]  # by split
    overlap: dict[str, int]  # the fields of `SplitOverlap`


class LogStatistics(TypedDict):
    """The numbers of an audit. Keys about times and ties are absent from a log that has none."""

    users: int
    items: int
    events: int
    median_length: float
    longest: int
    under_3_events: float  # fraction of users
    over_max_len: float  # fraction of users
    top_percent_share: float  # fraction of events that the most popular 1% of items have
    items_under_5_events: float  # fraction of items
    repeats: float  # fraction of target events
    repeats_per_user: float  # the same fraction, averaged over users
    splits: dict[str, SplitStatistics]  # `given`, or else those of `leave_one_out` and `time` that are possible
    event_types: NotRequired[dict[str, int]]  # the number of events of each type, most frequent first
    target_event_types: NotRequired[list[str]]
    given_split: NotRequired[GivenSplitStatistics]
    tied_pairs: NotRequired[int]
    ties_ascending: NotRequired[float]
    ties_follow_ids: NotRequired[bool]
    sorted_by_item: NotRequired[str]
    first: NotRequired[str]
    last: NotRequired[str]
    duplicates: NotRequired[int]


class Finding(TypedDict):
    """One statistic as a sentence, with its consequence for results."""

    topic: str
    found: str
    meaning: str


class Curve(TypedDict):
    """The points of a plot. `x` holds integers or ISO timestamps."""

    x: list[Any]
    y: list[int]


class Audit(dict[str, Any]):
    """A JSON-serializable dictionary whose entries are also typed attributes. It displays as a table."""

    @property
    def figures(self) -> LogStatistics:
        """The statistics."""
        return self["figures"]

    @property
    def findings(self) -> list[Finding]:
        """The statistics as sentences."""
        return self["findings"]

    @property
    def curves(self) -> dict[str, Curve]:
        """The distributions of `CURVE_TITLES` that the log has."""
        return self["curves"]

    @property
    def notes(self) -> list[str]:
        """What reading and filtering did to the log."""
        return self.get("notes", [])

    def __rich__(self) -> Group:
        table = Table(box=None, show_header=False, pad_edge=False, padding=(0, 1, 1, 0))
        table.add_column(style="bold", no_wrap=True)
        table.add_column(max_width=100)
        for finding in self.findings:
            table.add_row(finding["topic"], Text.assemble(finding["found"], "\n", (finding["meaning"], "dim")))
        for name, title in CURVE_TITLES.items():
            if curve := self.curves.get(name):
                scale = "" if name == "events_over_time" else " on a log scale"
                span = f"{str(curve['x'][0])[:10]} to {str(curve['x'][-1])[:10]}{scale}, peak {max(curve['y']):,}"
                table.add_row("", Text.assemble(f"{title}: {span}\n", _format_sparkline(curve["y"])))
        return Group(*map(Text, self.notes), "", table)

    def _repr_html_(self) -> str:
        rows = [[finding["topic"], finding["found"], finding["meaning"]] for finding in self.findings]
        return format_html_table(["", "Finding", "What it means"], rows)


def _format_sparkline(values: list[int]) -> str:
    max_height, max_value = len(_BAR_CHARACTERS) - 1, max(values)
    return "".join(_BAR_CHARACTERS[math.ceil(max_height * value / max_value)] for value in values)
