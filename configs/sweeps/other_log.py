"""The default recipe and the softmax baseline, with leave-one-out. Set the log with --config.data.path=FILE."""

import jaxrec
from jaxrec import Sweep

# The best variant of softmax_search.py.
TUNED_SOFTMAX_SETTINGS = {**jaxrec.TEMPO_TRAINING_SETTINGS, "model.dim": 128, "model.blocks": 2, "model.dropout": 0.6}


def get_sweep() -> list[Sweep]:
    settings = {"data.split": "leave_one_out", "data.ties": "shuffle"}
    return [
        Sweep(["log"], ["popularity"], seeds=[0], overrides=settings),
        Sweep(["log"], ["sasrec_softmax", "tempo"], overrides=settings),
        Sweep(["log"], ["sasrec_softmax"], {"searched": TUNED_SOFTMAX_SETTINGS}, overrides=settings),
    ]
