"""Amazon Video Games: the TemProxRec authors' preprocessed file and hyperparameters."""

import jaxrec


def get_config(recipe: str = "temproxrec") -> jaxrec.Config:
    data_settings = {**jaxrec.PAPER_DATA_SETTINGS, "data.source": "video"}
    encoder_settings = {"model.dim": 128, "model.dropout": 0.3, "train.weight_decay": 1e-5}
    time_settings = {"model.clip": 256, "contrastive.window": 7, "contrastive.weight": 0.4}
    recipe_overrides = {"temproxrec": encoder_settings | time_settings, "bert4rec": encoder_settings}
    return jaxrec.create_config("video", recipe, data_settings, recipe_overrides)
