"""The benchmarks use internal names, so these tests detect a refactoring that breaks them. They measure nothing."""

import importlib
from pathlib import Path

import pytest
from builders import create_random_dataset, create_tiny_config

REPOSITORY_DIRECTORY = Path(__file__).parents[1]
PEER_MODULE_NAMES = {"rectools_peer", "torch_peer"}  # these import RecTools and PyTorch
MODULE_NAMES = sorted({path.stem for path in REPOSITORY_DIRECTORY.glob("benchmarks/[!_]*.py")} - PEER_MODULE_NAMES)


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_DIRECTORY)
    return lambda module_name: importlib.import_module(f"benchmarks.{module_name}")


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_benchmark_module_imports(module_name, import_benchmark):
    import_benchmark(module_name)


@pytest.mark.parametrize("recipe", ["sasrec", "temproxrec"])
def test_flop_counts_are_positive(recipe, import_benchmark):
    floor, config, dataset = import_benchmark("floor"), create_tiny_config(recipe), create_random_dataset()
    assert floor.count_epoch_flops(config, dataset) > 0
    assert floor.count_ranking_flops(config, dataset) > 0


def test_read_and_sort_task_prints_event_count(import_benchmark, tmp_path, capsys):
    (tmp_path / "log.csv").write_text("user,item,time\na,x,1700000000\na,y,1700000060\n")
    import_benchmark("subprocess_tasks").read_and_sort_log(tmp_path / "log.csv")
    assert '"event_count": 2,' in capsys.readouterr().out
