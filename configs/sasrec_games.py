"""Amazon Video Games: the SASRec authors' preprocessed file, which has no timestamps."""

import jaxrec


def get_config(recipe: str = "sasrec") -> jaxrec.Config:
    return jaxrec.create_config("sasrec_games", recipe, {**jaxrec.PAPER_DATA_SETTINGS, "data.source": "sasrec_games"})
