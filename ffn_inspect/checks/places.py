"""Many tensors in few words."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from ffn_inspect.detect.names import NUMBER, pattern_of
from ffn_inspect.wording import ranges

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def compact(names: Iterable[str]) -> list[str]:
    """One name for each pattern, such as `model.layers.{0-2, 5}.mlp`."""
    return [_with_numbers(pattern, members) for pattern, members in grouped(names, pattern_of).items()]


def where(names: Iterable[str], most: int = 2) -> str:
    return some(compact(names), most)


def some(words: Iterable[str], most: int = 3, between: str = ", ") -> str:
    listed = list(dict.fromkeys(words))
    return between.join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def experts_named(ids: Iterable[int]) -> str:
    numbers = set(ids)
    return f"expert{'s' * (len(numbers) > 1)} {ranges(numbers)}"


def layers_of(name: str) -> list[str]:
    """The numbered modules that a tensor lies in, the outermost first. Expert numbers do not count."""
    words, pattern = name.split("."), pattern_of(name).split(".")
    ends = [at for at, word in enumerate(pattern) if word == NUMBER and "expert" not in pattern[at - 1]]
    return [".".join(words[: at + 1]) for at in ends[:4]]


def _with_numbers(pattern: str, names: list[str]) -> str:
    columns = zip(*(name.split(".") for name in names), strict=True)
    words = []
    for word, column in zip(pattern.split("."), map(set, columns), strict=True):
        numbers = [int(number) for number in column if number.isdecimal()] if word == NUMBER else []
        words.append(f"{{{ranges(numbers)}}}" if len(numbers) > 1 else min(column))
    return ".".join(words)
