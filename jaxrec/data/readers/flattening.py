"""Selects the nested fields that have a role, and converts them to flat columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from jaxrec.data.options import DataConfig
from jaxrec.data.readers.nested import list_flat_columns, list_nested_fields, unnest_fields
from jaxrec.data.readers.roles import (
    ANNOTATION_ROLES,
    choose_columns,
    find_annotation_columns,
    find_default_columns,
    find_matching_columns,
    get_leaf_name,
    get_parent_name,
    list_roles,
    require_unique_match,
)
from jaxrec.data.readers.time_columns import TIME_NAME_REGEX, create_undeclared_time_error, list_paired_columns
from jaxrec.data.readers.training_columns import find_training_columns


def resolve_nested_columns(schema: Mapping[str, Any], config: DataConfig, source: str) -> DataConfig:
    """Selects the column of each role among a table's flat columns and nested fields.

    Flat columns are preferred, except that the time of an item in a list comes from the same list if possible.

    Args:
        schema: The table's column types.
        config: Supplies the column names that are set explicitly.
        source: The table's name in error messages.

    Returns:
        `config`, with the selected names set if the table has nested fields.

    Raises:
        JaxrecError: If a role has no column or several, or a nested field may hold times that would be ignored.
    """
    flat_names, field_names = list_flat_columns(schema), list_nested_fields(schema)
    if not field_names:
        return config
    column_options: dict[str, Any] = {}
    is_nested = False
    for role in list_roles(config):
        is_explicit = getattr(config, f"{role}_column") is not None
        if role != "time" or is_explicit:
            candidate_lists = [flat_names, field_names]
        elif is_nested:
            item_column = column_options.get("item_column", "")
            siblings = [name for name in field_names if get_parent_name(name) == get_parent_name(item_column)]
            candidate_lists = [siblings if item_column in siblings else [], flat_names, field_names]
        else:
            candidate_lists = [flat_names]
        matches = _match_fields(role, candidate_lists, field_names, config)
        require_unique_match(role, matches, source)
        if matches:
            column_options[f"{role}_column"] = matches[0]
            is_nested = is_nested or matches[0] in field_names

    config = replace(config, **column_options)
    choose_columns([*flat_names, *field_names], replace(config, time_column=config.time_column or ""), source)
    # With a flat user and item, data.order_column states how the events are ordered without a time.
    if config.time_column is None and (is_nested or config.order_column is None):
        used_names = {*column_options.values(), *find_training_columns(field_names, config)}
        for name in field_names:
            is_time_name = TIME_NAME_REGEX.search(name) or find_default_columns("time", [get_leaf_name(name)])
            if is_time_name and name not in used_names:
                raise create_undeclared_time_error(name, source)
    return config


def select_nested_fields(field_names: Sequence[str], config: DataConfig) -> list[str]:
    """Returns the nested fields that `config`, a result of `resolve_nested_columns`, requires."""
    names = [getattr(config, f"{role}_column") for role in list_roles(config)]
    names += find_training_columns(field_names, config)
    if config.time_column and config.time_column in field_names:
        names += list_paired_columns(field_names, config.time_column)
    for role in ANNOTATION_ROLES:
        if config.item_column and config.item_column in field_names:
            names += find_annotation_columns(role, field_names, config.item_column, config)
        elif getattr(config, f"{role}_column"):
            names += find_matching_columns(role, field_names, config)
    return [name for name in field_names if name in names]


def flatten_table(table: pl.DataFrame, field_names: Sequence[str], config: DataConfig, source: str) -> pl.DataFrame:
    """Unnests the required fields of a table.

    Args:
        table: A table with a ROW column.
        field_names: The dotted names of all nested fields.
        config: A result of `resolve_nested_columns`.
        source: The table's name in error messages.

    Returns:
        A flat table. Other fields are columns of type Null, so that messages can name them, unless they could be
        selected as the time.
    """
    table = unnest_fields(table, select_nested_fields(field_names, config), source)
    return table.with_columns(
        pl.lit(None).alias(name)
        for name in field_names
        if name not in table.columns and not TIME_NAME_REGEX.search(name) and not find_default_columns("time", [name])
    )


def _match_fields(role: str, candidate_lists: list[list[str]], field_names: list[str], config: DataConfig) -> list[str]:
    """Returns the best matches in the first list that has any. A nested field also matches by its leaf name."""
    matchers: list[Callable[[list[str]], list[str]]] = [lambda names: find_matching_columns(role, names, config)]
    if getattr(config, f"{role}_column") is None:
        matchers.insert(0, lambda names: find_default_columns(role, names))
    for match_names in matchers:
        for names in candidate_lists:
            leaf_names = {name: get_leaf_name(name) for name in names if name in field_names}
            leaf_matches = match_names(list(leaf_names.values()))
            if matches := match_names(names) or [name for name, leaf in leaf_names.items() if leaf in leaf_matches]:
                return matches
    return []
