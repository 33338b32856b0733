"""Serving with an item table: items added after training, conditions on attributes, and the content baseline."""

import jax.export
import numpy as np
import polars as pl
import pytest
from builders import create_frame, create_tiny_config

import jaxrec
from jaxrec.common.errors import JaxrecError

pytestmark = pytest.mark.xdist_group("serving_items")

TOPICS = {"Clothes": "cotton shirt", "Kitchen": "steel pan", "Garden": "rubber hose"}
ITEM_COUNT = 30  # the last three have no event


def create_items(indices):
    """Item `i` has the topic `i % 3`, and a price of `i`."""
    categories = [list(TOPICS)[index % 3] for index in indices]
    return pl.DataFrame(
        {
            "item": [f"i{index}" for index in indices],
            "title": [TOPICS[category] for category in categories],
            "category": categories,
            "tags": ["new|on sale" if index % 10 == 0 else "new" for index in indices],
            "price": list(indices),
        }
    )


def get_numbers(table):
    return sorted(int(item_id[1:]) for item_id in table["item"])


def train_run(recipe, directory, **overrides):
    """Each user has events with only one topic."""
    rng = np.random.default_rng(0)
    log = create_frame([3 * rng.choice(9, 5, replace=False) + user % 3 for user in range(150)])
    log = log.with_columns(item=pl.format("i{}", "item"))
    create_items(range(ITEM_COUNT)).write_csv(directory / "items.csv")
    config = create_tiny_config(recipe, data__items_path=directory / "items.csv", **overrides)
    jaxrec.train(config.override({"data.split": "leave_one_out"}), directory / "run", log)
    (directory / "items.csv").unlink()  # serving reads only the run directory
    return directory / "run"


@pytest.fixture(scope="module")
def content_run(tmp_path_factory):
    return train_run("content_neighbours", tmp_path_factory.mktemp("content"))


@pytest.fixture(scope="module")
def tempo_run(tmp_path_factory):
    overrides = {"train__epochs": 12, "train__validate_every": 12, "train__learning_rate": 0.02}
    return train_run("tempo", tmp_path_factory.mktemp("tempo"), **overrides)


@pytest.fixture(scope="module")
def recommender(content_run):
    return jaxrec.load(content_run)


@pytest.fixture(scope="module", params=["content_run", pytest.param("tempo_run", marks=pytest.mark.slow)])
def extended(request):
    """A recommender to which the items 30 to 32 were added."""
    return jaxrec.load(request.getfixturevalue(request.param), items=create_items(range(25, 33)))


def test_content_baseline_ranks_the_topic_first_including_cold_items(recommender):
    assert get_numbers(recommender.recommend([["i1"]], k=9)) == list(range(4, ITEM_COUNT, 3))


def test_content_baseline_weights_recent_items_more(recommender):
    assert {number % 3 for number in get_numbers(recommender.recommend([["i1", "i2"]], k=5))} == {2}


def test_content_baseline_requires_an_item_table(tmp_path):
    with pytest.raises(JaxrecError, match="needs an item table"):
        jaxrec.train(create_tiny_config("content_neighbours"), tmp_path, create_frame([[1, 2, 3, 4]] * 20))


def test_added_items_are_ranked_by_their_features(extended):
    actual = extended.recommend([["i0", "i3"], ["i1", "i4"], ["i2", "i5"]], k=1, allowed=["i30", "i31", "i32"])
    assert actual["item"].to_list() == ["i30", "i31", "i32"]


def test_added_item_counts_in_a_history(extended):
    actual = extended.recommend([["i31"]], k=3)
    assert not actual["popular"].any() and {number % 3 for number in get_numbers(actual)} == {1}


def test_similar_items_include_added_items(extended):
    assert extended.similar_items("i31", k=1, allowed=["i3", "i4", "i5"])["item"].to_list() == ["i4"]
    assert extended.similar_items("i4", k=1, allowed=["i30", "i31", "i32"])["item"].to_list() == ["i31"]


def test_adding_items_leaves_the_scores_of_other_items(extended):
    original = jaxrec.load(extended.run_directory.path).recommend([["i1", "i28"]], k=99)
    actual = original.join(extended.recommend([["i1", "i28"]], k=99), on="item")
    assert len(actual) == len(original)
    np.testing.assert_allclose(actual["score_right"], actual["score"], atol=1e-4)


def test_export_scores_added_items_as_recommend_does(extended, tmp_path):
    jaxrec.export(extended, tmp_path)
    item_ids = pl.read_parquet(tmp_path / "item_vectors.parquet")["item"]
    scorer = jax.export.deserialize(bytearray((tmp_path / "scorer.jaxexport").read_bytes()))
    items, ticks = np.zeros((2, 1, extended.config.data.max_len), np.int32)
    items[0, -1], ticks[0, -1] = item_ids.index_of("i31") + 1, 10**9
    scores = np.asarray(scorer.call(items, ticks, ticks[:, -1])[0][0])
    time = 10**9 + extended.catalog.time_encoder.origin_seconds
    expected = extended.recommend([[("i31", time)]], k=99, at=time)
    assert len(item_ids) == 33
    np.testing.assert_allclose(
        scores[[item_ids.index_of(item) for item in expected["item"]]], expected["score"], atol=1e-3
    )


def test_later_table_replaces_the_features_of_cold_items_only(content_run):
    recommender = jaxrec.load(content_run)
    recommender.add_items(create_items([2, 5]).with_columns(item=pl.Series(["i3", "i27"])))
    assert {3, 27} & set(get_numbers(recommender.similar_items("i2", k=10))) == {27}


def test_table_of_other_columns_serves_only_conditions(content_run, capsys):
    recommender = jaxrec.load(content_run, items={"sku": ["i1", "i4", "i99"], "in_stock": [True, False, True]})
    assert "its 1 new items are not added" in capsys.readouterr().err
    assert get_numbers(recommender.recommend([["i7"]], allowed="in_stock=true")) == [1]


def test_items_are_rejected_for_a_model_without_features(tmp_path):
    with pytest.raises(JaxrecError, match="reads no item features"):
        jaxrec.load(train_run("popularity", tmp_path), items=create_items([40]))


@pytest.mark.parametrize(
    ("allowed", "blocked", "expected"),
    [
        ("category=kitchen", "price>=10", [1, 4, 7]),
        ("Tags = On Sale", None, [0, 10, 20]),
        (["price<2", "i5", "price=7.0"], None, [0, 1, 5, 7]),
        ("price<=6", "category!=Garden", [2, 5]),
    ],
)
def test_conditions_select_items(recommender, allowed, blocked, expected):
    assert get_numbers(recommender.recommend([["i9"]], k=99, allowed=allowed, blocked=blocked)) == expected


@pytest.mark.parametrize(
    "allowed",
    [
        {"a": ["price<2"], "b": ["i5", "tags=on sale"], "c": ["price<2"]},
        pl.DataFrame({"user": ["a", "b", "b", "c"], "item": ["price<2", "i5", "tags=on sale", "price<2"]}),
    ],
)
def test_conditions_may_differ_by_user(recommender, allowed):
    actual = recommender.recommend(dict.fromkeys("abcd", ("i9",)), allowed=allowed)
    assert [get_numbers(actual.filter(user=user)) for user in "abcd"] == [[0, 1], [0, 5, 10, 20], [0, 1], []]


def test_condition_reads_the_newest_value(content_run):
    recommender = jaxrec.load(content_run, items={"item": ["i0", "i20"], "price": [50, 1]})
    assert get_numbers(recommender.recommend([["i9"]], allowed="price<3")) == [1, 2, 20]


@pytest.mark.parametrize(
    ("blocked", "message"), [("categry=Garden", "The attributes are.*category"), ("price<cheap", "not a number")]
)
def test_invalid_condition_is_rejected(recommender, blocked, message):
    with pytest.raises(JaxrecError, match=message):
        recommender.recommend([["i9"]], blocked=blocked)


def test_condition_that_no_item_satisfies_is_reported(recommender, capsys):
    recommender.recommend([["i9"]], blocked="category=Gardn")
    assert "No item satisfies the condition 'category=Gardn'" in capsys.readouterr().err


def test_command_adds_items_and_combines_conditions_with_files(content_run, cli, tmp_path):
    create_items(range(33)).write_csv(items_path := tmp_path / "today.csv")
    (tmp_path / "input.csv").write_text("user,item\nann,i1\n")
    (tmp_path / "blocked.txt").write_text("i28\n")
    flags = ["recommend", "--workdir", content_run, "--input", tmp_path / "input.csv", "--items", items_path]
    flags += ["--allowed", "category=Kitchen", "--blocked", "price<25", "--blocked", tmp_path / "blocked.txt"]
    status, _, errors = cli(*flags, "--output", tmp_path / "top.csv")
    assert status == 0 and "Added 3 new items" in errors
    assert get_numbers(pl.read_csv(tmp_path / "top.csv")) == [25, 31]
    assert cli(*flags, "--output", items_path)[0] != 0 and len(pl.read_csv(items_path)) == 33
