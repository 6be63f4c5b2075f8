"""From stored tensors to the weights that they stand for. Tensors and dtypes decide; the scheme settles the rest."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from ffn_inspect.formats.store import Store
from ffn_inspect.layouts.families import UNUSED_ROLES, Family, find_families, is_packed
from ffn_inspect.layouts.grids import Block, ceil_div, fit_block, grid, sized
from ffn_inspect.layouts.layout import PLAIN, Layout, Match, not_read, unknown
from ffn_inspect.layouts.own_names import split_own_names
from ffn_inspect.layouts.refused import split_refused
from ffn_inspect.layouts.scheme import NO_SCHEME, Quantization
from ffn_inspect.layouts.transforms import with_scalings
from ffn_inspect.layouts.weight import Weight

_FORMATS_WITH_STORED_SHAPES = ("pack-quantized", "mixed-precision")


def logical_weights(store: Store, quantization: Quantization | None) -> tuple[tuple[Weight, ...], Quantization | None]:
    """The weights, and the scheme with those of its keys added to `unexplained` that the tensors do not bear out."""
    scheme = quantization or NO_SCHEME
    families, tensors = split_own_names(store)
    reads_data = bool(families) or scheme.method == "bitsandbytes" or scheme.format in _FORMATS_WITH_STORED_SHAPES
    refused, tensors = split_refused(tensors, scheme)
    families += find_families(tensors, store, is_quantized=quantization is not None)
    map_reads = store.source.map if reads_data else map
    weights = with_scalings([*map_reads(lambda family: _weight(family, scheme), families), *refused], scheme)
    if weights and scheme.method == "compressed-tensors" and scheme.raw.get("transform_config"):
        from ffn_inspect.layouts.rotations import with_rotations  # few checkpoints need it, and `show` must be quick

        weights, keys = with_rotations(weights, scheme, store)
        quantization = replace(scheme, unexplained=(*scheme.unexplained, *keys))
    return tuple(weights), quantization


def _weight(family: Family, scheme: Quantization) -> Weight:
    values = family.values
    if not (family.companions or family.writer or is_packed(values)):
        return Weight(values.name, values.shape, values)
    companions = tuple(stored for group in family.companions.values() for stored in group)
    roles = tuple(role for role, group in family.companions.items() for _ in group)
    match = _match(family, scheme)
    if not match:
        unused = _unused(family, PLAIN)
        return Weight(values.name, values.shape, values, companions=companions, roles=roles, unexplained=unused)
    block, fault = (None, match.fault) if match.fault else _fit(family, match, scheme)
    if fault and scheme.names_unknown_packing and not match.packing:
        match = not_read(values.shape, scheme.title)
        block, fault = None, match.fault
    shape = match.shape
    if family.is_in_blocks and values.name.endswith("_blocks"):  # transformers keeps these as [inputs, outputs]
        shape = (*shape[:-2], shape[-1], shape[-2])
    return Weight(
        name=family.logical_name,
        shape=shape,
        values=values,
        layout=match.layout.name,
        companions=companions,
        roles=roles,
        bits=match.bits,
        block=block,
        fault=fault,
        lacks=next((role for role in match.needs if family.count(role) < values.count), None),
        divisors=tuple(_divisors(family, scheme)),
        packing=match.packing,
        unexplained=None if fault else _unused(family, match.layout),
    )


def _unused(family: Family, layout: Layout) -> str | None:
    """A companion that would change the values in another layout, or a second of one role, cannot be passed over."""
    for role, group in family.companions.items():
        if role in UNUSED_ROLES or role == "shape":
            continue
        suffixes = list(dict.fromkeys(stored.name.rpartition(".")[2] for stored in group))
        if role not in layout.roles:
            return f"has a {suffixes[0]}, which is unexplained beside {layout.name or family.values.dtype} values"
        if len(suffixes) > 1:
            return f"has both a {suffixes[0]} and a {suffixes[1]}, and it is not known which applies"
    return None


def _divisors(family: Family, scheme: Quantization) -> Iterator[str]:
    overall = family.get("global_scale")
    if overall and overall.name.endswith("global_scale"):  # compressed-tensors stores the reciprocal of ModelOpt's
        yield "global_scale"
    if scheme.raw.get("weight_scale_semantics") == "inverse":  # GPTQModel's FP8
        yield "scale"


def _match(family: Family, scheme: Quantization) -> Match | None:
    from ffn_inspect.layouts.table import RECOGNISERS

    for recognise in RECOGNISERS:
        if match := recognise(family, scheme):
            return match
    return unknown(family.values.shape) if family.is_packed_weight else None


def _fit(family: Family, match: Match, scheme: Quantization) -> tuple[Block | None, str | None]:
    """The block that the scales cover, and the first thing wrong with the companions."""
    if match.layout.is_flat or match.scales is not None:
        return match.block, next(_companion_faults(family, match, match.block), None)
    declared = _declared_blocks(match, scheme)
    block = None
    for scale in family.companions.get("scale", ()):
        own = fit_block(match.shape, scale.shape[::-1] if match.layout.has_transposed_scales else scale.shape, declared)
        block = block or own
        if not own or own != block:
            return None, _misfit(match, scale.shape, declared)
    return block, next(_companion_faults(family, match, block), None)


def _declared_blocks(match: Match, scheme: Quantization) -> list[Block]:
    if own := match.block or match.layout.block:
        return [own]
    blocks = [setting.block for setting in scheme.settings if setting.bits == match.bits]
    return [] if None in blocks else [block for block in blocks if block]


def _misfit(match: Match, scales: tuple[int, ...], declared: list[Block]) -> str:
    if not declared:
        return f"has scales of shape {list(scales)}, which do not tile its {list(match.shape)}"
    wanted = grid(match.shape, sized(declared[0], match.shape))
    if match.layout.has_transposed_scales:
        wanted = wanted[::-1]
    return f"has scales of shape {list(scales)}, where its {list(match.shape)} needs {[*match.shape[:-2], *wanted]}"


def _companion_faults(family: Family, match: Match, block: Block | None) -> Iterator[str]:
    experts = family.values.count
    for role in match.needs:
        count, words = family.count(role), role.replace("_", " ")
        if not count:
            yield f"has no {words} tensor"
        elif count < experts:
            yield f"has no {words} tensor in {experts - count} of {experts} experts"
    for role, counts in _expected_elements(family, match, block).items():
        for stored in family.companions.get(role, ()):
            if math.prod(stored.shape) not in counts:
                last = stored.name.rpartition(".")[2]
                yield f"has a {last} of shape {list(stored.shape)}, where {counts[0]:,} values are needed"


def _expected_elements(family: Family, match: Match, block: Block | None) -> dict[str, tuple[int, ...]]:
    scale, zero = family.get("scale"), family.get("zero")
    if match.scales is not None:
        count = (math.prod(match.scales),)
        return {"scale": count, "zero": count, "global_scale": (1, math.prod(match.shape[:-2]))}
    if not block or not match.bits or not scale:
        return {}
    if match.layout.is_flat:
        return {"scale": (ceil_div(math.prod(match.shape), block[1]),), "codebook": (16,), "nested_codebook": (256,)}
    stack, scales = math.prod(match.shape[:-2]), math.prod(scale.shape)
    rows, groups = grid(match.shape, block)
    packed = stack * ceil_div(rows * match.bits, 32) * groups
    return {
        "zero": (packed if zero and zero.dtype == "I32" and not family.writer else scales,),
        "offset": (scales,),
        "global_scale": (1, stack),
        "group_index": (match.shape[-1],),
    }
