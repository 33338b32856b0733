"""Stable hashes. Results and stored fingerprints depend on them, so they must not change across releases."""

import hashlib
import json
from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Int, UInt64


def hash_ids(ids: pl.Series) -> UInt64[np.ndarray, " N"]:
    """Returns the 8-byte BLAKE2b digest of each string in `ids`, as a little-endian integer."""
    digests = [hashlib.blake2b(raw_id.encode(), digest_size=8).digest() for raw_id in ids.to_list()]
    return np.frombuffer(b"".join(digests), "<u8")


def hash_splitmix64(*parts: Int[np.ndarray, "..."] | int) -> UInt64[np.ndarray, "..."]:
    """Returns pseudorandom bits that are a pure function of `parts`, with one SplitMix64 round for each part.

    Args:
        *parts: Integers or integer arrays, which are broadcast together. Their order matters.
    """
    bits = np.zeros(1, np.uint64)
    for part in parts:
        bits = bits + np.asarray(part).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(multiplier)
        bits ^= bits >> np.uint64(31)
    return bits


def compute_fingerprint(*parts: Any) -> str:
    """Returns a SHA-256 digest of `parts`, truncated to 16 hexadecimal digits.

    Args:
        *parts: Integer arrays, whose dtype and shape are ignored, and JSON-serializable values.
    """
    digest = hashlib.sha256()
    for part in parts:
        data = part.astype("<i8").tobytes() if isinstance(part, np.ndarray) else json.dumps(part).encode()
        digest.update(hashlib.sha256(data).digest())
    return digest.hexdigest()[:16]
