"""Predicts purchases from typed histories, from purchases alone and from the last view, on the same targets.

Set a log with the event types `view` and `buy` with --config.data.path=FILE.
"""

from jaxrec import Sweep


def get_sweep() -> list[Sweep]:
    settings = {"train.refit": False}
    variants = {
        "typed": {"train.epochs": 12},
        "auxiliary 0.1": {"train.epochs": 12, "loss.auxiliary_weight": 0.1},
        "auxiliary 1": {"train.epochs": 12, "loss.auxiliary_weight": 1.0},
        "purchases only": {"data.history_event_types": "buy"},  # its epochs have far fewer steps
    }
    return [
        Sweep(["log"], ["popularity"], seeds=[0], overrides=settings),
        Sweep(["log"], ["repeat_last"], {"viewed": {"data.history_event_types": "view"}}, [0], overrides=settings),
        Sweep(["log"], ["tempo"], variants, seeds=[0], overrides=settings),
    ]
