"""A step's loss and gradients, computed in parallel on every device and accumulated over microbatches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrec.models.base import Params
from jaxrec.models.buffers import Buffers
from jaxrec.models.sharding import ItemSharding
from jaxrec.objectives.batch import TrainingBatch
from jaxrec.objectives.loss import Partitioning
from jaxrec.objectives.objective import Objective
from jaxrec.parallel.chunks import ceil_div
from jaxrec.parallel.mesh import DEVICE_AXIS, create_item_mesh

LossAndGradients = tuple[Float[Array, ""], Params]


@dataclass(frozen=True)
class GradientComputation:
    """Differentiates an objective. Apart from dropout masks, the result is independent of devices and microbatches.

    Attributes:
        objective: The function to differentiate.
        mesh: The devices that a step's rows are divided among.
        max_microbatch_tokens: The largest number of positions that one device encodes at once, if the losses allow it.
        item_shard_count: The number of shards of each item table. With more than one, the compiler partitions the
            program of a single device, so the dropout masks are also those of a single device.
    """

    objective: Objective
    mesh: Mesh
    max_microbatch_tokens: int
    item_shard_count: int = 1

    def compute(
        self, params: Params, batch: TrainingBatch, buffers: Buffers | None, key: PRNGKeyArray
    ) -> LossAndGradients:
        """Returns the loss and gradients of one step. Item features are encoded once for all microbatches."""
        encode = partial(self.objective.model.encode_item_tables, buffers=buffers, key=key)
        encoded_params, backpropagate = jax.vjp(encode, params)
        loss, gradients = self._differentiate_step(encoded_params, batch, buffers, key)
        return loss, backpropagate(gradients)[0]

    def _differentiate_step(
        self, params: Params, batch: TrainingBatch, buffers: Buffers | None, key: PRNGKeyArray
    ) -> LossAndGradients:
        partitioning = self.objective.find_partitioning(params, batch, buffers)
        if partitioning == Partitioning.STEP:
            return self._differentiate_whole_step(params, batch, buffers, key)

        device_count = self.mesh.size if self.item_shard_count == 1 else 1
        rows_per_device = ceil_div(len(batch.labels), device_count)
        microbatch_size = rows_per_device
        if partitioning == Partitioning.MICROBATCH:
            max_size = max(1, self.max_microbatch_tokens // batch.labels.shape[1])
            microbatch_size = _choose_microbatch_size(rows_per_device, max_size)
        row_count = device_count * ceil_div(rows_per_device, microbatch_size) * microbatch_size
        split_rows = partial(_split_rows, row_count=row_count, microbatch_size=microbatch_size)
        microbatches = jax.tree.map(split_rows, replace(batch, shared_negatives=None))

        replicated_inputs = params, batch.shared_negatives, buffers, self.objective.compute_divisors(batch), key
        if self.item_shard_count > 1:  # `shard_map` would give every device a copy of each table
            microbatches = self._shard_rows(microbatches, row_axis=1)
            return self._partition_automatically(
                partial(self._differentiate_microbatches, microbatches, replicated_inputs)
            )
        differentiate = jax.shard_map(
            self._differentiate_microbatches,
            mesh=self.mesh,
            in_specs=(PartitionSpec(DEVICE_AXIS), PartitionSpec()),
            out_specs=PartitionSpec(),
            check_vma=False,
        )
        return differentiate(microbatches, replicated_inputs)

    def _differentiate_microbatches(self, microbatches: TrainingBatch, replicated_inputs: Any) -> LossAndGradients:
        """Runs on each device, with that device's microbatches."""
        params, shared_negatives, buffers, divisors, key = replicated_inputs
        microbatch_count = len(microbatches.labels)

        def differentiate_microbatch(index: Array | int) -> LossAndGradients:
            microbatch = replace(jax.tree.map(lambda x: x[index], microbatches), shared_negatives=shared_negatives)
            microbatch_key = jax.random.fold_in(key, jax.lax.axis_index(DEVICE_AXIS) * microbatch_count + index)
            differentiate = jax.value_and_grad(self.objective.compute_loss)
            return differentiate(params, microbatch, buffers, divisors, microbatch_key)

        def add_microbatch(index: Array, total: LossAndGradients) -> LossAndGradients:
            return jax.tree.map(jnp.add, total, differentiate_microbatch(index))

        if microbatch_count == 1:
            total = differentiate_microbatch(0)
        else:
            zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
            total = jax.lax.fori_loop(0, microbatch_count, add_microbatch, zeros)
        return jax.lax.psum(total, DEVICE_AXIS) if jax.lax.axis_size(DEVICE_AXIS) > 1 else total  # else psum is a copy

    def _differentiate_whole_step(
        self, params: Params, batch: TrainingBatch, buffers: Buffers | None, key: PRNGKeyArray
    ) -> LossAndGradients:
        """Applies the objective once to all rows, which the compiler divides among the devices."""
        rows = self._shard_rows(replace(batch, shared_negatives=None), row_axis=0)
        batch = replace(rows, shared_negatives=batch.shared_negatives)
        divisors = self.objective.compute_divisors(batch)
        differentiate = jax.value_and_grad(self.objective.compute_loss)
        return self._partition_automatically(partial(differentiate, params, batch, buffers, divisors, key))

    def _shard_rows(self, batch: TrainingBatch, row_axis: int) -> TrainingBatch:
        mesh = create_item_mesh(self.item_shard_count)  # JAX 0.7 requires the mesh of the parameters
        spec = PartitionSpec(*[None] * row_axis, mesh.axis_names)
        return jax.lax.with_sharding_constraint(batch, NamedSharding(mesh, spec))

    def _partition_automatically(self, differentiate: Callable[[], LossAndGradients]) -> LossAndGradients:
        # A loss may use collectives over DEVICE_AXIS. Here the whole step is that axis's only entry.
        total = jax.tree.map(lambda x: x[0], jax.vmap(differentiate, axis_name=DEVICE_AXIS, axis_size=1)())
        sharding = ItemSharding(self.objective.model.sizes.items, self.item_shard_count)
        return jax.lax.with_sharding_constraint(total, sharding.get_shardings(total))


def _choose_microbatch_size(row_count: int, max_size: int) -> int:
    """Returns the size in (max_size / 2, max_size] with the least work, counting half a row of overhead for each."""
    max_size = min(row_count, max_size)
    return min(range(max_size, max_size // 2, -1), key=lambda size: ceil_div(row_count, size) * (size + 0.5))


def _split_rows(rows: Array, row_count: int, microbatch_size: int) -> Array:
    """Pads [R, ...] to `row_count` rows with zeros, and reshapes it to [microbatches, microbatch_size, ...]."""
    padding = [(0, row_count - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding).reshape(-1, microbatch_size, *rows.shape[1:])
