"""Reads JSON lines, decoding only the required keys."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.flattening import flatten_table, select_nested_fields
from jaxrec.data.readers.lines import open_text, read_line_blocks
from jaxrec.data.readers.nested import contains_field, list_flat_columns, list_nested_fields
from jaxrec.data.readers.roles import ANNOTATION_ROLES, find_default_columns, find_matching_columns
from jaxrec.data.readers.row_numbers import ROW
from jaxrec.data.readers.training_columns import find_training_columns

_SCHEMA_LINE_COUNT = 100
_NESTED_SCHEMA_LINE_COUNT = 20_000  # the lists that hold the items may be empty in most records


def infer_json_schema(files: Sequence[Path], config: DataConfig) -> pl.Schema:
    """Infers the column types of JSON lines from the first records of `files`. Every scalar is a string."""

    def read_records() -> Iterator[dict[str, Any]]:
        for path in files:
            with open_text(path) as file:
                for row_number, line in enumerate(file, 1):
                    yield parse_record(line, path, row_number) if line.strip() else {}

    for line_count in _SCHEMA_LINE_COUNT, _NESTED_SCHEMA_LINE_COUNT:
        schema = pl.Schema(_infer_json_type(list(islice(read_records(), line_count))).to_schema())
        if all(find_matching_columns(role, list_flat_columns(schema), config) for role in ("user", "item")):
            break
    return schema


def _infer_json_type(values: list[Any]) -> Any:
    if lists := [value for value in values if isinstance(value, list)]:
        return pl.List(_infer_json_type([element for elements in lists for element in elements]))
    if records := [value for value in values if isinstance(value, dict)]:
        values_by_key = defaultdict(list)
        for record in records:
            for key, value in record.items():
                values_by_key[key].append(value)
        return pl.Struct({key: _infer_json_type(values) for key, values in values_by_key.items()})
    return pl.String()


def _prune_type(name: str, dtype: Any, field_names: Sequence[str]) -> Any:
    """Returns `dtype`, the type of the dotted `name`, without the struct fields that are not in `field_names`."""
    if isinstance(dtype, pl.List):
        return pl.List(_prune_type(name, dtype.inner, field_names))
    if isinstance(dtype, pl.Struct):
        fields = [field for field in dtype.fields if contains_field(f"{name}.{field.name}", field_names)]
        return pl.Struct(
            {field.name: _prune_type(f"{name}.{field.name}", field.dtype, field_names) for field in fields}
        )
    return dtype


def read_json_lines(path: Path, schema: pl.Schema, config: DataConfig) -> Iterator[pl.DataFrame]:
    """Reads JSON lines in flat blocks.

    Args:
        path: The file.
        schema: A result of `infer_json_schema`.
        config: A result of `resolve_nested_columns` for `schema`.

    Returns:
        The blocks. A column that is not required has type Null.
    """
    names, field_names = list_flat_columns(schema), list_nested_fields(schema)
    has_times = bool(config.time_column or find_default_columns("time", names))
    # Other columns, such as review texts, are decoded only for the check for an undeclared time column.
    roles = "user", "item", "time", "order", "rating", *ANNOTATION_ROLES
    required_names = {name for role in roles for name in find_matching_columns(role, names, config)}
    required_names.update(name for role in ANNOTATION_ROLES for name in find_default_columns(role, names))
    required_names.update(find_training_columns(names, config))
    required_names |= {name for name in names if name == "time" or "date" in name.lower()}  # paired time columns
    types = {name: schema[name] for name in names if name in required_names or not has_times}
    selected_fields = select_nested_fields(field_names, config)
    types |= {
        name: _prune_type(name, dtype, selected_fields)
        for name, dtype in schema.items()
        if dtype.is_nested() and contains_field(name, selected_fields)
    }
    decoded_records = pl.col("line").str.json_decode(pl.Struct(types))
    unread_columns = [pl.lit(None).alias(name) for name in names if name not in types]

    def decode_block(block: pl.DataFrame) -> pl.DataFrame:
        try:
            table = block.select(ROW, decoded_records)
        except pl.exceptions.PolarsError:
            # Polars does not report which row is invalid, and rejects the NaN that Python writes for a missing value.
            lines = pl.Series(
                [json.dumps(parse_record(line, path, row_number)) for row_number, line in block.iter_rows()]
            )
            table = block.with_columns(line=lines).select(ROW, decoded_records)
        return flatten_table(table.unnest("line").with_columns(unread_columns), field_names, config, path.name)

    return map(decode_block, read_line_blocks(path))


def parse_record(line: str, path: Path, row_number: int) -> dict[str, Any]:
    """Parses one line of `path`, with None for NaN. Raises `JaxrecError` unless the line is a JSON object."""
    try:
        if isinstance(record := json.loads(line, parse_constant=lambda _: None), dict):
            return record
    except json.JSONDecodeError:
        pass
    raise JaxrecError(
        f"{path.name}, row {row_number}: {line.strip()[:80]!r} is not a whole JSON object. "
        "JSON lines have one per line."
    )
