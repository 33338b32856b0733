"""Evaluation examples and their negatives, the pmapped ranking step, metrics, and the results of a split."""
