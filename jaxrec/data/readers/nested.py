"""Lists and structs, whose fields have dotted names such as `items.item_id`."""

from collections.abc import Collection, Mapping
from typing import Any

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.readers.row_numbers import ROW


def list_nested_fields(schema: Mapping[str, Any]) -> list[str]:
    """Returns the dotted name of each scalar field inside a list or struct column. A list adds nothing to a name."""

    def list_leaves(name: str, dtype: Any) -> list[str]:
        if isinstance(dtype, pl.List | pl.Array):
            return list_leaves(name, dtype.inner)
        if isinstance(dtype, pl.Struct):
            return [leaf for field in dtype.fields for leaf in list_leaves(f"{name}.{field.name}", field.dtype)]
        return [name]

    flat_names = list_flat_columns(schema)
    leaves = [leaf for name, dtype in schema.items() for leaf in list_leaves(name, dtype)]
    return [leaf for leaf in leaves if leaf not in flat_names and leaf != ROW]


def list_flat_columns(schema: Mapping[str, Any]) -> list[str]:
    """Returns the names of the columns that are neither lists nor structs, without ROW."""
    return [name for name, dtype in schema.items() if not dtype.is_nested() and name != ROW]


def contains_field(name: str, field_names: Collection[str]) -> bool:
    """Returns whether the dotted `name` is one of `field_names` or a parent of one."""
    return any(f"{field_name}.".startswith(f"{name}.") for field_name in field_names)


def unnest_fields(table: pl.DataFrame, field_names: Collection[str], source: str) -> pl.DataFrame:
    """Converts nested fields to flat columns, with one row per list element.

    Args:
        table: A table with a ROW column. Its flat columns are repeated for each list element.
        field_names: Dotted names of the fields to keep. All other nested data is dropped.
        source: The table's name in error messages.

    Returns:
        A flat table. An empty or null list contributes no row.

    Raises:
        JaxrecError: If lists at the same depth differ in length within a row.
    """
    table = table.drop(
        name for name, dtype in table.schema.items() if dtype.is_nested() and not contains_field(name, field_names)
    )
    nested_names = [name for name, dtype in table.schema.items() if dtype.is_nested()]
    if not nested_names:
        return table
    if struct_names := [name for name in nested_names if table.schema[name] == pl.Struct]:
        fields = [field.alias(f"{name}.{field.name}") for name in struct_names for field in table[name].struct.unnest()]
        table = table.drop(struct_names).with_columns(
            field for field in fields if contains_field(field.name, field_names)
        )
        return unnest_fields(table, field_names, source)

    table = table.with_columns(pl.col(name).arr.to_list() for name in nested_names if table.schema[name] == pl.Array)
    lengths = [pl.col(name).list.len().fill_null(0) for name in nested_names]
    mismatched = table.filter(pl.min_horizontal(lengths) != pl.max_horizontal(lengths))
    if len(mismatched):
        raise JaxrecError(
            f"{source}, row {mismatched[ROW][0]}: the lists {nested_names} have lengths "
            f"{list(mismatched.select(lengths).row(0))}. Each must have one element per event."
        )
    return unnest_fields(table.filter(lengths[0] > 0).explode(nested_names), field_names, source)
