"""Amazon Beauty, from the raw download, filtered as in the SASRec paper."""

import jaxrec
from jaxrec.config.recipes import create_raw_config


def get_config(recipe="sasrec"):
    prepared = jaxrec.get_config(f"sasrec_beauty:{recipe}")
    return create_raw_config(prepared, "amazon2014_Beauty", "once", per_user=5, per_item=5)
