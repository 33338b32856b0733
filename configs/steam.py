"""Steam reviews: the TemProxRec authors' preprocessed file and hyperparameters."""

import jaxrec


def get_config(recipe: str = "temproxrec") -> jaxrec.Config:
    data_settings = {**jaxrec.PAPER_DATA_SETTINGS, "data.source": "steam"}
    encoder_settings = {"model.dim": 128, "model.dropout": 0.3}
    time_settings = {"model.clip": 512, "contrastive.window": 30, "contrastive.weight": 0.3}
    recipe_overrides = {"temproxrec": encoder_settings | time_settings, "bert4rec": encoder_settings}
    return jaxrec.create_config("steam", recipe, data_settings, recipe_overrides)
