"""Next-basket baselines, which score items by their weighted frequency in the user's whole history."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrec.common.fields import define_field
from jaxrec.data.item_summary import EventWeighting, ExponentialDecay
from jaxrec.data.packing import Batch
from jaxrec.data.sequences import EventSequences
from jaxrec.models.base import Params
from jaxrec.models.counting import POINTER_SCORE_OFFSET, PopularityFallback
from jaxrec.models.scores import Pointers, Query

_MIN_LOG_WEIGHT = -80.0  # keeps every pointer before the items that have only a popularity
_HISTORIES_PER_ITERATION = 16


@dataclass(frozen=True)
class _WholeHistoryDecay(ExponentialDecay):
    covers_whole_history: ClassVar[bool] = True


@dataclass(frozen=True)
class GroupedDecay(EventWeighting):
    """The weights of TIFU-KNN. A history's n baskets form G = min(group_count, n) groups of nearly equal size.

    An event's weight is basket_decay^b * group_decay^g / (G * the size of its group), where g groups follow its group,
    and b baskets of its group follow its basket.
    """

    group_count: int
    basket_decay: float
    group_decay: float

    covers_whole_history: ClassVar[bool] = True

    def compute_log_weights(self, age_seconds: Any, basket_ages: Any, basket_counts: Any) -> Float[Any, "... 1"]:
        xp = basket_ages.__array_namespace__()
        basket_counts = xp.maximum(basket_counts, basket_ages + 1)  # only padding has a lower count
        group_counts = xp.minimum(basket_counts, self.group_count)
        group_ages = basket_ages * group_counts // basket_counts
        start_ages, end_ages = (-(-ages * basket_counts // group_counts) for ages in (group_ages, group_ages + 1))
        log_decays = (basket_ages - start_ages) * math.log(self.basket_decay) + group_ages * math.log(self.group_decay)
        return (log_decays - xp.log(group_counts * (end_ages - start_ages)))[..., None]


class _PersonalFrequency(PopularityFallback):
    """A model whose `event_weighting` covers the whole history, so that a row has one history and one token."""

    history_items: int = define_field(
        1000, "The number of a user's distinct items that are read: those with the largest weights.", ge=1, le=10_000
    )

    @nn.nowrap
    def compute_log_frequencies(self, batch: Batch) -> Float[Array, "R M"]:
        """Returns the logarithm of the total weight of each of `batch.summary.items`."""
        summary, weighting = batch.summary, self.event_weighting
        assert summary is not None and weighting is not None and batch.baskets is not None
        seconds, baskets = jnp.asarray(batch.seconds[:, -1:]), jnp.asarray(batch.baskets[:, -1:])
        log_weights = weighting.compute_log_weights(seconds - summary.seconds, baskets - summary.baskets, baskets)
        return jnp.maximum(log_weights + jnp.log(summary.counts), _MIN_LOG_WEIGHT)[..., 0]

    @nn.nowrap
    def create_query(self, batch: Batch, item_indices: Int[Array, "R M"], log_scores: Float[Array, "R M"]) -> Query:
        """Returns a query that ranks `item_indices` first, and breaks their ties by popularity."""
        scores = POINTER_SCORE_OFFSET + log_scores + self.output().vectors[item_indices, 0]
        shape = *batch.items.shape, scores.shape[-1]
        pointers = Pointers(*(jnp.broadcast_to(values[:, None], shape) for values in (item_indices, scores)))
        return Query(self.encode(batch, train=False), pointers=pointers)


class FrequentItems(_PersonalFrequency):
    """Ranks the user's own items by their number of events, with exponential decay."""

    half_life: float = define_field(120.0, "The age, in days of 24 hours, at which an event counts half.", gt=0)
    basket_half_life: float = define_field(10.0, "The same in baskets, for data without timestamps.", gt=0)

    reads_seconds: ClassVar[bool] = True
    reads_moment: ClassVar[bool] = False  # the time after the last event decays all counts equally

    @property
    def event_weighting(self) -> EventWeighting:
        half_lives = (self.half_life, math.inf) if self.sizes.timed else (math.inf, self.basket_half_life)
        return _WholeHistoryDecay(min(self.history_items, self.sizes.items), (half_lives,))

    def query(self, batch: Batch, train: bool) -> Query:
        assert batch.summary is not None
        return self.create_query(batch, jnp.asarray(batch.summary.items), self.compute_log_frequencies(batch))


class TIFUKNN(_PersonalFrequency):
    """TIFU-KNN (Hu et al., 2020): a user's decayed item frequencies, mixed with the mean of their nearest users'."""

    neighbours: int = define_field(100, "The number of nearest training users, by Euclidean distance.", ge=1)
    own_weight: float = define_field(0.3, "The weight of the user's own frequencies: the paper's alpha.", ge=0, le=1)
    groups: int = define_field(7, "The number of groups that a history's baskets are divided into.", ge=1, le=1000)
    basket_decay: float = define_field(1.0, "The decay for each later basket of a group.", gt=0, le=1)
    group_decay: float = define_field(0.8, "The decay for each later group.", gt=0, le=1)
    max_users: int = define_field(
        20_000, "The number of most recently active training users who can be neighbors. It bounds the cost.", ge=1
    )

    @property
    def event_weighting(self) -> EventWeighting:
        item_count = min(self.history_items, self.sizes.items)
        return GroupedDecay(item_count, self.groups, self.basket_decay, self.group_decay)

    def setup(self) -> None:
        super().setup()
        # A sparse matrix of users and items. Unlike `self.param`, `self.variable` accepts any stored shape.
        self.entry_users = self.variable("params", "entry_users", jnp.zeros, 1, jnp.int32).value
        self.entry_items = self.variable("params", "entry_items", jnp.zeros, 1, jnp.int32).value
        self.entry_weights = self.variable("params", "entry_weights", jnp.zeros, 1).value
        self.squared_norms = self.variable("params", "squared_norms", jnp.zeros, 1).value

    def query(self, batch: Batch, train: bool) -> Query:
        assert batch.summary is not None
        users, items, weights = self.entry_users, self.entry_items, jnp.asarray(self.entry_weights)
        squared_norms, row_count = self.squared_norms, self.sizes.items + 1
        neighbor_count = min(self.neighbours, len(squared_norms))

        def predict(history: tuple[Int[Array, " M"], Float[Array, " M"]]) -> tuple[Array, Array]:
            own_frequencies = jnp.zeros(row_count).at[history[0]].add(jnp.exp(history[1])).at[0].set(0)
            products = jax.ops.segment_sum(
                own_frequencies[items] * weights, users, len(squared_norms), indices_are_sorted=True
            )
            _, neighbors = jax.lax.top_k(2 * products - squared_norms, neighbor_count)
            shares = jnp.zeros(len(squared_norms)).at[neighbors].set(1 / neighbor_count)
            mean = jax.ops.segment_sum(shares[users] * weights, items, row_count)
            return jax.lax.top_k(self.own_weight * own_frequencies + (1 - self.own_weight) * mean, len(history[0]))

        histories = jnp.asarray(batch.summary.items), self.compute_log_frequencies(batch)
        scores, item_indices = jax.lax.map(predict, histories, batch_size=_HISTORIES_PER_ITERATION)
        log_scores = jnp.maximum(jnp.log(scores), _MIN_LOG_WEIGHT)
        return self.create_query(batch, jnp.where(scores > 0, item_indices, 0), log_scores)

    def count(self, train: EventSequences) -> Params:
        from scipy import sparse  # slow to import, and not needed for serving

        users = self.prepare_sequences(train.select_targets())
        users = users[users.lengths > 0]
        users = users[np.argsort(-users.timestamps_us[users.end_offsets - 1], kind="stable")[: self.max_users]]
        assert users.basket_numbers is not None
        user_indices, event_indices = users.get_flat_indices()
        basket_counts = users.basket_numbers[users.end_offsets - 1][user_indices]
        basket_ages = basket_counts - users.basket_numbers[event_indices]
        weights = np.exp(self.event_weighting.compute_log_weights(None, basket_ages, basket_counts)[:, 0])
        entries = sparse.csr_array((weights, (user_indices, users.item_indices[event_indices]))).tocoo()
        return super().count(train) | {
            "entry_users": entries.row.astype(np.int32),
            "entry_items": entries.col.astype(np.int32),
            "entry_weights": entries.data.astype(np.float32),
            "squared_norms": np.bincount(entries.row, entries.data**2).astype(np.float32),
        }
