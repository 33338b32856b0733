"""Every recipe learns the signal in its data and no more, and serves the model that was tested."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
import jax.export
import numpy as np
import polars as pl
import pytest
from builders import create_frame, create_tiny_config, mark_slow_except

import jaxrec
from jaxrec.config.files import BUILT_IN_CONFIG_DIRECTORY
from jaxrec.config.recipes import RECIPES
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import load_selected_params
from jaxrec.workflows.train import open_run

ITEM_COUNT, USER_COUNT = 120, 1200
LONG_TRAINING_OVERRIDES = {
    "sasrec": {"train.epochs": 30},
    "gsasrec": {"train.epochs": 60},
    "temproxrec": {"train.epochs": 25, "model.dim": 64, "train.learning_rate": 0.005},  # for its four heads
}
# content_neighbours needs an item table, and is tested in test_serving_items.py.
TESTED_RECIPES = [name for name in RECIPES if name not in ("bert4rec", "sasrec_softmax", "content_neighbours")]
REPRESENTATIVE_RECIPES = ("tempo", "sasrec")  # the tests of all others are marked as slow
# These recommend repeats from whole histories. test_next_basket.py tests their scores and their export.
WINDOWED_RECIPES = [name for name in TESTED_RECIPES if name not in ("frequent_items", "tifu_knn")]
SEQUENTIAL_RECIPES = [name for name in WINDOWED_RECIPES if name not in ("popularity", "trending", "repeat_last")]
# The others differ from SASRec only in training.
EXPORTED_RECIPES = [name for name in WINDOWED_RECIPES if name not in ("sasrec_sampled", "gsasrec")]
DOT_PRODUCT_RECIPES = [name for name in EXPORTED_RECIPES if name not in ("markov", "item_neighbours")]


def create_sequences():
    """Even users follow a cycle through the items, and odd users choose at random."""
    rng, sequences = np.random.default_rng(0), []
    for user, length in enumerate(rng.integers(5, 17, USER_COUNT)):
        if user % 2:
            sequences.append(rng.choice(ITEM_COUNT, length, replace=False))
        else:
            sequences.append((rng.integers(ITEM_COUNT) + np.arange(length)) % ITEM_COUNT)
    return sequences


def swap_held_out_items(sequences):
    """Gives each user the validation and test items of the next user."""
    next_sequences = sequences[1:] + sequences[:1]
    return [[*items[:-2], *next_items[-2:]] for items, next_items in zip(sequences, next_sequences, strict=True)]


INTERACTIONS = create_frame(create_sequences())
SWAPPED_INTERACTIONS = create_frame(swap_held_out_items(create_sequences()))
IS_TEST_EVENT = pl.col("time") == pl.col("time").max().over("user")

USER_EVENTS = [INTERACTIONS.filter(user=f"u{user}").select("item", "time").rows() for user in range(3)]
EXPORT_HISTORIES = [[], USER_EVENTS[0][:1], USER_EVENTS[1], USER_EVENTS[2] * 3]
TIMES_DURING_TRAINING = USER_EVENTS[1][2][1] + 3600, USER_EVENTS[1][3][1]  # between two events, and at one
TIME_AFTER_TRAINING = 19_000 * 86_400


def create_config(recipe):
    overrides = {"data.split": "leave_one_out", "model.dim": 32, "loss.negatives": 32, "train.learning_rate": 0.01}
    overrides |= {"train.epochs": 10, "train.validate_every": 100, "train.batch_size": 64, "loss.mask_rate": 0.4}
    config = create_tiny_config(recipe).override(overrides | LONG_TRAINING_OVERRIDES.get(recipe, {}))
    return config.override({"model.dropout": 0.1} if config.model.learns else {})


class ExportedFiles:
    """Serves from an export directory without jaxrec."""

    def __init__(self, directory):
        self.metadata = json.loads((directory / "export.json").read_text())
        table = pl.read_parquet(directory / "item_vectors.parquet")
        self.item_ids, self.item_vectors = table["item"].to_list(), table["vector"].to_numpy()
        self._scorer = jax.export.deserialize(bytearray((directory / "scorer.jaxexport").read_bytes()))

    def score_histories(self, histories, request_time):
        """Returns the scores and the query vectors."""
        items, seconds = np.zeros((2, len(histories), self.metadata["max_len"]), np.int64)
        for row, history in enumerate(histories):
            recent_events = sorted(history, key=lambda event: event[1])[-self.metadata["max_len"] :]
            for column, (item_id, timestamp) in enumerate(recent_events, -len(recent_events)):
                items[row, column], seconds[row, column] = self.item_ids.index(item_id) + 1, timestamp
        request_days = self._convert_to_days(np.full(len(histories), request_time))
        return map(np.asarray, self._scorer.call(items.astype(np.int32), self._convert_to_days(seconds), request_days))

    def _convert_to_days(self, seconds):
        return (seconds // self.metadata["seconds_per_day"] - self.metadata["day_zero"]).astype(np.int32)


@dataclass
class Run:
    """A trained run. Each derived result is computed once, for all tests."""

    path: Path

    @cached_property
    def recommender(self):
        return jaxrec.load(self.path)

    @cached_property
    def test_ranks(self):
        ranks = RunDirectory(self.path).read_table("ranks/test.parquet")
        return ranks.with_columns(is_cyclic=pl.col("user").str.slice(1).cast(pl.Int32) % 2 == 0)

    @cached_property
    def full_rankings(self):
        """Every user's recommendations at the time of the test event."""
        request_times = dict(INTERACTIONS.filter(IS_TEST_EVENT).select("user", "time").rows())
        return self.recommender.recommend(INTERACTIONS.filter(~IS_TEST_EVENT), k=ITEM_COUNT, at=request_times)

    @cached_property
    def exported_files(self):
        jaxrec.export(self.recommender, self.path.parent / "export")
        return ExportedFiles(self.path.parent / "export")


def fit_run(config, path, interactions):
    with open_run(config, path, interactions) as run:
        run.fit()
    return Run(path)


@pytest.fixture(scope="module")
def runs_by_recipe():
    return {}


@pytest.fixture
def trained_run(recipe, runs_by_recipe, tmp_path_factory):
    if recipe not in runs_by_recipe:
        path = tmp_path_factory.mktemp(recipe) / "run"
        jaxrec.train(create_config(recipe), path, INTERACTIONS)
        runs_by_recipe[recipe] = Run(path)
    return runs_by_recipe[recipe]


def parametrize_recipes(recipes):
    """The tests of one recipe run on one worker, so that they share its run and its compiled functions."""
    parameters = [
        pytest.param(recipe, marks=[*parameter.marks, pytest.mark.xdist_group(f"every_model_{recipe}")])
        for recipe, parameter in zip(recipes, mark_slow_except(recipes, *REPRESENTATIVE_RECIPES), strict=True)
    ]
    return pytest.mark.parametrize("recipe", parameters)


@parametrize_recipes(TESTED_RECIPES)
def test_hit_rate_is_at_chance_on_random_sequences(trained_run):
    ranks = trained_run.test_ranks.filter(is_cyclic=False)
    assert (ranks["full"] <= 10).mean() == pytest.approx(10 / (ITEM_COUNT - 9.5), abs=0.035)
    assert (ranks["sampled"] <= 10).mean() == pytest.approx(10 / 101, abs=0.035)


@parametrize_recipes(SEQUENTIAL_RECIPES)
def test_model_predicts_next_item_in_cyclic_sequences(trained_run):
    assert (trained_run.test_ranks.filter(is_cyclic=True)["full"] == 1).mean() >= 0.9


@parametrize_recipes(TESTED_RECIPES)
def test_recommend_ranks_match_evaluation_ranks(trained_run):
    ranks = trained_run.test_ranks.join(
        trained_run.full_rankings, left_on=["user", "target"], right_on=["user", "item"]
    )
    assert len(ranks) == USER_COUNT and (ranks["rank"] == ranks["full"]).all()


@parametrize_recipes(EXPORTED_RECIPES)
def test_exported_scorer_matches_recommend(trained_run):
    files, recommender = trained_run.exported_files, trained_run.recommender
    earlier_times = TIMES_DURING_TRAINING if recommender.predictor.model.reads_times else ()
    for request_time in *earlier_times, TIME_AFTER_TRAINING:
        scores, _ = files.score_histories(EXPORT_HISTORIES, request_time)
        expected = recommender.recommend(EXPORT_HISTORIES, at=request_time, exclude_seen=False)
        for user, history in enumerate(EXPORT_HISTORIES):
            # During training, an empty history gets the final popularity, and a truncated one lacks older events.
            if request_time == TIME_AFTER_TRAINING or 0 < len(history) <= files.metadata["max_len"]:
                actual = [files.item_ids[row] for row in np.argsort(-scores[user], kind="stable")[:10]]
                assert actual == expected.filter(user=user)["item"].to_list()


@parametrize_recipes(EXPORTED_RECIPES)
def test_exported_vectors_end_with_event_counts(trained_run):
    expected = trained_run.recommender.catalog.event_counts[1:]
    assert trained_run.exported_files.item_vectors[:, -1].tolist() == expected.tolist()


@parametrize_recipes(DOT_PRODUCT_RECIPES)
def test_exported_dot_products_match_scores_of_unseen_items(trained_run):
    files = trained_run.exported_files
    scores, queries = files.score_histories(EXPORT_HISTORIES, TIME_AFTER_TRAINING)
    is_unseen = np.array([[item not in dict(history) for item in files.item_ids] for history in EXPORT_HISTORIES])
    np.testing.assert_allclose((queries @ files.item_vectors.T)[is_unseen], scores[is_unseen], rtol=1e-4, atol=1e-4)


@parametrize_recipes(TESTED_RECIPES)
def test_held_out_events_do_not_affect_parameters_or_recommendations(recipe, trained_run, tmp_path):
    config, original = create_config(recipe), trained_run
    if recipe in LONG_TRAINING_OVERRIDES:  # two runs of one epoch cost less than a second full run
        config = config.override({"train.epochs": 1})
        original = fit_run(config, tmp_path / "original", INTERACTIONS)
    swapped = fit_run(config, tmp_path / "swapped", SWAPPED_INTERACTIONS)

    directories = RunDirectory(original.path), RunDirectory(swapped.path)
    assert len({directory.read_json("data.json")["fingerprint"] for directory in directories}) == 2
    assert jax.tree.all(jax.tree.map(np.array_equal, *map(load_selected_params, directories)))
    assert original.full_rankings.equals(swapped.full_rankings)


def test_every_recipe_is_valid_with_every_built_in_config():
    for path in BUILT_IN_CONFIG_DIRECTORY.glob("*.py"):
        for recipe in RECIPES:
            config = jaxrec.get_config(f"{path}:{recipe}")
            config.model.check()
            assert (config.label, config.recipe) == (path.stem, recipe)


def test_built_in_configs_have_the_expected_default_recipe():
    for path in BUILT_IN_CONFIG_DIRECTORY.glob("*.py"):
        expected = "sasrec" if path.stem.startswith("sasrec") else "tempo" if path.stem == "log" else "temproxrec"
        assert jaxrec.get_config(path.stem).recipe == expected
