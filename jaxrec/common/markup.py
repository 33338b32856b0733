"""Escapes user-provided text for HTML, Markdown, LaTeX and spreadsheets, and formats tables."""

import html
import re
from collections.abc import Iterable, Sequence

import polars as pl

_GREEK_LETTER_NAMES = "alpha beta gamma delta epsilon eta theta lambda mu pi rho sigma tau phi omega"
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ these would be read as its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{letter: f"$\\{name}$" for letter, name in zip("αβγδεηθλμπρστφω", _GREEK_LETTER_NAMES.split(), strict=True)},
    "×": r"$\times$",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "\n": " ",
}
# An underscore between two alphanumeric characters is not emphasis.
_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"([\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_]))")


class Html(str):
    """Markup that is already escaped."""


def escape_html(text: str) -> str:
    """Escapes `text`, unless it is an `Html`."""
    return text if isinstance(text, Html) else html.escape(text)


def format_html_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a `table` element. Cells are escaped with `escape_html`."""
    body = "".join(_format_html_row(cells, "td") for cells in rows)
    return f"<table><thead>{_format_html_row(header, 'th')}</thead><tbody>{body}</tbody></table>"


def _format_html_row(cells: Sequence[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape_html(cell)}</{tag}>" for cell in cells) + "</tr>"


def escape_markdown(text: str) -> str:
    """Returns `text` as one line of Markdown that renders literally, also in a table cell."""
    return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\1", html.escape(" ".join(text.split()), quote=False))


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a pipe table of cells that are already Markdown."""
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])


def escape_latex(text: str) -> str:
    """Returns LaTeX that typesets `text` literally."""
    return "".join(_LATEX_ESCAPES.get(character, character) for character in text)


def is_formula(text: pl.Expr) -> pl.Expr:
    """Returns whether a spreadsheet would evaluate `text` as a formula. A signed number is not one."""
    return text.str.contains(r"^[=+\-@\t\r]") & ~text.str.contains(r"^[+\-]\d+(\.\d+)?$")


def escape_spreadsheet_text(text: pl.Expr) -> pl.Expr:
    """Prefixes an apostrophe to each value that `is_formula`."""
    return pl.when(is_formula(text)).then("'" + text).otherwise(text).name.keep()
