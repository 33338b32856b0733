"""GRU4Rec: Hidasi, Karatzoglou, Baltrunas and Tikk, "Session-based Recommendations with Recurrent Neural Networks"
(2016), with one table for inputs and outputs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrec.common.fields import define_field
from jaxrec.data.packing import Batch
from jaxrec.models.base import Model
from jaxrec.models.layers import Dropout, apply_dense


class GRU4Rec(Model):
    """A single-layer GRU over the item vectors."""

    dropout: float = define_field(0.5, "The dropout rate.", ge=0, lt=1)

    @nn.compact
    def encode(self, batch: Batch, train: bool) -> Float[Array, "R T D"]:
        dropout, glorot = Dropout(self.dropout, train), nn.initializers.glorot_uniform()
        x = dropout(nn.LayerNorm(dtype=self.dtype)(self.embed(batch.items)))
        inputs = apply_dense(x, 3 * self.dim, "input", glorot)
        recurrent = self.param("recurrent", nn.initializers.orthogonal(), (self.dim, 3 * self.dim)).astype(self.dtype)
        is_continuation = jnp.diff(batch.segments, prepend=-1) == 0

        def update_state(state: Float[Array, "R D"], token: tuple[Array, Array]) -> tuple[Array, Array]:
            token_inputs, keeps_state = token
            state = state * keeps_state[:, None]  # each history of a packed row starts from a zero state
            x_reset, x_update, x_new = jnp.split(token_inputs, 3, axis=1)
            h_reset, h_update, h_new = jnp.split(state @ recurrent, 3, axis=1)
            reset, update = nn.sigmoid(x_reset + h_reset), nn.sigmoid(x_update + h_update)
            state = update * state + (1 - update) * jnp.tanh(x_new + reset * h_new)
            return state, state

        _, states = jax.lax.scan(update_state, jnp.zeros_like(x[:, 0]), (inputs.swapaxes(0, 1), is_continuation.T))
        return apply_dense(dropout(states.swapaxes(0, 1)), self.dim, "projection", glorot)
