"""Each stored block beside what the config declares for its place."""

from collections.abc import Sequence

from msgspec import Struct

from ffn_inspect.detect.blocks import Block, Ffn, Inspection
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.declared import Declared
from ffn_inspect.detect.names import NUMBER
from ffn_inspect.groups import by_key


class Pair(Struct, frozen=True):
    ffn: Ffn
    block: Block
    stack: tuple[Declared, ...]  # all that the config declares for its stack
    declared: Declared | None

    @property
    def site(self) -> Site | None:
        return self.block.site


def pairs_of(inspection: Inspection, declared: Sequence[Declared]) -> list[Pair]:
    """Multi-token-prediction layers are paired with nothing: their sizes have keys of their own, or none."""
    ordinary = [ffn for ffn in inspection.ffns if not ffn.mtp and ffn.blocks]
    stored = by_key(ordinary, lambda ffn: ffn.stack)
    stacks: dict[str, tuple[Declared, ...]] = {}
    for entries in by_key((d for d in declared if not d.ffn.mtp), lambda d: (d.ffn.scope, d.ffn.stack)).values():
        if name := _stored_stack(entries, stored, declared):
            stacks.setdefault(name, tuple(entries))
    pairs = []
    for ffn in inspection.ffns:
        stack = () if ffn.mtp else stacks.get(ffn.stack, ())
        by_layer = {layer: entry for entry in _alike(ffn, stack, stored) for layer in entry.ffn.layers or ffn.layers}
        pairs += [Pair(ffn, block, stack, by_layer.get(block.layer)) for block in ffn.blocks]
    return pairs


def _site(ffn: Ffn) -> Site | None:
    return ffn.blocks[0].site


def _stored_stack(entries: list[Declared], stored: dict[str, list[Ffn]], declared: Sequence[Declared]) -> str | None:
    """The one stored stack that these entries are about."""
    first = entries[0].ffn
    places = {_stack_of(entry.site) for entry in entries if entry.site}
    found = [name for name, ffns in stored.items() if any((s := _site(f)) and _stack_of(s) in places for f in ffns)]
    if not found:
        free = {name: ffns[0] for name, ffns in stored.items() if not _is_elsewhere(ffns, declared)}
        found = [name for name, ffn in free.items() if (ffn.scope, ffn.tower) == (first.scope, first.tower)]
        found = [name for name in found if _side(first.stack) in (None, _side(name))]
    return found[0] if len(found) == 1 else None


def _is_elsewhere(ffns: list[Ffn], declared: Sequence[Declared]) -> bool:
    """Whether a stack lies at a site of its own. One saved under the names that it has in memory need not."""
    places = {_stack_of(entry.site) for entry in declared if entry.site}
    return any(site and (not site.resaved or _stack_of(site) in places) for site in map(_site, ffns))


def _stack_of(site: Site) -> tuple[object, ...]:
    return site.scope, site.at.partition(NUMBER)[0]


def _side(stack: str) -> str | None:
    return next((side for side in ("decoder", "encoder") if side in stack), None)


def _alike(ffn: Ffn, stack: tuple[Declared, ...], stored: dict[str, list[Ffn]]) -> list[Declared]:
    """By the module's name, or else by the role, if that leaves no choice."""
    if named := [
        entry for entry in stack if entry.ffn.module == ffn.module and _is_routed(entry.ffn) == _is_routed(ffn)
    ]:
        return named
    entries = [entry for entry in stack if entry.ffn.role == ffn.role]
    rivals = [other for other in stored.get(ffn.stack, ()) if other.role == ffn.role and other.module != ffn.module]
    is_alone = all(set(other.layers).isdisjoint(ffn.layers) for other in rivals)
    return entries if is_alone and len({entry.ffn.module for entry in entries}) == 1 else []


def _is_routed(ffn: Ffn) -> bool:
    return ffn.role == "routed_experts"
