"""Decides the time of each request, and which events it may use."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.common.logs import get_logger
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.filters import parse_date_bound
from jaxrec.data.id_matching import KeyIndex
from jaxrec.data.interactions import format_iso_timestamp
from jaxrec.data.options import DataConfig
from jaxrec.data.sequences import EventSequences
from jaxrec.serving.arguments import RequestTimes
from jaxrec.serving.requests import Requests, parse_time_values

logger = get_logger(__name__)


class RequestTiming:
    """The `at`, `data.since` and `data.before` of one call, and counts of the events that they drop."""

    def __init__(
        self, at: RequestTimes | None, config: DataConfig, run_config: DataConfig, catalog: ItemCatalog, has_times: bool
    ):
        """Parses `at`.

        Args:
            at: None, one time, one time per user in order, or a mapping from user to time.
            config: The run's data config with the call's overrides.
            run_config: The run's data config.
            catalog: Supplies the end of training.
            has_times: Whether the model was trained on data with times.
        """
        self._config, self._run_config, self._catalog, self._has_times = config, run_config, catalog, has_times
        self._dropped_counts: Counter[str] = Counter()
        self._is_before_end_of_training = False
        self._keys: KeyIndex | None = None
        self._times: Int[np.ndarray, " N"] | None = None
        if at is not None and hasattr(at, "items"):  # a dictionary, or a pandas Series
            self._keys = KeyIndex(user for user, _ in at.items())
            self._times = parse_time_values([time for _, time in at.items()], "at")
        elif at is not None:
            self._times = parse_time_values(
                [at] if isinstance(at, str) or not isinstance(at, Iterable) else [*at], "at"
            )

    @property
    def is_positional(self) -> bool:
        """Whether `at` is a list whose times are matched to the users by position."""
        return self._keys is None and self._times is not None and len(self._times) > 1

    def apply(
        self, requests: Requests, defaults_to_last_event: bool = False
    ) -> tuple[EventSequences, Int[np.ndarray, " U"]]:
        """Returns the events that each request may use, and each request's time.

        Args:
            requests: The parsed histories.
            defaults_to_last_event: Whether a request time defaults to that of the last event, even if that is before
                the end of training.
        """
        histories, request_times = requests.histories, self._get_given_times(requests.user_ids)
        if request_times is not None and (request_times < self._catalog.last_event_time).any():
            self._is_before_end_of_training = True
        if not requests.has_times:
            return self._assign_times(histories, request_times)

        for name, compare in ("since", np.greater_equal), ("before", np.less):
            if (bound := getattr(self._config, name)) is not None:
                is_kept = compare(histories.timestamps_us, parse_date_bound(bound, name))
                histories = self._keep_events(histories, is_kept, f"are not {name} {bound} (data.{name})")
        if request_times is not None:
            is_kept = histories.timestamps_us <= _broadcast_to_events(request_times, histories)
            return self._keep_events(histories, is_kept, "are after `at`"), request_times

        request_times, is_nonempty = np.full(len(histories), self._catalog.end_time_us), histories.lengths > 0
        last_times = histories.timestamps_us[histories.end_offsets[is_nonempty] - 1]
        request_times[is_nonempty] = (
            last_times if defaults_to_last_event else last_times.clip(self._catalog.end_time_us)
        )
        return histories, request_times

    def log_notes(self) -> None:
        """Logs the dropped events, and a cutoff that the model's training data extends past."""
        for reason, count in self._dropped_counts.items():
            logger.info(f"Dropped {count:,} events that {reason}.")
        before, last_event_time = self._config.before, self._catalog.last_event_time
        hint = ""
        if self._is_before_end_of_training:
            cutoff = "`at`"
        elif before is not None and parse_date_bound(before, "before") <= last_event_time:
            cutoff = "data.before"
            if self._times is None:
                hint = " The request time is still the end of training. Set `at` (--at) to change it."
        else:
            return
        if self._has_times:
            logger.info(
                f"{cutoff} is before the end of training, {format_iso_timestamp(last_event_time)}, so the model's "
                f"weights have seen later events.{hint} For a backtest, train with data.before."
            )

    def _get_given_times(self, users: pl.Series) -> Int[np.ndarray, " U"] | None:
        if self._times is None:
            return None
        if self._keys is not None:
            key_indices = self._keys.get_indices(users)
            if (key_indices < 0).any():
                raise JaxrecError(f"`at` has no time for the user {users[int(key_indices.argmin())]!r}.")
            return self._times[key_indices]
        if len(self._times) not in (1, len(users)):
            raise JaxrecError(f"`at` has {len(self._times)} times for {len(users)} users.")
        return np.broadcast_to(self._times, len(users))

    def _assign_times(
        self, histories: EventSequences, request_times: Int[np.ndarray, " U"] | None
    ) -> tuple[EventSequences, Int[np.ndarray, " U"]]:
        """Gives events with no timestamps the time of their request. The run's own date range does not apply."""
        for name in "since", "before":
            if getattr(self._config, name) not in (None, getattr(self._run_config, name)):
                raise JaxrecError(f"data.{name} is set, but these histories have no times.")
        if request_times is None:
            request_times = np.full(len(histories), self._catalog.end_time_us)
        return replace(histories, timestamps_us=_broadcast_to_events(request_times, histories)), request_times

    def _keep_events(self, histories: EventSequences, is_kept: Bool[np.ndarray, " E"], reason: str) -> EventSequences:
        if is_kept.all():
            return histories
        self._dropped_counts[reason] += int(np.sum(~is_kept))
        return histories.filter_events(is_kept)


def _broadcast_to_events(user_times: Int[np.ndarray, " U"], histories: EventSequences) -> Int[np.ndarray, " E"]:
    user_indices, event_indices = histories.get_flat_indices()
    event_times = histories.timestamps_us.copy()
    event_times[event_indices] = user_times[user_indices]
    return event_times
