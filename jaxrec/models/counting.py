"""Baselines whose parameters are counts, with no gradient descent. Each falls back to popularity."""

from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrec.common.fields import define_field
from jaxrec.data.baskets import mark_basket_starts, shuffle_baskets
from jaxrec.data.packing import Batch
from jaxrec.data.sequences import EventSequences
from jaxrec.models.base import Model, Params
from jaxrec.models.scores import Output, Pointers, Query

POINTER_SCORE_OFFSET = 100.0  # ranks every item that has a pointer before the items that have only a popularity
_MAX_SOURCE_COUNT = 10  # of the items of a basket whose transitions are scored


class _ItemPairs(NamedTuple):
    """The entries of a sparse item-to-item matrix."""

    sources: Int[np.ndarray, " N"]
    targets: Int[np.ndarray, " N"]
    weights: np.ndarray


class Popularity(Model):
    """Ranks items by their number of target events in training."""

    learns: ClassVar[bool] = False

    @property
    def reads_items(self) -> bool:
        return type(self) is not Popularity  # a subclass may index a table with `batch.items`

    def setup(self) -> None:
        self.item_counts = self.param("item_counts", nn.initializers.zeros, (self.sizes.items + 1,))

    def encode(self, batch: Batch, train: bool) -> Float[Array, "R T 1"]:
        return jnp.ones((*batch.items.shape, 1))

    def output(self) -> Output:
        return Output(self.item_counts[:, None])

    def count(self, train: EventSequences) -> Params:
        return {"item_counts": train.select_targets().count_events_by_item(self.sizes.items).astype(np.float32)}


class PopularityFallback(Popularity):
    """Scales popularity to below 0.001, so that it only breaks the ties of a subclass's scores."""

    def output(self) -> Output:
        return Output(1e-3 * self.item_counts[:, None] / (self.item_counts.max() + 1))


class Trending(PopularityFallback):
    """Ranks items by their number of training events in a window before the request time."""

    window: int = define_field(30, "The length in days of the window before the request time.", ge=1, le=10_000)

    reads_seconds: ClassVar[bool] = True

    @property
    def needs_times(self) -> bool:
        return True

    @property
    def trend_windows(self) -> tuple[int, ...]:
        return (self.window,)

    def query(self, batch: Batch, train: bool) -> Query:
        hidden = self.encode(batch, train)
        return Query(hidden, trend_weights=hidden * jnp.array([100, 0.005]))  # the all-time count only breaks ties


class RepeatLast(PopularityFallback):
    """Ranks the last item of the history first, or the items of its last basket."""

    def query(self, batch: Batch, train: bool) -> Query:
        hidden = self.encode(batch, train)
        item_indices = _get_last_basket_items(batch, self.sizes.max_len)
        return Query(hidden, pointers=Pointers(item_indices, jnp.full(item_indices.shape, POINTER_SCORE_OFFSET)))


class Markov(PopularityFallback):
    """Ranks items by their number of transitions from the last item of the history, or from its last basket."""

    neighbours: int = define_field(100, "The number of neighbors that are stored for each item.", ge=1, le=10_000)

    def setup(self) -> None:
        super().setup()
        shape = self.sizes.items + 1, self.neighbours
        self.item_neighbours = self.param("item_neighbours", nn.initializers.zeros, shape, jnp.int32)
        self.item_log_weights = self.param("item_log_weights", nn.initializers.zeros, shape)

    def query(self, batch: Batch, train: bool) -> Query:
        return self._point_to_neighbors(batch, _get_last_basket_items(batch, _MAX_SOURCE_COUNT))

    @nn.nowrap
    def _point_to_neighbors(self, batch: Batch, sources: Int[Array, "R T S"], log_factors: Any = 0.0) -> Query:
        """Returns a query that sums the weights of the neighbors of `sources`, times a factor for each source."""
        scores, shape = POINTER_SCORE_OFFSET + self.item_log_weights[sources] + log_factors, (*batch.items.shape, -1)
        pointers = Pointers(self.item_neighbours[sources].reshape(shape), scores.reshape(shape))
        return Query(self.encode(batch, train=False), pointers=pointers)

    def count(self, train: EventSequences) -> Params:
        event_counts = train.count_events_by_item(self.sizes.items)
        sources, targets, weights = self._compute_pair_weights(self.prepare_sequences(train), event_counts)
        order = np.lexsort([targets, -event_counts[targets], -weights, sources])
        ranks = np.arange(len(order)) - np.searchsorted(sources[order], sources[order])  # among a source's pairs
        top_pairs, top_ranks = order[ranks < self.neighbours], ranks[ranks < self.neighbours]

        shape = len(event_counts), self.neighbours
        neighbors, log_weights = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        neighbors[sources[top_pairs], top_ranks] = targets[top_pairs]
        log_weights[sources[top_pairs], top_ranks] = np.log(weights[top_pairs])
        return super().count(train) | {"item_neighbours": neighbors, "item_log_weights": log_weights}

    @nn.nowrap
    def _compute_pair_weights(self, train: EventSequences, event_counts: Int[np.ndarray, " V"]) -> _ItemPairs:
        """A weight is the transition count, plus a fraction that breaks ties by the target's popularity."""
        if train.basket_numbers is None:
            pairs = _count_pairs(train, [1], self.sizes.items)
        else:
            pairs = _count_basket_transitions(train, self.sizes.items)
        return pairs._replace(weights=pairs.weights + event_counts[pairs.targets] / (event_counts.max() + 1))


class ItemNeighbours(Markov):
    """Ranks items by their summed similarity to the most recent items of the history."""

    span: int = define_field(10, "The maximum distance, in events, at which two items co-occur.", ge=1, le=1000)
    recent: int = define_field(5, "The number of most recent items whose neighbors are scored.", ge=1, le=100)
    fading: float = define_field(0.6, "The factor by which an item's weight decays with each later event.", gt=0, le=1)

    def query(self, batch: Batch, train: bool) -> Query:
        lags, sources = np.arange(self.recent), get_recent_items(batch, self.recent)
        return self._point_to_neighbors(batch, sources, np.log(self.fading) * lags[:, None])

    @nn.nowrap
    def _compute_pair_weights(self, train: EventSequences, event_counts: Int[np.ndarray, " V"]) -> _ItemPairs:
        """A weight is the cosine similarity: the co-occurrence count over the geometric mean of the event counts."""
        if train.basket_numbers is not None:  # in sorted baskets, only items with close indices would co-occur
            train = shuffle_baskets(train, np.random.default_rng(0))
        offsets = [sign * offset for offset in range(1, self.span + 1) for sign in (1, -1)]
        pairs = _count_pairs(train, offsets, self.sizes.items)
        norms = np.sqrt(event_counts[pairs.sources] * event_counts[pairs.targets])
        return pairs._replace(weights=pairs.weights / norms)


def get_recent_items(batch: Batch, count: int) -> Int[Array, "R T count"]:
    """Returns the last `count` items up to each position, newest first, with 0 before the start of its history."""
    token_indices = np.arange(batch.items.shape[1])[:, None] - np.arange(count)
    is_in_history = (token_indices >= 0) & (batch.segments[:, token_indices.clip(0)] == batch.segments[..., None])
    return jnp.where(is_in_history, batch.items[:, token_indices.clip(0)], 0)


def _get_last_basket_items(batch: Batch, max_count: int) -> Int[Array, "R T count"]:
    """Returns at most `max_count` items of each position's basket, up to that position, padded with 0."""
    if batch.baskets is None:
        return jnp.asarray(batch.items)[..., None]
    recent_baskets = get_recent_items(batch._replace(items=batch.baskets), max_count)
    return jnp.where(recent_baskets == batch.baskets[..., None], get_recent_items(batch, max_count), 0)


def _count_basket_transitions(sequences: EventSequences, item_count: int) -> _ItemPairs:
    """Counts each pair of an event and a target event of the next basket, in a result of `sort_baskets`."""
    from scipy import sparse

    basket_indices, item_indices = np.cumsum(mark_basket_starts(sequences)), sequences.item_indices
    is_successor = np.asarray(sequences.basket_numbers) > 1
    if sequences.is_target is not None:
        is_successor &= sequences.is_target
    shape = basket_indices[-1] + 1, item_count + 1
    baskets = sparse.csr_array((np.ones(len(item_indices), np.int32), (basket_indices, item_indices)), shape)
    next_baskets = sparse.csr_array((is_successor.astype(np.int32), (basket_indices - 1, item_indices)), shape)
    entries = (baskets.T @ next_baskets).tocoo()
    return _ItemPairs(entries.row, entries.col, entries.data)


def _count_pairs(sequences: EventSequences, offsets: list[int], item_count: int) -> _ItemPairs:
    """Counts each pair of items whose events are any of `offsets` apart, and whose second is a target event."""
    from scipy import sparse  # slow to import, and not needed for serving

    sequence_indices, event_indices = sequences.get_flat_indices()
    start_offsets, end_offsets = sequences.start_offsets[sequence_indices], sequences.end_offsets[sequence_indices]
    shape = item_count + 1, item_count + 1
    pair_counts = sparse.csr_array(shape, dtype=np.int32)
    for offset in offsets:
        source_events = event_indices[
            (event_indices + offset >= start_offsets) & (event_indices + offset < end_offsets)
        ]
        if sequences.is_target is not None:
            source_events = source_events[sequences.is_target[source_events + offset]]
        coordinates = sequences.item_indices[source_events], sequences.item_indices[source_events + offset]
        pair_counts += sparse.csr_array((np.ones(len(source_events), np.int32), coordinates), shape)
    entries = pair_counts.tocoo()
    return _ItemPairs(entries.row, entries.col, entries.data)
