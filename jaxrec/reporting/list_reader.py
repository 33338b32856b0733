"""Reads another tool's recommendation lists from files or a data frame."""

import codecs
import csv
import gzip
from pathlib import Path
from typing import Any

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.readers.files import convert_to_polars, list_input_files, translate_read_errors
from jaxrec.data.readers.roles import find_default_columns

_DELIMITERS = ",\t;|"
_MAX_RANK = 10**9  # stored ranks are 32-bit integers, and tied items are moved to later ranks
_PARQUET_MAGIC = b"PAR1"
_GZIP_MAGIC = b"\x1f\x8b"


def read_lists(source: Any) -> pl.DataFrame:
    """Reads a table with one row for each entry of a list.

    Args:
        source: A pandas or Polars frame, or the path of a delimited or Parquet file, or of a directory or glob of them.
            It needs the columns `user`, `rank` and `item`, and may have `request`. Other columns are ignored.

    Returns:
        `user` and `item` as text, and `rank` and any `request` as integers. Rows with no item are dropped.

    Raises:
        JaxrecError: If a column is missing, a row has no user, or a rank or request is not a non-negative integer.
    """
    if not isinstance(source, str | Path):
        tables = [_parse_table(convert_to_polars(source), "The frame")]
    else:
        tables = []
        for path in list_input_files(Path(source).expanduser()):
            with translate_read_errors(path):
                tables.append(_parse_table(_read_file(path), path.name))
    if len({table.width for table in tables}) > 1:
        raise JaxrecError(f"Only some of the files in {source} have a request column.")
    entries = pl.concat(tables)
    if entries.is_empty():
        raise JaxrecError("The lists have no row with an item.")
    return entries


def _read_file(path: Path) -> pl.DataFrame:
    content = path.read_bytes()
    if content.startswith(_PARQUET_MAGIC):
        return pl.read_parquet(content)
    if content.startswith(_GZIP_MAGIC):
        content = gzip.decompress(content)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n").lstrip("\n")
    if text.startswith("sep="):  # Excel's declaration of the delimiter
        text = text.partition("\n")[2]
    header = text.partition("\n")[0]
    delimiter = max(_DELIMITERS, key=lambda delimiter: len(next(csv.reader([header], delimiter=delimiter), [])))
    return pl.read_csv(text.encode(), separator=delimiter, infer_schema=False)


def _find_columns(role: str, names: list[str]) -> list[str]:
    if role in ("user", "item"):
        return find_default_columns(role, names)
    return [name for name in names if name.strip().lower() == role]


def _parse_table(table: pl.DataFrame, source_name: str) -> pl.DataFrame:
    columns = {}
    for role in "user", "rank", "item", "request":
        names = _find_columns(role, table.columns)
        if len(names) == 1 and not table[names[0]].dtype.is_nested():
            columns[role] = _convert_to_text(table[names[0]])
        elif names or role != "request":
            raise JaxrecError(
                f"{source_name} needs exactly one {role} column with one value in each row, but has the columns "
                f"{table.columns}. Write the header user,rank,item and one row for each recommended item."
            )
    entries = pl.DataFrame(columns).with_row_index("row_number", offset=1).drop_nulls("item")
    if entries["user"].has_nulls():
        row_number = entries.filter(pl.col("user").is_null())["row_number"][0]
        raise JaxrecError(f"{source_name}: data row {row_number:,} has an item but no user.")
    integer_columns = [_parse_integers(entries, role, source_name) for role in ("rank", "request") if role in columns]
    return entries.with_columns(integer_columns).drop("row_number")


def _convert_to_text(column: pl.Series) -> pl.Series:
    """Returns stripped text, with null for a blank cell or NaN."""
    if column.dtype.is_float():
        column = column.cast(pl.Float64).fill_nan(None)
    return column.cast(pl.String).str.strip_chars().replace("", None)


def _parse_integers(entries: pl.DataFrame, name: str, source_name: str) -> pl.Series:
    values = entries[name].cast(pl.Float64, strict=False)
    is_valid = (values.is_between(0, _MAX_RANK) & (values == values.floor())).fill_null(False)
    if not is_valid.all():
        row = entries.filter(~is_valid).row(0, named=True)
        raise JaxrecError(
            f"{source_name}: the {name} in data row {row['row_number']:,} is {row[name] or ''!r}, "
            f"but must be an integer from 0 to {_MAX_RANK:,}."
        )
    return values.cast(pl.Int64)
