"""Encoding of sequences as queries, and chunked scores and top-k."""
