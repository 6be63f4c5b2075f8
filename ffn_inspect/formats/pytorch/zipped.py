"""The format since torch 1.6: a zip archive of `data.pkl` and one uncompressed member for each storage.

Only the directory is parsed here, in time that is linear in its size, which `zipfile` does not promise.
"""

import struct
from collections.abc import Iterator

from ffn_inspect.formats.pytorch.faults import DamagedError, TruncatedError, UnsupportedError
from ffn_inspect.formats.pytorch.pickles import PICKLE_LIMIT, PickleReader
from ffn_inspect.formats.pytorch.saved import BLOCK, Place, Ranges, Saved
from ffn_inspect.wording import short_bytes

MAGIC = b"PK\x03\x04"
DIRECTORY_LIMIT = 10_000_000

# The records of PKWARE's APPNOTE, section 4.3, with the fields that are not needed as padding.
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, lengths of the name and the extra field
_ENTRY = struct.Struct("<4s4xHH8xIIHHH8xI")  # signature, flags, method, two sizes, three lengths, offset
_END = struct.Struct("<4s8xII2x")  # signature, size and offset of the directory
_LOCATOR_64 = struct.Struct("<4s4xQ4x")  # signature, offset of the next record
_END_64 = struct.Struct("<4s36xQQ")  # as `_END`
_FIELD = struct.Struct("<HH")  # kind, length
_SEE_ZIP64 = 0xFFFFFFFF
_ZIP64_FIELD = 1
_ENCRYPTED = 1


class Member(Place, frozen=True):
    limit: int  # where the next member, or the directory, begins
    is_plain: bool  # neither compressed nor encrypted

    @property
    def prefix_stop(self) -> int:
        return self.prefix_start + _LOCAL_HEADER.size

    def start_after(self, prefix: bytes) -> int:
        if len(prefix) < _LOCAL_HEADER.size or not prefix.startswith(MAGIC):
            raise _broken(f"{self.name:.200} is not where the directory says")
        _, name_length, extra_length = _LOCAL_HEADER.unpack(prefix)
        start: int = self.prefix_stop + name_length + extra_length
        if start + self.nbytes > self.limit:
            raise _broken(f"{self.name:.200} overlaps what follows it")
        return start


def read_zipped(ranges: Ranges) -> Saved:
    members = _members(ranges)
    if "constants.pkl" in members:
        raise UnsupportedError("is a TorchScript archive, which is a program and not a state dict")
    if "data.pkl" not in members:
        raise UnsupportedError("is a zip archive without the data.pkl that torch.save writes")
    if "byteorder" in members:
        order = _read_member(ranges, members["byteorder"])
        if order == b"big":
            raise UnsupportedError("was written on a big-endian machine, and only little-endian values are read")
        if order != b"little":
            raise _broken("its byte order is neither little nor big")
    reader = PickleReader(_read_member(ranges, members["data.pkl"]))
    try:
        root = reader.read()
    except TruncatedError as error:
        raise DamagedError("has a broken pickle: it has no end") from error
    places: dict[str, Place] = {}
    for key, storage in reader.storages.items():
        member = members.get(f"data/{key.lower()}")
        if not member:
            raise _broken(f"storage {key:.200} is missing")
        _require_plain(member)
        if member.nbytes != storage.nbytes:
            raise _broken(f"{member.name:.200} holds {member.nbytes:,} bytes, but the pickle says {storage.nbytes:,}")
        places[key] = member
    return Saved(root, places)


def _broken(why: str) -> DamagedError:
    return DamagedError(f"is a broken zip archive: {why}")


def _require_plain(member: Member) -> None:
    if not member.is_plain:
        raise UnsupportedError(
            f"has a compressed or encrypted member, {member.name:.200}, unlike what torch.save writes"
        )
    if member.prefix_stop + member.nbytes > member.limit:
        raise _broken(f"{member.name:.200} overlaps what follows it")


def _read_member(ranges: Ranges, member: Member) -> bytes:
    _require_plain(member)
    if member.nbytes > PICKLE_LIMIT:
        limit = short_bytes(PICKLE_LIMIT)
        raise UnsupportedError(f"has a {member.name} of {short_bytes(member.nbytes)}; the limit is {limit}")
    start = member.start_after(ranges.read(member.prefix_start, member.prefix_stop))
    return ranges.read(start, start + member.nbytes)


def _members(ranges: Ranges) -> dict[str, Member]:
    """By their names within the archive's one folder."""
    start, size = _find_directory(ranges)
    if size > DIRECTORY_LIMIT:
        raise UnsupportedError(
            f"has a zip directory of {short_bytes(size)}; the limit is {short_bytes(DIRECTORY_LIMIT)}"
        )
    try:
        entries = sorted(_entries(ranges.read(start, start + size)))
    except struct.error as error:
        raise _broken("an entry of its directory is cut short") from error
    if not entries or entries[-1][0] >= start:
        raise _broken("its directory is empty, or places a member beyond itself")
    limits = [offset for offset, *_ in entries[1:]] + [start]
    members: dict[str, Member] = {}
    for (offset, path, nbytes, is_plain), limit in zip(entries, limits, strict=True):
        name = path.partition("/")[2].lower()  # torch finds a member in any case
        if name in members and name:
            raise _broken(f"it has two members called {name:.200}")
        members[name] = Member(name, offset, nbytes, limit, is_plain)
    return members


def _find_directory(ranges: Ranges) -> tuple[int, int]:
    """Its offset and size."""
    tail_start = max(0, ranges.size - BLOCK - _END.size)  # a comment of up to 64 kB may follow the end record
    tail = ranges.read(tail_start, ranges.size)
    found = tail.rfind(b"PK\x05\x06")
    if found < 0 or found + _END.size > len(tail):
        raise TruncatedError(f"its {ranges.size:,} bytes do not end in a zip archive's directory")
    _, size, start = _END.unpack_from(tail, found)
    end = tail_start + found
    locator = ranges.read(max(0, end - _LOCATOR_64.size), end)
    if len(locator) == _LOCATOR_64.size and locator.startswith(b"PK\x06\x07"):
        _, end = _LOCATOR_64.unpack(locator)
        record = ranges.read(end, end + _END_64.size)
        if len(record) < _END_64.size or not record.startswith(b"PK\x06\x06"):
            raise _broken("its directory is not where its last record says")
        _, size, start = _END_64.unpack(record)
    if start + size > end:
        raise _broken("its directory is not where its last record says")
    return start, size


def _entries(directory: bytes) -> Iterator[tuple[int, str, int, bool]]:
    """Of each member: the offset of its header, its path, its size, and whether it is stored as it is."""
    position = 0
    while position < len(directory):
        signature, flags, method, packed, nbytes, *lengths, offset = _ENTRY.unpack_from(directory, position)
        if signature != b"PK\x01\x02":
            raise _broken("its directory holds something that is no entry")
        name_length, extra_length, comment_length = lengths
        name_start = position + _ENTRY.size
        extra_start = name_start + name_length
        position = extra_start + extra_length + comment_length
        sizes = [nbytes, packed, offset]
        if _SEE_ZIP64 in sizes:
            sizes = _widened(sizes, directory[extra_start : extra_start + extra_length])
        nbytes, packed, offset = sizes
        is_plain = method == 0 and not flags & _ENCRYPTED and packed == nbytes
        yield offset, directory[name_start:extra_start].decode(errors="replace"), nbytes, is_plain


def _widened(sizes: list[int], extra: bytes) -> list[int]:
    """Those that do not fit in 32 bits stand in an extra field, in the same order."""
    position = 0
    while True:
        kind, length = _FIELD.unpack_from(extra, position)
        position += _FIELD.size
        if kind == _ZIP64_FIELD:
            wide = iter(struct.unpack_from(f"<{sizes.count(_SEE_ZIP64)}Q", extra, position))
            return [next(wide) if size == _SEE_ZIP64 else size for size in sizes]
        position += length
