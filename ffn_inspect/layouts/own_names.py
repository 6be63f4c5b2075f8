"""Writers that store a weight under names of their own, none of which is the weight's: torchao, optimum-quanto, HQQ."""

from collections.abc import Iterator, Sequence

from ffn_inspect.formats.store import Store
from ffn_inspect.formats.tensors import Stored
from ffn_inspect.groups import by_key
from ffn_inspect.layouts.families import Family, module_of

TORCHAO, QUANTO, HQQ = "torchao", "optimum-quanto", "HQQ"
STRANGE = "strange"  # the role of a tensor that its writer is not known to store

_TORCHAO_VALUES = "_qdata"  # it flattens the parameter `weight` into `_weight_qdata`, `_weight_scale` and so on
_TORCHAO_ROLES = {
    "scale": "scale",
    "zero_point": "zero",
    "act_pre_scale": "smoothing",
    "act_quant_scale": "input_scale",
    "act_quant_zero_point": "other",
}
_QUANTO_ROLES = {"weight._scale": "scale", "weight._shift": "zero", "input_scale": "other", "output_scale": "other"}
# What these settings say about the codes is also in the shapes and dtypes, or shows as a strange tensor.
_HQQ_SETTINGS = """
    axis channel_wise compute_dtype encoded_state_dict group_size offload_meta optimize packing quant_scale quant_zero
    round_zero stores_quant_config unpack_view_dtype view_as_float
"""
_HQQ_ROLES = {"scale": "scale", "zero": "zero", "shape": "shape", "nbits": "bits"}
_HQQ_ROLES |= dict.fromkeys(_HQQ_SETTINGS.split(), "other")
_MODULE_WRITERS = (
    (QUANTO, "weight._data._data", _QUANTO_ROLES),
    (QUANTO, "weight._data", _QUANTO_ROLES),
    (HQQ, "W_q", _HQQ_ROLES),
)
_VALUES = (_TORCHAO_VALUES, *(f".{values}" for _, values, _ in _MODULE_WRITERS))


def split_own_names(store: Store) -> tuple[list[Family], Sequence[Stored]]:
    """The families of these writers, and the tensors that remain."""
    if not any(tensor.name.endswith(_VALUES) for tensor in store.stored):
        return [], store.stored
    families: list[Family] = []
    for module, tensors in by_key(store.stored, module_of).items():
        families += _torchao_families(module, tensors, store)
        families += _module_families(module, tensors, store)
    claimed = {family.values for family in families}
    claimed |= {tensor for family in families for group in family.companions.values() for tensor in group}
    return families, [tensor for tensor in store.stored if tensor not in claimed]


def _torchao_families(module: str, tensors: list[Stored], store: Store) -> Iterator[Family]:
    for values in tensors:
        if values.name.startswith(f"{module}_") and values.name.endswith(_TORCHAO_VALUES):
            stem = values.name.removesuffix(_TORCHAO_VALUES)
            own = [tensor for tensor in tensors if tensor.name.startswith(f"{stem}_")]
            companions = _by_role(values, own, f"{stem}_", _TORCHAO_ROLES, store)
            yield Family(values, companions, store, writer=TORCHAO, name=module + stem.removeprefix(f"{module}_"))


def _module_families(module: str, tensors: list[Stored], store: Store) -> Iterator[Family]:
    own = [tensor for tensor in tensors if tensor.name != f"{module}bias"]
    for writer, suffix, roles in _MODULE_WRITERS:
        for values in own:
            if values.name == module + suffix:
                companions = _by_role(values, own, module, roles, store)
                yield Family(values, companions, store, writer=writer, name=f"{module}weight")


def _by_role(
    values: Stored, tensors: list[Stored], prefix: str, roles: dict[str, str], store: Store
) -> dict[str, list[Stored]]:
    others = sorted((tensor for tensor in tensors if tensor.name != values.name), key=lambda tensor: -tensor.count)
    has_experts_of_several_shapes = len(others) < len(tensors) - 1
    if has_experts_of_several_shapes:
        experts = set(store.expert_ids(values))
        others = [tensor for tensor in others if not experts.isdisjoint(store.expert_ids(tensor))]
    return by_key(others, lambda tensor: roles.get(tensor.name.removeprefix(prefix), STRANGE))
