"""The named datasets. Each is a source with standard options, and a config of the TFDS builder."""

from dataclasses import dataclass, replace
from typing import Literal

from jaxrec.data.options import DataConfig
from jaxrec.data.splitters import AutoSplitter, LeaveOneOutSplitter, Splitter
from jaxrec.datasets import citations
from jaxrec.datasets.builds import get_dataset_options
from jaxrec.datasets.citations import Credit
from jaxrec.datasets.sources import SOURCES, find_amazon_source


@dataclass(frozen=True)
class NamedDataset:
    """The dataset that `tfds.data_source("jaxrec/NAME")` returns."""

    name: str
    description: str
    data_config: DataConfig
    splitter: Splitter
    credit: Credit


def _create_paper_dataset(name: str, max_len: int = DataConfig.max_len) -> NamedDataset:
    data_config = DataConfig(
        source=name,
        split="leave_one_out",
        ties="keep",
        duplicates="keep",
        null_values=(),
        time_outliers="keep",
        max_len=max_len,
    )
    description = f"The authors' preprocessed {SOURCES[name].relative_path}, as released, with a leave-one-out split."
    return NamedDataset(name, description, data_config, LeaveOneOutSplitter(), SOURCES[name].credit)


_PAPER_DATASETS = {
    name: _create_paper_dataset(name)
    for name in ("beauty", "video", "book", "steam", "sasrec_games", "sasrec_beauty", "sasrec_steam")
} | {"sasrec_ml1m": _create_paper_dataset("sasrec_ml1m", max_len=200)}


def _create_rebuilt_dataset(
    paper_name: str,
    source: str,
    min_count_form: Literal["once", "items_then_users"],
    min_user_events: int = 5,
    min_item_events: int = 5,
    years: range | None = None,
    repeats: Literal["keep", "drop"] = "keep",
) -> NamedDataset:
    paper_dataset = _PAPER_DATASETS[paper_name]
    data_config = replace(
        paper_dataset.data_config,
        source=source,
        min_count_form=min_count_form,
        min_user_events=min_user_events,
        min_item_events=min_item_events,
        since=str(years.start) if years else None,
        before=str(years.stop) if years else None,
        repeats=repeats,
    )
    description = f"{paper_name}, rebuilt from {source} with its paper's filters, with a leave-one-out split."
    return replace(paper_dataset, name=f"{paper_name}_raw", description=description, data_config=data_config)


def _create_unfiltered_dataset(name: str, credit: Credit) -> NamedDataset:
    description = f"{name} with the default data options: no minimum counts, and a time split."
    return NamedDataset(name, description, DataConfig(source=name), AutoSplitter(), credit)


_DATASETS = [
    NamedDataset(
        name="demo",
        description="Generated data, with a leave-one-out split.",
        data_config=DataConfig(source="demo", split="leave_one_out", max_len=32),
        splitter=LeaveOneOutSplitter(),
        credit=citations.GENERATED,
    ),
    *_PAPER_DATASETS.values(),
    _create_rebuilt_dataset("beauty", "amazon2014_5core_Beauty", "items_then_users", years=range(2011, 2015)),
    _create_rebuilt_dataset("video", "amazon2014_5core_Video_Games", "items_then_users", years=range(2011, 2015)),
    _create_rebuilt_dataset(
        "book",
        "amazon2014_5core_Books",
        "items_then_users",
        min_user_events=30,
        min_item_events=20,
        years=range(2011, 2014),
    ),
    _create_rebuilt_dataset("steam", "steam_reviews", "items_then_users", min_user_events=10, years=range(2014, 2017)),
    _create_rebuilt_dataset("sasrec_games", "amazon2014_Video_Games", "once"),
    _create_rebuilt_dataset("sasrec_beauty", "amazon2014_Beauty", "once"),
    _create_rebuilt_dataset("sasrec_steam", "steam_reviews", "once", repeats="drop"),
    _create_rebuilt_dataset("sasrec_ml1m", "movielens_1m", "once"),
    *(
        _create_unfiltered_dataset(name, SOURCES[name].credit)
        for name in ("steam_reviews", "movielens_100k", "movielens_1m", "movielens_20m")
    ),
]
NAMED_DATASETS = {dataset.name: dataset for dataset in _DATASETS}


def find_named_dataset(name: str) -> NamedDataset | None:
    """Returns an entry of `NAMED_DATASETS` or an Amazon category, or None if there is no such dataset."""
    if source := find_amazon_source(name):
        return _create_unfiltered_dataset(name, source.credit)
    return NAMED_DATASETS.get(name)


def match_named_dataset(config: DataConfig, splitter: Splitter) -> NamedDataset | None:
    """Returns the named dataset that has the same events and split, or None. `config.max_len` is not compared."""
    if config.path is not None or config.validation_path or config.test_path:
        return None
    options = get_dataset_options(config)
    for dataset in find_named_dataset(config.source), *NAMED_DATASETS.values():
        if dataset and dataset.splitter == splitter and get_dataset_options(dataset.data_config) == options:
            return dataset
    return None
