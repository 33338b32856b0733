"""Decides which finished runs are averaged in one row, and which rows are compared in one table."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxrec.common.errors import JaxrecError
from jaxrec.common.paths import parse_path
from jaxrec.reporting.finished_runs import ComparisonKey, FinishedRun, find_finished_runs
from jaxrec.reporting.results import format_data_title

_REQUEST_TIME_LABELS = {True: "with request timestamp", False: "without request timestamp"}


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seed: one row of a table."""

    name: str
    runs: list[FinishedRun]

    @property
    def is_truncated(self) -> bool:
        return any(run.is_truncated for run in self.runs)

    @property
    def is_scored(self) -> bool:
        return self.runs[0].is_scored

    @property
    def train_s(self) -> float:
        """The mean training time in seconds, which is NaN for scored lists."""
        if self.is_scored:
            return np.nan
        return sum(run.metrics["timing"]["train_s"] for run in self.runs) / len(self.runs)

    def compute_values(self, protocol: str, metric: str) -> Float[np.ndarray, "seeds B"] | None:
        """Returns each run's value for each test basket, or None unless every run has the metric."""
        values = [run.compute_values(protocol, metric) for run in self.runs]
        available = [run_values for run_values in values if run_values is not None]
        return np.stack(available) if len(available) == len(values) else None


@dataclass(frozen=True)
class ComparisonGroup:
    """Rows with the same data and protocol: one table.

    Attributes:
        title: The data's name, with a number if an earlier group has the same name.
        rows: One entry for each model.
        remark: How the group differs from the first group with the same name.
    """

    title: str
    rows: list[SeedGroup]
    remark: str = ""

    @property
    def runs(self) -> list[FinishedRun]:
        return [run for row in self.rows for run in row.runs]

    @property
    def first_run(self) -> FinishedRun:
        return self.rows[0].runs[0]

    @property
    def has_item_features(self) -> bool:
        return any("features" in run.metrics for run in self.runs)

    @property
    def has_truncated_runs(self) -> bool:
        return any(row.is_truncated for row in self.rows)


def group_runs(paths: Iterable[str | Path]) -> list[ComparisonGroup]:
    """Groups the finished runs at or below `paths` by their data and protocol.

    Raises:
        JaxrecError: If one of `paths` contains no finished run.
    """
    runs_by_key: dict[ComparisonKey, list[FinishedRun]] = defaultdict(list)
    for path in paths:
        runs = list(find_finished_runs(parse_path(path)))
        if not runs:
            raise JaxrecError(f"There is no finished run in {path}.")
        for run in runs:
            runs_by_key[run.comparison_key].append(run)

    groups = []
    first_runs_by_title: dict[str, list[FinishedRun]] = defaultdict(list)
    for runs in runs_by_key.values():
        title, remark = format_data_title(runs[0].metrics["data"]), ""
        first_runs = first_runs_by_title[title]
        first_runs.append(runs[0])
        if len(first_runs) > 1:
            difference = _describe_difference(first_runs[0], runs[0])
            remark = f"These runs don't share columns with the first {title} table: {difference}."
            title += f" [{len(first_runs)}]"
        groups.append(ComparisonGroup(title, _group_seeds(runs), remark))
    return groups


def _describe_difference(reference: FinishedRun, run: FinishedRun) -> str:
    if reference.comparison_key.data_fingerprint == run.comparison_key.data_fingerprint:
        subject, expected, actual = "protocol", reference.protocol_settings, run.protocol_settings
    else:
        subject, expected, actual = "data", reference.data_settings, run.data_settings
    differences = [
        f"{name} is {value}, not {expected.get(name)}" for name, value in actual.items() if value != expected.get(name)
    ]
    return f"the {subject} differs ({'; '.join(differences) or 'the events themselves'})"


def _group_seeds(runs: Sequence[FinishedRun]) -> list[SeedGroup]:
    # A second run with the same model and seed is not another sample, so it starts a separate row.
    copy_counts: Counter[tuple[str, int]] = Counter()
    runs_by_row: dict[tuple[str, int], list[FinishedRun]] = defaultdict(list)
    for run in runs:
        model_key = json.dumps([run.settings["recipe"], run.model_settings, run.metrics["target_time"]], sort_keys=True)
        copy_counts[model_key, run.metrics["seed"]] += 1
        runs_by_row[model_key, copy_counts[model_key, run.metrics["seed"]]].append(run)
    return [
        SeedGroup(_format_row_name(row_runs[0], runs, copy_number), row_runs)
        for (_, copy_number), row_runs in runs_by_row.items()
    ]


def _format_row_name(run: FinishedRun, all_runs: Sequence[FinishedRun], copy_number: int) -> str:
    """Returns the recipe's name, with whatever distinguishes `run` from the other runs of that name."""
    recipe = run.settings["recipe"]
    trained_runs = [other for other in all_runs if other.settings["recipe"] == recipe and not other.is_scored]
    labels = []
    for name, value in run.model_settings.items():
        # Other labels already distinguish a run that lacks a component or item features.
        absent_value = value if name.startswith("components.") or "features" in run.metrics else None
        other_values = [other.model_settings.get(name, absent_value) for other in trained_runs]
        if name == "features":
            other_values = [other_value for other_value in other_values if value and other_value]
        if any(other_value != value for other_value in other_values):
            labels.append(f"{name}={value}")
    if "features" in run.metrics:
        labels.append(f"item {' + '.join(run.metrics['features']['inputs'])}")
    elif not run.is_scored and any("features" in other.metrics for other in all_runs):
        labels.append("no item features")
    if run.is_scored and trained_runs:
        labels.append("scored lists")
    if run.metrics["target_time"] is not None:
        labels.append(_REQUEST_TIME_LABELS[run.metrics["target_time"]])
    if copy_number > 1:
        labels.append(f"copy {copy_number}")
    return f"{recipe} ({', '.join(labels)})" if labels else recipe
