"""Optimizers and learning-rate schedules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrec.common.components import Component
from jaxrec.models.base import Params


@dataclass(frozen=True)
class OptimizerFactory(Component):
    """Creates an Optax optimizer."""

    kind: ClassVar[str] = "optimizer"
    is_exclusive: ClassVar[bool] = True
    # Whether the update of a parameter's row depends only on that row, so that a sparse update can skip other rows.
    is_elementwise: ClassVar[bool] = False
    # Whether the learning rate may be a JAX tracer, so that runs with different rates share a compiled step.
    accepts_traced_learning_rate: ClassVar[bool] = False
    traced_fields: ClassVar[tuple[str, ...]] = ()  # fields that may be tracers likewise, unless they are zero

    def create_optimizer(
        self, learning_rate: optax.ScalarOrSchedule, total_step_count: int
    ) -> optax.GradientTransformation:
        """Returns the optimizer. Gradient clipping and the L2 penalty are applied before it.

        Args:
            learning_rate: `train.learning_rate`, with `train.warmup_steps` and `train.schedule` applied.
            total_step_count: The number of steps in `train.epochs` epochs.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Adam(OptimizerFactory):
    """Adam or, with `decoupled_decay`, AdamW. Scales and biases do not decay."""

    beta2: float = 0.999
    decoupled_decay: float | None = None

    is_elementwise: ClassVar[bool] = True
    accepts_traced_learning_rate: ClassVar[bool] = True
    traced_fields: ClassVar[tuple[str, ...]] = ("decoupled_decay",)

    def create_optimizer(
        self, learning_rate: optax.ScalarOrSchedule, total_step_count: int
    ) -> optax.GradientTransformation:
        # The nesting of the state is that of `optax.adam` and `optax.adamw`.
        transformations = [_scale_by_adam(self.beta2)]
        if self.decoupled_decay is not None:
            transformations.append(optax.add_decayed_weights(self.decoupled_decay, mask=_select_matrices))
        return optax.chain(*transformations, optax.scale_by_learning_rate(learning_rate))


def _scale_by_adam(beta2: float, beta1: float = 0.9, epsilon: float = 1e-8) -> optax.GradientTransformation:
    """Equals `optax.scale_by_adam`, with one division per parameter instead of three.

    With c1 = 1 - beta1**t and c2 = sqrt(1 - beta2**t), the update is (c2 / c1) * mu / (sqrt(nu) + epsilon * c2).
    """
    adam = optax.scale_by_adam(beta1, beta2, epsilon)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        _, state = adam.update(gradients, state)
        c1, c2 = 1 - beta1**state.count, jnp.sqrt(1 - beta2**state.count)
        return jax.tree.map(lambda mu, nu: (c2 / c1) * mu / (jnp.sqrt(nu) + epsilon * c2), state.mu, state.nu), state

    return optax.GradientTransformation(adam.init, update)


def create_cosine_decay(learning_rate: float, step_count: int) -> optax.Schedule:
    """Returns a half cosine from `learning_rate` to zero."""
    return optax.cosine_decay_schedule(learning_rate, step_count)


def create_linear_decay(learning_rate: float, step_count: int) -> optax.Schedule:
    """Returns a line from `learning_rate` to zero."""
    return optax.linear_schedule(learning_rate, 0.0, step_count)


@dataclass(frozen=True)
class OptimizerSpec:
    """A hashable description of the whole gradient transformation.

    Attributes:
        factory: Creates the optimizer.
        learning_rate: The peak learning rate.
        warmup_steps: The number of steps over which the learning rate rises linearly to its peak.
        create_decay: Returns the schedule after the warm-up, from the peak and the number of remaining steps.
        weight_decay: The coefficient of the L2 penalty.
        gradient_clip_norm: The largest global norm of the loss's gradient.
    """

    factory: OptimizerFactory
    learning_rate: float
    warmup_steps: int = 0
    create_decay: Callable[[float, int], optax.Schedule] | None = None
    weight_decay: float | None = None
    gradient_clip_norm: float | None = None

    def create_learning_rate(self, total_step_count: int) -> optax.ScalarOrSchedule:
        """Returns the learning rate as a function of the number of completed steps, or as a constant."""
        if self.create_decay is not None:
            schedule = self.create_decay(self.learning_rate, max(1, total_step_count - self.warmup_steps))
        elif self.warmup_steps:
            schedule = optax.constant_schedule(self.learning_rate)
        else:
            return self.learning_rate
        if not self.warmup_steps:
            return schedule
        warmup = optax.linear_schedule(0.0, self.learning_rate, self.warmup_steps)
        return optax.join_schedules([warmup, schedule], [self.warmup_steps])

    def create_optimizer(self, total_step_count: int) -> optax.GradientTransformationExtraArgs:
        """Returns the transformation. Its `update` takes the keyword arguments `value`, `grad` and `value_fn`."""
        # The nesting of the state is part of the checkpoint format.
        optimizer = self.factory.create_optimizer(self.create_learning_rate(total_step_count), total_step_count)
        if self.weight_decay is not None:
            optimizer = optax.chain(optax.add_decayed_weights(self.weight_decay), optimizer)
        if self.gradient_clip_norm is not None:
            optimizer = optax.chain(optax.clip_by_global_norm(self.gradient_clip_norm), optimizer)
        return _store_keys_as_integers(optax.with_extra_args_support(optimizer))

    def depends_on_step_count(self, params: Params) -> bool:
        """Returns whether the updates of `params`, which may be shapes, change with the total number of steps."""

        def trace_update(total_step_count: int) -> str:
            optimizer = self.create_optimizer(self.warmup_steps + total_step_count)

            def update(params: Params) -> Any:
                arguments = {"value": 1.0, "grad": params, "value_fn": optax.tree_utils.tree_sum}
                return optimizer.update(params, optimizer.init(params), params, **arguments)

            jaxpr = jax.make_jaxpr(update)(params)
            return f"{jaxpr} {jaxpr.consts}"

        return trace_update(1000) != trace_update(2000)


def _store_keys_as_integers(optimizer: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """Stores any random key in the optimizer's state as its integer data, which a checkpoint can hold."""

    def is_key(leaf: Any) -> bool:
        return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)

    def unwrap_keys(state: optax.OptState) -> optax.OptState:
        return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, state)

    def update(gradients: Any, state: optax.OptState, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        def wrap_key(shape: jax.ShapeDtypeStruct, leaf: jax.Array) -> jax.Array:
            return jax.random.wrap_key_data(leaf) if is_key(shape) else leaf

        state = jax.tree.map(wrap_key, jax.eval_shape(optimizer.init, params), state)
        updates, state = optimizer.update(gradients, state, params, **extra_args)
        return updates, unwrap_keys(state)

    return optax.GradientTransformationExtraArgs(lambda params: unwrap_keys(optimizer.init(params)), update)


def _select_matrices(params: Params) -> Params:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)
