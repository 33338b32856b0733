"""Compares a RecTools model with jaxrec recipes on one split: `split`, train in RecTools, `score` and `report`.

With `--peer`, this file trains the RecTools model. That runs in RecTools' own environment, which has no jaxrec.
"""

import argparse
import json
import subprocess
from pathlib import Path

PEER_ENVIRONMENT = Path(".venv-rectools-base")  # these models need no PyTorch
LIST_LENGTH = 20
PEER_MODEL_NAMES = ("item_knn", "ease")


def create_peer_environment():
    """Returns the Python interpreter of a virtual environment with RecTools, which is created on first use."""
    python = PEER_ENVIRONMENT / "bin" / "python"
    if not (PEER_ENVIRONMENT / "ready").exists():
        subprocess.run(["uv", "venv", "--clear", "--seed", "--python", "3.11", PEER_ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "rectools==0.19.*"], check=True)
        (PEER_ENVIRONMENT / "ready").touch()
    return python


def write_peer_lists(model_name, split_directory, output_path):
    """Trains on the training events, and recommends from each test user's history."""
    import pandas as pd
    from implicit.nearest_neighbours import CosineRecommender
    from rectools.dataset import Dataset, IdMap, Interactions
    from rectools.models import EASEModel, ImplicitItemKNNWrapperModel

    def read_table(name):
        table = pd.read_csv(split_directory / f"{name}.csv", dtype={"user": str, "item": str}, keep_default_na=False)
        return table.rename(columns={"user": "user_id", "item": "item_id"})

    train, histories, requests = read_table("train"), read_table("test_histories"), read_table("test_requests")
    if requests["request"].max() > 1:
        raise SystemExit("This script makes one list for each user. Use a config with eval.targets=last.")
    # Both datasets share their id maps, so that the fitted model can read the test histories.
    user_id_map = IdMap.from_values(pd.concat([train["user_id"], requests["user_id"]]))
    item_id_map = IdMap.from_values(pd.concat([read_table("items")["item_id"], histories["item_id"]]))

    def create_dataset(events):
        events = events.drop_duplicates(["user_id", "item_id"]).assign(weight=1.0, datetime=pd.Timestamp(0))
        return Dataset(user_id_map, item_id_map, Interactions.from_raw(events, user_id_map, item_id_map))

    model = EASEModel() if model_name == "ease" else ImplicitItemKNNWrapperModel(CosineRecommender(K=200))
    model.fit(create_dataset(train))
    lists = model.recommend(
        requests["user_id"],
        create_dataset(histories),
        k=LIST_LENGTH,
        filter_viewed=json.loads((split_directory / "split.json").read_text())["exclude_seen"],
    )
    lists.to_csv(output_path, index=False)  # user_id, item_id, score, rank


def run_round_trip(args):
    import jaxrec

    runs_directory, split_directory = args.workdir / "runs", args.workdir / "split"
    for recipe in args.recipes:
        jaxrec.train(jaxrec.get_config(f"{args.config}:{recipe}"), runs_directory / recipe)
    reference_run, name = runs_directory / args.recipes[0], f"rectools_{args.model}"
    lists_path = args.workdir / f"{name}.csv"

    jaxrec.export_split(reference_run, split_directory)
    python = args.python or create_peer_environment()
    subprocess.run([python, __file__, "--model", args.model, "--peer", split_directory, lists_path], check=True)
    jaxrec.score(reference_run, lists_path, name, runs_directory / name)
    print(jaxrec.report(runs_directory).markdown())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="video")
    parser.add_argument("--recipes", nargs="+", default=["item_neighbours", "popularity"])
    parser.add_argument("--model", choices=PEER_MODEL_NAMES, default="item_knn")
    parser.add_argument("--workdir", type=Path, default=Path("runs/rectools-round-trip"))
    parser.add_argument("--python", help="an interpreter that has RecTools (default: create a virtual environment)")
    parser.add_argument("--peer", nargs=2, type=Path, metavar=("SPLIT", "LISTS"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        split_directory, output_path = args.peer
        write_peer_lists(args.model, split_directory, output_path)
    else:
        run_round_trip(args)


if __name__ == "__main__":
    main()
