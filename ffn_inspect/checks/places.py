"""Where tensors lie, and many of them in few words."""

import re
from collections.abc import Collection, Iterable

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.names import NUMBER, pattern_of
from ffn_inspect.groups import by_key
from ffn_inspect.wording import ranges

_PROJECTION = re.compile(r"(?<=\.)(\w{1,20}_proj|w[123])(?=\.|$)")


def compact(names: Iterable[str]) -> list[str]:
    """One name for each pattern, such as `model.layers.{0-2, 5}.mlp.{gate_proj, up_proj}.weight`."""
    merged = [_with_numbers(pattern, members) for pattern, members in by_key(names, pattern_of).items()]
    return [_with_siblings(*sides, members) for sides, members in by_key(merged, _around_projection).items()]


def _around_projection(name: str) -> tuple[str, str]:
    found = _PROJECTION.search(name)
    return (name[: found.start()], name[found.end() :]) if found else (name, "")


def _with_siblings(before: str, after: str, names: list[str]) -> str:
    words = [name.removeprefix(before).removesuffix(after) for name in names]
    return f"{before}{{{some(words, 6)}}}{after}" if len(names) > 1 else names[0]


def where(names: Iterable[str], most: int = 2) -> str:
    return some(compact(names), most)


def some(words: Iterable[str], most: int = 3, between: str = ", ") -> str:
    listed = list(dict.fromkeys(words))
    return between.join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def numbered(noun: str, ids: Iterable[int]) -> str:
    """`expert 3`, `layers 0-2, 5`."""
    numbers = set(ids)
    return f"{noun}s {ranges(numbers)}" if len(numbers) > 1 else f"{noun} {ranges(numbers)}"


def paths(ffns: Iterable[LayerFfn]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(ffn.path for ffn in ffns))


def names_of(weights: Iterable[Weight]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(weight.name for weight in weights))


def lies_in(name: str, layers: Collection[str]) -> bool:
    return bool(layers) and any(name[: dot.start()] in layers for dot in re.finditer(r"(?<=\d)\.", name[:1000]))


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
