import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# The models are tiny, so compiling them takes longer than running them.
_FAST_COMPILATION_FLAG = "--xla_backend_optimization_level=0"
# A GPU adds in no fixed order unless it is asked to, and many tests compare runs bit for bit.
_DETERMINISM_FLAG = "--xla_gpu_deterministic_ops=true"
os.environ.setdefault("XLA_FLAGS", f"{_FAST_COMPILATION_FLAG} {_DETERMINISM_FLAG}")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the tests' processes share any GPU

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    """Marks the tests on the papers' data or the authors' code as slow."""
    for item in items:
        if {"raw_dir", "reference_dir"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def isolate_caches(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    shared = base if worker_id == "master" else base.parent
    os.environ.update(TFDS_DATA_DIR=str(shared / "tfds"), XDG_CACHE_HOME=str(shared / "cache"))


def _get_directory_from_environment(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture
def raw_dir():
    return _get_directory_from_environment("JAXREC_RAW_DIR")


@pytest.fixture
def reference_dir():
    return _get_directory_from_environment("JAXREC_REFERENCE_DIR")


@pytest.fixture
def exact_products():
    """For checks of arithmetic. In training, an accelerator rounds the factors of a matrix product."""
    import jax

    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status, standard output and standard error."""
    from jaxrec.main import main

    def run(*argv):
        capsys.readouterr()
        status = main([str(argument) for argument in argv])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def spawn():
    """Starts a command in a new process, which never outlives the test."""
    processes = []

    def start(*argv, **environment):
        command = [sys.executable, "-m", "jaxrec.main", *map(str, argv)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, env=os.environ | environment, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture(scope="session")
def interactions_csv(tmp_path_factory):
    from builders import create_interactions

    path = tmp_path_factory.mktemp("shop") / "orders.csv"
    create_interactions().write_csv(path)
    return path
