"""Reads and writes the CSV files in benchmarks/results, whose columns are described in its README."""

import csv
from pathlib import Path

RESULTS_DIRECTORY = Path(__file__).with_name("results")
KEY_FIELDS = ("study", "data", "protocol", "model", "variant", "inputs")
ACCURACY_FIELDS = (
    *KEY_FIELDS,
    "seed_count",
    "validation_sampled_ndcg",
    "validation_full_ndcg",
    "sampled_hr",
    "sampled_ndcg",
    "sampled_ndcg_std",
    "full_hr",
    "full_recall",
    "full_ndcg",
    "full_ndcg_std",
    "warm_hr",
    "warm_ndcg",
    "cold_hr",
    "cold_list_share",
    "test_user_count",
    "cold_target_share",
    "hardware",
)
# Values of the `inputs` field. Each includes the previous one.
ITEMS, TIMESTAMPS, REQUEST_TIMESTAMP = "items", "timestamps", "request timestamp"

# Values stay strings, so that they keep their measured number of digits.
Row = dict[str, str]


def read_rows(path: Path) -> list[Row]:
    """Returns the rows of a CSV file, by field name."""
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_accuracy_rows(path: Path, rows: list[Row]) -> None:
    """Writes `rows` with the columns `ACCURACY_FIELDS`. A missing field is left blank."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ACCURACY_FIELDS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def get_row_key(row: Row) -> tuple[str, ...]:
    """Returns the values that identify a row of accuracy.csv or published.csv."""
    return tuple(row[field] for field in KEY_FIELDS)
