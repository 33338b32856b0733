"""Timings. docs/performance.md has the commands and the current figures."""
