"""Returns ids, which a run stores as text, in the type in which the caller passed them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.common.logs import get_logger

logger = get_logger(__name__)


def infer_id_dtype(ids: Sequence) -> pl.DataType:
    """Returns Int64 if all `ids` are integers, Float64 if all are numbers, and otherwise String, as for no ids."""
    id_types = set(map(type, ids))
    if not id_types or not all(issubclass(id_type, int | float | np.number) for id_type in id_types):
        return pl.String()
    return pl.Int64() if all(issubclass(id_type, int | np.integer) for id_type in id_types) else pl.Float64()


def cast_ids(ids: pl.Series, dtype: pl.DataType) -> pl.Series | None:
    """Converts text ids to `dtype`, or returns None if that would change one, as it would `007` or `sku-1`."""
    if isinstance(dtype, pl.Enum):
        return ids.cast(dtype if ids.is_in(dtype.categories.implode()).all() else pl.Categorical)
    if dtype == pl.Categorical:
        return ids.cast(dtype)
    if not dtype.is_numeric():
        return ids
    numbers = ids.cast(dtype, strict=False)
    integers = numbers.cast(pl.Int64, strict=False) if dtype.is_float() else numbers
    return numbers if integers.cast(pl.String).eq_missing(ids).all() else None


def cast_user_ids(user_ids: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Restores the type of user ids that were read from a column of type `dtype`."""
    return user_ids.cast(dtype) if dtype.is_numeric() or dtype in (pl.Categorical, pl.Enum) else user_ids


class TypedItemIds:
    """A catalog's ids in each type that a caller uses. The type never depends on which items are recommended."""

    def __init__(self, ids: pl.Series, fixed_dtype: Any):
        """Converts `ids` to `fixed_dtype`, unless it is None.

        Raises:
            JaxrecError: If `fixed_dtype` is not a type of ids, or can't represent every id.
        """
        self._ids = ids
        self._ids_by_dtype: dict[pl.DataType, pl.Series] = {}
        self._fixed_ids = None if fixed_dtype is None else _cast_to_fixed_dtype(ids, fixed_dtype)

    def get_ids(self, dtype: pl.DataType) -> pl.Series:
        """Returns the ids as the fixed type, or else as the first of `dtype`, Int64 and text that can hold them all."""
        if self._fixed_ids is not None:
            return self._fixed_ids
        if dtype not in self._ids_by_dtype:
            ids = cast_ids(self._ids, dtype)
            if ids is None and (ids := cast_ids(self._ids, pl.Int64())) is None:
                logger.info("Item ids are returned as text, because not all of the model's ids are plain integers.")
                ids = self._ids
            self._ids_by_dtype[dtype] = ids
        return self._ids_by_dtype[dtype]


def _cast_to_fixed_dtype(ids: pl.Series, fixed_dtype: Any) -> pl.Series:
    try:
        dtype = pl.Schema({"item": fixed_dtype})["item"]
    except TypeError:
        dtype = pl.Null()
    if not dtype.is_numeric() and dtype not in (pl.String, pl.Categorical, pl.Enum):
        raise JaxrecError(f"item_dtype can't be {fixed_dtype!r}. Pass int, str, or a Polars type such as polars.Int32.")
    if (typed_ids := cast_ids(ids, dtype)) is None:
        invalid_id = next(item_id for item_id in ids if cast_ids(pl.Series([item_id]), dtype) is None)
        raise JaxrecError(f"item_dtype={dtype} can't represent the item id {invalid_id!r}.")
    return typed_ids
