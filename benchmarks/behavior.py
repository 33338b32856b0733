"""Compares the losses, ranks and fingerprints of a short run of every recipe with a stored record.

Run it before and after a change that must not alter results. It uses only the public API and a run's files.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import jaxrec

RECORD_PATH = Path(__file__).parent / "results" / "behavior.json"
NEURAL_RECIPES = "tempo temproxrec bert4rec sasrec sasrec_softmax sasrec_sampled gsasrec gru4rec tisasrec hstu"
COUNTING_RECIPES = "popularity trending repeat_last markov item_neighbours"
SETTINGS = {"data.max_len": 12, "model.dim": 16, "train.epochs": 3, "train.batch_size": 32, "loss.negatives": 32}
SETTINGS |= {"train.refit": False, "eval.popular": True}
LEAVE_ONE_OUT = {"data.split": "leave_one_out"}
CASES = {recipe: (recipe, LEAVE_ONE_OUT) for recipe in f"{NEURAL_RECIPES} {COUNTING_RECIPES}".split()} | {
    "tempo, time split, sparse updates": ("tempo", {"train.sparse_updates": True}),
    "tempo, full softmax": ("tempo", {"loss.kind": "softmax", "eval.targets": "each"}),
    "sasrec, batch TCL, L2": (
        "sasrec",
        {"contrastive.weight": 0.2, "contrastive.form": "batch", "train.weight_decay": 1e-4},
    ),
}
LOSS_TOLERANCE = 1e-4
MIN_EQUAL_RANK_FRACTION = 0.97  # float rounding swaps a few nearly equal scores


def record_case(recipe, overrides):
    log = jaxrec.generate_log(users=200, items=150).with_columns(pl.col("time").dt.truncate("1w"))
    with tempfile.TemporaryDirectory() as run_directory:
        results = jaxrec.train(jaxrec.get_config(f"log:{recipe}", SETTINGS | overrides), run_directory, log)
        history = json.loads(Path(run_directory, "history.json").read_text())
        ranks = pl.read_parquet(Path(run_directory, "ranks", "test.parquet")).fill_null(0)
    return {
        "fingerprints": [results["data"]["fingerprint"], results["test"]["protocol"]["fingerprint"]],
        "losses": [epoch["loss"] for epoch in history],
        "ranks": pl.concat([ranks["full"], ranks["sampled"], ranks["popular"]]).to_list(),
    }


def compare_records(name, actual, expected):
    """Prints one line for the case, and returns whether it is within the tolerances."""
    same_fingerprints = actual["fingerprints"] == expected["fingerprints"]
    loss_error = np.max(abs(np.divide(actual["losses"], expected["losses"]) - 1), initial=0)
    equal_fraction = np.mean(np.equal(actual["ranks"], expected["ranks"])) if same_fingerprints else 0
    print(f"| {name} | {same_fingerprints} | {loss_error:.1e} | {equal_fraction:.1%} |", flush=True)
    return loss_error <= LOSS_TOLERANCE and equal_fraction >= MIN_EQUAL_RANK_FRACTION


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="run only the cases whose names start with these")
    parser.add_argument("--record", action="store_true", help="replace the stored record instead of comparing")
    args = parser.parse_args()
    records = json.loads(RECORD_PATH.read_text()) if RECORD_PATH.exists() else {}
    names = [name for name in CASES if name.startswith(tuple(args.prefixes))]
    if args.record:
        records |= {name: record_case(*CASES[name]) for name in names}
        lines = [f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items()]
        RECORD_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    else:
        print("| Case | Same fingerprints | Largest relative loss error | Equal ranks |\n|---|---|---|---|")
        passed = [compare_records(name, record_case(*CASES[name]), records[name]) for name in names]
        sys.exit(not all(passed))
