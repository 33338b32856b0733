"""Plots of a comparison group and of an audit. A row that lacks a plot's values is omitted from that plot."""

import base64
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from jaxrec.common.markup import escape_html
from jaxrec.reporting.audit_record import CURVE_TITLES, Curve
from jaxrec.reporting.grouping import ComparisonGroup, SeedGroup

# Names are user-provided text, so a dollar sign must not start mathematics. Publishers require Type 42 fonts.
_RC_PARAMS: Any = {
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MARKERS = "osD^vPX"
_CUTOFFS = (1, 2, 5, 10, 20, 50, 100)
_SLICE_NAMES = ("history length", "target popularity", "target", "ties")
_MAX_TWO_COLUMN_LABEL_LENGTH = 32
_MAX_LISTED_PAIR_COUNT = 3

StyledRows = list[tuple[SeedGroup, dict[str, Any]]]  # each row, with its keyword arguments for `Axes.plot`


@dataclass(frozen=True)
class Plot:
    """A Matplotlib figure with a caption, which displays in a notebook."""

    name: str
    caption: str
    figure: Figure

    def render(self, file_format: str) -> bytes:
        """Returns the figure in a format such as `pdf`, `svg` or `png`."""
        with mpl.rc_context(_RC_PARAMS), io.BytesIO() as file:
            self.figure.savefig(file, format=file_format, dpi=150, bbox_inches="tight")
            return file.getvalue()

    def _repr_html_(self) -> str:
        image = f"data:image/svg+xml;base64,{base64.b64encode(self.render('svg')).decode()}"
        caption = escape_html(self.caption)
        return f'<figure><img src="{image}" alt="{caption}"><figcaption>{caption}</figcaption></figure>'


def create_result_plots(group: ComparisonGroup) -> Iterator[Plot]:
    """Yields the learning curves and the plots of test metrics."""
    rows = _assign_styles(group)
    if any(row.runs[0].read_optional_json("history.json") for row in group.rows):
        caption = "Learning curves on validation, with a line for each seed."
        yield _create_plot("learning", caption, partial(_draw_learning_curves, rows=rows))
    caption = "Test NDCG on the full catalog against the cutoff K."
    yield _create_plot("cutoffs", caption, partial(_draw_cutoffs, rows=rows))

    if trained_rows := [(row, style) for row, style in rows if not row.is_scored]:
        caption = f"Sampled against full-catalog test metrics. {_describe_order_changes(trained_rows)}"
        yield _create_plot("protocols", caption, partial(_draw_protocols, rows=trained_rows))
        caption = "Test quality against the time spent training and validating."
        yield _create_plot("cost", caption, partial(_draw_cost, rows=trained_rows))

    rows = [(row, style) for row, style in rows if all("ndcg@10" in run.metrics["test"]["full"] for run in row.runs)]
    for name in _SLICE_NAMES:
        if rows and all(len(run.metrics["test"]["slices"].get(name, ())) > 1 for row, _ in rows for run in row.runs):
            caption = f"Test NDCG@10 by {name}, with the number of targets in each slice."
            yield _create_plot(f"slices-{name.replace(' ', '-')}", caption, partial(_draw_slices, rows=rows, name=name))


def create_temporal_plots(group: ComparisonGroup) -> Iterator[Plot]:
    """Yields the plots of each row's `probes.json`."""
    probed_rows = []
    for row_number, (row, style) in enumerate(_assign_styles(group), 1):
        if not (probes := row.runs[0].read_optional_json("probes.json")):
            continue
        probed_rows.append((row, style))
        if "attention" in probes:
            caption = f"{row.name}: each head's attention against the gap between two events of a user."
            yield _create_plot(f"attention-{row_number}", caption, partial(_draw_attention, probes=probes))
    if probed_rows:
        caption = (
            "Similarity of a user's last position to other users' positions, with and without the contrastive loss."
        )
        yield _create_plot("similarity", caption, partial(_draw_similarity, rows=probed_rows))


def create_audit_plots(curves: dict[str, Curve]) -> Iterator[Plot]:
    """Yields a plot for each of an audit's curves."""
    for name, title in CURVE_TITLES.items():
        if name in curves:
            yield _create_plot(
                name.replace("_", "-"), f"{title}.", partial(_draw_audit_curve, name=name, curve=curves[name])
            )


def _create_plot(name: str, caption: str, draw: Callable[[Axes], None]) -> Plot:
    with mpl.rc_context(_RC_PARAMS):
        figure = Figure(figsize=(4.8, 3))
        axes = figure.subplots()
        draw(axes)
        # The legend uses `gid`, because Matplotlib hides a `label` that starts with an underscore.
        artists = {str(artist.get_gid()): artist for artist in axes.get_children() if artist.get_gid()}
        if artists:
            column_count = 2 if max(map(len, artists)) <= _MAX_TWO_COLUMN_LABEL_LENGTH else 1
            axes.legend(
                artists.values(),
                artists,
                frameon=False,
                loc="upper center",
                bbox_to_anchor=(0.5, -0.2),
                ncols=column_count,
            )
    return Plot(name, caption, figure)


def _assign_styles(group: ComparisonGroup) -> StyledRows:
    """Gives each row one color and marker for all plots."""
    return [
        (row, {"color": f"C{index % 10}", "marker": _MARKERS[index % len(_MARKERS)], "markersize": 5, "gid": row.name})
        for index, row in enumerate(group.rows)
    ]


def _compute_mean_ndcg(row: SeedGroup, protocol: str) -> float:
    return float(np.mean([run.metrics["test"][protocol]["ndcg@10"] for run in row.runs]))


def _draw_learning_curves(axes: Axes, rows: StyledRows) -> None:
    for row, style in rows:
        for run in row.runs:
            if records := [record for record in run.read_optional_json("history.json") or [] if "validation" in record]:
                epochs = [record["epoch"] for record in records]
                values = [record["validation"]["full"]["ndcg@10"] for record in records]
                axes.plot(epochs, values, linewidth=1, markevery=[int(np.argmax(values))], **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Epoch", ylabel="Validation NDCG@10, full catalog")


def _draw_cutoffs(axes: Axes, rows: StyledRows) -> None:
    for row, style in rows:
        values_by_cutoff = [row.compute_values("full", f"ndcg@{cutoff}") for cutoff in _CUTOFFS]
        axes.plot(_CUTOFFS, [np.nan if values is None else values.mean() for values in values_by_cutoff], **style)
    axes.set(xscale="log", xlabel="K", ylabel="NDCG@K, full catalog")
    axes.set_xticks(_CUTOFFS, map(str, _CUTOFFS))


def _find_discordant_pairs(rows: StyledRows) -> list[tuple[SeedGroup, SeedGroup]]:
    """Returns the pairs whose first row is better on sampled negatives, and worse on the full catalog."""
    results = [(row, _compute_mean_ndcg(row, "sampled"), _compute_mean_ndcg(row, "full")) for row, _ in rows]
    return [
        (first, second)
        for first, first_sampled, first_full in results
        for second, second_sampled, second_full in results
        if first_sampled > second_sampled and first_full < second_full
    ]


def _describe_order_changes(rows: StyledRows) -> str:
    if not (pairs := _find_discordant_pairs(rows)):
        return "Both put the models in the same order."
    clauses = [
        f"{first.name} leads {second.name} only on sampled negatives"
        for first, second in pairs[:_MAX_LISTED_PAIR_COUNT]
    ]
    if len(pairs) > _MAX_LISTED_PAIR_COUNT:
        clauses.append(f"and {len(pairs) - _MAX_LISTED_PAIR_COUNT} more")
    return f"Dashed lines join models whose order changes: {'; '.join(clauses)}."


def _draw_protocols(axes: Axes, rows: StyledRows) -> None:
    for pair in _find_discordant_pairs(rows):
        sampled_values = [_compute_mean_ndcg(row, "sampled") for row in pair]
        full_values = [_compute_mean_ndcg(row, "full") for row in pair]
        axes.plot(sampled_values, full_values, "--", color="0.5", linewidth=1)
    for row, style in rows:
        axes.plot(_compute_mean_ndcg(row, "sampled"), _compute_mean_ndcg(row, "full"), linestyle="", **style)
    axes.set(xlabel="NDCG@10, sampled negatives", ylabel="NDCG@10, full catalog")


def _draw_cost(axes: Axes, rows: StyledRows) -> None:
    for row, style in rows:
        axes.plot(row.train_s / 60, _compute_mean_ndcg(row, "full"), linestyle="", **style)
    axes.set(xlabel="Minutes", ylabel="NDCG@10, full catalog")


def _draw_slices(axes: Axes, rows: StyledRows, name: str) -> None:
    first_row, _ = rows[0]
    slices = first_row.runs[0].metrics["test"]["slices"][name]
    for row, style in rows:
        values = [
            [run.metrics["test"]["slices"][name][label]["full"]["ndcg@10"] for label in slices] for run in row.runs
        ]
        axes.plot(range(len(slices)), np.mean(values, axis=0), linewidth=1, **style)
    axes.set_xticks(range(len(slices)), [f"{label}\n{results['targets']:,}" for label, results in slices.items()])
    axes.set(ylabel="NDCG@10, full catalog")


def _configure_gap_axis(axes: Axes, unit: str) -> None:
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.set_xlim(left=-0.2)
    axes.set_xlabel(f"{unit.capitalize()}s apart, at least")


def _draw_attention(axes: Axes, probes: dict[str, Any]) -> None:
    axes.axhline(1, color="0.7", linewidth=1)
    for head, curve in probes["attention"].items():
        axes.plot(curve["x"], curve["y"], marker=".", gid=head)
    _configure_gap_axis(axes, probes["unit"])
    axes.set_ylabel("Attention, relative to uniform")


def _draw_similarity(axes: Axes, rows: StyledRows) -> None:
    row_probes = [row.runs[0].read_optional_json("probes.json") for row, _ in rows]
    for (row, style), probes in zip(rows, row_probes, strict=True):
        if row.runs[0].settings["contrastive.weight"] > 0:
            style = style | {"gid": f"{row.name}, with TCL", "linestyle": "-"}
        else:
            style = style | {"gid": f"{row.name}, without TCL", "linestyle": "--"}
        axes.plot(probes["similarity"]["x"], probes["similarity"]["y"], **style)
    _configure_gap_axis(axes, row_probes[0]["unit"])
    axes.set_ylabel("Mean cosine")


def _draw_audit_curve(axes: Axes, name: str, curve: Curve) -> None:
    if name == "events_over_time":
        start_times: Any = [datetime.fromisoformat(start_time) for start_time in curve["x"]]
        axes.fill_between(start_times, curve["y"], step="post")
        axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))
        axes.set(ylabel="Events in each period", ylim=(0, None))
        return
    axes.loglog(curve["x"], curve["y"])
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:,.0f}")
        axis.set_minor_formatter("")
    if name == "popularity":
        axes.set(xlabel="Rank", ylabel="Events")
    else:
        axes.set(xlabel="Events", ylabel="Users")
