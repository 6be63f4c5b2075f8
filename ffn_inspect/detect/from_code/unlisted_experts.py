"""Alike FFNs side by side that a router weighs are experts, though no name says so."""

from os.path import commonprefix

from msgspec import Struct

from ffn_inspect.detect.from_code.beside_experts import Uses
from ffn_inspect.detect.from_code.contents import Contents, Held
from ffn_inspect.detect.from_code.interpreter.values import Term, terms_in
from ffn_inspect.detect.from_code.mixtures import Forward
from ffn_inspect.detect.from_code.router import CHOICES
from ffn_inspect.detect.from_code.surroundings import ends_a_way
from ffn_inspect.detect.names import is_numbered, pattern_of
from ffn_inspect.groups import by_key
from ffn_inspect.wording import printable


class UnlistedExperts(Struct, frozen=True):
    doubt: str  # for each, if they are reported one by one
    list_at: str | None = None  # if they are the members of a list, and the router has a score for each


def alike_dense_ffns(ffns: list[Held]) -> list[list[Held]]:
    """The members of each list are apart from the others, as a shared expert is often of their class."""

    def likeness(held: Held) -> tuple[object, ...]:
        path = held.ffn.path
        return held.ffn.names, pattern_of(path) if is_numbered(path) else None

    groups = by_key((held for held in ffns if not (held.ffn.is_routed or held.is_beside_attention)), likeness)
    return [alike for alike in groups.values() if len(alike) > 1]


def may_have_unlisted_experts(contents: Contents) -> bool:
    """Whether a further matrix has a row or a column for each of several alike FFNs."""
    counts = {len(alike) for alike in alike_dense_ffns(contents.ffns)}
    return bool(counts) and any(size in counts for matrix in contents.unclaimed for size in _known_sizes(matrix))


def _known_sizes(matrix: Term) -> list[int]:
    return [size for size in matrix.args[0] if isinstance(size, int)]


def unlisted_experts(paths: list[str], uses: Uses, forward: Forward, has_experts: bool) -> UnlistedExperts | None:
    """`has_experts` tells whether the module holds others, which a router with another number of scores would serve."""
    fitting = forward.logits_for(len(paths), (*CHOICES, "softmax"))
    list_at = _list_of(paths)
    routers = fitting or (forward.logits_for(None, ("topk",)) if list_at and not has_experts else [])
    if not routers or _are_in_series(uses):
        return None
    place = forward.others[routers[0]][0].place
    if not fitting:
        return UnlistedExperts(printable(f"it is listed as dense, but may be an expert of the router at {place}"))
    doubt = f"it is listed as dense, but is one of {len(paths)} experts that the router at {place} weighs"
    return UnlistedExperts(printable(doubt), list_at)


def _are_in_series(uses: Uses) -> bool:
    return not set(uses.downs).isdisjoint(terms_in(uses.inputs, ends_a_way))


def _list_of(paths: list[str]) -> str | None:
    """The path of the list in whose members they lie."""
    common = commonprefix([path.split(".") for path in paths])  # noqa: RUF071 - of words, not letters
    members = [path.split(".")[len(common) :] for path in paths]
    are_numbered = all(words and words[0].isdecimal() for words in members)
    return ".".join(common) if common and are_numbered and not common[-1].isdecimal() else None
