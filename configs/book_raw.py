"""Amazon Books: the raw download, filtered as in the TemProxRec paper."""

import jaxrec


def get_config(recipe: str = "temproxrec") -> jaxrec.Config:
    overrides = {
        "label": "book_raw",
        "data.source": "amazon2014_5core_Books",
        "data.min_count_form": "items_then_users",
        "data.min_user_events": 30,
        "data.min_item_events": 20,
        "data.since": 2011,
        "data.before": 2014,
    }
    return jaxrec.get_config(f"book:{recipe}", overrides)
