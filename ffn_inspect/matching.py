"""Match globs and regular expressions that come from a checkpoint, in bounded time and memory."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from time import process_time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from regex import Pattern

SECONDS_FOR_ONE, SECONDS_FOR_ALL = 0.1, 5.0
_LONGEST_GLOB, _LARGEST_REGEX, _ALL_REGEXES = 1000, 20_000, 500_000
_COUNT = r"\{([0-9]{0,9})(?:,[0-9]{0,9})?\}"


class Matcher:
    """An entry that is invalid or too costly matches nothing, so a caller must look at those before it concludes."""

    def __init__(self) -> None:
        self.globs: list[str] = []
        self.regexes: dict[str, Pattern[str]] = {}
        self.invalid: list[str] = []
        self.costly: dict[str, None] = {}
        self._room = _ALL_REGEXES
        self._deadline = process_time() + SECONDS_FOR_ALL

    def add_glob(self, entry: str) -> None:
        if len(entry) > _LONGEST_GLOB:
            self.costly[entry] = None
        else:
            self.globs.append(entry)

    def add_regex(self, entry: str, pattern: str) -> None:
        import regex

        size = _compiled_size(pattern)
        if size is None or size > self._room or self._is_late():
            self.costly[entry] = None
            return
        self._room -= size
        try:
            self.regexes[entry] = regex.compile(pattern, cache_pattern=False)
        except Exception:  # besides its own error, its parser lets KeyError, ValueError and others out
            self.invalid.append(entry)

    def first_glob(self, names: Collection[str], or_within: bool = False) -> str | None:
        """`fnmatch` does not backtrack across stars, so one match needs no time-out."""
        for glob in self._in_time(self.globs):
            if any(fnmatchcase(name, glob) or (or_within and fnmatchcase(name, f"{glob}.*")) for name in names):
                return glob
        return None

    def first_regex(self, names: Collection[str], whole: bool = False, prefix: str = "") -> str | None:
        """The first entry with this prefix that matches the beginning, or the whole, of one of the names."""
        for entry in self._in_time(self.regexes):
            match = self.regexes[entry].fullmatch if whole else self.regexes[entry].match
            try:
                if entry.startswith(prefix) and any(match(name, timeout=SECONDS_FOR_ONE) for name in names):
                    return entry
            except (TimeoutError, MemoryError):
                self.costly[entry] = None
        return None

    def _in_time(self, entries: Iterable[str]) -> Iterable[str]:
        for entry in entries:
            if self._is_late():
                self.costly[entry] = None
                return
            if entry not in self.costly:
                yield entry

    def _is_late(self) -> bool:
        return process_time() > self._deadline


def _compiled_size(pattern: str) -> int | None:
    """A bound on the compiled pattern, or `None` if it is too large.

    Compiling has no time-out, and `regex` copies what is repeated once for each repeat that is required. Every
    repeated group is taken to lie within the others.
    """
    if len(pattern) > _LARGEST_REGEX or len(re.findall(_COUNT, pattern)) < pattern.count("{"):
        return None  # other braces may be fuzzy matching, or a count with blanks between its digits
    if re.search(r"\(\?(?!#)[\w\s-]*[fV#]", pattern):
        return None  # these flags may turn on full case folding, which makes a hundred branches of one set
    length, copies = len(pattern), 1
    for repeat in re.finditer(rf"\+|{_COUNT}", pattern):
        required = 1 if repeat[0] == "+" else int(repeat[1] or 0)
        before = pattern[repeat.start() - 1]
        if before in ")}" or before.isspace():
            copies *= required + 1
        else:
            length += required
        if length * copies > _LARGEST_REGEX:
            return None
    return length * copies
