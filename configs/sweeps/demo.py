"""Three recipes and three seeds on the synthetic data, and TemProxRec without its contrastive loss."""

from jaxrec import Sweep


def get_sweep() -> list[Sweep]:
    return [
        Sweep(configs=["demo"], recipes=["popularity", "sasrec_softmax", "temproxrec"], seeds=[0, 1, 2]),
        Sweep(configs=["demo"], recipes=["temproxrec"], variants={"no TCL": {"contrastive.weight": 0}}),
    ]
