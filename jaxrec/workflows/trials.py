"""Runs the trials of one Optuna study, alone or in groups that share a program."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import optuna
from optuna.trial import TrialState

from jaxrec.common.errors import DivergenceError, JaxrecError
from jaxrec.common.logs import get_logger
from jaxrec.config.schema import Config
from jaxrec.config.training_components import build_selection_criterion
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.training.callbacks import Callback, TrainingContext
from jaxrec.training.history import EpochRecord, SelectionCriterion, TrainingHistory
from jaxrec.workflows.fit import fit_models
from jaxrec.workflows.run_groups import is_traced_field
from jaxrec.workflows.train import open_run

logger = get_logger(__name__)

_INDEX_ATTRIBUTE = "index"  # names a trial's directory. Optuna's own number changes when a trial resumes.

Outcome = float | Exception  # the best validation score, or the exception that ended the trial


def has_complete_trial(study: optuna.Study) -> bool:
    """Returns whether any trial has a score."""
    return bool(study.get_trials(states=[TrialState.COMPLETE]))


def run_trials(
    study: optuna.Study,
    config: Config,
    distributions: dict[str, Any],
    directory: RunDirectory,
    trial_count: int,
    group_size: int,
    save_study: Callable[[], None],
) -> None:
    """Runs trials in `directory`, up to `group_size` at once, until `trial_count` have finished.

    `save_study` is called before each group trains, so that a resumed study has its trials and all earlier ones.

    Raises:
        JaxrecError: If every trial diverges.
    """
    finished_trials = study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])
    used_indices = {trial.user_attrs.get(_INDEX_ATTRIBUTE, index) for index, trial in enumerate(finished_trials)}
    while len(used_indices) < trial_count:
        trials = _ask_trials(
            study, config, distributions, used_indices, min(group_size, trial_count - len(used_indices))
        )
        save_study()
        indices = [trial.user_attrs[_INDEX_ATTRIBUTE] for trial in trials]
        configs = [config.override(trial.params) for trial in trials]
        outcomes = _train_trials(trials, configs, [directory / f"trial{index}" for index in indices])
        for trial, index, outcome in zip(trials, indices, outcomes, strict=True):
            if isinstance(outcome, optuna.TrialPruned | DivergenceError):
                study.tell(trial, state=TrialState.PRUNED)
                description = "diverged" if isinstance(outcome, DivergenceError) else "pruned"
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                study.tell(trial, outcome)
                description = f"validation {config.train.select_by} {config.train.selection_metric} {outcome:.4f}"
            logger.info(f"{study.study_name}, trial {index + 1}/{trial_count}: {description}, with {trial.params}")
    if not has_complete_trial(study):
        raise JaxrecError(f"Every trial of {study.study_name} diverged. Search lower values of train.learning_rate.")


def _ask_trials(
    study: optuna.Study, config: Config, distributions: dict[str, Any], used_indices: set[int], max_count: int
) -> list[optuna.Trial]:
    """Returns trials that differ from the first only in traced fields, and adds their indices to `used_indices`."""
    trials: list[optuna.Trial] = []
    fixed_values: dict[str, Any] = {}
    while len(trials) < max_count and (not trials or len(fixed_values) < len(distributions)):
        unused_index = min(set(range(len(used_indices) + 1)) - used_indices)
        sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=config.seed + unused_index)
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            study.sampler = optuna.samplers.PartialFixedSampler(fixed_values, sampler) if fixed_values else sampler
        trial = study.ask(distributions)  # interrupted trials come first, with their own values and indices
        index = trial.user_attrs.get(_INDEX_ATTRIBUTE, unused_index)
        trial.set_user_attr(_INDEX_ATTRIBUTE, index)
        used_indices.add(index)
        if not trials and max_count > 1:
            first_config = config.override(trial.params)
            fixed_values = {
                name: value for name, value in trial.params.items() if not is_traced_field(first_config, name)
            }
        trials.append(trial)
    return trials


def _train_trials(
    trials: Sequence[optuna.Trial], configs: Sequence[Config], directories: Sequence[RunDirectory]
) -> list[Outcome]:
    callbacks = [
        _PruningCallback(trial, build_selection_criterion(config))
        for trial, config in zip(trials, configs, strict=True)
    ]
    with ExitStack() as exit_stack:
        jobs = [
            exit_stack.enter_context(open_run(config, directory.path)).create_fit_job([callback])
            for config, directory, callback in zip(configs, directories, callbacks, strict=True)
        ]
        fit_models(jobs)
    for job in jobs:
        if isinstance(job.error, optuna.TrialPruned | DivergenceError):
            job.error.__traceback__ = None  # its frames hold the arrays of the whole group
    return [
        job.error or callback.read_best_score(job.run_directory) for job, callback in zip(jobs, callbacks, strict=True)
    ]


class _PruningCallback(Callback):
    """Reports validation scores to Optuna, and raises `TrialPruned` if its pruner stops the trial."""

    def __init__(self, trial: optuna.Trial, criterion: SelectionCriterion):
        self._trial, self._criterion = trial, criterion
        self._reported_epochs: set[int] = set()

    def on_epoch_end(self, context: TrainingContext) -> None:
        self._report_scores(context.history.epochs)
        if "validation" in context.history.epochs[-1] and self._trial.should_prune():
            raise optuna.TrialPruned

    def read_best_score(self, run_directory: RunDirectory) -> float:
        """Returns the validation score of a finished trial's best epoch."""
        history = TrainingHistory(run_directory.read_json("history.json"))
        self._report_scores(history.epochs)  # the callback is not called if the run had already finished
        best_epoch = self._criterion.find_best_epoch(history)
        assert best_epoch is not None  # the last epoch is always validated
        return self._criterion.get_score(best_epoch)

    def _report_scores(self, epochs: Sequence[EpochRecord]) -> None:
        """Reports each validated epoch once, including those from before the trial resumed."""
        for epoch in epochs:
            if "validation" in epoch and epoch["epoch"] not in self._reported_epochs:
                self._reported_epochs.add(epoch["epoch"])
                self._trial.report(self._criterion.get_score(epoch), epoch["epoch"])
