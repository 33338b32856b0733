"""Amazon Video Games: the raw download, filtered as in the SASRec paper."""

import jaxrec


def get_config(recipe: str = "sasrec") -> jaxrec.Config:
    overrides = {
        "label": "sasrec_games_raw",
        "data.source": "amazon2014_Video_Games",
        "data.min_count_form": "once",
        "data.min_user_events": 5,
        "data.min_item_events": 5,
    }
    return jaxrec.get_config(f"sasrec_games:{recipe}", overrides)
