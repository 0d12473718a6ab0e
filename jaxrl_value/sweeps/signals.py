"""Ctrl-C and SIGTERM during a sweep."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """On Ctrl-C or a scheduler's SIGTERM, let the workers save and stop, and only then deliver the signal."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)
        stop.set()
        signal.signal(number, usual[number])  # a second one acts at once

    usual: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        usual = {number: handler for number, handler in defaults.items() if signal.getsignal(number) == handler}
    for number in usual:
        signal.signal(number, note)
    try:
        yield
    except BaseException:
        stop.set()
        raise
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt
