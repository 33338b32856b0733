"""Amazon Beauty, as the SASRec authors prepared it. It has no times."""

from jaxrec.config.recipes import PAPER_DATA_SETTINGS, create_config


def get_config(recipe="sasrec"):
    return create_config("sasrec_beauty", recipe, {**PAPER_DATA_SETTINGS, "data.source": "sasrec_beauty"})
