"""Steam reviews: the SASRec authors' preprocessed file, which has no timestamps."""

import jaxrec
from jaxrec.config.recipes import PAPER_DATA_SETTINGS, create_config


def get_config(recipe: str = "sasrec") -> jaxrec.Config:
    return create_config("sasrec_steam", recipe, {**PAPER_DATA_SETTINGS, "data.source": "sasrec_steam"})
