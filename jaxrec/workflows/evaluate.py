"""Validation during training, the test, and evaluating a finished run again."""

import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxrec.common.components import Component, validate_components
from jaxrec.common.errors import JaxrecError, translate_system_errors
from jaxrec.common.fields import ConfigField, FieldScope, flatten_fields, iterate_fields
from jaxrec.common.hashing import compute_fingerprint
from jaxrec.common.logs import get_logger
from jaxrec.config.evaluation import (
    build_metrics,
    build_selection_metric,
    replace_unavailable_selection_metric,
    resolve_eval_config,
)
from jaxrec.config.models import build_model
from jaxrec.config.schema import Config, Overrides
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.dataset import Dataset
from jaxrec.data.indexing import IndexedInteractions
from jaxrec.data.readers.files import require_file
from jaxrec.datasets.downloads import compute_git_blob_id
from jaxrec.evaluation.example_blocks import BlockCache, get_shared_block_cache
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.evaluation.metric_set import MetricAtCutoff
from jaxrec.evaluation.metric_values import RankedExamples, TopKLists
from jaxrec.evaluation.metrics import Metric
from jaxrec.evaluation.ranking import rank_blocks, rank_by_counts, rank_targets
from jaxrec.evaluation.records import MetricDescription, MetricMeans, SplitResults
from jaxrec.evaluation.summary import (
    compute_cold_list_share,
    create_rank_table,
    summarize_features,
    summarize_metrics,
    summarize_split,
)
from jaxrec.evaluation.temporal_probes import TemporalProbes, probe_temporal_proximity
from jaxrec.evaluation.top_k_lists import compute_coverage, create_top_k_lists
from jaxrec.inference.predictor import Predictor
from jaxrec.models.base import Model, Params
from jaxrec.parallel.compilation_cache import enable_compilation_cache
from jaxrec.parallel.processes import is_primary_process, synchronize_processes
from jaxrec.reporting.data_statistics import describe_interactions
from jaxrec.reporting.results import Results, Timing
from jaxrec.storage.catalog_files import load_catalog
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import copy_config, load_config, load_selected_params
from jaxrec.workflows.catalogs import calibrate_cold_items
from jaxrec.workflows.datasets import load_run_dataset

logger = get_logger(__name__)

_MAX_DIRECTORY_NAME_BYTES = 200


@translate_system_errors()
def evaluate(
    workdir: str | Path,
    overrides: Overrides | None = None,
    model: Model | type[Model] | None = None,
    components: Sequence[Component] = (),
) -> Results:
    """Scores a run's selected checkpoint again.

    With other `eval.*` values or metrics than the run's, the results are written to `evaluations/` in the run
    directory. The run's own files are never changed.

    Args:
        workdir: The run directory.
        overrides: `eval.*` fields, a metric's fields, or the path of data that has moved.
        model: The class of a custom model.
        components: The run's custom splitter, and the custom metrics to compute. A metric of the run has the run's
            field values, and is skipped if it is not given. Other metrics are added.

    Raises:
        JaxrecError: If the run is unfinished, its data has changed, its splitter or model class is not given, or an
            override would change the trained model.
    """
    validate_components(components)
    enable_compilation_cache()
    run_directory = RunDirectory.open(workdir)
    run_directory.require_held_out_events()
    run_directory.read_completed_run_file("chosen.json")
    run_config = load_config(run_directory, model, components, required_kinds=("splitter",))
    added_metrics = _find_added_metrics(run_config, components)
    base_config = replace_unavailable_selection_metric(run_config.with_components(*added_metrics))
    config = base_config.override(overrides or {})
    changed_fields = _find_changed_fields(base_config, config)
    _log_skipped_metrics(run_directory, config)

    # `eval.tied_events` also determines the split, which must be the one that the run was trained with.
    dataset = load_run_dataset(replace(config, eval=run_config.eval), run_directory)
    run_directory.require_data_fingerprint(dataset.fingerprint)
    examples = create_examples(config, dataset, None if "eval.exclude_seen" in changed_fields else run_directory)
    evaluator = RunEvaluator(run_directory, config, dataset, load_catalog(run_directory), examples)

    evaluation_name = _format_evaluation_name(changed_fields, added_metrics)
    if not evaluation_name:
        return evaluator.evaluate_checkpoint(None)
    output_directory = run_directory / f"evaluations/{evaluation_name}"
    results = evaluator.evaluate_checkpoint(output_directory)
    _save_evaluation_config(run_directory, output_directory, changed_fields, added_metrics)
    logger.info(f"Wrote these results to {output_directory.path}.")
    return results


def _find_added_metrics(run_config: Config, components: Sequence[Component]) -> list[Metric]:
    """Returns the metrics among `components` that the run was not trained with."""
    run_classes = {type(component) for component in run_config.components}
    return [metric for metric in components if isinstance(metric, Metric) and type(metric) not in run_classes]


def _log_skipped_metrics(run_directory: RunDirectory, config: Config) -> None:
    available_names = {type(component).__name__ for component in config.components}
    for name, description in run_directory.read_config()["components"].items():
        if description["kind"] == Metric.kind and name not in available_names:
            logger.info(
                f"Skipping the run's metric {name}. To compute it, give the config file that defines it with --config, "
                "or an instance of it in components= in Python."
            )


def _find_changed_fields(base_config: Config, config: Config) -> dict[str, ConfigField]:
    """Returns the fields of `config` with another value than in `base_config`. Rejects those that affect training."""
    base_values = flatten_fields(base_config)
    changed_fields = {name: leaf for name, leaf in config.get_fields().items() if leaf.value != base_values[name]}
    for name, leaf in changed_fields.items():
        if leaf.scope not in (FieldScope.DATA, FieldScope.PROTOCOL) and leaf.section is not config.eval:
            raise JaxrecError(
                f"{name} is part of the trained model. evaluate takes eval.* fields, a metric's fields and data.path."
            )
    return changed_fields


def _format_evaluation_name(changed_fields: dict[str, ConfigField], added_metrics: Sequence[Metric]) -> str:
    """Returns a directory name such as `popular=True,seed=1`, which is empty if the evaluation is the run's own."""
    leaves = {
        leaf.name: leaf
        for metric in added_metrics
        for leaf in _list_component_fields(metric)
        if leaf.value != leaf.field.default
    }
    leaves |= {name: leaf for name, leaf in changed_fields.items() if leaf.scope != FieldScope.DATA}
    parts = [f"{name.partition('.')[2]}={_format_value(leaves[name])}" for name in sorted(leaves)]
    if added_metrics:
        parts.append("metrics=" + "+".join(sorted(metric.name for metric in added_metrics)))
    name = ",".join(parts)
    safe_name = re.sub(r"[/\\\0]", "-", name).encode()[:_MAX_DIRECTORY_NAME_BYTES].decode(errors="ignore")
    return name if safe_name == name else f"{safe_name}-{compute_fingerprint(name)[:8]}"


def _format_value(leaf: ConfigField) -> str:
    """Returns a field's value for a directory name. A file is identified by its stem and its content."""
    if leaf.is_path and leaf.value:
        path = Path(leaf.value).expanduser()
        require_file(path)
        return f"{path.stem}-{compute_git_blob_id(path)[:8]}"
    return str(leaf.value)


def _list_component_fields(component: Component) -> list[ConfigField]:
    return list(iterate_fields(component, f"components.{type(component).__name__}."))


def _save_evaluation_config(
    run_directory: RunDirectory,
    output_directory: RunDirectory,
    changed_fields: dict[str, ConfigField],
    added_metrics: Sequence[Metric],
) -> None:
    added_fields = [leaf for metric in added_metrics for leaf in _list_component_fields(metric)]
    overrides = {leaf.name: leaf.value for leaf in [*added_fields, *changed_fields.values()]}
    copy_config(run_directory, output_directory, overrides, added_metrics)


def create_examples(
    config: Config, dataset: Dataset, run_directory: RunDirectory | None
) -> dict[str, EvaluationExamples]:
    """Returns the examples of each held-out split. A value of `exclude_seen` in `run_directory` takes precedence."""
    eval_config = resolve_eval_config(config, dataset.metadata)
    if run_directory and run_directory.has_file("data.json"):
        eval_config = replace(eval_config, exclude_seen=run_directory.read_json("data.json")["exclude_seen"])
    examples = {split: EvaluationExamples(dataset, split, eval_config) for split in ("validation", "test")}
    for split_examples in examples.values():
        if split_examples.negatives_path:
            split_examples.describe_protocol()  # reads the file, so that an error in it is raised before training
    return examples


@dataclass
class RunEvaluator:
    """Scores one run's held-out splits.

    Raises:
        JaxrecError: On construction, if a custom metric or `train.selection_metric` is invalid.
    """

    run_directory: RunDirectory
    config: Config
    dataset: Dataset
    catalog: ItemCatalog
    examples: dict[str, EvaluationExamples]  # by split

    _selection_metric: MetricAtCutoff = field(init=False)
    _test_metrics: list[MetricAtCutoff] = field(init=False)
    _validation_metrics: list[MetricAtCutoff] = field(init=False)
    _validation_blocks: BlockCache | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.catalog = self.catalog.add_cold_items()
        self.examples = {split: examples.include_cold_items(self.catalog) for split, examples in self.examples.items()}
        self._selection_metric = build_selection_metric(self.config)
        self._test_metrics = build_metrics(self.config)
        # Top-K lists cost more than ranks, so validation computes them only for the selection metric.
        self._validation_metrics = [
            metric
            for metric in self._test_metrics
            if not metric.metric.needs_top_k or metric.key == self._selection_metric.key
        ]

    def describe_protocol_choices(self) -> dict[str, Any]:
        """Returns the entries of `data.json` that fix the run's protocol."""
        choices: dict[str, Any] = {"exclude_seen": self.examples["test"].exclude_seen}
        if any(examples.negatives_path for examples in self.examples.values()):
            choices["negatives"] = [
                examples.compute_fingerprint(includes_popular_negatives=False) for examples in self.examples.values()
            ]
        return choices

    def create_validation_function(self) -> Callable[[Params], dict[str, MetricMeans]]:
        """Returns a function from parameters to validation metrics, by protocol and metric key.

        The function takes device arrays in the layout of `ItemSharding`, and keeps no reference to them.
        """
        predictor = self._create_predictor(None)

        def validate(params: Params) -> dict[str, MetricMeans]:
            means = self._rank_validation_split(predictor.with_params(params)).compute_means(self._validation_metrics)
            key, protocol = self._selection_metric.key, self.config.train.select_by
            if key not in means[protocol]:
                raise JaxrecError(
                    f"train.selection_metric={key} is NaN for every validation example under train.select_by="
                    f"{protocol}, so it cannot select a checkpoint."
                )
            return means

        return validate

    def evaluate_checkpoint(self, output_directory: RunDirectory | None) -> Results:
        """Scores both held-out splits with the selected checkpoint, and writes the results to any directory given."""
        config, examples = self.config, self.examples["test"]
        history, selection = self.run_directory.read_json("history.json"), self.run_directory.read_json("chosen.json")
        params = load_selected_params(self.run_directory)
        if output_directory == self.run_directory:
            validation_examples = self.examples["validation"]
            self.catalog = calibrate_cold_items(self.run_directory, config, self.catalog, params, validation_examples)
        predictor = self._create_predictor(params)
        has_probes = bool(output_directory) and self.dataset.metadata.has_times and predictor.model.learns
        if not is_primary_process():
            output_directory = None
        results = Results(
            recipe=config.recipe,
            seed=config.seed,
            data=self.dataset.summarize() | {"label": config.label, "generated": config.data.is_generated},
            best_epoch=selection["epoch"],
            epochs=len(history),
            target_time=config.eval.target_time if self._uses_request_time else None,
            metrics=self._describe_stored_metrics(),
        )
        if selection.get("diverged"):
            results["diverged"] = True
        ranked = self._rank_validation_split(predictor)
        results["validation"] = _summarize_and_save(ranked, self._validation_metrics, output_directory)

        start_time = time.monotonic()
        ranks = rank_targets(predictor, examples, config.eval.target_time)
        ranking_seconds = time.monotonic() - start_time
        lists = create_top_k_lists(predictor, examples, self._test_metrics)
        ranked = RankedExamples(examples, ranks, self.catalog, lists)
        results["test"] = _summarize_and_save(ranked, self._test_metrics, output_directory)
        results["test"]["coverage"] = compute_coverage(lists, examples)
        if self.catalog.feature_table is not None:
            results["features"] = summarize_features(self.catalog)
            results["test"]["cold_list_share"] = compute_cold_list_share(lists, self.catalog)
        self._add_comparisons(results["test"], predictor)
        results["timing"] = _summarize_timing(history, ranking_seconds)
        results["timing"]["parallel_runs"] = selection.get("parallel_runs", 1)
        results["timing"]["item_shards"] = config.train.item_shards

        probes = probe_temporal_proximity(predictor, self.dataset.train) if has_probes else None
        if output_directory:
            self._write_report_inputs(output_directory, probes)
            output_directory.write_json("metrics.json", results)
        synchronize_processes("tested")
        return results

    @property
    def _uses_request_time(self) -> bool:
        return self.config.model.uses_request_time and self.dataset.metadata.has_times

    def _create_predictor(self, params: Params | None) -> Predictor:
        model = build_model(self.config, self.catalog)
        return Predictor(model, params, self.catalog, max_shard_count=self.config.train.item_shards)

    def _rank_validation_split(self, predictor: Predictor) -> RankedExamples:
        examples, metric = self.examples["validation"], self._selection_metric
        if self._validation_blocks is None:
            self._validation_blocks = get_shared_block_cache(predictor, examples)
        blocks = self._validation_blocks.iterate_blocks(predictor)
        k = metric.cutoff if metric.metric.needs_top_k else None
        ranks, item_indices = rank_blocks(predictor, examples, blocks, k)
        lists = None if item_indices is None else TopKLists(np.arange(len(item_indices)), item_indices)
        return RankedExamples(examples, ranks, self.catalog, lists)

    def _describe_stored_metrics(self) -> dict[str, MetricDescription]:
        return {
            metric.key: MetricDescription(higher_is_better=metric.metric.higher_is_better, is_default=metric.is_custom)
            for metric in self._test_metrics
            if metric.is_stored
        }

    def _add_comparisons(self, test_results: SplitResults, predictor: Predictor) -> None:
        """Adds the rank metrics of the popularity baseline, and of the model without the targets' timestamps."""
        examples, catalog, metrics = self.examples["test"], self.catalog, self._test_metrics
        if predictor.model.learns:
            ranks = rank_by_counts(catalog.popularity_counts, examples, catalog.tie_break_order)
            test_results["popularity"] = summarize_metrics(RankedExamples(examples, ranks, catalog), metrics)
        if self._uses_request_time and self.config.eval.target_time:
            ranks = rank_targets(predictor, examples, target_time=False)
            test_results["without_target_time"] = summarize_metrics(RankedExamples(examples, ranks, catalog), metrics)

    def _write_report_inputs(self, output_directory: RunDirectory, probes: TemporalProbes | None) -> None:
        dataset, metadata = self.dataset, self.dataset.metadata
        interactions = IndexedInteractions(dataset.user_ids, dataset.item_ids, dataset.events, dataset.basket_starts)
        data_statistics = describe_interactions(
            interactions, metadata.has_times, self.config.data, event_types=metadata.event_types
        )
        output_directory.write_json("audit.json", data_statistics | {"notes": metadata.notes})
        if probes:
            output_directory.write_json("probes.json", probes)


def _summarize_and_save(
    ranked: RankedExamples, metrics: Sequence[MetricAtCutoff], output_directory: RunDirectory | None
) -> SplitResults:
    examples = ranked.examples
    split_results = summarize_split(examples, ranked.ranks, ranked.catalog, metrics, ranked.lists)
    if output_directory:
        rank_table = create_rank_table(examples, ranked.ranks, ranked.catalog, metrics, ranked.lists)
        output_directory.write_table(f"ranks/{examples.split}.parquet", rank_table)
    return split_results


def _summarize_timing(history: list[dict[str, Any]], ranking_seconds: float) -> Timing:
    epoch_seconds = [epoch["epoch_s"] for epoch in history]
    validation_seconds = sum(epoch.get("validation_s", 0.0) for epoch in history)
    return Timing(
        epoch_s=statistics.median(epoch_seconds or [0.0]),
        train_s=sum(epoch_seconds) + validation_seconds,
        validation_s=validation_seconds,
        eval_s=ranking_seconds,
    )
