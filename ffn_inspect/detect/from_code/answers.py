"""Put what the code says in the place of what the catalog and the usual keys would."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec.structs import replace

from ffn_inspect.detect.architecture import Architecture, Known
from ffn_inspect.detect.catalog import Setting, Site
from ffn_inspect.detect.config import (
    Config,
    Scope,
    all_scopes,
    scope_for,
)
from ffn_inspect.detect.decide_form import form_fields
from ffn_inspect.detect.evidence import Decision
from ffn_inspect.detect.from_code.found import Code, CodeFfn, Shape
from ffn_inspect.detect.layer_ffn import Extra, LayerFfn
from ffn_inspect.detect.names import (
    matrix_names,
    outer_paths,
    pattern_of,
    serves_something_else,
    sounds_like_ffn,
)
from ffn_inspect.detect.roles import role_of
from ffn_inspect.forms import LEARNED_ACTIVATIONS, Form
from ffn_inspect.groups import by_key

_SIDES: tuple[Literal["up", "down"], ...] = ("up", "down")
_OUTPUTS = {"gate": "g", "up": "u", "down": "output"}  # what a formula calls that of each projection
_LAYER = re.compile(r".*\.\d+\.")


def with_sites_from_code(architecture: Architecture, code: Code) -> Architecture:
    """So that the tensors are found by the names that the code gives them."""
    known = [
        Known(_site(architecture.config, ffn, shape), "the model's code", shape.built_at, overridden=True)
        for (ffn, shape), *_ in by_key(built_ffns(code), lambda pair: _kind_of(*pair)).values()
    ]
    # Mixers and gated attention chain matrices too, so where channels are mixed, the name has to speak for an FFN.
    followed = {ffn.path for ffn in code.ffns.values() if ffn.shape}
    unread = (ffn for ffn in code.ffns.values() if ffn.path not in followed)
    outlined = tuple((f.path, f.names) for f in unread if f.is_channelwise or sounds_like_ffn(pattern_of(f.path)))
    return replace(
        architecture,
        from_code=tuple(known),
        outlined=outlined,
        other_matrices=frozenset(map(pattern_of, code.gaps)),
        feeders=frozenset(f"{f.path}.{name}" for f in code.ffns.values() if not f.is_routed for name in f.feeders),
        uses_peft=code.uses_peft,
    )


def _kind_of(ffn: CodeFfn, shape: Shape) -> tuple[object, ...]:
    return pattern_of(ffn.path), ffn.names, shape.fused, shape.transposed


def built_ffns(code: Code) -> Iterator[tuple[CodeFfn, Shape]]:
    """Adapters, squeeze-and-excite blocks and small heads are built like FFNs too, but do not widen."""
    for ffn in code.ffns.values():
        pattern, shape, form = pattern_of(ffn.path), ffn.shape, ffn.decision.value
        if shape is None:
            continue
        # BERT's descendants may keep the FFN of a cross-attention layer in the module of that attention.
        is_elsewhere = serves_something_else(pattern) and not pattern.endswith((".mlp", ".ffn"))
        widens = shape.width.value > shape.hidden_size.value and not (is_elsewhere or ffn.has_side_step)
        is_named_so = sounds_like_ffn(pattern) and ("adapter" not in pattern or ffn.is_routed)
        is_linear = form == Form(False, "linear")  # as a low-rank pair of matrices is
        if (widens and is_named_so) or (not is_linear and (widens or is_named_so)):
            yield ffn, shape


def _site(config: Config, ffn: CodeFfn, shape: Shape) -> Site:
    return Site(
        at=pattern_of(ffn.path),
        scope=_scope(config, ffn, shape),
        gate=ffn.names.gate,
        up=ffn.names.up,
        down=ffn.names.down,
        fused=shape.fused,
        transposed=tuple(side for side, is_turned in zip(_SIDES, shape.transposed, strict=True) if is_turned),
        end_to_end=shape.is_end_to_end,
        activation=Setting(default=ffn.decision.value.activation),
        norm=ffn.norm,
    )


def _scope(config: Config, ffn: CodeFfn, shape: Shape) -> Scope:
    """That of the key which gives its hidden size, if one does."""
    for key in shape.hidden_size.keys:
        scope = tuple(key.split(".")[:-1])
        if scope in all_scopes(config):
            return scope
    return scope_for(config, ffn.path, shape.hidden_size.value, shape.width.value)


def with_forms_from_code(ffns: Sequence[LayerFfn], code: Code) -> list[LayerFfn]:
    """Without those that only look like FFNs in their shapes."""
    code = with_open_roles_doubted(code, (ffn.path for ffn in ffns if ffn.role == "routed_experts"))
    named = [(ffn, _stored_names(ffn)) for ffn in ffns]
    downs = ((ffn, names["down"]) for ffn, names in named if not _is_backwards(names, code))
    # Embeddings or tables in the module of an FFN that was followed can chain up like a second one.
    followed = {ffn.path for ffn, names in named if ffn.module and names["down"] in code.ffns}
    downs = ((ffn, down) for ffn, down in downs if down in code.ffns or ffn.path not in followed)
    # A router's matrix and that of its noise have the shapes of an FFN's.
    routers = {f"{each.path}.{name}" for each in code.routers.values() for name in each.roles}
    downs = ((ffn, down) for ffn, down in downs if down in code.ffns or not _holds_any(ffn, routers))
    kept = [_with_form(ffn, code.ffns.get(down)) for ffn, down in downs if down not in code.not_downs]
    shared = {ffn.path for ffn in code.ffns.values() if ffn.is_shared}
    return [replace(ffn, role="shared_experts") if ffn.role == "dense" and ffn.path in shared else ffn for ffn in kept]


def _holds_any(ffn: LayerFfn, weight_names: set[str]) -> bool:
    return any(projection.weight.name in weight_names for projection in ffn.projections.values())


def _stored_names(ffn: LayerFfn) -> dict[str, str]:
    """Those of its matrices, by their roles."""
    return dict(zip(ffn.projections, matrix_names([p.weight.name for p in ffn.projections.values()]), strict=True))


def _is_backwards(names: dict[str, str], code: Code) -> bool:
    """An adapter's `down` comes before its `up`, and the two look like the transposed matrices of an FFN."""
    read = code.ffns.get(names["up"])
    if read is None or read.shape is None:
        return False
    return f"{read.path}.{read.names.up}" == names["down"]


def with_open_roles_doubted(code: Code, experts: Iterable[str]) -> Code:
    """In a layer with routed experts, whose paths these are, only the code can tell dense from shared."""
    layers = {layer[0] for layer in map(_LAYER.match, experts) if layer} if code.ffns else set()

    def checked(ffn: CodeFfn) -> CodeFfn:
        if ffn.is_routed or ffn.is_shared or not ffn.shape or layers.isdisjoint(outer_paths(ffn.down)):
            return ffn
        if ffn.joining and role_of(f"{ffn.path}.{ffn.names.up}", None) == "dense":
            return ffn
        return ffn.doubted(("the code does not show whether it is a dense FFN or a shared expert",))

    return replace(code, ffns={down: checked(ffn) for down, ffn in code.ffns.items()}) if layers else code


def _with_form(ffn: LayerFfn, read: CodeFfn | None) -> LayerFfn:
    if read is None:
        return ffn
    doubts = read.decision.doubts
    if read.shape and _is_as_built(ffn, read, read.shape):
        shapes = (evidence for evidence in ffn.evidence if evidence.kind == "shapes")
        return replace(
            ffn,
            **form_fields(read.decision),
            evidence=(*shapes, *read.decision.evidence),
            extras=(*ffn.extras, *extras_of(read)),
            fused=read.shape.fused,
        )
    if read.has_odd_structure:
        return replace(ffn, **form_fields(read.decision), evidence=())
    if read.has_odd_form and ffn.form.activation not in LEARNED_ACTIVATIONS:
        return replace(ffn, **form_fields(Decision(Form(ffn.has_gate, None), doubts=doubts)))
    if read.shape:
        doubts = (f"the tensors are not as {read.shape.built_at} builds them",)
    return replace(ffn, doubts=(*doubts, *ffn.doubts), basis="unknown" if ffn.basis == "unknown" else "inferred")


def _is_as_built(ffn: LayerFfn, read: CodeFfn, shape: Shape) -> bool:
    """Sizes may differ, which is for `check` to report."""
    stored = [_stored_names(ffn).get(role) for role in ("gate", "up")]
    built = [name and f"{read.path}.{name}" for name in (read.names.gate, read.names.up)]
    is_quantized = ffn.down.weight.layout is not None  # quantizers turn GPT-2's matrices round
    is_oriented = is_quantized or (ffn.up.transposed, ffn.down.transposed) == shape.transposed
    return stored == built and is_oriented and bool(ffn.fused) == bool(shape.fused)


def extras_of(read: CodeFfn) -> tuple[Extra, ...]:
    by_role = zip(_OUTPUTS, (*read.factors, read.output_scale), strict=True)
    factors: dict[str, float | str] = {role: factor for role, factor in by_role if factor != 1}
    if not factors:
        return ()
    title = "multiplier" if len(factors) == 1 else "multipliers"
    text = ", ".join(f"{_OUTPUTS[role]} × {factor:g}" for role, factor in factors.items())
    return (Extra("multiplier", f"{title}: {text}", factors),)
