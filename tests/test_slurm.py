import os

import jax
import pytest
from jax._src import distributed

from jaxrec.parallel.processes import initialize_distributed


class ConnectionAttemptedError(Exception):
    pass


def get_selected_devices(monkeypatch, task_count, local_rank, visible_devices, **variables):
    """Runs JAX's own initialization for the second of two hosts, up to the point at which it would connect."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "JAX_LOCAL", "CUDA_VISIBLE"))]:
        monkeypatch.delenv(name)
    environment = {
        "SLURM_JOB_ID": 1,
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_STEP_NUM_NODES": 2,
        "SLURM_NTASKS": task_count,
        "SLURM_PROCID": task_count // 2 + local_rank,
        "SLURM_LOCALID": local_rank,
    }
    if visible_devices:
        environment["CUDA_VISIBLE_DEVICES"] = visible_devices
    for name, value in (environment | variables).items():
        monkeypatch.setenv(name, str(value))

    def reject_connection(*args, **kwargs):
        raise ConnectionAttemptedError

    updates = {}
    monkeypatch.setattr(jax.distributed, "initialize", distributed.State().initialize)
    monkeypatch.setattr(distributed.config, "update", updates.__setitem__)
    monkeypatch.setattr(distributed._jax, "get_distributed_runtime_client", reject_connection)
    with pytest.raises(ConnectionAttemptedError):
        initialize_distributed()
    return updates.get("jax_cuda_visible_devices", "all")


@pytest.mark.parametrize(
    ("task_count", "local_rank", "visible_devices", "variables", "expected"),
    [
        pytest.param(2, 0, "0,1,2,3", {}, "all", id="task per host"),
        pytest.param(2, 0, None, {}, "all", id="task per host, GPUs not managed by Slurm"),
        pytest.param(8, 3, "0,1,2,3", {}, "3", id="task per GPU"),
        pytest.param(8, 3, None, {}, "3", id="task per GPU, GPUs not managed by Slurm"),
        pytest.param(8, 3, "3", {}, "all", id="task bound to one GPU"),
        pytest.param(4, 1, "4,5,6,7", {}, "2,3", id="two tasks share four GPUs"),
        pytest.param(4, 1, "0,1", {"SLURM_GPUS_PER_TASK": "h100:2"}, "all", id="task bound to two GPUs"),
        pytest.param(2, 0, "0,1,2,3", {"JAX_LOCAL_DEVICE_IDS": "1,2"}, "1,2", id="explicit devices"),
    ],
)
def test_slurm_task_uses_its_share_of_the_gpus(
    monkeypatch, task_count, local_rank, visible_devices, variables, expected
):
    assert get_selected_devices(monkeypatch, task_count, local_rank, visible_devices, **variables) == expected


def test_mpi_rank_in_a_slurm_job_uses_the_gpu_at_its_local_rank(monkeypatch):
    mpi_variables = {
        "OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1:1",
        "OMPI_COMM_WORLD_SIZE": 8,
        "OMPI_COMM_WORLD_RANK": 6,
        "OMPI_COMM_WORLD_LOCAL_RANK": 2,
    }
    assert get_selected_devices(monkeypatch, 2, 0, "0,1,2,3", **mpi_variables) == "2"
