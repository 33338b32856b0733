"""Resolves the `data.*` fields, and those that affect the split."""

from jaxrec.config.schema import Config
from jaxrec.data.dataset import DatasetMetadata
from jaxrec.data.splitters import AutoSplitter, GivenSplitter, LeaveOneOutSplitter, Splitter, TimeSplitter


def create_splitter(config: Config) -> Splitter:
    """Returns the config's splitter component or, if it has none, the built-in splitter that `data.split` names."""
    if components := config.get_components(Splitter):
        return components[0]
    given = GivenSplitter(holds_out_baskets=config.eval.tied_events == "basket")
    time = TimeSplitter(validation_from=config.data.validation_from, test_from=config.data.test_from)
    leave_one_out = LeaveOneOutSplitter(holds_out_baskets=uses_basket_targets(config))
    auto = AutoSplitter(with_given_split=given, with_timestamps=time, without_timestamps=leave_one_out)
    return {"auto": auto, "column": given, "time": time, "leave_one_out": leave_one_out}[config.data.split]


def uses_basket_targets(config: Config, metadata: DatasetMetadata | None = None) -> bool:
    """Returns whether `eval.tied_events` resolves to `basket`.

    `auto` is `sequence` if the config names leave-one-out, has a custom splitter, or the data has a given split.

    Args:
        config: The run's config.
        metadata: The loaded dataset's metadata. Without it, a split column that the config does not name is unknown.
    """
    if config.eval.tied_events != "auto":
        return config.eval.tied_events == "basket"
    if config.get_components(Splitter) or config.data.split == "leave_one_out":
        return False
    if metadata is not None:
        return not metadata.is_given_split
    return not config.data.declares_given_split
