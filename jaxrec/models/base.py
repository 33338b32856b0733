"""The model interface: an encoder of packed histories, and a score function over items.

Axis names in all type annotations: R rows, T tokens in a row, D model dimension, H heads, V items (with padding at 0),
U users or histories, E events, N positions, K candidates, W time windows.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import define_field
from jaxrec.data.baskets import sort_baskets
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.item_summary import EventWeighting
from jaxrec.data.items.features import ItemFeatures
from jaxrec.data.packing import Batch
from jaxrec.data.sequences import MASK, EventSequences
from jaxrec.data.time_encoding import MAX_ABSOLUTE_SECONDS
from jaxrec.models.buffers import Buffers
from jaxrec.models.item_encoder import ItemEncoder, bind_item_features, get_bound_item_features
from jaxrec.models.scores import Output, Query, ScoreFunction
from jaxrec.models.trends import Trends
from jaxrec.models.type_encoder import bind_type_indices, get_bound_type_indices, look_up_type_vectors

Params = dict[str, Any]

LOSS_COLLECTION = "losses"  # scalars that a model sows into this Flax collection are added to the training loss
# Parameters of Flax's dense, convolution and normalization layers. Their first axis matches the catalog by accident.
_LAYER_PARAMETER_NAMES = ("kernel", "bias", "scale")
_MASK_PARAMETER_NAME = "embed_mask_vector"
_TYPE_PARAMETER_NAME = "embed_event_type_table"
_ENCODER_PARAMETER_NAME = "feature_encoder"


@dataclass(frozen=True)
class DatasetDimensions:
    """The dimensions of a model that its dataset determines."""

    items: int = 1  # without padding
    days: int = 1  # with a training event
    max_len: int = 2
    feature_dim: int = 0  # F of `ItemFeatures`. This and the following are 0 in a run without an item table.
    category_slots: int = 0  # C of `ItemFeatures`
    categories: int = 0  # the number of rows of an embedding table for `ItemFeatures.categories`
    event_types: int = 0  # the number of event types, or 0 if there are fewer than two
    term_slots: int = 0  # S of `ItemFeatures`
    terms: int = 0  # the number of rows of an embedding table for `ItemFeatures.terms`
    term_components: int = 0  # the number of first columns of `ItemFeatures.vectors` that only summarize the terms
    has_baskets: bool = False  # this and the next are those of `ItemCatalog`
    has_repurchases: bool = False

    @classmethod
    def from_catalog(cls, catalog: ItemCatalog, max_len: int) -> Self:
        """Returns the dimensions of a model for `catalog`."""
        type_count = 0 if catalog.event_types is None else len(catalog.event_types.names)
        sizes = cls(
            items=catalog.item_count,
            days=len(catalog.time_encoder.trained_days),
            max_len=max_len,
            event_types=type_count if type_count > 1 else 0,
            has_baskets=catalog.has_baskets,
            has_repurchases=catalog.has_repurchases,
        )
        if (table := catalog.feature_table) is None:
            return sizes
        return replace(
            sizes,
            feature_dim=table.features.vectors.shape[1],
            category_slots=table.features.categories.shape[1],
            categories=table.encoder.category_count,
            term_slots=table.features.terms.shape[1],
            terms=table.encoder.term_count,
            term_components=table.encoder.term_component_count,
        )

    @property
    def has_features(self) -> bool:
        """Whether the run has an item table."""
        return self.feature_dim + self.category_slots + self.term_slots > 0

    @property
    def timed(self) -> bool:
        """Whether the training events span more than one day."""
        return self.days > 1


def get_parameter_names(path: tuple) -> tuple[str, ...]:
    """Returns the module names and the parameter name in a key path of the parameters or of the optimizer state."""
    return tuple(str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey))


def _format_path(path: tuple) -> str:
    return "_".join(get_parameter_names(path))


def is_item_table(path: tuple, shape: tuple[int, ...], item_count: int) -> bool:
    """Returns whether a leaf of the parameters or of the optimizer state has one row per item.

    Args:
        path: Key path of the leaf. The parameter or an enclosing module must be named `item_*`.
        shape: Shape of the leaf. Its first axis must have `item_count + 1` entries.
        item_count: Number of items in the catalog, without padding.
    """
    names = get_parameter_names(path)
    if not any(name.startswith("item_") for name in names) or names[-1] in _LAYER_PARAMETER_NAMES:
        return False
    return shape[:1] == (item_count + 1,)


class Model(nn.Module):
    """The base class of every model. A subclass implements `encode`.

    A parameter with one row per item must be named `item_*`.
    """

    sizes: DatasetDimensions = DatasetDimensions()
    dim: int = define_field(64, "The dimension of item vectors and hidden states.", ge=1)
    dtype: Literal["float32", "bfloat16"] = define_field(
        "float32",
        "The encoder's computation type. Parameters and scores are stored in float32. On a GPU or TPU, training "
        "multiplies matrices at the device's lower default precision, in the losses too.",
    )
    embed_mask_as: Literal["own_vector", "last_item"] = define_field(
        "own_vector", "Custom masked models: the vector that `embed` returns for the mask token."
    )
    feature_id_prior: float = define_field(
        20.0,
        "With an item table: the number of training events at which an item's own id row has half of its weight. "
        "Items with fewer events rely more on their features.",
        ge=0,
    )
    feature_weight: float | None = define_field(
        None, "With an item table: the factor of the features. By default 1, or 0.1 if they are irrelevant.", ge=0
    )

    masked: ClassVar[bool] = False  # predicts masked items from both sides, instead of each next item
    learns: ClassVar[bool] = True  # is trained by gradient descent; otherwise `count` computes the parameters
    reads_seconds: ClassVar[bool] = False  # reads `batch.seconds` or `batch.next_seconds` if the data has timestamps
    reads_moment: ClassVar[bool] = True  # if it reads timestamps, the request time is one of them

    @property
    def needs_times(self) -> bool:
        """Whether the model rejects data without timestamps."""
        return False

    @property
    def reads_times(self) -> bool:
        """Whether scores depend on timestamps, if the data has them."""
        return self.needs_times or self.reads_seconds

    @property
    def uses_request_time(self) -> bool:
        """Whether scores depend on the request time."""
        return self.reads_times and self.reads_moment

    @property
    def reads_items(self) -> bool:
        """Whether the query depends on `batch.items`. If not, unknown items are kept, and a history is not emptied."""
        return True

    @property
    def reads_item_features(self) -> bool:
        """Whether the model uses an item table, if the run has one."""
        return self.learns

    @property
    def item_features(self) -> ItemFeatures | None:
        """The feature arrays, indexed like `item_table`, or None in a run without an item table.

        Read it in `encode`, `query` or `output`. Without buffers, as during initialization, it has only zeros.
        """
        features = get_bound_item_features()
        return self._create_zero_features() if features is None and self.sizes.has_features else features

    @property
    def has_dot_product_scores(self) -> bool:
        """Whether a score is only `hidden @ vector + bias`, with no trend term or pointers."""
        return type(self).query is Model.query

    @property
    def trend_windows(self) -> tuple[int, ...]:
        """The lengths in days of the windows whose counts `Query.trend_weights` multiplies."""
        return ()

    @property
    def event_weighting(self) -> EventWeighting | None:
        """The definition of `batch.summary`, or None if the model reads only the last `data.max_len` events."""
        return None

    @property
    def reads_baskets(self) -> bool:
        """Whether batches have `baskets`."""
        return self.sizes.has_baskets or self.event_weighting is not None

    @property
    def window_length(self) -> int:
        """The number T of tokens in a row."""
        weighting = self.event_weighting
        return 1 if weighting is not None and weighting.covers_whole_history else self.sizes.max_len

    @nn.nowrap
    def prepare_sequences(self, sequences: EventSequences) -> EventSequences:
        """Returns `sequences` with sorted baskets if the model reads baskets, and otherwise with no baskets."""
        if not self.sizes.has_baskets:
            sequences = replace(sequences, basket_numbers=None)
        return sort_baskets(sequences) if self.reads_baskets else sequences

    def check(self) -> None:
        """Raises a JaxrecError if the fields are inconsistent."""

    def setup(self) -> None:
        self.item_table = self.table("item_table", self.sizes.items + 1)

    def encode(self, batch: Batch, train: bool) -> Float[Array, "R T D"]:
        """Returns a hidden state for each position, which must depend only on that position's history.

        Args:
            batch: Packed rows, each of which may hold several histories.
            train: Whether to apply dropout.
        """
        raise NotImplementedError

    def query(self, batch: Batch, train: bool) -> Query:
        """Returns a query for each position. Override it instead of `encode` to add trend weights or pointers."""
        return Query(self.encode(batch, train))

    def output(self) -> Output:
        """Returns the item vectors and biases that hidden states are scored against."""
        return Output(self.item_table)

    def count(self, train: EventSequences) -> Params:
        """Computes the parameters of a model with `learns = False` from the training sequences."""
        raise NotImplementedError

    @nn.nowrap
    def table(self, name: str, rows: int) -> Float[Array, "rows D"]:
        """Creates an embedding table with Glorot-uniform initial values."""
        return self.param(name, nn.initializers.glorot_uniform(), (rows, self.dim))

    @nn.nowrap
    def embed(self, items: Int[Array | np.ndarray, "R T"]) -> Float[Array, "R T D"]:
        """Returns the input vectors of the item indices `items`, with the batch's event types.

        In a masked model, `MASK` has a learned vector.
        """
        vectors = self.add_event_types(jnp.asarray(self.item_table)[items])
        if self.masked and self.embed_mask_as == "own_vector":
            vectors = jnp.where((items == MASK)[..., None], self._get_mask_vector(vectors.shape[-1]), vectors)
        return vectors.astype(self.dtype)

    @nn.nowrap
    def add_event_types(self, vectors: Float[Array, "R T D"]) -> Float[Array, "R T D"]:
        """Adds a learned vector for each of `batch.event_types`. Call it if the inputs do not come from `embed`.

        `vectors` are unchanged if the run has no event types, or if they do not have the batch's leading axes.
        """
        type_indices = get_bound_type_indices()
        if not self.sizes.event_types or type_indices is None or type_indices.shape != vectors.shape[:-1]:
            return vectors
        if not self.has_variable("params", _TYPE_PARAMETER_NAME):
            self.put_variable("params", _TYPE_PARAMETER_NAME, jnp.zeros((self.sizes.event_types, vectors.shape[-1])))
        table: Array = self.get_variable("params", _TYPE_PARAMETER_NAME)
        return vectors + look_up_type_vectors(table, type_indices).astype(vectors.dtype)

    @nn.nowrap
    def _get_mask_vector(self, size: int) -> Float[Array, " D"]:
        # `self.param` allows one call per name, inside `setup` or a compact method. `embed` has neither restriction.
        if not self.has_variable("params", _MASK_PARAMETER_NAME):
            vector = nn.initializers.normal(0.02)(self.make_rng("params"), (size,))
            self.put_variable("params", _MASK_PARAMETER_NAME, vector)
        return self.get_variable("params", _MASK_PARAMETER_NAME)

    @nn.nowrap
    def create_buffers(self, catalog: ItemCatalog) -> Buffers:
        """Returns the non-trainable arrays that `__call__` takes."""
        trends = None
        if self.trend_windows and catalog.period_counts is not None:
            trends = Trends.from_counts(catalog.period_counts, catalog.item_count, catalog.time_encoder)
        if catalog.feature_table is None:
            return Buffers(trends)
        return Buffers(
            trends=trends,
            item_features=jax.device_put(catalog.feature_table.get_features(catalog.item_ids)),
            event_counts=jnp.asarray(catalog.event_counts, jnp.int32),
            cold_offset=jnp.float32(catalog.feature_table.cold_offset),
            feature_weight=jnp.float32(catalog.feature_table.weight),
        )

    @nn.nowrap
    def encode_item_tables(self, params: Params, buffers: Buffers | None, key: PRNGKeyArray | None = None) -> Params:
        """Returns the parameters that `apply` takes, in which the item tables include the items' features.

        Without an item table, that is `params`. Rows are encoded independently, so the catalog may be a subset.

        Args:
            params: Trainable parameters, as `init_params` returns them.
            buffers: The result of `create_buffers`.
            key: In training, the source of the dropout masks.
        """
        if _ENCODER_PARAMETER_NAME not in params:
            return params
        assert buffers is not None
        model_params = {name: value for name, value in params.items() if name != _ENCODER_PARAMETER_NAME}
        tables: Any = self._create_item_encoder().apply(
            {"params": params[_ENCODER_PARAMETER_NAME]},
            self._select_id_tables(model_params),
            buffers.item_features,
            buffers.event_counts,
            buffers.feature_weight,
            train=key is not None,
            rngs=None if key is None else {"dropout": key},
        )
        return jax.tree.map_with_path(lambda path, leaf: tables.get(_format_path(path), leaf), model_params)

    @nn.nowrap
    def _create_item_encoder(self) -> ItemEncoder:
        sizes = self.sizes
        return ItemEncoder(sizes.categories, sizes.terms, sizes.term_components, self.feature_id_prior, parent=None)

    @nn.nowrap
    def _select_id_tables(self, params: Params) -> dict[str, Array]:
        return {
            _format_path(path): leaf
            for path, leaf in jax.tree.leaves_with_path(params)
            if is_item_table(path, leaf.shape, self.sizes.items) and jnp.issubdtype(leaf.dtype, jnp.floating)
        }

    @nn.nowrap
    def _create_zero_features(self) -> ItemFeatures:
        sizes, row_count = self.sizes, self.sizes.items + 1
        shapes = [(sizes.feature_dim, float), (sizes.category_slots, int), (sizes.category_slots, float)]
        shapes += [(sizes.term_slots, int), (sizes.term_slots, float)]
        return ItemFeatures(*(jnp.zeros((row_count, width), dtype) for width, dtype in shapes))  # type: ignore[arg-type]

    @nn.nowrap
    def select_buffer_items(self, buffers: Buffers | None, item_indices: Int[Array, " K"]) -> Buffers | None:
        """Returns `buffers` for a catalog of only `item_indices`, in that order."""
        return None if buffers is None else buffers.select_items(item_indices)

    @nn.nowrap
    def compute_buffer_vectors(self, buffers: Buffers) -> Float[np.ndarray, "V W"]:
        """Returns the item vectors whose dot product with `Query.get_buffer_weights` is the buffers' part of a score.

        They are valid for every request time after the end of training, when the counts are constant. W may be zero.
        """
        row_count = self.sizes.items + 1
        if buffers.trends is None:
            return np.zeros((row_count, 0), np.float32)
        bounds = buffers.trends.find_window_bounds(jnp.array([MAX_ABSOLUTE_SECONDS]), self.trend_windows)
        return np.concatenate(buffers.trends.compute_log_counts(bounds, jnp.arange(row_count))).T

    def __call__(
        self, batch: Batch, train: bool = False, buffers: Buffers | None = None
    ) -> tuple[Query, ScoreFunction]:
        """Returns a query for each position of `batch`, and the function that scores items for them.

        Args:
            batch: Packed rows.
            train: Whether to apply dropout.
            buffers: The result of `create_buffers`. Without it, scores omit the terms that need buffers.
        """
        if self.has_variable("params", _ENCODER_PARAMETER_NAME):
            raise JaxrecError("With an item table, apply takes the result of model.encode_item_tables.")
        buffers = Buffers() if buffers is None else buffers
        with bind_item_features(buffers.item_features), bind_type_indices(batch.event_types if self.learns else None):
            query = type(self).query(self, batch, train)  # a model may have a layer called `query`
        bounds = None
        if buffers.trends is not None:
            bounds = buffers.trends.find_window_bounds(jnp.asarray(batch.next_seconds), self.trend_windows)
        query = query._replace(hidden=query.hidden.astype(jnp.float32), trend_bounds=bounds)
        query = query.add_pointer_trends(buffers.trends)
        return query, self.create_score_function(buffers, train)

    def create_score_function(self, buffers: Buffers, train: bool = False) -> ScoreFunction:
        """Returns the second result of `__call__`, without encoding a batch."""
        with bind_item_features(buffers.item_features):
            output = self.output()
        return ScoreFunction(output.vectors, buffers.add_cold_bias(output.bias, train), buffers.trends)

    @nn.nowrap
    def complete_batch(self, batch: Batch) -> Batch:
        """Adds the optional fields that the model reads and `batch` lacks: a basket per event, and an empty summary."""
        if self.reads_baskets and batch.baskets is None:
            batch = batch._replace(baskets=np.where(batch.segments > 0, batch.positions + 1, 0))
        if (weighting := self.event_weighting) is None:
            return batch
        return batch._replace(summary=weighting.create_empty_summary(len(batch.items)))

    @nn.nowrap
    def init_params(self, key: Array) -> Params:
        """Returns initial parameters, including those that `encode_item_tables` uses."""
        row = np.ones((1, self.sizes.max_len), np.int32)
        batch = Batch(row, row, row, row, row, row, row, event_types=row)
        params = self.init(key, self.complete_batch(batch))["params"]
        if not (self.learns and self.sizes.has_features):
            return params
        id_tables, event_counts = self._select_id_tables(params), jnp.zeros(self.sizes.items + 1, jnp.int32)
        variables = self._create_item_encoder().init(
            jax.random.fold_in(key, 1), id_tables, self._create_zero_features(), event_counts, 1.0, train=False
        )
        return params | {_ENCODER_PARAMETER_NAME: variables["params"]} if variables else params


class Transformer(Model):
    """A model made of self-attention blocks."""

    blocks: int = define_field(2, "The number of self-attention blocks.", ge=0)
    heads: int = define_field(1, "The number of attention heads.", ge=1)
    dropout: float = define_field(0.5, "The dropout rate.", ge=0, lt=1)

    def check(self) -> None:
        if self.dim % self.heads:
            raise JaxrecError(f"model.dim ({self.dim}) must be a multiple of model.heads ({self.heads}).")
