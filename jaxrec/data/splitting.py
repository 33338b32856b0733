"""Converts interactions to a dataset: filters and orders them, applies a splitter, and validates its result."""

from dataclasses import asdict

import numpy as np

from jaxrec.common.errors import JaxrecError
from jaxrec.data.dataset import SPLITS, Dataset, DatasetMetadata
from jaxrec.data.filters import filter_interactions
from jaxrec.data.indexing import IndexedInteractions, PairOrder
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.split_overlap import measure_split_overlap
from jaxrec.data.splitters import (
    SplitAssignment,
    Splitter,
    UserSequences,
)


def create_dataset(interactions: Interactions, config: DataConfig, splitter: Splitter) -> Dataset:
    """Filters, orders and splits interactions. See `split_interactions`."""
    return split_interactions(filter_interactions(interactions, config), config, splitter)


def split_interactions(interactions: Interactions, config: DataConfig, splitter: Splitter) -> Dataset:
    """Orders and splits filtered interactions.

    Args:
        interactions: The filtered events.
        config: Supplies `ties` and `seed`.
        splitter: Assigns the events to splits.

    Raises:
        JaxrecError: If the data cannot be split, or the splitter's result is invalid.
    """
    indexed = IndexedInteractions.from_interactions(interactions)
    for role, ids in ("user", indexed.user_ids), ("item", indexed.item_ids):
        if len(ids) == 1:
            raise JaxrecError(f"The log has only one {role}, {ids[0]!r}. Is data.{role}_column the right column?")
    is_given_split = indexed.given_splits is not None
    if is_given_split and not splitter.reads_given_split:
        raise JaxrecError(
            f"The data has a given split, but the config selects {type(splitter).__name__}. To use the given split, "
            "set data.split=column and use no custom splitter. To ignore it, set data.split_column to an empty "
            "string, and unset data.validation_path and data.test_path."
        )

    has_sort_columns = bool(interactions.sort_columns)
    shuffles_ties, order_notes = _resolve_event_order(indexed, config, has_sort_columns)
    if shuffles_ties:
        indexed = indexed.shuffle_ties(config.seed)

    sequences = _create_splitter_input(indexed, interactions.has_times)
    assignment = splitter.split_events(sequences)
    _validate_assignment(assignment, sequences, type(splitter).__name__)
    overlap = measure_split_overlap(interactions) if is_given_split else None
    overlap_notes = overlap.describe(has_sort_columns) if overlap else []

    metadata = DatasetMetadata(
        items=len(indexed.item_ids),
        split=assignment.name or type(splitter).__name__,
        has_times=interactions.has_times,
        ties_shuffled=shuffles_ties,
        notes=(*interactions.notes, *order_notes, *assignment.notes, *overlap_notes),
        has_order=interactions.has_order,
        has_training_catalog=bool(assignment.has_training_catalog),
        requires_earlier_basket=bool(assignment.requires_earlier_basket),
        has_multi_event_periods=bool(assignment.has_multi_event_periods),
        refits_by_default=bool(assignment.refits_by_default),
        is_given_split=is_given_split,
        split_overlap=asdict(overlap) if overlap else {},
        event_types=interactions.event_types,
    )
    split_lengths = assignment.compute_split_lengths(sequences)
    dataset = Dataset(
        indexed.user_ids, indexed.item_ids, indexed.sequences, split_lengths, metadata, indexed.basket_starts
    )
    return _restrict_catalog_to_training(dataset) if metadata.has_training_catalog else dataset


def _resolve_event_order(
    indexed: IndexedInteractions, config: DataConfig, has_sort_columns: bool
) -> tuple[bool, list[str]]:
    """Returns whether to shuffle tied events, and notes. A given split is reordered only on request."""
    is_given_split = indexed.given_splits is not None
    if config.ties == "keep":
        return False, []
    if not has_sort_columns:
        if not (order := indexed.measure_history_order()).is_sorted_by_id:
            return False, []
        finding = (
            f"The log has no timestamps, and {describe_id_order(order)}, so its rows are sorted by item id and not by "
            "time. A model would learn that order."
        )
        if is_given_split:
            return False, [f"{finding} The given split is used in that order."]
        raise JaxrecError(
            f"{finding} Set data.time_column or data.order_column, or export the rows in time order. If this is the "
            "true order, set data.ties=keep."
        )
    if config.ties == "shuffle":
        return True, []
    if not (order := indexed.measure_tie_order()).follows_ids:
        return False, []
    finding = (
        f"{order.ascending_fraction:.0%} of {order.pair_count:,} tied pairs are in ascending order of item id, "
        "which a model would learn."
    )
    if is_given_split:
        return False, [f"{finding} The given order is kept. data.ties=shuffle shuffles them within each split."]
    return True, [f"Shuffled tied events: {finding} data.ties=keep leaves them."]


def describe_id_order(order: PairOrder) -> str:
    """Returns a clause that gives the dominant direction of `order` and its fraction."""
    direction = "ascend" if order.ascending_fraction >= 0.5 else "descend"
    fraction = max(order.ascending_fraction, 1 - order.ascending_fraction)
    return f"{fraction:.1%} of {order.pair_count:,} consecutive pairs of a user's items {direction} by id"


def _create_splitter_input(indexed: IndexedInteractions, has_timestamps: bool) -> UserSequences:
    sequences = indexed.sequences
    return UserSequences(
        item_indices=_create_read_only_view(sequences.item_indices),
        timestamps_us=_create_read_only_view(sequences.timestamps_us),
        start_offsets=_create_read_only_view(sequences.start_offsets),
        end_offsets=_create_read_only_view(sequences.end_offsets),
        columns={name: _create_read_only_view(values) for name, values in sequences.columns.items()},
        user_ids=indexed.user_ids.clone(),
        basket_starts=_create_read_only_view(indexed.basket_starts),
        has_timestamps=has_timestamps,
        given_splits=indexed.given_splits,
    )


def _create_read_only_view(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _validate_assignment(assignment: SplitAssignment, sequences: UserSequences, splitter_name: str) -> None:
    method = f"{splitter_name}.split_events"
    if not isinstance(assignment, SplitAssignment):
        raise JaxrecError(f"{method} must return a jaxrec.SplitAssignment, but returned {type(assignment).__name__}.")
    if isinstance(assignment.notes, str):
        raise JaxrecError(f"{method} returned notes that are a string. Pass a tuple of strings.")
    event_splits, expected_shape = np.asarray(assignment.event_splits), sequences.item_indices.shape
    if event_splits.shape != expected_shape or event_splits.dtype.kind not in "iu":
        raise JaxrecError(
            f"{method} must return event_splits with one integer for each event, of shape {expected_shape}, but "
            f"returned {event_splits.dtype} of shape {event_splits.shape}."
        )
    if len(invalid_values := event_splits[(event_splits < 0) | (event_splits >= len(SPLITS))]):
        raise JaxrecError(
            f"{method} returned the value {invalid_values[0]} in event_splits. The values are SplitAssignment.TRAIN "
            "(0), VALIDATION (1) and TEST (2)."
        )

    is_out_of_order = event_splits[1:] < event_splits[:-1]
    is_out_of_order[sequences.end_offsets[:-1] - 1] = False  # these pairs span two users
    if is_out_of_order.any():
        event_index = int(is_out_of_order.argmax())
        user_id = sequences.user_ids[int(np.searchsorted(sequences.end_offsets, event_index, side="right"))]
        raise JaxrecError(
            f"{method} assigned a {SPLITS[event_splits[event_index + 1]]} event after a "
            f"{SPLITS[event_splits[event_index]]} event of user {user_id!r}. Each user's events must be train, then "
            "validation, then test, so that no history contains a later split."
        )
    for split_index, split in enumerate(SPLITS):
        if not (event_splits == split_index).any():
            raise JaxrecError(f"{method} assigned no event to the {split} split. Every split needs at least one.")
        if sequences.is_target is not None and not sequences.is_target[event_splits == split_index].any():
            raise JaxrecError(
                f"The {split} split has no event of a target type. Change data.target_event_types, or the split."
            )


def _restrict_catalog_to_training(dataset: Dataset) -> Dataset:
    """Moves the items that have no training event after the catalog. Both groups remain in hash order."""
    is_cold = dataset.train.count_events_by_item(dataset.item_count)[1:] == 0
    return dataset.reorder_items(np.argsort(is_cold, kind="stable"), int((~is_cold).sum()))
