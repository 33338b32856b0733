"""Reads supplied evaluation negatives from a `user,item` table, which may have a `split` column."""

from pathlib import Path

import numpy as np
import polars as pl
from jaxtyping import Int

from jaxrec.common.errors import JaxrecError
from jaxrec.data.dataset import SPLITS, Dataset
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.files import read_interaction_files
from jaxrec.evaluation.options import MAX_NEGATIVE_COUNT


def read_supplied_negatives(
    path: Path, dataset: Dataset, split: str, user_indices: Int[np.ndarray, " U"]
) -> Int[np.ndarray, "U K"]:
    """Reads the negatives of `user_indices`, and ignores the rows of other users and other splits.

    Returns:
        Each user's item indices in ascending order, padded with 0 to the largest number that any user has.

    Raises:
        JaxrecError: If a user has no negatives, or a negative is missing, unknown, duplicated or seen by its user.
            Each of these would inflate the metrics.
    """
    table = _read_table(path, split).with_columns(
        user_index=_look_up_indices("user", dataset.user_ids),
        item_index=_look_up_indices("item", dataset.item_ids[: dataset.item_count]) + 1,
    )
    table = table.filter(np.isin(table["user_index"].to_numpy(), user_indices))
    _validate_rows(table, dataset, path.name)

    counts = np.bincount(table["user_index"].to_numpy(), minlength=len(dataset.user_ids))[user_indices]
    if (is_invalid := (counts == 0) | (counts > MAX_NEGATIVE_COUNT)).any():
        index = is_invalid.argmax()
        raise JaxrecError(
            f"{path.name} has {counts[index]:,} negatives for the user {dataset.user_ids[int(user_indices[index])]!r}. "
            f"The {split} split needs 1 to {MAX_NEGATIVE_COUNT:,}."
        )
    table = table.sort("user_index", "item_index")
    start_offsets = np.searchsorted(table["user_index"].to_numpy(), user_indices)
    columns = np.arange(counts.max())
    negatives = table["item_index"].to_numpy().take(start_offsets[:, None] + columns, mode="clip")
    return np.where(columns < counts[:, None], negatives, 0).astype(np.int32)


def _read_table(path: Path, split: str) -> pl.DataFrame:
    config = DataConfig(
        format="user_item", time_column="", order_column="", basket_column="", event_type_column="", null_values=()
    )
    interactions = read_interaction_files(path, config, for_training=True)
    if drop_notes := interactions.notes[1:]:  # the first note names the columns
        raise JaxrecError(f"{path.name} must have a user and an item in every row. {' '.join(drop_notes)}")
    if interactions.has_split:
        return interactions.events.filter(pl.col("split") == SPLITS.index(split))
    return interactions.events


def _look_up_indices(column: str, ids: pl.Series) -> pl.Expr:
    """Returns the index in `ids` of each value of `column`, or -1 if it is absent."""
    return pl.col(column).replace_strict(ids, pl.int_range(len(ids), eager=True), default=-1)


def _validate_rows(table: pl.DataFrame, dataset: Dataset, file_name: str) -> None:
    stride, seen_items = dataset.item_count + 1, dataset.seen_items
    pair_keys = table["user_index"] * stride + table["item_index"]
    seen_pair_keys = seen_items.sequence_indices * stride + seen_items.item_indices
    invalid_rows_by_cause = {
        "isn't in the catalog": table["item_index"].to_numpy() == 0,
        "is listed twice": pair_keys.is_duplicated().to_numpy(),
        "is one of that user's own items": np.isin(pair_keys.to_numpy(), seen_pair_keys),
    }
    for cause, is_invalid in invalid_rows_by_cause.items():
        if is_invalid.any():
            row = table.row(int(is_invalid.argmax()), named=True)
            raise JaxrecError(f"{file_name}: the negative {row['item']!r} of the user {row['user']!r} {cause}.")
