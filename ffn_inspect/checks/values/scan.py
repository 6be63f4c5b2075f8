"""Stream the weights, and keep what is odd about them: in FFNs expert by expert, elsewhere only NaN and infinity."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from ffn_inspect.checkpoint import DTYPE_BITS, Stored, Tensor, Weight
from ffn_inspect.checks.places import layers_of
from ffn_inspect.checks.settings import OPEN_END
from ffn_inspect.checks.values.infinities import is_mask_or_bound, may_hold_negative_infinity
from ffn_inspect.checks.values.magnitudes import CODES, Format, Summary, format_of
from ffn_inspect.checks.values.streaming import Range, summarise_in_memory, summarise_ranges
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.errors import InspectError
from ffn_inspect.formats.folding import expert_number
from ffn_inspect.formats.gguf.types import QUANTIZED
from ffn_inspect.layouts import held_dtype
from ffn_inspect.progress import Progress
from ffn_inspect.wording import ranges

ABSURD, VANISHING, MOSTLY_ZERO = 3e4, 1e-12, 0.25
_BATCH, _MOST_SLICES = 20_000, 65_536
_MIXTURE_MATRICES = ("router", "latent_down", "latent_up")
_SCALES = ("scale", "global_scale", "nested_scale", "input_scale", "smoothing", "codebook", "nested_codebook")

Kind = Literal["nan", "infinity", "zero", "partly_zero", "absurd", "vanishing", "nonzero_bias"]


class Oddity(Struct):
    experts: set[int] = set()
    amounts: list[float] = []  # of each tensor or slice: a count of values, a magnitude, or a share of zeros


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


class _Part(Struct, frozen=True, gc=False):
    """The values of a weight, or one of its companions."""

    weight: Weight
    stored: Stored
    role: str  # `matrix`, `codes`, `zero_bias`, `other`, that of a companion, or `outside` for what is in no FFN
    format: Format | None  # if its dtype is known


def scan_weights(inspection: Inspection, layers: Sequence[range] | None, progress: Progress) -> Scan:
    checkpoint, weights = inspection.checkpoint, inspection.ffn_weights
    names = {weight.name for weight in weights}
    others = [weight for weight in checkpoint.weights if weight.name not in names]
    if layers is not None:
        weights, others = _of_layers(inspection, weights, others, layers)
    damaged = {problem.file for problem in checkpoint.problems if problem.kind == "inconsistent_header"}
    roles, stacked = _roles(inspection), _stacked(inspection)
    parts = [part for weight in weights for part in _ffn_parts(weight, roles.get(weight.name, "other"))]
    parts += [part for weight in others for part in _floating_parts(weight)]
    total = sum(part.stored.nbytes * part.stored.count for part in parts)
    scan = Scan(defaultdict(lambda: defaultdict(Oddity)), defaultdict(dict), weights, others)
    batch: list[tuple[_Part, int | None, Range]] = []

    def advance(count: int) -> None:
        scan.nbytes += count
        progress("reading weights", scan.nbytes, total)

    def flush() -> None:
        summaries = summarise_ranges(checkpoint.source, [span for _, _, span in batch], advance)
        for (part, expert, span), summary in zip(batch, summaries, strict=True):
            _judge(scan, part, expert, summary, nbytes=span.stop - span.start)
        batch.clear()

    for part in parts:
        unread = scan.unread_others if part.role == "outside" else scan.unread
        for tensor in checkpoint.tensors(part.stored):
            if not part.format or tensor.file in damaged or not checkpoint.store.holds(tensor, tensor.nbytes):
                unread.add(part.stored.name)
                continue
            if part.role == "outside":
                scan.other_tensors += 1
            else:
                scan.ffn_tensors += 1
            slices = _slices(tensor, part.stored, stacked.get(part.weight.name), part.format)
            if checkpoint.store.is_strided(tensor):
                _judge_strided(scan, part, slices, memoryview(checkpoint.read(tensor)))
                advance(tensor.nbytes)
                continue
            for expert, piece in slices:
                batch.append((part, expert, Range(piece.file, piece.start, piece.stop, part.format)))
            if len(batch) >= _BATCH:
                flush()
    flush()
    progress("reading weights", total, total)
    return scan


def _of_layers(
    inspection: Inspection, weights: list[Weight], others: list[Weight], layers: Sequence[range]
) -> tuple[list[Weight], list[Weight]]:
    """Every weight has exactly one layer number, so that ranges which cover the numbers cover the model."""
    numbers = {weight.name: ffn.layer for ffn in inspection.layer_ffns for weight in ffn.inner_weights}
    for weight in weights or others:
        numbers.setdefault(weight.name, _number(weight))
    # Embeddings, heads and modules that are numbered beyond the model's layers go with its first layer.
    known = {*numbers.values(), *(layer for stack in inspection.stacks for layer in stack.layers)}
    first = min(numbers.values(), default=0)
    for weight in others:
        number = _number(weight)
        numbers[weight.name] = number if number in known else first
    chosen = {name for name, number in numbers.items() if any(number in span for span in layers)}
    # A job of a CI matrix that asks for a share, or for whatever follows, may rightly be left with nothing.
    is_open = any(span.stop == OPEN_END for span in layers)
    if not (chosen or is_open or inspection.checkpoint.problems):
        raise InspectError(
            f"{inspection.checkpoint.name} has none of the layers asked for", f"it has {ranges(numbers.values())}"
        )
    return [w for w in weights if w.name in chosen], [w for w in others if w.name in chosen]


def _number(weight: Weight) -> int:
    layers = layers_of(weight.name)
    return int(layers[0].rpartition(".")[2]) if layers else 0


def _members(weight: Weight, role: str) -> Iterator[_Part]:
    yield _Part(weight, weight.values, "codes" if weight.layout else role, _format(weight, weight.values, "values"))
    for stored, own_role in zip(weight.companions, weight.roles, strict=True):
        yield _Part(weight, stored, own_role, _format(weight, stored, own_role))


def _format(weight: Weight, stored: Stored, role: str) -> Format | None:
    dtype = held_dtype(weight, role, stored.dtype)
    return format_of(dtype) if dtype in DTYPE_BITS or dtype in QUANTIZED else None


def _ffn_parts(weight: Weight, role: str) -> Iterator[_Part]:
    """Any value may be right in integer bookkeeping."""
    for part in _members(weight, role):
        is_values = part.stored is weight.values and part.stored.dtype != "I64"
        if part.stored.nbytes > 0 and (is_values or part.role == "scale" or part.stored.dtype.startswith(("F", "BF"))):
            yield part


def _floating_parts(weight: Weight) -> Iterator[_Part]:
    """Integers and 4-bit codes have no NaN or infinity, so they are not read."""
    for part in _members(weight, "outside"):
        if part.stored.nbytes > 0 and part.format is not CODES:
            yield _Part(weight, part.stored, "outside", part.format)


def _stacked(inspection: Inspection) -> dict[str, int]:
    """How many experts lie along the first axis of each stacked weight."""
    return {
        weight.name: ffn.experts
        for ffn in inspection.layer_ffns
        for projection in ffn.projections.values()
        for weight in (projection.weight, projection.bias)
        if weight and ffn.experts and not weight.per_expert and len(weight.shape) > 1
    }


def _roles(inspection: Inspection) -> dict[str, str]:
    """A `matrix` can never rightly be zero, unlike a bias, a norm or an adapter. A `zero_bias` must be."""
    roles: dict[str, str] = {}
    for ffn in inspection.layer_ffns:
        roles |= {weight.name: "matrix" for projection in ffn.projections.values() for weight in projection.matrices}
        roles |= {bias.name: "zero_bias" for bias in ffn.zero_biases}
        if ffn.mixture:
            roles |= {w.name: "matrix" for role, w in ffn.mixture.weights.items() if role in _MIXTURE_MATRICES}
    return roles


def _slices(tensor: Tensor, stored: Stored, experts: int | None, format: Format) -> list[tuple[int | None, Tensor]]:
    is_stack = experts and experts <= _MOST_SLICES and tensor.shape and tensor.shape[0] % experts == 0
    if not experts or not is_stack or tensor.nbytes % (experts * format.size):
        return [(expert_number(tensor.name, stored.name), tensor)]
    return [(expert, tensor.of_expert(expert, experts)) for expert in range(experts)]


def _judge_strided(scan: Scan, part: _Part, slices: list[tuple[int | None, Tensor]], content: memoryview) -> None:
    """Its slices are no ranges of the file, so they are cut from the whole tensor."""
    assert part.format
    for number, (expert, piece) in enumerate(slices):
        own = content[number * piece.nbytes : (number + 1) * piece.nbytes]
        _judge(scan, part, expert, summarise_in_memory(own, part.format), nbytes=piece.nbytes)


def _judge(scan: Scan, part: _Part, expert: int | None, summary: Summary, nbytes: int) -> None:
    def note(kind: Kind, amount: float) -> None:
        oddity = scan.oddities[kind][part.stored.name]
        oddity.amounts.append(amount)
        if expert is not None:
            oddity.experts.add(expert)

    role, peak = part.role, summary.peak
    is_inverse = role in part.weight.divisors or part.stored.name.endswith("input_global_scale")
    effect = 1 / peak if is_inverse and peak else peak
    is_number = role != "codes" and part.format is not CODES
    must_have_values = role in ("matrix", "codes", *_SCALES)
    if role == "outside" or is_mask_or_bound(part.stored) or summary.nans or summary.infinities:
        if summary.nans:
            note("nan", summary.nans)
        if infinities := _wrong_infinities(part, summary):
            note("infinity", infinities)
    elif not peak:
        if must_have_values:
            note("zero", 1)
    elif role == "zero_bias":
        note("nonzero_bias", peak)
    elif is_number and effect > ABSURD and role != "input_scale":
        note("absurd", peak)
    elif is_number and effect < VANISHING and must_have_values:
        note("vanishing", peak)
    elif role in ("matrix", "codes") and summary.zero_bytes >= MOSTLY_ZERO * nbytes:
        note("partly_zero", summary.zero_bytes / nbytes)
    elif role == "global_scale":
        scan.global_scales[part.weight.name][expert] = peak


def _wrong_infinities(part: _Part, summary: Summary) -> int:
    if not summary.infinities or is_mask_or_bound(part.stored):
        return 0
    if part.role == "outside" and may_hold_negative_infinity(part.stored):
        return summary.infinities - summary.negative_infinities
    return summary.infinities
