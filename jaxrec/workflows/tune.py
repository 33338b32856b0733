"""Hyperparameter search with Optuna. No trial scores the test split."""

import json
import pprint
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import FieldScope, flatten_fields
from jaxrec.common.files import WorkingCopy, write_text
from jaxrec.common.hashing import compute_fingerprint
from jaxrec.common.logs import get_logger
from jaxrec.config.evaluation import is_higher_better
from jaxrec.config.files import get_config, split_config_name
from jaxrec.config.schema import Config, Overrides
from jaxrec.config.training_components import build_selection_criterion
from jaxrec.storage.migrations import apply_pinned_settings
from jaxrec.storage.output_protection import validate_output_paths
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.workflows.datasets import load_run_dataset
from jaxrec.workflows.run_groups import resolve_group_size

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.study import StudyDirection
    from optuna.trial import TrialState

    from jaxrec.workflows.trials import has_complete_trial, run_trials
except ImportError:
    raise JaxrecError('Tuning needs Optuna. In the jaxrec directory, run: pip install ".[tune]"') from None

logger = get_logger(__name__)

_ACCELERATOR_GROUP_SIZE = 4  # a larger group leaves the sampler fewer results to learn from

SearchSpace = Mapping[str, list | tuple[float, float]]  # by field name: a list of choices, or a (low, high) range
_DEFAULT_SPACE: SearchSpace = {
    "train.learning_rate": (3e-4, 1e-2),
    "model.dim": [32, 64, 128],
    "model.blocks": [1, 2, 3],
    "model.dropout": (0.0, 0.6),
}
_DEFAULT_CONTRASTIVE_SPACE: SearchSpace = {"contrastive.weight": (0.02, 1.0), "contrastive.window": [7, 15, 30, 60]}

_BEST_CONFIG_TEMPLATE = '''"""The best validated settings of `jaxrec tune`, from {trials} trials for each recipe."""

import jaxrec

BASE = {base_name!r}
OVERRIDES = {overrides}
TUNED = {best_values}


def get_config(recipe={first_recipe!r}):
    name = BASE if recipe == {default_recipe!r} else f"{{BASE}}:{{recipe}}"
    return jaxrec.get_config(name, OVERRIDES | TUNED.get(recipe, {{}}))
'''


def tune(
    config: str | Path,
    workdir: str | Path,
    recipes: Sequence[str] = (),
    trials: int = 20,
    space: SearchSpace | None = None,
    overrides: Overrides | None = None,
    parallel_runs: int | None = None,
) -> dict[str, dict[str, Any]]:
    """Optimizes each recipe's `train.selection_metric` on validation, and writes the config file `best.py`.

    A second call resumes the study.

    Args:
        config: A config name or file.
        workdir: The directory of the study, its trials and `best.py`.
        recipes: The recipes to tune. Defaults to that of `config`.
        trials: The number of trials for each recipe, including pruned and diverged ones.
        space: For each field to tune, a list of choices or a `(low, high)` range. A range has a log scale if it is
            positive and spans a factor of ten. Defaults to the learning rate and the model's size and dropout.
        overrides: Field values for every trial. These fields are not tuned.
        parallel_runs: The maximum number of trials that train in one program. They share every value that the step is
            compiled for. Defaults to 1 on a CPU and 4 on an accelerator.

    Returns:
        The best value of each tuned field, by recipe.

    Raises:
        JaxrecError: If the space is invalid, `workdir` holds another study, or every trial of a recipe diverges.
    """
    if trials < 1:
        raise JaxrecError(f"trials must be at least 1, not {trials}.")
    group_size = resolve_group_size(parallel_runs, _ACCELERATOR_GROUP_SIZE)
    # Optuna warns of a choice that is a list, although its JSON storage preserves one.
    warnings.filterwarnings("ignore", "Choices for a categorical distribution")
    study_directory, overrides = RunDirectory.from_path(workdir), dict(overrides or {})
    base_name, named_recipe = split_config_name(config)
    default_recipe = get_config(base_name).recipe  # may be a custom model's name, which `get_config` does not accept
    configs, distributions = {}, {}
    for recipe in map(str, recipes or [named_recipe or default_recipe]):
        config_name = base_name if recipe == default_recipe else f"{base_name}:{recipe}"
        configs[recipe] = get_config(config_name, overrides).validate()
        distributions[recipe] = _create_distributions(configs[recipe], space, overrides)
        build_selection_criterion(configs[recipe])  # rejects an unknown metric before the study is created
    best_config_path, is_config_file = study_directory.path / "best.py", Path(base_name).is_file()
    validate_output_paths([best_config_path], [base_name] if is_config_file else [])
    if not study_directory.has_file("study.db"):
        study_directory.require_empty()

    best_values = _run_studies(study_directory, configs, distributions, trials, group_size)

    first_recipe = next(iter(configs))
    validated_values = flatten_fields(configs[first_recipe])  # Python literals, with absolute paths
    best_config_source = _BEST_CONFIG_TEMPLATE.format(
        trials=trials,
        base_name=str(Path(base_name).absolute()) if is_config_file else base_name,
        overrides=pprint.pformat({str(name): validated_values[name] for name in overrides}),
        best_values=pprint.pformat(best_values),
        first_recipe=first_recipe,
        default_recipe=default_recipe,
    )
    write_text(best_config_path, best_config_source)
    logger.info(f"Wrote the best settings. Train and test a recipe with --config {best_config_path}:RECIPE")
    return {recipe: best_values[recipe] for recipe in configs}


def _create_distributions(config: Config, space: SearchSpace | None, overrides: Overrides) -> dict[str, Any]:
    if not config.model.learns:
        raise JaxrecError(f"{config.recipe} is a counting baseline, which has nothing to tune.")
    space = space or _create_default_space(config)
    return {name: _create_distribution(config, name, values) for name, values in space.items() if name not in overrides}


def _create_default_space(config: Config) -> SearchSpace:
    """Returns the default space for the fields that `config` uses, extended to include its values."""
    default_space = {**_DEFAULT_SPACE, **(_DEFAULT_CONTRASTIVE_SPACE if config.contrastive.weight else {})}
    space: dict[str, Any] = {}
    for name, config_value in flatten_fields(config).items():
        if name in default_space:
            values = sorted({*default_space[name], config_value})
            space[name] = values if isinstance(default_space[name], list) else (values[0], values[-1])
    return space


def _create_distribution(config: Config, name: str, values: Any) -> BaseDistribution:
    field = config.get_fields().get(name)  # `override` rejects an unknown name
    if field and field.scope != FieldScope.MODEL:
        raise JaxrecError(
            f"{name} can't be tuned, because trials with different values of it would not be comparable. "
            "Only fields of the model and its training can be."
        )
    if not (isinstance(values, list) and values) and not (isinstance(values, tuple) and len(values) == 2):
        raise JaxrecError(f"The space for {name} must be a list of choices or a (low, high) tuple, not {values!r}.")
    validated_values = [_to_study_value(flatten_fields(config.override({name: value}))[name]) for value in values]
    if isinstance(values, list):
        return CategoricalDistribution(validated_values)
    low, high = validated_values
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low <= high):
        raise JaxrecError(f"The range for {name} must be two numbers with low <= high, not {values!r}.")
    distribution_class: Any = IntDistribution if isinstance(low, int) else FloatDistribution
    return distribution_class(low, high, log=0 < low <= high / 10)


def _contains_value(distribution: Any, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    return value is not None and distribution.low <= value <= distribution.high


def _to_study_value(value: Any) -> Any:
    """Returns `value` as Optuna reads it back from its storage, where a tuple becomes a list."""
    return json.loads(json.dumps(value))


def _run_studies(
    study_directory: RunDirectory,
    configs: dict[str, Config],
    distributions: dict[str, Any],
    trial_count: int,
    group_size: int,
) -> dict[str, dict[str, Any]]:
    """Runs each recipe's study. Returns the best values of every study in the directory, including earlier ones."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with study_directory.lock(), closing(WorkingCopy(study_directory.path / "study.db")) as database:
        storage = optuna.storages.RDBStorage(f"sqlite:///{database.local_path.absolute()}")
        try:
            for recipe, config in configs.items():
                recipe_directory = study_directory / recipe
                config = apply_pinned_settings(config, recipe_directory / "trial0")
                study = _open_study(storage, recipe, config, distributions[recipe], recipe_directory)
                run_trials(
                    study, config, distributions[recipe], recipe_directory, trial_count, group_size, database.upload
                )
            names = optuna.get_all_study_names(storage)
            studies = [optuna.load_study(study_name=name, storage=storage) for name in names]
            return {study.study_name: study.best_params for study in studies if has_complete_trial(study)}
        finally:
            storage.engine.dispose()


def _open_study(
    storage: Any, recipe: str, config: Config, distributions: dict[str, Any], recipe_directory: RunDirectory
) -> optuna.Study:
    """Creates or resumes a recipe's study, and enqueues its first trial or its interrupted ones."""
    direction = StudyDirection.MAXIMIZE if is_higher_better(config) else StudyDirection.MINIMIZE
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=min(10, config.train.epochs // 4))
    study = optuna.create_study(
        storage=storage, study_name=recipe, direction=direction, pruner=pruner, load_if_exists=True
    )
    fingerprint = _compute_search_fingerprint(config, distributions, recipe_directory / "trial0")
    if study.user_attrs.get("search", fingerprint) != fingerprint or study.direction != direction:
        raise JaxrecError(
            f"{recipe_directory.path} was tuned with another config, space or data. Choose another --workdir."
        )
    study.set_user_attr("search", fingerprint)

    if not study.trials:  # the first trial has the recipe's values, so that the best trial is no worse than them
        values = _to_study_value(flatten_fields(config))
        names = [name for name, distribution in distributions.items() if _contains_value(distribution, values[name])]
        study.enqueue_trial({name: values[name] for name in names})
    for interrupted_trial in study.get_trials(states=[TrialState.RUNNING]):
        study.enqueue_trial(interrupted_trial.params, user_attrs=interrupted_trial.user_attrs)
        study.tell(interrupted_trial.number, state=TrialState.FAIL)
    return study


def _compute_search_fingerprint(config: Config, distributions: dict[str, Any], first_trial: RunDirectory) -> str:
    """Returns a fingerprint of the settings, space and data that all trials of a study must share."""
    # Fields at their default or pinned values are omitted, so that adding a field does not change the fingerprint.
    defaults = flatten_fields(apply_pinned_settings(Config(type(config.model)()), first_trial))
    settings = {
        name: field.value
        for name, field in config.get_fields().items()
        if (name not in defaults or field.value != defaults[name])
        and not (field.is_path and field.scope == FieldScope.DATA)  # the data fingerprint covers the content
    }
    if config.components:
        settings["components"] = [type(component).__name__ for component in config.components]
    return compute_fingerprint(settings, repr(distributions), load_run_dataset(config).fingerprint)
