"""Work on a few items ahead of their use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def read_ahead(read: Callable[[Item], Result], items: Iterable[Item], depth: int) -> Iterator[Iterator[Result]]:
    """The results in order. Reading starts at once, and stays at most `depth` items ahead of the caller."""
    pool, waiting = ThreadPoolExecutor(depth), iter(items)
    started = deque(pool.submit(read, item) for item in islice(waiting, depth))

    def results() -> Iterator[Result]:
        while started:
            started[0].result()
            started.extend(pool.submit(read, item) for item in islice(waiting, 1))
            yield started.popleft().result()

    try:
        yield results()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
