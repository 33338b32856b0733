"""Ablations of TemProxRec, and SASRec with TemProxRec's contrastive loss (TCL)."""

from jaxrec import Sweep, get_config

TCL_FORMS = {"": {}, "batch TCL": {"contrastive.form": "batch"}, "no TCL": {"contrastive.weight": 0}}
HEAD_TYPES = {"absolute heads": {"model.attention": "absolute"}, "relative heads": {"model.attention": "relative"}}


def get_sweep() -> list[Sweep]:
    sweeps = []
    for config_name, head_seeds in ("beauty", [0, 1, 2]), ("video", [0]):  # on Video, a run takes over 15 minutes
        contrastive = get_config(config_name).contrastive
        tcl_settings = {"contrastive.weight": contrastive.weight, "contrastive.window": contrastive.window}
        sweeps += [
            Sweep([config_name], ["temproxrec"], TCL_FORMS),
            Sweep([config_name], ["temproxrec"], HEAD_TYPES, head_seeds),
            Sweep([config_name], ["sasrec"], {"": {}, "TCL": tcl_settings}),
        ]
    return sweeps
