"""Trying a request again: after a short pause, or after the wait that the Hub asks for."""

import math
import re
import time
from collections.abc import Callable, Mapping
from threading import Lock
from typing import TypeVar

from ffn_inspect.errors import InspectError
from ffn_inspect.progress import Progress, Wait

PAUSES = (0.2, 0.5, 1.5)  # seconds before each retry
RATE_LIMIT_PAUSES = (1, 2, 4, 8, 8)  # the Hub client's, where the Hub names no wait
LONGEST_WAIT = 600  # the Hub's windows last half of that

Result = TypeVar("Result")


class RetryError(Exception):
    """`pauses` has the seconds before each further try, and `final` is raised when they run out."""

    def __init__(self, final: InspectError, pauses: tuple[float, ...], announce: bool = False) -> None:
        self.final = final
        self.pauses = pauses
        self.announce = announce


def stated_wait(headers: Mapping[str, str]) -> int | None:
    """The seconds until a spent rate limit resets, or else those of `Retry-After`."""
    found = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})", headers.get("RateLimit", ""))
    found = found or re.fullmatch(r"\s*([0-9]{1,9})\s*", headers.get("Retry-After", ""))
    return int(found[1]) if found else None


def wait_out(final: InspectError, wait: int | None) -> RetryError:
    if wait is None:
        return RetryError(final, RATE_LIMIT_PAUSES, announce=True)
    if wait > LONGEST_WAIT:
        return RetryError(final, ())
    # The Hub rounds its seconds down.
    return RetryError(final, tuple(wait + 1 for _ in RATE_LIMIT_PAUSES), announce=True)


class Retries:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._interruptions = 0
        self._announced_until = 0.0
        self._lock = Lock()

    def run(self, attempt: Callable[[], Result]) -> Result:
        stop_if_interrupted = self.watch()
        failures = {True: 0, False: 0}  # a wait that the Hub asked for does not use up the tries after a fault
        while True:
            try:
                return attempt()
            except RetryError as failure:
                count = failures[failure.announce]
                if count >= len(failure.pauses):
                    raise failure.final from None
                failures[failure.announce] += 1
                reason = failure.final.message if failure.announce else None
                self._pause(failure.pauses[count], reason, stop_if_interrupted)

    def wait_in_sight(self, seconds: float, reason: str) -> None:
        self._pause(seconds, reason, self.watch())

    def interrupt(self) -> None:
        """Stop the waits and downloads that other threads have under way."""
        self._interruptions += 1

    def watch(self) -> Callable[[], None]:
        """A function that raises once `interrupt` has been called."""
        before = self._interruptions

        def stop_if_interrupted() -> None:
            if self._interruptions != before:
                raise InspectError("reading from the Hub was interrupted")

        return stop_if_interrupted

    def _pause(self, seconds: float, reason: str | None, stop_if_interrupted: Callable[[], None]) -> None:
        """Without a `reason`, nothing is shown."""
        end, total = time.monotonic() + seconds, math.ceil(seconds)
        label = Wait(f"{reason}; waiting {total} s")
        with self._lock:  # many threads meet one limit, and the first speaks for all
            speaks = reason is not None and time.monotonic() >= self._announced_until
            if speaks:
                self._announced_until = end
        left = end - time.monotonic()
        while left > 0:
            if speaks:
                self._progress(label, max(0, total - math.ceil(left)), total)
            time.sleep(min(left, 0.25))
            stop_if_interrupted()
            left = end - time.monotonic()
        if speaks:
            self._progress(label, total, total)
