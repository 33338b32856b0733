"""Sensitivity to the protocol: Video with shuffled ties or a time split, and Steam without its duplicate rows."""

import jaxrec
from jaxrec import Sweep

VARIANTS_BY_CONFIG = {
    "video": {"ties shuffled": {"data.ties": "shuffle"}, "time split": jaxrec.TIME_SPLIT_SETTINGS},
    "steam": {"duplicates dropped": {"data.duplicates": "drop"}},
}


def get_sweep() -> list[Sweep]:
    sweeps = []
    for config_name, variants in VARIANTS_BY_CONFIG.items():
        sweeps += [
            Sweep([config_name], ["sasrec_softmax", "tempo"], variants),
            Sweep([config_name], ["popularity", "temproxrec"], variants, seeds=[0]),
        ]
    return sweeps
