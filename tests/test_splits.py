import random

import numpy as np
import polars as pl
import pytest
from builders import create_dataset, create_random_dataset, get_item_ids, split_with_config
from hypothesis import assume, given
from hypothesis import strategies as st

from jaxrec.common.errors import JaxrecError
from jaxrec.data.filters import filter_interactions
from jaxrec.data.indexing import IndexedInteractions, argsort_lexicographically
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.evaluation.options import EvalConfig

EVENTS = st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("123456"), st.integers(0, 12)), min_size=12)
OTHER_USER_EVENTS = [("other", "x", 1), ("other", "y", 2), ("other", "z", 3)]
DISTINCT_TIME_EVENTS = [(user, (user * step) % 11, 20 * step + user) for user in range(9) for step in range(6)]


def create_interactions(rows, columns=("user", "item", "time")):
    return Interactions(pl.DataFrame(rows, columns[: len(rows[0])], orient="row"))


def test_tied_events_keep_their_row_order():
    dataset = create_dataset([("u", 9, 5), ("u", 2, 5), ("u", 5, 5), *OTHER_USER_EVENTS])
    assert get_item_ids(dataset, dataset.events)["u"] == ["9", "2", "5"]


def test_timestamps_are_sorted_with_64_bit_precision():
    rows = [("u", str(seconds), seconds * 10**6) for seconds in (1700000002, 1700000001, 1700000060)]
    dataset = split_with_config(create_interactions(rows + OTHER_USER_EVENTS), DataConfig(split="leave_one_out"))
    assert get_item_ids(dataset, dataset.events)["u"] == ["1700000001", "1700000002", "1700000060"]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-(2**57), 2**57) | st.just(5), st.integers(0, 2**64 - 1))))
def test_argsort_lexicographically_matches_stable_sort(rows):
    dtypes = [np.int32, np.int64, np.uint64]
    keys = [np.array([row[column] for row in rows], dtype) for column, dtype in enumerate(dtypes)]
    for key_count in 2, 3:
        expected = sorted(range(len(rows)), key=lambda index: rows[index][:key_count])
        assert argsort_lexicographically(*keys[:key_count]).tolist() == expected


def test_fingerprint_is_independent_of_row_order_and_max_len():
    rows, expected = DISTINCT_TIME_EVENTS, create_dataset(DISTINCT_TIME_EVENTS).fingerprint
    assert create_dataset(random.Random(0).sample(rows, len(rows))).fingerprint == expected
    assert create_dataset(rows, max_len=3).fingerprint == expected


def test_fingerprint_depends_on_the_split_and_the_events():
    rows = DISTINCT_TIME_EVENTS
    datasets = create_dataset(rows), create_dataset(rows, split="time"), create_dataset(rows[1:])
    assert len({dataset.fingerprint for dataset in datasets}) == 3


@pytest.mark.parametrize(
    "order", [sorted, lambda items: sorted(items, key=str), lambda items: sorted(items)[::-1], list]
)
def test_ties_are_shuffled_by_default_only_if_they_follow_the_item_id(order):
    rng = random.Random(0)
    rows = [(user, item, 1) for user in range(150) for item in order(rng.sample(range(1000), 5))]
    auto, kept, shuffled = (create_dataset(rows, ties=ties) for ties in ("auto", "keep", "shuffle"))
    assert auto.fingerprint == (kept if order is list else shuffled).fingerprint
    assert auto.fingerprint != create_dataset(rows, ties="shuffle", seed=1).fingerprint
    assert any("Shuffled" in note for note in auto.metadata.notes) == (order is not list)
    assert shuffled.fingerprint == create_dataset(rows[::-1], ties="shuffle").fingerprint
    indexed = IndexedInteractions(shuffled.user_ids, shuffled.item_ids, shuffled.events, shuffled.basket_starts)
    assert not indexed.measure_tie_order().follows_ids


@pytest.mark.parametrize(
    ("sequences", "expected_counts"),
    [
        (["ab", "ac"], {"once": 2, "items_then_users": 0, "core": 0}),
        (["ab", "ab", "bc", "cd"], {"once": 7, "items_then_users": 6, "core": 4}),
    ],
)
def test_min_count_forms_keep_the_expected_event_counts(sequences, expected_counts):
    interactions = create_interactions([(str(user), item) for user, items in enumerate(sequences) for item in items])
    for form, count in expected_counts.items():
        config = DataConfig(min_user_events=2, min_item_events=2, min_count_form=form)
        if count:
            assert len(filter_interactions(interactions, config).events) == count
        else:
            with pytest.raises(JaxrecError, match="No event is left.*Dropped 4.*min_user_events"):
                filter_interactions(interactions, config)


def test_duplicates_ratings_and_dates_are_filtered_and_counted():
    day = 86_400 * 10**6
    rows = [("u", "a", day, 5), ("u", "b", day, 5), ("u", "a", day, 4), ("u", "a", 2 * day, 2), ("v", "a", day, 5)]
    interactions = create_interactions(rows, ("user", "item", "time", "rating"))
    assert filter_interactions(interactions, DataConfig()).events.rows() == rows[:2] + rows[3:]
    assert "Dropped 1 rows that repeat" in filter_interactions(interactions, DataConfig()).notes[0]
    assert (
        filter_interactions(interactions, DataConfig(duplicates="keep", min_rating=4)).events.rows()
        == rows[:3] + rows[4:]
    )
    assert filter_interactions(interactions, DataConfig(since="1970-01-03", before="1971")).events.rows() == [rows[3]]
    assert len(filter_interactions(interactions, DataConfig(before="1970-01-03")).events) == 3


def test_leave_one_out_holds_out_the_last_two_events():
    dataset = create_dataset([("u", item) for item in "abcde"] + [("short", "a"), ("short", "f")])
    assert get_item_ids(dataset, dataset.train) == {"u": list("abc"), "short": list("af")} and dataset.item_count == 6
    for split, history, target in ("validation", "abc", "d"), ("test", "abcd", "e"):
        examples = EvaluationExamples(dataset, split, EvalConfig())
        (start,), (end,) = examples.histories.start_offsets, examples.histories.end_offsets
        assert "".join(dataset.item_ids.gather(examples.histories.item_indices[start:end] - 1)) == history
        assert dataset.item_ids.gather(examples.item_indices - 1).to_list() == [target]


@given(EVENTS)
def test_time_split_matches_reference_implementation(rows):
    rows = [*rows, ("a", "1", 0), ("b", "2", 7), ("a", "3", 11)]
    dataset = create_dataset(
        rows, split="time", validation_from="1970-01-07", test_from="1970-01-10", ties="keep", duplicates="keep"
    )
    sorted_rows = sorted(rows, key=lambda row: row[2])
    for split, end in ("train", 6), ("validation", 9), ("test", 99):
        expected = {user: [i for u, i, day in sorted_rows if u == user and day < end] for user in dataset.user_ids}
        assert get_item_ids(dataset, dataset.get_sequences_through_split(split)) == expected
    assert set(dataset.item_ids[: dataset.item_count]) == {item for _, item, day in rows if day < 6}


@given(EVENTS)
def test_quantile_cutoffs_keep_equal_timestamps_in_one_split(rows):
    try:
        dataset = create_dataset(rows, split="time", validation_from="0.5", test_from="0.75")
    except JaxrecError:
        assume(False)
    splits = np.repeat(np.tile(np.arange(3), len(dataset.user_ids)), dataset.split_lengths.T.ravel())
    train, validation, test = (dataset.events.timestamps_us[splits == split] for split in range(3))
    assert train.max() < validation.min() and validation.max() < test.min()


def test_time_split_targets_require_an_earlier_basket():
    rows = [("old", "a", 1), ("old", "b", 2), ("old", "c", 5), ("old", "a", 8), ("old", "d", 9), ("new", "b", 9)]
    rows += [("basket", "a", 9), ("basket", "b", 9)]
    dataset = create_dataset(rows, split="time", validation_from="1970-01-05", test_from="1970-01-08")
    last, each = (EvaluationExamples(dataset, "test", EvalConfig(targets=targets)) for targets in ("last", "each"))
    assert last.histories.lengths.tolist() == [4]
    assert last.skipped_user_count == 2
    assert each.histories.lengths.tolist() == [3, 4]
    assert each.is_repeat.tolist() == [True, False]
    assert (each.item_indices > dataset.item_count).tolist() == [False, True]


def test_merge_splits_trains_on_every_event_and_item():
    dataset = create_random_dataset(items=400, split="time")
    merged = dataset.merge_splits()
    assert get_item_ids(merged, merged.train) == get_item_ids(dataset, dataset.events)
    assert merged.item_count > dataset.item_count
    assert set(merged.item_ids[: merged.item_count]) == set(create_random_dataset(items=400).item_ids)


def test_merge_splits_keeps_every_item_index():
    dataset = create_random_dataset(items=400, split="time")
    merged = dataset.merge_splits()
    assert merged.item_ids[: dataset.item_count].equals(dataset.item_ids[: dataset.item_count])
    np.testing.assert_array_equal(merged.events.item_indices, dataset.events.item_indices)


def test_align_items_reindexes_onto_a_stored_catalog():
    dataset = create_random_dataset(items=400, split="time")
    stored_ids = dataset.item_ids.reverse()[:100]
    aligned = dataset.align_items(stored_ids)
    assert aligned.item_ids[: aligned.item_count].equals(stored_ids)
    assert get_item_ids(aligned, aligned.events) == get_item_ids(dataset, dataset.events)


def test_align_items_rejects_a_catalog_with_unknown_items():
    with pytest.raises(JaxrecError, match="1 items that the data does not have"):
        create_random_dataset().align_items(pl.Series("item", ["unknown"]))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (OTHER_USER_EVENTS, {}, "only one user"),
        ([("a", 1), ("b", 2)], {}, "No user has the 3 events"),
        ([("a", 1), ("b", 2)], {"split": "time"}, "has no times"),
        ([("a", 1, 1), ("b", 2, 1)], {"split": "time"}, "a period with no events"),
        ([("a", 1, 1), ("b", 2, 1)], {"split": "time", "test_from": "90"}, "data.test_from can't be 90"),
    ],
)
def test_unsplittable_interactions_are_rejected(rows, options, message):
    with pytest.raises(JaxrecError, match=message):
        create_dataset(rows, **options)
