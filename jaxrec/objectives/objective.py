"""What training minimizes: the weighted sum of a list of losses, plus the losses that the model sows."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrec.common.errors import JaxrecError
from jaxrec.data.packing import Batch
from jaxrec.models import is_built_in
from jaxrec.models.base import LOSS_COLLECTION, Model, Params
from jaxrec.models.buffers import Buffers
from jaxrec.models.scores import Query, ScoreFunction
from jaxrec.objectives.batch import TrainingBatch
from jaxrec.objectives.loss import Loss, ModelOutputs, Partitioning


@dataclass(frozen=True)
class Objective:
    """A model and its losses."""

    model: Model
    losses: tuple[Loss, ...]

    @property
    def supports_compact_indices(self) -> bool:
        """Whether the objective is unchanged if a step's items are renumbered along with the item tables' rows."""
        return is_built_in(type(self.model)) and all(loss.supports_compact_indices for loss in self.losses)

    def compute_divisors(self, batch: TrainingBatch) -> list[Float[Array, ""]]:
        """Returns the divisor of each loss for the whole step's `batch`. A count of zero becomes 1."""
        term_counts = [jnp.asarray(loss.count_terms(batch)) for loss in self.losses]
        return [jnp.where(count > 0, count, 1) for count in term_counts]

    def find_partitioning(self, params: Params, batch: TrainingBatch, buffers: Buffers | None) -> Partitioning:
        """Returns the smallest part of a step that `compute_loss` may be given."""
        if not is_built_in(type(self.model)):  # no built-in model sows a loss, so tracing it again is unnecessary
            *_, sown_losses = jax.eval_shape(self._apply_model, params, batch.inputs, buffers, jax.random.key(0))
            if sown_losses:
                return Partitioning.STEP
        return max(loss.partitioning for loss in self.losses)

    def compute_loss(
        self,
        params: Params,
        batch: TrainingBatch,
        buffers: Buffers | None,
        divisors: Sequence[Float[Array, ""]],
        key: PRNGKeyArray,
    ) -> Float[Array, ""]:
        """Returns the contribution of `batch`, which may be part of a step, to the step's loss.

        Args:
            params: The model's parameters.
            batch: The rows of the step, or a part that `find_partitioning` allows.
            buffers: The result of `Model.create_buffers`.
            divisors: The result of `compute_divisors` for the whole step.
            key: The source of the dropout masks and of each loss's key.
        """
        # All views are encoded in one call, in which each copy of a row gets its own dropout masks.
        view_count, row_count = max(loss.view_count for loss in self.losses), len(batch.labels)
        inputs = jax.tree.map(lambda x: jnp.concatenate([x] * view_count), batch.inputs)
        queries, score_function, sown_losses = self._apply_model(params, inputs, buffers, key)
        outputs = ModelOutputs(
            views=tuple(_slice_rows(queries, view * row_count, row_count) for view in range(view_count)),
            score_function=score_function,
            params=params,
            encode=lambda inputs, key: self._apply_model(params, inputs, buffers, key)[0],
        )

        total = jnp.asarray(sum(sown_losses), jnp.float32)
        for index, (loss, divisor) in enumerate(zip(self.losses, divisors, strict=True)):
            value = loss.compute_loss(outputs, batch, jax.random.fold_in(key, index))
            if value is None or jnp.shape(value):
                raise JaxrecError(f"{type(loss).__name__}.compute_loss must return a scalar: the sum of its terms.")
            total += loss.weight * value / divisor
        return total

    def _apply_model(
        self, params: Params, inputs: Batch, buffers: Buffers | None, key: PRNGKeyArray
    ) -> tuple[Query, ScoreFunction, list[Float[Array, ""]]]:
        (query, score_function), collections = self.model.apply(
            {"params": params}, inputs, True, buffers, rngs={"dropout": key}, mutable=[LOSS_COLLECTION]
        )
        return query, score_function, jax.tree.leaves(collections)


def _slice_rows(query: Query, start: int, row_count: int) -> Query:
    return jax.tree.map(lambda x: x[start : start + row_count], query)
