"""The raw Steam reviews: a Python 2 dictionary on each line. They are matched as text, and never evaluated."""

import codecs

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.readers.row_numbers import ROW

_STRING_LITERAL_PATTERN = r"""u?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_KEYS_BY_ROLE = {"user": "username", "item": "product_id", "time": "date"}


def parse_steam_reviews(block: pl.DataFrame, source: str) -> pl.DataFrame:
    """Extracts the columns `user`, `item` and `time` from a result of `read_line_blocks`."""
    # Entries are matched from left to right, so that a key inside a review's text is not matched.
    entries = block["line"].str.extract_all(rf"u?'\w+': {_STRING_LITERAL_PATTERN}")
    table = block.select(ROW).with_columns(entry=entries).explode("entry")
    columns = block.select(ROW)
    for role, key in _KEYS_BY_ROLE.items():
        entry = pl.col("entry").str.strip_prefix("u")
        literal = entry.str.strip_prefix(f"'{key}': ").str.strip_prefix("u")
        values = table.filter(entry.str.starts_with(f"'{key}': ")).select(
            ROW, literal.str.slice(1).str.head(-1).alias(role)
        )
        columns = columns.join(values, on=ROW, how="left", maintain_order="left")
        if columns[role].has_nulls() or len(columns) > len(block):
            row_number = columns.filter(pl.col(role).is_null() | pl.col(ROW).is_duplicated())[ROW][0]
            raise JaxrecError(f"{source}, row {row_number}: a review must have one {key!r}.")
    escaped_names = columns["user"].filter(columns["user"].str.contains("\\", literal=True)).unique().to_list()
    return columns.with_columns(pl.col("user").replace(escaped_names, [_unescape_name(name) for name in escaped_names]))


def _unescape_name(name: str) -> str:
    text = codecs.decode(name.encode("ascii", "backslashreplace"), "unicode_escape", "backslashreplace")
    return text.encode("utf-8", "backslashreplace").decode()  # a lone surrogate stays an escape
