"""The default recipe and split, without the refit. Set --config.data.path and, optionally, --config.data.items_path."""

from jaxrec import Sweep


def get_sweep() -> Sweep:
    return Sweep(["log"], ["tempo"], overrides={"train.refit": False})
