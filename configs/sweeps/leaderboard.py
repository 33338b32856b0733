"""Every model on one log, with a time split and shuffled ties. Set the log with --config.data.path=FILE."""

import jaxrec
from jaxrec import Sweep

COUNTING_RECIPES = ["popularity", "trending", "repeat_last", "markov", "item_neighbours"]
NEURAL_RECIPES = ["tempo", "sasrec_softmax", "gru4rec", "tisasrec", "hstu", "sasrec", "bert4rec", "temproxrec"]


def get_sweep() -> list[Sweep]:
    return [
        Sweep(["log"], COUNTING_RECIPES, seeds=[0], overrides=jaxrec.TIME_SPLIT_SETTINGS),
        Sweep(["log"], NEURAL_RECIPES, overrides=jaxrec.TIME_SPLIT_SETTINGS),
    ]
