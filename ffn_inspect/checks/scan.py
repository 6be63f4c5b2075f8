"""Stream the FFN weights, and keep what is odd about them, expert by expert."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from ffn_inspect.checkpoint import DTYPE_BITS, Stored, Tensor, Weight
from ffn_inspect.checkpoint.folding import expert_number
from ffn_inspect.checks.places import layers_of
from ffn_inspect.detect.blocks import Inspection
from ffn_inspect.errors import InspectError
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


class Scan(Struct, frozen=True):
    oddities: dict[Kind, dict[str, Oddity]]  # by folded name
    global_scales: dict[str, dict[int | None, float]]  # by the name of the weight, and the expert
    weights: list[Weight]  # those of the layers that were asked for
    unread: set[str]  # cut off, in a damaged file, or of an unknown dtype
    nbytes: int


class _Unit(Struct, frozen=True, gc=False):
    """One tensor, or one expert's slice of it."""

    weight: Weight
    stored: Stored
    role: str  # `matrix`, `codes`, `other`, or that of a companion
    expert: int | None


def scan_weights(
    inspection: Inspection, weights: list[Weight], layers: Sequence[range] | None, progress: Progress
) -> Scan:
    from ffn_inspect.checks.streaming import Range, summarise_ranges

    checkpoint = inspection.checkpoint
    weights = _of_layers(inspection, weights, layers)
    damaged = {problem.file for problem in checkpoint.problems if problem.kind == "inconsistent_header"}
    parts = [part for weight in weights for part in _parts(weight)]
    total, done = sum(stored.nbytes * stored.count for _, stored, _ in parts), 0
    scan = Scan(defaultdict(lambda: defaultdict(Oddity)), defaultdict(dict), weights, set(), 0)
    units: list[_Unit] = []
    spans: list[Range] = []

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress("reading weights", done, total)

    def flush() -> None:
        for unit, span, summary in zip(units, spans, summarise_ranges(checkpoint.source, spans, advance), strict=True):
            _judge(scan, unit, summary, span)
        del units[:], spans[:]

    stacked, matrices = _stacked(inspection), _matrices(inspection)
    for weight, stored, role in parts:
        if role == "values":
            role = "codes" if weight.layout else "matrix" if weight.name in matrices else "other"
        format = _format(weight, stored, role)
        for tensor in checkpoint.tensors(stored):
            if not format or tensor.file in damaged or not checkpoint.store.holds(tensor, tensor.nbytes):
                scan.unread.add(stored.name)
                continue
            for expert, start, stop in _slices(tensor, stored, stacked.get(weight.name), format):
                units.append(_Unit(weight, stored, role, expert))
                spans.append(Range(tensor.file, start, stop, format))
            if len(units) >= _BATCH:
                flush()
    flush()
    progress("reading weights", total, total)
    return Scan(scan.oddities, scan.global_scales, weights, scan.unread, done)


def _of_layers(inspection: Inspection, weights: list[Weight], layers: Sequence[range] | None) -> list[Weight]:
    """Every weight has exactly one layer number, so that ranges which cover the numbers cover the model."""
    if layers is None:
        return weights
    numbers = {w.name: block.layer for ffn in inspection.ffns for block in ffn.blocks for w in block.weights}
    numbers |= {w.name: mixture.layer for mixture in inspection.mixtures for w in mixture.weights.values()}
    for weight in weights:
        numbers.setdefault(weight.name, int((layers_of(weight.name) or ["0"])[0].rpartition(".")[2]))
    chosen = [weight for weight in weights if any(numbers[weight.name] in span for span in layers)]
    if not chosen and not inspection.checkpoint.problems:
        raise InspectError(
            f"{inspection.checkpoint.name} has no FFN in the layers asked for", f"it has {ranges(numbers.values())}"
        )
    return chosen


def _parts(weight: Weight) -> Iterator[tuple[Weight, Stored, str]]:
    """Any value may be right in integer bookkeeping, and in bounds for clipping, which are infinite if unset."""
    if weight.name.endswith(("_min", "_max")):
        return
    for stored, role in ((weight.values, "values"), *zip(weight.companions, weight.roles, strict=True)):
        is_float = stored.dtype.startswith(("F", "BF"))
        if stored.nbytes > 0 and (is_float or role == "scale" or (role == "values" and stored.dtype != "I64")):
            yield weight, stored, role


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
    if summary.nans or summary.infinities:
        if summary.nans:
            note("nan", summary.nans)
        if summary.infinities:
            note("infinity", summary.infinities)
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
