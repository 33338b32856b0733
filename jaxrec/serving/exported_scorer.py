"""The function and the item vectors that `export` writes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import export as jax_export
from jaxtyping import Array, Bool, Float, Int

from jaxrec.data.packing import Batch
from jaxrec.data.sequences import MASK
from jaxrec.data.time_encoding import MAX_ABSOLUTE_SECONDS, SECOND_US
from jaxrec.inference.encoding import encode_chunk
from jaxrec.inference.predictor import EXTRA_COLUMN_COUNT, Predictor
from jaxrec.models.scores import Query
from jaxrec.serving.exported_baskets import number_baskets, summarize_events


class ExportedScorer:
    """Scores left-padded histories, with no code on the host.

    Items are identified by their rows in `Predictor.item_order`. Times are given in ticks:
    `epoch_seconds // seconds_per_tick - tick_origin`. A tick is the model's day, or a second if it reads seconds
    or was trained on baskets, which are the events with equal ticks. A model that reads baskets takes histories of any
    length L of at least T.
    A run with several event types takes their indices too, in which 0 means `EventTypes.default_name`.
    """

    def __init__(self, predictor: Predictor, has_times: bool):
        self._predictor, self._model, self._item_order = predictor, predictor.model, predictor.item_order
        self._has_times, self._reads_seconds = has_times, self._model.reads_seconds or self._model.sizes.has_baskets
        self._drops_later_events = self._model.reads_times and has_times
        self._score_function = self._item_order.sort_score_function(predictor.create_score_function())

        time_encoder = predictor.catalog.time_encoder
        self._trained_days = time_encoder.encode_days(time_encoder.trained_days * time_encoder.unit_us)
        self._seconds_per_day, self._day_origin = (
            time_encoder.unit_us // SECOND_US,
            int(time_encoder.trained_days[0]) - 1,
        )
        if self._reads_seconds:
            self.seconds_per_tick, self.tick_origin = 1, time_encoder.origin_seconds
        else:
            self.seconds_per_tick, self.tick_origin = self._seconds_per_day, self._day_origin

    def get_item_indices(self) -> Int[np.ndarray, " V-1"]:
        """Returns the item index of each item row from 1."""
        return self._item_order.get_item_indices(np.arange(1, self._predictor.catalog.item_count + 1))

    def compute_item_vectors(self) -> Float[np.ndarray, "V-1 _"]:
        """Returns, for each item row from 1: buffer vector, model vector, popularity, bias and event count."""
        vectors = np.asarray(self._score_function.vectors)
        bias, popularity = vectors[:, -EXTRA_COLUMN_COUNT:].T
        buffer_vectors = self._item_order.sort_values(self._model.compute_buffer_vectors(self._predictor.buffers))
        event_counts = self._item_order.sort_values(self._predictor.catalog.event_counts).astype(np.float32)
        return np.column_stack([buffer_vectors, vectors[:, :-EXTRA_COLUMN_COUNT], popularity, bias, event_counts])[1:]

    def serialize(self) -> bytearray:
        """Returns `score_histories` as a `jax.export` artifact for any number of users."""
        max_len = self._model.sizes.max_len
        user_count, length = jax_export.symbolic_shape(f"users, events + {max_len - 1}")  # a variable is at least 1
        histories = jax.ShapeDtypeStruct((user_count, length if self._model.reads_baskets else max_len), np.int32)
        request_ticks = jax.ShapeDtypeStruct((user_count,), np.int32)
        export_function = jax_export.export(jax.jit(self.score_histories), platforms=["cpu", "cuda", "tpu"])
        if self._model.sizes.event_types:
            return export_function(histories, histories, request_ticks, histories).serialize()
        return export_function(histories, histories, request_ticks).serialize()

    def score_histories(
        self,
        item_rows: Int[Array, "U T"],
        ticks: Int[Array, "U T"],
        request_ticks: Int[Array, " U"],
        type_indices: Int[Array, "U T"] | None = None,
    ) -> tuple[Float[Array, "U V-1"], Float[Array, "U _"]]:
        """Returns every item's score, and query vectors that match the columns of `compute_item_vectors`."""
        queries = jax.vmap(self._encode_history)(item_rows, ticks, request_ticks, type_indices)
        score_function = jax.tree.map(jnp.asarray, self._score_function)
        scores = score_function.score_range(queries, start=0, size=len(score_function.vectors))

        hidden = queries.hidden[:, :-EXTRA_COLUMN_COUNT]
        bias_weights, popularity_weights = jnp.split(queries.hidden[:, -EXTRA_COLUMN_COUNT:], 2, axis=1)
        count_weights = jnp.zeros_like(bias_weights)
        columns = [queries.get_buffer_weights(), hidden, popularity_weights, bias_weights, count_weights]
        return scores[1:].T, jnp.concatenate(columns, axis=1)

    def _encode_history(
        self,
        item_rows: Int[Array, " T"],
        ticks: Int[Array, " T"],
        request_tick: Array,
        type_indices: Int[Array, " T"] | None,
    ) -> Query:
        """Equals `Predictor.encode_queries` for one history, with item rows in the result."""
        is_kept = item_rows != 0
        if self._drops_later_events:
            is_kept &= ticks <= request_tick
        if type_indices is not None and (types := self._predictor.catalog.event_types) is not None:
            type_indices = jnp.where(type_indices == 0, types.get_indices([types.default_name])[0], type_indices)
            is_kept &= jnp.isin(type_indices, jnp.array(types.get_indices(types.history_names)))
        if self._drops_later_events or type_indices is not None:
            item_rows, ticks, type_indices = _keep_events(is_kept, (item_rows, ticks, type_indices))
        is_nonempty = item_rows[-1] > 0
        batch = self._create_batch(
            _permute_items(item_rows, self._item_order.item_indices), ticks, request_tick, type_indices
        )
        last_token_indices = jnp.array([self._model.window_length - 1])
        query = encode_chunk(
            self._model, (self._predictor.params, self._predictor.buffers), (batch, last_token_indices)
        )
        query = query.map_item_indices(lambda item_indices: _permute_items(item_indices, self._item_order.item_rows))
        query = jax.tree.map(lambda values: values[0] * is_nonempty, query)
        return query._replace(hidden=jnp.append(query.hidden, jnp.stack([is_nonempty, ~is_nonempty])))

    def _create_batch(
        self,
        item_indices: Int[Array, " T"],
        ticks: Int[Array, " T"],
        request_tick: Array,
        type_indices: Int[Array, " T"] | None,
    ) -> Batch:
        model, baskets, summary = self._model, None, None
        if model.reads_baskets:
            baskets = number_baskets(item_indices != 0, ticks if model.sizes.has_baskets else None)
            order = jnp.lexsort(
                [item_indices, baskets] if type_indices is None else [type_indices, item_indices, baskets]
            )
            item_indices, ticks, type_indices = jax.tree.map(lambda x: x[order], (item_indices, ticks, type_indices))
            if not self._has_times:  # the ticks only identify baskets
                ticks, request_tick = jnp.zeros_like(ticks), jnp.zeros_like(request_tick)
            if (weighting := model.event_weighting) is not None:
                summarized = (
                    item_indices if weighting.covers_whole_history else item_indices.at[-model.window_length :].set(0)
                )
                summary = summarize_events(summarized, ticks, baskets, weighting, model.sizes.items)
            columns = item_indices, ticks, type_indices, baskets
            item_indices, ticks, type_indices, baskets = jax.tree.map(lambda x: x[-model.window_length :], columns)
        if model.masked:
            baskets = None if baskets is None else jnp.append(baskets[1:], baskets[-1] + 1)
            item_indices, ticks = jnp.append(item_indices[1:], MASK), jnp.append(ticks[1:], request_tick)
            type_indices = None if type_indices is None else jnp.append(type_indices[1:], 0)
        days = ticks
        if self._reads_seconds:
            days = ticks // self._seconds_per_day + (self.tick_origin // self._seconds_per_day - self._day_origin)
        seconds = jnp.append(ticks, request_tick).clip(-MAX_ABSOLUTE_SECONDS, MAX_ABSOLUTE_SECONDS)
        fields = {
            "items": item_indices,
            "segments": jnp.ones_like(item_indices),
            "positions": jnp.arange(len(item_indices)),
            "days": days,
            "calendar": jnp.searchsorted(self._trained_days, days, side="right").clip(1),
            "seconds": seconds[:-1],
            "next_seconds": seconds[1:],
        }
        if type_indices is not None:
            fields["event_types"] = type_indices
        if baskets is not None:
            fields |= {"baskets": baskets, "next_seconds": seconds[jnp.searchsorted(baskets, baskets, side="right")]}
        rows = {name: jnp.where(item_indices != 0, values, 0)[None] for name, values in fields.items()}
        return Batch(**rows, summary=summary)  # type: ignore[arg-type]


def _permute_items(items: Int[Array, "..."], permutation: Int[np.ndarray, " V"] | None) -> Int[Array, "..."]:
    return items if permutation is None else jnp.take(permutation, items, mode="clip")


def _keep_events(is_kept: Bool[Array, " T"], columns: tuple) -> tuple:
    """Replaces the other events with zeros in each of `columns`, and moves that padding to the left."""
    order = jnp.argsort(is_kept.astype(jnp.int32), stable=True)
    return jax.tree.map(lambda values: jnp.where(is_kept, values, 0)[order], columns)
