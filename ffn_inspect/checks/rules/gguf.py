"""Rules about a GGUF file's metadata. They hold it to what llama.cpp's loader asks of the architecture."""

from collections.abc import Iterator

from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.places import lies_in, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.detect.from_config.layers import MOST_LAYERS
from ffn_inspect.detect.from_gguf.form import departure_of
from ffn_inspect.detect.from_gguf.keys import Keys, keys_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.routing.parts import faults_of_rule
from ffn_inspect.groups import by_key

_CONVERT_AGAIN = "convert the model again, from a source whose config.json fits its weights"


@rule("FFN250", "error", "gguf", "ffns")
def metadata_mismatch(context: Context) -> Outcomes:
    """A GGUF file's metadata gives another hidden size, intermediate size or number of experts than its tensors have.
    llama.cpp refuses it."""
    keys = keys_of(context.config)
    if not keys.graph:
        yield Skip(keys.why_unknown)
        return
    misfits = [(ffn, *misfit) for ffn in context.ffns for misfit in _misfits(keys, ffn)]
    for (key, stated, stored), alike in by_key(misfits, lambda misfit: misfit[1:]).items():
        paths = tuple(dict.fromkeys(misfit[0].path for misfit in alike))
        said = f"there is no usable {keys.path(key)}" if stated is None else f"{keys.path(key)} is {stated:,}"
        yield Finding(
            f"{said}, but the tensors of {where(paths)} have {stored:,}",
            _CONVERT_AGAIN,
            tensors=paths,
            keys=(keys.path(key),),
            expected=stated,
            found=stored,
        )


def _misfits(keys: Keys, ffn: LayerFfn) -> Iterator[tuple[str, int | None, int]]:
    """A key, its value, and the stored size. Architectures differ too much in how they size shared experts."""
    sizes = {"embedding_length": ffn.hidden_size}
    if ffn.role == "dense":
        sizes["feed_forward_length"] = ffn.intermediate_size
    elif ffn.role == "routed_experts" and keys.graph:
        sizes["expert_count"] = ffn.experts
        if keys.has(keys.graph.expert_width):  # some derive it where it is absent
            sizes[keys.graph.expert_width] = ffn.intermediate_size
    for key, stored in sizes.items():
        stated = keys.count(key, ffn.layer)
        if stored and stated != stored:
            yield key, stated, stored


@rule("FFN251", "error", "gguf", "layers")
def incomplete_layer(context: Context) -> Outcomes:
    """A layer of a GGUF file lacks an FFN, a gate or the shared experts that llama.cpp needs, has an FFN that
    llama.cpp does not run, or lies beyond `block_count`."""
    keys = keys_of(context.config)
    if not keys.graph:
        yield Skip(keys.why_unknown)
        return
    depth, path = keys.count("block_count"), keys.path("block_count")
    if not depth or depth > MOST_LAYERS:
        yield Finding(f"there is no usable {path}", _CONVERT_AGAIN, keys=(path,))
        return
    by_layer = by_key(context.stored_ffns, lambda ffn: ffn.layer)
    faults = {}
    for layer in sorted({*range(depth), *by_layer}):
        place = f"blk.{layer}"
        if layer in keys.mtp_layers or lies_in(f"{place}.", context.gaps.unsettled):
            continue
        if layer >= depth:
            faults[place] = f"{keys.quoted('block_count')}, so there should be no such layer"
        elif fault := _fault_of_layer(keys, layer, by_layer.get(layer, [])):
            faults[place] = fault
    yield from _gathered(faults)


def _fault_of_layer(keys: Keys, layer: int, ffns: list[LayerFfn]) -> str | None:
    roles = {ffn.role for ffn in ffns}
    if not ffns and keys.count("feed_forward_length", layer) == 0 and not keys.count("expert_count"):
        return None
    if not roles - {"shared_experts"}:
        return f"there is no FFN, though {keys.quoted('block_count')}"
    for ffn in ffns:
        if departure := departure_of(keys, ffn.role, ffn.projections, is_fused=ffn.fused is not None):
            return departure
    expects_shared = keys.graph and keys.graph.shared and (keys.graph.shared_gate or keys.count("expert_shared_count"))
    if expects_shared and roles == {"routed_experts"}:
        return "the shared experts are missing"
    return None


@rule("FFN252", "error", "gguf", "layers")
def unusable_routing(context: Context) -> Outcomes:
    """A mixture in a GGUF file has metadata that no router can follow: no number of experts for each token, more
    than there are, or groups that the experts cannot form."""
    keys = keys_of(context.config)
    if not keys.graph:
        yield Skip(keys.why_unknown)
        return
    faults = {}
    for ffn in context.routed_ffns:
        if not ffn.mixture:
            continue
        routing = ffn.mixture.routing
        if not routing.top_k:
            faults[ffn.mixture.path] = f"there is no usable {keys.path('expert_used_count')}"
        elif not routing.score:  # a later llama.cpp may know it
            yield Skip(str(ffn.mixture.obstacle), decisive=True)
        elif fault := next(faults_of_rule(routing, ffn.experts), None):
            faults[ffn.mixture.path] = fault
    yield from _gathered(faults)


def _gathered(faults: dict[str, str]) -> Outcomes:
    """One finding for all the places that have the same fault."""
    for fault, places in by_key(faults, faults.__getitem__).items():
        yield Finding(f"{where(places)}: {fault}", _CONVERT_AGAIN, tensors=tuple(places))
