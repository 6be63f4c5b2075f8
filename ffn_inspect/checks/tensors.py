"""Rules about FFN tensors as such: empty, unrecognised, wrapped, or of mixed dtypes."""

import re
from collections.abc import Sequence

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checks.findings import Finding, Severity, Skip
from ffn_inspect.checks.places import some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.subject import Subject, lies_in
from ffn_inspect.detect.names import matrix_name, pattern_of
from ffn_inspect.groups import by_key

# What torch.compile, DistributedDataParallel, FSDP, activation checkpointing and PEFT add to the names of a model.
_WRAPPER = re.compile(r"^module\.|^base_model\.model\.|\b(_orig_mod|_(fsdp|checkpoint)_wrapped_module|base_layer)\.")


@rule("FFN210", "error", "ffns")
def empty_tensor(subject: Subject) -> Outcomes:
    """An FFN tensor has no elements, as when a model is saved without gathering its ZeRO-3 or FSDP shards."""
    if weights := subject.empty_weights:
        names, shape = tuple(weight.name for weight in weights), str(list(weights[0].shape))
        hint = "gather the distributed shards, then save again"
        yield Finding(f"{where(names, 3)}: empty, of shape {shape}", hint, None, names, found=shape)


@rule("FFN211", "error", "layers")
def unrecognised_tensors(subject: Subject) -> Outcomes:
    """Matrices are named like part of an FFN but form none: one of their set is missing, their shapes do not chain
    up, or no loader maps their names. It is a warning for a model whose code the catalog has not seen, unless other
    layers show what was meant."""
    strays = {weight.name for weight in subject.stray_weights}
    others = [
        w.name
        for w in subject.inspection.unrecognised
        if w.name not in strays and not lies_in(w.name, subject.obscured)
    ]
    if others:
        yield Skip(f"it is not known what {where(others)} is for", partly=True)
    if not (weights := subject.stray_weights):
        return
    names = tuple(dict.fromkeys(weight.name for weight in weights))
    by_shape = by_key(weights, lambda weight: (pattern_of(weight.name), weight.shape))
    listed = some((f"{where(w.name for w in same)} {list(shape)}" for (_, shape), same in by_shape.items()), 4)
    usual = _usual_matrices(subject, weights)
    message = f"no FFN can be made of {listed}" + (f"; other layers have {usual}" if usual else "")
    is_sure = usual or subject.is_catalogued or not subject.pairs
    hint = "look for a missing, renamed or misshapen matrix"
    yield Finding(message, hint, None, names, expected=usual or None, severity=None if is_sure else "warning")


def _usual_matrices(subject: Subject, strays: Sequence[Weight]) -> str:
    patterns = {pattern_of(weight.name) for weight in strays}
    for ffn in subject.inspection.layer_ffns:
        weights = [projection.weight for projection in ffn.projections.values()]
        if any(pattern_of(weight.name) in patterns for weight in weights):
            return ", ".join(f"{matrix_name(w.name).rpartition('.')[2]} {list(w.shape)}" for w in weights)
    return ""


@rule("FFN212", "warning", "ffns")
def mixed_dtypes(subject: Subject) -> Outcomes:
    """The unquantized matrices of one stack have several dtypes, a sign of a partial cast or merge. T5's float32 `wo`
    is not reported."""
    stacks = {p.weight.name: pair.stack for pair in subject.pairs for p in pair.projections.values()}
    plain = [w for w in subject.ffn_weights if w.name in stacks and w.layout is None and not is_kept_in_float32(w)]
    for weights in by_key(plain, lambda weight: stacks[weight.name]).values():
        by_dtype = by_key(weights, lambda weight: weight.values.dtype)
        usual = max(by_dtype, key=lambda dtype: sum(weight.count for weight in by_dtype[dtype]))
        if names := tuple(weight.name for weight in weights if weight.values.dtype != usual):
            found = some(dtype for dtype in by_dtype if dtype != usual)
            message = f"{where(names, 3)}: {found}, where the other FFN matrices are {usual}"
            yield Finding(message, "cast them to one dtype, unless this is meant", None, names, (), (), usual, found)


@rule("FFN213", "error", "config", "ffns")
def wrapped_names(subject: Subject) -> Outcomes:
    """Tensor names keep a part that a training wrapper added, such as `_orig_mod.` or `base_layer.`. transformers
    finds none of them, and fills the model with random weights. It is a warning for a model whose code the catalog
    has not seen."""
    if found := {weight.name: match[0] for weight in subject.ffn_weights if (match := _WRAPPER.search(weight.name))}:
        parts = some(found.values())
        message = f"{where(found)}: no loader expects the {parts} in these names"
        hint = "unwrap the model, or merge its adapter, and save it again"
        severity: Severity | None = None if subject.is_catalogued else "warning"
        yield Finding(message, hint, None, tuple(found), found=parts, severity=severity)


def is_wrapped(name: str) -> bool:
    return bool(_WRAPPER.search(name))


def is_kept_in_float32(weight: Weight) -> bool:
    """transformers neither casts nor quantizes the down projection of the T5 family."""
    return weight.name.endswith(".wo.weight") and weight.values.dtype == "F32"
