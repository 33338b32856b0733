"""Rewrites the generated regions of README.md and docs/ from the files in benchmarks/results.

A region is the text between the lines `<!-- generated: NAME -->` and `<!-- end generated -->`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.result_files import (
    ITEMS,
    KEY_FIELDS,
    REQUEST_TIMESTAMP,
    RESULTS_DIRECTORY,
    TIMESTAMPS,
    Row,
    read_rows,
)

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in ("results", "tempo", "performance"))]
REGION_PATTERN = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end generated -->)", re.DOTALL)
INPUT_TITLES = {ITEMS: "Items", TIMESTAMPS: "Items, times", REQUEST_TIMESTAMP: "Items, times, request time"}

Filter = Mapping[str, str]  # required values, by field name


@dataclass(frozen=True)
class Column:
    """A column that shows `field_name` of the first row that matches `where`, among the rows of a table line."""

    title: str
    field_name: str
    where: Filter = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    """A table of accuracy.csv and published.csv.

    Attributes:
        filters: The table has the rows that match any of these filters.
        columns: The columns, of which those with no value are omitted.
        line_fields: Rows that are equal in these fields share a line.
        descending_field: The field that orders the lines. None keeps the order of the files.
    """

    filters: Sequence[Filter]
    columns: Sequence[Column]
    line_fields: Sequence[str] = (*KEY_FIELDS, "source")
    descending_field: str | None = None


MEASURED, PUBLISHED = {"origin": "measured"}, {"origin": "published"}
WITH_REQUEST, WITHOUT_REQUEST = {"inputs": REQUEST_TIMESTAMP}, {"inputs": TIMESTAMPS}
DEFAULT_VARIANT, NO_REPEATS = {"variant": ""}, {"variant": "no repeat scores"}
TIME_SPLIT = {"study": "time_split"}
TEMPO_TIME_SPLIT = TIME_SPLIT | WITH_REQUEST | {"model": "tempo"}

DATA, PROTOCOL = Column("Data", "data"), Column("Protocol", "protocol")
MODEL, INPUTS, SEEDS = Column("Model", "label"), Column("Inputs", "inputs"), Column("Seeds", "seed_count")
SAMPLED_NDCG = Column("NDCG@10, 100 negatives", "sampled_ndcg")
FULL_NDCG = Column("NDCG@10, full catalog", "full_ndcg")
SAMPLED = [Column("HR@10, 100 negatives", "sampled_hr"), SAMPLED_NDCG]
FULL = [Column("HR@10, full catalog", "full_hr"), Column("Recall@10, full catalog", "full_recall"), FULL_NDCG]
VALIDATION_SAMPLED = Column("Validation NDCG@10, 100 negatives", "validation_sampled_ndcg")
VALIDATION_FULL = Column("Validation NDCG@10, full catalog", "validation_full_ndcg")
STANDARD_COLUMNS = [MODEL, INPUTS, SEEDS, *SAMPLED, *FULL]


def _refine_column(column: Column, title_suffix: str, where: Filter) -> Column:
    return Column(f"{column.title}, {title_suffix}", column.field_name, where)


def _create_leaderboard(data: str) -> Table:
    return Table([TIME_SPLIT | DEFAULT_VARIANT | {"data": data}], STANDARD_COLUMNS, descending_field="full_ndcg")


def _create_seen_item_columns(treatment: str) -> list[Column]:
    where = {"protocol": "leave-one-out" if treatment == "excluded" else "leave-one-out, seen items kept"}
    return [Column(f"{name.upper()}@10, seen items {treatment}", f"full_{name}", where) for name in ("hr", "ndcg")]


def _create_temproxrec_table(data: str) -> Table:
    return Table([{"study": "temproxrec", "data": data}], [*STANDARD_COLUMNS, VALIDATION_SAMPLED])


TABLES = {
    "sasrec": Table([{"study": "sasrec"}], [DATA, MODEL, SEEDS, *SAMPLED, *FULL]),
    "sasrec_ablations": Table(
        [{"study": "sasrec_ablations"}],
        [MODEL, *SAMPLED, _refine_column(SAMPLED_NDCG, "the paper's Table IV", PUBLISHED), *FULL],
        line_fields=["variant"],
    ),
    "ml1m_softmax": Table([{"study": "ml1m_softmax"}], [MODEL, *SAMPLED, *FULL, VALIDATION_FULL]),
    "tie_order": Table([{"study": "tie_order"}], [DATA, MODEL, *FULL, VALIDATION_FULL]),
    "temproxrec_beauty": _create_temproxrec_table("Beauty"),
    "temproxrec_video": _create_temproxrec_table("Video"),
    "temproxrec_steam": _create_temproxrec_table("Steam"),
    "negatives": Table([{"study": "negatives"}], [Column("Negatives", "variant"), *SAMPLED]),
    "table_dropout": Table(
        [{"study": "table_dropout"}],
        [
            DATA,
            _refine_column(VALIDATION_SAMPLED, "default", DEFAULT_VARIANT),
            _refine_column(VALIDATION_SAMPLED, "with table dropout", {"variant": "table dropout"}),
        ],
        line_fields=["data"],
    ),
    "protocols_video": Table([{"study": "protocols", "data": "Video"}], STANDARD_COLUMNS),
    "protocols_steam": Table([{"study": "protocols", "data": "Steam"}], STANDARD_COLUMNS),
    "other_logs": Table([{"study": "other_logs"}], [DATA, *STANDARD_COLUMNS]),
    "softmax_search": Table([{"study": "softmax_search"}], [MODEL, FULL_NDCG, VALIDATION_FULL]),
    "time_split_data": Table(
        [TIME_SPLIT],
        [DATA, Column("Test users", "test_user_count"), Column("Test targets not in training", "cold_target_share")],
        line_fields=["data"],
    ),
    "leaderboard_video": _create_leaderboard("Video"),
    "leaderboard_beauty": _create_leaderboard("Beauty 5-core"),
    "default_settings": _create_leaderboard("MovieLens latest-small"),
    "item_features": Table(
        [{"study": "item_features"}],
        [DATA, MODEL, INPUTS, SEEDS, *_create_seen_item_columns("excluded"), *_create_seen_item_columns("kept")],
        line_fields=["data", "model", "variant", "inputs", "source"],
    ),
    "item_features_ablations": Table(
        [{"study": "item_features_ablations"}],
        [
            MODEL,
            VALIDATION_FULL,
            *FULL[::2],
            _refine_column(FULL_NDCG, "without request time", WITHOUT_REQUEST),
        ],
        line_fields=["model", "variant"],
    ),
    "item_features_time": Table(
        [{"study": "item_features_time"} | WITH_REQUEST],
        [
            DATA,
            MODEL,
            SEEDS,
            Column("Test users", "test_user_count"),
            Column("Cold targets", "cold_target_share"),
            Column("Validation NDCG@10", "validation_full_ndcg"),
            Column("NDCG@10", "full_ndcg"),
            Column("NDCG@10, warm targets", "warm_ndcg"),
            Column("HR@10, warm targets", "warm_hr"),
            Column("HR@10, cold targets", "cold_hr"),
            Column("Cold share of lists", "cold_list_share"),
        ],
    ),
    "event_types": Table([{"study": "event_types"}], [MODEL, INPUTS, SEEDS, VALIDATION_FULL, *FULL]),
    "tempo_ablations": Table(
        [{"study": "tempo_ablations"}],
        [
            MODEL,
            VALIDATION_FULL,
            _refine_column(FULL_NDCG, "with request time", WITH_REQUEST),
            _refine_column(FULL_NDCG, "without request time", WITHOUT_REQUEST),
            _refine_column(SAMPLED_NDCG, "without request time", WITHOUT_REQUEST),
        ],
        line_fields=["variant"],
    ),
    "tempo_repeats": Table(
        [
            {"study": "tempo_repeats"},
            TEMPO_TIME_SPLIT | {"data": "Video"},
            TEMPO_TIME_SPLIT | {"data": "Beauty 5-core"},
        ],
        [
            DATA,
            PROTOCOL,
            SEEDS,
            _refine_column(VALIDATION_FULL, "with repeat scores", DEFAULT_VARIANT),
            _refine_column(VALIDATION_FULL, "without repeat scores", NO_REPEATS),
        ],
        line_fields=["data", "protocol"],
    ),
}


@dataclass(frozen=True)
class Headline:
    """A line of the README's table: the row that matches `where`, and the best figure of `published_model`."""

    where: Filter
    published_model: str
    metric: Column


def _create_headline(study: str, data: str, model: str, inputs: str, published_model: str, metric: Column) -> Headline:
    return Headline({"study": study, "data": data, "model": model, "inputs": inputs}, published_model, metric)


# The lines with the same inputs as the published figure come first.
HEADLINES = [
    _create_headline("sasrec", "Games", "sasrec", ITEMS, "sasrec", SAMPLED_NDCG),
    _create_headline("sasrec", "MovieLens-1M", "sasrec", ITEMS, "sasrec", SAMPLED_NDCG),
    _create_headline("other_logs", "Beauty 5-core", "sasrec_softmax", ITEMS, "sasrec_softmax", FULL_NDCG),
    _create_headline("ml1m_softmax", "MovieLens-1M", "sasrec_softmax", ITEMS, "sasrec_softmax", FULL_NDCG),
    _create_headline("sasrec", "MovieLens-1M", "tempo", ITEMS, "sasrec_softmax", FULL_NDCG),
    _create_headline("other_logs", "Beauty 5-core", "tempo", TIMESTAMPS, "BSARec", FULL_NDCG),
    _create_headline("other_logs", "Beauty 5-core", "tempo", REQUEST_TIMESTAMP, "BSARec", FULL_NDCG),
]
MODEL_TITLES = {
    "sasrec": "SASRec",
    "sasrec_softmax": "SASRec with softmax",
    "tempo": "Tempo",
    "popularity": "Popularity",
    "BSARec": "BSARec",
}


def load_accuracy_rows() -> list[Row]:
    """Returns the measured and published rows, with the derived fields `origin` and `label`.

    The published rows follow the measured rows of their study and data set.
    """
    rows = [row | MEASURED | {"source": ""} for row in read_rows(RESULTS_DIRECTORY / "accuracy.csv")]
    rows += [row | PUBLISHED for row in read_rows(RESULTS_DIRECTORY / "published.csv")]
    groups = _group_rows([row | {"label": _format_label(row)} for row in rows], ["study", "data"])
    return [row for group in groups for row in group]


def select_cells(table: Table, rows: list[Row]) -> list[list[Row | None]]:
    """Returns the row that supplies each cell of `table`, by line and column. None marks a blank cell."""
    rows = [row for row in rows if any(_matches(row, where) for where in table.filters)]
    if table.descending_field:
        rows.sort(key=lambda row: -float(row[table.descending_field]))
    return [
        [_find_cell_row(line_rows, column) for column in table.columns]
        for line_rows in _group_rows(rows, table.line_fields)
    ]


def render_region(name: str, rows: list[Row]) -> str:
    """Returns the Markdown of a region: a key of `TABLES`, `timings/FILE`, `headline_accuracy` or `headline_speed`."""
    if name == "headline_accuracy":
        return _render_headline_accuracy(rows)
    if name == "headline_speed":
        return _render_headline_speed()
    if name.startswith("timings/"):
        return _render_timings(read_rows(RESULTS_DIRECTORY / f"{name}.csv"))
    return _render_table(TABLES[name], rows)


def render_page(text: str, rows: list[Row]) -> str:
    """Returns `text` with each generated region rendered from `rows` and the timing files."""
    return REGION_PATTERN.sub(lambda match: f"{match[1]}\n{render_region(match[2], rows)}\n\n{match[3]}", text)


def _matches(row: Row, where: Filter) -> bool:
    return all(row[name] == value for name, value in where.items())


def _group_rows(rows: list[Row], field_names: Sequence[str]) -> list[list[Row]]:
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[name] for name in field_names), []).append(row)
    return list(groups.values())


def _find_cell_row(line_rows: list[Row], column: Column) -> Row | None:
    return next((row for row in line_rows if _matches(row, column.where) and row.get(column.field_name)), None)


def _format_label(row: Row) -> str:
    if row["source"]:
        model = MODEL_TITLES.get(row["model"], row["model"])
        return f"*{model}, published: {', '.join(filter(None, [row['source'], row['variant']]))}*"
    return ", ".join(filter(None, [f"`{row['model']}`", row["variant"]]))


def _format_cell(row: Row | None, field_name: str) -> str:
    if row is None:
        return ""
    value = row[field_name]
    if field_name == "inputs":
        return INPUT_TITLES[value]
    if field_name == "test_user_count":
        return f"{int(value):,}"
    if field_name in ("cold_target_share", "cold_list_share"):
        return f"{float(value):.1%}"
    standard_deviation = row.get(f"{field_name}_std")
    return f"{value} ± {standard_deviation}" if standard_deviation else value


def _format_markdown_table(titles: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [titles, ["---"] * len(titles), *lines])


def _render_table(table: Table, rows: list[Row]) -> str:
    lines = select_cells(table, rows)
    if not lines:
        raise ValueError(f"No result row matches the filters {table.filters}.")
    indices = [index for index in range(len(table.columns)) if any(line[index] for line in lines)]
    return _format_markdown_table(
        [table.columns[index].title for index in indices],
        [[_format_cell(line[index], table.columns[index].field_name) for index in indices] for line in lines],
    )


def _render_timings(rows: list[Row]) -> str:
    titles = [title for title in rows[0] if title not in ("release", "hardware")]
    return _format_markdown_table(titles, [[row[title] for title in titles] for row in rows])


def _render_headline_accuracy(rows: list[Row]) -> str:
    lines = []
    for headline in HEADLINES:
        (measured,) = (row for row in rows if _matches(row, MEASURED | DEFAULT_VARIANT | headline.where))
        published_filter = PUBLISHED | {"data": measured["data"], "model": headline.published_model}
        field_name = headline.metric.field_name
        candidates = [row for row in rows if _matches(row, published_filter) and row["study"] != "sasrec_ablations"]
        published = max(candidates, key=lambda row: float(row[field_name]))
        lines.append(
            [
                MODEL_TITLES[measured["model"]],
                INPUT_TITLES[measured["inputs"]],
                measured["data"],
                headline.metric.title.removeprefix("NDCG@10, "),
                measured["seed_count"],
                measured[field_name],
                f"{published[field_name]} ({MODEL_TITLES[published['model']]})",
            ]
        )
    titles = ["Model", "Inputs", "Data", "Ranked against", "Seeds", "NDCG@10, jaxrec", "NDCG@10, published"]
    return _format_markdown_table(titles, lines)


def _render_headline_speed() -> str:
    epochs, models = (read_rows(RESULTS_DIRECTORY / "timings" / f"{name}.csv") for name in ("epochs", "models"))
    (games,) = (row for row in epochs if row["Data and recipe"] == "Games, `sasrec`")
    speedups = [float(row["Speedup"]) for row in epochs + models if row["Speedup"]]
    return (
        f"On two CPU cores, a SASRec epoch on Games takes {float(games['jaxrec epoch, s']):.1f} s, and "
        f"{float(games['RecTools epoch, s']):.0f} s in RecTools. Across data sets, models and losses,\n"
        f"an epoch is {min(speedups):.0f} to {max(speedups):.0f} times as fast."
    )


def main() -> None:
    rows = load_accuracy_rows()
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        if (rendered := render_page(text, rows)) != text:
            page.write_text(rendered, encoding="utf-8")
            print(f"Updated {page.relative_to(ROOT)}.")


if __name__ == "__main__":
    main()
