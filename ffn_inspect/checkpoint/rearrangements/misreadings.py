"""The mistakes in what a quantized weight's bytes mean: its codes, zero points, scales and run-time transforms."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ffn_inspect.checkpoint import RawWeight, Weight
from ffn_inspect.checkpoint.rearrangements.entries import Misreading, Reader
from ffn_inspect.checkpoint.rearrangements.positions import IN_SEQUENCE, Order, code_orders
from ffn_inspect.formats.tensors import RawTensor
from ffn_inspect.layouts import awq, gptq, int8, layout_of, packed_int
from ffn_inspect.layouts.dtypes import Floats, array, is_float, widened
from ffn_inspect.layouts.registry import held_dtype
from ffn_inspect.layouts.values import effective

_UNSIGNED = (gptq.GPTQ.name, awq.AWQ.name, packed_int.PACKED_INT.name)
STEPPED = (*_UNSIGNED, int8.INT8.name)  # in these a code less its zero point is a whole number of steps
_TOP_BITS = {2: 0xAA, 4: 0x88, 8: 0x80}  # of each code in a byte, by the bits of a code
_WORDS = 1 << 15  # at a time: few enough to stay in the processor's cache

_Alteration = Callable[[RawWeight], RawWeight]


def misreadings(weight: Weight) -> list[Misreading]:
    """Those that its layout leaves room for. Some may change nothing, as when all zero points are the middle code."""
    if weight.fault or weight.unexplained:
        return []
    return [entry for entry in _catalogue() if entry.can_befall(weight)]


@cache
def _catalogue() -> tuple[Misreading, ...]:
    of_codes = (replace(entry, alters_codes=True) for entry in _of_codes())
    return (*_of_zero_points(), *of_codes, *_of_scales(), *_of_transforms())


def _altering(
    text: str, can_befall: Callable[[Weight], bool], made: _Alteration, undone: _Alteration | None
) -> Misreading:
    return Misreading(
        kind="packing",
        text=text,
        can_befall=can_befall,
        made=partial(_read_altered, made),
        undone=partial(_read_altered, undone) if undone else None,
    )


def _read_altered(alter: _Alteration, raw: RawWeight, start: int, stop: int | None) -> Floats:
    return effective(alter(raw), start, stop)


def _with_bytes(tensor: RawTensor, content: NDArray[Any]) -> RawTensor:
    return replace(tensor, data=bytearray(np.ascontiguousarray(content).data))


# Zero points.


def zero_points_text(steps: int, layout: str | None) -> str:
    text = f"zero points are one too {'high' if steps > 0 else 'low'}"
    if layout != gptq.GPTQ.name:
        return text
    return f"{text}, as when GPTQ {'v2 is labelled v1' if steps > 0 else 'v1 is labelled v2'}"


def _of_zero_points() -> Iterator[Misreading]:
    for steps in (1, -1):
        for layouts in ((gptq.GPTQ.name,), tuple(name for name in STEPPED if name != gptq.GPTQ.name)):
            yield Misreading(
                kind="packing",
                text=zero_points_text(steps, layouts[0]),
                can_befall=partial(_is_one_of, layouts),
                made=partial(_with_zero_points_raised, steps),
                undone=partial(_with_zero_points_raised, -steps),
            )
    ignoring: list[tuple[str, Callable[[Weight], bool], Reader]] = [
        ("zero points are ignored", lambda w: "zero" in w.roles or w.layout in _UNSIGNED, _without_zero_points),
        ("offsets are ignored", lambda w: "offset" in w.roles, _without_zero_points),
        (
            "zero points are taken for the middle code",
            lambda w: "zero" in w.roles and w.layout in _UNSIGNED,
            _symmetric,
        ),
    ]
    for text, can_befall, made in ignoring:
        yield Misreading(kind="packing", text=text, can_befall=can_befall, made=made)


def _is_one_of(layouts: tuple[str, ...], weight: Weight) -> bool:
    return weight.layout in layouts


def _with_every_byte(byte: int, raw: RawWeight, start: int, stop: int | None) -> Floats:
    codes = replace(raw.values, data=bytearray([byte]) * len(raw.values.data))
    return effective(replace(raw, values=codes), start, stop)


def _steps(raw: RawWeight, start: int, stop: int | None) -> Floats:
    """What each value gains if its code is one higher."""
    code_of_all_ones = 2 ** (raw.weight.bits or 8) - 1 if raw.weight.layout in _UNSIGNED else -1
    return (_with_every_byte(0xFF, raw, start, stop) - _with_every_byte(0, raw, start, stop)) / code_of_all_ones


def _with_zero_points_raised(steps: int, raw: RawWeight, start: int, stop: int | None) -> Floats:
    return effective(raw, start, stop) - steps * _steps(raw, start, stop)


def _without_zero_points(raw: RawWeight, start: int, stop: int | None) -> Floats:
    return effective(raw, start, stop) - _with_every_byte(0, raw, start, stop)


def _symmetric(raw: RawWeight, start: int, stop: int | None) -> Floats:
    middle: int = 2 ** ((raw.weight.bits or 8) - 1)
    return _without_zero_points(raw, start, stop) - middle * _steps(raw, start, stop)


# Codes.


def _of_codes() -> Iterator[Misreading]:
    yield _altering(
        "signed and unsigned codes are mixed up",
        can_befall=lambda weight: weight.layout in STEPPED and weight.bits in _TOP_BITS,
        made=_with_top_bits_flipped,
        undone=_with_top_bits_flipped,
    )
    for read in (IN_SEQUENCE, awq.ORDER):
        can_befall = partial(_has_words_read_as, read)
        for text, order in code_orders(read):
            places = [read[order[read.index(nibble)]] for nibble in IN_SEQUENCE]
            mend, spoil = partial(_repacked, places), partial(_repacked, np.argsort(places).tolist())
            yield _altering(text, can_befall, made=spoil, undone=mend)
            if np.argsort(places).tolist() != places:
                yield _altering(text.replace("packed", "unpacked"), can_befall, made=mend, undone=spoil)


def _with_top_bits_flipped(raw: RawWeight) -> RawWeight:
    bits = raw.weight.bits if raw.weight.layout in _UNSIGNED else 8
    return replace(raw, values=_with_bytes(raw.values, array(raw.values, "U8") ^ _TOP_BITS[bits or 8]))


def _has_words_read_as(read: Order, weight: Weight) -> bool:
    """Eight codes of 4 bits to a word, and nothing else among them."""
    has_nibbles = weight.bits == 4 and weight.layout != int8.INT8.name and "scale" in weight.roles
    own_order = awq.ORDER if weight.layout == awq.AWQ.name else IN_SEQUENCE
    return has_nibbles and own_order == read and weight.shape[-1] % len(read) == 0


def _repacked(places: list[int], raw: RawWeight) -> RawWeight:
    """Each nibble of a word takes the one at its entry of `places`."""

    def moved(tensor: RawTensor) -> RawTensor:
        words = array(tensor, "U32")
        repacked = np.zeros_like(words)
        for start in range(0, len(words), _WORDS):
            run = slice(start, start + _WORDS)
            for nibble, place in enumerate(places):
                repacked[run] |= (words[run] >> 4 * place & 15) << 4 * nibble
        return _with_bytes(tensor, repacked)

    companions = dict(raw.companions)
    if raw.weight.layout == awq.AWQ.name:  # its zero points lie along the same axis as its codes
        companions["zero"] = moved(companions["zero"])
    return replace(raw, values=moved(raw.values), companions=companions)


# Scales.


def inverted_text(role: str) -> str:
    return "scales are inverted" if role == "scale" else "global scales are inverted"


def _of_scales() -> Iterator[Misreading]:
    for role, noun in (("global_scale", "global scales"), ("scale", "scales")):
        has_it, invert = partial(_has_numbers, role), partial(_with_numbers, role, np.reciprocal)
        yield _altering(inverted_text(role), has_it, made=invert, undone=invert)
        yield _altering(f"{noun} are ignored", has_it, made=partial(_with_numbers, role, np.ones_like), undone=None)
    has_scales, negate = partial(_has_numbers, "scale"), partial(_with_numbers, "scale", np.negative)
    yield _altering("scales have the wrong sign", has_scales, made=negate, undone=negate)
    turn, turn_back = (partial(_with_numbers, "scale", change) for change in (_transposed, _transposed_back))
    yield _altering("scales are transposed", _has_grid_of_scales, made=turn, undone=turn_back)
    yield _altering("scales are reshaped, not transposed", _has_grid_of_scales, made=turn_back, undone=turn)
    for groups, which in ((1, "before"), (-1, "after")):
        text = f"each group has the scale of the one {which} it"
        yield _altering(text, has_scales, made=partial(_shifted, groups), undone=partial(_shifted, -groups))
    yield _altering("the group index is ignored", lambda w: "group_index" in w.roles, made=_ungrouped, undone=None)


def _has_numbers(role: str, weight: Weight) -> bool:
    """bitsandbytes' nested scales are only indices."""
    stored = weight.companion(role)
    return bool(weight.layout and stored and is_float(held_dtype(weight, role, stored.dtype)))


def _has_grid_of_scales(weight: Weight) -> bool:
    stored = weight.companion("scale")
    return _has_numbers("scale", weight) and stored is not None and min((1, 1, *stored.shape)[-2:]) > 1


def _with_numbers(role: str, change: Callable[[Floats], Floats], raw: RawWeight) -> RawWeight:
    tensor = raw.companions[role]
    numbers = widened(array(tensor, held_dtype(raw.weight, role, tensor.dtype))).reshape(tensor.shape or 1)
    with np.errstate(all="ignore"):
        changed = _with_bytes(replace(tensor, dtype="F32"), change(numbers))
    return replace(raw, companions=raw.companions | {role: changed})


def _transposed(scales: Floats) -> Floats:
    return scales.swapaxes(-1, -2).reshape(scales.shape)


def _transposed_back(scales: Floats) -> Floats:
    return scales.reshape(scales.swapaxes(-1, -2).shape).swapaxes(-1, -2)


def _shifted(groups: int, raw: RawWeight) -> RawWeight:
    """Along the inputs; or along the outputs, where a row has only one scale."""
    shape = raw.companions["scale"].shape
    axis = -2 if layout_of(raw.weight).has_transposed_scales else -1
    is_grouped = len(shape) > 1 and shape[axis] > 1
    return _with_numbers("scale", lambda scales: np.roll(scales, groups, axis if is_grouped else None), raw)


def _ungrouped(raw: RawWeight) -> RawWeight:
    return replace(raw, companions={role: tensor for role, tensor in raw.companions.items() if role != "group_index"})


# Run-time transforms.


def _of_transforms() -> Iterator[Misreading]:
    """A writer that declares a transform but leaves the weight alone is undone by skipping it too."""
    mistakes: list[tuple[str, Callable[[Weight], bool], _Alteration]] = [
        ("run-time transforms are skipped", lambda w: bool(w.transforms), lambda raw: replace(raw, transforms=())),
        ("the transform of the inputs is skipped", _has_transforms_on_both_sides, partial(_skipping, "input")),
        ("the transform of the outputs is skipped", _has_transforms_on_both_sides, partial(_skipping, "output")),
        ("run-time transforms are transposed or inverted", lambda w: bool(w.transforms), _reversed),
    ]
    for text, can_befall, alter in mistakes:
        yield replace(_altering(text, can_befall, made=alter, undone=alter), kind="transform")


def _has_transforms_on_both_sides(weight: Weight) -> bool:
    return len({transform.side for transform in weight.transforms}) == 2


def _skipping(side: str, raw: RawWeight) -> RawWeight:
    return replace(raw, transforms=tuple(each for each in raw.transforms if each.transform.side != side))


def _reversed(raw: RawWeight) -> RawWeight:
    """A matrix is transposed, and a vector divides where it should multiply."""
    transforms = []
    for each in raw.transforms:
        right = each.transform
        operation = {"multiply": "divide", "divide": "multiply"}.get(right.operation, right.operation)
        transforms.append(replace(each, transform=replace(right, operation=operation, transposed=not right.transposed)))
    return replace(raw, transforms=tuple(transforms))
