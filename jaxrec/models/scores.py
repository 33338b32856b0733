"""The definition of a score, for training, evaluation, serving and export."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrec.models.logits import MASKED_LOGIT
from jaxrec.models.trends import Trends


class Pointers(NamedTuple):
    """M items to which a position assigns scores directly. Item index 0 is padding.

    A trainable model must point to exactly the items of its history up to that position.
    """

    items: Int[Array, "... M"]
    scores: Float[Array, "... M"]

    def compute_logsumexp(self, is_selected: Bool[Array, "... M"]) -> Float[Array, "..."]:
        """Returns the log-sum-exp of the scores of the selected pointers, ignoring padding."""
        return jax.nn.logsumexp(jnp.where(is_selected & (self.items > 0), self.scores, MASKED_LOGIT), axis=-1)

    def merge_duplicates(self) -> "Pointers":
        """Returns one pointer per distinct item, with the log-sum-exp of its scores. The others become padding."""

        def merge_position(item_indices: Int[Array, " M"], scores: Float[Array, " M"]) -> Pointers:
            pointer_count = len(item_indices)
            item_indices, scores = jax.lax.sort_key_val(item_indices, scores)
            first_indices = jnp.searchsorted(item_indices, item_indices, method="scan_unrolled")
            max_scores = jax.ops.segment_max(scores, first_indices, pointer_count)[first_indices]
            totals = jax.ops.segment_sum(jnp.exp(scores - max_scores), first_indices, pointer_count)[first_indices]
            is_first = first_indices == jnp.arange(pointer_count)
            return Pointers(jnp.where(is_first, item_indices, 0), max_scores + jnp.log(totals))

        return jax.vmap(merge_position)(self.items, self.scores)


class Query(NamedTuple):
    """The encoder's output at each position. Most models set only `hidden`."""

    hidden: Float[Array, "... D"]
    trend_weights: Float[Array, "... W"] | None = None  # one for each of `Model.trend_windows`, and one for all time
    pointers: Pointers | None = None
    trend_bounds: Int[Array, "... W"] | None = None  # set by `Model.__call__`
    pointer_trend_weights: Float[Array, "... W"] | None = None  # `Model.__call__` adds their term to the pointers

    @property
    def has_dot_product_scores(self) -> bool:
        """Whether a score is only `hidden @ vector + bias`."""
        return self.trend_weights is None and self.pointers is None

    def flatten_positions(self) -> Self:
        """Returns the query with its row and token axes merged."""
        return jax.tree.map(lambda values: values.reshape(-1, values.shape[-1]), self)

    def add_pointer_trends(self, trends: Trends | None) -> Self:
        """Returns the query with the trend term of `pointer_trend_weights` added to the scores of its pointers."""
        query = self._replace(pointer_trend_weights=None)
        if trends is None or self.pointers is None or self.pointer_trend_weights is None:
            return query
        arrays = self.pointers.scores, self.trend_bounds, self.pointer_trend_weights, self.pointers.items
        scores = trends.add_log_counts(*jax.tree.map(lambda values: values.reshape(-1, values.shape[-1]), arrays))
        return query._replace(pointers=self.pointers._replace(scores=scores.reshape(self.pointers.scores.shape)))

    def merge_duplicate_pointers(self) -> Self:
        """Returns the query with one pointer per item, as `ScoreFunction.score_range` requires."""
        return self if self.pointers is None else self._replace(pointers=self.pointers.merge_duplicates())

    def map_item_indices(self, function: Callable) -> Self:
        """Applies `function` to every array of item indices in the query."""
        if self.pointers is None:
            return self
        return self._replace(pointers=self.pointers._replace(items=function(self.pointers.items)))

    def get_buffer_weights(self) -> Float[Array, "N W"]:
        """Returns the factors of the columns of `Model.compute_buffer_vectors`. W may be zero."""
        return self.hidden[:, :0] if self.trend_weights is None else self.trend_weights


class Output(NamedTuple):
    """The item side of the dot product, which `Model.output` returns. Row 0 is padding."""

    vectors: Float[Array, "V D"]
    bias: Float[Array, " V"] | None = None


class ScoreFunction(NamedTuple):
    """Scores items for queries. Its methods compute the same score for different layouts of the items.

        score = hidden @ vectors[item] + bias[item] + trend_weights @ log(1 + the item's count in each window)

    The score of an item that has pointers is instead the log-sum-exp of their scores.
    """

    vectors: Float[Array, "V D"]
    bias: Float[Array, " V"] | None = None
    trends: Trends | None = None

    def score_pairs(self, query: Query, item_indices: Int[Array, "N K"]) -> Float[Array, "N K"]:
        """Returns the scores of N queries, each for its own K items."""
        products = jnp.sum(query.hidden[:, None] * self.vectors[item_indices], axis=-1)
        scores = self._add_item_terms(products, query, item_indices)
        if query.pointers is None:
            return scores
        pointers = Pointers(query.pointers.items[:, None], query.pointers.scores[:, None])
        is_match = pointers.items == item_indices[..., None]
        return jnp.where(is_match.any(axis=-1), pointers.compute_logsumexp(is_match), scores)

    def score_candidates(self, query: Query, item_indices: Int[Array, " K"]) -> Float[Array, "N K"]:
        """Returns the scores of N queries for K shared items. Pointers are not applied."""
        return self._add_item_terms(query.hidden @ self.vectors[item_indices].T, query, item_indices)

    def score_range(
        self, query: Query, start: Int[Array, ""] | int, size: int, target_indices: Int[Array, " N"] | None = None
    ) -> Float[Array, "rows N"]:
        """Scores consecutive items at full precision, for ranking. It is not differentiable.

        Args:
            query: N queries, after `merge_duplicate_pointers`.
            start: Index of the first item.
            size: Number of items.
            target_indices: One more item for each query. It is scored in the same matrix product as the range, so
                that items with equal vectors get equal scores despite rounding.

        Returns:
            A row for each item of the range, followed by a row for each target. The diagonal of the target rows holds
            each query's score for its own target.
        """
        item_indices, vectors = start + jnp.arange(size), jax.lax.dynamic_slice_in_dim(self.vectors, start, size)
        if target_indices is not None:
            item_indices = jnp.concatenate([item_indices, target_indices])
            vectors = jnp.concatenate([vectors, self.vectors[target_indices]])
        # An accelerator's default precision is lower, and causes ties.
        products = jnp.matmul(vectors, query.hidden.T, precision=jax.lax.Precision.HIGHEST)
        scores = self._add_item_terms(products.T, query, item_indices, is_ranking=True).T  # XLA cancels the transposes

        if (pointers := query.pointers) is not None:
            columns, dropped_row = jnp.arange(query.hidden.shape[0])[:, None], len(item_indices)
            rows = get_range_offsets(pointers.items, start, size, dropped_row)
            scores = scores.at[rows, columns].set(pointers.scores, mode="drop")
            if target_indices is not None:
                rows = jnp.where(pointers.items == target_indices[:, None], size + columns, dropped_row)
                scores = scores.at[rows, columns].set(pointers.scores, mode="drop")
        return scores

    def select_items(self, item_indices: Int[Array | np.ndarray, " K"]) -> "ScoreFunction":
        """Returns the score function of a catalog of only `item_indices`, in that order."""
        return ScoreFunction(
            vectors=self.vectors[item_indices],
            bias=None if self.bias is None else self.bias[item_indices],
            trends=None if self.trends is None else self.trends.select_items(item_indices),
        )

    def _add_item_terms(
        self, products: Float[Array, "N K"], query: Query, item_indices: Int[Array, "... K"], is_ranking: bool = False
    ) -> Float[Array, "N K"]:
        """Adds every term of the score to the dot products. A new term belongs here."""
        scores = products if self.bias is None else products + self.bias[item_indices]
        if self.trends is None or query.trend_weights is None or query.trend_bounds is None:
            return scores
        add_log_counts = self.trends.add_grouped_log_counts if is_ranking else self.trends.add_log_counts
        return add_log_counts(scores, query.trend_bounds, query.trend_weights, jnp.asarray(item_indices))


def get_range_offsets(
    indices: Int[Array | np.ndarray, "..."], start: Int[Array, ""] | int, size: int, default: int
) -> Int[Array, "..."]:
    """Returns `indices - start` where that is in [0, size), and `default` elsewhere."""
    return jnp.where((indices >= start) & (indices < start + size), indices - start, default)
