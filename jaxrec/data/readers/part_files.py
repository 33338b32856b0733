"""Files that form one log: their partition columns, and the check that their columns agree."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.roles import choose_columns
from jaxrec.data.readers.row_numbers import ROW


@dataclass
class SchemaValidator:
    """Checks that the tables of several files have the same column, of the same type, for each role."""

    first_path: Path
    expected_columns: dict[str, str] = field(default_factory=dict)
    expected_types: dict[str, str] = field(default_factory=dict)

    def validate_table(self, table: pl.DataFrame, config: DataConfig, path: Path) -> None:
        """Raises `JaxrecError` if `table`, which was read from `path`, differs from an earlier table."""
        columns = choose_columns(table.drop(ROW).columns, config, path.name)
        self.expected_columns = self.expected_columns or columns
        if columns != self.expected_columns:
            raise JaxrecError(f"{path} has the columns {columns}, but {self.first_path} has {self.expected_columns}.")
        for name in columns.values():
            dtype = table.schema[name]
            type_name = "number" if dtype.is_numeric() else str(dtype.base_type())
            if dtype != pl.Null and self.expected_types.setdefault(name, type_name) != type_name:
                raise JaxrecError(
                    f"{path}: column {name!r} has type {type_name}, but {self.expected_types[name]} in earlier files."
                )


def add_partition_columns(block: pl.DataFrame, directory_names: Sequence[str]) -> pl.DataFrame:
    """Adds a column for each Hive-style directory, `NAME=VALUE`, unless the block has a column of that name."""
    for name, separator, value in (unquote(directory).partition("=") for directory in directory_names):
        if separator and name not in block.columns:
            block = block.with_columns(pl.lit(value.replace("__HIVE_DEFAULT_PARTITION__", "")).alias(name))
    return block
