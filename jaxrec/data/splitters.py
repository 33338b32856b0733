"""The splitter interface, and the built-in splitters."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from jaxrec.common.components import Component
from jaxrec.common.errors import JaxrecError
from jaxrec.common.fields import FieldScope
from jaxrec.data.interactions import format_iso_timestamp
from jaxrec.data.readers.timestamps import parse_time
from jaxrec.data.sequences import EventSequences


@dataclass(frozen=True, kw_only=True)
class UserSequences(EventSequences):
    """The input of a splitter: one contiguous sequence for each user, which together contain every event."""

    user_ids: pl.Series  # one for each sequence
    basket_starts: Bool[np.ndarray, " E"]  # True at the first event of each basket
    has_timestamps: bool
    given_splits: Int[np.ndarray, " E"] | None = None  # the split that the input files assign to each event

    def __getitem__(self, selection: slice | np.ndarray) -> Self:
        user_ids = self.user_ids.gather(np.arange(len(self))[selection])
        return replace(super().__getitem__(selection), user_ids=user_ids)


@dataclass(frozen=True)
class SplitAssignment:
    """The split of each event, and how that split is evaluated.

    Attributes:
        event_splits: `TRAIN`, `VALIDATION` or `TEST` for each event. A user's events must be in that order.
        has_training_catalog: Whether the catalog is only the items that have a training event. Any other target is
            then a miss.
        requires_earlier_basket: Whether events in a user's first basket are excluded from the targets.
        has_multi_event_periods: Whether `eval.targets` selects among a user's held-out events. Otherwise the target is
            always the last one.
        refits_by_default: The default of `train.refit`.
        notes: Messages that the run logs and stores.
        name: The `split` of `data.json`. Defaults to the splitter's class name.
    """

    TRAIN: ClassVar[int] = 0
    VALIDATION: ClassVar[int] = 1
    TEST: ClassVar[int] = 2

    event_splits: Int[np.ndarray, " E"]
    has_training_catalog: bool = False
    requires_earlier_basket: bool = False
    has_multi_event_periods: bool = True
    refits_by_default: bool = False
    notes: tuple[str, ...] = ()
    name: str | None = None

    def compute_split_lengths(self, sequences: EventSequences) -> Int[np.ndarray, "3 U"]:
        """Returns the number of events in each split of each of the contiguous `sequences`."""
        keys = np.asarray(self.event_splits, np.int64) * len(sequences)
        keys += np.repeat(np.arange(len(sequences)), sequences.lengths)
        return np.bincount(keys, minlength=3 * len(sequences)).reshape(3, -1)


@dataclass(frozen=True)
class Splitter(Component):
    """Assigns each event to training, validation or the test. It replaces `data.split`."""

    kind: ClassVar[str] = "splitter"
    scope: ClassVar[FieldScope] = FieldScope.DATA
    is_exclusive: ClassVar[bool] = True
    reads_given_split: ClassVar[bool] = False  # otherwise, data that has a given split is rejected

    def split_events(self, sequences: UserSequences) -> SplitAssignment:
        """Returns the split of each event.

        The result must be deterministic, because resuming and `evaluate` split the data again.

        Args:
            sequences: The filtered and ordered events, as read-only `EventSequences` that also have `user_ids`,
                `basket_starts` and `has_timestamps`.
        """
        raise JaxrecError(f"{type(self).__name__} must implement split_events(self, sequences).")


def is_built_in(splitter: Splitter) -> bool:
    """Returns whether the fields of `splitter` and jaxrec's version determine its result."""
    return type(splitter).__module__ == __name__


@dataclass(frozen=True)
class LeaveOneOutSplitter(Splitter):
    """Tests each user's last target event and validates on the one before, if some event precedes both."""

    holds_out_baskets: bool = False  # whether the unit is a basket instead of an event

    def split_events(self, sequences: UserSequences) -> SplitAssignment:
        lengths = compute_leave_one_out_lengths(sequences, sequences.basket_starts if self.holds_out_baskets else None)
        event_splits = np.repeat(np.tile(np.arange(3, dtype=np.int8), len(sequences)), lengths.T.ravel())
        return SplitAssignment(event_splits, has_multi_event_periods=False, name="leave_one_out")


def compute_leave_one_out_lengths(
    sequences: EventSequences, basket_starts: Bool[np.ndarray, " E"] | None = None
) -> Int[np.ndarray, "3 U"]:
    """Returns split lengths that hold out each user's last two target events or, with `basket_starts`, their baskets.

    Each held-out split starts at its target, and includes the events of other types that follow it.
    """
    unit_offsets = _find_target_units(sequences, basket_starts)
    test_offsets = find_preceding_offsets(unit_offsets, sequences.end_offsets)
    validation_offsets = find_preceding_offsets(unit_offsets, test_offsets)
    is_held_out = validation_offsets > sequences.start_offsets
    if not is_held_out.any():
        if sequences.is_target is not None:
            raise JaxrecError(
                "No user has two events of data.target_event_types after an earlier event, which leave-one-out needs."
            )
        unit = "events" if len(unit_offsets) == len(sequences.item_indices) else "baskets"
        raise JaxrecError(f"No user has the 3 {unit} that leave-one-out needs. Is data.user_column the right column?")
    split_offsets = np.where(is_held_out, [validation_offsets, test_offsets], sequences.end_offsets)
    return np.diff([sequences.start_offsets, *split_offsets, sequences.end_offsets], axis=0)


def find_preceding_offsets(offsets: Int[np.ndarray, " N"], limits: Int[np.ndarray, " U"]) -> Int[np.ndarray, " U"]:
    """Returns the largest of the ascending `offsets` below each of `limits`, or -1 if there is none."""
    return np.append(offsets, -1)[np.searchsorted(offsets, limits) - 1]


def _find_target_units(
    sequences: EventSequences, basket_starts: Bool[np.ndarray, " E"] | None
) -> Int[np.ndarray, " N"]:
    """Returns the offset of each target event or, with `basket_starts`, of each basket that has one."""
    offsets = np.arange(len(sequences.item_indices)) if basket_starts is None else np.flatnonzero(basket_starts)
    return offsets if sequences.is_target is None else offsets[np.logical_or.reduceat(sequences.is_target, offsets)]


@dataclass(frozen=True)
class TimeSplitter(Splitter):
    """Splits all users at two cutoffs, each of which is a quantile of the timestamps or an ISO date."""

    validation_from: str = "0.8"
    test_from: str = "0.9"

    def split_events(self, sequences: UserSequences) -> SplitAssignment:
        if not sequences.has_timestamps:
            raise JaxrecError("data.split is time, but this data has no times. Use leave_one_out.")
        return self.split_timestamps(sequences.timestamps_us)

    def split_timestamps(self, timestamps_us: Int[np.ndarray, " E"]) -> SplitAssignment:
        """Assigns each timestamp to its period.

        Raises:
            JaxrecError: If a cutoff is invalid, or a period has no events.
        """
        validation_start, test_start = self.resolve_cutoffs(timestamps_us)
        event_splits = (timestamps_us >= validation_start).astype(np.int8) + (timestamps_us >= test_start)
        cutoffs = (
            f"validation from {format_iso_timestamp(validation_start)} and test from {format_iso_timestamp(test_start)}"
        )
        if not np.bincount(event_splits, minlength=3).all():
            raise JaxrecError(
                f"A time split with {cutoffs} leaves a period with no events. "
                "Move data.validation_from or data.test_from, or set data.split=leave_one_out."
            )
        return SplitAssignment(
            event_splits,
            has_training_catalog=True,
            requires_earlier_basket=True,
            refits_by_default=True,
            notes=(f"Split by time, with {cutoffs}.",),
            name="time",
        )

    def resolve_cutoffs(self, timestamps_us: Int[np.ndarray, " E"]) -> tuple[int, int]:
        """Returns the timestamps at which validation and the test begin.

        Raises:
            JaxrecError: If a cutoff is neither a quantile nor a date, or validation would begin after the test.
        """
        validation_start = _resolve_cutoff(timestamps_us, self.validation_from, "data.validation_from")
        test_start = _resolve_cutoff(timestamps_us, self.test_from, "data.test_from")
        if validation_start > test_start:
            raise JaxrecError(
                f"data.validation_from ({format_iso_timestamp(validation_start)}) is after data.test_from "
                f"({format_iso_timestamp(test_start)}). Validation must come before the test."
            )
        return validation_start, test_start


def _resolve_cutoff(timestamps_us: Int[np.ndarray, " E"], cutoff: str, field_name: str) -> int:
    try:
        quantile = float(cutoff)
    except ValueError:
        return parse_time(cutoff, field_name)
    if not 0 < quantile < 1:
        raise JaxrecError(
            f"{field_name} can't be {cutoff}: give a quantile between 0 and 1, or a date such as 2024-06-01."
        )
    index = int(quantile * len(timestamps_us))
    return int(np.partition(timestamps_us, index)[index])


@dataclass(frozen=True)
class GivenSplitter(Splitter):
    """Uses the split that a column or separate files give.

    If that has no validation events, validation uses the last training event of each user who has at least two.
    """

    reads_given_split: ClassVar[bool] = True

    holds_out_baskets: bool = False  # whether such a derived validation split takes a basket instead of an event

    def split_events(self, sequences: UserSequences) -> SplitAssignment:
        if sequences.given_splits is None:
            raise JaxrecError(
                "data.split is column, but the data has no given split. Name its column with data.split_column, or "
                "set data.test_path."
            )
        assignment = SplitAssignment(sequences.given_splits, name="column")
        lengths = assignment.compute_split_lengths(sequences)
        train_count, validation_count, test_count = lengths.sum(axis=1).tolist()
        if not train_count or not test_count:
            raise JaxrecError(
                f"The given split has {train_count:,} training events and {test_count:,} test events, and needs both. "
                "Check data.split_column and data.test_path."
            )
        notes = [
            f"Used the given split: {train_count:,} training, {validation_count:,} validation and {test_count:,} test "
            "events."
        ]
        if multi_event_user_count := np.count_nonzero(lengths[SplitAssignment.TEST] > 1):
            notes.append(
                f"{multi_event_user_count:,} users have more than one test event. A target's history contains the "
                "user's earlier test events. eval.targets selects every test event, or only the last."
            )
        if not validation_count:
            event_splits = self._derive_validation(sequences, sequences.given_splits, lengths[SplitAssignment.TRAIN])
            assignment = replace(assignment, event_splits=event_splits)
            notes.append(
                "The given split has no validation events, so the last training "
                f"{'basket' if self.holds_out_baskets else 'event'} of each user who has at least two is held out for "
                f"validation ({np.count_nonzero(event_splits == SplitAssignment.VALIDATION):,} events)."
            )
        return replace(assignment, notes=tuple(notes))

    def _derive_validation(
        self, sequences: UserSequences, given_splits: Int[np.ndarray, " E"], train_lengths: Int[np.ndarray, " U"]
    ) -> Int[np.ndarray, " E"]:
        end_offsets = sequences.start_offsets + train_lengths
        unit_offsets = _find_target_units(sequences, sequences.basket_starts if self.holds_out_baskets else None)
        start_offsets = find_preceding_offsets(unit_offsets, end_offsets)
        validation = replace(sequences, start_offsets=start_offsets, end_offsets=end_offsets)
        _, event_indices = validation[start_offsets > sequences.start_offsets].get_flat_indices()
        if not len(event_indices):
            raise JaxrecError(
                "The given split has no validation events, and no user has two training events from which to hold "
                "one out. Set data.validation_path, or label some rows `validation`."
            )
        event_splits = given_splits.copy()
        event_splits[event_indices] = SplitAssignment.VALIDATION
        return event_splits


@dataclass(frozen=True)
class AutoSplitter(Splitter):
    """Delegates to a splitter that depends on whether the data has a given split or timestamps."""

    reads_given_split: ClassVar[bool] = True

    with_given_split: GivenSplitter = GivenSplitter()
    with_timestamps: TimeSplitter = TimeSplitter()
    without_timestamps: LeaveOneOutSplitter = LeaveOneOutSplitter(holds_out_baskets=True)

    def split_events(self, sequences: UserSequences) -> SplitAssignment:
        if sequences.given_splits is not None:
            return self.with_given_split.split_events(sequences)
        if sequences.has_timestamps:
            return self.with_timestamps.split_events(sequences)
        return self.without_timestamps.split_events(sequences)
