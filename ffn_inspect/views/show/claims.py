"""Say each thing once, with a short name for the entries that it holds for."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ffn_inspect.detect.inspection import Ffn
from ffn_inspect.groups import by_key
from ffn_inspect.views.facts import ROLE_WORDS, layer_names, role_word, short_stack_names
from ffn_inspect.wording import ranges

_MOST_ALIKE = 4
_SEVERAL = "several"
_NUMBER = re.compile(r"\d+")


def claims(ffns: Sequence[Ffn], lines: Callable[[Ffn], Iterable[str]]) -> list[tuple[str, str]]:
    """Each distinct line after its subject, which is empty if it holds for all.

    Many lines that differ only in numbers are given by their first.
    """
    holders: dict[str, list[Ffn]] = defaultdict(list)
    for ffn in ffns:
        for line in dict.fromkeys(lines(ffn)):
            holders[line].append(ffn)
    rows: list[tuple[list[Ffn], str]] = []
    for alike in by_key(holders, lambda line: _NUMBER.sub("", line)).values():
        if len(alike) > _MOST_ALIKE:
            rows.append((holders[alike[0]], f"{alike[0]}, and {len(alike) - 1} more like it"))
        else:
            rows += [(holders[line], line) for line in alike]
    towers = list(dict.fromkeys(ffn.tower for ffn in ffns))
    rows.sort(key=lambda row: (towers.index(row[0][0].tower), -len(row[0])))
    named = [("" if len(members) == len(ffns) else subject(members, ffns), line) for members, line in rows]
    return [row for group in by_key(named, lambda row: row[0]).values() for row in group]


def subject(members: Sequence[Ffn], ffns: Sequence[Ffn]) -> str:
    """The fewest words that set these entries apart from the others."""
    chosen = {id(ffn) for ffn in members}
    if len({ffn.tower for ffn in ffns}) > 1 and len({ffn.tower for ffn in members}) == 1:
        tower = members[0].tower
        ffns = [ffn for ffn in ffns if ffn.tower == tower]
        if len(ffns) == len(members):
            return tower
        within = subject(members, ffns)
        if tower == "text":  # the model proper, whose parts need no further name
            return within
        return f"part of {tower}" if within == _SEVERAL else f"{tower} {within}"
    stack_names = short_stack_names(ffns)
    namers: tuple[Callable[[Ffn], str], ...] = (
        lambda ffn: ffn.tower,
        lambda ffn: ROLE_WORDS[ffn.role],
        lambda ffn: "MTP" if ffn.mtp else "not MTP",
        role_word,
        lambda ffn: stack_names[ffn.stack],
        lambda ffn: ffn.module,
    )
    for name_of in namers:
        names = dict.fromkeys(map(name_of, members))
        if len(names) <= 2 and all(id(ffn) in chosen for ffn in ffns if name_of(ffn) in names):
            return ", ".join(names)
    if len({ffn.stack for ffn in members}) > 1:
        return _SEVERAL
    held = {layer for ffn in members for layer in ffn.layers}
    stack = f"{stack_names[members[0].stack]} " if len(stack_names) > 1 else ""
    in_same_layers = [ffn for ffn in ffns if ffn.stack == members[0].stack and not held.isdisjoint(ffn.layers)]
    if all(id(ffn) in chosen for ffn in in_same_layers):
        return stack + layer_names(held)
    roles = ", ".join(dict.fromkeys(ROLE_WORDS[ffn.role] for ffn in members))
    return f"{stack}{roles} {ranges(held, most=2)}"
