"""Infers the role of each column of an item table from its name and its values."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import polars as pl

from jaxrec.common.errors import JaxrecError
from jaxrec.data.items.cells import DATE_PATTERN, UNSPACED_SCRIPT_PATTERN, parse_lists, parse_quantities, parse_text
from jaxrec.data.readers.roles import find_named_columns, normalize_name

ROLES = ("text", "category", "list", "number", "vector", "ignored")
FUTURE_REASON = "may reveal later events"

# Each pattern is matched against the lower-case words of a column's name.
_FUTURE_WORDS = re.compile(
    r"\b(\w*rank(ing)?s?|\w*ratings?|\w*reviews?|stars?|scores?|votes?|likes?|favou?rites?|wishlists?|popular(ity)?"
    r"|trending|best ?sell\w+|sales?|sold|revenue|orders|purchases?|bought|buyers|also|related|similar|views?|viewed"
    r"|clicks?|impressions?|ctr|conversions?|downloads?|installs|plays|listens|followers|subscribers|returns|counts?"
    r"|cnt|freq(uency)?|stock|instock|inventory|availab\w+|discontinued|active|status|updated|modified|last"
    r"|\w*(?<!dis)(?<!ac)counts?|\w*(views|sales|sold|clicks|orders|purchases)|purchased|ordered|qty|quantity|users"
    r"|customers|visitors|visits|sessions|interactions|events|deleted|delisted|removed|\w*date|timestamp)\b"
    r"| (at|on)$"
)
_SALE_PRICE_WORDS = re.compile(r"\bsales? ?price\b")
_TEXT_WORDS = re.compile(r"\b(title|name|headline|description|desc|summary|synopsis|overview|plot|abstract|text)\b")
_CATEGORY_WORDS = re.compile(
    r"\b(\w*categor(y|ies)|brand|manufacturer|vendor|publisher|author|artist|department|type|group|class|colou?r)\b"
)
_LIST_WORDS = re.compile(r"\b(tags?|genres?|keywords|labels|topics|categories|authors|artists|actors|cast|ids)\b")
_ID_WORDS = re.compile(r"(\b|(?<=imdb)|(?<=tmdb))(id|code|no|key|index|idx|sku|ean|upc|gtin|isbn|barcode|unnamed)\b")

_SAMPLE_ROW_COUNT = 50_000
_MIN_PARSED_FRACTION = 0.9
_MAX_CATEGORY_WORD_COUNT = 6


@dataclass(frozen=True)
class ItemColumn:
    """How one column is read. `separator` splits the cells of a list, and `reason` says why a column is ignored."""

    name: str
    role: str
    separator: str = ""
    reason: str = ""


def assign_roles(
    cells: pl.DataFrame, role_options: Sequence[str], source: str, event_column_names: Collection[str] = ()
) -> tuple[ItemColumn, ...]:
    """Returns the role of each column, in an order that does not depend on the file: titles first, then by name.

    Args:
        cells: Results of `normalize_cells`, without the id column.
        role_options: The value of `data.item_roles`.
        source: The table's name in error messages.
        event_column_names: Columns that describe one event of the item, which may be a held-out one.

    Raises:
        JaxrecError: If `role_options` names an unknown column or role, or a role that does not fit its column.
    """
    requested_roles = _parse_role_options(role_options, cells.columns, source)
    sample = cells.gather_every(1 + len(cells) // _SAMPLE_ROW_COUNT)
    columns = []
    for name in sorted(
        cells.columns, key=lambda name: (not re.search("title|name", name.lower()), normalize_name(name))
    ):
        values = (sample[name] if sample[name].count() > _SAMPLE_ROW_COUNT // 100 else cells[name]).drop_nulls()
        # Only its own name selects a column that may reveal later events.
        if name not in requested_roles and (name in event_column_names or may_reveal_later_events(name)):
            column = ItemColumn(name, "ignored", reason=FUTURE_REASON)
        elif role := requested_roles.get(name, requested_roles.get("*")):
            column = _apply_role(values, role, source)
        else:
            column = _infer_role(values, cells[name].has_nulls())
        if column.role == "ignored" and values.dtype == pl.String and len(values):  # a condition can still name it
            has_bar = values.str.contains("|", literal=True).any()
            column = replace(column, separator="|" if has_bar else _find_separator(values, _split_words(name)))
        columns.append(column)
    return tuple(columns)


def may_reveal_later_events(column_name: str) -> bool:
    """Returns whether a column's name suggests a date, or a value that is computed from events."""
    return bool(_FUTURE_WORDS.search(_SALE_PRICE_WORDS.sub("price", _split_words(column_name))))


def _parse_role_options(role_options: Sequence[str], names: Sequence[str], source: str) -> dict[str, str]:
    roles: dict[str, str] = {}
    for option in role_options:
        name, _, role = (part.strip() for part in option.rpartition(":"))
        if not name or role not in ROLES:
            raise JaxrecError(
                f"data.item_roles has {option!r}, but expects COLUMN:ROLE with one of the roles {', '.join(ROLES)}."
            )
        matches = [name] if name == "*" else find_named_columns(name, names)
        if not matches:
            raise JaxrecError(f"data.item_roles names the column {name!r}, but {source} has only {list(names)}.")
        roles |= dict.fromkeys(matches, role)
    return roles


def _apply_role(values: pl.Series, role: str, source: str) -> ItemColumn:
    if role == "number" and len(values) and not parse_quantities(values).count():
        raise JaxrecError(
            f"data.item_roles makes {values.name!r} a number, but it has no number or ISO date in {source}, only "
            f"values such as {parse_text(values)[0][:80]!r}."
        )
    if role == "list" and values.dtype == pl.String:
        separator = next((mark for mark in "|>;,/ " if values.str.contains(mark, literal=True).any()), "|")
        return ItemColumn(values.name, role, separator)
    return ItemColumn(values.name, role, reason="data.item_roles" if role == "ignored" else "")


def _infer_role(values: pl.Series, has_nulls: bool) -> ItemColumn:
    """Infers a role from the non-null `values` of a column."""
    name, words = values.name, _split_words(values.name)
    if values.is_empty():
        return ItemColumn(name, "ignored", reason="empty")
    if values.dtype == pl.List and _is_vector_column(values):
        return ItemColumn(name, "vector")
    text = parse_text(values)
    if text.n_unique() == 1 and not has_nulls:
        return ItemColumn(name, "ignored", reason="constant")
    if _is_mostly(text.str.contains(r"^(https?:)?//|^\S+\.(jpe?g|png|webp|gif)$")):
        return ItemColumn(name, "ignored", reason="addresses")
    if values.dtype == pl.List:
        is_prose = _compute_mean_word_count(values.explode()) > _MAX_CATEGORY_WORD_COUNT
        return ItemColumn(name, "text" if is_prose or _is_text_name(words) else "list")
    if _is_mostly(text.str.contains(DATE_PATTERN)):
        return ItemColumn(name, "ignored", reason=f"dates, which {FUTURE_REASON}")
    if _is_text_name(words):
        return ItemColumn(name, "text")
    if separator := _find_separator(text, words):
        return ItemColumn(name, "list", separator)
    return _infer_scalar_role(text, words)


def _infer_scalar_role(text: pl.Series, words: str) -> ItemColumn:
    has_repeats = text.n_unique() <= len(text) / 2
    if _CATEGORY_WORDS.search(words) or _LIST_WORDS.search(words):
        return ItemColumn(text.name, "category")
    if not _ID_WORDS.search(words) and _is_mostly(parse_quantities(text).is_not_null()):
        return ItemColumn(text.name, "number")
    word_count = _compute_mean_word_count(text)
    if has_repeats and word_count <= _MAX_CATEGORY_WORD_COUNT:
        return ItemColumn(text.name, "category")
    if word_count < 1.1 and (_ID_WORDS.search(words) or _is_mostly(text.str.contains(r"\d"))):
        return ItemColumn(text.name, "ignored", reason="identifiers")
    return ItemColumn(text.name, "text")


def _find_separator(text: pl.Series, words: str) -> str:
    """Returns the separator of a list column, or an empty string. Splitting a list gives short, repeated values."""
    has_list_name = bool(_LIST_WORDS.search(words))
    for separator in "|>;,":
        fraction = text.str.contains(separator, literal=True).sum() / len(text)
        if fraction <= (0.1 if separator in ";," else 0.0 if has_list_name else 0.02):
            continue
        if has_list_name:
            return separator
        elements = parse_lists(text, separator).explode().drop_nulls()
        are_repeated = elements.n_unique() < text.n_unique() or (
            separator in "|>" and elements.n_unique() <= len(elements) / 2
        )
        is_number = _is_mostly(parse_quantities(text).is_not_null())
        if are_repeated and not is_number and _compute_mean_word_count(elements) <= _MAX_CATEGORY_WORD_COUNT:
            return separator
    return ""


def _is_vector_column(values: pl.Series) -> bool:
    elements = values.head(100).explode().cast(pl.Float64, strict=False)
    if elements.has_nulls() or (elements == elements.round()).all():
        return False
    return values.list.len().n_unique() == 1 or bool(re.search("embed|vector", values.name.lower()))


def _is_text_name(words: str) -> bool:
    return bool(_TEXT_WORDS.search(words)) and not (_CATEGORY_WORDS.search(words) or _LIST_WORDS.search(words))


def _split_words(name: str) -> str:
    """Returns the words of a column name in lower case: `salesRank_2:float` becomes `sales rank 2`."""
    name = re.sub(r":(token|float)(_seq)?$", "", name)
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", name).lower()))


def _compute_mean_word_count(text: pl.Series) -> float:
    """Counts words between spaces, and a word for every two characters of a script that has no spaces."""
    word_counts = text.str.count_matches(r"\S+") + text.str.count_matches(UNSPACED_SCRIPT_PATTERN) / 2
    return float(word_counts.sum()) / max(1, text.count())


def _is_mostly(is_match: pl.Series) -> bool:
    return is_match.sum() >= _MIN_PARSED_FRACTION * len(is_match)
