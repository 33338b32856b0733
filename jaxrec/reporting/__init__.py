"""Aggregation, significance tests, tables, plots and audits. No module imports JAX."""
