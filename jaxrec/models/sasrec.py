"""SASRec: Kang and McAuley, "Self-Attentive Sequential Recommendation" (2018)."""

import math
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrec.common.fields import define_field
from jaxrec.data.packing import Batch
from jaxrec.models.base import Transformer
from jaxrec.models.layer_norm import LayerNorm
from jaxrec.models.layers import Dropout, apply_causal_attention, apply_dense, split_heads, visible
from jaxrec.models.scores import Output

_EPSILON = 1e-8


class SASRec(Transformer):
    """Causal self-attention with learned absolute positions."""

    pre_norm: bool = define_field(False, "Use standard pre-norm blocks instead of those of the authors' code.")
    positions: bool = define_field(True, "Add a learned vector for each position.")
    tied: bool = define_field(True, "Use one item table for inputs and scores.")

    def setup(self) -> None:
        super().setup()
        self.item_output = self.item_table if self.tied else self.table("item_output", self.sizes.items + 1)

    @nn.compact
    def encode(self, batch: Batch, train: bool) -> Float[Array, "R T D"]:
        x = self.embed(batch.items) * math.sqrt(self.dim)
        if self.positions:
            x += self.table("position_table", self.sizes.max_len)[batch.positions].astype(self.dtype)
        x = Dropout(self.dropout, train)(x)
        mask = visible(batch, causal=True)
        for index in range(self.blocks):
            x = _Block(self.heads, self.dropout, self.pre_norm, name=f"block{index}")(x, mask, train)
        return LayerNorm(_EPSILON, name="final_norm")(x.astype(jnp.float32))

    def output(self) -> Output:
        return Output(self.item_output)


class _Block(nn.Module):
    heads: int
    dropout: float
    pre_norm: bool

    @nn.compact
    def __call__(self, x: Float[Array, "R T D"], mask: Bool[Array, "R T T"], train: bool) -> Float[Array, "R T D"]:
        apply_linear = partial(apply_dense, features=x.shape[-1], init=nn.initializers.glorot_uniform())
        norm = partial(LayerNorm, _EPSILON)
        dropout = Dropout(self.dropout, train)

        # The authors' code takes keys and values from before the norm, and the residuals from after it.
        y = norm(name="attention_norm")(x)
        context = y if self.pre_norm else x
        if self.heads == 1:
            q, k = _project_queries_to_inputs(y), context
        else:
            q, k = apply_linear(y, name="query"), apply_linear(context, name="key")
        q, k, v = (split_heads(vectors, self.heads) for vectors in (q, k, apply_linear(context, name="value")))
        attended = apply_causal_attention(self, q, k, v, mask, dropout)
        x = x + dropout(apply_linear(attended, name="attention_out")) if self.pre_norm else y + attended

        y = norm(name="ffn_norm")(x)
        return (x if self.pre_norm else y) + dropout(
            apply_linear(dropout(nn.relu(apply_linear(y, name="ffn1"))), name="ffn2")
        )


class _DenseParameters(nn.Module):
    """Creates the kernel and the bias of a square `nn.Dense`, without applying them."""

    @nn.compact
    def __call__(self, dim: int) -> tuple[Float[Array, "D D"], Float[Array, " D"]]:
        kernel = self.param("kernel", nn.initializers.glorot_uniform(), (dim, dim))
        return kernel, self.param("bias", nn.initializers.zeros, (dim,))


def _project_queries_to_inputs(y: Float[Array, "R T D"]) -> Float[Array, "R T D"]:
    """Returns a single head's queries for keys that are not projected, which saves a matrix product per token.

    (y Wq + bq) . (x Wk + bk) = (y Wq Wk' + bq Wk') . x + a term that is equal for all keys, which the softmax cancels.
    """
    dim = y.shape[-1]
    (query_kernel, query_bias), (key_kernel, _) = (_DenseParameters(name=name)(dim) for name in ("query", "key"))
    kernel, bias = (jnp.dot(x, key_kernel.T, precision="highest").astype(y.dtype) for x in (query_kernel, query_bias))
    return (y.reshape(-1, dim) @ kernel + bias).reshape(y.shape)
