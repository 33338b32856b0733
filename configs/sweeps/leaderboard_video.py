"""Every model on TemProxRec's Video, with a time split and shuffled ties."""

import jaxrec
from jaxrec import Sweep

COUNTING_RECIPES = ["popularity", "trending", "repeat_last", "markov", "item_neighbours"]
NEURAL_RECIPES = ["tempo", "sasrec_softmax", "gru4rec", "tisasrec", "hstu", "sasrec", "bert4rec", "temproxrec"]


def get_sweep() -> list[Sweep]:
    return [
        Sweep(["video"], COUNTING_RECIPES, seeds=[0], overrides=jaxrec.TIME_SPLIT_SETTINGS),
        Sweep(["video"], NEURAL_RECIPES, overrides=jaxrec.TIME_SPLIT_SETTINGS),
    ]
