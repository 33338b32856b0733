"""TiSASRec: Li, Wang and McAuley, "Time Interval Aware Self-Attention for Sequential Recommendation" (2020)."""

import math
from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrec.common.fields import define_field
from jaxrec.data.packing import Batch
from jaxrec.models.base import Transformer
from jaxrec.models.layer_norm import LayerNorm
from jaxrec.models.layers import (
    Dropout,
    apply_dense,
    compute_dot_products,
    compute_softmax_terms,
    merge_heads,
    split_heads,
    visible,
)
from jaxrec.models.lookups import gather_scalars, scatter_add_scalars


class TiSASRec(Transformer):
    """Causal self-attention whose keys and values include the position and the time interval."""

    clip: int = define_field(
        256, "The largest interval with its own vector, in multiples of the user's shortest interval.", ge=1, le=10_000
    )

    reads_seconds: ClassVar[bool] = True
    reads_moment: ClassVar[bool] = False

    @property
    def needs_times(self) -> bool:
        return True

    @nn.compact
    def encode(self, batch: Batch, train: bool) -> Float[Array, "R T D"]:
        dropout, mask = Dropout(self.dropout, train), visible(batch, causal=True)
        intervals = self._compute_intervals(batch)
        apply_linear = partial(apply_dense, features=self.dim, init=nn.initializers.glorot_uniform())
        norm = partial(LayerNorm, 1e-8)
        position_keys, position_values = (
            dropout(self.table(name, self.sizes.max_len)[batch.positions].astype(self.dtype))
            for name in ("position_keys", "position_values")
        )
        interval_keys, interval_values = (
            self.table(name, self.clip + 1).reshape(self.clip + 1, self.heads, -1).astype(self.dtype)
            for name in ("interval_keys", "interval_values")
        )

        x = dropout(self.embed(batch.items) * math.sqrt(self.dim))
        for block in range(self.blocks):
            y = norm()(x)
            q = split_heads(apply_linear(y, name=f"query{block}"), self.heads)
            k = split_heads(apply_linear(y, name=f"key{block}") + position_keys, self.heads)
            v = split_heads(apply_linear(y, name=f"value{block}") + position_values, self.heads)

            # No vector is built for a pair of positions: each query is multiplied by the interval key table once,
            # and the weights are summed by interval before they are multiplied by the interval value table.
            interval_logits = jnp.einsum("rhid,nhd->rhin", q, interval_keys)
            logits = compute_dot_products(q, k) + gather_scalars(interval_logits, intervals[:, None])
            numerators, denominators = compute_softmax_terms(self, logits, mask, q.shape[-1])
            weights = dropout(numerators / denominators).astype(self.dtype)
            interval_weights = scatter_add_scalars(weights, intervals[:, None], self.clip + 1)
            x += dropout(merge_heads(weights @ v + jnp.einsum("rhin,nhd->rhid", interval_weights, interval_values)))
            y = dropout(nn.relu(apply_linear(norm()(x), name=f"ffn1_{block}")))
            x += dropout(apply_linear(y, name=f"ffn2_{block}"))
        return norm()(x)

    @nn.nowrap
    def _compute_intervals(self, batch: Batch) -> Int[Array, "R T T"]:
        """Returns the intervals in units of the user's shortest interval up to the query.

        The paper uses the shortest interval of the whole history, which leaks later timestamps.
        """
        mask, seconds = visible(batch, causal=True), jnp.asarray(batch.seconds)
        ages = jnp.where(mask, seconds[:, :, None] - seconds[:, None, :], 0)
        no_interval = jnp.iinfo(jnp.int32).max
        min_interval_by_event = jnp.where(ages > 0, ages, no_interval).min(axis=-1)
        min_intervals = jnp.where(mask, min_interval_by_event[:, None, :], no_interval).min(axis=-1, keepdims=True)
        return jnp.clip(ages // min_intervals, 0, self.clip)
