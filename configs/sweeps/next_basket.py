"""Tempo and the next-basket baselines on UCI Online Retail. Set the log with --config.data.path=FILE."""

from jaxrec import Sweep


def get_sweep() -> list[Sweep]:
    settings = {"data.validation_from": "2011-10-16", "data.test_from": "2011-11-15", "train.refit": False}
    return [
        Sweep(["log"], ["frequent_items", "tifu_knn"], seeds=[0], overrides=settings),
        Sweep(["log"], ["tempo"], overrides=settings),
    ]
