"""Ablations of Tempo on TemProxRec's Video."""

from jaxrec import Sweep

ABLATIONS = {
    "": {},
    "no gaps": {"model.gaps": False},
    "no trend": {"model.trend": False},
    "no pool": {"model.pool": False},
    "no repeat scores": {"model.repeats": False},
    "no cosine": {"model.temperature": 0},
    "no time dropout": {"model.time_dropout": 0},
    "no averaging": {"train.averaging": 0},
}


def get_sweep() -> Sweep:
    return Sweep(["video"], ["tempo"], ABLATIONS)
