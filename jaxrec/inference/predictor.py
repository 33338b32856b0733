"""A trained model's queries, scores and top-k lists, for evaluation and serving."""

import copy
import functools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, Bool, Float, Int

from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.sequences import EventSequences
from jaxrec.inference.cold_items import encode_catalog
from jaxrec.inference.encoding import (
    concatenate_queries,
    create_call_encoder,
    create_query_selector,
    pack_histories,
    select_queries,
)
from jaxrec.inference.item_chunks import ItemChunks, ItemLayout, is_finite_factor, require_finite, select_shards
from jaxrec.inference.item_order import ItemOrder
from jaxrec.inference.top_k import find_chunk_top_k
from jaxrec.inference.user_chunks import ItemLists, UserChunk, UserChunks, UserLayout
from jaxrec.models import is_built_in
from jaxrec.models.base import Model, Params
from jaxrec.models.buffers import Buffers
from jaxrec.models.scores import Query, ScoreFunction
from jaxrec.models.sharding import ItemSharding
from jaxrec.parallel.chunk_map import DeviceGrid
from jaxrec.parallel.chunks import get_chunk_sizes
from jaxrec.parallel.mesh import replicate

# An item vector ends with the item's bias and popularity, and a query with their weights: (1, 0), or (0, 1) for an
# empty history. Q, in the shapes, is D + EXTRA_COLUMN_COUNT.
EXTRA_COLUMN_COUNT = 2
_DROPOUT_FIELD_NAMES = ("dropout", "time_dropout", "feature_dropout")


@dataclass(frozen=True)
class PreparedUsers:
    """The inputs of `Predictor.encode_users`, on the devices. They are valid for any parameters."""

    layout: UserLayout
    history_calls: list[tuple]  # for `create_call_encoder`
    source_index_calls: list[Int[Array, "devices chunks U"]]  # for `select_queries`
    list_calls: list[ItemLists]
    has_one_request_time: bool


class Predictor:
    """Encodes histories and ranks the catalog. Its methods take and return item indices."""

    def __init__(
        self,
        model: Model,
        params: Params | None,
        catalog: ItemCatalog,
        buffers: Buffers | None = None,
        max_shard_count: int = 1,
    ):
        """Moves the parameters to the devices.

        Args:
            model: A model with the dimensions of `catalog`.
            params: The trained parameters, or None if `with_params` supplies them.
            catalog: The items that it was trained on, and any that `add_cold_items` added.
            buffers: The result of `model.create_buffers(catalog)`, if the caller has it already.
            max_shard_count: The item tables are divided into the most shards, up to this number, that divide the
                number of devices.
        """
        self.model, self.catalog = _reset_dropout(model), catalog
        self.buffers = model.create_buffers(catalog) if buffers is None else buffers
        self.item_order = ItemOrder(catalog.tie_break_order)
        shard_count = max(count for count in range(1, max_shard_count + 1) if jax.device_count() % count == 0)
        self.sharding = ItemSharding(model.sizes.items, shard_count)
        self._trained_sharding = ItemSharding(model.sizes.items - catalog.added_item_count, shard_count)

        self._grid, self._chunk_sizes = DeviceGrid(self.sharding.mesh), get_chunk_sizes()
        self._item_layout = ItemLayout(self._grid, self.item_order, catalog.item_count, self._chunk_sizes.item_count)
        self.device_buffers, self._device_popularity, self._device_item_rows = replicate(
            (self.buffers, catalog.popularity.astype(np.float32), self.item_order.item_rows), self._grid.mesh
        )
        self._encode_call = create_call_encoder(self.model, self.sharding)
        self.sharded_params = {} if params is None else self._encode_catalog(self._trained_sharding.shard_tree(params))

    def with_params(self, sharded_params: Params) -> Self:
        """Returns a predictor for parameters that training holds on the devices. Nothing is transferred."""
        predictor = copy.copy(self)
        predictor.sharded_params = self._encode_catalog(sharded_params)
        for name in "params", "item_chunks":
            vars(predictor).pop(name, None)
        return predictor

    @cached_property
    def params(self) -> Params:
        """A whole copy of the parameters, on the default device."""
        params = multihost_utils.process_allgather(self.sharded_params, tiled=True)
        return jax.device_put(self.sharding.trim_padding(params))

    @cached_property
    def item_chunks(self) -> ItemChunks:
        """The model's score function, prepared for ranking.

        Raises:
            DivergenceError: If an item vector is not finite.
        """
        variables, item_indices = (self.sharded_params, self.device_buffers), self._item_layout.device_item_indices
        shards, is_finite = _compute_shards(self.model, self.sharding, variables, self._device_popularity, item_indices)
        require_finite(jax.device_get(is_finite))
        return self._item_layout.create_chunks(shards)

    def compute_item_vectors(self) -> Float[np.ndarray, "V Q"]:
        """Returns each item's vector, followed by its bias and its popularity."""
        return self._item_layout.fetch_vectors(self.item_chunks)

    def create_score_function(self) -> ScoreFunction:
        """Returns the model's score function for the queries of `encode_queries`, with host vectors of Q columns."""
        return ScoreFunction(cast(Array, self.compute_item_vectors()), trends=self.buffers.trends)

    def create_item_chunks(self, score_function: ScoreFunction) -> ItemChunks:
        """Prepares any score function over the catalog, with finite host vectors and no bias, for ranking."""
        return self._item_layout.create_chunks(self._item_layout.transfer_score_function(score_function))

    def restrict_items(self, items: ItemChunks, is_allowed: Bool[np.ndarray, " V"] | None) -> ItemChunks:
        """Returns `items` with the items outside `is_allowed` excluded for all users. None allows every item."""
        if is_allowed is None:
            return items
        return items._replace(is_allowed=items.is_allowed & self._item_layout.transfer_mask(is_allowed))

    def filter_unknown_items(self, histories: EventSequences) -> EventSequences:
        """Removes the events whose items are not in the catalog, unless the model reads no items."""
        is_known = histories.item_indices <= self.catalog.item_count
        return histories if is_known.all() or not self.model.reads_items else histories.filter_events(is_known)

    def prepare_users(
        self,
        histories: EventSequences,
        request_times: Int[np.ndarray, " U"],
        excluded: EventSequences | None,
        allowed: EventSequences | None = None,
        blocked: EventSequences | None = None,
        history_indices: Int[np.ndarray, " N"] | None = None,
    ) -> PreparedUsers:
        """Packs the inputs of a ranking, and moves them to the devices. An empty history ranks items by popularity.

        Args:
            histories: The result of `filter_unknown_items`.
            request_times: The time that each history is encoded for, in microseconds.
            excluded: For each user, the seen items that are not ranked.
            allowed: For each user, the only items that are ranked.
            blocked: For each user, further items that are not ranked.
            history_indices: Each user's index in `histories`, if users share a history. It is encoded once.
        """
        history_calls, source_indices = self._transfer_histories(histories, request_times)
        # Adjacent users with equal trend bounds share their count lookups. Counts are constant after training.
        count_times = np.minimum(request_times, self.catalog.end_time_us)
        if history_indices is not None:
            source_indices, count_times = source_indices[history_indices], count_times[history_indices]
        layout = UserLayout(self._grid, np.argsort(count_times, kind="stable"), self._chunk_sizes.user_count)
        return PreparedUsers(
            layout=layout,
            history_calls=history_calls,
            source_index_calls=layout.transfer_values(source_indices),
            list_calls=layout.transfer_item_lists(self.item_order, self.catalog.item_count, excluded, allowed, blocked),
            has_one_request_time=bool(self.model.trend_windows and (count_times == count_times[0]).all()),
        )

    def encode_users(self, users: PreparedUsers) -> UserChunks:
        """Computes each user's query, and leaves it on the devices."""
        encoded = self._encode_histories(users.history_calls)
        select_call = create_query_selector(self._grid, users.has_one_request_time)
        queries = [select_call(encoded, indices, self._device_item_rows) for indices in users.source_index_calls]
        return UserChunks(users.layout, list(map(UserChunk, queries, users.list_calls)))

    def encode_queries(self, histories: EventSequences, request_times: Int[np.ndarray, " U"]) -> Query:
        """Returns the query of each history on the host, for inspection. `prepare_users` documents the arguments."""
        history_calls, source_indices = self._transfer_histories(histories, request_times)
        return select_queries(jax.device_get(self._encode_histories(history_calls)), source_indices)

    def create_user_chunks(
        self,
        queries: Query,
        excluded: EventSequences | None,
        allowed: EventSequences | None = None,
        blocked: EventSequences | None = None,
    ) -> UserChunks:
        """Equals `encode_users` for users whose queries are on the host. `prepare_users` documents the lists."""
        layout = UserLayout(self._grid, np.arange(len(queries.hidden)), self._chunk_sizes.user_count)
        query_calls = layout.transfer_values(queries.map_item_indices(self.item_order.get_rows))
        list_calls = layout.transfer_item_lists(self.item_order, self.catalog.item_count, excluded, allowed, blocked)
        return UserChunks(layout, list(map(UserChunk, query_calls, list_calls)))

    def find_top_k(
        self, users: UserChunks, k: int, items: ItemChunks | None = None
    ) -> tuple[Float[np.ndarray, "U k"], Int[np.ndarray, "U k"]]:
        """Returns each user's highest scores and their item indices.

        Equal scores are in the catalog's tie-break order. A score of -inf marks a rank that has no item.

        Args:
            users: The result of `encode_users` or `create_user_chunks`.
            k: The number of items per user. It is clipped to the size of the catalog.
            items: Defaults to `item_chunks`.

        Raises:
            DivergenceError: If a query or an item vector is not finite.
        """
        items = self.item_chunks if items is None else items
        scores, item_rows = users.map_chunks(find_chunk_top_k, min(k, self.catalog.item_count), items)
        return scores, self.item_order.get_item_indices(item_rows)

    def _encode_catalog(self, trained_params: Params) -> Params:
        if self.catalog.feature_table is None:
            return trained_params
        return encode_catalog(self.model, self._trained_sharding, trained_params, self.device_buffers)

    def _transfer_histories(
        self, histories: EventSequences, request_times: Int[np.ndarray, " U"]
    ) -> tuple[list[tuple], Int[np.ndarray, " U"]]:
        """Returns the calls that encode the non-empty histories, and each history's index for `select_queries`."""
        histories = self.catalog.select_history_events(histories)
        is_nonempty, source_indices = histories.lengths > 0, np.zeros(len(histories), np.int32)
        if not is_nonempty.any():
            return [], source_indices
        time_encoder, token_count = self.catalog.time_encoder, self._chunk_sizes.token_count
        packed = pack_histories(
            self.model, histories[is_nonempty], request_times[is_nonempty], time_encoder, token_count
        )
        source_indices[is_nonempty] = 1 + packed.query_indices
        return self._grid.transfer_replica_calls((packed.batch_fields, packed.last_token_indices)), source_indices

    def _encode_histories(self, history_calls: list[tuple]) -> Query:
        if not history_calls:
            dim = self.item_chunks.score_function.vectors.shape[-1] - EXTRA_COLUMN_COUNT
            return replicate(Query(cast(Array, np.zeros((1, dim), np.float32))), self._grid.mesh)
        queries = [self._encode_call((self.sharded_params, self.device_buffers), call) for call in history_calls]
        return queries[0] if len(queries) == 1 else concatenate_queries(queries)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compute_shards(
    model: Model,
    sharding: ItemSharding,
    variables: tuple[Params, Buffers],
    popularity: Float[Array, " V"],
    item_indices: Int[Array, "devices L"],
) -> tuple[ScoreFunction, Bool[Array, ""]]:
    """Returns each device's part of the model's score function, with Q columns, and whether its vectors are finite."""
    params, buffers = variables
    with jax.default_matmul_precision("highest"):
        result = model.apply({"params": sharding.trim_padding(params)}, buffers, method="create_score_function")
    score_function = cast(ScoreFunction, result)
    bias = jnp.zeros_like(popularity) if score_function.bias is None else score_function.bias
    vectors = jnp.column_stack([score_function.vectors.astype(jnp.float32), bias, popularity])
    shards = select_shards(DeviceGrid(sharding.mesh), score_function._replace(vectors=vectors, bias=None), item_indices)
    return shards, is_finite_factor(shards.vectors).all()


def _reset_dropout(model: Model) -> Model:
    """Returns a built-in model with zero dropout rates, so that runs which differ in them share compilations.

    A custom model is returned unchanged, because it may read its rates outside training.
    """
    if not is_built_in(type(model)):
        return model
    zero_rates: dict[str, Any] = {name: 0.0 for name in _DROPOUT_FIELD_NAMES if hasattr(model, name)}
    return model.clone(**zero_rates)
