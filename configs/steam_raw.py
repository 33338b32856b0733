"""Steam reviews: the raw download, filtered as in the TemProxRec paper."""

import jaxrec


def get_config(recipe: str = "temproxrec") -> jaxrec.Config:
    overrides = {
        "label": "steam_raw",
        "data.source": "steam_reviews",
        "data.min_count_form": "items_then_users",
        "data.min_user_events": 10,
        "data.min_item_events": 5,
        "data.since": 2014,
        "data.before": 2017,
    }
    return jaxrec.get_config(f"steam:{recipe}", overrides)
