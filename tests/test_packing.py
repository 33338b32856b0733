"""Packing, tasks, windows, negatives and time encoding: everything that builds an epoch's batches."""

from collections import Counter

import jax
import numpy as np
import pytest
from builders import create_dataset, create_random_dataset, create_tiny_config
from hypothesis import given
from hypothesis import strategies as st
from training_builders import create_batch_generator

from jaxrec.data.packing import PackingPlan
from jaxrec.data.sequences import MASK, EventSequences
from jaxrec.data.time_encoding import DAY_US, UNIT_LENGTHS_US, TimeEncoder


def list_training_sequences(dataset):
    train = dataset.train
    return [train.item_indices[a:b].tolist() for a, b in zip(train.start_offsets, train.end_offsets, strict=True)]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=60), st.sampled_from([None, 1, 3]))
def test_packed_sequences_are_contiguous_and_do_not_overlap(lengths, max_per_row):
    plan = PackingPlan.from_best_fit(np.array(lengths), 12, max_per_row)
    use_counts = np.zeros(plan.shape, int)
    for row, column, length in zip(plan.row_indices, plan.column_offsets, lengths, strict=True):
        use_counts[row, column : column + length] += 1
    assert (use_counts.max(), use_counts.sum()) == (1, sum(lengths))
    assert np.bincount(plan.row_indices).max() <= (max_per_row or 12)


def test_short_sequences_fill_the_rows():
    lengths = np.random.default_rng(0).geometric(1 / 6, 5000).clip(max=50)
    assert lengths.sum() / np.prod(PackingPlan.from_best_fit(lengths, 50).shape) > 0.99


@pytest.mark.parametrize("max_per_row", [None, 1])
def test_epoch_contains_each_users_last_events_once(max_per_row):
    dataset = create_random_dataset(users=300)
    config = create_tiny_config("sasrec", train__users_per_row=max_per_row)
    epoch = create_batch_generator(config, dataset).generate_epoch(3)
    inputs, labels, negatives = epoch.inputs, epoch.labels, epoch.negatives.item_indices[..., 0]
    sequences = [items for items in list_training_sequences(dataset) if len(items) > 1]

    assert inputs.segments.max() == len(sequences)
    for segment, items in enumerate(sequences, 1):
        mask = inputs.segments == segment
        assert mask.any(axis=-1).sum() == 1
        assert inputs.items[mask].tolist() == items[:-1][-12:]
        assert labels[mask].tolist() == items[1:][-12:]
        assert inputs.positions[mask].tolist() == list(range(12 - mask.sum(), 12))
        assert not set(negatives[mask]) & {0, *items}
    assert not labels[inputs.segments == 0].any()
    sequence_counts = [len(np.unique(segments[segments > 0])) for segments in inputs.segments]
    assert max(sequence_counts) <= epoch.max_sequence_count
    assert np.mean(sequence_counts) == pytest.approx(32, rel=0.15)


@pytest.mark.parametrize("windows", ["newest", "all"])
def test_last_item_task_has_every_prefix_with_one_label(windows):
    dataset = create_random_dataset()
    config = create_tiny_config("sasrec_softmax", train__task="last_item", train__windows=windows)
    epoch = create_batch_generator(config, dataset).generate_epoch(0)
    masks = [epoch.inputs.segments == segment for segment in range(1, epoch.inputs.segments.max() + 1)]
    expected = [
        (items[:length][-12:], [0] * (min(length, 12) - 1) + [items[length]])
        for items in list_training_sequences(dataset)
        for length in range(1, len(items))
    ]
    assert [(epoch.inputs.items[mask].tolist(), epoch.labels[mask].tolist()) for mask in masks] == expected


def test_windows_cover_a_long_sequence_with_each_next_timestamp():
    dataset = create_dataset([("a", item, 2 * item) for item in range(42)] + [("b", item, item) for item in range(6)])
    generator, item_ids = create_batch_generator(create_tiny_config("tempo"), dataset), dataset.item_ids.cast(int)
    item_ids, first_ids = item_ids.to_numpy(), set()
    for epoch_index in range(40):
        epoch = generator.generate_epoch(epoch_index)
        inputs, labels = epoch.inputs, epoch.labels
        masks = [inputs.segments == segment for segment in range(1, inputs.segments.max() + 1)]
        assert sorted(mask.sum() for mask in masks) == [3, 12, 12, 12, 12]
        for mask in (mask for mask in masks if mask.sum() == 12):
            first_id = item_ids[inputs.items[mask][0] - 1]
            first_ids.add(first_id)
            assert item_ids[labels[mask] - 1].tolist() == list(range(first_id + 1, first_id + 13))
            assert (inputs.next_seconds[mask] - inputs.seconds[mask] == 2 * 86_400).all()
        assert item_ids[labels[labels > 0] - 1].max() == 39  # the last training event; 40 and 41 are held out
    assert min(first_ids) == 0
    assert len(first_ids) > 20


def test_epoch_depends_only_on_the_seed_and_its_index():
    dataset = create_random_dataset()
    generator, same_seed, other_seed = (
        create_batch_generator(create_tiny_config("sasrec", seed=seed), dataset) for seed in (0, 0, 1)
    )
    generator.generate_epoch(0)
    expected = generator.generate_epoch(1)
    assert jax.tree.all(jax.tree.map(np.array_equal, same_seed.generate_epoch(1), expected))
    for other_epoch in generator.generate_epoch(2), other_seed.generate_epoch(1):
        assert other_epoch.labels.shape == expected.labels.shape
        assert not np.array_equal(other_epoch.labels, expected.labels)


def test_masked_item_task_has_the_papers_rates():
    generator = create_batch_generator(create_tiny_config("temproxrec"), create_random_dataset(users=3000))
    epoch = generator.generate_epoch(0)
    items, has_label = epoch.inputs.items, epoch.labels > 0
    assert has_label.sum() / (epoch.inputs.segments > 0).sum() == pytest.approx(0.2, abs=0.01)
    assert np.mean(items[has_label] == MASK) == pytest.approx(0.8, abs=0.02)
    assert np.mean(items[has_label] == epoch.labels[has_label]) == pytest.approx(0.1, abs=0.02)
    assert not (items[~has_label] == MASK).any()


@pytest.mark.parametrize("count", [3, 18, 500])
def test_shared_negatives_are_distinct_and_have_their_inclusion_probabilities(count):
    config = create_tiny_config("sasrec_sampled", loss__negatives=count, loss__popularity_power=1, train__batch_size=1)
    generator = create_batch_generator(config, create_random_dataset(items=20))
    epochs = [generator.generate_epoch(index).shared_negatives for index in range(60)]
    items, log_probabilities = jax.tree.map(lambda *arrays: np.concatenate(arrays), *epochs)
    assert all(len(set(step_items)) == min(count, 20) for step_items in items.tolist())
    sample_counts = Counter(items.ravel().tolist())
    for item, log_probability in set(zip(items.ravel().tolist(), log_probabilities.ravel().tolist(), strict=True)):
        assert sample_counts[item] / len(items) == pytest.approx(np.exp(log_probability), abs=0.035)


def test_user_who_has_seen_every_item_gets_no_negative():
    dataset = create_dataset([(user, item) for user in "ab" for item in [1, 2, 3, 1, 2]])
    epoch = create_batch_generator(create_tiny_config("sasrec"), dataset).generate_epoch(0)
    assert not epoch.negatives.item_indices.any()


def create_sequence(timestamps):
    return EventSequences.from_lengths(np.ones(len(timestamps), np.int32), np.array(timestamps), [len(timestamps)])


def test_untrained_day_maps_to_the_last_trained_day():
    encoder = TimeEncoder.fit(create_sequence([10 * DAY_US, 11 * DAY_US, 20 * DAY_US]), "day")
    timestamps = np.array([2, 10, 11, 15, 20, 900]) * DAY_US
    assert encoder.encode_calendar(timestamps).tolist() == [1, 1, 2, 2, 3, 3]
    assert encoder.encode_days(timestamps).tolist() == [-7, 1, 2, 6, 11, 891]


@pytest.mark.parametrize(
    ("day_count", "gap_s", "unit"), [(3650, 977, "day"), (14, 977, "hour"), (1, 7, "minute"), (14, 86_400, "day")]
)
def test_time_unit_fits_the_span_of_the_log(day_count, gap_s, unit):
    timestamps = np.arange(0, day_count * DAY_US, gap_s * UNIT_LENGTHS_US["second"])
    assert TimeEncoder.fit(create_sequence(timestamps), "auto").unit_name == unit
