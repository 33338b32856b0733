"""The SASRec paper on Games: Table III's column, and the ablations of Table IV."""

from jaxrec import Sweep

ABLATIONS = {
    "no positions": {"model.positions": False},
    "untied table": {"model.tied": False},
    "no dropout": {"model.dropout": 0},
    "0 blocks": {"model.blocks": 0},
    "1 block": {"model.blocks": 1},
    "3 blocks": {"model.blocks": 3},
    "2 heads": {"model.heads": 2},
}


def get_sweep() -> list[Sweep]:
    return [
        Sweep(["sasrec_games"], ["popularity"], seeds=[0]),
        Sweep(["sasrec_games"], ["sasrec"]),
        Sweep(["sasrec_games"], ["sasrec"], ABLATIONS, seeds=[0]),
    ]
