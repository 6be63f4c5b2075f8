"""Numbers and names in words, for messages and views alike."""

from collections.abc import Callable, Iterable
from itertools import groupby

# Fillers, joiners and variation selectors, which Python counts as printable though they show nothing.
_BLANKS = {0x034F, 0x115F, 0x1160, 0x17B4, 0x17B5, 0x2800, 0x3164, 0xFFA0}
_BLANKS.update(range(0x180B, 0x1810), range(0xFE00, 0xFE10), range(0xE0100, 0xE01F0))


def printable(text: str) -> str:
    """The text with control and invisible characters spelled out, so that a checkpoint cannot drive a terminal."""
    return escape_invisible(text, lambda character: character.encode("unicode_escape").decode())


def escape_invisible(text: str, escape: Callable[[str], str]) -> str:
    if text.isascii() and text.isprintable():
        return text
    return text.translate({ord(c): escape(c) for c in set(text) if not c.isprintable() or ord(c) in _BLANKS})


def ranges(numbers: Iterable[int], most: int = 6) -> str:
    """`0-2, 5, 7-9`, cut short after `most` runs."""
    ordered = sorted(set(numbers))
    step = ordered[1] - ordered[0] if len(ordered) > 4 else 0
    if step > 1 and len(ordered) == (ordered[-1] - ordered[0]) // step + 1 and len({n % step for n in ordered}) == 1:
        return f"{ordered[0]}, {ordered[1]}, … {ordered[-1]}"
    runs = [[number for _, number in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most]]
    rest = sum(map(len, runs[most:]))
    return ", ".join(texts) + (f" and {rest} more" if rest else "")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def short_count(count: float) -> str:
    """`124.4M`, `2.78T`."""
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size * 0.99995:
            return f"{count / size:.{2 if count < 10 * size else 1}f}{unit}"
    return f"{count:.0f}"


def short_bytes(count: float) -> str:
    """`13.5 GB`, in the decimal units that the Hub uses."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size * 0.99995:
            return f"{count / size:.1f} {unit}"
    return counted(int(count), "byte")
