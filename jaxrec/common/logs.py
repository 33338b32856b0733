"""Logging. Records go to standard error, so that standard output contains only results."""

import logging

from rich.console import Console

# Markup is disabled because ids, paths and column names are user-provided text.
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


class _ConsoleHandler(logging.Handler):
    """Prints through the console that draws the progress bar, so that a record does not overwrite the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), soft_wrap=True)


def get_logger(name: str) -> logging.Logger:
    """Returns the logger of a jaxrec module.

    INFO records report what was done to the user's data, so the `jaxrec` logger prints them by default. An application
    can set that logger's level, or replace its handler.
    """
    return logging.getLogger(name)


_package_logger = logging.getLogger("jaxrec")
if not _package_logger.handlers:
    _package_logger.addHandler(_ConsoleHandler())
    _package_logger.propagate = False
if _package_logger.level == logging.NOTSET:
    _package_logger.setLevel(logging.INFO)
