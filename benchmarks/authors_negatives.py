"""Converts the TemProxRec authors' pickle of negatives into a `user,item` table, for `eval.negatives_path`."""

import argparse
from pathlib import Path

import polars as pl

from jaxrec.data.readers.temproxrec_pickle import load_restricted_pickle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="the authors' dataset pickle")
    parser.add_argument("negatives", type=Path, help="the authors' pickle of negatives for that dataset")
    parser.add_argument("output", type=Path, help="the CSV file to write")
    args = parser.parse_args()
    dataset = load_restricted_pickle(args.dataset)
    user_ids = {index: str(user_id) for user_id, index in dataset["umap"].items()}
    item_ids = {index: str(item_id) for item_id, index in dataset["smap"].items()}
    rows = [
        (user_ids[user_index], item_ids[item_index])
        for user_index, item_indices in load_restricted_pickle(args.negatives).items()
        for item_index in item_indices
    ]
    pl.DataFrame(rows, ["user", "item"], orient="row").write_csv(args.output)


if __name__ == "__main__":
    main()
