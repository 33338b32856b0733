"""Converts another tool's lists to rankings under a run's `full` protocol."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from jaxtyping import Int

from jaxrec.common.errors import JaxrecError
from jaxrec.common.hashing import hash_ids
from jaxrec.data.id_matching import KeyIndex
from jaxrec.reporting.list_summary import ListSummary

_MAX_UNKNOWN_ITEM_FRACTION = 0.5  # of entries; above it, the lists probably use other ids than the run
_EXAMPLE_ID_COUNT = 3


@dataclass(frozen=True)
class RankedLists:
    """The lists after matching and filtering.

    Attributes:
        entries: `basket`, `item_index` and `rank` of each entry. Ranks count from 1, and are distinct in a basket.
        summary: What was done to the input.
    """

    entries: pl.DataFrame
    summary: ListSummary

    def get_top_item_indices(self, cutoff: int) -> Int[np.ndarray, "B K"]:
        """Returns each basket's items at ranks 1 to `cutoff`, with 0 at a rank that has none."""
        top_entries = self.entries.filter(pl.col("rank") <= cutoff)
        item_indices = np.zeros((self.summary.request_count, cutoff), np.int32)
        item_indices[top_entries["basket"].to_numpy(), top_entries["rank"].to_numpy() - 1] = top_entries["item_index"]
        return item_indices


def number_requests(user: pl.Expr) -> pl.Expr:
    """Numbers each user's test baskets from 1, given one row for each basket in event order."""
    return pl.int_range(1, pl.len() + 1).over(user).alias("request")


def rank_lists(
    entries: pl.DataFrame, baskets: pl.DataFrame, catalog_ids: pl.Series, excluded_items: pl.DataFrame | None
) -> RankedLists:
    """Assigns each list to a test basket, and restricts it to the items that the run ranks for that basket.

    Items outside the catalog and excluded items are removed, and later items move up. A skipped rank and a repeated
    item are not removed, so that neither can improve a target's rank.

    Args:
        entries: The result of `read_lists`.
        baskets: `basket` and `user` of each test basket, in order.
        catalog_ids: The run's catalog. Item index `i` has the id `catalog_ids[i - 1]`.
        excluded_items: The distinct `basket` and `item_index` pairs to remove, or None if they are unknown.

    Raises:
        JaxrecError: If the lists match no test user or too few items, or lack a `request` column that they need.
    """
    first_rank = 0 if entries["rank"].min() == 0 else 1
    entries, ignored_list_count = _assign_baskets(entries, baskets)
    entries = _match_items(entries, catalog_ids).with_columns(pl.col("rank") + (1 - first_rank))
    entry_count, listed_basket_count = len(entries), entries["basket"].n_unique()
    entries = entries.unique(["basket", "rank", "item_hash"]).sort("basket", "rank", "item_hash")

    rank_step = pl.col("rank").diff().over("basket").fill_null(pl.col("rank"))
    tied_list_count = entries.filter(rank_step == 0)["basket"].n_unique()
    entries = entries.with_columns(rank=_break_ties(pl.col("rank")))
    gapped_list_count = entries.filter(rank_step > 1)["basket"].n_unique()

    entries = entries.with_columns(
        is_unknown=pl.col("item_index") == 0,
        is_excluded=_is_listed_pair(excluded_items, len(catalog_ids)),
        is_first=pl.struct("basket", "item_hash").is_first_distinct(),
    )
    is_removed = pl.col("is_unknown") | pl.col("is_excluded")
    eligible = entries.with_columns(pl.col("rank") - is_removed.cum_sum().over("basket")).filter(~is_removed)
    if eligible.is_empty():
        raise JaxrecError("Every listed item is a seen item or outside the run's catalog, so no list has an item left.")
    lengths = _measure_lists(entries, eligible, excluded_items, len(catalog_ids))
    summary = ListSummary(
        request_count=len(baskets),
        missing_request_count=len(baskets) - listed_basket_count,
        max_length=int(lengths["length"].to_numpy().max()),
        length_counts=lengths.filter("omits_items").group_by("length").len().sort("length").to_numpy().tolist(),
        ignored_list_count=ignored_list_count,
        unknown_item_count=int(entries["is_unknown"].sum()),
        seen_item_count=None if excluded_items is None else int(entries["is_excluded"].sum()),
        duplicate_item_count=entry_count - int(entries["is_first"].sum()),
        tied_list_count=tied_list_count,
        gapped_list_count=gapped_list_count,
        first_rank=first_rank,
    )
    return RankedLists(eligible.filter("is_first").select("basket", "item_index", "rank"), summary)


def _assign_baskets(entries: pl.DataFrame, baskets: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """Returns the entries of test requests with their `basket`, and the number of other lists."""
    test_users = baskets["user"].unique(maintain_order=True)
    if "request" not in entries.columns:
        if len(test_users) < len(baskets):
            raise JaxrecError(
                f"The run has {len(baskets):,} test requests for {len(test_users):,} users (eval.targets=each), and "
                "each needs its own list. Add the request column of test_requests, which `jaxrec split` writes. For "
                "one list per user, run `jaxrec evaluate --config.eval.targets=last` and score on its directory."
            )
        entries = entries.with_columns(request=pl.lit(1, pl.Int64))
    elif entries["request"].min() == 0:
        raise JaxrecError("The request column has 0, but requests count from 1, as in the test_requests file.")

    requests = baskets.select("basket", number_requests(pl.col("user")), user_index=pl.col("user").rle_id())
    requests = requests.cast({"user_index": pl.Int64})
    entries = entries.with_columns(user_index=_match_ids(entries["user"], test_users))
    entries = entries.join(requests, ["user_index", "request"], how="left")
    unmatched = entries.filter(pl.col("basket").is_null())
    if len(unmatched) == len(entries):
        raise JaxrecError(
            f"No list belongs to a test request. The lists have users such as {_format_examples(entries['user'])}, "
            f"and the test has users such as {_format_examples(test_users)}. Use the ids of the log."
        )
    return entries.drop_nulls("basket"), unmatched.select("user", "request").n_unique()


def _match_items(entries: pl.DataFrame, catalog_ids: pl.Series) -> pl.DataFrame:
    """Adds `item_index`, which is 0 outside the catalog, and `item_hash`, the key that orders equal scores."""
    item_ids = entries["item"].unique(maintain_order=True)
    items = pl.DataFrame({"item": item_ids, "item_index": _match_ids(item_ids, catalog_ids) + 1})
    canonical_ids = [catalog_ids[index - 1] if index else item_id for item_id, index in items.iter_rows()]
    entries = entries.join(items.with_columns(item_hash=hash_ids(pl.Series(canonical_ids))), "item")
    unknown_ids = entries.filter(item_index=0)["item"]
    if len(unknown_ids) > _MAX_UNKNOWN_ITEM_FRACTION * len(entries):
        raise JaxrecError(
            f"{len(unknown_ids):,} of {len(entries):,} listed items are not in the run's catalog, such as "
            f"{_format_examples(unknown_ids)}. It has items such as {_format_examples(catalog_ids)}. Use the ids of "
            "the log, and recommend only the items that `jaxrec split` lists."
        )
    return entries


def _match_ids(ids: pl.Series, known_ids: pl.Series) -> pl.Series:
    """Returns the index of each id in `known_ids`, or -1. An apostrophe that escapes a formula is ignored."""
    key_index, unique_ids = KeyIndex(known_ids.to_list()), ids.unique()
    indices = key_index.get_indices(unique_ids.to_list())
    is_unknown = indices < 0
    indices[is_unknown] = key_index.get_indices(unique_ids.filter(is_unknown).str.strip_prefix("'").to_list())
    return ids.replace_strict(unique_ids, pl.Series(indices), return_dtype=pl.Int64)


def _break_ties(rank: pl.Expr) -> pl.Expr:
    """Returns p[i] = max(rank[i], p[i - 1] + 1) within each basket's sorted entries: 1, 1, 2, 7 become 1, 2, 3, 7."""
    entry_index = pl.int_range(pl.len())
    return (entry_index + (rank - entry_index).cum_max()).over("basket")


def _is_listed_pair(pairs: pl.DataFrame | None, item_count: int) -> pl.Expr:
    """Returns whether each entry's `basket` and `item_index` are a row of `pairs`."""
    if pairs is None:
        return pl.lit(False)
    key = pl.col("basket").cast(pl.Int64) * (item_count + 1) + pl.col("item_index")
    return key.is_in(pairs.select(key).to_series().implode())


def _measure_lists(
    entries: pl.DataFrame, eligible: pl.DataFrame, excluded_items: pl.DataFrame | None, item_count: int
) -> pl.DataFrame:
    """Returns each list's `length`, which is its last eligible rank, and whether it `omits_items` that are eligible."""
    lengths = eligible.group_by("basket").agg(length=pl.col("rank").max(), covered_count=pl.col("is_first").sum())
    lengths = entries.select("basket").unique().join(lengths, "basket", how="left").fill_null(0)
    if excluded_items is not None:
        lengths = lengths.join(excluded_items.group_by("basket").len(), "basket", how="left").fill_null(0)
        lengths = lengths.with_columns(pl.col("covered_count") + pl.col("len"))
    return lengths.select("length", omits_items=pl.col("covered_count") < item_count)


def _format_examples(ids: pl.Series) -> str:
    return ", ".join(map(repr, ids.unique(maintain_order=True).head(_EXAMPLE_ID_COUNT)))
