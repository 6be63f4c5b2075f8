"""The list of rules. A rule is named for its fault, and its docstring is its entry in the reference."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from msgspec import Struct

from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding, Severity, Skip
from ffn_inspect.errors import InspectError

Need = Literal["config", "files", "ffns", "layers", "values", "tp", "expect_form", "expect", "gguf"]
"""What a rule looks at. `ffns` are the blocks that were found; `layers` also asks what is absent.

`values` are those of every tensor, or with `ffns` those of the FFNs alone. `config` is a config.json, so such a
rule is not run on a GGUF file, and a `gguf` rule is run on nothing else.
"""

Outcomes = Iterable[Finding | Skip]
Test = Callable[[Context], Outcomes]


class Rule(Struct, frozen=True):
    code: str
    name: str
    severity: Severity
    needs: tuple[Need, ...]
    text: str
    test: Test


RULES: dict[str, Rule] = {}


def rule(code: str, severity: Severity, *needs: Need) -> Callable[[Test], Test]:
    def register(test: Test) -> Test:
        text = " ".join((inspect.getdoc(test) or "").split())
        RULES[code] = Rule(code, test.__name__.replace("_", "-"), severity, needs, text, test)
        return test

    return register


def selected(select: Sequence[str], ignore: Sequence[str]) -> list[Rule]:
    """As in ruff, the longest prefix decides, and `ignore` wins a tie. An empty `select` takes all."""
    taken, left = (
        [_prefix(word) for entry in words for word in entry.split(",") if word.strip()] for words in (select, ignore)
    )

    def longest(prefixes: list[str], code: str) -> int:
        return max((len(prefix) for prefix in prefixes if code.startswith(prefix)), default=-1)

    return [RULES[code] for code in sorted(RULES) if longest(taken or [""], code) > longest(left, code)]


def _prefix(word: str) -> str:
    codes = {rule.name.upper(): rule.code for rule in RULES.values()} | {"ALL": ""}
    prefix = codes.get(upper := word.strip().upper(), upper)
    if not any(code.startswith(prefix) for code in RULES):
        raise InspectError(
            f"there is no rule {word.strip()!r}",
            "give a code (FFN101), a prefix (FFN1) or a name (missing-shard); `check --list-rules` shows them",
        )
    return prefix
