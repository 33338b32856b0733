"""Separates the hyperparameters that are inputs of the compiled step from those that it is compiled for."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Array, Float

from jaxrec.models import is_built_in
from jaxrec.training.step import TrainStep

Owner = TypeVar("Owner")

_PLACEHOLDER = 0.5  # valid for every traced field


def extract_traced_values(train_step: TrainStep) -> tuple[TrainStep, Float[np.ndarray, " P"]]:
    """Returns a template with a placeholder in each traced field, and the values of those fields.

    Steps with equal templates share a compilation. A value of zero stays in the template, because it removes work.
    """
    values = []

    def extract_value(value: float) -> float:
        values.append(value)
        return _PLACEHOLDER

    return _map_traced_fields(train_step, extract_value), np.array(values, np.float32)


def insert_traced_values(template: TrainStep, values: Float[Array, " P"]) -> TrainStep:
    """Inverts `extract_traced_values`, inside a jitted function."""
    remaining_values = iter(values)
    return _map_traced_fields(template, lambda _: next(remaining_values))


def _map_traced_fields(train_step: TrainStep, function: Callable[[float], Any]) -> TrainStep:
    def map_fields(owner: Owner, names: tuple[str, ...]) -> Owner:
        mapped = copy.copy(owner)  # `dataclasses.replace` would pass a tracer to a custom `__post_init__`
        for name in names:
            if value := getattr(owner, name):
                object.__setattr__(mapped, name, function(value))
        return mapped

    spec, objective = train_step.optimizer_spec, train_step.gradients.objective
    factory = map_fields(spec.factory, spec.factory.traced_fields)
    spec_names = ("weight_decay", "learning_rate") if factory.accepts_traced_learning_rate else ("weight_decay",)
    spec = map_fields(replace(spec, factory=factory), spec_names)

    model = objective.model
    if is_built_in(type(model)) and (dropout := getattr(model, "dropout", 0)):  # `nn.Dropout` rejects a tracer
        model = model.clone(dropout=function(dropout))
    losses = tuple(map_fields(loss, loss.traced_fields) for loss in objective.losses)
    gradients = replace(train_step.gradients, objective=replace(objective, model=model, losses=losses))
    return replace(train_step, optimizer_spec=spec, gradients=gradients)
