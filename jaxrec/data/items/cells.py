"""Parses the cells of an item table. They pass through text, so that a value does not depend on the file format."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from jaxtyping import Float

from jaxrec.common.errors import JaxrecError
from jaxrec.data.id_matching import normalize_ids

DATE_PATTERN = r"^\d{4}-\d\d-\d\d"
UNSPACED_SCRIPT_PATTERN = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_LIST_LITERAL_PATTERN = r"""(?s)^\[\s*(\]|[\['"].*\]|[-+\d.eE,\s]+\])$"""
_LITERAL_ELEMENT_PATTERN = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,\[\]]+"""
_BRACED_LIST_PATTERN = r"^\{([^{}:]*)\}$"  # as PostgreSQL writes an array
_CURRENCY_CODES = (
    "AED|ARS|AUD|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KRW|MXN|MYR|NGN|NOK|NZD|PHP|PLN|RON"
    "|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_BOOLEANS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}


def normalize_cells(column: pl.Series, null_values: Sequence[str]) -> pl.Series:
    """Converts a column to strings or lists of strings, with null for a missing value or an empty list.

    Text is in Unicode's NFKC form, with single spaces. A column of mostly list literals, such as `['a', 'b']` or
    `{a,b}`, becomes lists. Lists of floats keep their type.
    """
    if column.dtype in (pl.Binary, pl.List(pl.Binary), pl.Duration):
        return pl.Series(column.name, [None] * len(column), pl.String)
    if not isinstance(column.dtype, pl.List):
        column = _normalize_text(column, null_values)
        if column.str.contains(_BRACED_LIST_PATTERN).sum() > column.count() / 2:
            braced_elements = column.str.replace(_BRACED_LIST_PATTERN, "${1}").str.extract_all(r'"[^"]*"|[^,]+')
            return _normalize_elements(braced_elements.list.eval(pl.element().str.strip_chars('"')), null_values)
        is_literal = column.str.contains(_LIST_LITERAL_PATTERN)
        if is_literal.sum() <= column.count() / 2:
            return column
        column = column.zip_with(is_literal.fill_null(True), '"' + column + '"').alias(column.name)  # one element
        unquoted = (
            pl.element().str.replace(r"""(?s)^['"](.*)['"]$""", "${1}").str.replace_all(r"""\\(['"\\/])""", "${1}")
        )
        column = column.str.extract_all(_LITERAL_ELEMENT_PATTERN).list.eval(unquoted)
    if column.dtype in (pl.List(pl.Float32), pl.List(pl.Float64)):
        return _replace_empty_lists(column)
    return _normalize_elements(column, null_values)


def parse_lists(column: pl.Series, separator: str) -> pl.Series:
    """Converts normalized cells to lists of category values, which are in lower case and have no final period.

    Strings are split at `separator`. If it is empty, each string is one value.
    """
    lists = column.cast(pl.List(pl.String)) if column.dtype == pl.List else column.str.split(separator or "\0")
    return _normalize_elements(lists.list.eval(pl.element().str.to_lowercase().str.strip_chars(". ")), ())


def parse_text(column: pl.Series) -> pl.Series:
    """Returns normalized cells as strings, with the elements of a list joined by commas."""
    return column.cast(pl.List(pl.String)).list.join(", ") if column.dtype == pl.List else column


def parse_quantities(column: pl.Series) -> pl.Series:
    """Parses numbers such as `$1,299.00`, `5,04 €` and `60 USD`, and ISO dates as days since 1970, or gives null."""
    text = parse_text(column)
    days = text.str.extract(DATE_PATTERN, 0).str.to_date("%Y-%m-%d", strict=False).cast(pl.Float64)
    text = text.str.replace_all(rf"\b({_CURRENCY_CODES})\b|[\p{{Sc}}%'\s]", "")
    has_decimal_comma = text.str.contains(r"^-?(\d+,(\d{1,2}|\d{4,})|0,\d+|\d{1,3}(\.\d{3})+,\d+)$")
    text = (
        text.str.replace_all(".", "", literal=True)
        .str.replace(",", ".", literal=True)
        .zip_with(has_decimal_comma.fill_null(False), text.str.replace_all(r",(\d{3})", "${1}"))
    )
    numbers = text.cast(pl.Float64, strict=False).fill_null(days)
    return numbers.set(~numbers.is_finite().fill_null(True), None)


def parse_vectors(column: pl.Series, source: str) -> Float[np.ndarray, "N D"]:
    """Parses lists of numbers of one length. A null cell becomes zeros.

    Raises:
        JaxrecError: If the lengths differ, or an element is not a finite number.
    """
    if column.dtype == pl.String:
        column = column.str.extract_all(r"[^\s,;|\[\]]+")
    lengths = column.list.len().drop_nulls().unique().sort().to_list()
    if len(lengths) > 1:
        raise JaxrecError(f"{source}: the vectors in {column.name!r} differ in length: {lengths[:5]}.")
    vectors = np.zeros((len(column), max(lengths, default=0)), np.float32)
    if lengths:
        elements = column.drop_nulls().explode().cast(pl.Float64, strict=False).cast(pl.Float32)
        vectors[column.is_not_null().to_numpy()] = elements.to_numpy().reshape(-1, lengths[0])
    if invalid_count := (~np.isfinite(vectors).all(axis=1)).sum():
        raise JaxrecError(
            f"{source}: {invalid_count:,} vectors in {column.name!r} have an element that is not a finite number."
        )
    return vectors


def _normalize_text(values: pl.Series, null_values: Sequence[str]) -> pl.Series:
    text = normalize_ids(
        values.cast(pl.String).str.normalize("NFKC").str.replace_all(r"[\s\x00\x01]+", " ").str.strip_chars()
    )
    return text.replace(_BOOLEANS | dict.fromkeys(["", "nan", *null_values]))


def _normalize_elements(column: pl.Series, null_values: Sequence[str]) -> pl.Series:
    elements = pl.element().map_batches(
        lambda values: _normalize_text(values, null_values), pl.String, is_elementwise=True
    )
    return _replace_empty_lists(column.list.eval(elements).list.drop_nulls())


def _replace_empty_lists(column: pl.Series) -> pl.Series:
    return pl.select(pl.when(column.list.len() > 0).then(column)).to_series().alias(column.name)
