"""Amazon Beauty: the raw download, filtered as in the TemProxRec paper."""

import jaxrec


def get_config(recipe: str = "temproxrec") -> jaxrec.Config:
    overrides = {
        "label": "beauty_raw",
        "data.source": "amazon2014_5core_Beauty",
        "data.min_count_form": "items_then_users",
        "data.min_user_events": 5,
        "data.min_item_events": 5,
        "data.since": 2011,
        "data.before": 2015,
    }
    return jaxrec.get_config(f"beauty:{recipe}", overrides)
