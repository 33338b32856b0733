"""The default recipe under the Amazon papers' protocol. Set --config.data.path and --config.data.items_path."""

from jaxrec import Sweep


def get_sweep() -> Sweep:
    return Sweep(["log"], ["tempo"], overrides={"data.split": "leave_one_out", "data.ties": "keep"})
