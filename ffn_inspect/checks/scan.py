"""Stream the weights, and keep what is odd about them: in FFNs expert by expert, elsewhere only NaN and infinity."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from ffn_inspect.checkpoint import DTYPE_BITS, Stored, Tensor, Weight
from ffn_inspect.checks.infinities import is_mask_or_bound, may_hold_negative_infinity
from ffn_inspect.checks.places import layers_of
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.errors import InspectError
from ffn_inspect.formats.folding import expert_number
from ffn_inspect.progress import Progress
from ffn_inspect.wording import ranges

if TYPE_CHECKING:
    from ffn_inspect.checks.magnitudes import Format, Summary
    from ffn_inspect.checks.streaming import Range

ABSURD, VANISHING, MOSTLY_ZERO = 3e4, 1e-12, 0.25
_BATCH, _MOST_SLICES = 20_000, 65_536
_SCALES = ("scale", "global_scale", "nested_scale", "input_scale", "smoothing", "codebook", "nested_codebook")

Kind = Literal["nan", "infinity", "zero", "partly_zero", "absurd", "vanishing"]


class Oddity(Struct):
    experts: set[int] = set()
    amount: float = 0  # how many values are not finite; the worst magnitude; or the largest share of zeros


class Scan(Struct):
    oddities: dict[Kind, dict[str, Oddity]]  # by folded name
    global_scales: dict[str, dict[int | None, float]]  # by the name of the weight, and the expert
    weights: list[Weight]  # the FFNs', of the layers that were asked for
    others: list[Weight]  # the rest of those layers
    unread: set[str] = set()  # cut off, in a damaged file, or of an unknown dtype
    unread_others: set[str] = set()
    ffn_tensors: int = 0  # how many were read
    other_tensors: int = 0
    nbytes: int = 0


class _Unit(Struct, frozen=True, gc=False):
    """One tensor, or one expert's slice of it."""

    weight: Weight
    stored: Stored
    role: str  # `matrix`, `codes`, `other`, that of a companion, or `outside` for what belongs to no FFN
    expert: int | None


_Part = tuple[Weight, Stored, str, "Format | None"]
"""A weight, one of its tensors, that one's role, and how to read it if its dtype is known."""


def scan_weights(
    inspection: Inspection, weights: list[Weight], layers: Sequence[range] | None, progress: Progress
) -> Scan:
    from ffn_inspect.checks.streaming import Range, summarise_ranges

    checkpoint = inspection.checkpoint
    names = {weight.name for weight in weights}
    others = [weight for weight in checkpoint.weights if weight.name not in names]
    if layers is not None:
        weights, others = _of_layers(inspection, weights, others, layers)
    damaged = {problem.file for problem in checkpoint.problems if problem.kind == "inconsistent_header"}
    matrices = _matrices(inspection)
    parts = [part for weight in weights for part in _ffn_parts(weight, matrices)]
    parts += [part for weight in others for part in _floating_parts(weight)]
    total = sum(stored.nbytes * stored.count for _, stored, _, _ in parts)
    scan = Scan(defaultdict(lambda: defaultdict(Oddity)), defaultdict(dict), weights, others)
    units: list[_Unit] = []
    spans: list[Range] = []

    def advance(count: int) -> None:
        scan.nbytes += count
        progress("reading weights", scan.nbytes, total)

    def flush() -> None:
        for unit, span, summary in zip(units, spans, summarise_ranges(checkpoint.source, spans, advance), strict=True):
            _judge(scan, unit, summary, span)
        del units[:], spans[:]

    stacked = _stacked(inspection)
    for weight, stored, role, format in parts:
        unread = scan.unread_others if role == "outside" else scan.unread
        for tensor in checkpoint.tensors(stored):
            if not format or tensor.file in damaged or not checkpoint.store.holds(tensor, tensor.nbytes):
                unread.add(stored.name)
                continue
            if role == "outside":
                scan.other_tensors += 1
            else:
                scan.ffn_tensors += 1
            for expert, start, stop in _slices(tensor, stored, stacked.get(weight.name), format):
                units.append(_Unit(weight, stored, role, expert))
                spans.append(Range(tensor.file, start, stop, format))
            if len(units) >= _BATCH:
                flush()
    flush()
    progress("reading weights", total, total)
    return scan


def _of_layers(
    inspection: Inspection, weights: list[Weight], others: list[Weight], layers: Sequence[range]
) -> tuple[list[Weight], list[Weight]]:
    """Every weight has exactly one layer number, so that ranges which cover the numbers cover the model."""
    numbers = {w.name: block.layer for ffn in inspection.ffns for block in ffn.blocks for w in block.weights}
    numbers |= {w.name: mixture.layer for mixture in inspection.mixtures for w in mixture.weights.values()}
    for weight in weights or others:
        numbers.setdefault(weight.name, _number(weight))
    # Embeddings, heads and modules that are numbered beyond the model's layers go with its first layer.
    known = {*numbers.values(), *(layer for stack in inspection.stacks for layer in stack.layers)}
    first = min(numbers.values(), default=0)
    for weight in others:
        number = _number(weight)
        numbers[weight.name] = number if number in known else first
    chosen = {name for name, number in numbers.items() if any(number in span for span in layers)}
    if not chosen and not inspection.checkpoint.problems:
        raise InspectError(
            f"{inspection.checkpoint.name} has none of the layers asked for", f"it has {ranges(numbers.values())}"
        )
    return [w for w in weights if w.name in chosen], [w for w in others if w.name in chosen]


def _number(weight: Weight) -> int:
    layers = layers_of(weight.name)
    return int(layers[0].rpartition(".")[2]) if layers else 0


def _members(weight: Weight) -> Iterator[tuple[Stored, str]]:
    yield weight.values, "codes" if weight.layout else "other"
    yield from zip(weight.companions, weight.roles, strict=True)


def _ffn_parts(weight: Weight, matrices: set[str]) -> Iterator[_Part]:
    """Any value may be right in integer bookkeeping."""
    for stored, role in _members(weight):
        is_values = stored is weight.values
        is_float = stored.dtype.startswith(("F", "BF"))
        if stored.nbytes > 0 and (is_float or role == "scale" or (is_values and stored.dtype != "I64")):
            if is_values and not weight.layout and weight.name in matrices:
                role = "matrix"
            yield weight, stored, role, _format(weight, stored, role)


def _floating_parts(weight: Weight) -> Iterator[_Part]:
    """Integers and 4-bit codes have no NaN or infinity, so they are not read."""
    for stored, role in _members(weight):
        format = _format(weight, stored, role)
        if stored.nbytes > 0 and (format is None or format.is_float):
            yield weight, stored, "outside", format


def _stacked(inspection: Inspection) -> dict[str, int]:
    """How many experts lie along the first axis of each stacked weight."""
    return {
        weight.name: ffn.experts
        for ffn in inspection.ffns
        for block in ffn.blocks
        for projection in block.projections.values()
        for weight in (projection.weight, projection.bias)
        if weight and ffn.experts and not weight.per_expert and (weight is projection.weight or len(weight.shape) > 1)
    }


def _matrices(inspection: Inspection) -> set[str]:
    """The weights that can never rightly be zero. Biases, norms and adapters can."""
    blocks = (block for ffn in inspection.ffns for block in ffn.blocks)
    names = {projection.weight.name for block in blocks for projection in block.projections.values()}
    roles = ("router", "latent_down", "latent_up")
    return names | {m.weights[role].name for m in inspection.mixtures for role in roles if role in m.weights}


def _format(weight: Weight, stored: Stored, role: str) -> "Format | None":
    """Several layouts keep floats in integer tensors, and bitsandbytes may keep codes in float ones."""
    from ffn_inspect.checks.magnitudes import CODES, FORMATS

    layout, dtype = weight.layout or "", stored.dtype
    if role == "scale" and dtype == "U8":
        dtype = {"mxfp4": "F8_E8M0", "mxfp8": "F8_E8M0", "nvfp4": "F8_E4M3"}.get(layout, dtype)
    elif role == "codes" and layout.startswith("bnb"):
        dtype = "U8"
    elif role == "codes" and layout == "mxfp8" and dtype == "U32":
        dtype = "F8_E4M3"
    return FORMATS.get(dtype) or (CODES if dtype in DTYPE_BITS else None)


def _slices(
    tensor: Tensor, stored: Stored, experts: int | None, format: "Format"
) -> Iterator[tuple[int | None, int, int]]:
    is_stack = experts and experts <= _MOST_SLICES and tensor.shape and tensor.shape[0] % experts == 0
    if not experts or not is_stack or tensor.nbytes % (experts * format.size):
        yield expert_number(tensor.name, stored.name), tensor.start, tensor.stop
        return
    size = tensor.nbytes // experts
    yield from ((expert, tensor.start + expert * size, tensor.start + (expert + 1) * size) for expert in range(experts))


def _judge(scan: Scan, unit: _Unit, summary: "Summary", span: "Range") -> None:
    def note(kind: Kind, amount: float) -> None:
        oddity = scan.oddities[kind][unit.stored.name]
        oddity.experts.update(() if unit.expert is None else (unit.expert,))
        if kind in ("nan", "infinity"):
            oddity.amount += amount
        else:
            oddity.amount = (min if kind == "vanishing" else max)(oddity.amount or amount, amount)

    role, peak, nbytes = unit.role, summary.peak, span.stop - span.start
    is_inverse = unit.stored.name.endswith("global_scale")  # compressed-tensors divides by these
    effect = 1 / peak if is_inverse and peak else peak
    is_number = role != "codes" and span.format.is_float
    must_have_values = role in ("matrix", "codes", *_SCALES)
    if role == "outside" or is_mask_or_bound(unit.stored) or summary.nans or summary.infinities:
        if summary.nans:
            note("nan", summary.nans)
        if infinities := _wrong_infinities(unit, summary):
            note("infinity", infinities)
    elif not peak:
        if must_have_values:
            note("zero", 1)
    elif is_number and effect > ABSURD and role != "input_scale":
        note("absurd", peak)
    elif is_number and effect < VANISHING and must_have_values:
        note("vanishing", peak)
    elif role in ("matrix", "codes") and summary.zero_bytes >= MOSTLY_ZERO * nbytes:
        note("partly_zero", summary.zero_bytes / nbytes)
    elif role == "global_scale":
        scan.global_scales[unit.weight.name][unit.expert] = peak


def _wrong_infinities(unit: _Unit, summary: "Summary") -> int:
    if not summary.infinities or is_mask_or_bound(unit.stored):
        return 0
    if unit.role == "outside" and may_hold_negative_infinity(unit.stored):
        return summary.infinities - summary.negative_infinities
    return summary.infinities
