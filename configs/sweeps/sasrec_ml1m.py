"""MovieLens-1M: the SASRec paper's recipe, the softmax baseline and Tempo. Each run takes over 15 minutes."""

import jaxrec
from jaxrec import Sweep


def get_sweep() -> list[Sweep]:
    all_windows = {**jaxrec.TEMPO_TRAINING_SETTINGS, "train.batch_size": 32, "train.epochs": 30}
    released_block = all_windows | {"model.pre_norm": False}
    wider = released_block | {"model.dim": 128, "model.dropout": 0.2, "data.max_len": 100}
    longer = wider | {"train.epochs": 100}
    widest = wider | {"model.dim": 256, "model.dropout": 0.3, "train.learning_rate": 1.5e-3, "train.epochs": 40}
    variants = {"all windows": all_windows, "released block": released_block}
    variants |= {"wider": wider, "longer": longer, "widest": widest}
    return [
        Sweep(["sasrec_ml1m"], ["popularity", "sasrec", "sasrec_softmax", "tempo"], seeds=[0]),
        Sweep(["sasrec_ml1m"], ["sasrec_softmax"], variants, seeds=[0]),
    ]
