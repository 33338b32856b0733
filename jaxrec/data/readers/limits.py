"""Limits on the size of a log. They far exceed real logs, and reject a wrong file before it exhausts memory."""

import gzip
from pathlib import Path

from jaxrec.common.errors import JaxrecError

MAX_LINE_BYTES = 2**24
MAX_EXPANSION_RATIO = 200  # applies above MIN_LIMITED_BYTES of decompressed data; real logs have ratios under 30
MIN_LIMITED_BYTES = 2**26
MAX_HISTORY_LENGTH = 1_000_000
MAX_ITEM_COUNT = 20_000_000

_BLOCK_BYTES = 2**20
_BYTES_PER_ROW = 8  # a lower bound, for the expansion limit


def check_text_size(path: Path) -> None:
    """Streams a text file, and raises `JaxrecError` if a line or its decompressed size exceeds the limit."""
    line_bytes = total_bytes = 0
    with path.open("rb") as raw_file, gzip.open(raw_file) if path.suffix == ".gz" else raw_file as file:
        while block := file.read(_BLOCK_BYTES):
            last_line_break = max(block.rfind(b"\n"), block.rfind(b"\r"))
            line_bytes = len(block) - 1 - last_line_break if last_line_break >= 0 else line_bytes + len(block)
            total_bytes += len(block)
            if line_bytes > MAX_LINE_BYTES:
                raise JaxrecError(f"{path.name} has a line of over {MAX_LINE_BYTES >> 20} MB, the limit. Is it a log?")
            check_expansion(path, raw_file.tell(), total_bytes)


def check_parquet_size(path: Path, row_count: int) -> None:
    """Raises `JaxrecError` if `row_count` rows imply a decompression ratio over the limit for a Parquet file."""
    check_expansion(path, path.stat().st_size, _BYTES_PER_ROW * row_count)


def check_expansion(path: Path, compressed_bytes: int, expanded_bytes: int) -> None:
    """Raises `JaxrecError` if the decompression ratio of `path` exceeds the limit."""
    if expanded_bytes > max(MIN_LIMITED_BYTES, MAX_EXPANSION_RATIO * compressed_bytes):
        raise JaxrecError(
            f"{path.name} expands to over {MAX_EXPANSION_RATIO} times its size, the limit. "
            "If it really is a log, save it as plain CSV."
        )


def check_item_count(item_count: int) -> None:
    """Raises `JaxrecError` if `item_count` exceeds the limit."""
    if item_count > MAX_ITEM_COUNT:
        raise JaxrecError(
            f"The log has {item_count:,} items, and the limit is {MAX_ITEM_COUNT:,}. "
            "Check data.item_column, or raise data.min_item_events."
        )


def check_history_length(user_id: str, event_count: int) -> None:
    """Raises `JaxrecError` if the `event_count` of one user exceeds the limit."""
    if event_count > MAX_HISTORY_LENGTH:
        raise JaxrecError(
            f"The user {user_id!r} has {event_count:,} events, and the limit is {MAX_HISTORY_LENGTH:,}. "
            "Check data.user_column, or remove that id if it stands for every anonymous visitor."
        )
