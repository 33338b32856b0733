"""item_features.py with parts of the item table. Set --config.data.path and --config.data.items_path."""

from jaxrec import Sweep


def get_sweep() -> list[Sweep]:
    settings = {"data.split": "leave_one_out", "data.ties": "keep"}
    variants = {
        "title only": {"data.item_roles": "title:text,*:ignored"},
        "attributes only": {"data.item_inputs": "categories,numbers"},
    }
    return [
        Sweep(["log"], ["tempo"], variants, seeds=[0], overrides=settings),
        Sweep(["log"], ["content_neighbours"], seeds=[0], overrides=settings),
    ]
