"""Tempo: causal attention in which each position reads the timestamp of its next event."""

import math
from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrec.common.fields import define_field
from jaxrec.data.item_summary import ExponentialDecay
from jaxrec.data.packing import Batch
from jaxrec.models.base import Transformer
from jaxrec.models.layer_norm import LayerNorm
from jaxrec.models.layers import (
    Dropout,
    apply_attention,
    apply_dense,
    compute_dot_products,
    create_basket_mask,
    split_heads,
)
from jaxrec.models.logits import MASKED_LOGIT, normalize_vectors
from jaxrec.models.relative import TIME_BUCKET_COUNT, compute_time_bucket, create_relative_biases
from jaxrec.models.repurchase import HALF_LIVES, RepurchaseScorer
from jaxrec.models.scores import Output, Pointers, Query

_TREND_WINDOWS = (7, 45)  # days
# Multiplies the zero-initialized tables, because an Adam step changes a weight by only about the learning rate.
_BIAS_SCALE = 8.0
_apply_linear = partial(apply_dense, init=nn.initializers.glorot_uniform())
_apply_zero_initialized = partial(apply_dense, init=nn.initializers.zeros)


class Tempo(Transformer):
    """Causal attention over time gaps, with history pooling, trend counts and pointers to repeated items."""

    dim: int = define_field(128, "The dimension of item vectors and hidden states.", ge=1)
    blocks: int = define_field(1, "The number of self-attention blocks.", ge=0)
    heads: int = define_field(2, "The number of attention heads.", ge=1)
    temperature: float = define_field(
        0.07, "The divisor of the cosine similarities that are the scores. With 0, scores are dot products.", ge=0
    )
    gaps: bool = define_field(True, "Read the gap to the next event, and the age of each earlier event at that time.")
    trend: bool = define_field(True, "Add each item's recent training counts to its score.")
    pool: bool = define_field(
        True, "Add a mean of the history's item vectors, weighted by their age, to the hidden state."
    )
    repeats: bool = define_field(True, "Score the items of the history with pointers.")
    repurchase: bool | None = define_field(
        None,
        "Compute the pointers from each item's counts in the whole history. By default, if training is on baskets and "
        "repeats are common.",
    )
    repurchase_items: int = define_field(
        128, "The number of items from before the last data.max_len events that get repurchase scores.", ge=1, le=4096
    )
    repurchase_similarity: float = define_field(
        0.1,
        "With repurchase scores: the factor of every similarity. A larger one memorizes the training baskets.",
        ge=0,
    )
    time_dropout: float = define_field(
        0.1, "The probability that training sets a gap to zero, as in a request with no timestamp.", ge=0, lt=1
    )

    reads_seconds: ClassVar[bool] = True

    @property
    def reads_times(self) -> bool:
        return self.gaps or self.trend or self.event_weighting is not None

    @property
    def trend_windows(self) -> tuple[int, ...]:
        return _TREND_WINDOWS if self.trend and self.sizes.timed else ()

    @property
    def event_weighting(self) -> ExponentialDecay | None:
        uses_repurchase = self.sizes.has_repurchases if self.repurchase is None else self.repurchase
        return ExponentialDecay(self.repurchase_items, HALF_LIVES) if self.repeats and uses_repurchase else None

    def setup(self) -> None:
        self.item_table = self.param("item_table", nn.initializers.normal(0.02), (self.sizes.items + 1, self.dim))

    @nn.compact
    def query(self, batch: Batch, train: bool) -> Query:
        uses_gaps, mask = self.gaps and self.sizes.timed, create_basket_mask(batch)
        has_request_time = Dropout(self.time_dropout, train)(jnp.ones(batch.items.shape)) > 0
        next_seconds = jnp.where(has_request_time, batch.next_seconds, batch.seconds)
        batch = batch._replace(next_seconds=next_seconds)  # type: ignore[arg-type]
        vectors = self.embed(batch.items)
        x = inputs = Dropout(self.dropout, train)(LayerNorm(name="input_norm")(vectors))
        if uses_gaps:
            gap_table = _BIAS_SCALE * self.param("gap_table", nn.initializers.zeros, (TIME_BUCKET_COUNT, self.dim))
            x += gap_table[compute_time_bucket(batch.next_seconds - batch.seconds)].astype(self.dtype)

        biases = _BIAS_SCALE * create_relative_biases(self, batch, self.blocks * self.heads + 2, uses_gaps)
        pool_bias, repeat_bias, *block_biases = jnp.split(biases, [1, *range(2, biases.shape[1], self.heads)], axis=1)
        for index, bias in enumerate(block_biases[: self.blocks]):
            x = _Block(self.heads, self.dropout, name=f"block{index}")(x, bias, mask, train)
        hidden = state = LayerNorm(name="final_norm")(x.astype(jnp.float32))
        if self.pool:
            hidden += jax.nn.softmax(jnp.where(mask, pool_bias[:, 0], MASKED_LOGIT)) @ inputs
        if self.temperature:
            hidden, vectors = normalize_vectors(hidden) / self.temperature, normalize_vectors(vectors)

        trend_weights = _apply_zero_initialized(state, len(_TREND_WINDOWS) + 1, "trend") if self.trend_windows else None
        if not self.repeats:
            return Query(hidden, trend_weights)
        if (weighting := self.event_weighting) is not None:
            assert batch.summary is not None
            hidden *= self.repurchase_similarity
            earlier_vectors = jnp.asarray(self.item_table)[batch.summary.items]
            earlier_vectors = normalize_vectors(earlier_vectors) if self.temperature else earlier_vectors
            vectors = jnp.concatenate([earlier_vectors, vectors], axis=1).astype(jnp.float32)
            scorer = RepurchaseScorer(weighting, uses_gaps, name="repurchase_scorer")
            pointers, context = scorer(batch, mask, hidden, vectors)
            if not self.trend_windows:
                return Query(hidden, pointers=pointers)
            trend_weights = _apply_zero_initialized(context, len(_TREND_WINDOWS) + 1, "repurchase_trend")
            pointer_weights = trend_weights + _apply_zero_initialized(context, trend_weights.shape[-1], "pointer_trend")
            return Query(hidden, trend_weights, pointers, pointer_trend_weights=pointer_weights)
        scores = (
            jnp.einsum("rid,rjd->rij", hidden, vectors)
            + _apply_zero_initialized(state, 1, "repeat")
            + repeat_bias[:, 0]
        )
        return Query(hidden, trend_weights, Pointers(jnp.where(mask, batch.items[:, None, :], 0), scores))

    def output(self) -> Output:
        return Output(normalize_vectors(self.item_table) if self.temperature else self.item_table)


class _Block(nn.Module):
    heads: int
    dropout: float

    @nn.compact
    def __call__(
        self, x: Float[Array, "R T D"], bias: Float[Array, "R H T T"], mask: Bool[Array, "R T T"], train: bool
    ) -> Float[Array, "R T D"]:
        dim, dropout = x.shape[-1], Dropout(self.dropout, train)

        y = LayerNorm(name="attention_norm")(x)
        q, k, v = (split_heads(_apply_linear(y, dim, name), self.heads) for name in ("query", "key", "value"))
        # `apply_attention` divides the logits by sqrt(head_dim), which must not scale the bias.
        logits = compute_dot_products(q, k) + bias * math.sqrt(q.shape[-1])
        attended = apply_attention(self, logits, v, mask, Dropout(0.4 * self.dropout, train))
        x += dropout(_apply_linear(attended, dim, "attention_out"))

        y = LayerNorm(name="ffn_norm")(x)
        gated = nn.silu(_apply_linear(y, dim, "ffn_gate")) * _apply_linear(y, dim, "ffn1")
        return x + dropout(_apply_linear(gated, dim, "ffn2"))
