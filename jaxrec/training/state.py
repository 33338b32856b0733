"""The arrays that change during training."""

from typing import Any, NamedTuple, Self

import optax
from jaxtyping import Array, Float, Int

from jaxrec.models.base import Params


class TrainState(NamedTuple):
    """Everything on the devices that a resumed run needs."""

    params: Params
    optimizer_state: optax.OptState
    step: Int[Array, ""]  # the number of completed steps, over all epochs
    epoch_loss: Float[Array, ""]  # summed over the steps of the current epoch
    average_params: Params | None = None

    @property
    def evaluation_params(self) -> Params:
        """The parameters that are validated, tested and served."""
        return self.params if self.average_params is None else self.average_params

    def to_checkpoint(self) -> tuple[Params, list[Any]]:
        """Returns `evaluation_params`, and the other arrays in the order that checkpoints store them."""
        training_state = [self.optimizer_state, self.step, self.epoch_loss]
        if self.average_params is not None:
            training_state.append(self.params)
        return self.evaluation_params, training_state

    @classmethod
    def from_checkpoint(cls, evaluation_params: Params, training_state: list[Any]) -> Self:
        """The inverse of `to_checkpoint`."""
        optimizer_state, step, epoch_loss, *unaveraged_params = training_state
        if unaveraged_params:
            return cls(unaveraged_params[0], optimizer_state, step, epoch_loss, average_params=evaluation_params)
        return cls(evaluation_params, optimizer_state, step, epoch_loss)
