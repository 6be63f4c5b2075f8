"""Which modules a quantization config's patterns name. Each loader has a syntax of its own."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from ffn_inspect.checkpoint.folding import fold

_LITERAL = re.compile(r"[\w.]+")
_WRAPPERS = ("model", "language_model")
# A pattern comes from the checkpoint, and these could keep `re` busy for ever.
_NESTED_REPEAT = re.compile(r"\)[*+{]|\\[1-9]")
_MOST_REPEATS, _MOST_CHOICES, _MOST_PATTERNS, _LONGEST_NAME = 3, 6, 2000, 200


class Patterns:
    """`unusable` has those that were left out, as invalid or as too costly."""

    def __init__(self, entries: Iterable[str], method: str) -> None:
        self._method = method
        self._literals: set[str] = set()
        self._loose: dict[str, str] = {}
        self._globs: list[str] = []
        self._regexes: dict[str, re.Pattern[str]] = {}
        self.unusable: list[str] = []
        for entry in entries:
            if _LITERAL.fullmatch(entry):
                self._literals.add(entry)
                self._loose[_unwrapped(fold(entry.removesuffix(".weight").strip(".")))] = entry
            elif len(self._globs) + len(self._regexes) >= _MOST_PATTERNS:
                self.unusable.append(entry)
            elif method == "modelopt" or (entry.startswith("*") and len(entry) <= _LONGEST_NAME):
                self._globs.append(entry)
            elif regex := _compiled(entry.removeprefix("re:")):
                self._regexes[entry] = regex
            else:
                self.unusable.append(entry)

    def surely_naming(self, module: str) -> str | None:
        """The entry that the method's own loader matches with this module."""
        module = module[:_LONGEST_NAME]
        if module in self._literals:
            return module
        if glob := next((glob for glob in self._globs if fnmatchcase(module, glob)), None):
            return glob
        if self._method == "compressed-tensors":
            return next((e for e, regex in self._regexes.items() if e.startswith("re:") and regex.match(module)), None)
        words = module.split(".")
        ends = [".".join(part) for at in range(1, len(words)) for part in (words[:at], words[at:])]
        literal = next((end for end in ends if end in self._literals), None) if self._method != "modelopt" else None
        return literal or next(
            (e for e, r in self._regexes.items() if any(map(r.fullmatch, (module, *ends[::2])))), None
        )

    def may_name(self, module: str) -> bool:
        """Whether any loader might match it, also under the other prefixes that the module has in memory."""
        module = module[:_LONGEST_NAME]
        if any(run in self._loose for run in _runs(_unwrapped(fold(module)).split("."))):
            return True
        bare = _unwrapped(module)
        prefixes = ("", "model.", "model.language_model.", "language_model.model.")
        names = {module, *(prefix + bare for prefix in prefixes)}
        names |= {name.replace("block_sparse_moe", "mlp") for name in names}
        return any(
            any(fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*") for glob in self._globs)
            or any(regex.match(name) for regex in self._regexes.values())
            for name in names
        )

    def beginning(self, module: str) -> str | None:
        """The entry that matches only if a loader takes `mlp.gate` to name `mlp.gate_proj` as well."""
        stem, underscore, _ = module[:_LONGEST_NAME].rpartition("_")
        words = _unwrapped(stem).split(".") if underscore else []
        return next(
            (self._loose[end] for at in range(len(words)) if (end := ".".join(words[at:])) in self._loose), None
        )


def _compiled(pattern: str) -> re.Pattern[str] | None:
    branches = [pattern] if "(" in pattern or "\\|" in pattern or "[" in pattern else pattern.split("|")
    repeats = max(len(re.findall(r"[*+{]", branch.removesuffix(".*"))) for branch in branches)
    choices = len(re.findall(r"[(?]", pattern))
    if _NESTED_REPEAT.search(pattern) or repeats > _MOST_REPEATS or choices > _MOST_CHOICES:
        return None
    try:
        return re.compile(pattern)
    except (re.error, OverflowError):
        return None


def _unwrapped(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def _runs(words: list[str]) -> Iterator[str]:
    return (".".join(words[start:stop]) for start in range(len(words)) for stop in range(start + 1, len(words) + 1))
