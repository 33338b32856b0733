"""Chunk sizes for each platform."""

from dataclasses import dataclass

import jax


@dataclass(frozen=True)
class ChunkSizes:
    """The maximum sizes of one chunk: small enough for a CPU's cache, or enough to fill an accelerator."""

    token_count: int  # of packed rows, in the encoder
    score_count: int  # labels x items, in the softmax
    user_count: int  # in ranking
    item_count: int  # in ranking


def get_chunk_sizes() -> ChunkSizes:
    """Returns the chunk sizes for the default backend."""
    if jax.default_backend() == "cpu":
        return ChunkSizes(token_count=2400, score_count=2**22, user_count=128, item_count=12288)
    return ChunkSizes(token_count=2**16, score_count=2**27, user_count=2048, item_count=2**15)


def ceil_div(dividend: int, divisor: int) -> int:
    """Returns `ceil(dividend / divisor)`, in integer arithmetic."""
    return -(-dividend // divisor)


def compute_chunk_size(total_size: int, max_chunk_size: int) -> int:
    """Returns the size, up to `max_chunk_size`, that splits `total_size` into the fewest chunks with least padding."""
    return ceil_div(total_size, ceil_div(total_size, max(1, max_chunk_size)))


def next_power_of_two(count: int) -> int:
    """Returns the smallest power of two that is at least `count`. Rounding sizes up limits the compiled shapes."""
    return 1 << max(0, int(count) - 1).bit_length()
