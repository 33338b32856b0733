"""Decides which runs of a sweep or a study are opened together."""

from collections.abc import Hashable

import jax
import numpy as np

from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import flatten_fields
from jaxrec.config.models import build_model
from jaxrec.config.schema import Config
from jaxrec.config.training_components import build_train_step
from jaxrec.parallel.memory import count_bytes, get_host_memory_limit, get_memory_limit
from jaxrec.training.traced_fields import extract_traced_values
from jaxrec.workflows.train import Run

_OPEN_RUN_MEMORY_FRACTION = 0.25
_BYTES_PER_EVENT, _BYTES_PER_USER = 150, 2000  # estimates, which include an epoch's batches and the sampled negatives


def resolve_group_size(parallel_runs: int | None, accelerator_default: int) -> int:
    """Returns `parallel_runs` or, if it is None, 1 on a CPU and `accelerator_default` elsewhere.

    Raises:
        JaxrecError: If `parallel_runs` is less than 1.
    """
    if parallel_runs is None:
        return 1 if jax.default_backend() == "cpu" else accelerator_default
    if parallel_runs < 1:
        raise JaxrecError(f"parallel_runs must be at least 1, not {parallel_runs}.")
    return parallel_runs


def compute_max_open_run_count(run: Run) -> int:
    """Returns how many runs like `run` may be open at once. Each holds its own dataset, examples and buffers."""
    counts, buffers = run.dataset.summarize(), build_model(run.config, run.catalog).create_buffers(run.catalog)
    run_bytes = _BYTES_PER_EVENT * counts["events"] + _BYTES_PER_USER * counts["users"] + 3 * count_bytes(buffers)
    limit_bytes = min(get_memory_limit().size_bytes, get_host_memory_limit().size_bytes)
    return max(1, int(_OPEN_RUN_MEMORY_FRACTION * limit_bytes / run_bytes))


def get_program_key(config: Config) -> Hashable:
    """Returns a value that differs between neural models' configs whose steps cannot share a program on any data."""
    return _extract_traced_values(config)[0]


def is_traced_field(config: Config, name: str) -> bool:
    """Returns whether the field `name` is an input of `config`'s compiled step, so that runs may differ in it."""
    value = flatten_fields(config)[name]
    if not isinstance(value, int | float) or isinstance(value, bool):
        return False
    try:
        other_template, other_values = _extract_traced_values(config.override({name: type(value)(value / 2)}))
    except JaxrecError:
        return False
    template, values = _extract_traced_values(config)
    return template == other_template and not np.array_equal(values, other_values)


def _extract_traced_values(config: Config) -> tuple[Hashable, np.ndarray]:
    return extract_traced_values(build_train_step(config, config.model, steps_per_epoch=1))
