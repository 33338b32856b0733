"""The jitted forms of a training step: for one run, and under `vmap` for several runs of equal shape."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt32

from jaxrec.models.base import Params
from jaxrec.models.buffers import Buffers
from jaxrec.objectives.batch import TrainingBatch
from jaxrec.parallel.mesh import replicate
from jaxrec.training.state import TrainState
from jaxrec.training.step import TrainStep
from jaxrec.training.traced_fields import extract_traced_values, insert_traced_values

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},  # XLA's default is 256 bits, even on a CPU with 512
}


class StepInputs(NamedTuple):
    """What a run passes to the compiled step besides its state. Every array is on the devices."""

    traced_values: Float[Array, " P"]
    seed: UInt32[Array, ""]
    buffers: Buffers | None
    epoch: TrainingBatch


class CompiledStep:
    """One run's step. Runs that differ only in their seed and traced fields share its compilations.

    Attributes:
        template: The step without its traced values.
    """

    def __init__(self, train_step: TrainStep, seed: int):
        self.template, traced_values = extract_traced_values(train_step)
        self._mesh = train_step.item_sharding.mesh
        self._traced_values: Any = replicate(traced_values, self._mesh)
        self._seed: Any = replicate(np.uint32(seed), self._mesh)

    def get_state_shapes(self) -> TrainState:
        """Returns the shapes of the state, without the padding of sharded tables."""
        return _get_state_shapes(self.template)

    def create_initial_state(self) -> TrainState:
        """Initializes the state in the layout of `TrainStep.item_sharding`, so that no device holds a whole table."""
        return _jit_initialization(self.template)(self._traced_values, self._seed)

    def create_state(self, params: Params) -> TrainState:
        """As `create_initial_state`, for training that starts from the host arrays `params`."""
        sharding = self.template.item_sharding

        def create_padded_state(traced_values: Float[Array, " P"], params: Params) -> TrainState:
            train_step = insert_traced_values(self.template, traced_values)
            return sharding.pad_tables(train_step.create_state(sharding.trim_padding(params)))

        create = jax.jit(create_padded_state, out_shardings=sharding.get_shardings(self.get_state_shapes()))
        return create(self._traced_values, sharding.shard_tree(params))

    def create_inputs(self, epoch: TrainingBatch, buffers: Buffers | None) -> StepInputs:
        """Transfers an epoch's batches to the devices, along with `buffers` unless they are there already."""
        return StepInputs(self._traced_values, self._seed, *replicate((buffers, epoch), self._mesh))

    def run_steps(self, state: TrainState, inputs: StepInputs, step_count: int) -> TrainState:
        """Dispatches the next `step_count` steps, and deletes the arrays of `state`."""
        return _jit_steps(is_group=False)(self.template, state, inputs, _transfer_count(step_count, self._mesh))

    def trace_steps(self, state: TrainState, inputs: StepInputs) -> jax.stages.Traced:
        """Returns the program of `run_steps`, which can be lowered for any platform."""
        return _jit_steps(is_group=False).trace(self.template, state, inputs, _transfer_count(1, self._mesh))

    def update_average(self, state: TrainState, step_count: int) -> TrainState:
        """Dispatches `TrainStep.update_average`, and deletes the arrays of `state`."""
        return _update_average(self.template, state, _transfer_count(step_count, self._mesh))


def run_group_steps(
    template: TrainStep, states: Sequence[TrainState], inputs: Sequence[StepInputs], step_count: int
) -> list[TrainState]:
    """Dispatches the next `step_count` steps of several runs as one program. `states` stay valid."""
    count = _transfer_count(step_count, template.item_sharding.mesh)
    return _jit_steps(is_group=True)(template, list(states), list(inputs), count)


def measure_group_memory(template: TrainStep, states: Sequence[TrainState], inputs: Sequence[StepInputs]) -> int:
    """Compiles `run_group_steps`, and returns the bytes that it allocates on a device besides its arguments."""
    count = _transfer_count(1, template.item_sharding.mesh)
    statistics = (
        _jit_steps(is_group=True).lower(template, list(states), list(inputs), count).compile().memory_analysis()
    )
    return 0 if statistics is None else statistics.temp_size_in_bytes + statistics.output_size_in_bytes


def apply_steps(template: TrainStep, state: TrainState, inputs: StepInputs, step_count: Int[Array, ""]) -> TrainState:
    """The function that `CompiledStep.run_steps` compiles."""
    train_step = insert_traced_values(template, inputs.traced_values)
    return train_step.apply_steps(state, inputs.epoch, inputs.buffers, inputs.seed, step_count)


def _apply_group_steps(
    template: TrainStep, states: list[TrainState], inputs: list[StepInputs], step_count: Int[Array, ""]
) -> list[TrainState]:
    # The runs are stacked only inside the program, so that callbacks see one run's arrays, and a run can leave.
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *zip(states, inputs, strict=True))
    updated = jax.vmap(functools.partial(apply_steps, template, step_count=step_count))(*stacked)
    return [jax.tree.map(lambda leaf, index=index: leaf[index], updated) for index in range(len(states))]


@functools.cache
def _jit_steps(is_group: bool) -> Any:
    options = _COMPILER_OPTIONS.get(jax.default_backend())
    if is_group:
        return jax.jit(_apply_group_steps, static_argnums=0, compiler_options=options)
    return jax.jit(apply_steps, static_argnums=0, donate_argnums=1, compiler_options=options)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _update_average(template: TrainStep, state: TrainState, step_count: Int[Array, ""]) -> TrainState:
    return template.update_average(state, step_count)


@functools.lru_cache(maxsize=64)
def _get_state_shapes(template: TrainStep) -> TrainState:
    return jax.eval_shape(lambda: template.create_initial_state(jax.random.key(0)))


@functools.lru_cache(maxsize=64)
def _jit_initialization(template: TrainStep) -> Any:
    def initialize_state(traced_values: Float[Array, " P"], seed: UInt32[Array, ""]) -> TrainState:
        state = insert_traced_values(template, traced_values).create_initial_state(jax.random.key(seed))
        return template.item_sharding.pad_tables(state)

    return jax.jit(initialize_state, out_shardings=template.item_sharding.get_shardings(_get_state_shapes(template)))


@functools.lru_cache(maxsize=1024)
def _transfer_count(count: int, mesh: Mesh) -> Int[Array, ""]:
    return replicate(np.int32(count), mesh)  # type: ignore[return-value]
