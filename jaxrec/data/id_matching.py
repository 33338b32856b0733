"""Matches ids in a request, which pandas or a spreadsheet may have converted to floats, to stored ids."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Int

_INTEGER_WITH_ZERO_FRACTION = re.compile(r"(0|-?[1-9][0-9]{0,14})\.0+")  # a float64 holds 15 digits exactly


def normalize_id(value: Any) -> str:
    """Returns the id as text, with an integer that was written as a float restored: `1001.0` becomes `1001`."""
    if isinstance(value, float | np.floating) and float(value).is_integer() and value + 1 != value != value - 1:
        return str(int(value))
    text = str(value).strip()
    match = _INTEGER_WITH_ZERO_FRACTION.fullmatch(text)
    return match[1] if match else text


def normalize_ids(ids: pl.Series) -> pl.Series:
    """Applies `normalize_id` to each of a series of stripped strings."""
    return ids.str.replace(f"^{_INTEGER_WITH_ZERO_FRACTION.pattern}$", "${1}")


class KeyIndex:
    """Finds users, or query items, among the keys of an argument. An exact match wins over a normalized one."""

    def __init__(self, keys: Iterable):
        keys = list(keys)
        self.key_count = len(keys)
        self._exact = {str(key).strip(): index for index, key in enumerate(keys)}
        self._normalized = {normalize_id(key): index for index, key in enumerate(keys)}

    def get_indices(self, ids: Iterable) -> Int[np.ndarray, " N"]:
        """Returns the index of each id's key, or -1 for an id with no key."""
        return np.array([self._get_index(value) for value in ids], np.int64)

    def _get_index(self, value: Any) -> int:
        index = self._exact.get(str(value).strip())
        return self._normalized.get(normalize_id(value), -1) if index is None else index
