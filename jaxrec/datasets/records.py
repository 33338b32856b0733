"""Converts between a dataset and TFDS records. A split has one record for each user with events in it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import polars as pl
import tensorflow_datasets as tfds
from jaxtyping import Bool, Int
from tensorflow_datasets.proto import tf_example_pb2

from jaxrec.data.dataset import SPLITS, Dataset, DatasetMetadata
from jaxrec.data.indexing import find_basket_starts
from jaxrec.data.interactions import EXTRA_PREFIX
from jaxrec.data.sequences import EventSequences

DESCRIPTION = """Users' event sequences, from jaxrec. A split has one record for each user with events in it.
`items` and `times` are the newest events up to the end of the split, left-padded with 0, and `earlier_items` and
`earlier_times` are all events before those. The last `split_events` events belong to the split itself.
Times are microseconds since 1970. Item `i` is `item_ids[i - 1]` in the metadata, and user `u` is `user_ids[u]`.
If the data has an order column, `basket_starts` is 1 at each of the split's events that begins a basket.
An extra column NAME is stored like `items`, as `extra.NAME` and `earlier_extra.NAME`."""

_REQUIRED_FEATURE_DTYPES = {"items": "int32", "times": "int64"}
_READ_BATCH_SIZE = 8192


def create_features(max_len: int, dataset: Dataset | None) -> tfds.features.FeaturesDict:
    """Returns the features of the records. Without `dataset`, the data has no order column and no extra columns."""

    def create_vector(length: int | None, dtype: str) -> tfds.features.Tensor:
        return tfds.features.Tensor(shape=(length,), dtype=np.dtype(dtype).type, encoding=tfds.features.Encoding.BYTES)

    features: dict[str, Any] = {"user": np.int64, "split_events": np.int64}
    for name, dtype in (_REQUIRED_FEATURE_DTYPES | (_get_extra_dtypes(dataset) if dataset else {})).items():
        features[name] = create_vector(max_len, dtype)
        features[f"earlier_{name}"] = create_vector(None, dtype)
    if dataset and dataset.metadata.has_order:
        features["basket_starts"] = create_vector(None, "uint8")
    return tfds.features.FeaturesDict(features)


def create_builder_metadata(dataset: Dataset) -> dict[str, Any]:
    """Returns what `read_dataset` needs besides the records."""
    return {
        "user_ids": dataset.user_ids.to_list(),
        "item_ids": dataset.item_ids.to_list(),
        "facts": asdict(dataset.metadata),
        "fingerprint": dataset.fingerprint,
        "extra_dtypes": _get_extra_dtypes(dataset),
    }


def _get_extra_dtypes(dataset: Dataset) -> dict[str, str]:
    return {EXTRA_PREFIX + name: values.dtype.name for name, values in dataset.events.columns.items()}


def generate_records(dataset: Dataset, split: str, max_len: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the user index and the record of each user with events in `split`."""
    sequences, split_lengths = dataset.get_sequences_through_split(split), dataset.split_lengths[SPLITS.index(split)]
    window_offsets = sequences.truncate_to_last(max_len).start_offsets
    arrays = {"items": sequences.item_indices, "times": sequences.timestamps_us}
    arrays |= {EXTRA_PREFIX + name: values for name, values in sequences.columns.items()}
    for user_index in np.flatnonzero(split_lengths).tolist():
        record = {"user": user_index, "split_events": split_lengths[user_index]}
        start, end = sequences.start_offsets[user_index], sequences.end_offsets[user_index]
        window_start = window_offsets[user_index]
        for name, values in arrays.items():
            record[name] = window = np.zeros(max_len, values.dtype)
            window[window_start - end :] = values[window_start:end]
            record[f"earlier_{name}"] = values[start:window_start]
        if dataset.metadata.has_order:
            record["basket_starts"] = dataset.basket_starts[end - split_lengths[user_index] : end].view(np.uint8)
        yield user_index, record


@dataclass(frozen=True)
class _SplitEvents:
    """The events that belong to one split, in the order of its records."""

    user_indices: Int[np.ndarray, " R"]
    lengths: Int[np.ndarray, " R"]
    arrays: dict[str, np.ndarray]  # by feature name
    basket_starts: Bool[np.ndarray, " E"]  # empty if the data has no order column


def read_dataset(builder: tfds.core.DatasetBuilder) -> Dataset:
    """Reads every record of a prepared builder."""
    saved = builder.info.metadata
    metadata, dtypes = DatasetMetadata.from_json(saved["facts"]), _REQUIRED_FEATURE_DTYPES | saved["extra_dtypes"]
    splits = [_read_split(builder, split, dtypes) for split in SPLITS]
    split_lengths = np.zeros((len(SPLITS), len(saved["user_ids"])), np.int64)
    for split_index, split in enumerate(splits):
        split_lengths[split_index, split.user_indices] = split.lengths

    user_indices = np.concatenate([np.repeat(split.user_indices, split.lengths) for split in splits])
    order = np.argsort(user_indices, kind="stable")
    arrays = {name: np.concatenate([split.arrays[name] for split in splits])[order] for name in dtypes}
    columns = {name.removeprefix(EXTRA_PREFIX): arrays[name] for name in saved["extra_dtypes"]}
    events = EventSequences.from_lengths(arrays["items"], arrays["times"], split_lengths.sum(axis=0), columns)
    if metadata.has_order:
        basket_starts = np.concatenate([split.basket_starts for split in splits])[order]
    else:
        basket_starts = find_basket_starts(events, [events.timestamps_us] if metadata.has_times else [])
    user_ids, item_ids = pl.Series("user", saved["user_ids"]), pl.Series("item", saved["item_ids"])
    return Dataset(user_ids, item_ids, events, split_lengths, metadata, basket_starts)


def _read_split(builder: tfds.core.DatasetBuilder, split: str, dtypes: Mapping[str, str]) -> _SplitEvents:
    # TFDS's decoding is several times slower than copying the bytes from each record.
    source = builder.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
    example = tf_example_pb2.Example()
    item_sizes = {name: np.dtype(dtype).itemsize for name, dtype in dtypes.items()}
    user_indices, lengths, basket_starts = [], [], bytearray()
    buffers = {name: bytearray() for name in dtypes}
    for start in range(0, len(source), _READ_BATCH_SIZE):
        for record in source.__getitems__(range(start, min(start + _READ_BATCH_SIZE, len(source)))):
            example.ParseFromString(record)
            features = example.features.feature
            user_indices.append(features["user"].int64_list.value[0])
            lengths.append(length := features["split_events"].int64_list.value[0])
            for name, buffer in buffers.items():
                content = features[f"earlier_{name}"].bytes_list.value[0] + features[name].bytes_list.value[0]
                buffer += content[-length * item_sizes[name] :]
            if "basket_starts" in features:
                basket_starts += features["basket_starts"].bytes_list.value[0]
    return _SplitEvents(
        user_indices=np.array(user_indices),
        lengths=np.array(lengths),
        arrays={name: np.frombuffer(buffer, dtypes[name]) for name, buffer in buffers.items()},
        basket_starts=np.frombuffer(basket_starts, bool),
    )
