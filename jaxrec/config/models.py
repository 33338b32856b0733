"""Builds a run's item catalog and model from its config."""

from dataclasses import replace

from jaxrec.common.errors import JaxrecError
from jaxrec.config.data import uses_basket_targets
from jaxrec.config.schema import Config
from jaxrec.config.training_components import build_task
from jaxrec.data.baskets import mark_basket_starts
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.dataset import MAX_REPEAT_FRACTION, Dataset
from jaxrec.data.event_types import EventTypes, validate_type_names
from jaxrec.data.time_encoding import TimeEncoder
from jaxrec.models.base import DatasetDimensions, Model
from jaxrec.objectives.tasks import Task

_MIN_MEAN_BASKET_SIZE = 3  # from this size, at least two thirds of next-event labels would be within a basket


def build_catalog(config: Config, dataset: Dataset) -> ItemCatalog:
    """Returns the catalog of `dataset`'s training split, whose calendar has the days that the model reads."""
    task = build_task(config)
    has_baskets = _trains_on_baskets(config, dataset)
    inputs = task.select_inputs(replace(dataset.train, basket_numbers=None))[0].truncate_to_last(config.data.max_len)
    reads_all_events = has_baskets or config.train.windows == "all" or not task.supports_windows
    if reads_all_events or config.model.reads_seconds or not inputs.lengths.any():
        inputs = dataset.train
    time_encoder = TimeEncoder.fit(inputs, config.data.time_unit)
    catalog = ItemCatalog.from_dataset(dataset, time_encoder, config.data.popularity_half_life)
    has_repurchases = has_baskets and dataset.repeat_fraction > MAX_REPEAT_FRACTION
    event_types = _resolve_history_types(config, catalog.event_types)
    return replace(catalog, event_types=event_types, has_baskets=has_baskets, has_repurchases=has_repurchases)


def _trains_on_baskets(config: Config, dataset: Dataset) -> bool:
    """Returns whether the targets are baskets, and `train.next_basket` applies. It never does to a custom task."""
    next_basket = config.train.next_basket
    if next_basket is False or config.get_components(Task) or not uses_basket_targets(config, dataset.metadata):
        return False
    is_start = mark_basket_starts(dataset.train)
    if is_start.all():
        return False
    has_large_baskets = len(is_start) >= _MIN_MEAN_BASKET_SIZE * int(is_start.sum())
    return next_basket or has_large_baskets or dataset.repeat_fraction > MAX_REPEAT_FRACTION


def _resolve_history_types(config: Config, event_types: EventTypes | None) -> EventTypes | None:
    names = () if event_types is None else event_types.names
    history_names = validate_type_names(config.data.history_event_types, names, "data.history_event_types")
    if event_types is None:
        return None
    if not config.model.learns and config.model.event_weighting is not None:  # only target events are repeated
        history_names = history_names or event_types.target_names
    elif not config.model.learns:  # a baseline would count a removal as interest
        history_names = history_names or tuple(name for name in names if name not in event_types.negative_names)
    elif history_names and not set(history_names) >= set(event_types.target_names):
        raise JaxrecError(
            f"data.history_event_types must include the target types, {list(event_types.target_names)}, because "
            f"{config.recipe} trains on one sequence of inputs and labels."
        )
    return replace(event_types, history_names=history_names or names)


def build_model(config: Config, catalog: ItemCatalog) -> Model:
    """Returns `config.model` with the dimensions of `catalog`."""
    return config.model.clone(sizes=DatasetDimensions.from_catalog(catalog, config.data.max_len))
