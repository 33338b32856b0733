"""Tempo with and without repeat scores, under each split, because their effect depends on the split."""

import jaxrec
from jaxrec import Sweep

NO_REPEAT_SCORES = {"model.repeats": False}


def get_sweep() -> Sweep:
    variants = {
        "": {},
        "off": NO_REPEAT_SCORES,
        "time split": jaxrec.TIME_SPLIT_SETTINGS,
        "time split off": {**jaxrec.TIME_SPLIT_SETTINGS, **NO_REPEAT_SCORES},
    }
    return Sweep(["video"], ["tempo"], variants)
