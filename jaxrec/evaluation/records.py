"""The types of the evaluation records in `metrics.json`. Field names are stored keys."""

from typing import NotRequired, TypedDict

# By metric key, such as `ndcg@10`. A stored mean is null if no example has a value: for a custom metric that returns
# only NaN, or for a cutoff beyond the length of another tool's lists.
MetricMeans = dict[str, float]
MetricIntervals = dict[str, list[float] | None]  # the bounds of the 95% confidence interval, by metric key


class ProtocolSettings(TypedDict):
    """Everything besides the data that two runs must share for their metrics to be comparable."""

    seed: int
    negatives: int
    exclude_seen: bool
    targets: str
    tied_events: str
    sampled_from: int | None  # the number of eligible users, if only a sample of them is evaluated
    negatives_path: NotRequired[str]  # the file name of supplied negatives
    fingerprint: str


class MetricResults(TypedDict):
    """Means and confidence intervals, by protocol."""

    full: MetricMeans
    sampled: NotRequired[MetricMeans]
    popular: NotRequired[MetricMeans]
    intervals: dict[str, MetricIntervals]


class SliceResults(MetricResults):
    """The metrics of a subset of the targets."""

    targets: int


class CoverageResults(TypedDict):
    """The fraction of the catalog that is in at least one top-10 list."""

    users: int  # the number of users with a list, for coverage and for every metric on lists
    full: MetricMeans


class SplitResults(MetricResults):
    """The results of the validation or the test split."""

    users: int
    targets: int
    baskets: int
    users_left_out: int  # users with held-out events but no target, because none has a history
    targets_left_out: int | None  # targets that have no history; None for a run from before it was counted
    cold_share: float
    repeated_share: float
    tied_share: float | None  # None for a run from before it was measured
    short_of_negatives: dict[str, int]  # by protocol, the number of targets with fewer negatives than the others
    protocol: ProtocolSettings
    slices: dict[str, dict[str, SliceResults]]  # by attribute, such as `history length`, and then by value
    coverage: NotRequired[CoverageResults]  # this and the following are only in the test split
    cold_list_share: NotRequired[float]  # with an item table, the fraction of top-10 entries with no training event
    popularity: NotRequired[MetricResults]  # the popularity baseline, for a model that learns
    without_target_time: NotRequired[MetricResults]  # for a model that uses the request time


class FeatureSummary(TypedDict):
    """What a model read from an item table."""

    fingerprint: str
    columns: dict[str, str]  # the role of each column that was read, by name
    inputs: list[str]  # the kinds of feature that those columns gave, as in `data.item_inputs`
    cold_items: int  # the number of ranked items with no training event
    cold_offset: float
    weight: float  # the resolved `model.feature_weight`


class MetricDescription(TypedDict):
    """A metric whose values are stored as columns of the rank table."""

    higher_is_better: bool
    is_default: bool  # whether a report shows it without being asked
