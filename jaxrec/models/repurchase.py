"""Tempo's scores for the items of the whole history, from their counts and their ages."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxrec.data.item_summary import ExponentialDecay
from jaxrec.data.packing import Batch, ItemSummary
from jaxrec.models.layers import apply_dense
from jaxrec.models.scores import Pointers

# In days and in baskets. The first count selects the items of a summary, and the second is the plain count.
HALF_LIVES = (120.0, 50.0), (math.inf, math.inf), (20.0, math.inf), (math.inf, 3.0)
_FEATURE_DIM = 32
_SECONDS_PER_HOUR = 3600


class RepurchaseScorer(nn.Module):
    """Points once to each distinct item of a position's history: K = M items of `batch.summary` and T tokens.

        score = similarity + w . MLP(log counts, item vector) + a . (ages of the item's last event) + r

    The size of the position's history and the gap to its request determine w, a and r. They do not depend on the
    encoder's state, which identifies a training basket well enough to memorize the next one.
    """

    weighting: ExponentialDecay
    uses_time: bool

    @nn.compact
    def __call__(
        self,
        batch: Batch,
        mask: Bool[Array, "R T T"],
        hidden: Float[Array, "R T D"],
        vectors: Float[Array, "R K D"],
    ) -> tuple[Pointers, Float[Array, "R T C"]]:
        """Returns the pointers, and the features of each position that their weights are computed from.

        Args:
            batch: Packed rows, with `baskets` and `summary`.
            mask: The tokens of each position's history.
            hidden: The vector whose dot product with an item's vector is their similarity.
            vectors: The vectors of the summary's items, followed by those of the tokens.
        """
        assert batch.baskets is not None
        keys, is_latest = merge_tokens(batch, mask, self.weighting)
        basket_ages = jnp.log1p(jnp.maximum(batch.baskets[:, :, None] - keys.baskets[:, None], 0))
        ages, history_features = [basket_ages], [jnp.log1p(batch.baskets), jnp.log1p(is_latest.sum(axis=-1)) - 4]
        if self.uses_time:
            time_ages = _scale_seconds(batch.next_seconds[:, :, None] - keys.seconds[:, None])
            ages += [time_ages, time_ages**2]
            history_features.append(_scale_seconds(batch.next_seconds - batch.seconds))

        initializer, zeros = nn.initializers.glorot_uniform(), nn.initializers.zeros
        log_counts = jnp.log(jnp.maximum(keys.counts, 1))
        key_features = apply_dense(log_counts, _FEATURE_DIM, "counts", initializer)
        key_features = nn.relu(key_features + apply_dense(vectors, _FEATURE_DIM, "vectors", initializer))
        key_features = jnp.concatenate([key_features, log_counts, jnp.ones_like(log_counts[..., :1])], axis=-1)
        context = nn.relu(apply_dense(jnp.stack(history_features, axis=-1), _FEATURE_DIM, "history", initializer))

        key_weights = apply_dense(context, key_features.shape[-1], "key_weights", zeros)
        age_weights = jnp.split(apply_dense(context, len(ages), "age_weights", zeros), len(ages), axis=-1)
        scores = jnp.einsum(
            "rid,rkd->rik",
            jnp.concatenate([hidden, key_weights], axis=-1),
            jnp.concatenate([vectors, key_features], axis=-1),
        )
        scores += sum(weights * values for weights, values in zip(age_weights, ages, strict=True))
        return Pointers(jnp.where(is_latest, keys.items[:, None], 0), scores), context


def merge_tokens(
    batch: Batch, mask: Bool[Array, "R T T"], weighting: ExponentialDecay
) -> tuple[ItemSummary, Bool[Array, "R T K"]]:
    """Appends an entry for each token to `batch.summary`, with the counts of its item up to that token's basket.

    Returns:
        The K entries, and whether each is the latest entry of its item in each position's history.
    """
    summary, (row_count, length) = batch.summary, batch.items.shape
    assert summary is not None and batch.baskets is not None
    summary_size = summary.items.shape[1]
    token_counts = np.ones((row_count, length, len(weighting.half_lives)), np.float32)
    tokens = ItemSummary(batch.items, batch.seconds, batch.baskets, token_counts)
    keys = jax.tree.map(lambda *values: jnp.concatenate(values, axis=1), summary, tokens)
    is_visible = jnp.pad(mask, [(0, 0), (0, 0), (summary_size, 0)], constant_values=True) & (keys.items[:, None] > 0)
    is_match = is_visible & (batch.items[:, :, None] == keys.items[:, None])

    log_weights = weighting.compute_log_weights(
        batch.seconds[:, :, None] - keys.seconds[:, None], batch.baskets[:, :, None] - keys.baskets[:, None], None
    )
    weights = jnp.where(is_match[..., None], jnp.exp(log_weights) * keys.counts[:, None], 0)
    keys = keys._replace(counts=jnp.concatenate([summary.counts, weights.sum(axis=2)], axis=1))

    is_later = summary_size + jnp.arange(length)[:, None] > jnp.arange(summary_size + length)
    is_superseded = mask.astype(float) @ (is_match & is_later).astype(float) > 0
    return keys, is_visible & ~is_superseded


def _scale_seconds(seconds: Array) -> Array:
    """Returns log(1 + hours) / 2 - 3, which is -3 for no time and about 1.5 for a year."""
    return jnp.log1p(jnp.maximum(seconds, 0) / _SECONDS_PER_HOUR) / 2 - 3
