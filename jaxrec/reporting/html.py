"""The HTML report: one file, with no scripts and no external resources."""

from collections.abc import Iterable
from pathlib import Path

from jaxrec.common.markup import escape_html
from jaxrec.reporting.audit_record import Audit
from jaxrec.reporting.plots import Plot, create_audit_plots, create_result_plots, create_temporal_plots
from jaxrec.reporting.tables import METHOD_NOTE, ComparisonTable

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>jaxrec report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 1160px; margin: auto;
       padding: 0 16px 48px; overflow-wrap: break-word }
h2 { margin-top: 2em; border-bottom: 2px solid #1c1c1c }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 6px 12px 6px 0; border-bottom: 1px solid #ddd }
.wide { overflow-x: auto }
.wide td + td { white-space: nowrap }
.wide tr > :first-child { position: sticky; left: 0; background: #fff; min-width: 8em }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: 24px;
         margin-top: 16px }
figure { margin: 0 }
img { width: 100% }
figcaption, .method { font-size: 13px; color: #555 }
@media (max-width: 600px) { .audit thead { display: none } .audit td { display: block; border: 0; padding: 2px 0 }
                            .audit td:first-child { font-weight: bold; padding-top: 12px } }
</style>
<h1>jaxrec report</h1>
"""


def render_page(tables: list[ComparisonTable], path: Path) -> dict[Path, bytes]:
    """Returns the contents of the page at `path`, and of a PDF for each plot in a directory beside it."""
    plot_directory = path.with_name(f"{path.stem}-plots")
    files: dict[Path, bytes] = {}
    sections = [_HEAD]
    for table_number, table in enumerate(tables, 1):
        section, plots = _render_section(table)
        sections.append(section)
        files |= {plot_directory / f"{table_number}-{plot.name}.pdf": plot.render("pdf") for plot in plots}
    return files | {path: ("\n".join(sections) + "</html>\n").encode()}


def _render_section(table: ComparisonTable) -> tuple[str, list[Plot]]:
    """Returns the HTML of one table with its plots and audit, and those plots."""
    group = table.group
    parts = [f"<h2>{escape_html(group.title)}</h2>", table.render_html()]
    if len(group.rows) > 1:
        parts.append(f'<p class="method">{escape_html(METHOD_NOTE)}</p>')
    plots = list(create_result_plots(group))
    parts += ["<h3>Results</h3>", _render_plot_grid(plots)]
    if temporal_plots := list(create_temporal_plots(group)):
        parts += ["<h3>Temporal proximity</h3>", _render_plot_grid(temporal_plots)]
        plots += temporal_plots
    if audited_runs := [run for run in group.runs if run.run_directory.has_file("audit.json")]:
        audit = Audit(audited_runs[0].run_directory.read_json("audit.json"))
        audit_plots = list(create_audit_plots(audit.curves))
        notes = " ".join(["This is the data as it was trained on.", *audit.notes])
        parts += ["<h3>The data</h3>", f"<p>{escape_html(notes)}</p>"]
        parts += [f'<div class="audit">{audit._repr_html_()}</div>', _render_plot_grid(audit_plots)]
        plots += audit_plots
    return "\n".join(parts), plots


def _render_plot_grid(plots: Iterable[Plot]) -> str:
    return f'<div class="plots">{"".join(plot._repr_html_() for plot in plots)}</div>'
