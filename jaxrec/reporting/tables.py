"""Renders one comparison table for the terminal, or as Markdown, LaTeX, HTML or a data frame."""

import enum
import math
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import polars as pl
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from jaxrec.common.markup import (
    Html,
    escape_html,
    escape_latex,
    escape_markdown,
    format_html_table,
    format_markdown_table,
)
from jaxrec.reporting.comparison import SIGNIFICANCE_LEVEL, MetricComparison
from jaxrec.reporting.finished_runs import is_rank_metric
from jaxrec.reporting.grouping import ComparisonGroup, SeedGroup
from jaxrec.reporting.results import has_multi_item_baskets

METHOD_NOTE = (
    "Values are the mean over seeds, with the standard deviation where there are several. The best is in bold and the "
    f"runner-up is underlined. A star means that the best beats every other row at p < {SIGNIFICANCE_LEVEL}, in "
    "two-sided paired t-tests over users, Holm-corrected over all pairs of rows in that column. The interval is a 95% "
    "bootstrap over users, for the best minus the runner-up. Both use each user's mean over seeds: they cover "
    "variation over users, not variation over seeds."
)
_TRUNCATION_NOTE = (
    "† The best epoch of a run was its last, or the run diverged, so the model may be undertrained and this table has "
    "no stars. Raise train.epochs to continue it."
)
_COLD_TARGET_NOTE = (
    "A cold target has no training event. The columns of warm and cold targets are for the full catalog. Sampled "
    "negatives include no item that only the item table adds, so they favor a model that ranks such items high."
)
# A table within both limits fits a line of 17 cm.
_MAX_LATEX_METRIC_COLUMNS = 5
_MAX_LATEX_LABEL_LENGTH = 30
_BLANK_CELL_NOTE = "A blank cell has no value, and is excluded from its column's comparison."


class Emphasis(enum.Enum):
    """How a cell is highlighted. The values are Rich styles."""

    NONE = ""
    BEST = "bold"
    RUNNER_UP = "underline"


@dataclass(frozen=True)
class Cell:
    text: str = ""
    emphasis: Emphasis = Emphasis.NONE


@dataclass(frozen=True)
class ComparisonTable:
    """The rows of `group`, with one column for each protocol and metric."""

    group: ComparisonGroup
    columns: list[MetricComparison]
    shows_training_time: bool = False

    @property
    def caption(self) -> str:
        """The data, the protocol, and any caveat that affects the comparison."""
        metrics = self.group.first_run.metrics
        test, split = metrics["test"], metrics["data"]["split"].replace("_", "-")
        seen_item_rule = "excluded from" if test["protocol"]["exclude_seen"] else "kept in"
        sentences = [
            f"{self.group.title}: {test['users']:,} test users, {split} split, "
            f"seen items {seen_item_rule} the full ranking."
        ]
        if has_multi_item_baskets(test):
            sentences.append("Targets are whole baskets, predicted from earlier baskets.")
        if tied_share := test["tied_share"]:
            sentences.append(f"{tied_share:.1%} of targets have events of their own basket in their history.")
        if self.group.has_truncated_runs:
            sentences.append(_TRUNCATION_NOTE)
        for row in self.group.rows:
            sentences.extend(self._describe_scored_lists(row))
        if any(column.protocol == "full_cold" for column in self.columns):
            sentences.append(_COLD_TARGET_NOTE)
        for row in self.group.rows:
            if any(shares := [run.metrics["test"].get("cold_list_share") for run in row.runs]):
                sentences.append(f"Cold items fill {np.mean(shares):.1%} of the top-10 lists of {row.name}.")
        if any(np.isnan(column.means).any() for column in self.columns):
            sentences.append(_BLANK_CELL_NOTE)
        return " ".join([*sentences, self.group.remark]).strip()

    def render_terminal(self) -> Group:
        """Returns the caption and the table as a Rich renderable."""
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for title in self._format_header("\n"):
            table.add_column(Text(title), overflow="fold")
        for row in self._create_body() + self._create_footer():
            table.add_row(*(Text(cell.text, cell.emphasis.value) for cell in row))
        return Group(Text(self.caption, "bold"), table, "")

    def render_markdown(self) -> str:
        """Returns the caption and the table as Markdown."""
        header = [escape_markdown(title) for title in self._format_header(", ")]
        rows = _format_cells(self._create_body() + self._create_footer(), escape_markdown, "**{}**", "<u>{}</u>")
        return f"{escape_markdown(self.caption)}\n\n{format_markdown_table(header, rows)}"

    def render_html(self) -> str:
        """Returns the caption and the table as an HTML fragment."""
        rows = _format_cells(self._create_body() + self._create_footer(), escape_html, "<b>{}</b>", "<u>{}</u>")
        table = format_html_table(self._format_header(", "), [list(map(Html, row)) for row in rows])
        return f'<p>{escape_html(self.caption)}</p><div class="wide">{table}</div>'

    def render_latex(self) -> str:
        """Returns a LaTeX `table` environment, which needs the package booktabs. Many columns are split into parts."""
        caption = f"{self.caption} {METHOD_NOTE}" if len(self.group.rows) > 1 else self.caption
        part_size = math.ceil(len(self.columns) / math.ceil(len(self.columns) / _MAX_LATEX_METRIC_COLUMNS))
        parts = [
            replace(self, columns=self.columns[start : start + part_size])._render_latex_tabular()
            for start in range(0, len(self.columns), part_size)
        ]
        lines = [
            r"\begin{table}",
            r"\centering\scriptsize\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{escape_latex(caption)}}}",
            "\n\\par\\medskip\n".join(parts),
        ]
        return "\n".join([*lines, r"\end{table}", ""])

    def _render_latex_tabular(self) -> str:
        alignments = "l" + "r" * (len(self._leading_titles) - 1) + "c" * len(self.columns)
        metric_titles = [*self._leading_titles, *(column.metric.upper() for column in self.columns)]
        lines = [
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            *self._format_latex_protocol_header(),
            *_format_latex_rows([[Cell(title) for title in metric_titles]]),
            r"\midrule",
            *_format_latex_rows(self._create_body()),
        ]
        if footer := self._create_footer():
            lines += [r"\midrule", *_format_latex_rows(footer)]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])

    def to_frame(self) -> pl.DataFrame:
        """Returns a row for each model, protocol and metric."""
        key, records = self.group.first_run.comparison_key, []
        for row_index, row in enumerate(self.group.rows):
            for column in self.columns:
                is_best = row_index == column.best_index
                low, high = column.difference_interval if is_best and column.difference_interval else (np.nan, np.nan)
                record = {
                    "data": self.group.title,
                    "model": row.name,
                    "seeds": len(row.runs),
                    "protocol": column.protocol,
                    "metric": column.metric,
                    "mean": column.means[row_index],
                    "std": column.standard_deviations[row_index],
                    "p_against_best": column.p_values[row_index],
                    "gain": column.relative_gain if is_best and column.relative_gain is not None else np.nan,
                    "difference_low": low,
                    "difference_high": high,
                    "data_fingerprint": key.data_fingerprint,
                    "protocol_fingerprint": key.protocol_fingerprint,
                    "truncated": row.is_truncated,
                }
                if self.shows_training_time:
                    record["train_s"] = row.train_s
                records.append(record)
        return pl.DataFrame(records).fill_nan(None)

    @property
    def _leading_titles(self) -> list[str]:
        return ["Model", "Seeds", "Training, min"] if self.shows_training_time else ["Model", "Seeds"]

    def _describe_scored_lists(self, row: SeedGroup) -> Iterator[str]:
        summaries = {run.metrics["seed"]: run.list_summary for run in row.runs if run.list_summary}
        if not summaries:
            return
        max_length = min(summary.max_length for summary in summaries.values())
        yield f"{row.name} is scored from lists of up to {max_length:,} items."
        cutoffs = [int(column.metric.partition("@")[2]) for column in self.columns if is_rank_metric(column.metric)]
        largest_cutoff = max((cutoff for cutoff in cutoffs if cutoff <= max_length), default=0)
        for seed, summary in summaries.items():
            if sentences := summary.describe_adjustments(largest_cutoff):
                yield " ".join([f"Seed {seed}:", *sentences] if len(summaries) > 1 else sentences)

    def _format_header(self, separator: str) -> list[str]:
        metric_titles = [f"{column.metric.upper()}{separator}{column.protocol_title}" for column in self.columns]
        return self._leading_titles + metric_titles

    def _format_latex_protocol_header(self) -> list[str]:
        """Returns a line with each protocol's title above its columns, and a line with a rule below each title."""
        cells, rules = [""] * len(self._leading_titles), []
        last_column_number = len(cells)
        for title, columns in groupby(self.columns, lambda column: column.protocol_title):
            column_count = len(list(columns))
            cells.append(rf"\multicolumn{{{column_count}}}{{c}}{{{title}}}")
            rules.append(rf"\cmidrule(lr){{{last_column_number + 1}-{last_column_number + column_count}}}")
            last_column_number += column_count
        return [" & ".join(cells) + r" \\", "".join(rules)]

    def _create_body(self) -> list[list[Cell]]:
        body, allows_star = [], not self.group.has_truncated_runs
        for row_index, row in enumerate(self.group.rows):
            cells = [Cell(f"{row.name} †" if row.is_truncated else row.name), Cell(str(len(row.runs)))]
            if self.shows_training_time:
                cells.append(Cell() if row.is_scored else Cell(f"{row.train_s / 60:.1f}"))
            body.append(cells + [_create_metric_cell(column, row_index, allows_star) for column in self.columns])
        return body

    def _create_footer(self) -> list[list[Cell]]:
        if len(self.group.rows) < 2:
            return []
        formatters = {
            "Gain over the runner-up": _format_gain,
            "Difference, 95% interval": _format_difference_interval,
            "Corrected p": _format_p_value,
        }
        padding = [Cell()] * (len(self._leading_titles) - 1)
        return [
            [Cell(title), *padding, *(Cell(format_value(column)) for column in self.columns)]
            for title, format_value in formatters.items()
        ]


def _create_metric_cell(column: MetricComparison, row_index: int, allows_star: bool) -> Cell:
    mean, standard_deviation = column.means[row_index], column.standard_deviations[row_index]
    if np.isnan(mean):
        return Cell()
    text = f"{mean:.4f}" if np.isnan(standard_deviation) else f"{mean:.4f} ± {standard_deviation:.4f}"
    if column.runner_up_index is None:
        return Cell(text)
    if allows_star and row_index == column.best_index and column.is_best_significant:
        text += "*"
    # Rows with equal means have the same emphasis.
    if mean == column.means[column.best_index]:
        return Cell(text, Emphasis.BEST)
    return Cell(text, Emphasis.RUNNER_UP if mean == column.means[column.runner_up_index] else Emphasis.NONE)


def _format_gain(column: MetricComparison) -> str:
    if column.runner_up_index is None:
        return ""
    return "n/a" if column.relative_gain is None else f"{column.relative_gain:+.1%}"


def _format_difference_interval(column: MetricComparison) -> str:
    if column.difference_interval is None:
        return ""
    low, high = column.difference_interval
    return f"{low:.4f} to {high:.4f}"


def _format_p_value(column: MetricComparison) -> str:
    if column.runner_up_index is None:
        return ""
    p_value = column.p_values[column.runner_up_index]
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _format_cells(
    rows: list[list[Cell]], escape: Callable[[str], str], best_template: str, runner_up_template: str
) -> list[list[str]]:
    templates = {Emphasis.BEST: best_template, Emphasis.RUNNER_UP: runner_up_template, Emphasis.NONE: "{}"}
    return [[templates[cell.emphasis].format(escape(cell.text)) for cell in row] for row in rows]


def _format_latex_rows(rows: list[list[Cell]]) -> list[str]:
    formatted_rows = _format_cells(rows, escape_latex, r"\textbf{{{}}}", r"\underline{{{}}}")
    return [
        " & ".join([_wrap_latex_label(row[0].text), *formatted_row[1:]]) + r" \\"
        for row, formatted_row in zip(rows, formatted_rows, strict=True)
    ]


def _wrap_latex_label(label: str) -> str:
    """Escapes a row's label, and breaks a long one into lines."""
    if len(label) <= _MAX_LATEX_LABEL_LENGTH:
        return escape_latex(label)
    lines = textwrap.wrap(label, _MAX_LATEX_LABEL_LENGTH, break_on_hyphens=False)
    # The group after each line break keeps a leading `[` or `*` from being read as its argument.
    return r"\begin{tabular}[t]{@{}l@{}}" + r"\\{}".join(map(escape_latex, lines)) + r"\end{tabular}"
