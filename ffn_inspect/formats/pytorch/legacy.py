"""The format before torch 1.6: five pickles, then each storage after its count of elements.

torch writes these storages little-endian on every machine.
"""

from typing import Any

from ffn_inspect.formats.pytorch.faults import DamagedError, TruncatedError, UnsupportedError
from ffn_inspect.formats.pytorch.pickles import PICKLE_LIMIT, PickleReader
from ffn_inspect.formats.pytorch.saved import BLOCK, Place, Ranges, Saved
from ffn_inspect.wording import counted, short_bytes

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_VERSION = 1001
_COUNT_SIZE = 8


class Counted(Place, frozen=True):
    elements: int

    @property
    def prefix_stop(self) -> int:
        return self.prefix_start + _COUNT_SIZE

    def start_after(self, prefix: bytes) -> int:
        found = int.from_bytes(prefix, "little")
        if found != self.elements:
            raise DamagedError(
                f"gives storage {self.name:.200} {found:,} elements, but its pickle says {self.elements:,}"
            )
        return self.prefix_stop


def is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _MAGIC_NUMBER.to_bytes(10, "little") in head[:32]


def read_legacy(ranges: Ranges) -> Saved:
    reader, root, keys = _read_pickles(ranges)
    mismatch = DamagedError("lists other storages than its pickle uses")
    if not isinstance(keys, list) or len(keys) != len(reader.storages):
        raise mismatch
    position = reader.position
    places: dict[str, Place] = {}
    for key in keys:
        if not isinstance(key, str) or key not in reader.storages or key in places:
            raise mismatch
        storage = reader.storages[key]
        places[key] = Counted(key, position, storage.nbytes, storage.elements)
        position += _COUNT_SIZE + storage.nbytes
    if position > ranges.size:
        raise TruncatedError(f"it lacks its last {counted(position - ranges.size, 'byte')}")
    return Saved(root, places)


def _read_pickles(ranges: Ranges) -> tuple[PickleReader, Any, Any]:
    """Nothing states their length, so more of the file is read until they fit."""
    length = BLOCK
    while True:
        reader = PickleReader(ranges.read(0, length))
        try:
            if reader.read() != _MAGIC_NUMBER or reader.read() != _VERSION:
                raise DamagedError("does not begin with the number and version that torch.save writes")
            reader.read()  # a description of the machine, which torch ignores too
            root = reader.read()
            keys = reader.read()
        except TruncatedError:
            if length >= ranges.size:
                raise
            if length == PICKLE_LIMIT:
                raise UnsupportedError(f"has a pickle past the limit of {short_bytes(PICKLE_LIMIT)}") from None
            length = min(8 * length, PICKLE_LIMIT)
        else:
            return reader, root, keys
