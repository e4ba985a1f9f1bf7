"""Signal handlers that exit immediately on Ctrl-C or SIGTERM, and release locks."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_SHOW_CURSOR = "\x1b[?25h"

_release_callbacks: list[Callable[[], None]] = []


@contextmanager
def exit_on_signal(output_directory: Path) -> Iterator[None]:
    """Exit immediately on SIGINT or SIGTERM, which is safe because every write is atomic.

    Raising instead would wait for running chunks, and JAX's callbacks can swallow the exception.
    """

    def handle_signal(signal_number: int, frame: Any) -> None:
        message = (
            f'Stopped. Finished work is in "{output_directory}". '
            "Run the same command again to resume.\n"
        )
        cursor = f"{_SHOW_CURSOR}\n" if os.isatty(2) else ""
        os.write(2, (cursor + message).encode(sys.getfilesystemencoding(), "backslashreplace"))
        _run_release_callbacks()
        os._exit(128 + signal_number)

    with _install_handler([signal.SIGINT, signal.SIGTERM], handle_signal):
        yield


@contextmanager
def release_on_fatal_signal(release: Callable[[], None]) -> Iterator[None]:
    """Call `release` if a signal ends the process. A user-installed handler is not replaced."""

    def handle_signal(signal_number: int, frame: Any) -> None:
        _run_release_callbacks()
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)

    fatal_signals = [
        getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
    ]
    unhandled_signals = [
        number for number in fatal_signals if signal.getsignal(number) == signal.SIG_DFL
    ]
    _release_callbacks.append(release)
    try:
        with _install_handler(unhandled_signals, handle_signal):
            yield
    finally:
        _release_callbacks.remove(release)


def _run_release_callbacks() -> None:
    for release in _release_callbacks:
        with suppress(OSError):
            release()


@contextmanager
def _install_handler(
    signal_numbers: Sequence[int], handler: Callable[[int, Any], None]
) -> Iterator[None]:
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
