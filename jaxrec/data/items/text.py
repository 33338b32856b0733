"""Encodes text as partly whitened components of its TF-IDF weights, or of a pretrained model's vectors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from jaxtyping import Float

from jaxrec.data.items.cache import Arrays, get_cached_arrays, hash_arrays
from jaxrec.data.items.cells import UNSPACED_SCRIPT_PATTERN
from jaxrec.data.items.pretrained import compute_probe_vector, embed_texts, require_same_model
from jaxrec.data.items.projection import Projection, fit_projection, select_fit_rows
from jaxrec.data.items.table import hash_values

TFIDF = "tfidf"
_MAX_TERM_COUNT = 2**15
_MAX_NGRAM_LENGTH = 2
_MAX_TEXT_LENGTH = 2000  # characters
_MIN_ROW_COUNT_FOR_PRUNING = 100  # with fewer texts, terms that occur in only one are kept
_PRETRAINED_FIT_ROW_COUNT = 20_000
BLOCK_ROW_COUNT = 2**15
_MARKUP_PATTERN = r"</?[a-zA-Z][^<>]*>|&#?\w+;"  # HTML tags and entities
# Each character of a script without spaces is a token, so the token bigrams are its character bigrams.
_CHARACTER_TOKEN_PATTERN = rf"[{UNSPACED_SCRIPT_PATTERN}\p{{Hangul}}]"
_TOKEN_PATTERN = rf"{_CHARACTER_TOKEN_PATTERN}|[\w--[_{_CHARACTER_TOKEN_PATTERN}]]+"


@dataclass(frozen=True, eq=False)
class TextEncoder:
    """A fitted text encoder.

    Attributes:
        name: The value of `data.text_encoder`.
        arrays: The projection's `matrix` and `offset`, and either `terms` and `idf` or a pretrained model's `probe`.
    """

    name: str
    arrays: Arrays

    @classmethod
    def fit(cls, name: str, texts: pl.Series) -> Self:
        """Fits the encoder `name` on a sample of `texts`, or loads that fit from the cache."""
        texts = texts.filter(texts != "")
        if name == TFIDF:
            sample = texts.gather(select_fit_rows(len(texts)))
            return cls(name, get_cached_arrays([name, hash_values(sample)], len(sample), lambda: _fit_tfidf(sample)))
        sample, probe = texts.gather(select_fit_rows(len(texts), _PRETRAINED_FIT_ROW_COUNT)), compute_probe_vector(name)

        def fit_arrays() -> Arrays:
            return fit_projection(_embed_pretrained(name, sample))._asdict() | {"probe": probe}

        return cls(
            name,
            get_cached_arrays([name, hash_arrays({"probe": probe}), hash_values(sample)], len(sample), fit_arrays),
        )

    @property
    def dimension(self) -> int:
        return len(self.arrays["offset"])

    def encode_texts(self, texts: pl.Series) -> Float[np.ndarray, "N K"]:
        """Returns a unit vector in half precision for each text, or zeros if it is empty or has no known term."""

        def encode_blocks() -> Arrays:
            projection = Projection(self.arrays["matrix"], self.arrays["offset"])
            vectors = np.zeros((len(texts), self.dimension), np.float16)
            row_indices = np.flatnonzero((texts != "").to_numpy())
            for start in range(0, len(row_indices) if self.dimension else 0, BLOCK_ROW_COUNT):
                block_indices = row_indices[start : start + BLOCK_ROW_COUNT]
                vectors[block_indices] = projection.project_rows(self._embed_texts(texts.gather(block_indices)))
            return {"vectors": vectors}

        return get_cached_arrays([hash_arrays(self.arrays), hash_values(texts)], len(texts), encode_blocks)["vectors"]

    def _embed_texts(self, texts: pl.Series) -> Any:
        if self.name == TFIDF:
            return self._vectorizer.transform(tokenize_texts(texts))
        require_same_model(self.name, self.arrays["probe"])
        return _embed_pretrained(self.name, texts)

    @cached_property
    def _vectorizer(self) -> Any:
        return restore_vectorizer(self.arrays, _MAX_NGRAM_LENGTH)


def fit_vectorizer(texts: pl.Series, max_ngram_length: int, max_term_count: int) -> tuple[Arrays, Any]:
    """Returns the `terms` and `idf` of `texts`, and their sparse TF-IDF weights. Both are empty if there is no term."""
    min_text_count = 2 if len(texts) >= _MIN_ROW_COUNT_FOR_PRUNING else 1
    vectorizer = _create_vectorizer(max_ngram_length, min_df=min_text_count, max_features=max_term_count)
    try:
        weights = vectorizer.fit_transform(tokenize_texts(texts))
    except ValueError:  # the vocabulary is empty
        return {}, np.zeros((0, 0))
    terms = np.frombuffer("\n".join(vectorizer.get_feature_names_out()).encode(), np.uint8)
    return {"terms": terms, "idf": vectorizer.idf_}, weights


def restore_vectorizer(arrays: Arrays, max_ngram_length: int) -> Any:
    """Returns the vectorizer of a result of `fit_vectorizer`. It takes the result of `tokenize_texts`."""
    vectorizer = _create_vectorizer(max_ngram_length, vocabulary=arrays["terms"].tobytes().decode().split("\n"))
    vectorizer.idf_ = arrays["idf"]
    return vectorizer


def _fit_tfidf(texts: pl.Series) -> Arrays:
    arrays, weights = fit_vectorizer(texts, _MAX_NGRAM_LENGTH, _MAX_TERM_COUNT)
    return fit_projection(weights)._asdict() | arrays


def _create_vectorizer(max_ngram_length: int, **options: Any) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(
        lowercase=False,
        tokenizer=str.split,
        token_pattern=None,
        ngram_range=(1, max_ngram_length),
        sublinear_tf=True,
        dtype=np.float32,
        **options,
    )


def tokenize_texts(texts: pl.Series) -> list[str]:
    """Returns each text as lower-case tokens between spaces. Python's `\\w` would split a word at a combining mark."""
    normalized_texts = texts.str.head(_MAX_TEXT_LENGTH).str.replace_all(_MARKUP_PATTERN, " ").str.to_lowercase()
    return normalized_texts.str.extract_all(_TOKEN_PATTERN).list.join(" ").to_list()


def _embed_pretrained(name: str, texts: pl.Series) -> Float[np.ndarray, "N D"]:
    return embed_texts(name, texts.str.head(_MAX_TEXT_LENGTH).to_list())
