"""Rules about which layers there are."""

from collections.abc import Iterator

from msgspec.structs import replace

from ffn_inspect.checkpoint.mlx import is_for_mlx
from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.loader import destination, is_measured, parameter_of
from ffn_inspect.checks.places import lies_in, numbered, paths, some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.rules.experts import expert_layout
from ffn_inspect.checks.rules.mismatches import WRONG_SOURCE, against, not_declared
from ffn_inspect.detect.catalog.loading import loader_named
from ffn_inspect.detect.catalog.special_cases import predicts_further
from ffn_inspect.detect.config import MTP_COUNT_KEYS, dotted, first_size, lookup, part_of, quoted, scopes
from ffn_inspect.detect.evidence import Origin
from ffn_inspect.detect.from_config.layers import MOST_LAYERS
from ffn_inspect.detect.layer_ffn import Declared, LayerFfn
from ffn_inspect.detect.names import matrix_name, pattern_of, sounds_like_mtp
from ffn_inspect.detect.networks import expert_networks
from ffn_inspect.groups import by_key
from ffn_inspect.wording import ranges

_ROLES = {"dense": "the dense FFN is", "routed_experts": "the experts are", "shared_experts": "the shared experts are"}


@rule("FFN220", "error", "config", "layers")
def layer_mismatch(context: Context) -> Outcomes:
    """A layer lacks an FFN that the config declares, or holds one that it does not. transformers fills the first with
    random weights and drops the second. A whole tower that is absent is a warning, unless the class in
    `architectures` is known to build it."""
    stacks = by_key((ffn for ffn in context.stored_ffns if ffn.declared_stack), lambda ffn: ffn.stack)
    for name, ffns in stacks.items():
        yield from _compare_stack(context, name, ffns)
    stored = {id(entry) for ffns in stacks.values() for entry in ffns[0].declared_stack}
    vacant = [entry for entry in context.inspection.declared if id(entry) not in stored and not entry.mtp]
    undeclared = [ffn for ffn in context.ffns if not ffn.declared_stack and not ffn.mtp]
    # Tensors that were not read, or not understood, may be the very stack that seems absent.
    towers = {ffn.tower for ffn in undeclared}
    absent = [entry for entry in vacant if entry.origins.layers.certain and entry.layers and entry.tower not in towers]
    if context.ffns:
        absent = [entry for entry in absent if _is_unfilled(context, entry) is not False]
    if absent and not context.gaps.unsettled:
        yield _absent_stacks(context, absent)
    if unsure := [entry.stack for entry in vacant if entry.site and entry not in absent]:
        yield Skip(f"it is not known whether there should be FFNs in {some(unsure)}", partly=True)
    unknown = [ffn for ffn in context.ffns if ffn.declared and not ffn.declared.layers]
    yield from not_declared([*undeclared, *unknown], "layers")


def _is_unfilled(context: Context, entry: Declared) -> bool | None:
    """Whether the class that the config names has these FFNs and no weights for them, if that is known."""
    loader = loader_named(context.config)
    if not loader or not entry.site or not is_measured(context, entry.site) or is_for_mlx(context.checkpoint):
        return None
    # Several names on disk can lead to one parameter.
    filled = {destination(loader, ffn.down.weight.name, loader.downs) for ffn in context.stored_ffns}
    return parameter_of(loader, entry.site, entry.site.at) not in {None, *filled}


def _absent_stacks(context: Context, absent: list[Declared]) -> Finding:
    places = tuple(_path(entry.stack, layer, entry) for entry in absent for layer in entry.layers)
    lacks_text = any(entry.tower == "text" for entry in absent) and all(ffn.tower != "text" for ffn in context.ffns)
    is_sure = not context.ffns or lacks_text or any(_is_unfilled(context, entry) for entry in absent)
    message = f"the config declares FFNs at {where(places)}, but none is stored"
    hint = f"{WRONG_SOURCE}, unless only a part of the model was meant to be saved"
    keys = absent[0].origins.layers.keys
    return Finding(message, hint, tensors=places, keys=keys, severity=None if is_sure else "warning")


def _path(stack: str, layer: int, declared: Declared) -> str:
    return f"{stack}.{layer}.{declared.module}".rstrip(".")


def _has_networks(context: Context, layer: str) -> bool:
    """Whether its experts are whole networks, whose FFNs count as dense."""
    ffns = [ffn for ffn in context.stored_ffns if ffn.path.startswith(layer)]
    return bool(expert_networks(ffns, context.checkpoint.weights))


def _has_the_codes_matrices(context: Context, path: str, declared: Declared) -> bool:
    """Whether all that the model's own code names for this FFN is stored, though no FFN was made of it."""
    site = declared.site
    if site is None or all(known.site != site for known in context.inspection.architecture.from_code):
        return False
    path += site.at.removeprefix(pattern_of(path))  # the part that stands for each expert
    stored = {matrix_name(weight.name) for weight in context.checkpoint.weights if weight.name.startswith(path)}
    return stored.issuperset(site.names.under(path))


def _compare_stack(context: Context, stack: str, ffns: list[LayerFfn]) -> Outcomes:
    if not (entries := [entry for entry in ffns[0].declared_stack if entry.layers]):
        yield from _compare_depth(context, stack, ffns)
        return

    def is_settled(layer: int) -> bool:
        return not lies_in(f"{stack}.{layer}.", context.gaps.unsettled)

    stored = {(id(ffn.declared), ffn.layer) for ffn in ffns}
    # The usual keys declare an FFN of some role, which any that is stored may be.
    stored |= {(id(d), ffn.layer) for d in entries if not d.site for ffn in ffns if ffn.role == d.role}
    missing = [(d, n) for d in entries for n in d.layers if (id(d), n) not in stored and is_settled(n)]
    missing = [(d, n) for d, n in missing if d.role != "routed_experts" or not _has_networks(context, f"{stack}.{n}.")]
    if unrecognised := [(d, n) for d, n in missing if _has_the_codes_matrices(context, _path(stack, n, d), d)]:
        missing = [each for each in missing if each not in unrecognised]
        unjudged = where(dict.fromkeys(_path(stack, n, d) for d, n in unrecognised))
        yield Skip(f"the matrices that the code builds at {unjudged} are stored, but form no known FFN", partly=True)
    depth = max(entry.depth or 0 for entry in entries)
    # An FFN at a place of which the catalog knows nothing is no sign of a fault, unless its whole layer is too many.
    surplus = [
        ffn
        for ffn in ffns
        if not ffn.declared
        and is_settled(ffn.layer)
        and ((ffn.site and _is_accounted_for(ffn)) or ffn.layer >= depth)
        and not predicts_further(context.checkpoint, f"{stack}.{ffn.layer}")
    ]
    if not missing and not surplus:
        return
    parts = []
    for role, members in by_key(missing, lambda item: item[0].role).items():
        parts.append(f"{_ROLES[role]} missing from {numbered('layer', (layer for _, layer in members))}")
    for role, alike in by_key(surplus, lambda ffn: ffn.role).items():
        parts.append(f"{_ROLES[role]} stored but not declared in {numbered('layer', (ffn.layer for ffn in alike))}")
    origins = [entry.origins.layers for entry, _ in missing] + [entry.origins.layers for entry in entries if surplus]
    origin = max(origins, key=lambda origin: origin.certain)
    if _lacks_whole_layers(context, stack, ffns, {layer for _, layer in missing}) and not origin.default:
        origin = replace(origin, certain=True)
    places = (*(_path(stack, layer, entry) for entry, layer in missing), *paths(surplus))
    expected = ranges(layer for entry in entries for layer in entry.layers)
    message = f"in {stack}, {'; '.join(parts)} ({origin.text})"
    yield against(origin, message, places, expected=expected, found=ranges(ffn.layer for ffn in ffns))


def _compare_depth(context: Context, stack: str, ffns: list[LayerFfn]) -> Iterator[Finding]:
    """For a config that declares no layers, or more than are ever listed one by one."""
    stored = next(found.layers for found in context.inspection.stacks if found.name == stack)
    keys = [entry.origins.layers.keys for entry in ffns[0].declared_stack]
    for key in dict.fromkeys(own[0] for own in keys if len(own) == 1):
        depth = lookup(context.config, key)
        if type(depth) is int and (depth == 0 or depth > max(MOST_LAYERS, len(stored))):
            origin = Origin(quoted(context.config, key), (key,), certain=context.is_catalogued)
            message = f"{stack} holds {numbered('layer', stored)}, but {origin.text}"
            yield against(origin, message, paths(ffns), expected=origin.text, found=ranges(stored))


def _is_accounted_for(ffn: LayerFfn) -> bool:
    """Whether the config says in which layers FFNs of this role lie, even if that is in none."""
    alike = [entry for entry in ffn.declared_stack if entry.role == ffn.role]
    if alike:
        return all(entry.layers for entry in alike)
    return all(entry.origins.layers.certain for entry in ffn.declared_stack)


def _lacks_whole_layers(context: Context, stack: str, ffns: list[LayerFfn], missing: set[int]) -> bool:
    """No code of its own excuses a gap in the numbering, nor a short stack of a known type, which shares no layers."""
    stored = next(found.layers for found in context.inspection.stacks if found.name == stack)
    is_known = all(ffn.site and not (ffn.declared and ffn.declared.origins.layers.doubt) for ffn in ffns)
    return any(layer not in stored and (is_known or layer < max(stored)) for layer in missing)


@rule("FFN221", "warning", "config", "layers")
def absent_mtp(context: Context) -> Outcomes:
    """The config declares multi-token-prediction layers that are not stored. transformers drops them when it saves,
    and GGUF converters and speculative decoding then fail."""
    names = (weight.name for weight in context.checkpoint.weights)
    if any(ffn.mtp for ffn in context.inspection.ffns) or any(
        map(sounds_like_mtp, [*names, *context.gaps.lost_layers])
    ):
        return
    for scope in scopes(context.checkpoint.config):
        if found := first_size(part_of(context.config, scope), MTP_COUNT_KEYS):
            if context.gaps.unsettled:
                yield Skip("the multi-token-prediction layers may be among those that could not be judged")
                return
            key = dotted(scope, found[0])
            message = f"{quoted(context.config, key)}, but no multi-token-prediction layer is stored"
            layouts = {expert_layout(ffn) for ffn in context.routed_ffns}
            hint = f"set {key} to 0, or copy the layers from the source"
            hint += f"; the other layers store their experts {layouts.pop()}" if len(layouts) == 1 else ""
            yield Finding(message, hint, keys=(key,), expected=found[1], found=0)
            return
