"""Rules about which layers there are."""

from collections.abc import Iterator

from msgspec.structs import replace

from ffn_inspect.checks.experts import expert_layout, routed_pairs
from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.places import some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.shapes import WRONG_SOURCE, against, not_declared, paths
from ffn_inspect.checks.subject import Subject, lies_in
from ffn_inspect.detect.config import MTP_COUNT_KEYS, dotted, first_size, lookup, part_of, quoted, scopes
from ffn_inspect.detect.evidence import Origin
from ffn_inspect.detect.from_config.layers import MOST_LAYERS
from ffn_inspect.detect.layer_ffn import Declared, LayerFfn
from ffn_inspect.detect.names import sounds_like_mtp
from ffn_inspect.groups import by_key
from ffn_inspect.wording import ranges

_ROLES = {"dense": "the dense FFN is", "routed_experts": "the experts are", "shared_experts": "the shared experts are"}


@rule("FFN220", "error", "config", "layers")
def layer_mismatch(subject: Subject) -> Outcomes:
    """A layer lacks an FFN that the config declares, or holds one that it does not. transformers fills the first with
    random weights and drops the second."""
    stacks = by_key((pair for pair in subject.all_pairs if pair.declared_stack), lambda pair: pair.stack)
    for name, pairs in stacks.items():
        yield from _compare_stack(subject, name, pairs)
    paired = {id(entry) for pairs in stacks.values() for entry in pairs[0].declared_stack}
    absent = [
        d for d in subject.declared if id(d) not in paired and d.origins.layers.certain and d.layers and not d.mtp
    ]
    unpaired = [pair for pair in subject.pairs if not pair.declared_stack and not pair.mtp]
    # Tensors that were not read, or not understood, may be the very stack that seems absent.
    towers = {pair.tower for pair in unpaired}
    if (absent := [entry for entry in absent if entry.tower not in towers]) and not subject.unsettled:
        places = tuple(_path(d.stack, layer, d) for d in absent for layer in d.layers)
        is_whole_model = not any(pair.tower == "text" for pair in subject.pairs) and (
            not subject.pairs or any(entry.tower == "text" for entry in absent)
        )
        message = f"the config declares FFNs at {where(places)}, but none is stored"
        hint = f"{WRONG_SOURCE}, unless only a part of the model was meant to be saved"
        keys = absent[0].origins.layers.keys
        yield Finding(message, hint, None, places, keys=keys, severity=None if is_whole_model else "warning")
    if unsure := [
        d.stack for d in subject.declared if id(d) not in paired and d.site and not d.mtp and d not in absent
    ]:
        yield Skip(f"it is not known whether there should be FFNs in {some(unsure)}", partly=True)
    unknown = [pair for pair in subject.pairs if pair.declared and not pair.declared.layers]
    yield from not_declared([*unpaired, *unknown], "layers")


def _path(stack: str, layer: int, declared: Declared) -> str:
    return f"{stack}.{layer}.{declared.module}".rstrip(".")


def _compare_stack(subject: Subject, stack: str, pairs: list[LayerFfn]) -> Iterator[Finding]:
    if not (entries := [entry for entry in pairs[0].declared_stack if entry.layers]):
        yield from _compare_depth(subject, stack, pairs)
        return

    def is_settled(layer: int) -> bool:
        return not lies_in(f"{stack}.{layer}.", subject.unsettled)

    stored = {(id(pair.declared), pair.layer) for pair in pairs}
    missing = [(d, n) for d in entries for n in d.layers if (id(d), n) not in stored and is_settled(n)]
    depth = max(entry.depth or 0 for entry in entries)
    # An FFN at a place of which the catalog knows nothing is no sign of a fault, unless its whole layer is too many.
    surplus = [
        pair
        for pair in pairs
        if not pair.declared
        and is_settled(pair.layer)
        and ((pair.site and _is_accounted_for(pair)) or pair.layer >= depth)
        and not _predicts_further(subject, stack, pair.layer)
    ]
    if not missing and not surplus:
        return
    parts = [
        f"{_ROLES[role]} missing from {_layers([layer for _, layer in members])}"
        for role, members in by_key(missing, lambda item: item[0].role).items()
    ]
    parts += [
        f"{_ROLES[role]} stored but not declared in {_layers([pair.layer for pair in members])}"
        for role, members in by_key(surplus, lambda pair: pair.role).items()
    ]
    origins = [entry.origins.layers for entry, _ in missing] + [entry.origins.layers for entry in entries if surplus]
    origin = max(origins, key=lambda origin: origin.certain)
    if _lacks_whole_layers(subject, stack, pairs, {layer for _, layer in missing}) and not origin.default:
        origin = replace(origin, certain=True)
    places = (*(_path(stack, layer, entry) for entry, layer in missing), *paths(surplus))
    expected = ranges(layer for entry in entries for layer in entry.layers)
    finding = against(origin, "", [], expected, ranges(pair.layer for pair in pairs))
    yield replace(finding, message=f"in {stack}, {'; '.join(parts)} ({origin.text})", tensors=places)


def _compare_depth(subject: Subject, stack: str, pairs: list[LayerFfn]) -> Iterator[Finding]:
    """For a config that declares no layers, or more than are ever listed one by one."""
    stored = next(found.layers for found in subject.inspection.stacks if found.name == stack)
    for key in dict.fromkeys(
        entry.origins.layers.keys[0] for entry in pairs[0].declared_stack if len(entry.origins.layers.keys) == 1
    ):
        depth = lookup(subject.config, key)
        if type(depth) is int and (depth == 0 or depth > max(MOST_LAYERS, len(stored))):
            origin = Origin(quoted(subject.config, key), (key,), certain=subject.is_catalogued)
            message = f"{stack} holds {_layers(list(stored))}, but {origin.text}"
            yield against(origin, message, pairs, origin.text, ranges(stored))


def _is_accounted_for(pair: LayerFfn) -> bool:
    """Whether the config says in which layers FFNs of this role lie, even if that is in none."""
    alike = [entry for entry in pair.declared_stack if entry.role == pair.role]
    return (
        all(entry.layers for entry in alike)
        if alike
        else all(entry.origins.layers.certain for entry in pair.declared_stack)
    )


def _lacks_whole_layers(subject: Subject, stack: str, pairs: list[LayerFfn], missing: set[int]) -> bool:
    """No code of its own excuses a gap in the numbering, nor a short stack of a known type, which shares no layers."""
    stored = next(found.layers for found in subject.inspection.stacks if found.name == stack)
    is_known = all(pair.site and not (pair.declared and pair.declared.origins.layers.doubt) for pair in pairs)
    return any(layer not in stored and (is_known or layer < max(stored)) for layer in missing)


def _layers(numbers: list[int]) -> str:
    return f"layer{'s' * (len(set(numbers)) > 1)} {ranges(numbers)}"


def _predicts_further(subject: Subject, stack: str, layer: int) -> bool:
    """DeepSeek's kind of multi-token-prediction layer, which loaders pass over whether or not it is declared."""
    return any(weight.name.startswith(f"{stack}.{layer}.eh_proj") for weight in subject.checkpoint.weights)


@rule("FFN221", "warning", "config", "layers")
def absent_mtp(subject: Subject) -> Outcomes:
    """The config declares multi-token-prediction layers that are not stored. transformers drops them when it saves,
    and GGUF converters and speculative decoding then fail."""
    names = (weight.name for weight in subject.checkpoint.weights)
    if any(ffn.mtp for ffn in subject.inspection.ffns) or any(map(sounds_like_mtp, [*names, *subject.lost_layers])):
        return
    for scope in scopes(subject.checkpoint.config):
        if found := first_size(part_of(subject.config, scope), MTP_COUNT_KEYS):
            if subject.unsettled:
                yield Skip("the multi-token-prediction layers may be among those that could not be judged")
                return
            key = dotted(scope, found[0])
            message = f"{quoted(subject.config, key)}, but no multi-token-prediction layer is stored"
            layouts = {expert_layout(pair) for pair in routed_pairs(subject)}
            hint = f"set {key} to 0, or copy the layers from the source"
            hint += f"; the other layers store their experts {layouts.pop()}" if len(layouts) == 1 else ""
            yield Finding(message, hint, keys=(key,), expected=found[1], found=0)
            return
