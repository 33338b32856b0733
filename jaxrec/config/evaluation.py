"""Resolves the `eval.*` fields, the metrics, and `train.selection_metric`."""

from dataclasses import replace
from typing import Literal

from jaxrec.common.errors import JaxrecError
from jaxrec.config.data import uses_basket_targets
from jaxrec.config.schema import Config
from jaxrec.config.training import TrainConfig
from jaxrec.data.dataset import DatasetMetadata
from jaxrec.data.splitters import Splitter
from jaxrec.evaluation.metric_set import MetricAtCutoff, find_metric, list_metrics
from jaxrec.evaluation.metrics import Metric
from jaxrec.evaluation.options import EvalConfig


def resolve_eval_config(config: Config, metadata: DatasetMetadata) -> EvalConfig:
    """Returns `config.eval` with the `auto` values of `tied_events` and `targets` resolved for a dataset."""
    targets = config.eval.targets
    if targets == "auto":
        # A given split or a custom splitter holds out exactly the events that its author means to evaluate.
        has_explicit_split = metadata.is_given_split or bool(config.get_components(Splitter))
        targets = "each" if has_explicit_split else "last"
    tied_events: Literal["basket", "sequence"] = "basket" if uses_basket_targets(config, metadata) else "sequence"
    return replace(config.eval, targets=targets, tied_events=tied_events)


def build_selection_metric(config: Config) -> MetricAtCutoff:
    """Returns the metric that `train.selection_metric` names.

    Raises:
        JaxrecError: If there is no such metric, or it is not defined under the protocol `train.select_by`.
    """
    key, metrics = config.train.selection_metric, list_metrics(config.get_components(Metric))
    selection_metric = find_metric(metrics, key)
    if selection_metric is None:
        names = ", ".join(dict.fromkeys(candidate.metric.name for candidate in metrics))
        raise JaxrecError(
            f"train.selection_metric can't be {key!r}. Give NAME@K, such as ndcg@10, where NAME is one of {names}. "
            "Config.with_components adds a custom metric."
        )
    if selection_metric.metric.needs_top_k and config.train.select_by != "full":
        raise JaxrecError(
            f"train.selection_metric={key} is computed on top-K lists of the full catalog, but train.select_by is "
            f"{config.train.select_by}. Set train.select_by=full."
        )
    return selection_metric


def replace_unavailable_selection_metric(config: Config) -> Config:
    """Returns the config of a finished run, with the default `train.selection_metric` if it lacks the run's metric.

    The checkpoint is already selected, so no other metric depends on the selection metric.
    """
    if find_metric(list_metrics(config.get_components(Metric)), config.train.selection_metric):
        return config
    return config.override({"train.selection_metric": TrainConfig.selection_metric})


def is_higher_better(config: Config) -> bool:
    """Returns whether a higher value of `train.selection_metric` is better. Raises as `build_selection_metric`."""
    return build_selection_metric(config).metric.higher_is_better


def build_metrics(config: Config) -> list[MetricAtCutoff]:
    """Returns the built-in and custom metrics, and the selection metric if it has another cutoff than theirs."""
    metrics = [*list_metrics(config.get_components(Metric)), build_selection_metric(config)]
    return list({metric.key: metric for metric in metrics}.values())
