"""Measures reading and encoding a large item table, with an empty text cache and with a filled one.

The titles are generated from a vocabulary of 300,000 words with Zipf frequencies, and have 12 words on average.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.measuring import print_header, print_row, run_python
from jaxrec.data.items.features import FeatureEncoder
from jaxrec.data.items.loading import load_item_table
from jaxrec.data.options import DataConfig

WORD_COUNT = 300_000


def write_item_table(item_count, path):
    """Writes ids, titles, brands, lists of categories and prices as CSV."""
    rng = np.random.default_rng(0)
    words = pl.Series(rng.integers(ord("a"), ord("z") + 1, (WORD_COUNT, 6), np.uint8).view("S6")[:, 0].astype(str))

    def sample_text(vocabulary_size, mean_length, separator):
        weights = 1 / np.arange(1, vocabulary_size + 1)
        row_indices = np.repeat(np.arange(item_count), 1 + rng.poisson(mean_length - 1, item_count))
        word_indices = rng.choice(vocabulary_size, len(row_indices), p=weights / weights.sum())
        table = pl.DataFrame({"row": row_indices, "word": words.gather(word_indices)})
        return table.group_by("row", maintain_order=True).agg(pl.col("word").str.join(separator))["word"]

    columns = {
        "item": np.arange(item_count),
        "title": sample_text(WORD_COUNT, 12, " "),
        "brand": sample_text(50_000, 1, ""),
        "categories": sample_text(2_000, 4, "|"),
        "price": rng.lognormal(3, 1, item_count).round(2),
    }
    pl.DataFrame(columns).write_csv(path)


def encode_item_table(path, text_encoder):
    """Prints this process's CPU seconds for each stage, as JSON."""
    config = DataConfig(items_path=str(path), text_encoder=text_encoder)
    times_s = [time.process_time()]
    item_table = load_item_table(config)
    assert item_table.fingerprint
    times_s.append(time.process_time())
    encoder = FeatureEncoder.fit(item_table, config)
    times_s.append(time.process_time())
    encoder.encode(item_table, item_table.ids)
    print(json.dumps(np.diff([*times_s, time.process_time()]).tolist()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000, help="the number of items (default: 1,000,000)")
    parser.add_argument("--text-encoder", default="tfidf", help="data.text_encoder (default: tfidf)")
    # Each stage is a subprocess, so that its peak memory is its own.
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--encode", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write:
        return write_item_table(args.items, args.write)
    if args.encode:
        return encode_item_table(args.encode, args.text_encoder)

    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        os.environ["XDG_CACHE_HOME"] = temporary_directory
        command = "-m", "benchmarks.item_features", "--items", args.items, "--text-encoder", args.text_encoder
        path = Path(temporary_directory) / "items.csv"
        run_python(*command, "--write", path)
        print_header("Cache", "Wall time, s", "Peak memory, GB", "Reading, CPU s", "Fitting, CPU s", "Encoding, CPU s")
        for cache_state in "Empty", "Filled":
            result = run_python(*command, "--encode", path)
            print_row(cache_state, result.duration_s, result.peak_memory_gb, *json.loads(result.stdout))


if __name__ == "__main__":
    main()
