"""Measures the signal in the order of tied ratings in MovieLens-1M.

`ratings.dat` lists movies in nearly the same order for every user, so a stable sort by time leaves a pattern in the
ties. This script measures that pattern, and adds one to a `user item` file that has none.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl


def find_tied_pairs(events: pl.DataFrame) -> pl.DataFrame:
    """Returns each pair of items with the same user and time, and whether the lower id is on the earlier row."""
    rows = events.with_row_index("row")
    pairs = rows.join(rows, on=["user", "time"]).filter(pl.col("item") < pl.col("item_right"))
    return pairs.select("user", "item", "item_right", ascending=pl.col("row") < pl.col("row_right"))


def compute_order_agreement(events: pl.DataFrame) -> tuple[float, int]:
    """Returns how often two users list the same tied pair in the same order, and the number of such cases."""
    tied_pairs = find_tied_pairs(events)
    cases = tied_pairs.join(tied_pairs, on=["item", "item_right"]).filter(pl.col("user") < pl.col("user_right"))
    return (cases["ascending"] == cases["ascending_right"]).mean(), cases.height


def add_ordered_ties(sequences: pl.DataFrame, tie_sizes: np.ndarray) -> pl.DataFrame:
    """Splits `sequences` into groups with sizes sampled from `tie_sizes`, and sorts each by one global item order."""
    rng, row_count = np.random.default_rng(0), sequences.height
    group_indices = np.repeat(np.arange(row_count), rng.choice(tie_sizes, row_count))[:row_count]
    sort_keys = rng.permutation(sequences["item"].max() + 1)[sequences["item"]]
    return sequences.sort("user", pl.Series(group_indices), pl.Series(sort_keys))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, help="ratings.dat, or its first lines")
    parser.add_argument("sequences", type=Path, help="a `user item` file of the same ratings")
    parser.add_argument("output", type=Path, help="the `user item` file to write")
    args = parser.parse_args()
    ratings = pl.read_csv(args.ratings, has_header=False, separator=":", columns=[0, 2, 6])
    ratings.columns = ["user", "item", "time"]
    sequences = pl.read_csv(args.sequences, has_header=False, separator=" ", new_columns=["user", "item"])
    timestamped_sequences = sequences.join(ratings, on=["user", "item"], maintain_order="left")
    for file_name, events in (args.ratings.name, ratings), (args.sequences.name, timestamped_sequences):
        agreement, case_count = compute_order_agreement(events)
        print(f"{file_name}: two users list a tied pair in the same order in {agreement:.0%} of {case_count} cases")
    tie_sizes = ratings.group_by("user", "time", maintain_order=True).len()["len"].to_numpy()
    print(f"{1 - len(tie_sizes) / ratings.height:.0%} of ratings have the same timestamp as the previous one")
    add_ordered_ties(sequences, tie_sizes).write_csv(args.output, separator=" ", include_header=False)


if __name__ == "__main__":
    main()
