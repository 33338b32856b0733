"""Coordination of the processes of a multi-host run."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrec.common.errors import DivergenceError, JaxrecError


def initialize_distributed() -> None:
    """Joins the processes of a multi-host run.

    A TPU pod, Slurm and MPI are detected. Elsewhere, set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID.

    Raises:
        JaxrecError: If the cluster is not detected and one of those variables is missing.
    """
    count, index = (os.environ.get(name) for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
    try:
        jax.distributed.initialize(
            num_processes=int(count) if count else None,
            process_id=int(index) if index else None,
            local_device_ids=_select_slurm_devices(os.environ),
        )
    except ValueError as error:
        raise JaxrecError(f"{error} Set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID.") from None


def _select_slurm_devices(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this task's share of the visible GPUs. By default, JAX gives a task only the GPU at its local rank.

    Returns:
        Indices into the visible GPUs, an empty list for all of them, or None to leave the choice to JAX.
    """
    is_slurm_task = {"SLURM_NTASKS", "SLURM_STEP_NUM_NODES", "SLURM_LOCALID"} <= environment.keys()
    # Under mpirun, the Slurm variables describe the launcher, which has one task on each host.
    if not is_slurm_task or "OMPI_COMM_WORLD_RANK" in environment or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    host_task_count = math.ceil(int(environment["SLURM_NTASKS"]) / int(environment["SLURM_STEP_NUM_NODES"]))
    visible_devices = environment.get("CUDA_VISIBLE_DEVICES")
    gpu_count = len(visible_devices.split(",")) if visible_devices else 0
    bound_gpu_count = environment.get("SLURM_GPUS_PER_TASK", "1").rpartition(":")[2]  # it may be TYPE:COUNT
    if host_task_count == 1 or str(gpu_count) == bound_gpu_count:  # in the second case, no other task sees them
        return []
    task_gpu_count, local_rank = gpu_count // host_task_count, int(environment["SLURM_LOCALID"])
    return list(range(local_rank * task_gpu_count, (local_rank + 1) * task_gpu_count)) or None


def is_primary_process() -> bool:
    """Returns whether this is the process that writes files and logs."""
    return jax.process_index() == 0


def is_recoverable(error: BaseException) -> bool:
    """Returns whether other runs can continue after `error` has ended one.

    Of several processes, only one may have had the error, and its next collective would not match the others'. Only a
    divergence is certain to reach all of them.
    """
    return jax.process_count() == 1 or isinstance(error, DivergenceError)


@contextmanager
def catch_recoverable_error(handle_error: Callable[[Exception], None]) -> Iterator[None]:
    """Passes an exception of the block to `handle_error` if `is_recoverable`, and otherwise raises it."""
    try:
        yield
    except Exception as error:  # a custom model or component can raise any type
        if not is_recoverable(error):
            raise
        handle_error(error)


def synchronize_processes(name: str) -> None:
    """Blocks until every process has reached the barrier `name`."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def all_gather_processes(values: np.ndarray) -> np.ndarray:
    """Returns the `values` of every process, concatenated along the first axis."""
    if jax.process_count() > 1:
        return np.asarray(multihost_utils.process_allgather(values, tiled=True))
    return values
