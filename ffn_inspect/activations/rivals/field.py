"""Which rivals are tried, and in which FFNs."""

from collections import defaultdict

from msgspec import Struct

from ffn_inspect.compute.probing.mistakes import Kind, Mistake
from ffn_inspect.compute.probing.rivals import Variant, rivals_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.groups import by_key

# A converter makes these mistakes in one kind of module and not in another, where a config speaks for them all.
_OF_STORAGE = (Kind.SWAPPED, Kind.INTERLEAVING)


class Candidate(Struct, frozen=True):
    name: str
    variant: Variant
    numbers: tuple[int, ...]  # of the FFNs that it is put into
    places: tuple[str, ...]


def place_of(ffn: LayerFfn) -> str:
    return f"{ffn.stack}.N.{ffn.module}".rstrip(".")


def candidates(ffns: list[LayerFfn]) -> list[Candidate]:
    """For FFNs that have one form."""
    takers: dict[tuple[Mistake, Variant], list[int]] = defaultdict(list)
    for number, ffn in enumerate(ffns):
        for mistake, variant in rivals_of(ffn, ffn.form).items():
            if mistake.kind != Kind.BIASES:  # they are stored, so there is no doubt that they were trained
                takers[mistake, variant].append(number)
    found = []
    for (mistake, variant), numbers in takers.items():
        name = mistake.text if variant.slip else variant.form.spec
        by_place = by_key(numbers, lambda number: place_of(ffns[number]))
        found.append(Candidate(name, variant, tuple(numbers), tuple(by_place)))
        if mistake.kind in _OF_STORAGE and len(by_place) > 1:
            for place, some in by_place.items():
                found.append(Candidate(f"{name}, only in {place}", variant, tuple(some), (place,)))
    return found
