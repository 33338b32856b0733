"""Serving of a trained run: from Python, for a whole file, and as exported files."""
