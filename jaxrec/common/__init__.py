"""Errors, logging, hashing, atomic files and field declarations."""
