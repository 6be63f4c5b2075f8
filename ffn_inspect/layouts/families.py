"""Which stored tensors belong together: a weight's values with its scales and other companions."""

import re
from collections.abc import Sequence

from msgspec import Struct

from ffn_inspect.formats.store import Store
from ffn_inspect.formats.tensors import Stored
from ffn_inspect.groups import by_key

_ROLES = {
    suffix: role
    for role, suffixes in {
        "scale": "weight_scale_inv scale_inv qscale_weight weight_scale scale scales SCB weight.absmax scale_weight",
        "global_scale": "weight_scale_2 weight_global_scale",
        "zero": "weight_zero_point qzeros",
        "offset": "biases",
        "group_index": "g_idx weight_g_idx",
        "shape": "weight_shape",
        "codebook": "weight.quant_map",
        "nested_scale": "weight.nested_absmax",
        "nested_codebook": "weight.nested_quant_map",
        "state": "weight.quant_state.bitsandbytes__nf4 weight.quant_state.bitsandbytes__fp4",
        "format": "weight_format",
        "smoothing": "pre_quant_scale",
        "input_scale": "input_scale input_global_scale activation_scale qscale_act scale_input",
        "other": "input_scale_ub input_zero_point output_scale output_zero_point k_scale v_scale kv_scale",
    }.items()
    for suffix in suffixes.split()
}
UNUSED_ROLES = ("input_scale", "other", "smoothing", "transform")  # no part of the stored matrix's value
_ALSO_PARAMETERS = ("scale", "scales", "biases", "scale_weight", "scale_input")
_ALWAYS_COMPANIONS = ("weight_scale_inv", "weight.")
_SUFFIXES = tuple(_ROLES)
_COMPANION = rf"[._]({'|'.join(map(re.escape, _ROLES))})\Z"  # compiled on first use, which few checkpoints have
# compressed-tensors' rotations of queries and keys, which cancel within attention.
_ATTENTION_TRANSFORMS = ("_q_attn.weight", "_q_attn.perm", "_k_cache.weight", "_k_cache.perm")
_VALUES = {".": (".weight", ".weight_packed", ".qweight", ".blocks"), "_": ("", "_blocks")}
_PACKED_DTYPES = ("U8", "I8", "U32", "I32", "F4", "F6_", "F8_")
_SMALL_DATA_LIMIT = 4096


class Family(Struct, frozen=True):
    """Experts whose companions differ in shape or dtype give several of one role, the commonest first."""

    values: Stored
    companions: dict[str, list[Stored]]
    store: Store
    writer: str | None = None  # if the names of its tensors tell
    name: str | None = None  # of the weight, if that of the values does not tell

    def get(self, role: str) -> Stored | None:
        return self.companions[role][0] if role in self.companions else None

    def count(self, role: str) -> int:
        """How many members have this companion."""
        return sum(stored.count for stored in self.companions.get(role, ()))

    def small_data(self, role: str) -> bytes:
        """What the first member of a companion holds, or nothing."""
        stored = self.get(role)
        if not stored or not 0 < stored.nbytes <= _SMALL_DATA_LIMIT:
            return b""
        tensor = self.store.tensors(stored)[0]
        if not self.store.holds(tensor, tensor.nbytes):
            return b""
        return self.store.peek(tensor)

    @property
    def logical_name(self) -> str:
        if self.name:
            return self.name
        stem, dot, last = self.values.name.rpartition(".")
        if last in ("qweight", "weight_packed"):
            return f"{stem}{dot}weight"
        return self.values.name[: -len("_blocks")] if self.is_in_blocks else self.values.name

    @property
    def is_packed_matrix(self) -> bool:
        return len(self.values.shape) > 1 and is_packed(self.values) and not is_bookkeeping(self.values.name)

    @property
    def is_packed_weight(self) -> bool:
        """Integers that have no scales and are named like no weight are masks or indices."""
        is_named_so = self.values.name.endswith(("weight", "weight_packed", "_proj"))
        return self.is_packed_matrix and (is_named_so or "scale" in self.companions)

    @property
    def holds_bytes(self) -> bool:
        return self.values.dtype in ("U8", "I8", "F4") and self.is_packed_weight

    @property
    def is_qweight(self) -> bool:
        return self.values.dtype == "I32" and self.values.name.endswith("qweight") and len(self.values.shape) == 2

    @property
    def is_in_blocks(self) -> bool:
        values = self.values
        return values.name.endswith(("_blocks", ".blocks")) and values.dtype == "U8" and len(values.shape) > 2

    @property
    def has_byte_scales(self) -> bool:
        scale = self.get("scale")
        return scale is not None and scale.dtype in ("U8", "F8_E8M0")

    @property
    def shape_in_nibbles(self) -> tuple[int, ...]:
        *outer, last = self.values.shape
        return (*outer, last if self.values.dtype == "F4" else last * 2)


def is_bookkeeping(name: str) -> bool:
    """Whether a tensor that no weight claims is still a quantizer's and no parameter, such as `self_attn.k_scale`."""
    if name.endswith(_ATTENTION_TRANSFORMS):
        return True
    found = re.search(_COMPANION, name) if name.endswith(_SUFFIXES) else None
    return bool(found and found[1] not in _ALSO_PARAMETERS and found[0].startswith("."))


def module_of(tensor: Stored) -> str:
    """With its last dot. The parts of a flattened parameter, such as `weight._scale`, belong to its module."""
    module, flattened, _ = tensor.name.partition(".weight.")
    return f"{module}." if flattened else tensor.name[: tensor.name.rfind(".") + 1]


def is_packed(stored: Stored) -> bool:
    return stored.dtype.startswith(_PACKED_DTYPES)


def is_known_name(stored: Stored) -> bool:
    """Whether it is named, and for `qweight` typed, like the values of a plain weight or of some layout."""
    if stored.name.endswith(".qweight"):
        return is_packed(stored)
    return stored.name.endswith((*_VALUES["."], "_proj", "_blocks"))


def find_families(tensors: Sequence[Stored], store: Store, is_quantized: bool) -> list[Family]:
    by_name = by_key(tensors, lambda stored: stored.name)
    companions: dict[Stored, dict[str, list[Stored]]] = {}
    claimed = set()
    for stored in sorted((s for s in tensors if s.name.endswith(_SUFFIXES)), key=lambda s: -s.count):
        found = re.search(_COMPANION, stored.name)
        if not found:
            continue
        stem, suffix = stored.name[: found.start()], found[1]
        owners = [owner for ending in _VALUES[found[0][0]] for owner in by_name.get(stem + ending, ())]
        if len(owners) > 1 and (ids := set(store.expert_ids(stored))):
            owners = [owner for owner in owners if not ids.isdisjoint(store.expert_ids(owner))]
        # Beside a float tensor, such a name can be a real parameter.
        is_certain = suffix.startswith(_ALWAYS_COMPANIONS) or (is_quantized and suffix not in _ALSO_PARAMETERS)
        for owner in owners:
            if is_certain or is_packed(owner):
                companions.setdefault(owner, {}).setdefault(_ROLES[suffix], []).append(stored)
                claimed.add(stored)
    return [Family(stored, companions.get(stored, {}), store) for stored in tensors if stored not in claimed]
