"""The rules as a list, and as the reference page: `python -m ffn_inspect.views.check_rules > docs/rules.md`."""

from ffn_inspect.checks import RULES, Rule
from ffn_inspect.groups import by_key
from ffn_inspect.views.document import Document, Section, Table

_GROUPS = {
    "FFN1": "Files and index",
    "FFN2": "Config against tensors",
    "FFN3": "Config keys",
    "FFN4": "Quantization",
    "FFN5": "Values, with --weights",
    "FFN6": "Expectations",
}

_INTRODUCTION = """\
# Rules

<!-- Generated from the rules' docstrings: python -m ffn_inspect.views.check_rules > docs/rules.md -->

Look up a finding of `ffn-inspect check` here by its code or name, both of which are stable. An error fails the check, a
warning fails it under `--strict`, and a note never does. [`check`](check.md#options-and-settings) tells how to select
or ignore a rule.

A mismatch with the config is an error where the [catalog](detection.md) knows what the keys mean for the model type. So
is a size or a bias that differs from what a repository's [own code](own-code.md) builds. Otherwise it is a warning.
"""


def _by_group() -> dict[str, list[Rule]]:
    return by_key((RULES[code] for code in sorted(RULES)), lambda rule: rule.code[:4])


def rules_document() -> Document:
    body = []
    for prefix, rules in _by_group().items():
        table = Table([[rule.code, rule.severity.ljust(len("warning")), rule.name] for rule in rules])
        body.append(Section(_GROUPS[prefix], [table], asides=[prefix]))
    return Document(command="check", subject="Rules", body=body)


def rule_reference() -> str:
    sections = [_INTRODUCTION]
    for prefix, rules in _by_group().items():
        rows = "".join(f"| {rule.code} | `{rule.name}` | {rule.severity} | {rule.text} |\n" for rule in rules)
        sections.append(f"## {_GROUPS[prefix]}\n\n| Code | Name | Severity | Finds |\n|---|---|---|---|\n{rows}")
    return "\n".join(sections)


if __name__ == "__main__":
    print(rule_reference(), end="")
