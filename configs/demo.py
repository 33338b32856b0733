"""Synthetic data with user preferences, item transitions and temporary trends. It needs no download."""

import jaxrec


def get_config(recipe: str = "temproxrec") -> jaxrec.Config:
    data_settings = {"data.source": "demo", "data.split": "leave_one_out", "data.max_len": 32}
    schedule = {"train.epochs": 30, "train.validate_every": 5, "train.learning_rate": 3e-3, "train.batch_size": 64}
    encoder_settings = {"model.dim": 32, "model.dropout": 0.1, "train.learning_rate": 6e-3, "loss.mask_rate": 0.4}
    time_settings = {"model.clip": 64, "contrastive.window": 7, "contrastive.weight": 0.1}
    recipe_overrides = {"temproxrec": encoder_settings | time_settings, "bert4rec": encoder_settings}
    return jaxrec.create_config("demo", recipe, data_settings | schedule, recipe_overrides)
