"""Process-wide settings that the command applies, and that the library must not."""

import logging
import os
import signal
import sys
import threading


def configure_process() -> None:
    """Silences duplicate errors from libraries, and handles a scheduler's SIGTERM as Ctrl-C."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax's threads log a failed save, which is also raised
    sys.unraisablehook = _report_unraisable_exception
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def _report_unraisable_exception(unraisable: "sys.UnraisableHookArgs") -> None:
    # After a failed save, TensorStore's other writes complete on an event loop that is already closed.
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
