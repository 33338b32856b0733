"""A grid of runs: configs x recipes x variants x seeds."""

import contextlib
import functools
import itertools
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxrec.common.errors import JaxrecError, translate_system_errors
from jaxrec.common.fields import FieldScope
from jaxrec.common.logs import get_logger
from jaxrec.common.paths import parse_path
from jaxrec.config.files import get_config, load_config_function
from jaxrec.config.schema import Config, Overrides
from jaxrec.parallel.processes import catch_recoverable_error
from jaxrec.workflows.run_groups import compute_max_open_run_count, get_program_key, resolve_group_size
from jaxrec.workflows.train import Run, complete_runs, open_run

logger = get_logger(__name__)

_ACCELERATOR_GROUP_SIZE = 16
# Every model inherits these fields, but a counting baseline does not use them.
_NEURAL_MODEL_FIELDS = ("model.dim", "model.dtype", "model.feature_id_prior", "model.feature_weight")


@dataclass(frozen=True)
class Sweep:
    """A grid with one run for each combination of config, recipe, variant and seed.

    Attributes:
        configs: Config names or files.
        recipes: Arguments for each config's `get_config`.
        variants: Overrides by variant name, as in `{"": {}, "no dropout": {"model.dropout": 0}}`.
        seeds: Values of the `seed` field.
        overrides: Overrides for every run. A variant's take precedence.
    """

    configs: Sequence[str]
    recipes: Sequence[str]
    variants: Mapping[str, Overrides] = field(default_factory=lambda: {"": {}})
    seeds: Sequence[int] = (0, 1, 2)
    overrides: Overrides = field(default_factory=dict)


@dataclass(frozen=True)
class SweepResult:
    """The directories of the finished runs, and the error message of each failed run by its directory."""

    finished: list[Path]
    failed: dict[Path, str]


@dataclass(frozen=True)
class _Job:
    config_name: str
    recipe: str
    variant: str
    seed: int
    overrides: Overrides

    @property
    def relative_directory(self) -> Path:
        names = _get_config_label(self.config_name), f"{self.recipe} {self.variant}".strip(), f"seed{self.seed}"
        return Path(*(re.sub(r"[^\w=+.]+", "-", name) for name in names))

    def build_config(self, load_config: Callable[[str], Config] = get_config) -> Config:
        config = load_config(f"{self.config_name}:{self.recipe}")
        overrides = self.overrides if config.model.learns else _filter_baseline_overrides(config, self.overrides)
        return config.override({"recipe": f"{config.recipe} {self.variant}".strip(), **overrides, "seed": self.seed})


def sweep(
    grid: Sweep | Sequence[Sweep] | str | Path,
    workdir: str | Path,
    overrides: Overrides | None = None,
    seeds: Sequence[int] | None = None,
    recipes: Sequence[str] | None = None,
    parallel_runs: int | None = None,
) -> SweepResult:
    """Trains and tests every run of a grid. A second call skips the finished runs and resumes the others.

    A run that fails does not stop the rest, unless there are several processes and it has not diverged.

    Args:
        grid: One or more grids, or a file whose `get_sweep` returns them.
        workdir: Each run is written to `CONFIG/RECIPE-VARIANT/seedN` in this directory.
        overrides: Overrides for every run, which take precedence over the grid's.
        seeds: If given, only the runs with one of these seeds are trained.
        recipes: If given, only the runs with one of these recipes are trained.
        parallel_runs: The maximum number of runs of equal shape that train in one program. Defaults to 1 on a CPU and
            16 on an accelerator. The memory of a device may reduce it.

    Raises:
        JaxrecError: If the grid is invalid or empty, or two different runs have the same directory.
    """
    grids = load_config_function(grid, "get_sweep")() if isinstance(grid, str | Path) else grid
    jobs: dict[Path, _Job] = {}
    for job in iterate_jobs([grids] if isinstance(grids, Sweep) else grids, overrides or {}):
        is_selected = (not seeds or job.seed in seeds) and (not recipes or job.recipe in recipes)
        if is_selected and jobs.setdefault(job.relative_directory, job) != job:
            raise JaxrecError(
                f"Two different runs would share the directory {job.relative_directory}. "
                "Rename a config file or a variant."
            )
    if not jobs:
        condition = " with those seeds and recipes" if seeds or recipes else ""
        raise JaxrecError(f"The sweep has no runs{condition}.")

    jobs_by_path = {parse_path(workdir) / directory: job for directory, job in jobs.items()}
    run_numbers = {path: number for number, path in enumerate(jobs_by_path, 1)}
    failed: dict[Path, str] = {}
    groups = deque(_group_runs(jobs_by_path, resolve_group_size(parallel_runs, _ACCELERATOR_GROUP_SIZE), failed))
    while groups:
        with contextlib.ExitStack() as exit_stack:
            group, runs = groups.popleft(), dict[Path, Run]()
            max_run_count = 1  # until the first run's size is known
            while group and len(runs) < max_run_count:
                path = next(iter(group))
                status = " has finished" if (path / "metrics.json").exists() else ""
                logger.info(f"[{run_numbers[path]}/{len(jobs)}] {path}{status}")
                with _record_failure(path, failed):
                    runs[path] = exit_stack.enter_context(open_run(group.pop(path), path))
                if group and list(runs) == [path]:
                    max_run_count = compute_max_open_run_count(runs[path])
            if group:
                groups.appendleft(group)
            for path, error in zip(runs, complete_runs(list(runs.values())), strict=True):
                if error is not None:
                    with _record_failure(path, failed):
                        raise error
    return SweepResult(finished=[path for path in jobs_by_path if path not in failed], failed=failed)


def _group_runs(jobs: dict[Path, _Job], group_size: int, failed: dict[Path, str]) -> list[dict[Path, Config]]:
    """Returns the configs in groups that may share a program, in the order of their first runs."""
    load_config = functools.cache(get_config)  # executing a file again would define other classes
    groups: list[dict[Path, Config]] = []
    open_groups: dict[Hashable, dict[Path, Config]] = {}
    for path, job in jobs.items():
        with _record_failure(path, failed):
            config = job.build_config(load_config)
            is_alone = group_size == 1 or not config.model.learns or (path / "metrics.json").exists()
            key = path if is_alone else (job.config_name, get_program_key(config))
            if key not in open_groups or len(open_groups[key]) == group_size:
                open_groups[key] = {}
                groups.append(open_groups[key])
            open_groups[key][path] = config
    return groups


@contextlib.contextmanager
def _record_failure(path: Path, failed: dict[Path, str]) -> Iterator[None]:
    def record_error(error: Exception) -> None:
        failed[path] = str(error) if isinstance(error, JaxrecError) else f"{type(error).__name__}: {error}"
        logger.info(f"{path} failed: {failed[path]}")

    with catch_recoverable_error(record_error), translate_system_errors():
        yield


def _filter_baseline_overrides(config: Config, overrides: Overrides) -> Overrides:
    """Drops the overrides of neural models and training components, so that a counting baseline fits in any grid."""
    fields = config.get_fields()

    def is_applicable(name: str) -> bool:
        section_name = name.partition(".")[0]
        if section_name == "model":
            return name in fields and name not in _NEURAL_MODEL_FIELDS
        if section_name == "components":
            return name in fields and fields[name].scope != FieldScope.MODEL
        return True

    return {name: value for name, value in overrides.items() if is_applicable(name)}


def _get_config_label(config_name: str) -> str:
    """Returns the file's stem or, because `tune` names every result `best.py`, the name of that file's directory."""
    path = Path(config_name)
    return path.absolute().parent.name if path.name == "best.py" else path.stem


def iterate_jobs(grids: Sequence[Sweep], overrides: Overrides) -> Iterator[_Job]:
    for grid in grids:
        if isinstance(grid.configs, str) or isinstance(grid.recipes, str) or not isinstance(grid.variants, Mapping):
            raise JaxrecError("Sweep.configs and Sweep.recipes must be lists, and Sweep.variants a dictionary.")
        # The seed varies more slowly than the recipe and variant, so that an interrupted sweep has every table row.
        combinations = itertools.product(grid.configs, grid.seeds, grid.recipes, grid.variants)
        for config_name, seed, recipe, variant in combinations:
            yield _Job(config_name, recipe, variant, seed, {**grid.overrides, **grid.variants[variant], **overrides})
