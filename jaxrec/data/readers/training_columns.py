"""The columns that only training reads: `data.extra_columns`, the weight and the split."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.interactions import EXTRA_PREFIX
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.missing_values import replace_null_markers
from jaxrec.data.readers.roles import find_named_columns, require_unique_match
from jaxrec.data.readers.row_numbers import ROW, CellLocator, RowLocator, reject_nulls, reject_values
from jaxrec.data.readers.timestamps import parse_numbers
from jaxrec.data.sequences import IS_TARGET_COLUMN, TYPE_COLUMN, WEIGHT_COLUMN

SPLIT_INDICES = {"train": 0, "training": 0, "validation": 1, "valid": 1, "val": 1, "dev": 1, "test": 2}
_THOUSANDS_OR_DECIMAL_COMMA = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_DECIMAL_COMMA = r"^[-+]?\d+,\d+$"


def find_training_columns(names: Sequence[str], config: DataConfig) -> list[str]:
    """Returns the extra columns, the weight column and the split column that are in `names`."""
    requested_names = [*config.extra_columns, *filter(None, [config.weight_column])]
    extra_names = [match for name in requested_names for match in find_named_columns(name, names)]
    return [*extra_names, *_find_split_columns(names, config)]


def disable_training_columns(config: DataConfig) -> DataConfig:
    """Returns a config for which `find_training_columns` finds nothing."""
    return replace(config, extra_columns=(), weight_column=None, split_column="")


def parse_training_columns(table: pl.DataFrame, config: DataConfig, locator: RowLocator) -> list[pl.Series]:
    """Parses the extra columns, the weight column and the split column.

    Args:
        table: A flat table with a ROW column and one row per event.
        config: Supplies the column names, `data.split` and the null markers.
        locator: Locates the rows of `table` for error messages.

    Returns:
        An Int64 or Float64 series `extra.NAME` for each extra column and the weight, and any Int8 series `split`.

    Raises:
        JaxrecError: If a column is absent, a value is missing or invalid, or `data.split` would ignore a split column.
    """
    names = table.drop(ROW).columns
    columns = []
    for requested_name in dict.fromkeys(config.extra_columns):
        if requested_name in (TYPE_COLUMN, IS_TARGET_COLUMN, WEIGHT_COLUMN):
            raise JaxrecError(f"data.extra_columns names {requested_name!r}, which is reserved. Rename the column.")
        values = _parse_numeric_column(table, requested_name, "data.extra_columns", config, locator)
        reject_nulls(values, locator.bind_column(values.name), "value for data.extra_columns")
        columns.append(values.alias(EXTRA_PREFIX + requested_name))
    if config.weight_column:
        weights = _parse_numeric_column(table, config.weight_column, "data.weight_column", config, locator)
        reason = "is negative, but data.weight_column requires a weight of at least 0"
        reject_values(weights < 0, weights, locator.bind_column(weights.name), reason)
        if not (weights > 0).any():
            raise JaxrecError(f"data.weight_column is {config.weight_column!r}, which is 0 or blank in every row.")
        columns.append(weights.cast(pl.Float64).fill_null(1.0).alias(EXTRA_PREFIX + WEIGHT_COLUMN))
    if split_column := _choose_split_column(names, config, locator.source):
        columns.append(_parse_split_values(table[split_column], locator.bind_column(split_column)))
    return columns


def _find_split_columns(names: Sequence[str], config: DataConfig) -> list[str]:
    return [] if config.split_column == "" else find_named_columns(config.split_column or "split", names)


def _choose_split_column(names: Sequence[str], config: DataConfig, source: str) -> str | None:
    matches = _find_split_columns(names, config)
    require_unique_match("split", matches, source)
    if not matches:
        if config.split == "column" and config.split_column == "":
            raise JaxrecError("data.split=column requires a column, but data.split_column is an empty string.")
        if config.split == "column" or config.split_column:
            raise JaxrecError(
                f"{source} has no split column {config.split_column or 'split'!r}, only {list(names)}. "
                "Set data.split_column to one of them."
            )
        return None
    if config.split not in ("auto", "column"):
        raise JaxrecError(
            f"{source} has the split column {matches[0]!r}, which data.split={config.split} would ignore. To use it, "
            "set data.split=column. To ignore it, set data.split_column to an empty string."
        )
    return matches[0]


def _parse_split_values(values: pl.Series, locate_cell: CellLocator) -> pl.Series:
    labels = values.cast(pl.String).str.strip_chars().fill_null("")
    split_indices = labels.str.to_lowercase().replace_strict(SPLIT_INDICES, default=None, return_dtype=pl.Int8)
    reason = (
        f"is not a split. The splits are {', '.join(SPLIT_INDICES)}. "
        "If the column is not a split, set data.split_column to an empty string"
    )
    reject_values(split_indices.is_null(), labels, locate_cell, reason)
    return split_indices.alias("split")


def _parse_numeric_column(
    table: pl.DataFrame, requested_name: str, field_name: str, config: DataConfig, locator: RowLocator
) -> pl.Series:
    names = table.drop(ROW).columns
    matches = find_named_columns(requested_name, names)
    if len(matches) != 1:
        raise JaxrecError(
            f"{field_name} names {requested_name!r}, but {locator.source} has "
            + (f"several such columns: {matches}." if matches else f"no such column, only {names}.")
        )
    values, locate_cell = replace_null_markers(table[matches[0]], config.null_values), locator.bind_column(matches[0])
    if values.null_count() == len(values):
        return values.cast(pl.Float64)
    reason = f"is not a finite number, which {field_name} requires"
    if values.dtype == pl.Boolean:
        return values.cast(pl.Int64)
    if values.dtype == pl.String:
        is_ambiguous = values.str.contains(_THOUSANDS_OR_DECIMAL_COMMA)
        if not (values.str.contains(_DECIMAL_COMMA) & ~is_ambiguous).any():
            reject_values(
                is_ambiguous, values, locate_cell, "may have a thousands or a decimal separator. Export plain numbers"
            )
    elif not values.dtype.is_numeric():
        reject_values(values.is_not_null(), values, locate_cell, reason)
    numeric_values = parse_numbers(values)
    numeric_values = numeric_values.cast(pl.Int64 if numeric_values.dtype.is_integer() else pl.Float64, strict=False)
    reject_values(values.is_not_null() & ~numeric_values.is_finite().fill_null(False), values, locate_cell, reason)
    return numeric_values
