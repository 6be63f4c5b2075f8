"""Short names for the places that a comparison speaks of."""

from collections.abc import Iterable
from itertools import groupby

from ffn_inspect.diff import Diff
from ffn_inspect.diff.results import Change, Place
from ffn_inspect.groups import by_key
from ffn_inspect.views.facts import ROLE_WORDS
from ffn_inspect.wording import ranges


class Namer:
    """Names places as briefly as the model allows."""

    def __init__(self, diff: Diff) -> None:
        sides = diff.a.ffns, diff.b.ffns
        self._has_stacks = any(len({ffn.stack for ffn in ffns}) > 1 for ffns in sides)
        self._has_roles = any(ffn.role != "dense" for ffns in sides for ffn in ffns)
        self._has_modules = any(
            len({ffn.module for ffn in alike}) > 1
            for ffns in sides
            for alike in by_key(ffns, lambda ffn: (ffn.stack, ffn.role)).values()
        )

    def kind(self, place: Place) -> str:
        """What a place is, apart from its layer."""
        if place.role == "unrecognised":
            return "unrecognised"
        stack = place.stack if self._has_stacks else ""
        module = place.module if self._has_modules else ""
        role = ROLE_WORDS.get(place.role, "MoE") if self._has_roles else ""
        return " ".join(filter(None, (stack, module, role)))

    def places(self, places: Iterable[Place]) -> str:
        """`routed 3-60; dense 0-2`."""
        return "; ".join(f"{kind} {layers(alike)}".strip() for kind, alike in by_key(places, self.kind).items())


def layers(places: Iterable[Place]) -> str:
    return ranges((place.layer for place in places if place.layer is not None), most=3)


def moves_text(changes: Iterable[Change]) -> str:
    """`B3←A1 B4-9←A6-11`."""
    moves = sorted({(change.place.layer or 0, change.source_layer or 0) for change in changes})
    texts = []
    for _, run in groupby(enumerate(moves), lambda item: (item[1][0] - item[0], item[1][1] - item[0])):
        targets, sources = zip(*(move for _, move in run), strict=True)
        texts.append(f"B{ranges(targets)}←A{ranges(sources)}")
    return " ".join(texts)
