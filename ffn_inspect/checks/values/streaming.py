"""Summarise many byte ranges through a few small buffers."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Lock

from msgspec import Struct

from ffn_inspect.checkpoint import Source
from ffn_inspect.checks.values.magnitudes import Format, Summary, summarise
from ffn_inspect.sources.source import Advance

# A local read should stay in the processor's cache; a remote one should be worth its round trip.
LOCAL_BUFFER, REMOTE_BUFFER = 2**20, 2**23
_LOCAL_THREADS, _REMOTE_THREADS = 4, 8
_GAP = 2**14  # bytes that are read for nothing rather than split a read


class Range(Struct, frozen=True, gc=False):
    file: str
    start: int
    stop: int
    format: Format


Piece = tuple[int, int, int]
"""Which range, and from where to where in its file."""


def summarise_ranges(source: Source, ranges: Sequence[Range], advance: Advance) -> list[Summary]:
    is_remote = source.repo_id is not None
    size = REMOTE_BUFFER if is_remote else LOCAL_BUFFER
    threads = _REMOTE_THREADS if is_remote else min(_LOCAL_THREADS, os.cpu_count() or 1)
    reads, summaries, lock, ended = _reads(ranges, size), [Summary()] * len(ranges), Lock(), Event()

    def next_read() -> list[Piece] | None:
        with lock:
            return None if ended.is_set() else next(reads, None)

    def work() -> None:
        buffer = memoryview(bytearray(size))
        try:
            while pieces := next_read():
                first, last = pieces[0][1], pieces[-1][2]
                source.read_into(ranges[pieces[0][0]].file, first, buffer[: last - first])
                for at, start, stop in pieces:
                    summary = summarise(buffer[start - first : stop - first], ranges[at].format)
                    with lock:
                        summaries[at] += summary
                        advance(stop - start)
        finally:
            ended.set()

    with ThreadPoolExecutor(threads) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(threads)]:
                worker.result()
        finally:
            ended.set()  # so that Ctrl-C does not wait for the rest of the model
    return summaries


def summarise_in_memory(content: memoryview, format: Format) -> Summary:
    pieces = (content[start : start + LOCAL_BUFFER] for start in range(0, len(content), LOCAL_BUFFER))
    return sum((summarise(piece, format) for piece in pieces), Summary())


def _reads(ranges: Sequence[Range], size: int) -> Iterator[list[Piece]]:
    """In the order of the files: large ranges cut up, and small neighbours joined."""
    pieces: list[Piece] = []
    for at in sorted(range(len(ranges)), key=lambda at: (ranges[at].file, ranges[at].start)):
        whole = ranges[at]
        step = size - size % whole.format.size
        for start in range(whole.start, whole.stop, step):
            stop = min(start + step, whole.stop)
            is_near = pieces and ranges[pieces[0][0]].file == whole.file and 0 <= start - pieces[-1][2] <= _GAP
            if pieces and (not is_near or stop - pieces[0][1] > size):
                yield pieces
                pieces = []
            pieces.append((at, start, stop))
    if pieces:
        yield pieces
