"""Event types and weights, from reading to serving."""

import json

import jax
import numpy as np
import polars as pl
import pytest
from builders import (
    create_random_params,
    create_tiny_config,
    get_item_ids,
    mark_slow_except,
    to_dotted_names,
)
from jax import export as jax_export

import jaxrec
from jaxrec.common.errors import JaxrecError
from jaxrec.config.data import create_splitter
from jaxrec.config.evaluation import resolve_eval_config
from jaxrec.config.models import build_catalog, build_model
from jaxrec.config.recipes import RECIPES
from jaxrec.config.training_components import build_batch_generator, build_losses
from jaxrec.data.event_types import is_negative_type, is_purchase_type
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.columns import parse_interactions
from jaxrec.data.readers.files import read_interaction_files
from jaxrec.data.sequences import MASK, TYPE_COLUMN
from jaxrec.data.splitting import create_dataset
from jaxrec.evaluation.examples import EvaluationExamples
from jaxrec.models.probing import create_probe_batch
from jaxrec.objectives.loss import ModelOutputs
from jaxrec.objectives.objective import Objective
from jaxrec.storage.migrations import migrate_config
from jaxrec.workflows.datasets import load_run_dataset

START = 1_700_000_000
NEURAL_RECIPES = [name for name, recipe in RECIPES.items() if recipe.model.learns]


def create_log(*histories):
    """Returns a user for each string of `ITEM:TYPE` events, which are one minute apart."""
    rows = [
        (f"u{user}", *event.split(":"), START + 60 * index)
        for user, history in enumerate(histories)
        for index, event in enumerate(history.split())
    ]
    return pl.DataFrame(rows, ["user", "item", "event", "time"], orient="row")


def create_shop_log():
    """In each visit, a user views or carts four random items, one of them in the cart, and then buys that one."""
    rng, rows = np.random.default_rng(0), []
    for user in range(240):
        items = rng.choice(60, (3, 4), replace=False)
        for visit, day in enumerate(np.sort(rng.choice(100, 3, replace=False))):
            cart_index = rng.integers(4)
            events = [(item, "cart" if index == cart_index else "view") for index, item in enumerate(items[visit])]
            for index, (item, name) in enumerate([*events, (items[visit, cart_index], "buy")]):
                rows.append((f"u{user}", f"i{item}", name, int(START + 86_400 * day + 60 * index), 1 + index))
    return pl.DataFrame(rows, ["user", "item", "event", "time", "quantity"], orient="row")


def build_dataset(log, recipe="tempo", **overrides):
    learns = RECIPES[recipe].model.learns
    config = create_tiny_config(recipe) if learns else jaxrec.get_config(f"log:{recipe}")
    config = config.override({"data.split": "leave_one_out"} | to_dotted_names(overrides))
    interactions = parse_interactions(log, config.data, "log", for_training=True)
    return config, create_dataset(interactions, config.data, create_splitter(config))


def generate_epoch(log, recipe="tempo", **overrides):
    config, dataset = build_dataset(log, recipe, **overrides)
    catalog = build_catalog(config, dataset)
    return config, catalog, build_batch_generator(config, dataset.train, catalog).generate_epoch(0)


@pytest.fixture(scope="module")
def shop_log():
    return create_shop_log()


@pytest.fixture(scope="module")
def typed_run(tmp_path_factory, shop_log):
    path = tmp_path_factory.mktemp("event_types")
    shop_log.write_csv(path / "log.csv")
    overrides = {"data__path": str(path / "log.csv"), "train__refit": False, "train__epochs": 12}
    config = create_tiny_config("tempo", **overrides, train__validate_every=12, train__learning_rate=0.02)
    results = jaxrec.train(config, path / "run")
    return path, results, jaxrec.load(path / "run")


@pytest.mark.parametrize("column", ["event", "event_type", "Event Name", "behavior_type", "action"])
def test_type_column_is_found_and_counted(column):
    log = create_log("a:View b:view a:buy").rename({"event": column})
    assert f"from {column!r} (data.event_type_column): view (2), buy (1)." in jaxrec.audit(log).notes[0]


def test_audit_lists_types_and_counts_only_repeated_targets():
    figures = jaxrec.audit(create_log("a:view a:view a:buy a:buy", "a:view b:buy c:buy")).figures
    assert figures["event_types"] == {"buy": 4, "view": 3}
    assert (figures["target_event_types"], figures["repeats"]) == (["buy"], 0.25)


@pytest.mark.parametrize("name", ["buy", "purchase", "transaction", "orders", "order completed", "in_app_purchase"])
def test_purchase_names(name):
    assert is_purchase_type(name) and not is_negative_type(name)


@pytest.mark.parametrize("name", ["remove_from_cart", "return", "order returned", "purchase_refund", "unfollow"])
def test_negative_names(name):
    assert is_negative_type(name) and not is_purchase_type(name)


@pytest.mark.parametrize("name", ["view", "begin_checkout", "view_order", "return_visit", "unlock", "4"])
def test_neutral_names(name):
    assert not is_negative_type(name) and not is_purchase_type(name)


def test_all_but_negative_types_are_targets_without_a_purchase():
    _, dataset = build_dataset(create_log("a:view b:cart b:remove_from_cart c:view d:view", "a:view b:view"))
    assert dataset.metadata.event_types.target_names == ("view", "cart")


def test_event_types_drops_and_counts_other_types(shop_log):
    _, dataset = build_dataset(shop_log, data__event_types="buy,Cart")
    assert dataset.metadata.event_types.names == ("buy", "cart")
    assert any("Dropped 2,160 events" in note and "view (2,160)" in note for note in dataset.metadata.notes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data__target_event_types": "purchase"}, "has 'purchase', but the types that are read are"),
        ({"data__event_types": "view", "data__target_event_types": "buy"}, "has 'buy'"),
        ({"data__event_type_column": "kind"}, "must name a column"),
        ({"data__event_type_column": "", "data__event_types": "buy"}, "has no event types"),
        ({"data__history_event_types": "view"}, "must include the target types"),
        ({"data__weight_column": "event"}, "is not a finite number, which data.weight_column requires"),
    ],
)
def test_invalid_options_are_rejected(shop_log, overrides, message):
    with pytest.raises(JaxrecError, match=message):
        generate_epoch(shop_log, **overrides)


def test_negative_weight_is_rejected_with_its_row(shop_log):
    with pytest.raises(JaxrecError, match="row 1, column 'quantity': '-1' is negative"):
        build_dataset(shop_log.with_columns(pl.col("quantity") - 2), data__weight_column="quantity")


@pytest.mark.parametrize("codes", [[1, 4, None], [1.0, 4.0, None], ["1.0", "4", "NULL"]])
def test_numeric_codes_are_types(codes):
    log = create_log("a:view a:buy b:buy").with_columns(event=pl.Series(codes))
    figures = jaxrec.audit(log, {"data.target_event_types": "4"}).figures
    assert (figures["event_types"], figures["target_event_types"]) == ({"(missing)": 1, "1": 1, "4": 1}, ["4"])


def test_blank_weight_is_one():
    log = create_log("a:view a:buy").with_columns(quantity=pl.Series(["", "3"]))
    interactions = parse_interactions(log, DataConfig(weight_column="quantity"), "log", for_training=True)
    assert interactions.events["extra._weight"].to_list() == [1, 3]


def test_column_with_many_values_is_ignored_with_a_note(shop_log):
    _, dataset = build_dataset(shop_log.with_columns(event=pl.int_range(pl.len())))
    assert dataset.metadata.event_types is None and "Ignored 'event'" in dataset.metadata.notes[0]


@pytest.mark.parametrize(
    "record",
    [
        {"user": 1, "item": 2, "time": START, "event": "Orders"},
        {"session": 1, "events": [{"aid": 2, "ts": START, "type": "orders"}]},
        {"user": 1, "time": START, "event_name": "orders", "items": [{"item_id": 2}]},
    ],
)
def test_types_are_read_from_json_lines(tmp_path, record):
    (tmp_path / "log.jsonl").write_text(json.dumps(record) + "\n")
    assert read_interaction_files(tmp_path / "log.jsonl", DataConfig()).events["event_type"].to_list() == ["orders"]


def test_view_and_purchase_at_one_time_are_not_duplicates(shop_log):
    views = shop_log.filter(pl.col("event") == "buy").with_columns(event=pl.lit("view"))
    _, dataset = build_dataset(pl.concat([shop_log, views, views]))
    assert len(dataset.events.item_indices) == len(shop_log) + len(views)


def test_dropping_repeats_keeps_views_and_first_purchases():
    _, dataset = build_dataset(create_log("a:view a:view a:buy a:buy b:buy", "a:buy"), data__repeats="drop")
    assert get_item_ids(dataset, dataset.events)["u0"] == list("aaab")


def test_fingerprint_depends_on_types_only_if_they_are_read(shop_log):
    def compute_fingerprint(log, **overrides):
        return build_dataset(log, data__split="time", **overrides)[1].fingerprint

    untyped = compute_fingerprint(shop_log.drop("event"))
    assert compute_fingerprint(shop_log, data__event_type_column="") == untyped
    other_targets = compute_fingerprint(shop_log, data__target_event_types="cart")
    assert len({untyped, compute_fingerprint(shop_log), other_targets}) == 3


def test_earlier_run_formats_ignore_the_column():
    settings = {"data.duplicates": "keep", "eval.targets": "last"}
    assert migrate_config({"format": 2, "settings": settings}, None)["settings"]["data.event_type_column"] == ""


@pytest.mark.parametrize("tied_events", ["sequence", "basket"])
def test_leave_one_out_holds_out_the_last_two_target_events(tied_events):
    log = create_log("a:view b:buy c:view d:view c:buy e:view", "a:view b:view c:buy")
    config, dataset = build_dataset(log, eval__tied_events=tied_events)
    assert get_item_ids(dataset, dataset.train) == {"u0": ["a"], "u1": list("abc")}
    examples = EvaluationExamples(dataset, "test", resolve_eval_config(config, dataset.metadata))
    assert dataset.item_ids.gather(examples.item_indices - 1).to_list() == ["c"]
    assert examples.histories.lengths.tolist() == [4] and not examples.is_repeat.any()
    assert sorted(dataset.item_ids.gather(examples.negatives["sampled"][0, :3] - 1)) == list("ade")


def test_popularity_counts_only_target_events():
    config, dataset = build_dataset(create_log("a:view a:view b:buy c:buy d:buy", "a:view"), "popularity")
    catalog = build_catalog(config, dataset)
    counts = build_model(config, catalog).count(dataset.train)["item_counts"]
    assert catalog.item_ids.filter(counts[1:] > 0).to_list() == ["b"]
    assert np.array_equal(catalog.popularity > 0, counts > 0)


@pytest.mark.parametrize(("history_types", "expected"), [("", "c"), ("view", "b")])
def test_repeat_last_skips_negative_and_unread_types(tmp_path, history_types, expected):
    log = create_log(*["a:view b:view c:cart d:remove_from_cart e:buy f:buy"] * 2, "a:buy")
    overrides = {"data.split": "leave_one_out", "data.history_event_types": history_types}
    jaxrec.train(jaxrec.get_config("log:repeat_last", overrides), tmp_path / "run", log)
    assert jaxrec.load(tmp_path / "run").recommend(log.head(4), k=1)["item"].to_list() == [expected]


@pytest.mark.parametrize("recipe", mark_slow_except(NEURAL_RECIPES, "tempo", "temproxrec"))
def test_every_neural_model_reads_types_except_at_masked_positions(shop_log, recipe):
    config, dataset = build_dataset(shop_log, recipe)
    model = build_model(config, build_catalog(config, dataset))
    batch, params = create_probe_batch(model), create_random_params(model)
    encode = jax.jit(lambda types: model.apply({"params": params}, batch._replace(event_types=types))[0].hidden)
    expected = encode(batch.event_types)
    assert not np.allclose(encode(np.where(batch.items > 0, batch.event_types % 3 + 1, 0)), expected)
    assert np.array_equal(encode(np.where(batch.items == MASK, 2, batch.event_types)), expected)


def test_masked_positions_have_no_type(shop_log):
    inputs = generate_epoch(shop_log, "bert4rec")[2].inputs
    assert (inputs.items == MASK).any() and np.array_equal(inputs.event_types > 0, inputs.items > 0)


@pytest.mark.parametrize("auxiliary_weight", [0, 0.25])
def test_label_weights_follow_types_and_the_weight_column(shop_log, auxiliary_weight):
    log = shop_log.with_columns(pl.col("event").replace("cart", "remove_from_cart"))
    overrides = {"data__weight_column": "quantity", "data__extra_columns": "quantity"}
    _, _, epoch = generate_epoch(log, loss__auxiliary_weight=auxiliary_weight, **overrides)
    has_label = epoch.labels > 0
    type_indices = epoch.columns[TYPE_COLUMN][has_label]  # buy, remove_from_cart, view
    assert set(type_indices) == ({1, 3} if auxiliary_weight else {1})
    expected = epoch.columns["quantity"][has_label] * np.where(type_indices == 1, 1, auxiliary_weight)
    np.testing.assert_allclose(epoch.label_weights[has_label], expected / expected.mean(), rtol=1e-5)


@pytest.mark.parametrize("kind", mark_slow_except(["softmax", "binary", "sampled_softmax", "gbce"], "softmax", "gbce"))
def test_label_weights_scale_the_loss_and_its_gradient(shop_log, kind):
    overrides = {"loss__kind": kind, "loss__auxiliary_weight": 0.5, "model__blocks": 0}
    config, catalog, epoch = generate_epoch(shop_log, "sasrec_softmax", **overrides)
    model, batch = build_model(config, catalog), jax.tree.map(lambda values: values[0], epoch)
    (loss,), key = build_losses(config, catalog.item_count), jax.random.key(0)

    @jax.jit
    @jax.value_and_grad
    def differentiate(params, batch):
        query, score_function = model.apply({"params": params}, batch.inputs)
        return loss.compute_loss(ModelOutputs((query,), score_function, params, None), batch, key)

    params, is_selected = create_random_params(model), batch.columns[TYPE_COLUMN] == 1
    actual = differentiate(params, batch.replace(label_weights=np.float32(3) * is_selected))
    ones = np.ones_like(batch.label_weights)
    expected = differentiate(params, batch.replace(labels=batch.labels * is_selected, label_weights=ones))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, 3 * y, rtol=1e-3, atol=1e-3), actual, expected)


def test_weights_scale_the_contrastive_loss(shop_log):
    overrides = {"data__weight_column": "quantity", "loss__weight": 0, "model__blocks": 0}
    config, catalog, epoch = generate_epoch(shop_log, "temproxrec", **overrides)
    model, batch = build_model(config, catalog), jax.tree.map(lambda values: values[0], epoch)
    objective, params = Objective(model, build_losses(config, catalog.item_count)), create_random_params(model)

    def compute_loss(weights):
        return objective.compute_loss(params, batch.replace(input_weights=weights), None, [1], jax.random.key(0))

    map_weights = jax.jit(jax.vmap(compute_loss, axis_name="devices"))
    actual, expected = (map_weights(scale * batch.input_weights[None]) for scale in (2, 1))
    assert expected > 0 and np.allclose(actual, 2 * expected)


@pytest.mark.slow
def test_records_and_cache_keep_types_and_weights(tmp_path, monkeypatch, shop_log):
    monkeypatch.setenv("JAXREC_TFDS_RECORDS", "1")
    shop_log.write_csv(tmp_path / "log.csv")
    config, expected = build_dataset(shop_log, data__path=str(tmp_path / "log.csv"), data__weight_column="quantity")
    for _ in "records", "cache":
        actual = load_run_dataset(config)
        assert (actual.fingerprint, actual.metadata.event_types) == (
            expected.fingerprint,
            expected.metadata.event_types,
        )


def test_model_learns_that_the_carted_item_is_bought(typed_run):
    _, results, _ = typed_run
    assert results["test"]["full"]["hr@1"] > 0.8  # at most 0.25 without the types
    assert results["test"]["repeated_share"] == 0 and results["test"]["protocol"]["exclude_seen"]


def test_recommend_excludes_only_purchases(typed_run):
    items = typed_run[2].recommend([[("i1", None, "buy"), ("i2", None, "Cart"), ("i3", None, "view")]], k=60)["item"]
    assert items[0] == "i2" and "i3" in items and "i1" not in items


def test_untyped_events_are_read_as_the_first_target_type(typed_run):
    recommender = typed_run[2]
    expected = recommender.recommend([[("i1", START, "buy"), ("i2", START + 60, "buy")]]).drop("user")
    assert recommender.recommend([[("i1", START), ("i2", START + 60)]]).drop("user").equals(expected)
    assert recommender.recommend(create_log("i1:view i2:view").drop("event")).drop("user").equals(expected)


def test_unknown_types_are_dropped(typed_run):
    recommender = typed_run[2]
    expected = recommender.recommend(create_log("i1:cart")).drop("user")
    assert recommender.recommend(create_log("i1:cart i2:share")).drop("user").equals(expected)
    assert recommender.recommend([[("i2", START + 60, "share"), ("i1", START, "cart")]]).drop("user").equals(expected)
    assert recommender.recommend(create_log("i2:share"))["popular"].all()


def test_partly_typed_histories_are_rejected(typed_run):
    with pytest.raises(JaxrecError, match="2 events but only 1 event types"):
        typed_run[2].recommend([[("i1", START, "buy"), ("i2", START)]])


def test_recommend_file_equals_recommend(typed_run, shop_log):
    path, _, recommender = typed_run
    jaxrec.recommend_file(recommender, path / "log.csv", path / "lists.parquet")
    assert pl.read_parquet(path / "lists.parquet")["item"].equals(recommender.recommend(shop_log)["item"])


def test_exported_scorer_takes_types(typed_run):
    path, _, recommender = typed_run
    jaxrec.export(recommender, path / "export")
    metadata = json.loads((path / "export/export.json").read_text())
    assert metadata["event_types"] == ["buy", "cart", "view"]
    item_ids = pl.read_parquet(path / "export/item_vectors.parquet")["item"].to_list()
    items, ticks, types = np.zeros((3, 1, metadata["max_len"]), np.int32)
    items[0, -3:], types[0, -3:] = [item_ids.index(item) + 1 for item in ("i1", "i2", "i3")], [0, 2, 3]
    ticks[0, -3:] = START + 60 * np.arange(3) - metadata["day_zero"]
    scorer = jax_export.deserialize(bytearray((path / "export/scorer.jaxexport").read_bytes()))
    scores = np.asarray(scorer.call(items, ticks, ticks[:, -1], types)[0][0])
    expected = recommender.recommend(create_log("i1:buy i2:cart i3:view"), at=START + 120)
    np.testing.assert_allclose(scores[list(map(item_ids.index, expected["item"]))], expected["score"], atol=1e-4)


def test_exported_split_reproduces_the_targets_and_the_scores(typed_run):
    path, results, recommender = typed_run
    paths = jaxrec.export_split(path / "run", path / "split")
    config = jaxrec.get_config("log:popularity", json.loads(paths["split"].read_text())["settings"])
    assert load_run_dataset(config).metadata.event_types == recommender.catalog.event_types
    request_times = dict(pl.read_csv(paths["test_requests"]).select("user", "time").iter_rows())
    lists = recommender.recommend(pl.read_csv(paths["test_histories"]), at=request_times, exclude_seen=False, k=20)
    scored = jaxrec.score(path / "run", lists, "tool", path / "scored")
    assert scored["test"]["full"]["ndcg@10"] == pytest.approx(results["test"]["full"]["ndcg@10"])
