"""Rules that hold a model to what the user expects of it."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from msgspec.structs import asdict, replace

from ffn_inspect.checks.context import Context
from ffn_inspect.checks.expectations import Expectations, PinnedFfn, expectations_of
from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.places import lies_in, some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.detect.inspection import Ffn
from ffn_inspect.detect.parallel import USUAL_SIZES, scale_spans, splits_evenly
from ffn_inspect.groups import by_key

_PIN_AGAIN = "if the change is meant, write the file again with --write-expect"


def _places(*ffns: Ffn | PinnedFfn) -> tuple[str, ...]:
    places = []
    for ffn in ffns:
        places += [f"{ffn.stack}.{layer}.{ffn.module}".rstrip(".") for layer in ffn.layers] or [ffn.stack]
    return tuple(places)


def _believable(context: Context) -> list[Ffn]:
    ffns = context.inspection.ffns
    return [ffn for ffn in ffns if not all(lies_in(f"{place}.", context.gaps.obscured) for place in _places(ffn))]


@rule("FFN601", "error", "expect_form")
def unexpected_form(context: Context) -> Outcomes:
    """With `--expect-form`: an FFN of the text model has none of the given forms, or a given form is found nowhere.
    A form that cannot be told is no pass, and gives exit code 2."""
    ffns, specs = _believable(context), context.options.specs
    expected = " or ".join(spec.text for spec in specs)
    held = [ffn for ffn in ffns if ffn.tower == "text"] or ffns
    others = [ffn for ffn in ffns if not any(spec.matches(ffn.form) for spec in specs)]
    unknown = [ffn for ffn in others if ffn in held and ffn.form.name == "unknown"]
    wrong = [ffn for ffn in others if ffn in held and ffn.form.name != "unknown"]
    hint = "`ffn-inspect show` gives the evidence"
    for found, alike in by_key(wrong, lambda ffn: ffn.form.spec).items():
        places = _places(*alike)
        keys = tuple({ffn.activation_key: None for ffn in alike if ffn.activation_key})
        message = f"{where(places)} is {found}, not {expected}"
        yield Finding(message, hint, tensors=places, keys=keys, expected=expected, found=found)
    if unknown or not ffns:
        why = f": {unknown[0].doubts[0]}" if unknown and unknown[0].doubts else ""
        place = where(_places(*unknown))
        yield Skip(f"the form of {place} is unknown{why}" if ffns else "no FFN was found", decisive=True)
    elif not wrong and (absent := [spec.text for spec in specs if not any(spec.matches(ffn.form) for ffn in ffns)]):
        found = some(ffn.form.spec for ffn in ffns)
        yield Finding(f"no FFN is {some(absent)}; there is {found}", hint, expected=some(absent), found=found)
    if towers := [ffn.tower for ffn in others if ffn not in held]:
        yield Skip(f"only the text model was held to the form, not the {some(towers)} tower", partly=True)


@rule("FFN602", "error", "expect")
def drift(context: Context) -> Outcomes:
    """With `--expect`: a form, a size or a count differs from the expectation file."""
    if not (expected := context.options.expectations):
        return
    if context.gaps.lost_layers or context.gaps.has_unknown_losses or not context.checkpoint.weights:
        yield Skip("not all of the model's tensors could be read", decisive=True)
        return
    found = expectations_of(context.inspection)
    if any(weight.layout for weight in context.checkpoint.weights):
        found = replace(found, ffns=tuple(_before_quantizing(ffn, expected) for ffn in found.ffns))
    changes = list(_changes(expected, found))
    if changes:
        lines = [f"{what}: expected {before}, found {after}" for what, before, after, _ in changes]
        places = tuple(dict.fromkeys(place for *_, places in changes for place in places))
        _, before, after, _ = changes[0]
        yield Finding(some(lines, 12, "; "), _PIN_AGAIN, tensors=places, expected=before, found=after)


def _before_quantizing(ffn: PinnedFfn, expected: Expectations) -> PinnedFfn:
    """Quantizers save routed experts under names of their own, and with gate and up apart. That is no drift."""
    if ffn.role != "routed_experts":
        return ffn
    peers = [old for old in expected.ffns if (old.stack, old.role) == (ffn.stack, ffn.role)]
    pinned = [old for old in peers if set(ffn.layers) <= set(old.layers)]
    if len(pinned) != 1:
        return ffn
    return replace(ffn, module=pinned[0].module, fused=ffn.fused or pinned[0].fused)


def _changes(expected: Expectations, found: Expectations) -> Iterator[tuple[str, str, str, list[str]]]:
    if expected.model_type not in (None, found.model_type):
        yield "model_type", _shown(expected.model_type), _shown(found.model_type), []
    before, after = (
        by_key(((place, ffn) for ffn in side.ffns for place in _places(ffn)), lambda item: (item[0], item[1].role))
        for side in (expected, found)
    )
    changes: list[tuple[tuple[str, str, str], str]] = []
    for key in before | after:
        old, new = ([replace(ffn, layers=()) for _, ffn in side.get(key, ())] for side in (before, after))
        if len(old) != len(new):
            changes.append((("", _described(old), _described(new)), key[0]))
            continue
        for first, second in zip(old, new, strict=True):
            fields = zip(asdict(first).items(), asdict(second).values(), strict=True)
            changes += [((name, _shown(was), _shown(now)), key[0]) for (name, was), now in fields if was != now]
    for (field, was, now), alike in by_key(changes, lambda change: change[0]).items():
        places = [place for _, place in alike]
        yield f"{where(places)} {field}".rstrip(), was, now, places
    for (name, count), actual in zip(asdict(expected.params).items(), asdict(found.params).values(), strict=True):
        if count not in (None, actual):
            yield f"params.{name}", _shown(count), _shown(actual), []


def _described(ffns: list[PinnedFfn]) -> str:
    return " and ".join(f"{ffn.form} of width {ffn.intermediate_size}" for ffn in ffns) or "no FFN"


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        value = ", ".join(value) or None
    if type(value) is int:
        return f"{value:,}"
    return "none" if value is None else str(value)


@rule("FFN603", "error", "tp")
def uneven_split(context: Context) -> Outcomes:
    """With `--tp N`: an FFN's intermediate size does not divide over N devices in whole quantization blocks. Some
    engines pad it, and expert parallelism avoids the need. It is a warning in vision and audio towers, which are often
    copied to each device instead of split."""
    ffns = [ffn for ffn in _believable(context) if ffn.intermediate_size]
    if not ffns or len(ffns) < len(_believable(context)):
        yield Skip("the width of an FFN is not known" if context.inspection.ffns else "no FFN was found", decisive=True)
    by_tower = by_key(ffns, lambda ffn: ffn.tower == "text")
    for devices, (is_text, towers) in product(context.options.tp, by_tower.items()):
        uneven = [ffn for ffn in towers if not splits_evenly(ffn, devices)]
        if not uneven:
            continue
        by_reason = by_key(uneven, partial(_why_uneven, devices=devices))
        parts = (f"{where(_places(*alike))}: {why}" for why, alike in by_reason.items())
        working = [str(size) for size in USUAL_SIZES if all(splits_evenly(ffn, size) for ffn in towers)]
        hint = f"these sizes work: {', '.join(working)}; some engines pad, or can split by expert"
        is_main = is_text or len(by_tower) == 1
        yield Finding(
            some(parts, between="; "), hint, tensors=_places(*uneven), severity=None if is_main else "warning"
        )


def _why_uneven(ffn: Ffn, devices: int) -> str:
    share, rest = divmod(ffn.intermediate_size or 0, devices)
    if rest:
        return f"width {ffn.intermediate_size} does not divide over {devices} devices"
    span = max(span for span in scale_spans(ffn) if share % span)
    return f"width {ffn.intermediate_size} over {devices} devices is {share}, not a multiple of the scale block, {span}"
