"""The types of the public serving functions' arguments."""

from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Any, Protocol

import numpy as np


class DataFrame(Protocol):
    """A pandas or Polars frame. pandas is optional, so its class is not named."""

    @property
    def columns(self) -> Any: ...


Id = str | int | float  # a number matches the id that it prints as, and 7.0 matches "7"
Timestamp = str | int | float | date | np.datetime64  # an ISO date or time, or an epoch time

EventType = str | int

History = Iterable[Id | tuple[Id, Timestamp] | tuple[Id, Timestamp | None, EventType]]
Histories = DataFrame | Mapping[Any, History] | Iterable[History]
RequestTimes = Timestamp | Mapping[Any, Timestamp] | Iterable[Timestamp]
ItemTableSource = str | Path | DataFrame | Mapping[str, Any]
ItemSelection = Id | Path | DataFrame | Mapping[Any, Iterable[Id]] | Iterable[Id]
