"""Amazon Video Games, from the raw download, filtered as in the TemProxRec paper."""

import jaxrec
from jaxrec.config.recipes import create_raw_config


def get_config(recipe="temproxrec"):
    prepared = jaxrec.get_config(f"video:{recipe}")
    return create_raw_config(
        prepared, "amazon2014_5core_Video_Games", "items_then_users", per_user=5, per_item=5, years=range(2011, 2015)
    )
