"""The training step, as pure functions. One call runs many steps on an epoch's batches, which stay on the devices."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrec.models.base import Params
from jaxrec.models.buffers import Buffers
from jaxrec.models.sharding import ItemSharding
from jaxrec.objectives.batch import TrainingBatch
from jaxrec.training import sparse
from jaxrec.training.gradients import GradientComputation, LossAndGradients
from jaxrec.training.optimizers import OptimizerSpec
from jaxrec.training.state import TrainState

GradientFunction = Callable[[Params], LossAndGradients]


class _Variables(NamedTuple):
    """What one step updates."""

    params: Params
    optimizer_state: optax.OptState


@dataclass(frozen=True)
class TrainStep:
    """Everything that a step depends on. `CompiledStep` runs it.

    Attributes:
        gradients: Computes a step's loss and gradients.
        optimizer_spec: Describes the optimizer.
        total_step_count: The length of the learning-rate schedule.
        averaging: The fraction of the completed steps that the parameter average spans, or 0 for no average.
        uses_sparse_updates: Whether a step updates only the item rows that it uses.
    """

    gradients: GradientComputation
    optimizer_spec: OptimizerSpec
    total_step_count: int
    averaging: float = 0.0
    uses_sparse_updates: bool = False

    @property
    def item_sharding(self) -> ItemSharding:
        """The layout of the state on the devices."""
        return ItemSharding(self.gradients.objective.model.sizes.items, self.gradients.item_shard_count)

    def create_initial_state(self, key: PRNGKeyArray) -> TrainState:
        """Initializes the parameters from `key`."""
        return self.create_state(self.gradients.objective.model.init_params(key))

    def create_state(self, params: Params) -> TrainState:
        """Returns the state before the first step, for training that starts from `params`."""
        return TrainState(
            params=params,
            optimizer_state=self.optimizer_spec.create_optimizer(self.total_step_count).init(params),
            step=jnp.zeros((), jnp.int32),
            epoch_loss=jnp.zeros(()),
            average_params=params if self.averaging else None,
        )

    def update_average(self, state: TrainState, step_count: Int[Array, ""]) -> TrainState:
        """Adds the current parameters to the average, with the weight of the last `step_count` steps.

        The old average has the weight of `averaging` times all earlier steps, so its span grows without a schedule.
        """
        step_size = step_count / (step_count + self.averaging * (state.step - step_count))
        return state._replace(average_params=optax.incremental_update(state.params, state.average_params, step_size))

    def apply_steps(
        self,
        state: TrainState,
        epoch: TrainingBatch,
        buffers: Buffers | None,
        seed: Int[Array, ""],
        step_count: Int[Array, ""],
    ) -> TrainState:
        """Runs the next `step_count` steps of `epoch`. A step's dropout masks depend only on `seed` and its index."""
        update = self._update_sparsely if self.uses_sparse_updates else self._update_densely
        sharding = self.item_sharding

        def apply_step(_: Array, state: TrainState) -> TrainState:
            batch_index = state.step % len(epoch.labels)
            batch = jax.tree.map(lambda x: x[batch_index], epoch)
            key = jax.random.fold_in(jax.random.key(seed), state.step + 1)
            variables, loss = update(_Variables(state.params, state.optimizer_state), batch, buffers, key)
            epoch_loss = loss + jnp.where(batch_index == 0, 0, state.epoch_loss)
            return sharding.constrain_tree(TrainState(*variables, state.step + 1, epoch_loss))

        initial = sharding.constrain_tree(sharding.trim_padding(state._replace(average_params=None)))
        updated = sharding.pad_tables(jax.lax.fori_loop(0, step_count, apply_step, initial))
        return sharding.constrain_tree(updated._replace(average_params=state.average_params))

    def _update_densely(
        self, variables: _Variables, batch: TrainingBatch, buffers: Buffers | None, key: PRNGKeyArray
    ) -> tuple[_Variables, Float[Array, ""]]:
        def compute_gradients(params: Params) -> LossAndGradients:
            return self._compute_dense_gradients(params, batch, buffers, key)

        return self._apply_optimizer(variables, compute_gradients)[:2]

    def _update_sparsely(
        self, variables: _Variables, batch: TrainingBatch, buffers: Buffers | None, key: PRNGKeyArray
    ) -> tuple[_Variables, Float[Array, ""]]:
        objective, item_count = self.gradients.objective, self.item_sharding.item_count
        if objective.supports_compact_indices and self.optimizer_spec.factory.is_elementwise:
            item_indices, compute_gradients = self._create_compact_gradient_function(batch, buffers, key)
            compact_variables = sparse.gather_item_rows(variables, item_indices, item_count)
            updated, loss, _ = self._apply_optimizer(compact_variables, compute_gradients)
            return sparse.scatter_item_rows(variables, item_indices, updated, item_count), loss
        updated, loss, gradients = self._apply_optimizer(
            variables, lambda params: self._compute_dense_gradients(params, batch, buffers, key)
        )
        row_masks = sparse.create_row_masks(gradients, batch, item_count)
        return sparse.select_updated_rows(variables, updated, row_masks), loss

    def _compute_dense_gradients(
        self, params: Params, batch: TrainingBatch, buffers: Buffers | None, key: PRNGKeyArray
    ) -> LossAndGradients:
        """Returns the gradients of whole item tables. If encoding an item is expensive, only the step's are encoded."""
        has_item_features = buffers is not None and buffers.item_features is not None
        if not (has_item_features and self.gradients.objective.supports_compact_indices):
            return self.gradients.compute(params, batch, buffers, key)
        item_count = self.item_sharding.item_count
        item_indices, compute_gradients = self._create_compact_gradient_function(batch, buffers, key)
        loss, gradients = compute_gradients(sparse.gather_item_rows(params, item_indices, item_count))
        return loss, sparse.scatter_item_rows(jax.tree.map(jnp.zeros_like, params), item_indices, gradients, item_count)

    def _create_compact_gradient_function(
        self, batch: TrainingBatch, buffers: Buffers | None, key: PRNGKeyArray
    ) -> tuple[Int[Array, " K"], GradientFunction]:
        """Returns the step's items, and the gradient function for parameters whose tables have only those rows."""
        objective = self.gradients.objective
        model = objective.model
        item_indices, compact_batch = sparse.compact_item_indices(batch, model.sizes.items)
        compact_model = model.clone(sizes=replace(model.sizes, items=len(item_indices) - 1))
        gradients = replace(self.gradients, objective=replace(objective, model=compact_model))
        compact_buffers = model.select_buffer_items(buffers, item_indices)
        return item_indices, lambda params: gradients.compute(params, compact_batch, compact_buffers, key)

    def _apply_optimizer(
        self, variables: _Variables, compute_gradients: GradientFunction
    ) -> tuple[_Variables, Float[Array, ""], Params]:
        """Returns the updated variables, and the loss and gradients before the update."""
        params, optimizer = variables.params, self.optimizer_spec.create_optimizer(self.total_step_count)
        loss, gradients = compute_gradients(params)
        loss_function = _create_loss_function(compute_gradients)
        updates, optimizer_state = optimizer.update(
            gradients, variables.optimizer_state, params, value=loss, grad=gradients, value_fn=loss_function
        )
        return _Variables(optax.apply_updates(params, updates), optimizer_state), loss, gradients


def _create_loss_function(compute_gradients: GradientFunction) -> Callable[[Params], Float[Array, ""]]:
    """Returns the step's loss as a differentiable function of the parameters, for optimizers with a line search."""
    loss_function = jax.custom_vjp(lambda params: compute_gradients(params)[0])
    loss_function.defvjp(
        compute_gradients, lambda gradients, cotangent: (optax.tree_utils.tree_scale(cotangent, gradients),)
    )
    return loss_function
