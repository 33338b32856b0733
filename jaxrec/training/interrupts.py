"""Defers SIGINT and SIGTERM until training has saved its state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Yields an event that either signal sets, and raises KeyboardInterrupt on exit. A second signal acts at once."""
    interrupt_event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def handle_signal(*_: object) -> None:
        interrupt_event.set()
        restore_handlers()

    for number in signal_numbers:
        signal.signal(number, handle_signal)
    try:
        yield interrupt_event
    finally:
        restore_handlers()
    if interrupt_event.is_set():
        raise KeyboardInterrupt
