"""Which modules a quantization config's patterns name. Each loader has a syntax of its own."""

import re
from collections.abc import Iterable, Iterator

from ffn_inspect.formats.folding import fold
from ffn_inspect.matching import Matcher

_LITERAL = re.compile(r"[\w.]+")
_WRAPPERS = ("model", "language_model")
_LONGEST_NAME = 200


class Patterns:
    """After matching, `matcher` tells which entries were left out, as invalid or as too costly."""

    def __init__(self, entries: Iterable[str], method: str) -> None:
        self._method = method
        self._literals: set[str] = set()
        self._loose: dict[str, str] = {}
        self.matcher = Matcher()
        for entry in entries:
            if _LITERAL.fullmatch(entry):
                self._literals.add(entry)
                self._loose[_unwrapped(fold(entry.removesuffix(".weight").strip(".")))] = entry
            elif method == "modelopt" or entry.startswith("*"):
                self.matcher.add_glob(entry)
            else:
                self.matcher.add_regex(entry, entry.removeprefix("re:"))

    def surely_naming(self, module: str) -> str | None:
        """The entry that the method's own loader matches with this module."""
        module = module[:_LONGEST_NAME]
        if module in self._literals:
            return module
        if glob := self.matcher.first_glob([module]):
            return glob
        if self._method == "compressed-tensors":
            return self.matcher.first_regex([module], prefix="re:")
        words = module.split(".")
        ends = [".".join(part) for at in range(1, len(words)) for part in (words[:at], words[at:])]
        literal = next((end for end in ends if end in self._literals), None) if self._method != "modelopt" else None
        return literal or self.matcher.first_regex([module, *ends[::2]], whole=True)

    def may_name(self, module: str) -> bool:
        """Whether any loader might match it, also under the other prefixes that the module has in memory."""
        module = module[:_LONGEST_NAME]
        if any(run in self._loose for run in _runs(_unwrapped(fold(module)).split("."))):
            return True
        bare = _unwrapped(module)
        prefixes = ("", "model.", "model.language_model.", "language_model.model.")
        names = {module, *(prefix + bare for prefix in prefixes)}
        names |= {name.replace("block_sparse_moe", "mlp") for name in names}
        return bool(self.matcher.first_glob(names, or_within=True) or self.matcher.first_regex(names))

    def beginning(self, module: str) -> str | None:
        """The entry that matches only if a loader takes `mlp.gate` to name `mlp.gate_proj` as well."""
        stem, underscore, _ = module[:_LONGEST_NAME].rpartition("_")
        words = _unwrapped(stem).split(".") if underscore else []
        return next(
            (self._loose[end] for at in range(len(words)) if (end := ".".join(words[at:])) in self._loose), None
        )


def _unwrapped(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def _runs(words: list[str]) -> Iterator[str]:
    return (".".join(words[start:stop]) for start in range(len(words)) for stop in range(start + 1, len(words) + 1))
