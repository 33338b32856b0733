"""Your own interaction log. Set its path with --config.data.path=FILE."""

import jaxrec


def get_config(recipe: str = "tempo") -> jaxrec.Config:
    return jaxrec.create_config("log", recipe, {"data.source": "log"})
