"""Amazon Books: the TemProxRec authors' preprocessed file and hyperparameters."""

import jaxrec


def get_config(recipe: str = "temproxrec") -> jaxrec.Config:
    data_settings = {**jaxrec.PAPER_DATA_SETTINGS, "data.source": "book"}
    encoder_settings = {"model.dim": 128, "model.dropout": 0.3}
    time_settings = {"model.clip": 256, "contrastive.window": 60, "contrastive.weight": 0.3}
    recipe_overrides = {"temproxrec": encoder_settings | time_settings, "bert4rec": encoder_settings}
    return jaxrec.create_config("book", recipe, data_settings, recipe_overrides)
