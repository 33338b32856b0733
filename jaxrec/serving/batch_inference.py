"""Recommendations for every user of a file, which is read, scored and written a part at a time."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from jaxrec.common.errors import JaxrecError, translate_system_errors
from jaxrec.common.files import TEMPORARY_PREFIX, write_atomically
from jaxrec.common.logs import get_logger
from jaxrec.common.markup import escape_spreadsheet_text, is_formula
from jaxrec.common.paths import parse_path
from jaxrec.data.readers.partitioned_reader import read_partitions
from jaxrec.datasets.sources import resolve_reading_options
from jaxrec.serving.arguments import ItemSelection, RequestTimes
from jaxrec.serving.id_types import cast_user_ids
from jaxrec.serving.item_lists import list_files
from jaxrec.serving.recommender import Recommender, RequestOptions
from jaxrec.storage.output_protection import validate_output_paths

logger = get_logger(__name__)


@translate_system_errors()
def recommend_file(
    recommender: Recommender,
    log: str | Path,
    output: str | Path,
    k: int = 10,
    at: RequestTimes | None = None,
    exclude_seen: bool | None = None,
    allowed: ItemSelection | None = None,
    overrides: Mapping[str, Any] | None = None,
    blocked: ItemSelection | None = None,
    complete_basket: bool = False,
) -> None:
    """Writes the top `k` items for every user of a log, as `user,rank,item,score`.

    Args:
        recommender: The result of `jaxrec.load`.
        log: A file, directory or glob. It is read as the run's log was, except for `overrides`.
        output: A .csv or .parquet file. It must not be an input, the run's data or one of a run's own files.
            Ids have the types that they have in a Parquet `log`, and are otherwise text.
        k: The maximum number of items per user.
        at: As in `Recommender.recommend`.
        exclude_seen: As in `Recommender.recommend`.
        allowed: As in `Recommender.recommend`.
        overrides: `data.*` fields for reading `log`.
        blocked: As in `Recommender.recommend`.
        complete_basket: As in `Recommender.recommend`.

    Raises:
        JaxrecError: If an argument or the log is invalid. An existing `output` is then unchanged.
    """
    log, output = Path(log).expanduser(), parse_path(output)
    if output.suffix.lower() not in (".csv", ".parquet"):
        raise JaxrecError(f"The output, {output}, must end in .csv or .parquet.")
    inputs = [log, *list_files(allowed), *list_files(blocked), *recommender.item_files]
    validate_output_paths([output], inputs, [recommender.run_directory])
    options = recommender.parse_options(k, at, exclude_seen, allowed, blocked, overrides, complete_basket)
    totals = _Totals()

    with (
        write_atomically(output) as temporary_path,
        tempfile.TemporaryDirectory(f"-{output.name}", TEMPORARY_PREFIX, temporary_path.parent) as scratch_directory,
    ):
        parts = _recommend_parts(recommender, log, options, Path(scratch_directory), totals)
        table = pl.merge_sorted(parts, "first_row").select("user", "rank", "item", "score")
        if output.suffix.lower() == ".parquet":
            table.sink_parquet(temporary_path)
        else:
            text_names = [name for name in ("user", "item") if table.collect_schema()[name] == pl.String]
            table.with_columns(escape_spreadsheet_text(pl.col(name)) for name in text_names).sink_csv(temporary_path)
            _log_escaped_id_count(pl.concat(parts), text_names)

    options.log_notes()
    totals.log_notes()
    logger.info(f"Wrote the top {k} for {totals.listed_user_count:,} users to {output}.")


@dataclass
class _Totals:
    """Counts over all parts of the input."""

    user_count: int = 0
    listed_user_count: int = 0  # with at least one row
    popular_user_count: int = 0  # with no known item
    skipped_event_count: int = 0

    def add_recommendations(self, table: pl.DataFrame) -> None:
        first_rows = table.filter(pl.col("rank") == 1)
        self.listed_user_count += len(first_rows)
        self.popular_user_count += int(first_rows["popular"].sum())
        self.skipped_event_count += int(first_rows["skipped"].sum())

    def log_notes(self) -> None:
        if self.skipped_event_count:
            logger.info(f"Skipped {self.skipped_event_count:,} events whose items the model doesn't know.")
        if self.popular_user_count:
            logger.info(
                f"{self.popular_user_count:,} users have no known item. "
                "They get popular items, marked by an empty score."
            )
        if unlisted_count := self.user_count - self.listed_user_count:
            logger.info(f"{unlisted_count:,} users have no item left to recommend, and so no rows.")


def _recommend_parts(
    recommender: Recommender, log: Path, options: RequestOptions, scratch_directory: Path, totals: _Totals
) -> list[pl.LazyFrame]:
    """Writes the recommendations to scratch files, and returns a table for each part, sorted by `first_row`.

    `first_row` is the input row of the user's first event.
    """
    config, first_day = resolve_reading_options(options.data_config)
    parts = []
    max_part_size = math.inf if options.timing.is_positional else None  # a list of times needs all users in one part
    partitions = read_partitions(log, config, scratch_directory, max_part_size, first_day)
    for part_index, (interactions, rows) in enumerate(partitions):
        prefix = f"Part {part_index + 1}: " if part_index else ""
        for note in interactions.notes:
            logger.info(prefix + note)
        if part_index == 0:
            logger.info(f"Recommending with {recommender.description}.")
        requests = recommender.request_parser.create_requests(interactions, config)
        totals.user_count += len(requests.user_ids)
        first_rows = interactions.events.select("user", first_row=rows).unique("user", keep="first")
        first_rows = first_rows.with_columns(cast_user_ids(first_rows["user"], requests.user_ids.dtype))
        paths = []
        for block_index, table in enumerate(recommender.iterate_recommendations(requests, options)):
            totals.add_recommendations(table)
            paths.append(scratch_directory / f"{part_index}-{block_index}.parquet")
            table.join(first_rows, "user", maintain_order="left").write_parquet(paths[-1], compression="lz4")
        parts.append(pl.scan_parquet(paths, glob=False))
    return parts


def _log_escaped_id_count(table: pl.LazyFrame, text_names: list[str]) -> None:
    formulas = (table.select(name).filter(is_formula(pl.col(name))).unique() for name in text_names)
    if count := sum(len(ids.collect(engine="streaming")) for ids in formulas):
        logger.info(
            f"{count:,} ids that a spreadsheet would run as formulas got a leading apostrophe. Parquet has none."
        )
