"""Taking the expert number out of tensor names, so that later work costs per pattern and not per tensor."""

import re
from collections.abc import Collection, Iterable, Iterator

from ffn_inspect.formats.tensors import EXPERT

# Each pattern begins with a literal and is replaced by one, which keeps the whole substitution in C.
_NUMBER = r"(?:0|[1-9][0-9]{0,8})(?![^.\n])"
_PATTERNS = {prefix: re.compile(re.escape(prefix) + _NUMBER) for prefix in ("experts.", "experts.expert_")}
# A `ParameterList` for each matrix and bias, as in LLaMA-MoE's `experts.weight_gate.0`.
_LISTED = re.compile(r"(experts\.(?:weight|bias)_(?:gate|up|down)\.)" + _NUMBER)
_MEMBER = re.compile(r"\." + _NUMBER)
_LONGEST_PATH = 1000  # characters


def fold(text: str) -> str:
    for prefix, pattern in _PATTERNS.items():
        if prefix in text:
            text = pattern.sub(prefix + EXPERT, text)
    if "experts.weight_" in text or "experts.bias_" in text:
        text = _LISTED.sub(rf"\1{EXPERT}", text)
    return text


def fold_lists(name: str, lists: Collection[str], networks: Collection[str] = ()) -> str:
    """As `fold`, and for the members of the lists at these paths too, such as `layers.3.moe`.

    The number that follows one of `networks`, such as `experts.`, stays.
    """
    folded = fold(name)
    if networks and (before := folded.partition(EXPERT)[0]) in networks:
        folded = before + fold(name[len(before) :])
    name = folded
    if lists and EXPERT not in name:
        for path, member in numbered_members(name):
            if path in lists:
                return f"{path}.{EXPERT}{name[member.end() :]}"
    return name


def numbered_members(name: str) -> Iterator[tuple[str, re.Match[str]]]:
    """The path of each list that a name lies in, with the place of its number there."""
    return ((name[: member.start()], member) for member in _MEMBER.finditer(name) if member.end() < _LONGEST_PATH)


def lists_in(folded_names: Iterable[str]) -> set[str]:
    return {name.partition(f".{EXPERT}")[0] for name in folded_names if f".{EXPERT}" in name}


def fold_all(names: Collection[str]) -> list[str]:
    folded = fold("\n".join(names)).split("\n")
    return folded if len(folded) == len(names) else list(map(fold, names))


def expert_number(name: str, folded: str) -> int | None:
    """The number that folding took out of a name."""
    if name == folded:
        return None
    digits = name[folded.index(EXPERT) :].partition(".")[0]
    return int(digits) if digits.isdecimal() else None


def expert_numbers(names: Collection[str], folded: str) -> list[int]:
    """Those of many names of one pattern. Nearly always they are just what lies between its two ends."""
    before, _, after = folded.partition(EXPERT)
    if folded.count(EXPERT) == 1 and folded not in names:
        between = slice(len(before), -len(after) or None)
        return [int(name[between]) for name in names]
    numbers = (expert_number(name, folded) for name in names)
    return [number for number in numbers if number is not None]
