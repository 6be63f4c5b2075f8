"""The names that a pickle may use, and the inert records that stand for what it would build."""

from typing import Any

from msgspec import Struct

from ffn_inspect.formats.pytorch.faults import DamagedError, UnsupportedError
from ffn_inspect.formats.tensors import DTYPE_BITS

NAME_LIMIT = 1000

STORAGE_DTYPES = {
    "torch.DoubleStorage": "F64",
    "torch.FloatStorage": "F32",
    "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16",
    "torch.CharStorage": "I8",
    "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
    "torch.ComplexFloatStorage": "C64",
    "torch.storage.UntypedStorage": "U8",
}
DTYPES = {
    "torch.float64": "F64",
    "torch.float32": "F32",
    "torch.float16": "F16",
    "torch.bfloat16": "BF16",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e4m3fnuz": "F8_E4M3FNUZ",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.float8_e5m2fnuz": "F8_E5M2FNUZ",
    "torch.float8_e8m0fnu": "F8_E8M0",
    "torch.int64": "I64",
    "torch.int32": "I32",
    "torch.int16": "I16",
    "torch.int8": "I8",
    "torch.uint64": "U64",
    "torch.uint32": "U32",
    "torch.uint16": "U16",
    "torch.uint8": "U8",
    "torch.bool": "BOOL",
    "torch.complex64": "C64",
}

TENSOR_V1 = "torch._utils._rebuild_tensor"
TENSOR_V2 = "torch._utils._rebuild_tensor_v2"
TENSOR_V3 = "torch._utils._rebuild_tensor_v3"
PARAMETER = "torch._utils._rebuild_parameter"
PARAMETER_WITH_STATE = "torch._utils._rebuild_parameter_with_state"
TENSOR_WITH_STATE = "torch._tensor._rebuild_from_type_v2"
TENSOR_BUILDERS = frozenset({TENSOR_V1, TENSOR_V2, TENSOR_V3, PARAMETER, PARAMETER_WITH_STATE, TENSOR_WITH_STATE})
TENSOR_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter")
ORDERED_DICT = "collections.OrderedDict"
MAPPINGS = (ORDERED_DICT, "collections.defaultdict", "collections.Counter")

# What training checkpoints keep beside the weights. None of it is looked into.
_PLAIN_DATA = (
    *("torch.Size", "torch.device", "argparse.Namespace", "_codecs.encode", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(
        f"{module}.{name}"
        for module in ("builtins", "__builtin__")
        for name in ("set", "frozenset", "bytes", "bytearray", "complex", "dict", "list", "int", "long", "float")
    ),
)
_ALLOWED = frozenset({*STORAGE_DTYPES, *DTYPES, *TENSOR_BUILDERS, *TENSOR_CLASSES, *MAPPINGS, *_PLAIN_DATA})


class Global(Struct, frozen=True):
    """A name that was not imported."""

    name: str


class Call(Struct, frozen=True):
    """A call that was not made."""

    name: str
    arguments: tuple[Any, ...]


class Storage(Struct, frozen=True):
    """A run of bytes elsewhere in the file."""

    key: str
    dtype: str
    elements: int

    @property
    def nbytes(self) -> int:
        return self.elements * item_size(self.dtype)


def item_size(dtype: str) -> int:
    return DTYPE_BITS[dtype] // 8


def is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def allowed_global(module: str, name: str) -> Global:
    dotted = f"{module:.100}.{name:.100}"
    if dotted not in _ALLOWED:
        raise UnsupportedError(f"is refused: its pickle calls for {dotted}, which is not a tensor or plain data")
    return Global(dotted)


def storage_of(reference: object) -> Storage:
    """From the persistent id that torch gives a storage. The legacy format adds a sixth item, for a part of one."""
    match reference:
        case ("storage", Global(name), str(key), _, int(elements)) | (
            "storage", Global(name), str(key), _, int(elements), None
        ):  # fmt: skip
            if name in STORAGE_DTYPES and is_size(elements) and len(key) <= NAME_LIMIT:
                return Storage(key, STORAGE_DTYPES[name], elements)
        case ("storage", _, _, _, _, tuple()):
            raise UnsupportedError("holds views of storages, as torch wrote before 0.4, which are not read")
    raise DamagedError("has a broken pickle: it refers to something that is not a storage")
