"""Training on next baskets, summaries of whole histories, and the next-basket baselines."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import jax
import numpy as np
import polars as pl
import pytest
from builders import TINY, create_tiny_config, list_losses, mark_slow_except

import jaxrec
from jaxrec.config.data import create_splitter
from jaxrec.config.models import build_catalog, build_model
from jaxrec.config.training import TrainConfig
from jaxrec.config.training_components import build_batch_generator
from jaxrec.data.baskets import sort_baskets
from jaxrec.data.interactions import Interactions
from jaxrec.data.item_summary import ExponentialDecay, summarize_prefixes
from jaxrec.data.packing import PackingPlan
from jaxrec.data.sequences import MASK, EventSequences
from jaxrec.data.splitting import split_interactions
from jaxrec.data.time_encoding import DAY_US, TimeEncoder
from jaxrec.main import main
from jaxrec.models.layers import create_basket_mask
from jaxrec.models.repurchase import merge_tokens
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import load_selected_params

START_SECONDS, DAY_SECONDS = 1_700_000_000, 86_400


def create_config(recipe, **overrides):
    return create_tiny_config(recipe, **{"train__next_basket": TrainConfig.next_basket} | overrides)


@pytest.fixture(scope="module")
def orders():
    """Each of a user's orders has their staple item and up to 15 others, so it can exceed `data.max_len`."""
    rng = np.random.default_rng(0)
    rows = [
        (f"u{user}", f"i{item}", START_SECONDS + int(day) * DAY_SECONDS + user)
        for user in range(80)
        for day in np.sort(rng.choice(200, rng.integers(2, 9), replace=False))
        for item in [user % 40, *(40 + rng.choice(60, rng.choice([0, 2, 4, 15]), replace=False))]
    ]
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row")


@pytest.fixture(scope="module")
def get_run(orders, tmp_path_factory):
    directory = tmp_path_factory.mktemp("next_basket")

    def train_once(recipe):
        overrides = {"train__refit": False, "data__ties": "keep"}
        if recipe == "tempo":
            overrides |= {"model__repurchase_items": 24, "train__epochs": 12, "train__validate_every": 12}
            overrides |= {"train__learning_rate": 0.02}
        if not (directory / recipe).exists():
            jaxrec.train(create_config(recipe, **overrides), directory / recipe, orders)
        return directory / recipe

    return train_once


def create_pipeline(frame, recipe="tempo", **overrides):
    config = create_config(recipe, data__ties="keep", **overrides)
    interactions = Interactions(frame.with_columns(pl.col("time") * 10**6))
    dataset = split_interactions(interactions, config.data, create_splitter(config))
    catalog = build_catalog(config, dataset)
    return dataset, build_model(config, catalog), build_batch_generator(config, dataset.train, catalog), catalog


def flatten_steps(epoch):
    return jax.tree.map(lambda values: values.reshape(-1, *values.shape[2:]), replace(epoch, shared_negatives=None))


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("task", ["auto", "last_item"])
def test_every_label_is_in_the_next_training_basket(orders, task):
    dataset, _, generator, catalog = create_pipeline(orders, train__task=task)
    _, event_indices = dataset.train.get_flat_indices()
    seconds = catalog.time_encoder.encode_seconds(dataset.train.timestamps_us[event_indices])
    events = set(zip(seconds, dataset.train.item_indices[event_indices], strict=True))  # a time identifies its user
    successors = dict(pairwise(seconds))
    batch = flatten_steps(generator.generate_epoch(0))
    labels, has_label = batch.labels[batch.labels > 0], batch.labels > 0
    assert len(labels) > 500
    for time, next_time, label in zip(
        batch.inputs.seconds[has_label], batch.inputs.next_seconds[has_label], labels, strict=True
    ):
        assert time < next_time == successors[time]
        assert (next_time, label) in events


def test_training_positions_count_exactly_their_whole_history(orders):
    dataset, model, generator, catalog = create_pipeline(orders)
    inputs = flatten_steps(generator.generate_epoch(0)).inputs
    keys, is_latest = jax.device_get(
        jax.jit(merge_tokens, static_argnums=2)(inputs, create_basket_mask(inputs), model.event_weighting)
    )
    user_indices, event_indices = dataset.train.get_flat_indices()
    seconds = catalog.time_encoder.encode_seconds(dataset.train.timestamps_us[event_indices])
    assert inputs.summary.items.any()
    for row, column in zip(*np.nonzero(inputs.items), strict=True):
        time, is_key = inputs.seconds[row, column], is_latest[row, column]
        history = event_indices[(user_indices == user_indices[seconds == time][0]) & (seconds <= time)]
        expected = zip(*np.unique(dataset.train.item_indices[history], return_counts=True), strict=True)
        assert sorted(zip(keys.items[row, is_key], keys.counts[row, is_key, 1], strict=True)) == list(expected)


@pytest.mark.parametrize("recipe", ["tempo", "sasrec", "bert4rec"])
def test_order_within_baskets_does_not_change_training_batches(orders, recipe):
    permuted = orders.sample(fraction=1, shuffle=True, seed=0)
    assert_trees_equal(*(create_pipeline(frame, recipe)[2].generate_epoch(1) for frame in (orders, permuted)))


def test_masked_model_masks_whole_baskets(orders):
    inputs = flatten_steps(create_pipeline(orders, "bert4rec")[2].generate_epoch(0)).inputs
    is_masked = inputs.items == MASK
    assert is_masked.any() and not np.isin(inputs.seconds[~is_masked], inputs.seconds[is_masked]).any()


@pytest.mark.parametrize("overrides", [{"eval__tied_events": "sequence"}, {"train__next_basket": False}])
def test_without_basket_training_each_label_is_the_next_event(orders, overrides):
    batch = flatten_steps(create_pipeline(orders, **overrides)[2].generate_epoch(0))
    inputs = batch.inputs
    has_successor = (inputs.segments[:, :-1] == inputs.segments[:, 1:]) & (inputs.segments[:, 1:] > 0)
    assert inputs.baskets is None and inputs.summary is None
    np.testing.assert_array_equal(batch.labels[:, :-1][has_successor], inputs.items[:, 1:][has_successor])


def test_single_event_baskets_train_as_a_sequence(orders):
    frame = orders.unique(["user", "time"], maintain_order=True)
    epochs = [create_pipeline(frame, eval__tied_events=value)[2].generate_epoch(0) for value in ("basket", "sequence")]
    assert_trees_equal(*epochs)


@pytest.mark.parametrize(
    ("basket_size", "item_count", "expected"), [(2, 99, (False, False)), (3, 99, (True, False)), (2, 5, (True, True))]
)
def test_default_trains_on_baskets_if_they_are_large_or_repeats_are_common(basket_size, item_count, expected):
    rows = [
        (f"u{user}", f"i{index % item_count}", START_SECONDS + index // basket_size * DAY_SECONDS)
        for user in range(5)
        for index in range(30)
    ]
    sizes = create_pipeline(pl.DataFrame(rows, ["user", "item", "time"], orient="row"))[1].sizes
    assert (sizes.has_baskets, sizes.has_repurchases) == expected


def test_log_with_one_training_basket_per_user_is_rejected(orders):
    last_orders = orders.filter(pl.col("time").rank("dense", descending=True).over("user") <= 3)
    last_orders = last_orders.filter(pl.col("time").n_unique().over("user") == 3)
    with pytest.raises(jaxrec.JaxrecError, match="two training baskets.*train.next_basket=false"):
        create_pipeline(last_orders, data__split="leave_one_out", eval__tied_events="basket")


def test_summary_keeps_the_items_with_the_largest_decayed_counts():
    days = np.array([0, 1, 2, 2, 4, 5])
    history = EventSequences.from_lengths(np.array([7, 7, 3, 7, 5, 3]), days * DAY_US, np.array([6]))
    history = sort_baskets(replace(history, basket_numbers=days))
    prefixes = replace(history[np.zeros(3, int)], end_offsets=np.array([6, 0, 4]))
    plan, weighting = PackingPlan(np.arange(3), np.zeros(3, int), (3, 1)), ExponentialDecay(2, ((1, np.inf),))
    summary = summarize_prefixes(prefixes, plan, weighting, TimeEncoder(DAY_US, np.array([0])))
    assert summary.items.tolist() == [[3, 5], [0, 0], [7, 3]]
    assert summary.baskets.tolist() == [[5, 4], [0, 0], [3, 3]]
    np.testing.assert_allclose(summary.counts[..., 0], [[1.125, 1], [0, 0], [1.75, 1]])


RECIPES = ["tempo", "tifu_knn", "frequent_items", "markov", "sasrec_softmax", "hstu", "gru4rec", "temproxrec"]


@pytest.mark.parametrize("recipe", mark_slow_except(RECIPES, "tempo"))
def test_order_within_baskets_changes_no_score(get_run, orders, recipe):
    recommender = jaxrec.load(get_run(recipe))
    frames = orders, orders.sample(fraction=1, shuffle=True, seed=0).sort("user", maintain_order=True)
    expected, actual = (recommender.recommend(frame.sort("user", maintain_order=True), k=100) for frame in frames)
    assert actual.equals(expected)


@pytest.mark.parametrize("recipe", mark_slow_except(RECIPES, "frequent_items"))
def test_exported_scorer_matches_recommend_on_long_histories(get_run, orders, recipe, tmp_path):
    recommender, request_seconds = jaxrec.load(get_run(recipe)), START_SECONDS + 300 * DAY_SECONDS
    jaxrec.export(recommender, tmp_path)
    item_ids = pl.read_parquet(tmp_path / "item_vectors.parquet")["item"]
    day_zero = json.loads((tmp_path / "export.json").read_text())["day_zero"]
    histories = orders.head(400).partition_by("user")
    items, days = np.zeros((2, len(histories), 150), np.int32)
    for row, history in enumerate(histories):
        items[row, -len(history) :] = [item_ids.index_of(item) + 1 for item in history["item"]]
        days[row, -len(history) :] = history["time"] - day_zero
    scorer = jax.export.deserialize(bytearray((tmp_path / "scorer.jaxexport").read_bytes()))
    scores, _ = scorer.call(items, days, np.full(len(histories), request_seconds - day_zero, np.int32))
    expected = recommender.recommend(orders.head(400), k=100, at=request_seconds)["score"].to_numpy()
    np.testing.assert_allclose(-np.sort(-scores).ravel(), expected, atol=2e-3)


def test_tempo_recommends_a_frequent_item_from_before_its_window(get_run):
    history = [("i7", START_SECONDS + day * DAY_SECONDS) for day in range(100, 150, 10)]
    history += [(f"i{item}", START_SECONDS + 150 * DAY_SECONDS) for item in range(50, 65)]
    assert jaxrec.load(get_run("tempo")).recommend([history], k=1)["item"].to_list() == ["i7"]


def test_frequent_items_halves_counts_every_half_life(get_run):
    history = [("i1", 0), ("i1", 120), ("i2", 120), ("i3", 240), ("i2", 240)]
    history = [(item, START_SECONDS + day * DAY_SECONDS) for item, day in history]
    table = jaxrec.load(get_run("frequent_items")).recommend([history], k=3)
    assert table["item"].to_list() == ["i2", "i3", "i1"]
    np.testing.assert_allclose(np.exp(table["score"] - 100), [1.5, 1, 0.75], rtol=2e-3)


def test_tifu_knn_matches_its_formula(orders, tmp_path):
    overrides = {"neighbours": 5, "groups": 2, "basket_decay": 0.9, "group_decay": 0.7, "own_weight": 0.6}
    config = create_config("tifu_knn").override({f"model.{name}": value for name, value in overrides.items()})
    jaxrec.train(config, tmp_path, orders)

    def compute_vector(history):
        baskets = [basket["item"].str.slice(1).cast(int) for basket in history.partition_by("time")][::-1]
        groups = [group for group in np.array_split(np.arange(len(baskets)), 2) if len(group)]
        return sum(
            np.bincount(baskets[index], minlength=100) * 0.9**age * 0.7**group_age / len(group) / len(groups)
            for group_age, group in enumerate(groups)
            for age, index in enumerate(group)
        )

    vectors, history = (
        np.stack([compute_vector(rows) for rows in orders.partition_by("user")]),
        orders.filter(user="u1"),
    )
    own = compute_vector(history)
    expected = 0.6 * own + 0.4 * vectors[np.argsort(np.linalg.norm(vectors - own, axis=1))[:5]].mean(axis=0)
    table = jaxrec.load(tmp_path).recommend(history, k=np.count_nonzero(expected))
    np.testing.assert_allclose(np.exp(table["score"] - 100), expected[table["item"].str.slice(1).cast(int)], rtol=2e-3)


def test_markov_counts_transitions_between_baskets(tmp_path):
    rows = [
        (user, item, START_SECONDS + (user + index) * DAY_SECONDS)
        for user in range(30)
        for index, basket in enumerate(["ab", "cd", "ef"])
        for item in basket
    ]
    frame = pl.DataFrame(rows, ["user", "item", "time"], orient="row")
    jaxrec.train(create_config("markov", train__next_basket=True), tmp_path, frame)
    table = jaxrec.load(tmp_path).recommend([[("a", START_SECONDS), ("b", START_SECONDS)]], k=2)
    assert sorted(table["item"]) == ["c", "d"]
    np.testing.assert_allclose(np.exp(table["score"] - 100), 60, atol=2)


def test_only_the_option_completes_the_current_basket(get_run, tmp_path):
    run_directory, cart_seconds = get_run("frequent_items"), START_SECONDS + DAY_SECONDS
    history = pl.DataFrame({"user": "u", "item": ["i1", "i2", "i2"], "time": [START_SECONDS] * 2 + [cart_seconds]})
    recommender = jaxrec.load(run_directory)
    assert recommender.recommend(history, k=2, at=cart_seconds)["item"].to_list() == ["i2", "i1"]
    completions = recommender.recommend(history, k=100, complete_basket=True)["item"].to_list()
    assert completions[0] == "i1" and "i2" not in completions
    assert not {"i1", "i2"} & set(recommender.recommend([["i1", "i2"]], k=100, complete_basket=True)["item"])

    history.write_csv(tmp_path / "cart.csv")
    paths = [f"--workdir={run_directory}", f"--input={tmp_path / 'cart.csv'}", f"--output={tmp_path / 'top.csv'}"]
    main(["recommend", *paths, "--k=100", "--complete-basket"])
    assert pl.read_csv(tmp_path / "top.csv")["item"].to_list() == completions


@pytest.mark.slow
def test_sparse_updates_give_the_dense_loss_of_the_first_step(orders, tmp_path):
    losses = []
    for is_sparse in False, True:
        settings = {"train__epochs": 1, "train__batch_size": 10_000, "train__refit": False}
        directory = tmp_path / str(is_sparse)
        jaxrec.train(create_config("tempo", train__sparse_updates=is_sparse, **settings), directory, orders)
        losses += list_losses(directory)
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


@pytest.mark.slow
def test_typed_run_with_sparse_updates_keeps_its_repurchase_scores_through_an_update(orders, tmp_path):
    events = orders.with_columns(
        event=pl.when(pl.int_range(pl.len()) % 4 == 1).then(pl.lit("view")).otherwise(pl.lit("buy"))
    )
    config = create_config("tempo", train__sparse_updates=True, train__refit=False, train__epochs=1, model__blocks=0)
    jaxrec.train(config, tmp_path / "old", events.filter(pl.col("time") < START_SECONDS + 180 * DAY_SECONDS))
    jaxrec.update(tmp_path / "old", events, tmp_path / "new")
    old, new = (load_selected_params(RunDirectory(tmp_path / name))["repurchase_scorer"] for name in ("old", "new"))
    assert old["key_weights"]["kernel"].any()
    assert not np.array_equal(new["key_weights"]["kernel"], old["key_weights"]["kernel"])


@pytest.fixture(scope="module")
def file_settings(orders, tmp_path_factory):
    path = tmp_path_factory.mktemp("orders") / "orders.csv"
    orders.write_csv(path)
    settings = {"data.path": str(path), "train.next_basket": True, "train.refit": False, "train.sparse_updates": True}
    return TINY | settings | {"model.blocks": 0, "train.validate_every": 2, "loss.negatives": 16}


@pytest.mark.slow
@pytest.mark.usefixtures("exact_products")
def test_parallel_and_sharded_runs_have_the_losses_of_a_single_run(file_settings, tmp_path):
    jaxrec.train(jaxrec.get_config("log:tempo", file_settings), tmp_path / "single")
    expected = list_losses(tmp_path / "single")
    jaxrec.sweep(
        [jaxrec.Sweep(["log"], ["tempo"], seeds=[0, 1], overrides=file_settings)], tmp_path / "sweep", parallel_runs=2
    )
    np.testing.assert_allclose(list_losses(tmp_path / "sweep/log/tempo/seed0"), expected, rtol=1e-3)

    flags = [f"--config.{name}={value}" for name, value in (file_settings | {"train.item_shards": 2}).items()]
    command = [sys.executable, "-m", "jaxrec.main", "--config=log:tempo", f"--workdir={tmp_path / 'sharded'}", *flags]
    subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}, check=True)
    np.testing.assert_allclose(list_losses(tmp_path / "sharded"), expected, rtol=1e-3)
