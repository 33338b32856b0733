"""Small logs, configs and models for the tests."""

from dataclasses import replace

import jax
import numpy as np
import polars as pl
import pytest

import jaxrec
from jaxrec.config.data import create_splitter
from jaxrec.config.models import build_catalog, build_model
from jaxrec.config.recipes import RECIPES
from jaxrec.config.schema import create_default_config
from jaxrec.data.filters import filter_interactions
from jaxrec.data.interactions import Interactions
from jaxrec.data.options import DataConfig
from jaxrec.data.splitting import split_interactions
from jaxrec.data.time_encoding import DAY_US
from jaxrec.datasets.loading import load_dataset
from jaxrec.inference.predictor import Predictor
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import load_selected_params

TINY = {"data.max_len": 12, "model.dim": 16, "train.epochs": 2, "train.validate_every": 1, "train.batch_size": 32}
TINY |= {"train.patience_steps": 0, "train.next_basket": False}  # random logs have accidental ties


def mark_slow_except(values, *representative_values):
    """Returns `values` for `parametrize`, so that the default test selection has only `representative_values`."""
    return [pytest.param(value, marks=() if value in representative_values else pytest.mark.slow) for value in values]


def create_tiny_config(recipe, **overrides):
    """Overrides are written with `__` for the dot."""
    blocks = {"model.blocks": 1} if hasattr(RECIPES[recipe].model, "blocks") else {}
    return jaxrec.get_config(f"log:{recipe}", TINY | blocks | to_dotted_names(overrides))


def create_tiny_flags(recipe, path, **overrides):
    settings = TINY | {"model.blocks": 1, "data.path": path} | to_dotted_names(overrides)
    return ["--config", f"log:{recipe}", *(f"--config.{name}={value}" for name, value in settings.items())]


def to_dotted_names(overrides):
    return {name.replace("__", "."): value for name, value in overrides.items()}


def create_interactions():
    return jaxrec.generate_log(users=300, items=150).with_columns(pl.col("time").dt.epoch("s"))


def create_frame(sequences):
    """A user for each sequence of items, with one event a day from a day of their own."""
    rows = [
        (f"u{user}", str(item), (18_000 + user % 50 + index) * 86_400 + user)
        for user, items in enumerate(sequences)
        for index, item in enumerate(items)
    ]
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row")


def create_data_splitter(data_config, holds_out_baskets=False):
    config = replace(create_default_config(), data=data_config)
    return create_splitter(config.override({"eval.tied_events": "basket" if holds_out_baskets else "sequence"}))


def split_with_config(interactions, data_config, holds_out_baskets=False):
    return split_interactions(interactions, data_config, create_data_splitter(data_config, holds_out_baskets))


def load_with_config(data_config):
    return load_dataset(data_config, create_data_splitter(data_config))


def create_dataset(rows, **options):
    """From (user, item) or (user, item, day) rows."""
    events = pl.DataFrame(rows, ["user", "item", "time"][: len(rows[0])], orient="row")
    events = events.with_columns(pl.col("user", "item").cast(pl.String), (pl.col("^time$") * DAY_US).cast(pl.Int64))
    config = DataConfig(**{"split": "leave_one_out"} | options)
    return split_with_config(filter_interactions(Interactions(events), config), config)


def create_random_dataset(users=60, items=130, longest=20, seed=0, **options):
    rng = np.random.default_rng(seed)
    rows = [
        (user, int(item), int(day))
        for user in range(users)
        for length in [rng.integers(1, longest)]
        for item, day in zip(rng.integers(items, size=length), np.sort(rng.integers(200, size=length)), strict=True)
    ]
    return create_dataset(rows, **options)


def shuffle_catalog(dataset):
    order = np.arange(len(dataset.item_ids))
    np.random.default_rng(0).shuffle(order[: dataset.item_count])
    return dataset.reorder_items(order, dataset.item_count)


def get_item_ids(dataset, sequences):
    """Each user's item ids in `sequences`, which has one entry for each user."""
    return {
        user: [dataset.item_ids[int(item) - 1] for item in sequences.item_indices[start:stop]]
        for user, start, stop in zip(dataset.user_ids, sequences.start_offsets, sequences.end_offsets, strict=True)
    }


def create_random_params(model, seed=0):
    """Returns random values for every parameter, so that no bias or scale has its neutral value."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(model.init_params, jax.random.key(0))
    return jax.tree.map(lambda x: jax.device_put(rng.normal(0, 0.4, x.shape).astype(np.float32)), shapes)


def create_untrained_predictor(dataset, config):
    catalog = build_catalog(config, dataset)
    model = build_model(config, catalog)
    return Predictor(model, create_random_params(model), catalog)


def assert_same_run(actual_path, expected_path):
    actual, expected = RunDirectory(actual_path), RunDirectory(expected_path)
    assert jax.tree.all(jax.tree.map(np.array_equal, load_selected_params(actual), load_selected_params(expected)))
    assert actual.read_table("ranks/test.parquet").equals(expected.read_table("ranks/test.parquet"))
    assert list_losses(actual_path) == list_losses(expected_path)


def list_losses(run_path):
    return [epoch["loss"] for epoch in RunDirectory(run_path).read_json("history.json")]
