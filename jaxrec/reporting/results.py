"""A run's results: the content of `metrics.json`, which displays as tables in a terminal or a notebook."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict, overload

from rich.console import Group
from rich.table import Table
from rich.text import Text

from jaxrec.common.markup import escape_html, format_html_table
from jaxrec.evaluation.records import FeatureSummary, MetricDescription, MetricResults, SplitResults

Protocol = Literal["full", "sampled", "popular"]
PROTOCOLS: tuple[Protocol, ...] = ("full", "sampled", "popular")
_METRIC_TITLES = {"hr@10": "HR@10", "recall@10": "Recall@10", "ndcg@10": "NDCG@10"}


class DataSummary(TypedDict):
    """The dataset of a run, after filtering."""

    users: int
    items: int
    events: int
    fingerprint: str
    split: str
    label: str
    generated: bool


class Timing(TypedDict):
    """Durations in seconds."""

    epoch_s: float  # the median epoch, without validation
    train_s: float  # all epochs, with validation
    validation_s: float
    eval_s: float  # ranking the test split once
    parallel_runs: NotRequired[int]  # the number of runs that shared the training program, and so the durations
    item_shards: NotRequired[int]  # the number of devices that shared each item table


def has_multi_item_baskets(split_results: SplitResults) -> bool:
    """Returns whether any basket of a split has more than one target."""
    return split_results["baskets"] < split_results["targets"]


def format_protocol_title(protocol: str, negative_count: int) -> str:
    """Returns a protocol's title in tables, such as `100 negatives`."""
    titles = {
        "full": "full catalog",
        "sampled": f"{negative_count} negatives",
        "popular": f"{negative_count} popular negatives",
    }
    return titles[protocol]


def format_data_title(data: DataSummary) -> str:
    """Returns a dataset's title in tables."""
    return f"{data['label']} (generated data)" if data["generated"] else data["label"]


class Results(dict[str, Any]):
    """The content of `metrics.json`, as in `results["test"]["full"]["ndcg@10"]`. Each key has a declared type.

    The results of `jaxrec.score` have no `validation`, `timing` or `metrics`. `diverged` is present only if it is true,
    and `features` only if the model read an item table.
    """

    if TYPE_CHECKING:  # a TypedDict cannot have the display methods

        @overload  # type: ignore[no-overload-impl]
        def __getitem__(self, key: Literal["validation", "test"]) -> SplitResults: ...
        @overload
        def __getitem__(self, key: Literal["data"]) -> DataSummary: ...
        @overload
        def __getitem__(self, key: Literal["timing"]) -> Timing: ...
        @overload
        def __getitem__(self, key: Literal["metrics"]) -> dict[str, MetricDescription]: ...
        @overload
        def __getitem__(self, key: Literal["features"]) -> FeatureSummary: ...
        @overload
        def __getitem__(self, key: Literal["recipe"]) -> str: ...
        @overload
        def __getitem__(self, key: Literal["seed", "epochs", "best_epoch"]) -> int: ...
        @overload
        def __getitem__(self, key: Literal["target_time", "diverged"]) -> bool | None: ...
        @overload
        def __getitem__(self, key: str) -> Any: ...

    def __rich__(self) -> Group:
        tables = []
        for header, *rows in _create_tables(self):
            tables.append(table := Table(*header, box=None, pad_edge=False))
            for row in rows:
                table.add_row(*map(Text, row))
        return Group(Text(_format_title(self), "bold"), *tables, *map(Text, _iterate_notes(self)))

    def _repr_html_(self) -> str:
        tables = "".join(format_html_table(header, rows) for header, *rows in _create_tables(self))
        notes = "<br>".join(map(escape_html, _iterate_notes(self)))
        return f"<b>{escape_html(_format_title(self))}</b>{tables}<p>{notes}</p>"


def _format_title(results: Results) -> str:
    data_title, split_name = format_data_title(results["data"]), results["data"]["split"].replace("_", "-")
    return f"Test results on {data_title}: {results['test']['users']:,} users, {split_name} split"


def _create_tables(results: Results) -> list[list[list[str]]]:
    """Returns the rows of each table that has data. A table's first row is its header."""
    tables = list(_iterate_accuracy_rows(results)), list(_iterate_other_metric_rows(results))
    return [rows for rows in tables if len(rows) > 1]


def _iterate_accuracy_rows(results: Results) -> Iterator[list[str]]:
    test = results["test"]
    keys = ["hr@10", "recall@10", "ndcg@10"] if has_multi_item_baskets(test) else ["hr@10", "ndcg@10"]
    yield ["Protocol", "Model", *(title for key in keys for title in (_METRIC_TITLES[key], "95% interval"))]
    for protocol, title in _get_protocol_titles(test).items():
        for index, (label, metrics) in enumerate(_get_compared_results(results).items()):
            cells = [cell for key in keys for cell in _format_metric(metrics, protocol, key)]
            yield [title if index == 0 else "", label, *cells]


def _iterate_other_metric_rows(results: Results) -> Iterator[list[str]]:
    test, keys = results["test"], results.get("metrics", {})
    yield ["Protocol", "Metric", results["recipe"], "95% interval"]
    for protocol, title in _get_protocol_titles(test).items():
        for index, key in enumerate(key for key in keys if key in test[protocol]):
            yield [title if index == 0 else "", key, *_format_metric(test, protocol, key)]


def _get_protocol_titles(test: SplitResults) -> dict[Protocol, str]:
    negative_count = test["protocol"]["negatives"]
    return {protocol: format_protocol_title(protocol, negative_count) for protocol in PROTOCOLS if protocol in test}


def _get_compared_results(results: Results) -> dict[str, MetricResults]:
    """Returns the model's test metrics and those that are shown beside them, by row label."""
    test = results["test"]
    rows: dict[str, MetricResults] = {results["recipe"]: test}
    if "without_target_time" in test:
        rows["  without request timestamp"] = test["without_target_time"]
    if 0 < test["repeated_share"] < 1:
        rows["  new targets only"] = test["slices"]["target"]["new"]
    if test["tied_share"] is not None and 0 < test["tied_share"] < 1:
        rows["  untied targets only"] = test["slices"]["ties"]["untied"]
    if "features" in results and len(slices := test["slices"]["target training"]) > 1:
        rows |= {f"  {name} targets only": metrics for name, metrics in slices.items()}
    if "popularity" in test:
        rows["popularity baseline"] = test["popularity"]
    return rows


def _format_metric(metrics: MetricResults, protocol: Protocol, key: str) -> tuple[str, str]:
    """Returns the cells of a metric's mean and confidence interval. A null value is blank."""
    mean = metrics[protocol][key]
    if mean is None:
        return "", ""
    interval = metrics["intervals"][protocol][key]
    if interval is None:
        return f"{mean:.4f}", ""
    low, high = interval
    separator = " to " if low < 0 else "-"
    return f"{mean:.4f}", f"{low:.3f}{separator}{high:.3f}"


def _iterate_notes(results: Results) -> Iterator[str]:
    yield from _iterate_training_notes(results)
    yield from _iterate_protocol_notes(results)
    yield from _iterate_cold_item_notes(results)
    yield from _iterate_target_notes(results["test"])


def _iterate_training_notes(results: Results) -> Iterator[str]:
    if results["epochs"]:
        yield f"Tested the checkpoint of epoch {results['best_epoch']} of {results['epochs']}, selected on validation."
        if "diverged" in results:
            yield "Training stopped early because the loss became NaN or infinite."
        elif results["best_epoch"] == results["epochs"]:
            yield "The best epoch was the last, so the model may not have converged. Raise train.epochs to continue."
    if "validation" in results and (user_count := results["validation"]["protocol"]["sampled_from"]):
        yield f"Validation used a fixed sample of {results['validation']['users']:,} of {user_count:,} users."


def _iterate_protocol_notes(results: Results) -> Iterator[str]:
    test = results["test"]
    protocol = test["protocol"]
    treatment = "excluded from" if protocol["exclude_seen"] else "kept in"
    yield f"Seen items are {treatment} the full ranking. {test['repeated_share']:.1%} of targets are seen items."
    if protocol["targets"] == "each":
        yield "Each held-out event is a target, not only a user's last one (eval.targets=each)."
    if has_multi_item_baskets(test):
        yield (
            f"The targets are {test['baskets']:,} baskets of {test['targets'] / test['baskets']:.1f} items on "
            "average, each predicted from earlier baskets only (eval.tied_events=basket)."
        )
    if test["tied_share"]:
        yield (
            f"{test['tied_share']:.1%} of targets are tied: their history contains events of their own basket "
            "(eval.tied_events=sequence)."
        )
    if results["target_time"] is not None:
        source = "each target" if results["target_time"] else "the last event before each target"
        yield f"The request timestamp is that of {source} (eval.target_time)."
    if "negatives_path" in protocol and "sampled" in test:
        yield f"The test negatives are from {protocol['negatives_path']}."
    if "validation" in results and "negatives_path" in results["validation"]["protocol"]:
        yield f"The validation negatives are from {results['validation']['protocol']['negatives_path']}."


def _iterate_cold_item_notes(results: Results) -> Iterator[str]:
    test = results["test"]
    if "features" not in results:
        if test["cold_share"]:
            yield f"{test['cold_share']:.1%} of targets are items with no training event, and count as misses."
        return
    features = results["features"]
    yield f"The model read {', '.join(features['inputs'])} from the item columns {', '.join(features['columns'])}."
    cold_target_count = test["slices"]["target training"].get("cold", {"targets": 0})["targets"]
    if features["cold_items"] or cold_target_count:
        yield (
            f"{cold_target_count / test['targets']:.1%} of targets are cold: they have no training event. The full "
            f"ranking has {features['cold_items']:,} cold items, which fill {test['cold_list_share']:.1%} of the "
            "top-10 lists. A cold target that the item table lacks is a miss."
        )
    if features["cold_offset"]:
        yield f"The scores of cold items have an offset of {features['cold_offset']:+.2f}, fitted on validation."


def _iterate_target_notes(test: SplitResults) -> Iterator[str]:
    if test["users_left_out"]:
        yield f"{test['users_left_out']:,} users of the test split have no earlier event, and are excluded."
    if test["targets_left_out"] is not None and test["targets_left_out"] > test["users_left_out"]:
        yield f"In total, {test['targets_left_out']:,} targets have no earlier event, and are excluded."
    for protocol, target_count in test["short_of_negatives"].items():
        if target_count:
            title = format_protocol_title(protocol, test["protocol"]["negatives"])
            yield f"{target_count:,} targets have fewer than {title}, and use all that are available."
    if "coverage" in test:
        user_count, coverage = test["coverage"]["users"], test["coverage"]["full"]["coverage@10"]
        yield f"The top-10 lists of {user_count:,} users cover {coverage:.1%} of the catalog."
        if user_count < test["users"]:
            yield f"Coverage and the metrics on lists use a fixed sample of {user_count:,} of {test['users']:,} users."
