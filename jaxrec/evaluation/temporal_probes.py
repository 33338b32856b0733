"""Measures how a trained model's attention and hidden states depend on time. A run stores this for its report."""

from functools import partial
from typing import NotRequired, TypedDict

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxrec.data.packing import Batch, Packer, PackingPlan
from jaxrec.data.sequences import EventSequences
from jaxrec.inference.predictor import Predictor
from jaxrec.models.base import Model, Params
from jaxrec.models.buffers import Buffers
from jaxrec.models.sharding import ItemSharding

_MAX_TOKEN_COUNT = 8192
_MAX_ANCHOR_COUNT = 512
_GAP_BUCKET_EDGES = np.append(0, 2 ** np.arange(13))  # in days
_MIN_PAIRS_PER_BUCKET = 30


class GapCurve(TypedDict):
    """The mean of a quantity over pairs of events, by the time gap between them."""

    x: list[int]  # the lower edge of each bucket
    y: list[float]


class TemporalProbes(TypedDict):
    """The content of `probes.json`."""

    unit: str  # of the gaps
    similarity: GapCurve
    attention: NotRequired[dict[str, GapCurve]]  # by head


def probe_temporal_proximity(predictor: Predictor, train: EventSequences) -> TemporalProbes:
    """Measures cosine similarity and attention against the time gap, on a sample of the training sequences.

    Every process must call it.
    """
    model, time_encoder = predictor.model, predictor.catalog.time_encoder
    sequence_length = model.sizes.max_len
    sequences = train[train.lengths > 0].truncate_to_last(sequence_length)
    # Users are in hash order, so a prefix is a uniform sample.
    sequences = model.prepare_sequences(sequences[np.cumsum(sequences.lengths) <= _MAX_TOKEN_COUNT])
    packer = Packer(sequences, PackingPlan.from_best_fit(sequences.lengths, sequence_length))
    batch = packer.create_batch(sequences.item_indices[packer.event_indices], time_encoder)
    batch = model.complete_batch(batch)
    variables = predictor.sharded_params, predictor.device_buffers
    hidden, attention = jax.device_get(_compute_activations(model, predictor.sharding, variables, batch))

    anchor_indices = packer.last_token_indices[:_MAX_ANCHOR_COUNT]
    probes = TemporalProbes(unit=time_encoder.unit_name, similarity=_measure_similarity(hidden, batch, anchor_indices))
    is_square = all(weights.shape[-2:] == (sequence_length, sequence_length) for weights in attention)
    if model.reads_times and attention and is_square:
        probes["attention"] = _measure_attention(model, np.mean(attention, axis=0), batch)
    return probes


@partial(jax.jit, static_argnums=(0, 1))
def _compute_activations(
    model: Model, sharding: ItemSharding, variables: tuple[Params, Buffers], batch: Batch
) -> tuple[Float[Array, "R T D"], list[Float[Array, "R H T T"]]]:
    """Returns the hidden states, and the attention weights of each block."""
    params, buffers = variables
    (query, _), intermediates = model.apply(
        {"params": sharding.trim_padding(params)}, batch, buffers=buffers, mutable=["intermediates"]
    )
    activations = query.hidden, jax.tree.leaves(intermediates)
    return jax.lax.with_sharding_constraint(activations, NamedSharding(sharding.mesh, PartitionSpec()))


def _measure_similarity(
    hidden: Float[np.ndarray, "R T D"], batch: Batch, anchor_indices: Int[np.ndarray, " A"]
) -> GapCurve:
    """Returns the cosine similarity between each anchor token and the tokens of other users."""
    vectors = hidden.reshape(-1, hidden.shape[-1])
    vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    days, segments = batch.days.ravel(), batch.segments.ravel()
    is_other_user = (segments > 0) & (segments != segments[anchor_indices, None])
    return _average_by_gap(vectors[anchor_indices] @ vectors.T, days - days[anchor_indices, None], is_other_user)


def _measure_attention(model: Model, weights: Float[np.ndarray, "R H T T"], batch: Batch) -> dict[str, GapCurve]:
    """Returns each head's attention weight relative to uniform attention, which has the value 1."""
    _, head_count, sequence_length, _ = weights.shape
    is_visible = (weights.max(axis=1) > 0) & (batch.segments > 0)[:, :, None]
    relative_weights = weights * is_visible.sum(axis=-1)[:, None, :, None]
    gaps = batch.days[:, None, :] - batch.days[:, :, None]
    is_pair = is_visible & ~np.eye(sequence_length, dtype=bool)
    head_names = getattr(model, "head_names", [""] * head_count)
    return {
        f"head {index} {name}".strip(): _average_by_gap(relative_weights[:, index], gaps, is_pair)
        for index, name in enumerate(head_names)
    }


def _average_by_gap(
    values: Float[np.ndarray, "..."], gaps: Int[np.ndarray, "..."], mask: Bool[np.ndarray, "..."]
) -> GapCurve:
    bucket_indices = np.searchsorted(_GAP_BUCKET_EDGES, abs(gaps[mask]), side="right") - 1
    counts = np.bincount(bucket_indices, minlength=len(_GAP_BUCKET_EDGES))
    sums = np.bincount(bucket_indices, values[mask], minlength=len(_GAP_BUCKET_EDGES))
    is_kept = counts >= _MIN_PAIRS_PER_BUCKET
    return GapCurve(x=_GAP_BUCKET_EDGES[is_kept].tolist(), y=(sums[is_kept] / counts[is_kept]).tolist())
