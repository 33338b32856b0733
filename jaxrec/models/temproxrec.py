"""TemProxRec's encoder: Jung, Seo and Lim, "Sequential Recommendation on Temporal Proximities with
Contrastive Learning and Self-Attention" (2024). Its contrastive loss is in `objectives/contrastive.py`."""

from functools import partial
from typing import ClassVar, Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import define_field
from jaxrec.data.packing import Batch
from jaxrec.data.sequences import MASK
from jaxrec.models.base import Transformer
from jaxrec.models.layer_norm import LayerNorm
from jaxrec.models.layers import Dropout, apply_attention, apply_dense, compute_dot_products, split_heads, visible
from jaxrec.models.lookups import gather_scalars
from jaxrec.models.scores import Output

# The heads are divided equally among these kinds.
_HEAD_KINDS = {
    "mhar": ("day", "position", "gap", "offset"),
    "absolute": ("day", "position"),
    "relative": ("gap", "offset"),
    "plain": (),
}
_MAX_OFFSET = 2
_glorot = nn.initializers.glorot_normal()
_apply_dense = partial(apply_dense, init=_glorot)

AbsoluteEmbeddings = dict[str, Float[Array, "R T D"]]  # e in the paper
RelativeEmbeddings = dict[str, tuple[Float[Array, "rows D"], Int[Array, "R T T"]]]  # r, as a table and indices into it


class TemProxRec(Transformer):
    """Bidirectional multi-head absolute-relative attention (MHAR). With plain attention, it is BERT4Rec."""

    heads: int = define_field(4, "The number of attention heads. MHAR needs a multiple of 4.", ge=1)
    dropout: float = define_field(0.3, "The dropout rate.", ge=0, lt=1)
    clip: int = define_field(256, "Gaps longer than this many days share a vector.", ge=0, le=100_000)
    table_dropout: bool = define_field(False, "Apply dropout to the tables of gaps and offsets.")
    attention: Literal["mhar", "absolute", "relative", "plain"] = define_field(
        "mhar", "All four kinds of head, the absolute or relative two, or BERT4Rec's standard attention."
    )

    masked: ClassVar[bool] = True

    @property
    def needs_times(self) -> bool:
        return self.attention != "plain"

    def check(self) -> None:
        super().check()
        kind_count = max(1, len(_HEAD_KINDS[self.attention]))
        if self.heads % kind_count:
            raise JaxrecError(f"model.heads must be a multiple of {kind_count} with {self.attention} attention.")

    def setup(self) -> None:
        row_count = self.sizes.items + 1
        self.item_table = self.param("item_table", _glorot, (row_count, self.dim))
        self.item_output = self.param("item_output", _glorot, (row_count, self.dim))
        self.item_bias = self.param("item_bias", nn.initializers.zeros, (row_count,))

    @nn.compact
    def encode(self, batch: Batch, train: bool) -> Float[Array, "R T D"]:
        dropout = Dropout(self.dropout, train)
        kinds = _HEAD_KINDS[self.attention]

        def create_table(kind: str, row_count: int) -> Float[Array, "rows D"]:
            return self.param(f"{kind}_table", _glorot, (row_count, self.dim)).astype(self.dtype)

        mask_vector = self.param("mask_vector", nn.initializers.normal(0.02), (self.dim,)).astype(self.dtype)
        item_vectors = jnp.asarray(self.item_table)[jnp.maximum(batch.items, 0)].astype(self.dtype)
        x = jnp.where((batch.items == MASK)[..., None], mask_vector, self.add_event_types(item_vectors))
        if not kinds:
            x += create_table("position", self.sizes.max_len)[batch.positions]

        absolute: AbsoluteEmbeddings = {}
        if "day" in kinds:
            absolute["day"] = dropout(create_table("day", self.sizes.days + 1)[batch.calendar])
            absolute["position"] = dropout(create_table("position", self.sizes.max_len)[batch.positions])
        relative: RelativeEmbeddings = {}
        if "gap" in kinds:
            table_dropout = Dropout(self.dropout, train and self.table_dropout)
            gaps = jnp.minimum(abs(_compute_differences(batch.days)), self.clip)
            offsets = jnp.clip(_compute_differences(batch.positions), -_MAX_OFFSET, _MAX_OFFSET) + _MAX_OFFSET
            relative["gap"] = table_dropout(create_table("gap", self.clip + 1)), gaps
            relative["offset"] = table_dropout(create_table("offset", 2 * _MAX_OFFSET + 1)), offsets

        x, mask = dropout(x), visible(batch, causal=False)
        for index in range(self.blocks):
            x = _Block(self.heads, self.dropout, name=f"block{index}")(x, mask, absolute, relative, train)
        return x

    def output(self) -> Output:
        return Output(self.item_output, self.item_bias)

    @property
    def head_names(self) -> list[str]:
        """The kind of each attention head, for reports."""
        kinds = _HEAD_KINDS[self.attention] or ("plain",)
        return [kind for kind in kinds for _ in range(self.heads // len(kinds))]


def _compute_differences(values: Int[np.ndarray, "R T"]) -> Int[Array, "R T T"]:
    """Returns the key's value minus the query's, for each pair."""
    return jnp.subtract(values[:, None, :], values[:, :, None])


class _Block(nn.Module):
    heads: int
    dropout: float

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "R T D"],
        mask: Bool[Array, "R T T"],
        absolute: AbsoluteEmbeddings,
        relative: RelativeEmbeddings,
        train: bool,
    ) -> Float[Array, "R T D"]:
        dim, dropout = x.shape[-1], Dropout(self.dropout, train)

        y = LayerNorm(name="attention_norm")(x)
        q, k, v = (split_heads(_apply_dense(y, dim, name), self.heads) for name in ("query", "key", "value"))
        logits = (
            self._compute_mhar_logits(q, k, absolute, relative) if absolute or relative else compute_dot_products(q, k)
        )
        x = x + dropout(_apply_dense(apply_attention(self, logits, v, mask, dropout), dim, "attention_out"))

        y = dropout(nn.gelu(_apply_dense(LayerNorm(name="ffn_norm")(x), 4 * dim, "ffn1"), approximate=True))
        return dropout(x + dropout(_apply_dense(y, dim, "ffn2")))

    @nn.nowrap
    def _compute_mhar_logits(
        self,
        q: Float[Array, "R H T D/H"],
        k: Float[Array, "R H T D/H"],
        absolute: AbsoluteEmbeddings,
        relative: RelativeEmbeddings,
    ) -> Float[Array, "R H T T"]:
        """Returns the logits of multi-head absolute-relative attention."""
        kinds = [*absolute, *relative]
        heads = self.heads // len(kinds)
        kind_dim = heads * q.shape[-1]
        queries, keys = (dict(zip(kinds, jnp.split(x, len(kinds), axis=1), strict=True)) for x in (q, k))
        logits = []

        # Absolute heads: (q_i + query(e_i)) . (k_j + key(e_j))
        for kind, e in absolute.items():
            e_query, e_key = (
                split_heads(_apply_dense(e, kind_dim, f"{kind}_{role}"), heads) for role in ("query", "key")
            )
            logits.append(compute_dot_products(queries[kind] + e_query, keys[kind] + e_key))

        # Relative heads: q_i . k_j + (q_i + bias) . key(r_ij). Each query is multiplied by the projected table once,
        # and r_ij's entry is gathered from the result, so no vector is built for a pair of positions.
        biases = self.param("relative_bias", _glorot, (len(relative), kind_dim)) if relative else ()
        for (kind, (table, index)), bias in zip(relative.items(), biases, strict=True):
            r_keys = _apply_dense(table, kind_dim, f"{kind}_key").reshape(len(table), heads, -1)
            table_logits = jnp.einsum(
                "rhid,nhd->rhin", queries[kind] + bias.reshape(heads, 1, -1).astype(q.dtype), r_keys
            )
            relative_logits = gather_scalars(table_logits, index[:, None])
            logits.append(compute_dot_products(queries[kind], keys[kind]) + relative_logits)
        return jnp.concatenate(logits, axis=1)
