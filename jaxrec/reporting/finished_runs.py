"""Finds finished runs, and reads the settings and per-basket metric values that reports compare."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Float

from jaxrec.common.fields import FieldScope, flatten_fields
from jaxrec.common.logs import get_logger
from jaxrec.common.paths import list_directory
from jaxrec.config.schema import create_default_config
from jaxrec.evaluation.metrics import GAINS, BasketRanks
from jaxrec.reporting.list_summary import ListSummary
from jaxrec.storage.migrations import find_unfingerprinted_seed, replace_equivalent_pinned_values
from jaxrec.storage.run_directory import UPDATE_FILE, RunDirectory

logger = get_logger(__name__)

_FIELD_SCOPES = {name: field.scope for name, field in create_default_config().get_fields().items()}
# A run from before a field existed was trained with its default, unless a migration pins another value.
_DEFAULT_SETTINGS = json.loads(json.dumps(flatten_fields(create_default_config())))
# The data and protocol fingerprints cover the other scopes.
_MODEL_SCOPES = (FieldScope.MODEL, FieldScope.SELECTION)
_FEATURE_PATH_NAMES = ("data.items_path", "data.item_embeddings_path")
_FEATURE_SETTING_PREFIXES = ("model.feature_", "data.item_", "data.text_encoder")  # among the model's settings


def is_rank_metric(metric: str) -> bool:
    """Returns whether `metric`, such as `ndcg@7`, is computed from the stored ranks."""
    return re.fullmatch(rf"({'|'.join(GAINS)})@[1-9]\d*", metric) is not None


class ComparisonKey(NamedTuple):
    """Equal for runs that may share a table."""

    data_fingerprint: str
    protocol_fingerprint: str
    popular_negatives_seed: int | None


@dataclass(frozen=True)
class FinishedRun:
    """A trained run with test results, or a directory that `jaxrec.score` wrote.

    Attributes:
        run_directory: The run's directory.
        settings: Every field's value, by dotted name.
        component_scopes: The scope of each custom component, by class name.
        metrics: The content of `metrics.json`.
    """

    run_directory: RunDirectory
    settings: dict[str, Any]
    component_scopes: dict[str, FieldScope]
    metrics: dict[str, Any]

    @classmethod
    def from_directory(cls, run_directory: RunDirectory) -> "FinishedRun":
        """Reads a run that has a `metrics.json`."""
        saved_config = run_directory.read_config()
        return cls(
            run_directory=run_directory,
            settings=_DEFAULT_SETTINGS | saved_config["settings"],
            component_scopes={name: FieldScope(entry["scope"]) for name, entry in saved_config["components"].items()},
            metrics=run_directory.read_metrics(),
        )

    @cached_property
    def list_summary(self) -> ListSummary | None:
        """How another tool's lists were scored, or None for a trained run."""
        return ListSummary(**self.metrics["lists"]) if "lists" in self.metrics else None

    @property
    def is_scored(self) -> bool:
        """Whether the ranks come from another tool's lists."""
        return self.list_summary is not None

    def select_settings(self, *scopes: FieldScope) -> dict[str, Any]:
        """Returns the settings whose field has one of `scopes`."""
        return {name: value for name, value in self.settings.items() if self._get_scope(name) in scopes}

    @cached_property
    def model_settings(self) -> dict[str, Any]:
        """The settings that can affect the tested model. Runs that differ in one are in separate rows."""
        if self.is_scored:
            return {}
        settings = replace_equivalent_pinned_values(
            self.select_settings(*_MODEL_SCOPES), self.run_directory.read_config(), self.metrics["data"]["split"]
        )
        if self.metrics["test"]["protocol"]["tied_events"] == "sequence":  # this protocol never trains on baskets
            settings["train.next_basket"] = None
        # A fingerprint identifies item features, and their paths do not. Without features, their settings are unused.
        features = self.metrics.get("features")
        ignored_prefixes = _FEATURE_PATH_NAMES if features else (*_FEATURE_PATH_NAMES, *_FEATURE_SETTING_PREFIXES)
        return {
            "components": self._format_component_names(*_MODEL_SCOPES),
            "features": features["fingerprint"] if features else None,
        } | {name: value for name, value in settings.items() if not name.startswith(ignored_prefixes)}

    @property
    def data_settings(self) -> dict[str, Any]:
        """The settings that can explain a difference in the data fingerprint."""
        return {"components": self._format_component_names(FieldScope.DATA)} | self.select_settings(FieldScope.DATA)

    @property
    def protocol_settings(self) -> dict[str, Any]:
        """The resolved values that can explain a difference in the protocol fingerprint."""
        protocol = {"negatives_path": None} | self.metrics["test"]["protocol"]
        settings = {f"eval.{name}": value for name, value in protocol.items()}
        return {name: value for name, value in settings.items() if name in _FIELD_SCOPES}

    @property
    def comparison_key(self) -> ComparisonKey:
        protocol = self.metrics["test"]["protocol"]
        popular_negatives_seed = find_unfingerprinted_seed(self.settings, protocol)
        return ComparisonKey(self.metrics["data"]["fingerprint"], protocol["fingerprint"], popular_negatives_seed)

    @property
    def is_truncated(self) -> bool:
        """Whether training ended while validation was still improving, or diverged."""
        return 0 < self.metrics["epochs"] == self.metrics["best_epoch"] or bool(self.metrics.get("diverged"))

    @property
    def stored_metrics(self) -> dict[str, dict[str, bool]]:
        """`higher_is_better` and `is_default` of each metric whose values are columns of the rank table."""
        return self.metrics["metrics"]

    @cached_property
    def test_rank_table(self) -> pl.DataFrame:
        return self.run_directory.read_rank_table("test")

    @cached_property
    def test_baskets(self) -> pl.DataFrame:
        """The first row of each basket in the rank table."""
        return self.test_rank_table.unique("basket", keep="first", maintain_order=True)

    def compute_values(self, protocol: str, metric: str) -> Float[np.ndarray, " B"] | None:
        """Returns each test basket's value of `metric`, or None if the run has no value.

        A stored metric is NaN for the baskets outside its sample of users.
        """
        if is_rank_metric(metric):
            exceeds_lists = self.list_summary and int(metric.partition("@")[2]) > self.list_summary.max_length
            if protocol not in self.metrics["test"] or exceeds_lists:
                return None
            return BasketRanks.from_table(self.test_rank_table, protocol).compute_values(metric)
        if f"{protocol}/{metric}" not in self.test_rank_table.columns:
            return None
        values = self.test_baskets.get_column(f"{protocol}/{metric}").cast(pl.Float64).to_numpy()
        return None if np.isnan(values).all() else values

    def read_optional_json(self, name: str) -> Any:
        """Returns the content of a JSON file of the run, or None if there is no such file."""
        return self.run_directory.read_json(name) if self.run_directory.has_file(name) else None

    def _get_scope(self, name: str) -> FieldScope:
        if name.startswith("components."):
            return self.component_scopes[name.split(".")[1]]
        return _FIELD_SCOPES.get(name, FieldScope.MODEL)  # the default config has no `model.*` fields

    def _format_component_names(self, *scopes: FieldScope) -> str:
        return "+".join(name for name, scope in self.component_scopes.items() if scope in scopes) or "none"


def find_finished_runs(path: Path) -> Iterator[FinishedRun]:
    """Yields the run at `path`, or the runs at any depth below it, in order of their paths."""
    if (path / "config.json").exists():
        run_directory = RunDirectory.open(path)
        if run_directory.has_file("metrics.json"):
            yield FinishedRun.from_directory(run_directory)
        elif run_directory.is_update:
            logger.info(f"Skipped {path}, an update, which has no test split. Its scores are in its {UPDATE_FILE}.")
        else:
            logger.info(f"Skipped {path}, which has no test results.")
    elif path.is_dir():
        for child in list_directory(path):
            yield from find_finished_runs(child)
