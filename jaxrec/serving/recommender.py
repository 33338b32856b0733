"""Serves a trained run. It reads only the run directory."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Float, Int

from jaxrec.common.errors import JaxrecError
from jaxrec.config.models import build_model
from jaxrec.data.baskets import select_last_baskets
from jaxrec.data.catalog import ItemCatalog
from jaxrec.data.items.table import ItemTable
from jaxrec.data.options import DataConfig
from jaxrec.data.sequences import EventSequences
from jaxrec.inference.item_chunks import ItemChunks
from jaxrec.inference.predictor import EXTRA_COLUMN_COUNT, Predictor
from jaxrec.models.base import Model
from jaxrec.models.scores import Query, ScoreFunction
from jaxrec.parallel.compilation_cache import enable_compilation_cache
from jaxrec.serving.added_items import add_table_items, load_later_table
from jaxrec.serving.arguments import Histories, Id, ItemSelection, ItemTableSource, RequestTimes
from jaxrec.serving.attributes import ItemAttributes
from jaxrec.serving.id_types import TypedItemIds, infer_id_dtype
from jaxrec.serving.request_parser import RequestParser
from jaxrec.serving.requests import Requests
from jaxrec.serving.restrictions import Restrictions, UserRestrictions
from jaxrec.serving.timing import RequestTiming
from jaxrec.storage.catalog_files import load_catalog
from jaxrec.storage.run_directory import RunDirectory
from jaxrec.storage.saved_config import load_config, load_selected_params

_MAX_BLOCK_ROWS = 2**19  # of the result table, computed at a time
_MIN_ROWS_PER_USER = 8  # a user's query and history take about as much memory as this many rows


def load(
    workdir: str | Path,
    model: Model | type[Model] | None = None,
    tested: bool = False,
    *,
    items: ItemTableSource | None = None,
    item_embeddings: str | Path | None = None,
    item_dtype: Any = None,
) -> "Recommender":
    """Loads a finished run for serving. The code of its custom losses and other components is not needed.

    Args:
        workdir: The run directory.
        model: The class of a custom model, or an instance of it.
        tested: Whether to load the checkpoint that the run's results are for, even if the run has a refitted model.
        items: An item table for `Recommender.add_items`.
        item_embeddings: A file of vectors for `Recommender.add_items`.
        item_dtype: The type of all returned and exported item ids: `int`, `str` or a Polars type. By default, a call
            returns the type of the item ids that it was given, and text if it was given none.

    Raises:
        JaxrecError: If the run or its refit is unfinished, or the code of its custom model is missing or has changed.
    """
    enable_compilation_cache()
    return Recommender(RunDirectory.open(workdir), model, tested, items, item_embeddings, item_dtype)


@dataclass(frozen=True)
class RequestOptions:
    """The parsed arguments of one `recommend` or `recommend_file` call."""

    k: int
    exclude_seen: bool
    data_config: DataConfig
    timing: RequestTiming
    restrictions: Restrictions
    complete_basket: bool

    def log_notes(self) -> None:
        """Logs what the arguments dropped or ignored. Call it after the last request."""
        self.timing.log_notes()
        self.restrictions.log_notes()


class Recommender:
    """A trained model that takes and returns the ids of its data. `jaxrec.load` creates one."""

    def __init__(
        self,
        run_directory: RunDirectory,
        model: Model | type[Model] | None,
        tested: bool,
        items: ItemTableSource | None = None,
        item_embeddings: str | Path | None = None,
        item_dtype: Any = None,
    ):
        model_directory = run_directory.get_served_directory(tested)
        self.config, self.metadata = load_config(run_directory, model), run_directory.read_json("data.json")
        self.run_directory = RunDirectory(run_directory.path.absolute())
        if self.metadata.get("is_given_split") and self.config.data.duplicates == "auto":
            self.config = self.config.override({"data.duplicates": "keep"})  # as training did
        self._trained_catalog = load_catalog(model_directory)
        self._params = load_selected_params(model_directory)
        self._item_dtype = item_dtype
        self._checkpoint_name = (
            "the tested checkpoint" if model_directory == run_directory else "refitted on all events"
        )
        if run_directory.is_update:
            self._checkpoint_name = "updated"
        self.item_files: list[Path] = []  # that `add_items` has read, and that no output may replace
        self.catalog = self._trained_catalog.add_cold_items()
        feature_table = self.catalog.feature_table
        self._item_tables: tuple[ItemTable, ...] = () if feature_table is None else (feature_table.attributes,)
        if items is None and item_embeddings is None:
            self._set_catalog(self.catalog, self._item_tables)
        else:
            self.add_items(items, item_embeddings)

    def __repr__(self) -> str:
        return f"<Recommender: {self.description}>"

    def add_items(self, items: ItemTableSource | None = None, item_embeddings: str | Path | None = None) -> None:
        """Adds the items of a later item table, with no training. The run directory does not change.

        They are recommended, count in histories, and are part of `similar_items` and `export`. Trained items keep the
        features that they were trained with. Conditions in `allowed` and `blocked` read the newest table's values.

        Args:
            items: A pandas or Polars frame, a dictionary of columns, or a path. It may have all items or only new ones.
            item_embeddings: The path of the items' vectors, for a run with `data.item_embeddings_path`.

        Raises:
            JaxrecError: If the table is invalid, or the model reads no item features. Nothing is then added.
        """
        item_table = load_later_table(items, item_embeddings, self.config.data)
        catalog = add_table_items(self._trained_catalog, self.catalog, item_table)
        self._set_catalog(catalog, (*self._item_tables, item_table))
        self.item_files += [
            Path(path).expanduser() for path in (items, item_embeddings) if isinstance(path, str | Path)
        ]

    def recommend(
        self,
        histories: Histories,
        k: int = 10,
        at: RequestTimes | None = None,
        exclude_seen: bool | None = None,
        allowed: ItemSelection | None = None,
        blocked: ItemSelection | None = None,
        overrides: Mapping[str, Any] | None = None,
        complete_basket: bool = False,
    ) -> pl.DataFrame:
        """Returns each user's top `k` items for their next event or basket.

        Args:
            histories: A log as a pandas or Polars frame, `{user: history}` or `[history]`, where a history holds
                items, (item, time) pairs or (item, time or None, event type) triples. If the run has event types,
                an event with none has the first target type.
            k: The maximum number of items per user.
            at: The request time: one time, or a list or dictionary with one per user. Later events are not used.
                Defaults to the later of the user's last event and the end of training.
            exclude_seen: Whether to exclude the items of target events. Defaults to the choice in the run's test.
            allowed: The only items that may be returned: a list, `{user: list}`, a frame with user and item columns,
                or the `Path` of a file. A user with no entry in a per-user `allowed` gets no items. An entry
                such as `category=Shoes`, `brand!=Acme` or `price<=20` stands for the items that satisfy it.
            blocked: Items that are never returned, in the same forms.
            overrides: `data.*` fields for reading `histories`, such as `{"data.before": "2024-06-01"}`.
            complete_basket: Whether each user's last basket is still open. Its items are then excluded, and `at`
                defaults to its time. A history with no times and no order column is one basket.

        Returns:
            A frame with the columns `user`, `rank`, `item`, `score`, `popular` and `skipped`. `skipped` counts the
            user's unknown items. A user with no known item gets popular items, with a null score. Ids have the
            types that they have in `histories`.

        Raises:
            JaxrecError: If an argument is invalid, or the model needs timestamps and `histories` has none.
        """
        options = self.parse_options(k, at, exclude_seen, allowed, blocked, overrides, complete_basket)
        requests = self.request_parser.parse_histories(histories, options.data_config)
        if not len(requests.user_ids):
            raise JaxrecError("No history was given. For a user with no events, pass [[]].")
        table = pl.concat(self.iterate_recommendations(requests, options))
        options.log_notes()
        return table

    def similar_items(
        self,
        items: Id | Iterable[Id],
        k: int = 10,
        allowed: ItemSelection | None = None,
        blocked: ItemSelection | None = None,
    ) -> pl.DataFrame:
        """Returns the `k` items nearest to each query item, by cosine similarity.

        Args:
            items: One item id, or a list of them.
            k: The maximum number of items per query.
            allowed: As in `recommend`, but keyed by query item: `{query: list}`, or the columns `query` and `item`.
            blocked: Items that are never returned, in the same forms.

        Returns:
            A frame with the columns `query`, `rank`, `item` and `score`.

        Raises:
            JaxrecError: If an item is not in the catalog, or the model is a baseline with no item vectors.
        """
        if not (self.predictor.model.learns or self.predictor.model.reads_item_features):
            raise JaxrecError(f"{self.config.recipe} learns no item vectors to compare.")
        item_ids = [items] if isinstance(items, str) or not isinstance(items, Iterable) else list(items)
        if not item_ids:
            raise JaxrecError("No item was given.")
        item_indices = self.catalog.get_item_indices(item_ids)
        item_dtype = items.dtype if isinstance(items, pl.Series) else infer_id_dtype(item_ids)
        is_unknown = item_indices > self.catalog.item_count
        if is_unknown.any():
            raise JaxrecError(f"The model doesn't know the item {item_ids[is_unknown.argmax()]!r}.")

        restrictions = self.request_parser.parse_restrictions(allowed, blocked, self.config.data, "query")
        query_restrictions = restrictions.select_users(item_ids)
        item_chunks = self.predictor.restrict_items(self._unit_vector_chunks, restrictions.create_shared_mask())
        lengths = np.ones(len(item_indices), np.int64)
        excluded = EventSequences.from_lengths(item_indices, np.zeros_like(lengths), lengths)  # each query item itself
        query_ids, tables = pl.Series("query", items if isinstance(items, pl.Series) else item_ids, strict=False), []
        for block in query_restrictions.split_into_blocks(len(item_ids), self._get_block_size(_validate_top_k(k))):
            queries = Query(self._unit_vectors[item_indices[block]])
            scores, top_items = query_restrictions[block].find_top_k(
                self.predictor, queries, excluded[block], item_chunks, k
            )
            tables.append(self._create_table(query_ids[block], scores, top_items, item_dtype)[0])
        restrictions.log_notes("query items")
        return pl.concat(tables)

    def parse_options(
        self,
        k: int,
        at: RequestTimes | None,
        exclude_seen: bool | None,
        allowed: ItemSelection | None,
        blocked: ItemSelection | None,
        overrides: Mapping[str, Any] | None,
        complete_basket: bool = False,
    ) -> RequestOptions:
        """Validates and parses the arguments of `recommend`, which documents them."""
        data_config = self.request_parser.apply_overrides(overrides)
        return RequestOptions(
            k=_validate_top_k(k),
            exclude_seen=self.metadata["exclude_seen"] if exclude_seen is None else exclude_seen,
            data_config=data_config,
            timing=RequestTiming(at, data_config, self.config.data, self.catalog, self.metadata["has_times"]),
            restrictions=self.request_parser.parse_restrictions(allowed, blocked, data_config, "user"),
            complete_basket=complete_basket,
        )

    def iterate_recommendations(self, requests: Requests, options: RequestOptions) -> Iterator[pl.DataFrame]:
        """Yields the result of `recommend` for consecutive blocks of users."""
        predictor = self.predictor
        if predictor.model.needs_times and not requests.has_times:
            raise JaxrecError(f"{self.config.recipe} needs the time of each event, and these histories have none.")
        histories, request_times = options.timing.apply(requests, options.complete_basket)
        excluded = _select_excluded_events(histories, options)
        known_events = histories.filter_events(histories.item_indices <= self.catalog.item_count)
        known_counts = self.catalog.select_history_events(known_events).lengths
        skipped_counts, histories = histories.lengths - known_events.lengths, predictor.filter_unknown_items(histories)
        item_chunks = predictor.restrict_items(predictor.item_chunks, options.restrictions.create_shared_mask())
        restrictions = options.restrictions.select_users(requests.user_ids)
        for block in restrictions.split_into_blocks(len(histories), self._get_block_size(options.k)):
            scores, top_items = self._find_top_k(
                histories[block], request_times[block], excluded[block], item_chunks, restrictions[block], options
            )
            table, user_indices = self._create_table(requests.user_ids[block], scores, top_items, requests.item_dtype)
            is_popular = pl.Series("popular", known_counts[block][user_indices] == 0)
            table = table.hstack([is_popular, pl.Series("skipped", skipped_counts[block][user_indices])])
            yield table.with_columns(table["score"].set(is_popular, None)) if is_popular.any() else table

    def _set_catalog(self, catalog: ItemCatalog, item_tables: tuple[ItemTable, ...]) -> None:
        self.typed_item_ids = TypedItemIds(catalog.item_ids, self._item_dtype)
        self.catalog, self._item_tables = catalog, item_tables
        attributes = ItemAttributes(catalog.item_ids, item_tables)
        self.request_parser = RequestParser(catalog, attributes, self.config.data, self.metadata["ties_shuffled"])
        self.description = f"{self.config.recipe}, {self._checkpoint_name}, with {catalog.item_count:,} items"
        self.predictor = Predictor(
            build_model(self.config, catalog), self._params, catalog, max_shard_count=self.config.train.item_shards
        )
        for name in "_unit_vectors", "_unit_vector_chunks":
            vars(self).pop(name, None)

    def _find_top_k(
        self,
        histories: EventSequences,
        request_times: Int[np.ndarray, " U"],
        excluded: EventSequences,
        item_chunks: ItemChunks,
        restrictions: UserRestrictions,
        options: RequestOptions,
    ) -> tuple[Float[np.ndarray, "U k"], Int[np.ndarray, "U k"]]:
        users = self.predictor.prepare_users(
            histories, request_times, excluded, restrictions.allowed, restrictions.blocked
        )
        scores, item_indices = self.predictor.find_top_k(self.predictor.encode_users(users), options.k, item_chunks)

        # The item vectors hold the popularity at the end of training, so empty histories before it are ranked again.
        early_users = np.flatnonzero((histories.lengths == 0) & (request_times < self.catalog.last_event_time))
        if not len(early_users) or (popularity := self.catalog.recent_popularity) is None:
            return scores, item_indices
        request_seconds = self.catalog.time_encoder.encode_seconds(request_times[early_users])
        period_limits = popularity.count_ended_periods(request_seconds)
        distinct_limits = np.unique(period_limits)
        for limit, item_scores in zip(distinct_limits, popularity.iterate_scores(distinct_limits), strict=True):
            user_indices = early_users[period_limits == limit]
            popularity_chunks = self._create_item_chunks(item_scores[:, None])._replace(
                is_allowed=item_chunks.is_allowed
            )
            queries = Query(np.ones((len(user_indices), 1), np.float32))  # type: ignore[arg-type]
            scores[user_indices], item_indices[user_indices] = restrictions[user_indices].find_top_k(
                self.predictor, queries, excluded[user_indices], popularity_chunks, options.k
            )
        return scores, item_indices

    def _get_block_size(self, k: int) -> int:
        return max(1, _MAX_BLOCK_ROWS // max(_MIN_ROWS_PER_USER, min(k, self.catalog.item_count)))

    def _create_table(
        self,
        keys: pl.Series,
        scores: Float[np.ndarray, "U k"],
        item_indices: Int[np.ndarray, "U k"],
        item_dtype: pl.DataType,
    ) -> tuple[pl.DataFrame, Int[np.ndarray, " N"]]:
        """Returns a table with a row for each finite score, and the index in `keys` of each row's user or query."""
        key_indices, columns = np.nonzero(np.isfinite(scores))
        table = pl.DataFrame(
            {
                keys.name: keys[key_indices],
                "rank": columns + 1,
                "item": self.typed_item_ids.get_ids(item_dtype)[item_indices[key_indices, columns] - 1],
                "score": scores[key_indices, columns],
            }
        )
        return table, key_indices

    def _create_item_chunks(self, vectors: Float[np.ndarray, "V D"]) -> ItemChunks:
        return self.predictor.create_item_chunks(ScoreFunction(vectors))  # type: ignore[arg-type]

    @cached_property
    def _unit_vectors(self) -> Float[np.ndarray, "V D"]:
        vectors = self.predictor.compute_item_vectors()[:, :-EXTRA_COLUMN_COUNT]
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    @cached_property
    def _unit_vector_chunks(self) -> ItemChunks:
        return self._create_item_chunks(self._unit_vectors)


def _select_excluded_events(histories: EventSequences, options: RequestOptions) -> EventSequences:
    """Returns the events whose items are not recommended: seen ones, and those of an open basket."""
    seen_events = histories if options.exclude_seen else histories.truncate_to_last(0)
    if not options.complete_basket:
        return seen_events
    open_baskets = histories if histories.basket_numbers is None else select_last_baskets(histories)
    is_excluded = np.zeros(len(histories.item_indices), bool)
    is_excluded[seen_events.get_target_indices()[1]] = is_excluded[open_baskets.get_flat_indices()[1]] = True
    return replace(histories, columns={}).filter_events(is_excluded)


def _validate_top_k(k: int) -> int:
    if not isinstance(k, int | np.integer) or k < 1:
        raise JaxrecError(f"k can't be {k!r}: it must be an integer of at least 1.")
    return k
