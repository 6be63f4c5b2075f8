"""The differences that config and headers show."""

import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.evidence import SURE
from ffn_inspect.detect.input_norm import norm_kind
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import Description, Extra, LayerFfn
from ffn_inspect.detect.reconcile import may_have_zero_biases
from ffn_inspect.detect.routing.rule import NORM_STEPS, Mixture, Routing
from ffn_inspect.diff.pairing import Counterparts, Pairing, place_of
from ffn_inspect.diff.results import Change, Difference, Ledger, Place
from ffn_inspect.errors import InspectError
from ffn_inspect.layouts import storage_of

# Of storage and of the task head.
_BOOKKEEPING_KEYS = {
    *("dtype", "torch_dtype", "quantization", "quantization_config", "transformers_version"),
    *("architectures", "id2label", "label2id", "num_labels", "problem_type", "use_cache"),
}


def compare_structure(pairing: Pairing, a: Inspection, b: Inspection, ledger: Ledger) -> None:
    """What is unknown on both sides is still the same, if the configs are."""
    configs_agree = _essentials(a.checkpoint.config) == _essentials(b.checkpoint.config)
    for name, inspection in (("A", a), ("B", b)):
        for ffn in inspection.layer_ffns:
            for item in ffn.unexplained:
                if item.kind == "adapter":  # a sound merge would differ from what is left of it
                    raise InspectError(f"{name} cannot be compared: {item.text}")
                ledger.skip(f"{name}: {item.text}", place_of(ffn))
        for weight in inspection.unformed[:1]:
            ledger.skip(f"{name}: {weight.name} {weight.fault or 'is named as a matrix of an FFN, but fits none'}")
    for pair in pairing.pairs:
        _compare_forms(pair, configs_agree, ledger)
        _compare_sizes(pair, ledger)
        _compare_biases(pair, ledger)
        _compare_norms(pair, a.checkpoint, b.checkpoint, ledger)
        if pair.a.mixture and pair.b.mixture:
            is_one_type = a.model_type == b.model_type
            _compare_routing(pair.place, pair.a.mixture, pair.b.mixture, configs_agree, is_one_type, ledger)
        if pair.a.is_stored and pair.b.is_stored:
            _compare_extras(pair, hides_extras(pair, a.checkpoint, b.checkpoint), ledger)
            _compare_experts(pair, a, b, ledger)
            for what, one, other in _storage(pair.a, pair.b):
                if one != other:
                    ledger.structure.append(Difference(pair.place, what, one, other, finding=False))
    for ffns, name, lacking in ((pairing.only_a, "B", b), (pairing.only_b, "A", a)):
        _report_lone(ffns, name, lacking, pairing, ledger)


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _essentials(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _BOOKKEEPING_KEYS and not key.startswith("_")
    }


def _compare_forms(pair: Counterparts, configs_agree: bool, ledger: Ledger) -> None:
    a, b = pair.a.form, pair.b.form
    unknown = [name for name, form in (("A", a), ("B", b)) if form.name == "unknown"]
    if not unknown and a != b:
        ledger.differ(pair.place, "form", a.spec, b.spec)
    elif {_gating(pair.a), _gating(pair.b)} == {"gated", "plain"}:
        ledger.differ(pair.place, "form", _gating(pair.a), _gating(pair.b))
    elif unknown and not configs_agree:
        ledger.skip(f"the form, which is unknown in {' and '.join(unknown)}", pair.place)


def _gating(ffn: LayerFfn) -> str:
    """The form leaves it open where the tensors and the config disagree, and then the tensors count."""
    is_gated = ffn.form.gated
    if is_gated is None and ffn.is_stored:
        is_gated = ffn.has_gate
    return {True: "gated", False: "plain", None: "unknown"}[is_gated]


def _compare_sizes(pair: Counterparts, ledger: Ledger) -> None:
    a, b = pair.a, pair.b
    sizes = {"hidden size": (a.hidden_size, b.hidden_size), "width": (a.intermediate_size, b.intermediate_size)}
    if a.role == "routed_experts":
        sizes["experts"] = a.experts, b.experts
    is_settled = (_is_sure(a) and _is_sure(b)) or not (a.is_stored or b.is_stored)
    for what, (one, other) in sizes.items():
        if one is None or other is None:
            ledger.skip(f"the {what}, which a config does not give", pair.place)
        elif one != other and not is_settled:
            ledger.skip(f"the {what}, {one} or {other}, which a config alone does not settle", pair.place)
        elif one != other:
            ledger.differ(pair.place, what, str(one), str(other), "reshaped")


def _compare_norms(pair: Counterparts, a: Checkpoint, b: Checkpoint, ledger: Ledger) -> None:
    one, other = norm_kind(a, pair.a), norm_kind(b, pair.b)
    if {one.centres, other.centres} == {True, False}:
        names = {True: "LayerNorm", False: "RMSNorm"}
        ledger.differ(pair.place, "norm before", names[bool(one.centres)], names[bool(other.centres)])
    # GGUF stores it in float32.
    if one.eps is not None and other.eps is not None and not math.isclose(one.eps, other.eps, rel_tol=1e-6):
        ledger.differ(pair.place, "norm's epsilon", f"{one.eps:g}", f"{other.eps:g}")


def _compare_biases(pair: Counterparts, ledger: Ledger) -> None:
    a, b = _biases(pair.a), _biases(pair.b)
    if pair.a.biases == pair.b.biases or a == b:
        return
    one, other = ", ".join(a) or "none", ", ".join(b) or "none"
    may_be_added = (may_have_zero_biases(pair.a) and set(a) > set(b)) or (
        may_have_zero_biases(pair.b) and set(b) > set(a)
    )
    if may_be_added:  # their values tell
        ledger.structure.append(Difference(pair.place, "biases", one, other, finding=False))
    elif _is_sure(pair.a) and _is_sure(pair.b):
        ledger.differ(pair.place, "biases", one, other, "missing")
    else:
        ledger.skip("the biases, which a config alone does not settle", pair.place)


def _biases(ffn: LayerFfn) -> list[str]:
    """The bias of a fused matrix serves gate and up."""
    if ffn.fused and "up" in ffn.biases and "gate" not in ffn.biases:
        return ["gate", *ffn.biases]
    return list(ffn.biases)


def _compare_routing(
    place: Place, a: Mixture, b: Mixture, configs_agree: bool, is_one_type: bool, ledger: Ledger
) -> None:
    """What keys leave open is assumed. Within one model type it is assumed alike, so a difference is a real one."""
    one, other = a.routing.simplified(), b.routing.simplified()
    is_comparable = one == other or is_one_type or (a.basis in SURE and b.basis in SURE)
    if is_comparable and one.is_known and other.is_known:
        if one != other:
            ledger.differ(place, "routing", *_told_apart(one, other))
        elif a.has_unread_steps and b.has_unread_steps and not configs_agree:
            ledger.skip("the routing rule, whose code is not followed and may read a key that differs", place)
        else:
            _compare_router_constants(place, a, b, ledger)
    elif one.top_k and other.top_k and one.top_k != other.top_k:
        ledger.differ(place, "routing", f"top {one.top_k}", f"top {other.top_k}")
    elif not configs_agree or one != other:
        ledger.skip("the routing rule, which is not known on both sides", place)
    if a.output_scale != b.output_scale:
        ledger.differ(place, "output scale", f"{a.output_scale:g}", f"{b.output_scale:g}")


def _compare_router_constants(place: Place, a: Mixture, b: Mixture, ledger: Ledger) -> None:
    """Those of a network, which are no part of the rule."""
    has_a_norm = not set(a.routing.network).isdisjoint(NORM_STEPS)
    if has_a_norm and not math.isclose(a.norm_eps, b.norm_eps, rel_tol=1e-6):
        ledger.differ(place, "router's epsilon", f"{a.norm_eps:g}", f"{b.norm_eps:g}")
    if a.bounds != b.bounds:
        ledger.differ(place, "router's clamps", str(a.bounds or "none"), str(b.bounds or "none"))


def _told_apart(a: Routing, b: Routing) -> tuple[str, str]:
    """Rules can differ in a setting that their text leaves out."""
    if a.text != b.text:
        return a.text, b.text
    names = [name for name in a.__struct_fields__ if getattr(a, name) != getattr(b, name)]
    one, other = (", ".join(f"{name} {getattr(rule, name)}" for name in names) for rule in (a, b))
    return one, other


def hides_extras(pair: Counterparts, a: Checkpoint, b: Checkpoint) -> bool:
    """Whether a side is in GGUF and its code is unknown. The converter moves extras into metadata or the matrices."""
    sides = (a, pair.a), (b, pair.b)
    return any(checkpoint.format == "gguf" and ffn.form.name == "unknown" for checkpoint, ffn in sides)


def _compare_extras(pair: Counterparts, may_be_hidden: bool, ledger: Ledger) -> None:
    """A constant that only one side's catalog entry gives is no difference."""
    a, b = ([extra for extra in ffn.extras if not extra.is_of_storage] for ffn in (pair.a, pair.b))
    alike = [extra.kind for extra in a] == [extra.kind for extra in b] and all(
        one.values[name] == other.values[name]
        for one, other in zip(a, b, strict=True)
        for name in one.values.keys() & other.values.keys()
    )
    if not alike and may_be_hidden:
        ledger.skip(f"the extras, which the conversion to GGUF may have moved ({_extras_text(a or b)})", pair.place)
    elif not alike:
        ledger.differ(pair.place, "extras", _extras_text(a), _extras_text(b))


def _extras_text(extras: list[Extra]) -> str:
    texts = (f"{extra.text}, eps {extra.values['eps']}" if extra.values.get("eps") else extra.text for extra in extras)
    return "; ".join(texts) or "none"


def _compare_experts(pair: Counterparts, a: Inspection, b: Inspection, ledger: Ledger) -> None:
    """Experts that lack some of their tensors, and those whose numbers only one side has."""
    sides = (("A", a, pair.members_a, pair.members_b), ("B", b, pair.members_b, pair.members_a))
    for name, inspection, own, other in sides:
        absent = tuple(number for number in other if number is not None and number not in own)
        broken = tuple(number for number, is_whole in own.items() if number is not None and not is_whole)
        for experts, detail in ((absent, f"not in {name}"), (broken, f"incomplete in {name}")):
            if experts and inspection.checkpoint.partial:
                ledger.skip(f"experts that lie outside the shard given as {name}", pair.place)
            elif experts:
                ledger.changes.append(Change(pair.place, "all", "missing", detail=detail, experts=experts))


def _storage(a: LayerFfn, b: LayerFfn) -> Iterator[tuple[str, str, str]]:
    yield "stored as", _formats(a), _formats(b)
    if a.form.gated and b.form.gated:
        yield "gate and up", _fusion(a), _fusion(b)
    if a.experts and b.experts and bool(a.mixture) == bool(b.mixture):  # an upcycled FFN has no layout of experts
        yield "expert layout", _stacking(a), _stacking(b)
    yield "orientation", _orientation(a), _orientation(b)
    one, other = (_extras_text([extra for extra in ffn.extras if extra.is_of_storage]) for ffn in (a, b))
    yield "stored with", one, other


def _formats(ffn: LayerFfn) -> str:
    return " + ".join(dict.fromkeys(storage_of(weight) for p in ffn.projections.values() for weight in p.matrices))


def _fusion(ffn: LayerFfn) -> str:
    return f"fused ({ffn.fused})" if ffn.fused else "separate"


def _stacking(ffn: LayerFfn) -> str:
    return "a tensor each" if ffn.down.weight.per_expert else "stacked"


def _orientation(ffn: LayerFfn) -> str:
    if ffn.up.transposed == ffn.down.transposed:
        return "[in, out]" if ffn.up.transposed else "[out, in]"
    return f"{'up' if ffn.up.transposed else 'down'} [in, out]"


def _report_lone(ffns: list[LayerFfn], name: str, lacking: Inspection, pairing: Pairing, ledger: Ledger) -> None:
    """FFNs that one side has. The other's silence means something only if it would have shown them."""
    packed = next((weight for weight in lacking.unrecognised if weight.has_unknown_packing), None)
    words_of_remains = {word for weight in lacking.unrecognised for word in weight.name.split(".")}
    declares_for_sure = all(_is_sure_by_config(ffn) for ffn in lacking.ffns if not ffn.blocks and not ffn.mtp)
    for ffn in ffns:
        place = place_of(ffn)
        both_have_tensors = lacking.checkpoint.weights and ffn.is_stored
        is_declared_for_sure = declares_for_sure and _is_sure(ffn) and ffn.stack in pairing.stacks and not ffn.mtp
        if lacking.checkpoint.partial:
            ledger.skip(f"FFNs that lie outside the shard given as {name}", place)
        elif packed:
            ledger.skip(f"FFNs that were not found in {name}, where {packed.name} {packed.fault}", place)
        elif not (both_have_tensors or is_declared_for_sure):
            ledger.skip(f"FFNs that were not found in {name}, which a config alone does not settle", place)
        elif str(place.layer) in words_of_remains:
            ledger.changes.append(Change(place, "all", "missing", detail=f"incomplete or unrecognised in {name}"))
        else:
            ledger.changes.append(Change(place, "all", "missing", detail=f"not in {name}"))


def _is_sure(ffn: LayerFfn) -> bool:
    """Tensors leave no doubt about what there is. A config does, unless the catalog knows how to read it."""
    return ffn.is_stored or (ffn.is_placed and _is_sure_by_config(ffn))


def _is_sure_by_config(ffn: Description) -> bool:
    return ffn.basis in SURE and not ffn.doubts


def misturned(pair: Counterparts, part: str) -> str | None:
    """Which side stores a matrix the other way round from both its own model's code and the other side.

    Shapes give such a matrix away, so it is read correctly here, but no loader would do so.
    """
    role = "down" if part == "down" else "up"
    if pair.a.projections[role].transposed == pair.b.projections[role].transposed:
        return None
    for name, ffn in (("B", pair.b), ("A", pair.a)):
        if ffn.is_loaded_transposed(role) not in (None, ffn.projections[role].transposed):
            return name
    return None


def mixture_place(pair: Counterparts) -> Place:
    return replace(pair.place, role="mixture")
