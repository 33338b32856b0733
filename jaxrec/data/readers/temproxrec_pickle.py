"""The TemProxRec authors' prepared `dataset.pkl`, read without running any code that it names."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.readers.timestamps import parse_time
from jaxrec.data.time_encoding import DAY_US

AMAZON_FIRST_DAY = "2011-01-01"
STEAM_FIRST_DAY = "2014-01-01"


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("numpy", "dtype"):
            return np.dtype
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "scalar":
            return lambda dtype, data: np.frombuffer(data, dtype)[0].item()  # frombuffer rejects object dtypes
        raise pickle.UnpicklingError(f"it names {module}.{name}, and only numbers are allowed")


def load_restricted_pickle(path: Path) -> Any:
    """Loads a pickle that contains only built-in values and NumPy scalars."""
    with path.open("rb") as file:
        return _RestrictedUnpickler(file).load()


def read_temproxrec_pickle(path: Path, first_day: str) -> pl.DataFrame:
    """Returns the columns `user`, `item` and `time` in microseconds. Day 1 of the file is the date `first_day`."""
    try:
        data = load_restricted_pickle(path)
        user_ids, item_ids = ({index: str(raw_id) for raw_id, index in data[key].items()} for key in ("umap", "smap"))
        rows = [
            (user_ids[user], item_ids[item], day)
            for user in data["train"]
            for split in ("train", "val", "test")
            for item, day in zip(data[split][user], data[f"{split}_abstime"][user], strict=True)
        ]
        events = pl.DataFrame(rows, {"user": pl.String, "item": pl.String, "time": pl.Int64}, orient="row")
    except (pickle.UnpicklingError, EOFError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise JaxrecError(f"{path.name} is not a TemProxRec dataset.pkl: {error}.") from None
    return events.with_columns((pl.col("time") - 1) * DAY_US + parse_time(first_day, "first_day"))
