"""Samplers of training negatives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import Float, Int

from jaxrec.common.components import Component
from jaxrec.common.errors import JaxrecError
from jaxrec.data.sequences import SeenItems
from jaxrec.objectives.batch import Negatives


@dataclass(frozen=True)
class SamplingContext:
    """What a sampler knows of one epoch, which has N input positions.

    Attributes:
        event_counts: The number of training events of each item, indexed from 1.
        step_count: The number of steps in the epoch.
        labels: The label of each position, or 0 where there is none.
        user_indices: The user of each position.
        get_seen_items: Returns each user's distinct training items, which are computed on first use.
    """

    event_counts: Int[np.ndarray, " V"]
    step_count: int
    labels: Int[np.ndarray, " N"]
    user_indices: Int[np.ndarray, " N"]
    get_seen_items: Callable[[], SeenItems]

    @property
    def item_count(self) -> int:
        return len(self.event_counts) - 1


@dataclass(frozen=True)
class NegativeSampler(Component):
    """Draws an epoch's negatives on the host."""

    kind: ClassVar[str] = "negative sampler"
    is_exclusive: ClassVar[bool] = True
    is_shared: ClassVar[bool] = False  # whether all labels of a step share their negatives

    def sample_negatives(self, context: SamplingContext, rng: np.random.Generator) -> Negatives:
        """Returns negatives of shape [N, K] or, if `is_shared`, [context.step_count, K].

        Args:
            context: The epoch's labels and the training statistics.
            rng: The epoch's generator. Use no other, or a resumed run will differ.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class UnseenItemSampler(NegativeSampler):
    """One uniform negative for each label, from outside the user's training items. It is 0 if there is none."""

    def sample_negatives(self, context: SamplingContext, rng: np.random.Generator) -> Negatives:
        seen_items, user_indices = context.get_seen_items(), context.user_indices
        unseen_counts = seen_items.unseen_counts[user_indices]
        offsets = (rng.random(len(user_indices)) * unseen_counts).astype(np.int64)
        item_indices = np.where(unseen_counts > 0, seen_items.get_nth_unseen_item(user_indices, offsets), 0)
        return Negatives(item_indices[:, None])


@dataclass(frozen=True)
class SharedPopularitySampler(NegativeSampler):
    """Distinct negatives for each step, drawn in proportion to (event count + 1) ** `popularity_power`.

    It uses systematic sampling: the inclusion probabilities are concatenated in random order, and the items at
    `negative_count` points that are 1 apart are selected.
    """

    negative_count: int = 256
    popularity_power: float = 0.0

    is_shared: ClassVar[bool] = True

    def sample_negatives(self, context: SamplingContext, rng: np.random.Generator) -> Negatives:
        weights = (context.event_counts[1:] + 1.0) ** self.popularity_power
        probabilities = compute_inclusion_probabilities(weights, self.negative_count)
        item_order = rng.permutation(context.item_count)
        sample_points = rng.random((context.step_count, 1)) + np.arange(min(context.item_count, self.negative_count))
        order_indices = np.searchsorted(np.cumsum(probabilities[item_order]), sample_points)
        sampled_indices = item_order[order_indices.clip(max=context.item_count - 1)]
        return Negatives(sampled_indices + 1, np.log(probabilities[sampled_indices]))


def compute_inclusion_probabilities(weights: Float[np.ndarray, " V"], sample_size: int) -> Float[np.ndarray, " V"]:
    """Returns min(1, scale * weights), with the scale at which they sum to min(`sample_size`, V)."""
    descending = np.sort(weights)[::-1]
    # scales[i] applies if the i heaviest items have probability 1. The largest scale caps exactly enough of them.
    scales = (sample_size - np.arange(len(weights))) / np.cumsum(descending[::-1])[::-1]
    return np.minimum(1, scales.max() * weights)


def draw_negatives(sampler: NegativeSampler, context: SamplingContext, rng: np.random.Generator) -> Negatives:
    """Calls `sampler`, validates its result, and converts it to 32 bits.

    Raises:
        JaxrecError: If the result has the wrong shape, or an item index outside the catalog.
    """
    negatives, name = sampler.sample_negatives(context, rng), type(sampler).__name__
    row_count = context.step_count if sampler.is_shared else len(context.labels)
    if not isinstance(negatives, Negatives) or np.shape(negatives.item_indices)[:-1] != (row_count,):
        raise JaxrecError(
            f"{name}.sample_negatives must return jaxrec.Negatives whose item_indices have shape [{row_count}, K], "
            f"because is_shared is {sampler.is_shared}."
        )
    item_indices = np.asarray(negatives.item_indices, np.int32)
    if item_indices.min() < 0 or item_indices.max() > context.item_count:
        raise JaxrecError(f"{name}.sample_negatives returned an item index outside 0 to {context.item_count:,}.")
    if negatives.log_probabilities is None:
        return Negatives(item_indices)
    return Negatives(item_indices, np.broadcast_to(negatives.log_probabilities, item_indices.shape).astype(np.float32))
