"""Reading a pickle into inert records. Nothing is imported or called, and `pickle` itself is not used.

Its unpickler, even with `find_class` restricted, lets a few bytes allocate gigabytes or hash without end. Here only
short strings are hashed, no value is walked or copied unless its items count as steps, and the steps are limited.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from ffn_inspect.formats.pytorch.faults import DamagedError, TruncatedError, UnsupportedError
from ffn_inspect.formats.pytorch.records import (
    MAPPINGS,
    NAME_LIMIT,
    ORDERED_DICT,
    TENSOR_BUILDERS,
    Call,
    Global,
    Storage,
    allowed_global,
    storage_of,
)

PICKLE_LIMIT = 32_000_000
STEPS_LIMIT = 2_500_000  # a tensor takes about 45
_STOP = ord(".")


class PickleReader:
    """Reads the pickles in `content` one after the other, and gathers the `storages` that they refer to."""

    def __init__(self, content: bytes) -> None:
        self.position = 0
        self.storages: dict[str, Storage] = {}
        self._content = content
        self._steps = 0
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []  # the stacks below each mark
        self._memo: dict[int, Any] = {}

    def read(self) -> Any:
        self._stack, self._marked, self._memo = [], [], {}
        try:
            while (opcode := self._take(1)[0]) != _STOP:
                self._count_steps(1)
                if opcode not in _OPERATIONS:
                    raise ValueError(f"opcode {opcode:#04x} is not one that torch.save writes")
                _OPERATIONS[opcode](self)
            return self._stack.pop()
        except LookupError as error:
            raise self._broken("it uses a value that it has not made") from error
        except ValueError as error:
            raise self._broken(str(error)) from error

    def _broken(self, why: str) -> DamagedError:
        return DamagedError(f"has a broken pickle at byte {self.position:,}: {why}")

    def _count_steps(self, count: int) -> None:
        self._steps += count
        if self._steps > STEPS_LIMIT:
            raise UnsupportedError(f"has a pickle past the limit of {STEPS_LIMIT:,} steps")

    def _take(self, count: int) -> bytes:
        start = self.position
        self.position += count
        if self.position > len(self._content):
            raise TruncatedError("it ends within its pickle")
        return self._content[start : self.position]

    def _number(self, width: int, signed: bool = False) -> int:
        return int.from_bytes(self._take(width), "little", signed=signed)

    def _bytes(self, width: int) -> bytes:
        return self._take(self._number(width))

    def _text(self, width: int) -> str:
        return self._bytes(width).decode()

    def _line(self) -> str:
        end = self._content.find(b"\n", self.position)
        if end < 0:
            end = len(self._content)
        return self._take(end + 1 - self.position)[:-1].decode()

    def _push(self, value: object) -> None:
        self._stack.append(value)

    def _pop(self, count: int) -> list[Any]:
        if len(self._stack) < count:
            raise IndexError
        values = self._stack[-count:]
        del self._stack[-count:]
        return values

    def _mark(self) -> None:
        self._marked.append(self._stack)
        self._stack = []

    def _pop_marked(self) -> list[Any]:
        values, self._stack = self._stack, self._marked.pop()
        return values

    def _remember(self, number: int) -> None:
        if number > len(self._memo) + 1:  # Python 2 counts from 1
            raise ValueError(f"it numbers a value {number:,}, after only {len(self._memo):,} others")
        self._memo[number] = self._stack[-1]

    def _append(self, values: list[Any]) -> None:
        if not isinstance(self._stack[-1], list):
            raise ValueError("it appends to what is not a list")
        self._stack[-1] += values

    def _set_items(self, keys_and_values: Sequence[Any]) -> None:
        """Keys other than strings name no tensor, and hashing them can take any time, so their items are dropped."""
        mapping = self._stack[-1]
        if not isinstance(mapping, dict) or len(keys_and_values) % 2:
            raise ValueError("it sets items of what is not a dict, or without a value")
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            if not isinstance(key, str):
                continue
            if len(key) > NAME_LIMIT:
                raise UnsupportedError(f"has a key of {len(key):,} characters; the limit is {NAME_LIMIT:,}")
            mapping[key] = value

    def _named_global(self) -> None:
        module, name = self._pop(2)
        if not isinstance(module, str) or not isinstance(name, str):
            raise ValueError("the name of a global is not text")
        self._push(allowed_global(module, name))

    def _call(self) -> None:
        function, arguments = self._pop(2)
        if not isinstance(function, Global) or not isinstance(arguments, tuple):
            raise ValueError("it calls what is not a function, or without arguments")
        if function.name not in MAPPINGS:
            self._push(Call(function.name, arguments))
            return
        self._push({})
        if function.name == ORDERED_DICT and arguments:
            self._set_pairs(arguments[0])

    def _set_pairs(self, pairs: object) -> None:
        """Python 2 passes an OrderedDict its items."""
        if not isinstance(pairs, list | tuple):
            raise ValueError("the items of an OrderedDict are not a list")
        self._count_steps(len(pairs))
        for pair in pairs:
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise ValueError("an item of an OrderedDict is not a pair")
            self._set_items(pair)

    def _set_state(self) -> None:
        """Attributes, such as a state dict's `_metadata`, are dropped. A tensor's state would replace its values."""
        self._stack.pop()
        target = self._stack[-1]
        if isinstance(target, Call) and target.name in TENSOR_BUILDERS:
            raise UnsupportedError("is refused: its pickle changes a tensor after making it")

    def _storage(self) -> None:
        storage = storage_of(self._stack.pop())
        first = self.storages.setdefault(storage.key, storage)
        if first != storage and (first.elements or storage.elements):
            raise ValueError(f"it gives storage {storage.key:.40} two sizes or dtypes")
        self._push(storage)


# The opcodes of protocols 2 to 5 that Python writes for data, under their names in `pickletools`.
_OPERATIONS: dict[int, Callable[[PickleReader], object]] = {
    0x80: lambda reader: reader._take(1),  # PROTO
    0x95: lambda reader: reader._take(8),  # FRAME
    ord("("): PickleReader._mark,  # MARK
    ord("N"): lambda reader: reader._push(None),  # NONE
    0x88: lambda reader: reader._push(True),  # NEWTRUE
    0x89: lambda reader: reader._push(False),  # NEWFALSE
    ord("K"): lambda reader: reader._push(reader._number(1)),  # BININT1
    ord("M"): lambda reader: reader._push(reader._number(2)),  # BININT2
    ord("J"): lambda reader: reader._push(reader._number(4, signed=True)),  # BININT
    ord("I"): lambda reader: reader._push(int(reader._line()[:30])),  # INT, for 64-bit integers in Python 2
    0x8A: lambda reader: reader._push(reader._number(reader._number(1), signed=True)),  # LONG1
    0x8B: lambda reader: reader._push(reader._number(reader._number(4), signed=True)),  # LONG4
    ord("G"): lambda reader: reader._push(struct.unpack(">d", reader._take(8))[0]),  # BINFLOAT
    0x8C: lambda reader: reader._push(reader._text(1)),  # SHORT_BINUNICODE
    ord("X"): lambda reader: reader._push(reader._text(4)),  # BINUNICODE
    ord("U"): lambda reader: reader._push(reader._bytes(1).decode(errors="replace")),  # SHORT_BINSTRING
    ord("T"): lambda reader: reader._push(reader._bytes(4).decode(errors="replace")),  # BINSTRING
    ord("C"): lambda reader: reader._push(reader._bytes(1)),  # SHORT_BINBYTES
    ord("B"): lambda reader: reader._push(reader._bytes(4)),  # BINBYTES
    0x96: lambda reader: reader._push(reader._bytes(8)),  # BYTEARRAY8
    ord(")"): lambda reader: reader._push(()),  # EMPTY_TUPLE
    0x85: lambda reader: reader._push(tuple(reader._pop(1))),  # TUPLE1
    0x86: lambda reader: reader._push(tuple(reader._pop(2))),  # TUPLE2
    0x87: lambda reader: reader._push(tuple(reader._pop(3))),  # TUPLE3
    ord("t"): lambda reader: reader._push(tuple(reader._pop_marked())),  # TUPLE
    ord("]"): lambda reader: reader._push([]),  # EMPTY_LIST
    ord("a"): lambda reader: reader._append(reader._pop(1)),  # APPEND
    ord("e"): lambda reader: reader._append(reader._pop_marked()),  # APPENDS
    0x8F: lambda reader: reader._push([]),  # EMPTY_SET, as a list
    0x90: lambda reader: reader._append(reader._pop_marked()),  # ADDITEMS
    0x91: lambda reader: reader._push(reader._pop_marked()),  # FROZENSET, as a list
    ord("}"): lambda reader: reader._push({}),  # EMPTY_DICT
    ord("s"): lambda reader: reader._set_items(reader._pop(2)),  # SETITEM
    ord("u"): lambda reader: reader._set_items(reader._pop_marked()),  # SETITEMS
    ord("q"): lambda reader: reader._remember(reader._number(1)),  # BINPUT
    ord("r"): lambda reader: reader._remember(reader._number(4)),  # LONG_BINPUT
    0x94: lambda reader: reader._remember(len(reader._memo)),  # MEMOIZE
    ord("h"): lambda reader: reader._push(reader._memo[reader._number(1)]),  # BINGET
    ord("j"): lambda reader: reader._push(reader._memo[reader._number(4)]),  # LONG_BINGET
    ord("c"): lambda reader: reader._push(allowed_global(reader._line(), reader._line())),  # GLOBAL
    0x93: PickleReader._named_global,  # STACK_GLOBAL
    ord("R"): PickleReader._call,  # REDUCE
    0x81: PickleReader._call,  # NEWOBJ
    ord("b"): PickleReader._set_state,  # BUILD
    ord("Q"): PickleReader._storage,  # BINPERSID
}
