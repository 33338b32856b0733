"""Steam reviews: the raw download, filtered as in the SASRec paper."""

import jaxrec


def get_config(recipe: str = "sasrec") -> jaxrec.Config:
    overrides = {
        "label": "sasrec_steam_raw",
        "data.source": "steam_reviews",
        "data.min_count_form": "once",
        "data.min_user_events": 5,
        "data.min_item_events": 5,
        "data.repeats": "drop",
    }
    return jaxrec.get_config(f"sasrec_steam:{recipe}", overrides)
