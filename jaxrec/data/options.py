"""The `data.*` config fields."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from jaxrec.common.fields import FieldScope, define_field

NULL_MARKERS = ("NA", "N/A", "NULL", "null", "None", "NaN", "<NA>", "\\N", "(not set)", "undefined")


@dataclass(frozen=True)
class DataConfig:
    scope: ClassVar[FieldScope] = FieldScope.DATA

    source: str = define_field("log", "A named data set, or `log` for the file at data.path.")
    path: str | None = define_field(
        None, "A file, directory or glob to read instead of the source's file.", is_path=True
    )
    format: str = define_field("auto", "The file format. `auto` detects it from the first lines.")
    column_names: tuple[str, ...] = define_field((), "Comma-separated column names for a file with no header.")
    user_column: str | None = define_field(None, "The column of user ids. Default: detected by name.")
    item_column: str | None = define_field(None, "The column of item ids. Default: detected by name.")
    time_column: str | None = define_field(None, "The column of times. Default: detected by name.")
    order_column: str | None = define_field(
        None, "A column that sorts a user's events after the time, or instead of it."
    )
    basket_column: str | None = define_field(
        None,
        "The column of order or cart ids, which group events into baskets. Default: detected by name. Empty: none.",
    )
    event_type_column: str | None = define_field(
        None, "The column of event types, such as view and purchase. Default: detected by name. Empty: none."
    )
    event_types: tuple[str, ...] = define_field((), "Comma-separated event types to keep. Default: all.")
    target_event_types: tuple[str, ...] = define_field(
        (),
        "Comma-separated event types to predict. Default: those named like a purchase, or else all but removals, "
        "returns and other negative types.",
    )
    history_event_types: tuple[str, ...] = define_field(
        (),
        "Comma-separated event types that a model reads, for ablations on the same targets. Default: all, but no "
        "negative type for a baseline that does not learn.",
        scope=FieldScope.MODEL,
    )
    weight_column: str | None = define_field(
        None, "A column of non-negative numbers, such as quantities, that scale each event's loss. A blank is 1."
    )
    extra_columns: tuple[str, ...] = define_field(
        (), "Comma-separated numeric columns to keep with each event, for custom components."
    )
    rating_column: str | None = define_field(None, "The column of ratings. Default: detected by name.")
    time_format: str | None = define_field(
        None, "How times are written: a pattern such as %d/%m/%Y, or s, ms, us or ns."
    )
    time_format_dialect: Literal["python", "polars"] = define_field(
        "python", "`python` reads %f as a decimal fraction and applies %Z. `polars` passes the pattern on unchanged."
    )
    null_values: tuple[str, ...] = define_field(
        NULL_MARKERS, "Comma-separated markers of a missing value. If empty, only a blank cell is missing."
    )
    time_outliers: Literal["auto", "drop", "keep"] = define_field(
        "auto", "Isolated timestamps far from all other events. `auto` drops them unless the split is given."
    )
    min_rating: float | None = define_field(None, "Keep only events rated at least this.")
    since: str | None = define_field(None, "Keep only events at or after this ISO date or time.")
    before: str | None = define_field(None, "Keep only events before this ISO date or time.")
    duplicates: Literal["auto", "drop", "keep"] = define_field(
        "auto", "Rows that repeat user, item and time. `auto` drops them unless the split is given."
    )
    min_user_events: int = define_field(1, "The minimum number of events that a user must have.", ge=1)
    min_item_events: int = define_field(1, "The minimum number of events that an item must have.", ge=1)
    min_count_form: Literal["once", "items_then_users", "core"] = define_field(
        "core", "How the minimums apply: both counted on the raw log, items and then users, or until nothing changes."
    )
    repeats: Literal["keep", "drop"] = define_field(
        "keep", "`drop` keeps only a user's first event with each item, after the minimum counts are applied."
    )
    ties: Literal["auto", "keep", "shuffle"] = define_field(
        "auto", "The order of a user's events at one instant. `auto` shuffles them if they follow the item id."
    )
    split: Literal["auto", "leave_one_out", "time", "column"] = define_field(
        "auto", "How events are held out. `auto` uses a given split, or else `time` if the log has times."
    )
    split_column: str | None = define_field(
        None, "The column that names each event's split. Default: `split`. Empty: none."
    )
    validation_path: str | None = define_field(None, "A given split: the validation events.", is_path=True)
    test_path: str | None = define_field(None, "A given split: the test events.", is_path=True)
    validation_from: str = define_field("0.8", "Time split: where validation begins, as a quantile or an ISO date.")
    test_from: str = define_field("0.9", "Time split: where the test begins, as a quantile or an ISO date.")
    # The item table determines the model and not the targets, so that runs with and without one are comparable.
    items_path: str | None = define_field(
        None, "The item table: a row of text and attributes for each item.", scope=FieldScope.MODEL, is_path=True
    )
    item_id_column: str | None = define_field(
        None, "The item table's column of item ids. Default: detected by name.", scope=FieldScope.MODEL
    )
    item_column_names: tuple[str, ...] = define_field(
        (), "Comma-separated column names for an item table with no header.", scope=FieldScope.MODEL
    )
    item_roles: tuple[str, ...] = define_field(
        (),
        "Comma-separated COLUMN:ROLE pairs that replace inferred roles. The roles are text, category, list, number, "
        "vector and ignored. The column `*` means all others.",
        scope=FieldScope.MODEL,
    )
    item_inputs: tuple[Literal["text", "categories", "numbers", "vectors"], ...] = define_field(
        ("text", "categories", "numbers", "vectors"),
        "Which features a model reads, for ablations. `text` includes the names of categories.",
        scope=FieldScope.MODEL,
    )
    text_encoder: str = define_field(
        "tfidf",
        "`tfidf`, or the Hugging Face name or directory of a model2vec or sentence-transformers model.",
        scope=FieldScope.MODEL,
    )
    item_embeddings_path: str | None = define_field(
        None, "Your own item vectors by id, as a table or a .npz file.", scope=FieldScope.MODEL, is_path=True
    )
    time_unit: Literal["auto", "second", "minute", "hour", "day"] = define_field(
        "auto",
        'What time-aware models count as a "day". `auto` fits it to the span of the log.',
        scope=FieldScope.MODEL,
    )
    popularity_half_life: float | None = define_field(
        7.0,
        "Half-life in days of the popularity that ranks items for an empty history. `none`: no decay.",
        scope=FieldScope.MODEL,
        gt=0,
    )
    max_len: int = define_field(
        50,
        "The maximum number of a history's most recent events that a model reads.",
        scope=FieldScope.MODEL,
        ge=2,
        le=4096,
    )
    seed: int = define_field(0, "Seeds the shuffling of ties, and generated data.", ge=0, lt=2**32)

    @property
    def declares_given_split(self) -> bool:
        """Whether a field requests a given split. Under `split=auto`, a column named `split` also gives one."""
        return self.split == "column" or bool(self.split_column or self.validation_path or self.test_path)

    @property
    def is_generated(self) -> bool:
        return self.source == "demo" and self.path is None
