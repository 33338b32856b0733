"""Amazon Beauty: the TemProxRec authors' preprocessed file and hyperparameters."""

import jaxrec


def get_config(recipe: str = "temproxrec") -> jaxrec.Config:
    data_settings = {**jaxrec.PAPER_DATA_SETTINGS, "data.source": "beauty"}
    encoder_settings = {"model.dim": 32, "model.dropout": 0.1}
    time_settings = {"model.clip": 128, "contrastive.window": 60, "contrastive.weight": 0.3}
    recipe_overrides = {"temproxrec": encoder_settings | time_settings, "bert4rec": encoder_settings}
    return jaxrec.create_config("beauty", recipe, data_settings, recipe_overrides)
