"""HSTU: Zhai and others, "Actions Speak Louder than Words: Trillion-Parameter Sequential Transducers for Generative
Recommendations" (2024)."""

import math
from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrec.common.fields import define_field
from jaxrec.data.packing import Batch
from jaxrec.models.base import Transformer
from jaxrec.models.layers import Dropout, apply_dense, compute_dot_products, merge_heads, split_heads, visible
from jaxrec.models.logits import normalize_vectors
from jaxrec.models.relative import create_relative_biases
from jaxrec.models.scores import Output


class HSTU(Transformer):
    """Gated pointwise attention with relative position and time biases."""

    temperature: float = define_field(0.05, "The divisor of the cosine similarities that are the scores.", gt=0)

    reads_seconds: ClassVar[bool] = True

    @nn.compact
    def encode(self, batch: Batch, train: bool) -> Float[Array, "R T D"]:
        dropout, mask = Dropout(self.dropout, train), visible(batch, causal=True)
        norm = partial(nn.LayerNorm, 1e-6, use_bias=False, use_scale=False, dtype=self.dtype)
        positions = self.table("position_table", self.sizes.max_len)[batch.positions].astype(self.dtype)
        x = dropout(self.embed(batch.items) * math.sqrt(self.dim) + positions)

        biases = create_relative_biases(self, batch, self.blocks, self.sizes.timed)
        for block in range(self.blocks):
            projected = nn.silu(apply_dense(norm()(x), 4 * self.dim, f"uvqk{block}", nn.initializers.normal(0.02)))
            gate, *parts = jnp.split(projected, 4, axis=-1)
            v, q, k = (split_heads(part, self.heads) for part in parts)
            # Pointwise attention: there is no softmax, so the total weight grows with the history's length.
            weights = nn.silu(compute_dot_products(q, k) + biases[:, block, None]) / self.sizes.max_len
            attended = merge_heads(jnp.where(mask[:, None], weights, 0).astype(self.dtype) @ v)
            x += apply_dense(
                dropout(gate * norm()(attended)), self.dim, f"out{block}", nn.initializers.glorot_uniform()
            )
        return normalize_vectors(x.astype(jnp.float32)) / self.temperature

    def output(self) -> Output:
        return Output(normalize_vectors(self.item_table))
