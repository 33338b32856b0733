"""The interface of a loss. A step minimizes the weighted sum of a list of them."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrec.common.components import Component
from jaxrec.data.packing import Batch
from jaxrec.models.base import Params
from jaxrec.models.scores import Query, ScoreFunction
from jaxrec.objectives.batch import TrainingBatch


class Partitioning(enum.IntEnum):
    """The smallest part of a step that a loss can be computed on. A step uses the largest that any loss needs."""

    MICROBATCH = 0  # any subset of rows: the loss is a sum of terms that each depend on one sequence
    DEVICE = 1  # one device's rows: the loss gathers the others itself, with collectives over the axis "devices"
    STEP = 2  # all rows: the compiler divides the work among the devices


@dataclass(frozen=True)
class ModelOutputs:
    """The model, applied to a batch in training mode.

    Attributes:
        views: The queries of `batch.inputs` under independent dropout masks. There are at least `Loss.view_count`.
        score_function: Scores items for queries.
        params: The model's parameters.
        encode: `encode(inputs, key)` applies the model again, to any inputs, with dropout masks drawn from `key`.
    """

    views: tuple[Query, ...]
    score_function: ScoreFunction
    params: Params
    encode: Callable[[Batch, PRNGKeyArray], Query]

    @property
    def query(self) -> Query:
        """The query of each position, with leading axes [R, T]."""
        return self.views[0]


@dataclass(frozen=True)
class Loss(Component):
    """One term of the objective: `weight * compute_loss(...) / count_terms(batch)`."""

    weight: float = field(default=1.0, kw_only=True)

    kind: ClassVar[str] = "loss"
    partitioning: ClassVar[Partitioning] = Partitioning.STEP  # correct for any loss; `MICROBATCH` uses less memory
    view_count: ClassVar[int] = 1
    needs_times: ClassVar[bool] = False
    # Numeric fields that are JAX tracers in `compute_loss` unless they are zero, so that runs which differ only in
    # them share a compiled step.
    traced_fields: ClassVar[tuple[str, ...]] = ("weight",)
    # Whether item indices are used only to compare them and to call the score function. If so, a sparse update can
    # renumber the step's items.
    supports_compact_indices: ClassVar[bool] = False

    def compute_loss(self, outputs: ModelOutputs, batch: TrainingBatch, key: PRNGKeyArray) -> Float[Array, ""]:
        """Returns the sum of the loss's terms over `batch`, so that microbatches and devices add up.

        Args:
            outputs: The model's outputs for `batch.inputs`.
            batch: The rows that `partitioning` specifies. Some may be padding.
            key: A random key that is specific to this loss, step and batch.
        """
        raise NotImplementedError

    def count_terms(self, batch: TrainingBatch) -> Int[Array, ""] | Float[Array, ""] | int:
        """Returns the divisor of the loss, for the whole step's `batch`. The default is its number of labels."""
        return jnp.count_nonzero(batch.labels)
