"""Prints results to standard output."""

import sys

from rich.console import Console, RenderableType

_REDIRECTED_WIDTH = 1000  # so that tables in a file or pipe do not wrap


def print_renderable(renderable: RenderableType) -> None:
    """Prints text, or an object with a `__rich__` method. Markup in user-provided text is not interpreted."""
    width = None if sys.stdout.isatty() else _REDIRECTED_WIDTH
    Console(width=width, markup=False, highlight=False, emoji=False).print(renderable)
