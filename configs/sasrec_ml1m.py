"""MovieLens-1M: the SASRec authors' preprocessed file, which has long sequences and no timestamps."""

import jaxrec


def get_config(recipe: str = "sasrec") -> jaxrec.Config:
    data_settings = {**jaxrec.PAPER_DATA_SETTINGS, "data.source": "sasrec_ml1m", "data.max_len": 200}
    recipe_overrides = {
        "sasrec": {"model.dropout": 0.2},
        "sasrec_softmax": {"model.heads": 1, "model.dropout": 0.1},
        "tempo": {
            "data.max_len": 100,
            "model.dim": 96,
            "model.blocks": 2,
            "model.heads": 1,
            "model.dropout": 0.2,
            "model.temperature": 0,
            "loss.negatives": 768,
            "loss.popularity_power": 0.75,
            "train.batch_size": 24,
            "train.epochs": 30,
        },
    }
    return jaxrec.create_config("sasrec_ml1m", recipe, data_settings, recipe_overrides)
