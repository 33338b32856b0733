"""Builds comparison tables from run directories. It reads stored ranks, and loads no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
from rich.console import Group
from rich.text import Text

from jaxrec.common.errors import JaxrecError
from jaxrec.common.files import write_files_atomically
from jaxrec.common.markup import escape_html, escape_markdown, escape_spreadsheet_text
from jaxrec.common.paths import parse_path
from jaxrec.evaluation.metrics import DEFAULT_METRICS, GAINS
from jaxrec.reporting.comparison import compare_rows
from jaxrec.reporting.finished_runs import is_rank_metric
from jaxrec.reporting.grouping import ComparisonGroup, group_runs
from jaxrec.reporting.tables import METHOD_NOTE, ComparisonTable
from jaxrec.storage.output_protection import validate_output_paths

if TYPE_CHECKING:
    from jaxrec.reporting.plots import Plot


def report(*folders: str | Path, metrics: Sequence[str] = DEFAULT_METRICS, times: bool = False) -> "Report":
    """Compares finished runs and scored lists, in one table for each dataset and protocol.

    Args:
        *folders: Run directories, or directories that have runs at any depth.
        metrics: `hr`, `recall`, `ndcg` or `mrr` at any cutoff, such as `ndcg@10`, or a metric that a run has stored,
            such as `novelty@10`. If omitted, the metrics that the runs mark as default are shown too.
        times: Whether to add a column of training times.

    Raises:
        JaxrecError: If a directory has no finished run, or no run has one of `metrics`.
    """
    groups = group_runs(folders)
    stored_names = sorted({name for group in groups for run in group.runs for name in run.stored_metrics})
    requested = [_resolve_metric_name(metric, stored_names) for metric in metrics]
    tables = []
    for group in groups:
        additional = _list_default_metrics(group) if metrics is DEFAULT_METRICS else []
        tables.append(ComparisonTable(group, compare_rows(group, list(dict.fromkeys(requested + additional))), times))
    return Report(tables)


def _resolve_metric_name(metric: str, stored_names: Sequence[str]) -> str:
    """Returns the canonical spelling of `metric`, whose case is ignored."""
    if metric in stored_names:
        return metric
    lowercase_name = metric.strip().lower()
    if is_rank_metric(lowercase_name):
        return lowercase_name
    for name in stored_names:
        if name.lower() == lowercase_name:
            return name
    message = f"There is no metric {metric!r}. Write one of {', '.join(GAINS)} and a K, as in ndcg@10."
    if stored_names:
        message += f" These runs also have {', '.join(stored_names)}."
    raise JaxrecError(message)


def _list_default_metrics(group: ComparisonGroup) -> list[str]:
    return [name for run in group.runs for name, entry in run.stored_metrics.items() if entry["is_default"]]


@dataclass(frozen=True)
class Report:
    """A table for each dataset and protocol, which displays in a terminal or a notebook."""

    tables: list[ComparisonTable]

    def markdown(self) -> str:
        """Returns the tables as Markdown."""
        notes = [escape_markdown(note) + "\n" for note in self._get_notes()]
        return "\n".join([*(table.render_markdown() for table in self.tables), *notes])

    def latex(self) -> str:
        """Returns the tables as LaTeX, which needs the package booktabs."""
        return "\n".join(["% Needs \\usepackage{booktabs}", *(table.render_latex() for table in self.tables)])

    def frame(self) -> pl.DataFrame:
        """Returns a row for each model, protocol and metric. The `mean` of a blank cell is null."""
        return pl.concat(table.to_frame() for table in self.tables)

    def csv(self) -> str:
        """Returns `frame()` as CSV, with names that a spreadsheet would run as formulas escaped."""
        escaped_columns = [escape_spreadsheet_text(pl.col(name)) for name in ("data", "model", "metric")]
        return self.frame().with_columns(escaped_columns).write_csv()

    def plots(self, table: int = 0) -> dict[str, "Plot"]:
        """Returns the plots of the table at index `table`, by name. Each has a Matplotlib `figure`."""
        from jaxrec.reporting.plots import create_result_plots, create_temporal_plots  # Matplotlib is slow to import

        group = self.tables[table].group
        return {plot.name: plot for plot in [*create_result_plots(group), *create_temporal_plots(group)]}

    def save(self, path: str | Path, *other_paths: str | Path) -> None:
        """Writes the report to one or more files, which are replaced together or not at all.

        Args:
            path: A .md, .tex or .csv file, or an .html file, whose plots also go in a directory beside it.
            *other_paths: More such files.
        """
        files: dict[Path, bytes] = {}
        for output in path, *other_paths:
            files |= self._render_files(parse_path(output))
        validate_output_paths(files, runs=[run.run_directory for table in self.tables for run in table.group.runs])
        with write_files_atomically(files) as temporary_paths:
            for output, content in files.items():
                temporary_paths[output].write_bytes(content)

    def _render_files(self, path: Path) -> dict[Path, bytes]:
        if path.suffix == ".html":
            from jaxrec.reporting.html import render_page

            return render_page(self.tables, path)
        renderers = {".md": self.markdown, ".tex": self.latex, ".csv": self.csv}
        if path.suffix not in renderers:
            raise JaxrecError(f"The output, {path}, must end in .html, .md, .tex or .csv.")
        return {path: renderers[path.suffix]().encode()}

    def __rich__(self) -> Group:
        notes = [Text(note, "dim") for note in self._get_notes()]
        return Group(*(table.render_terminal() for table in self.tables), *notes)

    def _repr_html_(self) -> str:
        notes = [f"<p>{escape_html(note)}</p>" for note in self._get_notes()]
        return "".join([*(table.render_html() for table in self.tables), *notes])

    def _get_notes(self) -> list[str]:
        has_comparisons = any(len(table.group.runs) > 1 for table in self.tables)
        return [METHOD_NOTE] if has_comparisons else []
