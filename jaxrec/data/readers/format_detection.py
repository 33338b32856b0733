"""The file formats, and their detection from the first lines of a text file."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass

from jaxrec.common.errors import JaxrecError
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.roles import find_default_columns, find_matching_columns
from jaxrec.data.readers.time_columns import TIMESTAMP_REGEX

# The values of data.format. A headerless format maps to its column names.
FORMATS: dict[str, tuple[str, ...] | None] = {
    "csv": None,  # any delimiter, under a header; RecBole's .inter too
    "jsonl": None,
    "parquet": None,
    "steam": None,
    "temproxrec": None,
    "user_lines": None,
    "user_item": ("user", "item"),
    "user_item_time": ("user", "item", "time"),
    "user_item_rating": ("user", "item", "rating"),
    "movielens": ("user", "item", "rating", "time"),
    "amazon2014": ("user", "item", "rating", "time"),
    "amazon2018": ("item", "user", "rating", "time"),
}
WHITESPACE = " "
_DELIMITERS = ["::", "\t", ",", ";", "|", WHITESPACE]
_DATE_REGEX = re.compile(r"\d{4}-\d\d-\d\d|\d:\d\d:\d\d")
_NUMBER_REGEX = re.compile(r"-?\d+([.,]\d+)?")
_COLUMN_NAMES_HINT = "set data.column_names to a name for each column, such as user,timestamp,x,item"


@dataclass(frozen=True)
class FileFormat:
    name: str
    delimiter: str = ""
    columns: tuple[str, ...] = ()
    skipped_line_count: int = 0  # the header and the lines before it

    @property
    def distinct_columns(self) -> list[str]:
        """The column names, with spaces appended to duplicates, which therefore still match their role."""
        return [name + " " * self.columns[:index].count(name) for index, name in enumerate(self.columns)]

    def create_cell_count_error(self, source: str, row_number: int) -> JaxrecError:
        """Returns the error for a row with the wrong number of cells."""
        return JaxrecError(
            f"{source}, row {row_number}: expected {len(self.columns)} cells, for {', '.join(self.columns)}."
        )


def detect_format(lines: list[str], config: DataConfig, source: str) -> FileFormat:
    """Detects the format of a text file. JSON syntax and a header take precedence over `data.format`.

    Args:
        lines: The first lines of the file.
        config: Supplies `data.format` and the column names.
        source: The file's name in error messages.

    Raises:
        JaxrecError: If the file is empty, or its format is ambiguous or contradicts `config`.
    """
    nonblank_lines = [line for line in lines if line.strip(" \t\r\n,;|")]
    if not nonblank_lines:
        raise JaxrecError(f"{source} is empty.")
    if nonblank_lines[0].lstrip().startswith("{"):
        return FileFormat("steam" if nonblank_lines[0].startswith(("{u'", "{'")) else "jsonl")
    first_line_index = lines.index(nonblank_lines[0])
    if config.column_names:
        header = _parse_header(lines, first_line_index, _DELIMITERS, config, all)
        return header or _apply_column_names(nonblank_lines, config.column_names, source, "data.column_names")
    delimiter_groups = [_DELIMITERS[:-1]]
    # Spaces are tried last, since a title such as "User and item export" has the words of a header.
    if not set(nonblank_lines[-1]) & set(",;|"):
        delimiter_groups.append([WHITESPACE])
    for use_fallback_names in False, True:
        for delimiters in delimiter_groups:
            for line_index in range(len(lines)):
                if header := _parse_header(lines, line_index, delimiters, config, all, use_fallback_names):
                    return header
    # One known name is enough on the first line, where the message can then list the columns.
    if config.format in ("auto", "csv") and (
        header := _parse_header(lines, first_line_index, _DELIMITERS, config, any)
    ):
        return header
    return _detect_headerless_format(nonblank_lines, config.format, source)


def detect_table_format(
    lines: list[str], has_id_column: Callable[[list[str]], bool], column_names: tuple[str, ...], source: str
) -> FileFormat:
    """Detects the format of a text file that is not a log, such as an item table.

    Args:
        lines: The first lines of the file, of which at least one is not blank.
        has_id_column: Returns whether cells are a header. If no line is one, the first line is taken as the header.
        column_names: The names for a file with no header.
        source: The file's name in error messages.
    """
    first_line_index = next((index for index, line in enumerate(lines) if line.strip(" \t\r\n,;|")), 0)
    if lines[first_line_index].lstrip().startswith("{"):
        return FileFormat("jsonl")
    for line_index in [first_line_index] if column_names else range(len(lines)):
        text, line_count = _join_wrapped_lines(lines, line_index)
        for delimiter in _DELIMITERS[:-1]:
            names = _split_cells(text, delimiter)
            if len(names) > 1 and has_id_column(names):
                return FileFormat("csv", delimiter, tuple(names), skipped_line_count=line_index + line_count)
    if column_names:
        nonblank_lines = [line for line in lines if line.strip()]
        return _apply_column_names(nonblank_lines, column_names, source, "data.item_column_names")
    text, line_count = _join_wrapped_lines(lines, first_line_index)
    delimiter = max((",", *_DELIMITERS[:-1]), key=text.count)
    return FileFormat("csv", delimiter, tuple(_split_cells(text, delimiter)), first_line_index + line_count)


def _join_wrapped_lines(lines: list[str], line_index: int) -> tuple[str, int]:
    """Returns the record at `line_index` as one line, and its line count. A quoted name may span several lines."""
    spans = (lines[line_index : line_index + count] for count in (1, 2, 3, 4))
    record = next((span for span in spans if "".join(span).count('"') % 2 == 0), [lines[line_index]])
    return " ".join(line.strip("\r\n") for line in record), len(record)


def _parse_header(
    lines: list[str],
    line_index: int,
    delimiters: list[str],
    config: DataConfig,
    combine_matches: Callable[[list[list[str]]], bool],
    use_fallback_names: bool = False,
) -> FileFormat | None:
    """Returns the format if the line is a header. `combine_matches` is `all` or `any`, over the user and item."""

    def find_names(role: str, names: list[str]) -> list[str]:
        if getattr(config, f"{role}_column") is None and not use_fallback_names:
            return find_default_columns(role, names)
        return find_matching_columns(role, names, config) or find_default_columns(role, names)

    text, line_count = _join_wrapped_lines(lines, line_index)
    for delimiter in delimiters:
        names = _split_cells(text, delimiter)
        matches = [find_names(role, names) for role in ("user", "item")]
        if len(names) < 2 or not combine_matches(matches):
            continue
        if _is_data_row(
            names,
            [name for role_matches in matches for name in role_matches],
            "".join(lines[:line_index]).strip() == "",
        ):
            continue
        if delimiter == WHITESPACE and set(text) & set("\t,;|"):
            cell_counts = {len(line.split()) for line in lines[line_index + line_count :]}
            if cell_counts - {0, len(names)}:  # the spaces are inside the names
                continue
        return FileFormat("csv", delimiter, tuple(names), skipped_line_count=line_index + line_count)
    return None


def _is_data_row(cells: list[str], matched_names: list[str], is_first_row: bool) -> bool:
    """Returns whether a row matched only because it contains a value such as `data.user_column=1`."""
    if not all(re.search(r"\d", name) for name in matched_names):
        return False
    if any(TIMESTAMP_REGEX.match(cell) or _DATE_REGEX.search(cell) for cell in cells):
        return True
    if not any(name.isdecimal() for name in matched_names):
        return False
    # pandas writes the header 0,1,2 for a frame without column names.
    integers = [int(cell) for cell in cells if cell.isdecimal()]
    return not (is_first_row and integers in (list(range(len(integers))), list(range(1, len(integers) + 1))))


def _find_delimiter(lines: list[str]) -> str:
    return next(
        (delimiter for delimiter in _DELIMITERS if all(delimiter in line.strip() for line in lines[:3])), WHITESPACE
    )


def _apply_column_names(lines: list[str], names: tuple[str, ...], source: str, field_name: str) -> FileFormat:
    likely_delimiter = _find_delimiter(lines)
    # Spaces delimit only in the absence of other delimiters, since a date or a title may contain them.
    for delimiter in _DELIMITERS if likely_delimiter == WHITESPACE else _DELIMITERS[:-1]:
        rows = [_split_cells(line, delimiter) for line in lines[:3]]
        if any(len(row) >= len(names) and not any(row[len(names) :]) for row in rows):
            return FileFormat("csv", delimiter, tuple(name.strip() for name in names))
    cells = _split_cells(lines[0], likely_delimiter)
    raise JaxrecError(
        f"{field_name} has {len(names)} names, but the first row of {source} has {len(cells)} cells: "
        f"{_format_cells(cells)}."
    )


def _detect_headerless_format(lines: list[str], requested_format: str, source: str) -> FileFormat:
    delimiter = _find_delimiter(lines)
    rows = [_split_cells(line, delimiter) for line in lines]
    cell_counts = {len(row) for row in rows}
    if requested_format == "user_lines":
        return FileFormat(requested_format, delimiter)
    if columns := FORMATS.get(requested_format):
        if _has_misplaced_times(rows[0], columns):
            raise JaxrecError(
                f"data.format={requested_format} means {', '.join(columns)}, but {source} has its times in another "
                f"column: {_format_cells(rows[0])}. Instead, {_COLUMN_NAMES_HINT}."
            )
        return FileFormat(requested_format, delimiter, columns)

    if delimiter == "::" and len(rows[0]) == 4:
        candidate_formats = ["movielens"]
    else:
        candidate_formats = [name for name, columns in FORMATS.items() if columns and len(columns) == len(rows[0])]
        if delimiter in (WHITESPACE, "\t") and max(cell_counts) > 2 and len({row[0] for row in rows}) == len(rows):
            candidate_formats = ["user_lines"] if len(cell_counts) > 1 else [*candidate_formats, "user_lines"]
    # With commas, or with no digit in the first line alone, that line may be a header of unusual names.
    has_digit = [bool(re.search(r"\d", line)) for line in lines]
    may_be_header = delimiter in ",;|" or (not has_digit[0] and any(has_digit))
    if len(candidate_formats) == 1 and not may_be_header and requested_format == "auto":
        return FileFormat(candidate_formats[0], delimiter, FORMATS[candidate_formats[0]] or ())

    candidate_formats = [name for name in candidate_formats if _matches_values(rows[-1], FORMATS[name] or ())]
    options = " or ".join(f"{name} ({', '.join(FORMATS[name] or ['user', 'items...'])})" for name in candidate_formats)
    raise JaxrecError(
        f"{source} has no header with usual column names. Its first row is {_format_cells(rows[0])}. If that is a "
        "header, set data.user_column and data.item_column to the names of the user's and the item's columns. "
        f"If it is an event, {_COLUMN_NAMES_HINT}" + (f", or data.format to {options}." if candidate_formats else ".")
    )


def _has_misplaced_times(row: list[str], columns: tuple[str, ...]) -> bool:
    """Returns whether the format's time is a short number while another of the row's cells is a date."""
    time = dict(zip(columns, row, strict=False)).get("time", "")
    return bool(re.fullmatch(r"[-+]?\d{1,7}", time)) and any(_DATE_REGEX.search(cell) for cell in row)


def _matches_values(row: list[str], columns: tuple[str, ...]) -> bool:
    rating = dict(zip(columns, row, strict=False)).get("rating", "0")
    return bool(_NUMBER_REGEX.fullmatch(rating)) and not _has_misplaced_times(row, columns)


def _format_cells(cells: list[str]) -> str:
    return str([cell[:80] for cell in cells[:100]])


def _split_cells(line: str, delimiter: str) -> list[str]:
    if delimiter in (WHITESPACE, "::"):
        return line.split() if delimiter == WHITESPACE else line.strip().split(delimiter)
    cells = next(csv.reader([line.strip("\r\n")[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]
