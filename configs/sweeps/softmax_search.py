"""The softmax baseline on TemProxRec's Video, with the training settings that were tuned for Tempo."""

import jaxrec
from jaxrec import Sweep

ARCHITECTURES = [(64, 2, 0.5), (128, 1, 0.5), (128, 1, 0.7), (128, 2, 0.6)]  # model.dim, model.blocks, model.dropout


def get_sweep() -> Sweep:
    variants = {"": {}}
    for dim, block_count, dropout_rate in ARCHITECTURES:
        model_settings = {"model.dim": dim, "model.blocks": block_count, "model.dropout": dropout_rate}
        variants[f"{dim}x{block_count} dropout {dropout_rate}"] = {**jaxrec.TEMPO_TRAINING_SETTINGS, **model_settings}
    return Sweep(["video"], ["sasrec_softmax"], variants, seeds=[0])
