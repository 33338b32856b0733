"""Packs histories into chunks of rows, and encodes the last position of each history."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxrec.data.item_summary import summarize_prefixes
from jaxrec.data.packing import Batch, Packer, PackingPlan
from jaxrec.data.sequences import MASK, EventSequences
from jaxrec.data.time_encoding import TimeEncoder
from jaxrec.models.base import Model, Params
from jaxrec.models.buffers import Buffers
from jaxrec.models.scores import Query
from jaxrec.models.sharding import ItemSharding
from jaxrec.parallel.chunk_map import DeviceGrid, pad_ragged_chunks
from jaxrec.parallel.chunks import ceil_div, next_power_of_two


class PackedHistories(NamedTuple):
    """The inputs of the encoder, with a leading axis of chunks."""

    # The required fields of a `Batch` as one array, which takes one transfer, and its optional fields by name.
    batch_fields: tuple[Int[np.ndarray, "chunks fields R T"], dict[str, Any]]
    last_token_indices: Int[np.ndarray, "chunks U"]  # into each chunk's flattened rows, padded with 0
    query_indices: Int[np.ndarray, " histories"]  # of each history, in the flattened `last_token_indices`


def pack_histories(
    model: Model,
    histories: EventSequences,
    request_times: Int[np.ndarray, " U"],
    time_encoder: TimeEncoder,
    max_token_count: int,
) -> PackedHistories:
    """Packs the most recent events of each history into equal chunks of rows.

    Args:
        model: Determines the row length, and whether a mask token is appended to each history.
        histories: Non-empty histories.
        request_times: The time that each history is encoded for, in microseconds.
        time_encoder: The run's time encoder.
        max_token_count: The maximum number of tokens in a chunk.
    """
    max_len, histories = model.window_length, model.prepare_sequences(histories)
    if model.masked:
        inputs = _append_mask_token(histories.truncate_to_last(max_len - 1), request_times)
    else:
        inputs = histories.truncate_to_last(max_len)
    plan = PackingPlan.from_best_fit(inputs.lengths, max_len)
    rows_per_chunk = min(max(1, max_token_count // max_len), next_power_of_two(plan.shape[0]))
    chunk_count = ceil_div(plan.shape[0], rows_per_chunk)
    # Rows are assigned to chunks in turn, so that every chunk has about as many histories, and few queries are padding.
    row_indices = plan.row_indices % chunk_count * rows_per_chunk + plan.row_indices // chunk_count
    packer = Packer(inputs, replace(plan, row_indices=row_indices, shape=(chunk_count, rows_per_chunk, max_len)))
    batch = packer.create_batch(inputs.item_indices[packer.event_indices], time_encoder, request_times)
    if (weighting := model.event_weighting) is not None:
        prefixes = histories if weighting.covers_whole_history else replace(histories, end_offsets=inputs.start_offsets)
        batch = batch._replace(summary=summarize_prefixes(prefixes, packer.plan, weighting, time_encoder))

    order = np.argsort(packer.last_token_indices)
    chunk_indices, token_indices = np.divmod(packer.last_token_indices[order], rows_per_chunk * max_len)
    last_token_indices, flat_indices = pad_ragged_chunks(chunk_indices, token_indices, chunk_count, min_size=1)
    optional_fields = {name: getattr(batch, name) for name in Batch._field_defaults}
    required_fields = np.stack([getattr(batch, name) for name in Batch._fields if name not in optional_fields], axis=1)
    return PackedHistories((required_fields, optional_fields), last_token_indices, flat_indices[np.argsort(order)])


def encode_chunk(model: Model, variables: tuple[Params, Buffers], chunk: tuple[Batch, Int[Array, " U"]]) -> Query:
    """Applies `model` at full precision, and returns the queries at the chunk's last token indices."""
    (params, buffers), (batch, last_token_indices) = variables, chunk
    with jax.default_matmul_precision("highest"):
        query, _ = model.apply({"params": params}, batch, buffers=buffers)
    return jax.tree.map(lambda values: values[last_token_indices], query.flatten_positions()).merge_duplicate_pointers()


@functools.cache
def create_call_encoder(model: Model, sharding: ItemSharding) -> Callable[[tuple[Params, Buffers], tuple], Query]:
    """Returns a jitted `encode_chunk` for sharded parameters and one of `DeviceGrid.transfer_replica_calls`.

    Its result has the queries of all of the call's chunks, on every device. The compiler partitions it, because a model
    may read its sharded tables in any way, which `pmap` cannot express.
    """

    def encode_call(variables: tuple[Params, Buffers], call: tuple) -> Query:
        params, buffers = sharding.trim_padding(variables[0]), variables[1]

        def encode(chunk: tuple) -> Query:
            (required_fields, optional_fields), last_token_indices = chunk
            batch = Batch(*jnp.unstack(required_fields), **optional_fields)  # type: ignore[arg-type]
            return encode_chunk(model, (params, buffers), (batch, last_token_indices))

        return jax.vmap(functools.partial(jax.lax.map, encode))(call).flatten_positions()

    return jax.jit(encode_call, out_shardings=DeviceGrid(sharding.mesh).replicated_sharding)


@jax.jit
def concatenate_queries(queries: list[Query]) -> Query:
    """Concatenates the results of several calls."""
    return jax.tree.map(lambda *values: jnp.concatenate(values), *queries)


def select_queries(encoded: Query, source_indices: Int[Array | np.ndarray, "..."]) -> Query:
    """Gathers queries on the host or in a jitted function, and appends the weights of the bias and the popularity.

    Args:
        encoded: The queries of non-empty histories.
        source_indices: One plus an index into `encoded`, or 0 for an empty history, which has only the popularity.
    """
    xp, is_nonempty = encoded.hidden.__array_namespace__(), source_indices[..., None] > 0
    queries = jax.tree.map(lambda values: values[xp.maximum(source_indices - 1, 0)], encoded)
    masked = jax.tree.map(lambda values: values * is_nonempty, queries)
    hidden = xp.concatenate([masked.hidden, is_nonempty, ~is_nonempty], axis=-1)
    return masked._replace(hidden=hidden, trend_bounds=queries.trend_bounds)


@functools.cache
def create_query_selector(grid: DeviceGrid, has_one_request_time: bool) -> Callable[..., Query]:
    """Returns a jitted `select_queries` for one call of user chunks, which also converts item indices to item rows.

    Args:
        grid: The devices.
        has_one_request_time: Whether all queries have equal trend bounds, so that a chunk needs only one row of them.
    """

    def select_call(encoded: Query, source_indices: Int[Array, "devices chunks U"], item_rows: Array | None) -> Query:
        queries = select_queries(encoded, source_indices)
        if has_one_request_time and queries.trend_bounds is not None:
            queries = queries._replace(trend_bounds=queries.trend_bounds[:, :, :1])
        if item_rows is None:
            return queries
        return queries.map_item_indices(functools.partial(item_rows.take, mode="clip"))

    return jax.jit(select_call, out_shardings=grid.device_sharding)


def _append_mask_token(histories: EventSequences, request_times: Int[np.ndarray, " U"]) -> EventSequences:
    """Appends a mask token with the request time to each history."""
    _, event_indices = histories.get_flat_indices()
    end_offsets = np.cumsum(histories.lengths)
    item_indices = np.insert(histories.item_indices[event_indices], end_offsets, MASK)
    timestamps_us = np.insert(histories.timestamps_us[event_indices], end_offsets, request_times)
    columns = {name: np.insert(values[event_indices], end_offsets, 0) for name, values in histories.columns.items()}
    inputs = EventSequences.from_lengths(item_indices, timestamps_us, histories.lengths + 1, columns)
    if (basket_numbers := histories.basket_numbers) is None:
        return inputs
    basket_numbers = np.insert(
        basket_numbers[event_indices], end_offsets, basket_numbers[histories.end_offsets - 1] + 1
    )
    return replace(inputs, basket_numbers=basket_numbers)
