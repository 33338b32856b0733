"""The pmapped evaluation step. A rank is a count of the items that precede the target, so nothing is sorted."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrec.data.sequences import SeenItems
from jaxrec.evaluation.example_blocks import Candidates, ExampleBlock, prepare_block
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.inference.item_chunks import ItemChunks
from jaxrec.inference.item_order import ItemOrder
from jaxrec.inference.predictor import Predictor
from jaxrec.inference.scoring import reduce_scores
from jaxrec.inference.user_chunks import UserChunk, UserChunks
from jaxrec.parallel.chunk_map import DeviceGrid

Ranks = dict[str, Float[np.ndarray, " N"]]  # by protocol; from 1, and infinite for a miss


def rank_targets(predictor: Predictor, examples: EvaluationExamples, target_time: bool) -> Ranks:
    """Ranks every target under every protocol. Each history is encoded once.

    Args:
        predictor: The trained model.
        examples: The targets, with their histories and negatives.
        target_time: Whether the request time is the target's timestamp, instead of the last event's.
    """
    blocks = (prepare_block(predictor, examples, targets, target_time) for targets in examples.split_into_blocks())
    return rank_blocks(predictor, examples, blocks)[0]


def rank_blocks(
    predictor: Predictor, examples: EvaluationExamples, blocks: Iterable[ExampleBlock], k: int | None = None
) -> tuple[Ranks, Int[np.ndarray, "baskets k"] | None]:
    """Ranks every target under every protocol. Only the results leave the devices.

    Args:
        predictor: The trained model.
        examples: The targets.
        blocks: All blocks of `examples`, in order.
        k: The length of the list to return for each basket, which equals the one of `recommend`. None returns no lists.

    Returns:
        The ranks, and any lists. A list holds item indices, best first, and 0 where it has fewer than `k`.
    """
    items, block_ranks, block_lists = predictor.item_chunks, [], []
    for block in blocks:
        users = predictor.encode_users(block.users)
        block_ranks.append(users.map_chunks(rank_chunk, None, items, block.candidate_calls))
        if k is not None:
            is_first_in_basket = np.diff(examples.basket_indices, prepend=-1)[block.targets] > 0
            block_lists.append(find_padded_lists(predictor, users, k)[is_first_in_basket])
    return _concatenate_ranks(examples, block_ranks), np.concatenate(block_lists) if block_lists else None


def find_padded_lists(predictor: Predictor, users: UserChunks, k: int) -> Int[np.ndarray, "U k"]:
    """Returns each user's top `k` item indices, padded with 0 if fewer items are ranked."""
    scores, item_indices = predictor.find_top_k(users, k)
    return np.pad(np.where(np.isfinite(scores), item_indices, 0), ((0, 0), (0, k - item_indices.shape[1])))


def rank_by_counts(
    event_counts: Int[np.ndarray, " V"],
    examples: EvaluationExamples,
    tie_break_order: Int[np.ndarray, " V"] | None = None,
) -> Ranks:
    """Returns the ranks of the `popularity` recipe. All users share one order, so no model is applied.

    Args:
        event_counts: Each item's number of training events.
        examples: The targets, with their histories and negatives.
        tie_break_order: `ItemCatalog.tie_break_order`.
    """
    item_count, item_order = len(event_counts) - 1, ItemOrder(tie_break_order)
    sorted_rows = 1 + np.argsort(-item_order.sort_values(event_counts)[1:], kind="stable")
    item_ranks = np.full(len(examples.dataset.item_ids) + 1, item_count + 1)  # padding and cold items are last
    item_ranks[item_order.get_item_indices(sorted_rows)] = np.arange(1, item_count + 1)

    def rank_block(block: slice) -> dict[str, np.ndarray]:
        target_ranks = item_ranks[examples.item_indices[block]]
        ranks = {"full": target_ranks}
        if examples.exclude_seen:
            seen = SeenItems(examples.histories[block], item_count)
            precedes_target = item_ranks[seen.item_indices] < target_ranks[seen.sequence_indices]
            ranks["full"] = target_ranks - np.bincount(seen.sequence_indices, precedes_target, len(target_ranks))
        for protocol, negatives in examples.negatives.items():
            ranks[protocol] = 1 + np.sum(item_ranks[negatives[block]] < target_ranks[:, None], axis=1)
        return ranks

    ranks = _concatenate_ranks(examples, [rank_block(block) for block in examples.split_into_blocks()])
    has_no_count = examples.item_indices > examples.dataset.item_count  # only a model that reads features ranks these
    return {protocol: np.where(has_no_count, np.inf, values) for protocol, values in ranks.items()}


def rank_chunk(
    grid: DeviceGrid, _: None, items: ItemChunks, users: UserChunk, candidates: Candidates
) -> dict[str, Int[Array, " U"]]:
    """Returns the rank of each user's target, by protocol. Of equal scores, the lower item row comes first."""
    target_rows, negative_rows = jax.tree.map(items.find_local_rows, candidates)
    tie_bounds = items.find_insertion_points(jnp.asarray(candidates.target_rows))
    user_offsets = jnp.arange(len(target_rows))

    def count_preceding_items(
        totals: dict[str, Array], scores: Float[Array, "I U"], start: Array, target_scores: Float[Array, " U"]
    ) -> dict[str, Array]:
        target_scores = grid.sum_over_shards(jnp.where(target_rows > 0, target_scores, 0))  # one shard has the target
        chunk_size = len(scores)
        rows = start + jnp.arange(chunk_size)[:, None]
        precedes_target = jnp.where(
            rows < tie_bounds, scores >= target_scores, (scores > target_scores) & (rows != target_rows)
        )
        counts = {"full": precedes_target.sum(axis=0)}
        for protocol, protocol_rows in negative_rows.items():
            offsets = protocol_rows.T - start
            is_in_chunk = (offsets >= 0) & (offsets < chunk_size)
            counts[protocol] = jnp.sum(precedes_target[offsets.clip(0, chunk_size - 1), user_offsets] & is_in_chunk, 0)
        return jax.tree.map(jnp.add, totals, counts)

    zeros = dict.fromkeys(["full", *negative_rows], jnp.zeros(len(target_rows), jnp.int32))
    totals = grid.sum_over_shards(reduce_scores(items, users, count_preceding_items, zeros, target_rows))
    return {protocol: 1 + total for protocol, total in totals.items()}


def _concatenate_ranks(examples: EvaluationExamples, block_ranks: list[dict[str, np.ndarray]]) -> Ranks:
    """Concatenates the blocks, and sets the rank of each target that `recommend` cannot return to infinity."""
    ranks = {}
    for protocol in "full", *examples.negatives:
        values = np.concatenate([block[protocol] for block in block_ranks])
        ranks[protocol] = np.where(examples.is_cold, np.inf, values)
    if examples.exclude_seen:
        ranks["full"][examples.is_repeat] = np.inf
    return ranks
