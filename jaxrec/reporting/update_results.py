"""An update's results: the content of `update.json`, which displays as a table in a terminal or a notebook."""

from typing import Any, TypedDict

from rich.console import Group
from rich.table import Table
from rich.text import Text

from jaxrec.common.markup import escape_html, format_html_table
from jaxrec.evaluation.records import SplitResults

_MAX_DISPLAYED_SCORE_COUNT = 8
_HEADER = ("scored on", "users", "HR@10", "NDCG@10", "95% interval", "unknown targets")

# `events` names what was scored, and `interval` is the 95% confidence interval of `ndcg@10`.
Score = TypedDict(
    "Score",
    {"events": str, "users": int, "hr@10": float, "ndcg@10": float, "interval": Any, "cold_share": float},
)


def create_score(events: str, results: SplitResults) -> Score:
    """Returns the main figures of the full ranking in `results`."""
    return {
        "events": events,
        "users": results["users"],
        "hr@10": results["full"]["hr@10"],
        "ndcg@10": results["full"]["ndcg@10"],
        "interval": results["intervals"]["full"]["ndcg@10"],
        "cold_share": results["cold_share"],
    }


def format_drift(score: Score, earlier_scores: list[Score]) -> str:
    """Returns a sentence that gives the score on the new events beside the last earlier one."""
    text = f"Before the update, full-catalog NDCG@10 on the new events is {_format_ndcg(score)}."
    if not earlier_scores:
        return text
    return f"{text} On {earlier_scores[-1]['events']}, it was {_format_ndcg(earlier_scores[-1])}."


class UpdateResults(dict[str, Any]):
    """The content of `update.json`.

    `before_update` has the old model's results on the new events, as in `results["before_update"]["full"]["ndcg@10"]`,
    or is None if none could be scored. `scores` lists the main figures of the first run's test and of every update
    since. `added` and `data` count the new and all `users`, `items` and `events`.
    """

    def __rich__(self) -> Group:
        table = Table(*_HEADER, box=None, pad_edge=False)
        for row in self._create_rows():
            table.add_row(*map(Text, row))
        return Group(Text(self._format_title(), "bold"), table, Text(self._format_note()))

    def _repr_html_(self) -> str:
        table = format_html_table(_HEADER, self._create_rows())
        return f"<b>{escape_html(self._format_title())}</b>{table}<p>{escape_html(self._format_note())}</p>"

    def _format_title(self) -> str:
        added = self["added"]
        return (
            f"Update {self['number']} added {added['events']:,} events, {added['users']:,} users and "
            f"{added['items']:,} items"
        )

    def _format_note(self) -> str:
        note = "Each row ranks the full catalog with a model that had not been trained on those events."
        return note if self["before_update"] else f"{note} No event of this update could be scored."

    def _create_rows(self) -> list[list[str]]:
        scores = self["scores"]
        return [
            [
                score["events"],
                f"{score['users']:,}",
                f"{score['hr@10']:.4f}",
                f"{score['ndcg@10']:.4f}",
                _format_interval(score),
                f"{score['cold_share']:.1%}",
            ]
            for score in scores[:1] + scores[1:][1 - _MAX_DISPLAYED_SCORE_COUNT :]
        ]


def _format_ndcg(score: Score) -> str:
    return f"{score['ndcg@10']:.4f} ({score['users']:,} users, 95% interval {_format_interval(score)})"


def _format_interval(score: Score) -> str:
    low, high = score["interval"]
    return f"{low:.4f} to {high:.4f}"
