"""Ending the process at once, whatever its threads are waiting for, and leaving no temporary file."""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

from ffn_inspect.files import CREATING, remove_temporary_files

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE = 0.4  # seconds in which the main thread may unwind, so that libraries remove their own temporary files
_SHOW_CURSOR = b"\x1b[?25h"


def end_now(code: int) -> NoReturn:
    with CREATING:
        remove_temporary_files()
        os._exit(code)


@contextmanager
def ended_by_signals() -> Iterator[None]:
    """Ctrl-C or SIGTERM ends the process with the shell's code for it, 130 or 143.

    Python runs a handler only in the main thread and between its calls into C, so another thread keeps the time.
    """
    received: list[int] = []

    def unwind(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:  # a second one would break off the tidying
            raise KeyboardInterrupt

    listener, bell = socket.socketpair()
    bell.setblocking(False)
    signal.set_wakeup_fd(bell.detach())
    threading.Thread(target=_end_after_grace, args=(listener,), daemon=True).start()
    try:
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # a shell shields its background jobs from Ctrl-C
                signal.signal(number, unwind)
        yield
    finally:
        if received:
            end_now(128 + received[0])
        for number in _SIGNALS:
            if signal.getsignal(number) is unwind:
                signal.signal(number, lambda number, _: end_now(128 + number))


def _end_after_grace(listener: socket.socket) -> None:
    while (number := listener.recv(1)[0]) not in _SIGNALS:
        pass
    time.sleep(_GRACE)
    if os.isatty(2):
        with suppress(OSError):
            os.write(2, _SHOW_CURSOR)  # a progress bar hides it
    end_now(128 + number)
