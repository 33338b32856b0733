"""Recipes: a model with its loss and training schedule. A recipe is independent of the dataset."""

from collections.abc import Mapping
from dataclasses import dataclass

from jaxrec.common.errors import JaxrecError
from jaxrec.config.schema import Config, Overrides
from jaxrec.models import (
    HSTU,
    TIFUKNN,
    ContentNeighbours,
    FrequentItems,
    GRU4Rec,
    ItemNeighbours,
    Markov,
    Model,
    Popularity,
    RepeatLast,
    SASRec,
    Tempo,
    TemProxRec,
    TiSASRec,
    Trending,
)

# The papers' protocol: leave-one-out on the files as released, with validation on every user.
PAPER_DATA_SETTINGS: Overrides = {
    "data.split": "leave_one_out",
    "data.ties": "keep",
    "data.duplicates": "keep",
    "data.null_values": (),
    "data.time_outliers": "keep",
    "eval.validation_users": None,
}
# For comparing models under a time split. These runs are not served, so they skip the refit.
TIME_SPLIT_SETTINGS: Overrides = {"data.split": "time", "data.ties": "shuffle", "train.refit": False}
# Tempo's training settings, with a lower learning rate, for training a baseline the same way.
TEMPO_TRAINING_SETTINGS: Overrides = {
    "train.averaging": 0.2,
    "train.decoupled_decay": 0.1,
    "train.windows": "all",
    "train.learning_rate": 3e-3,
}


@dataclass(frozen=True)
class Recipe:
    """A model, the field values that train it, and a one-line description for `jaxrec list`."""

    description: str
    model: Model
    settings: Overrides


_PAPER_SCHEDULE = {"train.select_by": "sampled", "train.patience": None}
_MASKED_SCHEDULE = _PAPER_SCHEDULE | {"train.epochs": 100, "train.validate_every": 2}
_PRE_NORM_SASREC = SASRec(dim=64, heads=2, pre_norm=True)
_EARLY_STOPPING_SETTINGS = {"train.epochs": 200, "train.patience": 10, "train.validate_every": 2}
_SPARSE_SETTINGS = _EARLY_STOPPING_SETTINGS | {"train.sparse_updates": True, "train.validate_every": 5}

RECIPES = {
    "tempo": Recipe(
        "Tempo: uses the request timestamp, with score terms for trends and repeats.",
        Tempo(),
        {"train.epochs": 60, "train.patience": 6, "train.validate_every": 3}
        | {"loss.kind": "sampled_softmax", "loss.negatives": 512, "loss.popularity_power": 0.5}
        | {"train.learning_rate": 4e-3, "train.decoupled_decay": 0.1, "train.averaging": 0.2}
        | {"train.windows": "all", "train.sparse_updates": None},
    ),
    "temproxrec": Recipe(
        "TemProxRec: masked items, MHAR and the temporal contrastive loss.",
        TemProxRec(dim=128),
        _MASKED_SCHEDULE | {"contrastive.weight": 0.3},
    ),
    "bert4rec": Recipe(
        "TemProxRec's encoder with standard attention and no contrastive loss.",
        TemProxRec(dim=128, attention="plain"),
        _MASKED_SCHEDULE,
    ),
    "sasrec": Recipe(
        "SASRec as in its paper, with the binary loss.",
        SASRec(dim=50),
        _PAPER_SCHEDULE | {"loss.kind": "binary", "train.beta2": 0.98, "train.epochs": 200, "train.validate_every": 10},
    ),
    "sasrec_softmax": Recipe(
        "SASRec with pre-norm blocks and the full softmax.", _PRE_NORM_SASREC, _EARLY_STOPPING_SETTINGS
    ),
    "sasrec_sampled": Recipe(
        "sasrec_softmax with a sampled softmax and sparse updates, for large catalogs.",
        _PRE_NORM_SASREC,
        _SPARSE_SETTINGS | {"loss.kind": "sampled_softmax", "loss.popularity_power": 0.5},
    ),
    "gsasrec": Recipe("sasrec_sampled with the gBCE loss.", _PRE_NORM_SASREC, _SPARSE_SETTINGS | {"loss.kind": "gbce"}),
    "gru4rec": Recipe("GRU4Rec, trained as sasrec_softmax is.", GRU4Rec(), _EARLY_STOPPING_SETTINGS),
    "tisasrec": Recipe("TiSASRec, trained as sasrec_softmax is.", TiSASRec(heads=2), _EARLY_STOPPING_SETTINGS),
    "hstu": Recipe("HSTU, trained as sasrec_softmax is.", HSTU(heads=2), _EARLY_STOPPING_SETTINGS),
    "popularity": Recipe("Ranks items by training event count.", Popularity(), {}),
    "trending": Recipe("Ranks items by training event count in the last 30 days.", Trending(), {}),
    "repeat_last": Recipe("Ranks the user's last item first, then by popularity.", RepeatLast(), {}),
    "markov": Recipe("Ranks items by first-order transition count from the user's last item.", Markov(), {}),
    "item_neighbours": Recipe(
        "Ranks items by co-occurrence similarity to the user's latest items.", ItemNeighbours(), {}
    ),
    "frequent_items": Recipe("Ranks the user's own items by event count, with recency decay.", FrequentItems(), {}),
    "tifu_knn": Recipe("TIFU-KNN: the decayed item frequencies of the user and of similar users.", TIFUKNN(), {}),
    "content_neighbours": Recipe(
        "Ranks items by the similarity of their features to the user's latest items. Needs an item table.",
        ContentNeighbours(),
        {},
    ),
}


def create_config(
    label: str, recipe: str, overrides: Overrides, recipe_overrides: Mapping[str, Overrides] | None = None
) -> Config:
    """Returns the config of a built-in recipe on a dataset. A config file's `get_config` calls this.

    Args:
        label: The dataset's name in tables and in the default run directory.
        recipe: The name of a built-in recipe, which `jaxrec list` prints.
        overrides: The dataset's field values by dotted name. They take precedence over the recipe's.
        recipe_overrides: Further field values by recipe name. Only those of `recipe` are applied, after `overrides`.

    Raises:
        JaxrecError: If the recipe or a field does not exist, or a value is invalid.
    """
    if recipe not in RECIPES:
        raise JaxrecError(f"There is no recipe {recipe!r}. The recipes are {', '.join(RECIPES)}.")
    config = Config(model=RECIPES[recipe].model, label=label, recipe=recipe).override(RECIPES[recipe].settings)
    return config.override(overrides).override((recipe_overrides or {}).get(recipe, {}))
