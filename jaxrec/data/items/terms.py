"""Encodes text as its highest TF-IDF weights, for a model that learns a vector for each term.

Principal components lose the rare words that name a product line, which predict much of what a user takes next.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from jaxtyping import Float, Int

from jaxrec.data.items.cache import Arrays, get_cached_arrays, hash_arrays
from jaxrec.data.items.projection import normalize_rows, select_fit_rows
from jaxrec.data.items.table import hash_values
from jaxrec.data.items.text import BLOCK_ROW_COUNT, fit_vectorizer, restore_vectorizer, tokenize_texts

_MAX_TERM_COUNT = 2**14  # every step updates a row for each term
_MAX_SLOT_COUNT = 24
_SLOT_COUNT_QUANTILE = 0.95
_MAX_NGRAM_LENGTH = 1


@dataclass(frozen=True, eq=False)
class TermEncoder:
    """A fitted vocabulary. `arrays` has its `terms` and `idf`, and `slot_count`, the number of terms kept per text."""

    arrays: Arrays

    @classmethod
    def fit(cls, texts: pl.Series) -> Self | None:
        """Fits the encoder on a sample of `texts`, or loads that fit from the cache. Returns None if it has no term."""
        texts = texts.filter(texts != "")
        sample = texts.gather(select_fit_rows(len(texts)))

        def fit_arrays() -> Arrays:
            arrays, weights = fit_vectorizer(sample, _MAX_NGRAM_LENGTH, _MAX_TERM_COUNT)
            if not arrays:
                return {"slot_count": np.array(0)}
            term_count = np.quantile(np.diff(weights.indptr), _SLOT_COUNT_QUANTILE, method="higher")
            return arrays | {"slot_count": np.clip(term_count, 1, _MAX_SLOT_COUNT)}

        arrays = get_cached_arrays(["terms", hash_values(sample)], len(sample), fit_arrays)
        return cls(arrays) if arrays["slot_count"] else None

    @property
    def term_count(self) -> int:
        """The size of the vocabulary."""
        return len(self.arrays["idf"])

    def encode_texts(self, texts: pl.Series) -> tuple[Int[np.ndarray, "N S"], Float[np.ndarray, "N S"]]:
        """Returns the indices from 1 of each text's highest-weighted terms, and their normalized weights."""

        def encode_blocks() -> Arrays:
            shape = len(texts), int(self.arrays["slot_count"])
            indices, weights = np.zeros(shape, np.int32), np.zeros(shape, np.float16)
            for start in range(0, len(texts), BLOCK_ROW_COUNT):
                block = slice(start, start + BLOCK_ROW_COUNT)
                matrix = self._vectorizer.transform(tokenize_texts(texts[block]))
                indices[block], weights[block] = _select_largest_entries(matrix, shape[1])
            return {"indices": indices, "weights": weights}

        encoded = get_cached_arrays([hash_arrays(self.arrays), hash_values(texts)], len(texts), encode_blocks)
        return encoded["indices"], encoded["weights"]

    @cached_property
    def _vectorizer(self) -> Any:
        return restore_vectorizer(self.arrays, _MAX_NGRAM_LENGTH)


def _select_largest_entries(matrix: Any, slot_count: int) -> tuple[Int[np.ndarray, "N S"], Float[np.ndarray, "N S"]]:
    """Returns the columns from 1 and the normalized values of the largest entries in each row of a CSR matrix."""
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    order = np.lexsort([matrix.indices, -matrix.data, rows])
    slots = np.arange(len(rows)) - matrix.indptr[rows]
    is_kept = slots < slot_count
    shape = matrix.shape[0], slot_count
    columns, values = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    columns[rows[is_kept], slots[is_kept]] = matrix.indices[order[is_kept]] + 1
    values[rows[is_kept], slots[is_kept]] = matrix.data[order[is_kept]]
    return columns, normalize_rows(values)
