"""Runs a command on two processes that form a cluster on loopback."""

import socket


def run_cluster(spawn, *argv):
    """Returns the standard output of each process."""
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe_socket.getsockname()[1]}"
    environment = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    environment |= {"JAX_NUM_PROCESSES": "2", "JAX_PLATFORMS": "cpu"}
    processes = [spawn(*argv, "--distributed", JAX_PROCESS_ID=str(index), **environment) for index in range(2)]
    outputs, errors = zip(*(process.communicate(timeout=500) for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0, 0], "".join(errors)
    return outputs
