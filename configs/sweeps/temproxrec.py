"""TemProxRec, its baselines and Tempo on the authors' Beauty, Video and Steam."""

from jaxrec import Sweep

ALL_CONFIGS = ["beauty", "video", "steam"]


def get_sweep() -> list[Sweep]:
    return [
        Sweep(ALL_CONFIGS, ["popularity"], seeds=[0]),
        Sweep(["steam"], ["repeat_last"], seeds=[0]),
        Sweep(ALL_CONFIGS, ["sasrec", "sasrec_softmax", "tempo"]),
        Sweep(["beauty", "video"], ["bert4rec", "temproxrec"]),
        Sweep(["steam"], ["bert4rec", "temproxrec"], seeds=[0]),  # each run takes over 15 minutes
    ]
