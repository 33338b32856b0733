"""Converts an item table to the arrays that a model reads."""

import io
import json
from dataclasses import asdict, dataclass
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from jaxtyping import Float, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.common.logs import get_logger
from jaxrec.data.items.cache import Arrays
from jaxrec.data.items.projection import Projection, fit_projection, select_fit_rows
from jaxrec.data.items.roles import ItemColumn
from jaxrec.data.items.table import ItemTable
from jaxrec.data.items.terms import TermEncoder
from jaxrec.data.items.text import TFIDF, TextEncoder
from jaxrec.data.options import DataConfig

logger = get_logger(__name__)

_KNOT_COUNT = 8
_MAX_LIST_LENGTH = 32
_LIST_LENGTH_QUANTILE = 0.999  # longer lists are truncated, so that a few of them do not widen every row
_MIN_ROW_COUNT_FOR_PRUNING = 100  # with fewer items, category values that occur only once are kept
_TEXT_PREFIX, _TERM_PREFIX = "text.", "term."


class ItemFeatures(NamedTuple):
    """The features of N items. An item that the table lacks has only zeros.

    Attributes:
        vectors: Blocks of at most unit length: the text, then each vector column, then each number column.
        categories: Indices from 1 into one vocabulary of all category and list columns. 0 is an empty or unseen value.
        category_weights: The weight of each entry of `categories`. The weights of one column add up to 1, or to 0.
        terms: Indices from 1 of the words of the text with the highest TF-IDF weights. 0 is padding.
        term_weights: The weight of each entry of `terms`. A row has unit length, or is zero.
    """

    vectors: Float[np.ndarray, "N F"]
    categories: Int[np.ndarray, "N C"]
    category_weights: Float[np.ndarray, "N C"]
    terms: Int[np.ndarray, "N S"]
    term_weights: Float[np.ndarray, "N S"]


class CategoryVocabulary(NamedTuple):
    """The known values of a category or list column, and the number of entries that it has in a row."""

    values: list[str]
    slot_count: int


@dataclass(frozen=True, eq=False)
class FeatureEncoder:
    """Everything that was fitted on an item table, so that items that are added later are encoded identically.

    Attributes:
        columns: The columns that are read.
        text_encoder: Encodes the text columns and the names of categories, unless there is no text.
        term_encoder: Encodes the same text as weighted terms, unless it has none.
        projections: The projection of each vector column, by name.
        knots: Quantiles of each number column, by name.
        vocabularies: The vocabulary of each category or list column, by name.
    """

    columns: tuple[ItemColumn, ...]
    text_encoder: TextEncoder | None
    term_encoder: TermEncoder | None
    projections: dict[str, Projection]
    knots: dict[str, list[float]]
    vocabularies: dict[str, CategoryVocabulary]

    @classmethod
    def fit(cls, item_table: ItemTable, config: DataConfig) -> Self:
        """Fits the features that `data.item_inputs` selects.

        Raises:
            JaxrecError: If that leaves no feature, or `data.text_encoder` can't be loaded.
        """
        columns = tuple(column for column in item_table.columns if column.role != "ignored")
        text_encoder, term_encoder, projections, knots, vocabularies = None, None, {}, {}, {}
        if "text" in config.item_inputs and (texts := _join_text(item_table, columns)).str.len_bytes().sum():
            text_encoder, term_encoder = TextEncoder.fit(config.text_encoder, texts), TermEncoder.fit(texts)
        for column in columns:
            if column.role == "vector" and "vectors" in config.item_inputs:
                vectors = item_table.parse_column(column).to_numpy()
                vectors = vectors[vectors.any(axis=1)]
                projections[column.name] = fit_projection(vectors[select_fit_rows(len(vectors))])
            elif column.role == "number" and "numbers" in config.item_inputs:
                knots[column.name] = _fit_knots(item_table.parse_column(column))
            elif column.role in ("category", "list") and "categories" in config.item_inputs:
                vocabularies[column.name] = _fit_vocabulary(item_table.parse_column(column))
        encoder = cls(columns, text_encoder, term_encoder, projections, knots, vocabularies)
        if not encoder.vector_dimension and encoder.category_count == 1:
            roles = {column.name: column.role for column in item_table.columns}
            raise JaxrecError(
                f"{item_table.source} gives no feature with data.item_inputs={','.join(config.item_inputs)} and the "
                f"roles {roles}. Set data.item_roles, or train without an item table."
            )
        return encoder

    @property
    def category_count(self) -> int:
        """The number of rows that an embedding table for `ItemFeatures.categories` needs, including row 0."""
        return 1 + sum(len(vocabulary.values) for vocabulary in self.vocabularies.values())

    @property
    def term_count(self) -> int:
        """The number of rows that an embedding table for `ItemFeatures.terms` needs, including row 0."""
        return 1 + (self.term_encoder.term_count if self.term_encoder else 0)

    @property
    def term_component_count(self) -> int:
        """The number of first columns of `ItemFeatures.vectors` that are principal components of TF-IDF weights."""
        encoder = self.text_encoder
        return encoder.dimension if self.term_encoder and encoder and encoder.name == TFIDF else 0

    @property
    def vector_dimension(self) -> int:
        """F, the width of `ItemFeatures.vectors`."""
        text_dimension = self.text_encoder.dimension if self.text_encoder else 0
        return (
            text_dimension
            + sum(len(projection.offset) for projection in self.projections.values())
            + self.number_dimension
        )

    @property
    def number_dimension(self) -> int:
        """The number of last columns of `ItemFeatures.vectors` that encode numbers."""
        return sum(map(len, self.knots.values()))

    def encode(self, item_table: ItemTable, item_ids: pl.Series) -> ItemFeatures:
        """Returns a row for each of `item_ids`. The columns have the roles that they had in the fitted table.

        Raises:
            JaxrecError: If `item_table` has none of the fitted columns, or vectors of another length.
        """
        self._validate_columns(item_table)
        row_indices = item_table.get_row_indices(pl.Series(item_ids, dtype=pl.String))
        is_present = row_indices >= 0
        used_rows, inverse_indices = np.unique(row_indices[is_present], return_inverse=True)
        item_table = item_table.select_rows(used_rows)

        def assemble_blocks(blocks: list[np.ndarray], dtype: type) -> np.ndarray:
            offsets = np.cumsum([0, *(block.shape[1] for block in blocks)])
            result: np.ndarray = np.zeros((len(row_indices), offsets[-1]), dtype)
            for block, start, end in zip(blocks, offsets[:-1], offsets[1:], strict=True):
                result[is_present, start:end] = block[inverse_indices]
            return result

        categories = self._encode_categories(item_table)
        weights = [(block > 0) / np.maximum(1, (block > 0).sum(axis=1, keepdims=True)) for block in categories]
        terms, term_weights = np.zeros((2, len(item_table), 0))
        if self.term_encoder:
            terms, term_weights = self.term_encoder.encode_texts(_join_text(item_table, self.columns))
        return ItemFeatures(
            assemble_blocks(self._encode_vectors(item_table), np.float32),
            assemble_blocks(categories, np.int32),
            assemble_blocks(weights, np.float32),
            assemble_blocks([terms], np.int32),
            assemble_blocks([term_weights], np.float32),
        )

    def to_files(self) -> dict[str, bytes]:
        """Serializes the encoder as JSON and NumPy arrays, by file name."""
        arrays = {
            f"{index}.{field}": array
            for index, projection in enumerate(self.projections.values())
            for field, array in projection._asdict().items()
        }
        for prefix, encoder in (_TEXT_PREFIX, self.text_encoder), (_TERM_PREFIX, self.term_encoder):
            if encoder:
                arrays |= {prefix + name: array for name, array in encoder.arrays.items()}
        metadata = {
            "columns": [asdict(column) for column in self.columns],
            "text_encoder": self.text_encoder.name if self.text_encoder else None,
            "projections": list(self.projections),
            "knots": self.knots,
            "vocabularies": self.vocabularies,
        }
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        return {"encoder.json": json.dumps(metadata).encode(), "encoder.npz": buffer.getvalue()}

    @classmethod
    def from_files(cls, files: dict[str, bytes]) -> Self:
        """Restores a result of `to_files`. Other entries of `files` are ignored."""
        metadata = json.loads(files["encoder.json"])
        arrays: Arrays = dict(np.load(io.BytesIO(files["encoder.npz"])))
        text_arrays, term_arrays = (
            {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
            for prefix in (_TEXT_PREFIX, _TERM_PREFIX)
        )
        return cls(
            columns=tuple(ItemColumn(**fields) for fields in metadata["columns"]),
            text_encoder=TextEncoder(metadata["text_encoder"], text_arrays) if metadata["text_encoder"] else None,
            term_encoder=TermEncoder(term_arrays) if term_arrays else None,
            projections={
                name: Projection(arrays[f"{index}.matrix"], arrays[f"{index}.offset"])
                for index, name in enumerate(metadata["projections"])
            },
            knots=metadata["knots"],
            vocabularies={name: CategoryVocabulary(*fields) for name, fields in metadata["vocabularies"].items()},
        )

    def _validate_columns(self, item_table: ItemTable) -> None:
        missing_names = [column.name for column in self.columns if not item_table.has_column(column.name)]
        if len(missing_names) == len(self.columns):
            raise JaxrecError(f"{item_table.source} has none of the columns that the model reads: {missing_names}.")
        if missing_names:
            logger.warning(f"{item_table.source} lacks the columns {missing_names}, which are taken as empty.")

    def _encode_vectors(self, item_table: ItemTable) -> list[Float[np.ndarray, "N _"]]:
        blocks = [self.text_encoder.encode_texts(_join_text(item_table, self.columns))] if self.text_encoder else []
        for column in self.columns:
            if column.name in self.projections:
                blocks.append(_project_vectors(item_table, column, self.projections[column.name]))
        for column in self.columns:
            if column.name in self.knots:
                blocks.append(_encode_numbers(item_table.parse_column(column), self.knots[column.name]))
        return blocks

    def _encode_categories(self, item_table: ItemTable) -> list[Int[np.ndarray, "N _"]]:
        blocks, first_index = [], 1
        for column in self.columns:
            if vocabulary := self.vocabularies.get(column.name):
                blocks.append(_encode_lists(item_table.parse_column(column), vocabulary, first_index))
                first_index += len(vocabulary.values)
        return blocks


def _join_text(item_table: ItemTable, columns: tuple[ItemColumn, ...]) -> pl.Series:
    """Returns each item's text columns, followed by the names of its categories. Values without a letter are codes."""
    parts = [item_table.parse_column(column) for column in columns if column.role == "text"]
    for column in columns:
        if column.role in ("category", "list"):
            names = item_table.parse_column(column).list.eval(pl.element().filter(pl.element().str.contains(r"\p{L}")))
            parts.append(names.list.join(", ").replace("", None))
    if not parts:
        return pl.repeat("", len(item_table), dtype=pl.String, eager=True)
    return pl.select(pl.concat_str(parts, separator=". ", ignore_nulls=True)).to_series().fill_null("")


def _project_vectors(item_table: ItemTable, column: ItemColumn, projection: Projection) -> Float[np.ndarray, "N K"]:
    vectors = item_table.parse_column(column).to_numpy()
    if not vectors.size:
        return np.zeros((len(item_table), len(projection.offset)), np.float32)
    if vectors.shape[1] != len(projection.matrix):
        raise JaxrecError(
            f"{item_table.source}: the vectors in {column.name!r} have {vectors.shape[1]} numbers, but the model was "
            f"trained with {len(projection.matrix)}."
        )
    return projection.project_rows(vectors)


def _fit_knots(numbers: pl.Series) -> list[float]:
    """Returns the distinct values among evenly spaced quantiles, so that the scale and outliers have no effect."""
    if not numbers.count():
        return []
    quantiles = np.quantile(numbers.drop_nulls().to_numpy(), np.linspace(0, 1, _KNOT_COUNT), method="nearest")
    return np.unique(quantiles).tolist()


def _encode_numbers(numbers: pl.Series, knots: list[float]) -> Float[np.ndarray, "N K"]:
    """Divides a weight of 1 between the two knots around each number, by linear interpolation. Null becomes zeros."""
    weights = np.zeros((len(numbers), len(knots)), np.float32)
    for index, basis in enumerate(np.eye(len(knots))):
        weights[:, index] = np.interp(numbers.to_numpy(), knots, basis)
    weights[numbers.is_null().to_numpy()] = 0
    return weights


def _fit_vocabulary(lists: pl.Series) -> CategoryVocabulary:
    """Keeps the values that several items share. The row of any other value would be a second id row of its item."""
    lists = lists.list.unique().alias("value")
    counts = lists.explode().drop_nulls().value_counts()
    min_item_count = 2 if len(lists) >= _MIN_ROW_COUNT_FOR_PRUNING else 1
    values = counts.filter(pl.col("count") >= min_item_count)["value"].sort().to_list()
    length = lists.list.len().quantile(_LIST_LENGTH_QUANTILE, "higher") or 0
    return CategoryVocabulary(values, min(int(length), _MAX_LIST_LENGTH) if values else 0)


def _encode_lists(lists: pl.Series, vocabulary: CategoryVocabulary, first_index: int) -> Int[np.ndarray, "N S"]:
    """Returns the indices of the first `slot_count` distinct known values of each list, padded with 0."""
    indices = np.zeros((len(lists), vocabulary.slot_count), np.int32)
    known_values = pl.DataFrame({"value": vocabulary.values}, {"value": pl.String}).with_row_index("index", first_index)
    entries = (
        lists.list.unique(maintain_order=True)
        .to_frame("value")
        .with_row_index("row")
        .explode("value")
        .join(known_values, on="value", maintain_order="left")
        .with_columns(slot=pl.int_range(pl.len()).over("row"))
        .filter(pl.col("slot") < vocabulary.slot_count)
    )
    indices[entries["row"].to_numpy(), entries["slot"].to_numpy()] = entries["index"].to_numpy()
    return indices
