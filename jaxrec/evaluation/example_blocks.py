"""Moves blocks of evaluation examples to the devices, and keeps those of validation there."""

import weakref
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxrec.common.hashing import compute_fingerprint
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.inference.predictor import Predictor, PreparedUsers

_MAX_CACHED_BYTES = 2**29  # on each device. The block that exceeds it is the last one that is kept.


class Candidates(NamedTuple):
    """The target and the negatives of each user of a chunk, as item rows."""

    target_rows: Int[Array | np.ndarray, " U"]
    negative_rows: dict[str, Int[Array | np.ndarray, "U K"]]  # by protocol


class ExampleBlock(NamedTuple):
    """The inputs for ranking a range of targets, on the devices. They are valid for any parameters."""

    targets: slice
    users: PreparedUsers
    candidate_calls: list[Candidates]

    def count_device_bytes(self) -> int:
        """Returns the memory that the block takes on each device."""
        calls = self.users.history_calls, self.users.source_index_calls, self.users.list_calls, self.candidate_calls
        return sum(values.addressable_data(0).nbytes for values in jax.tree.leaves(calls))


def prepare_block(
    predictor: Predictor, examples: EvaluationExamples, targets: slice, target_time: bool
) -> ExampleBlock:
    """Prepares one of `examples.split_into_blocks()`. `prepare_example_users` documents the arguments."""
    users = prepare_example_users(predictor, examples, targets, target_time)
    get_rows = predictor.item_order.get_rows
    candidates = Candidates(
        target_rows=get_rows(np.where(examples.is_cold[targets], 0, examples.item_indices[targets])),
        negative_rows={protocol: get_rows(negatives[targets]) for protocol, negatives in examples.negatives.items()},
    )
    return ExampleBlock(targets, users, users.layout.transfer_values(candidates))


def prepare_example_users(
    predictor: Predictor, examples: EvaluationExamples, targets: slice | np.ndarray, target_time: bool
) -> PreparedUsers:
    """Prepares a user for each of `targets`. The targets of a basket share a history, which is encoded once.

    Args:
        predictor: Determines the layout. Its parameters are not read.
        examples: The split.
        targets: A selection of `examples`.
        target_time: Whether the request time is the target's timestamp, instead of the last event's.
    """
    histories = examples.histories[targets]
    if target_time:
        request_times = examples.request_times[targets]
    else:
        request_times = histories.timestamps_us[histories.end_offsets - 1]
    histories = predictor.filter_unknown_items(histories)
    basket_indices = examples.basket_indices[targets]
    _, first_indices, history_indices = np.unique(basket_indices, return_index=True, return_inverse=True)
    return predictor.prepare_users(
        histories[first_indices],
        request_times[first_indices],
        excluded=histories if examples.exclude_seen else None,
        history_indices=history_indices,
    )


class BlockCache:
    """Keeps the first blocks of a split on the devices. Those beyond `_MAX_CACHED_BYTES` are prepared on each use."""

    def __init__(self, examples: EvaluationExamples):
        self._examples, self._target_ranges = examples, examples.split_into_blocks()
        self._blocks: list[ExampleBlock] = []
        self._byte_count = 0

    def iterate_blocks(self, predictor: Predictor) -> Iterator[ExampleBlock]:
        """Yields every block in order."""
        yield from self._blocks
        for targets in self._target_ranges[len(self._blocks) :]:
            block = prepare_block(predictor, self._examples, targets, self._examples.config.target_time)
            if self._byte_count < _MAX_CACHED_BYTES:
                self._blocks.append(block)
                self._byte_count += block.count_device_bytes()
            yield block


_caches_in_use: weakref.WeakValueDictionary[Hashable, BlockCache] = weakref.WeakValueDictionary()


def get_shared_block_cache(predictor: Predictor, examples: EvaluationExamples) -> BlockCache:
    """Returns the cache of another open run that has equal blocks, or else a new one."""
    model, catalog, histories = predictor.model, predictor.catalog, examples.histories
    inputs = compute_fingerprint(
        [model.sizes.max_len, model.masked, model.reads_items, bool(model.trend_windows)],
        [model.sizes.has_baskets, repr(model.event_weighting)],
        examples.dataset.basket_starts,
        [catalog.item_count, catalog.end_time_us, catalog.time_encoder.unit_us],
        catalog.time_encoder.trained_days,
        catalog.tie_break_order,
        [examples.exclude_seen, examples.config.target_time, list(examples.negatives)],
        histories.item_indices,
        histories.timestamps_us,
        catalog.event_types and catalog.event_types.history_names,
        histories.type_indices,
        histories.is_target,
        histories.start_offsets,
        histories.end_offsets,
        examples.item_indices,
        examples.request_times,
        examples.is_cold,
        *examples.negatives.values(),
    )
    return _caches_in_use.setdefault((predictor.sharding, inputs), BlockCache(examples))
