"""From stored tensors to the weights that they stand for. Tensors and dtypes decide; the scheme settles the rest."""

import math
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from ffn_inspect.checkpoint.families import Family, find_families, is_bookkeeping, is_packed
from ffn_inspect.checkpoint.grids import Block, ceil_div, fit_block, grid, sized
from ffn_inspect.checkpoint.quantization import Quantization, Setting, setting_of
from ffn_inspect.checkpoint.store import Store
from ffn_inspect.checkpoint.tensors import Layout, Weight

Shape = tuple[int, ...]

_NO_SCHEME = Quantization("", None, (), (), False, "", "", {})
_FIXED_BLOCKS: dict[Layout, Block] = {"mxfp4": (1, 32), "mxfp8": (1, 32), "nvfp4": (1, 16), "bnb_int8": (1, 0)}
_MLX_MODES: dict[str, tuple[Layout, int]] = {"mxfp4": ("mxfp4", 4), "nvfp4": ("nvfp4", 4), "mxfp8": ("mxfp8", 8)}
_EXPONENTS = ("U8", "F8_E8M0")
_WIDTHS = range(1, 9)
_STATE_LIMIT = 4096


class BnbState(Struct, frozen=True):
    """The JSON that bitsandbytes keeps inside a tensor."""

    shape: Shape
    blocksize: int
    nested_blocksize: int = 256
    nested_offset: float = 0.0


class _Guess(Struct, frozen=True):
    """A layout, before its companions are set against it."""

    layout: Layout
    shape: Shape
    bits: int | None = None
    needs: tuple[str, ...] = ("scale",)
    fault: str | None = None
    block: Block | None = None  # if this module has a setting of its own


def logical_weights(store: Store, quantization: Quantization | None) -> tuple[Weight, ...]:
    scheme = quantization or _NO_SCHEME
    families = find_families(store, quantization is not None)
    reads_data = scheme.method == "bitsandbytes" or scheme.format in ("pack-quantized", "mixed-precision")
    return tuple((store.source.map if reads_data else map)(lambda family: _weight(family, scheme, store), families))


def _weight(family: Family, scheme: Quantization, store: Store) -> Weight:
    values = family.values
    if not family.companions and not is_packed(values):
        return Weight(values.name, values.shape, values)
    companions = tuple(stored for group in family.companions.values() for stored in group)
    roles = tuple(role for role, group in family.companions.items() for _ in group)
    if not (guess := _guess(family, scheme, store)):
        return Weight(values.name, values.shape, values, None, companions, roles)
    block, fault = (None, guess.fault) if guess.fault else _fit(family, guess, scheme)
    name, shape = values.name, guess.shape
    stem, dot, last = name.rpartition(".")
    if last in ("qweight", "weight_packed"):
        name = f"{stem}{dot}weight"
    elif _is_in_blocks(family):
        name = name[: -len("_blocks")]
        if values.name.endswith("_blocks"):  # transformers keeps these experts as [inputs, outputs]
            shape = (*shape[:-2], shape[-1], shape[-2])
    lacks = next(
        (role for role in guess.needs if sum(s.count for s in family.companions.get(role, ())) < values.count), None
    )
    return Weight(name, shape, values, guess.layout, companions, roles, guess.bits, block, fault, lacks)


def _is_in_blocks(family: Family) -> bool:
    values = family.values
    return values.name.endswith(("_blocks", ".blocks")) and values.dtype == "U8" and len(values.shape) > 2


def _guess(family: Family, scheme: Quantization, store: Store) -> _Guess | None:
    values, scale = family.values, family.get("scale")
    name, dtype, shape = values.name, values.dtype, values.shape
    if "state" in family.companions or "codebook" in family.companions:
        return _bnb_4bit(family, scheme, store)
    if len(shape) < 2 or not is_packed(values) or is_bookkeeping(name):
        return None
    if dtype.startswith("F8_"):
        is_mx = scale and scale.dtype in _EXPONENTS and scale.shape[-2:] == grid(shape, (1, 32))
        if is_mx or "mxfp8" in f"{scheme.method} {scheme.format}":
            return _Guess("mxfp8", shape, 8)
        return _Guess("fp8", shape, 8, ("scale",) if scale or scheme.method else ())
    if _is_in_blocks(family):
        return _Guess("mxfp4", (*shape[:-2], shape[-2] * shape[-1] * 2), 4)
    if not scale and not name.endswith(("weight", "weight_packed", "_proj")):
        return None
    if dtype == "I32" and name.endswith("qweight") and len(shape) == 2:
        return _gptq_or_awq(family, scheme)
    if dtype == "I32" and name.endswith("weight_packed"):
        return _packed_int(family, scheme, store)
    if dtype == "U32":
        return _mlx(family, scheme)
    return _bytes(family, scheme, store) if dtype in ("U8", "I8", "F4") else _unknown(shape)


def _unknown(shape: Shape, why: str = "is packed in a layout that is not known") -> _Guess:
    return _Guess("unknown", shape, fault=why)


def _bytes(family: Family, scheme: Quantization, store: Store) -> _Guess:
    values, scale = family.values, family.get("scale")
    declared = f"{scheme.method} {scheme.format}"
    unpacked = values.shape if values.dtype == "F4" else (*values.shape[:-1], values.shape[-1] * 2)
    is_routed = "experts" in values.name and "shared" not in values.name
    if scheme.method == "bitsandbytes" or (scale and scale.name.endswith("SCB")):
        return _Guess("bnb_int8", values.shape, 8) if values.dtype == "I8" else _bnb_4bit(family, scheme, store)
    if scale and scale.dtype in _EXPONENTS:
        return _Guess("mxfp4", unpacked, 4)
    is_nvfp4 = "global_scale" in family.companions or "nvfp4" in declared or (scale and scale.dtype == "F8_E4M3")
    if is_nvfp4 and values.dtype != "I8":
        return _Guess("nvfp4", unpacked, 4, ("scale", "global_scale"))
    if "mxfp4" in declared or (scheme.fp4_experts and is_routed):
        return _Guess("mxfp4", unpacked, 4)
    # Other methods keep two four-bit integers in such a byte, under a scale for each group.
    is_by_channel = scale and math.prod(scale.shape) in (1, math.prod(values.shape[:-1])) and "4" not in declared
    if values.dtype == "I8" and (is_by_channel or scheme.method == "compressed-tensors"):
        # compressed-tensors' `naive-quantized` gives narrower integers a byte each.
        widths = {setting.bits for setting in scheme.settings if setting.bits in _WIDTHS}
        bits = widths.pop() if len(widths) == 1 and scheme.format == "naive-quantized" else 8
        return _Guess("int8", values.shape, bits, _needs(scheme, bits))
    return _unknown(values.shape)


def _needs(scheme: Quantization, bits: int | None) -> tuple[str, ...]:
    return ("scale", "zero") if {s.zero_points for s in _settings(scheme, bits)} == {True} else ("scale",)


def _settings(scheme: Quantization, bits: int | None) -> list[Setting]:
    return [setting for setting in scheme.settings if setting.bits == bits]


def _gptq_or_awq(family: Family, scheme: Quantization) -> _Guess:
    (rows, columns), scale, zero = family.values.shape, family.get("scale"), family.get("zero")
    bits = scheme.settings[0].bits if scheme.settings else None
    needs = ("scale", "zero")
    if scheme.method == "awq" and scheme.format == "gemv":
        return _Guess("unknown", (rows, columns * 8), 4, fault="is packed for AWQ's GEMV kernel, which is not read")
    outputs = scale.shape[-1] if scale and scale.shape else None
    if outputs == columns * 8 or (outputs != columns and scheme.method == "awq"):
        return _Guess("awq", (columns * 8, rows), 4, needs) if bits in (4, None) else _unknown((rows, columns))
    if zero and zero.shape and columns and not (bits and ceil_div(columns * bits, 32) == zero.shape[-1]):
        bits = next((width for width in (2, 3, 4, 8) if columns * width == zero.shape[-1] * 32), bits)
    if bits not in _WIDTHS or not bits or (outputs != columns and scheme.method != "gptq"):
        return _unknown((rows, columns))
    index = family.get("group_index")
    inputs = math.prod(index.shape) if index else 0
    return _Guess("gptq", (columns, inputs if ceil_div(inputs * bits, 32) == rows else rows * 32 // bits), bits, needs)


def _packed_int(family: Family, scheme: Quantization, store: Store) -> _Guess:
    *outer, words = family.values.shape
    groups = scale.shape[-1] if (scale := family.get("scale")) and scale.shape else 0
    declared = [(s.bits, s.block) for s in scheme.settings if s.bits and s.bits in _WIDTHS]
    # Groups divide the inputs exactly, which mostly spares reading the true shape out of the data.
    options = {
        (bits, groups * block[1]) for bits, block in declared if block and groups * block[1] * bits == words * 32
    }
    if len(options) != 1 or len({bits for bits, _ in declared}) > 1:
        inputs = int.from_bytes(_small_data(family, "shape", store)[-8:], "little")
        widths = [bits for bits, _ in declared] or list(_WIDTHS)
        options = {(bits, inputs) for bits in widths if ceil_div(inputs * bits, 32) == words} or options
    options = options or {(bits, words * 32 // bits) for bits, _ in declared}
    if len(options) != 1:
        return _unknown(family.values.shape, "is packed, but neither the config nor its weight_shape says how tightly")
    ((bits, inputs),) = options
    return _Guess("packed_int", (*outer, inputs), bits, _needs(scheme, bits))


def _mlx(family: Family, scheme: Quantization) -> _Guess:
    *outer, words = family.values.shape
    override = scheme.raw.get(family.values.name.removesuffix(".weight"))
    setting, scale = setting_of(scheme.raw, override), family.get("scale")
    if not setting.bits or setting.bits not in _WIDTHS:
        return _unknown(family.values.shape, "is packed, but the config does not say in how many bits")
    # An override that names no mode is affine, whatever the model's default.
    mode = str(override.get("mode") if isinstance(override, dict) else scheme.format)
    if mode in _MLX_MODES and not (scale and scale.dtype != "U8"):
        layout, bits = _MLX_MODES[mode]
        return _Guess(layout, (*outer, words * 32 // bits), bits)
    shape = (*outer, words * 32 // setting.bits)
    return _Guess("mlx_affine", shape, setting.bits, ("scale", "offset"), block=setting.block)


def _bnb_4bit(family: Family, scheme: Quantization, store: Store) -> _Guess:
    state, scale, nbytes = family.get("state"), family.get("scale"), family.values.nbytes
    layout: Layout = "bnb_fp4" if (state.name if state else scheme.format or "").endswith("fp4") else "bnb_nf4"
    try:
        found = msgspec.json.decode(_small_data(family, "state", store), type=BnbState)
    except (ValueError, RecursionError):
        return _Guess(layout, (nbytes * 2, 1), 4, ("state",), "has no readable quant_state, which holds its shape")
    if min(found.blocksize, found.nested_blocksize, *found.shape) < 1 or (math.prod(found.shape) + 1) // 2 != nbytes:
        return _Guess(layout, (nbytes * 2, 1), 4, fault="has a quant_state whose shape does not fit its bytes")
    nested = ("nested_scale", "nested_codebook") if scale and scale.dtype == "U8" else ()
    return _Guess(layout, found.shape, 4, ("scale", "codebook", *nested), block=(1, found.blocksize))


def _small_data(family: Family, role: str, store: Store) -> bytes:
    """What the first member of a companion holds, or nothing."""
    if not (stored := family.get(role)) or not 0 < stored.nbytes <= _STATE_LIMIT:
        return b""
    tensor = store.tensors(stored)[0]
    return store.source.peek(tensor.file, tensor.start, tensor.stop)[0] if store.holds(tensor, tensor.nbytes) else b""


def _fit(family: Family, guess: _Guess, scheme: Quantization) -> tuple[Block | None, str | None]:
    """The block that the scales cover, and the first thing wrong with the companions."""
    block = None
    if guess.layout.startswith("bnb_") and guess.block:
        block = guess.block
    elif scales := family.companions.get("scale"):
        declared = _declared_blocks(guess, scheme)
        is_transposed = guess.layout in ("gptq", "awq")
        blocks = [fit_block(guess.shape, s.shape[::-1] if is_transposed else s.shape, declared) for s in scales]
        block = blocks[0]
        if misfit := next((s for s, own in zip(scales, blocks, strict=True) if not own or own != block), None):
            fault = f"has scales of shape {list(misfit.shape)}"
            if not declared:
                return None, f"{fault}, which do not tile its {list(guess.shape)}"
            wanted = grid(guess.shape, sized(declared[0], guess.shape))
            expected = [*guess.shape[:-2], *(wanted[::-1] if is_transposed else wanted)]
            return None, f"{fault}, where its {list(guess.shape)} needs {expected}"
    return block, next(_companion_faults(family, guess, block), None)


def _declared_blocks(guess: _Guess, scheme: Quantization) -> list[Block]:
    if own := guess.block or _FIXED_BLOCKS.get(guess.layout):
        return [own]
    blocks = [setting.block for setting in _settings(scheme, guess.bits)]
    return [] if None in blocks else [block for block in blocks if block]


def _companion_faults(family: Family, guess: _Guess, block: Block | None) -> Iterator[str]:
    for role in guess.needs:
        count, words = sum(stored.count for stored in family.companions.get(role, ())), role.replace("_", " ")
        if not count:
            yield f"has no {words} tensor"
        elif count < family.values.count:
            yield f"has no {words} tensor in {family.values.count - count} of {family.values.count} experts"
    for role, counts in _expected_elements(family, guess, block).items():
        for stored in family.companions.get(role, ()):
            if math.prod(stored.shape) not in counts:
                last = stored.name.rpartition(".")[2]
                yield f"has a {last} of shape {list(stored.shape)}, where {counts[0]:,} values are needed"


def _expected_elements(family: Family, guess: _Guess, block: Block | None) -> dict[str, tuple[int, ...]]:
    if not block or not guess.bits or not (scale := family.get("scale")):
        return {}
    if guess.layout in ("bnb_nf4", "bnb_fp4"):
        return {"scale": (ceil_div(math.prod(guess.shape), block[1]),), "codebook": (16,), "nested_codebook": (256,)}
    stack, scales, (rows, groups) = math.prod(guess.shape[:-2]), math.prod(scale.shape), grid(guess.shape, block)
    packed = stack * ceil_div(rows * guess.bits, 32) * groups
    return {
        "zero": (packed if (zero := family.get("zero")) and zero.dtype == "I32" else scales,),
        "offset": (scales,),
        "global_scale": (1, stack),
        "group_index": (guess.shape[-1],),
    }
