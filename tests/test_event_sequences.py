import numpy as np
import polars as pl
import pytest
from builders import load_with_config

from jaxrec.data.id_map import IdMap, argsort_by_hash
from jaxrec.data.options import DataConfig
from jaxrec.data.packing import Packer, PackingPlan
from jaxrec.data.sequences import EventSequences

ITEM_INDICES = np.arange(1, 7)
SEQUENCES = EventSequences.from_lengths(ITEM_INDICES, 10 * ITEM_INDICES, np.array([4, 2]), {"weight": ITEM_INDICES / 8})


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda sequences: sequences.take_events(np.array([5, 0, 0]), np.array([1, 0, 2])), [[6], [], [1, 1]]),
        (lambda sequences: sequences.map_sequences(lambda indices: indices[::-1]), [[4, 3, 2, 1], [6, 5]]),
        (lambda sequences: sequences.map_sequences(lambda indices: list(indices[2:])), [[3, 4], []]),
        (lambda sequences: sequences.filter_events(ITEM_INDICES % 2 == 0), [[2, 4], [6]]),
        (lambda sequences: sequences[::-1].truncate_to_last(1), [[6], [4]]),
    ],
)
def test_transformations_move_timestamps_and_columns_with_items(transform, expected):
    result = transform(SEQUENCES)
    offsets = zip(result.start_offsets, result.end_offsets, strict=True)
    assert [result.item_indices[start:end].tolist() for start, end in offsets] == expected
    np.testing.assert_array_equal(result.timestamps_us, 10 * result.item_indices)
    np.testing.assert_array_equal(result.columns["weight"], result.item_indices / 8)


@pytest.mark.parametrize(("event_indices", "lengths"), [([0, 1], [3]), ([0], [2, -1]), ([True, False], [2])])
def test_take_events_rejects_invalid_arguments(event_indices, lengths):
    with pytest.raises(ValueError, match="lengths must|integer array"):
        SEQUENCES.take_events(np.array(event_indices), np.array(lengths))


def test_scatter_to_rows_preserves_floats():
    packer = Packer(SEQUENCES, PackingPlan.from_best_fit(SEQUENCES.lengths, 7))
    rows = packer.scatter_to_rows(SEQUENCES.columns["weight"][packer.event_indices])
    assert rows.tolist() == [[*(ITEM_INDICES / 8), 0]]


def test_extra_columns_follow_events_through_shuffling_splitting_and_the_build(tmp_path):
    rng = np.random.default_rng(0)
    items = rng.integers(30, size=200)
    table = pl.DataFrame(
        {"user": np.arange(200) % 9, "item": items, "time": 1_600_000_000 + 86_400 * rng.integers(10, size=200)}
    )
    fingerprints = set()
    for offset in 0.25, 0.5:
        table.with_columns(price=items + offset).write_csv(tmp_path / "log.csv")
        config = DataConfig(path=str(tmp_path / "log.csv"), extra_columns=("price",), ties="shuffle", max_len=4)
        dataset = load_with_config(config)
        item_ids = dataset.item_ids.gather(dataset.events.item_indices - 1).cast(int).to_numpy()
        np.testing.assert_array_equal(dataset.events.columns["price"], item_ids + offset)
        fingerprints.add(dataset.fingerprint)
    assert len(fingerprints) == 2


def test_id_map_append_keeps_existing_indices():
    id_map = IdMap(pl.Series(["b", "a"])).append(pl.Series(["c", "a", "d", "c"]))
    assert id_map.get_indices(["b", "a", "unknown"]).tolist() == [1, 2, 0]
    assert sorted(id_map.get_ids(np.array([3, 4]))) == ["c", "d"]
    assert len(id_map) == 4


def test_id_map_tie_break_order_is_independent_of_indices():
    ids = pl.Series(list("abcdefgh"))
    expected = ids.gather(argsort_by_hash(ids))
    id_map = IdMap(ids[:3]).append(ids)
    assert id_map.get_ids(id_map.tie_break_order).equals(expected)
    assert id_map.tie_break_ranks[id_map.tie_break_order].tolist() == list(range(1, 9))
    assert IdMap(expected).is_in_hash_order and not id_map.is_in_hash_order
