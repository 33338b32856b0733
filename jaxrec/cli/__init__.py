"""Argument parsing, commands and terminal output."""
