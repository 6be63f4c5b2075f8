"""The differences that config and headers show."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.blocks import Block, Extra, Ffn, Inspection
from ffn_inspect.detect.mixture import Mixture
from ffn_inspect.diff.pairing import Pair, Pairing, Side
from ffn_inspect.diff.results import Change, Difference, Ledger, Place

# Of storage and of the task head.
_BOOKKEEPING_KEYS = {
    *("dtype", "torch_dtype", "quantization", "quantization_config", "transformers_version"),
    *("architectures", "id2label", "label2id", "num_labels", "problem_type", "use_cache"),
}


def storage_of(weight: Weight) -> str:
    """`BF16`, `fp8`, `gptq 4-bit`."""
    if weight.layout in ("packed_int", "gptq", "awq", "mlx_affine"):
        return f"{weight.layout} {weight.bits}-bit"
    return weight.layout or weight.values.dtype


def compare_structure(pairing: Pairing, a: Inspection, b: Inspection, ledger: Ledger) -> None:
    """What is unknown on both sides is still the same, if the configs are."""
    configs_agree = _essentials(a.checkpoint.config) == _essentials(b.checkpoint.config)
    for pair in pairing.pairs:
        _compare_forms(pair, configs_agree, ledger)
        _compare_sizes(pair, ledger)
        if pair.a.mixture and pair.b.mixture:
            is_one_type = a.model_type == b.model_type
            _compare_routing(pair.a.place, pair.a.mixture, pair.b.mixture, configs_agree, is_one_type, ledger)
        if pair.a.block and pair.b.block:
            _compare_extras(pair.a.place, pair.a.block, pair.b.block, ledger)
            _compare_experts(pair, ledger)
            for what, one, other in _storage(pair, pair.a.block, pair.b.block):
                if one != other:
                    ledger.structure.append(Difference(pair.a.place, what, one, other, finding=False))
    for sides, name, lacking in ((pairing.only_a, "B", b), (pairing.only_b, "A", a)):
        for side in sides:
            _report_lone(side, name, lacking, pairing, ledger)


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _essentials(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _BOOKKEEPING_KEYS and not key.startswith("_")
    }


def _compare_forms(pair: Pair, configs_agree: bool, ledger: Ledger) -> None:
    a, b = pair.a.ffn.form, pair.b.ffn.form
    unknown = [name for name, form in (("A", a), ("B", b)) if form.name == "unknown"]
    if not unknown and a != b:
        ledger.differ(pair.a.place, "form", a.spec, b.spec)
    elif {a.gated, b.gated} == {True, False}:
        ledger.differ(pair.a.place, "form", *(("gated", "plain") if a.gated else ("plain", "gated")))
    elif unknown and not configs_agree:
        ledger.skip(f"the form, which is unknown in {' and '.join(unknown)}", pair.a.place)


def _compare_sizes(pair: Pair, ledger: Ledger) -> None:
    a, b = pair.a.ffn, pair.b.ffn
    sizes = {"hidden size": (a.hidden_size, b.hidden_size), "width": (a.intermediate_size, b.intermediate_size)}
    if a.role == "routed_experts":
        sizes["experts"] = a.experts, b.experts
    for what, (one, other) in sizes.items():
        if one is None or other is None:
            ledger.skip(f"the {what}, which a config does not give", pair.a.place)
        elif one != other and (a.blocks or b.blocks) and not (_is_sure(a) and _is_sure(b)):
            ledger.skip(f"the {what}, {one} or {other}, which a config alone does not settle", pair.a.place)
        elif one != other:
            ledger.differ(pair.a.place, what, str(one), str(other), "reshaped")
    if a.biases != b.biases and _biases(pair.a) != _biases(pair.b):
        if _is_sure(a) and _is_sure(b):
            ledger.differ(pair.a.place, "biases", _biases(pair.a), _biases(pair.b), "missing")
        else:
            ledger.skip("the biases, which a config alone does not settle", pair.a.place)


def _biases(side: Side) -> str:
    """The bias of a fused matrix serves gate and up."""
    biases = side.ffn.biases
    return ", ".join(dict.fromkeys(("gate",) * bool(side.ffn.fused and "up" in biases) + biases)) or "none"


def _compare_routing(
    place: Place, a: Mixture, b: Mixture, configs_agree: bool, is_one_type: bool, ledger: Ledger
) -> None:
    """What keys leave open is assumed. Within one model type it is assumed alike, so a difference is a real one."""
    one, other = a.routing.simplified(), b.routing.simplified()
    is_comparable = one == other or is_one_type or a.basis == b.basis == "catalog"
    if is_comparable and one.score and other.score and one.top_k and other.top_k:
        if one != other:
            ledger.differ(place, "routing", *((one.text, other.text) if one.text != other.text else _fields(a, b)))
    elif one.top_k and other.top_k and one.top_k != other.top_k:
        ledger.differ(place, "routing", f"top {one.top_k}", f"top {other.top_k}")
    elif not configs_agree:
        ledger.skip("the routing rule, which is not known on both sides", place)
    if a.output_scale != b.output_scale:
        ledger.differ(place, "output scale", f"{a.output_scale:g}", f"{b.output_scale:g}")


def _fields(a: Mixture, b: Mixture) -> tuple[str, str]:
    """For rules that differ in a setting that their text leaves out."""
    names = [name for name in a.routing.__struct_fields__ if getattr(a.routing, name) != getattr(b.routing, name)]
    one, other = (", ".join(f"{name} {getattr(m.routing, name)}" for name in names) for m in (a, b))
    return one, other


def _compare_extras(place: Place, a: Block, b: Block, ledger: Ledger) -> None:
    """A constant that only one side's catalog entry gives is no difference."""
    alike = [extra.kind for extra in a.extras] == [extra.kind for extra in b.extras] and all(
        one.values[name] == other.values[name]
        for one, other in zip(a.extras, b.extras, strict=True)
        for name in one.values.keys() & other.values.keys()
    )
    if not alike:
        one, other = ("; ".join(map(_extra_text, block.extras)) or "none" for block in (a, b))
        ledger.differ(place, "extras", one, other)


def _extra_text(extra: Extra) -> str:
    return f"{extra.text}, eps {extra.values['eps']}" if "eps" in extra.values else extra.text


def _compare_experts(pair: Pair, ledger: Ledger) -> None:
    """Experts that lack some of their tensors, and those whose numbers only one side has."""
    for name, side, other in (("A", pair.a, pair.b), ("B", pair.b, pair.a)):
        absent = tuple(n for n in other.experts if n is not None and n not in side.experts)
        broken = tuple(n for n, whole in side.experts.items() if n is not None and not whole)
        for experts, detail in ((absent, f"not in {name}"), (broken, f"incomplete in {name}")):
            if experts and side.checkpoint.partial:
                ledger.skip(f"experts that lie outside the shard given as {name}", pair.a.place)
            elif experts:
                ledger.changes.append(Change(pair.a.place, "all", "missing", detail=detail, experts=experts))


def _storage(pair: Pair, a: Block, b: Block) -> Iterator[tuple[str, str, str]]:
    yield "stored as", _formats(a), _formats(b)
    if pair.a.ffn.form.gated and pair.b.ffn.form.gated:
        yield "gate and up", _fusion(pair.a), _fusion(pair.b)
    if pair.a.ffn.experts and pair.b.ffn.experts:
        yield "expert layout", _stacking(a), _stacking(b)
    yield "orientation", _orientation(a), _orientation(b)


def _formats(block: Block) -> str:
    return " + ".join(dict.fromkeys(storage_of(projection.weight) for projection in block.projections.values()))


def _fusion(side: Side) -> str:
    return f"fused ({side.ffn.fused})" if side.ffn.fused else "separate"


def _stacking(block: Block) -> str:
    return "a tensor each" if block.down.weight.per_expert else "stacked"


def _orientation(block: Block) -> str:
    if block.up.transposed == block.down.transposed:
        return "[in, out]" if block.up.transposed else "[out, in]"
    return f"{'up' if block.up.transposed else 'down'} [in, out]"


def _report_lone(side: Side, name: str, other: Inspection, pairing: Pairing, ledger: Ledger) -> None:
    """An FFN that one side has. The other's silence means something only if it would have shown it."""
    lacking = other.checkpoint
    if lacking.partial:
        ledger.skip(f"FFNs that lie outside the shard given as {name}", side.place)
    elif not (lacking.weights and side.block) and not _is_declared_for_sure(side, other, pairing):
        ledger.skip(f"FFNs that were not found in {name}, which a config alone does not settle", side.place)
    else:
        has_remains = any(f".{side.place.layer}." in weight.name for weight in other.unrecognised)
        detail = f"incomplete or unrecognised in {name}" if has_remains else f"not in {name}"
        ledger.changes.append(Change(side.place, "all", "missing", detail=detail))


def _is_declared_for_sure(side: Side, other: Inspection, pairing: Pairing) -> bool:
    declared = [ffn for ffn in (side.ffn, *other.ffns) if not ffn.blocks and not ffn.mtp]
    return side.ffn.stack in pairing.stacks and not side.ffn.mtp and all(map(_is_sure, declared))


def _is_sure(ffn: Ffn) -> bool:
    """Tensors leave no doubt about what there is. A config does, unless the catalog knows how to read it."""
    return bool(ffn.blocks) or (ffn.basis == "catalog" and bool(ffn.layers) and not ffn.doubts)


def misturned(pair: Pair, part: str) -> str | None:
    """Which side stores a matrix the other way round from both its own model's code and the other side.

    Shapes give such a matrix away, so it is read correctly here, but no loader would do so.
    """
    role = "down" if part == "down" else "up"
    blocks = {name: side.block for name, side in (("B", pair.b), ("A", pair.a)) if side.block}
    turned = {name: block.projections[role].transposed for name, block in blocks.items()}
    if len(set(turned.values())) == 1:
        return None
    return next((n for n, block in blocks.items() if block.is_loaded_transposed(role) not in (None, turned[n])), None)


def mixture_place(side: Side) -> Place:
    return replace(side.place, role="mixture")
