"""Counts and reports what the splits of a given split have in common."""

from dataclasses import dataclass

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.interactions import Interactions, list_event_keys

_TRAIN, _VALIDATION, _TEST = range(3)
_MAX_DUPLICATE_FRACTION = 0.5
_MIN_REJECTED_DUPLICATE_COUNT = 100


@dataclass(frozen=True)
class SplitOverlap:
    """Counts of held-out events. Two events are equal if all columns of `list_event_keys` are."""

    validation_in_train: int
    test_in_train: int
    test_in_validation: int
    before_earlier_split: int  # events that are older than an event of the same user in an earlier split
    without_training_user: int
    without_training_item: int

    def describe(self, has_sort_columns: bool) -> list[str]:
        """Returns the notes that report the counts."""
        notes = ["No held-out event is also in an earlier split."]
        if self.validation_in_train or self.test_in_train or self.test_in_validation:
            consequence = (
                "They are kept as given, so the model trains on or reads those targets, which can inflate the metrics."
                if has_sort_columns
                else "The data has no timestamps, so these are equal user-item pairs, which may be repeats. They are "
                "kept as given."
            )
            notes = [
                f"The given splits overlap: {self.validation_in_train:,} validation events and {self.test_in_train:,} "
                f"test events are also training events, and {self.test_in_validation:,} test events are also "
                f"validation events. {consequence}"
            ]
        if self.before_earlier_split:
            notes.append(
                f"{self.before_earlier_split:,} held-out events are older than an event of the same user in an earlier "
                "split. Each user's sequence is ordered by split first, so their histories contain later events."
            )
        if self.without_training_user:
            notes.append(f"{self.without_training_user:,} held-out events are of users with no training event.")
        if self.without_training_item:
            notes.append(f"{self.without_training_item:,} held-out events are of items with no training event.")
        return notes


def measure_split_overlap(interactions: Interactions) -> SplitOverlap:
    """Compares the splits of interactions that have a `split` column.

    Raises:
        JaxrecError: If most events of a held-out split are copies of timestamped or ordered events of an earlier one.
    """
    sort_columns = interactions.sort_columns
    keys = list_event_keys(interactions.events)
    table = interactions.events.select(*keys, "split")
    train, validation, test = (table.filter(pl.col("split") == split) for split in (_TRAIN, _VALIDATION, _TEST))

    def count_duplicates(events: pl.DataFrame, earlier_events: pl.DataFrame, description: str) -> int:
        count = len(events.join(earlier_events, on=keys, how="semi"))
        if sort_columns and count >= _MIN_REJECTED_DUPLICATE_COUNT and count > _MAX_DUPLICATE_FRACTION * len(events):
            raise JaxrecError(
                f"The given splits overlap: {count:,} of {len(events):,} {description}. Each of data.path, "
                "data.validation_path and data.test_path must contain only the events of its own split."
            )
        return count

    held_out = pl.concat([validation, test])
    older_event_count = 0
    if sort_columns:
        older_event_count += _count_older_events(validation, train, sort_columns[0])
        older_event_count += _count_older_events(test, pl.concat([train, validation]), sort_columns[0])
    return SplitOverlap(
        validation_in_train=count_duplicates(validation, train, "validation events are also training events"),
        test_in_train=count_duplicates(test, train, "test events are also training events"),
        test_in_validation=count_duplicates(test, validation, "test events are also validation events"),
        before_earlier_split=older_event_count,
        without_training_user=len(held_out.join(train.select("user").unique(), on="user", how="anti")),
        without_training_item=len(held_out.join(train.select("item").unique(), on="item", how="anti")),
    )


def _count_older_events(events: pl.DataFrame, earlier_split_events: pl.DataFrame, sort_column: str) -> int:
    latest = earlier_split_events.group_by("user").agg(latest=pl.col(sort_column).max())
    return len(events.join(latest, on="user").filter(pl.col(sort_column) < pl.col("latest")))
