"""The steps between an FFN's projections, as a function of one channel of gate and of up."""

from msgspec import Struct

from ffn_inspect.detect.from_code.interpreter.projections import Matrix
from ffn_inspect.detect.from_code.interpreter.values import Value
from ffn_inspect.detect.from_code.scalars import FUNCTIONS


class Input(Struct, frozen=True):
    """Some outputs of a widening projection."""

    matrix: Matrix
    channels: range
    source: Value


class Step(Struct, frozen=True, eq=False):
    op: str
    args: tuple[Value, ...]
    named: dict[str, Value]


class ChannelFunction:
    """The steps in their order. Layers that compute the same have equal ones, and are identified once."""

    def __init__(self, top: Value, gate: Input | Step | None, up: Input | Step) -> None:
        self._constants: list[Value] = []
        self._steps: list[tuple[str, tuple[int, ...], tuple[tuple[str, int], ...]]] = []
        self._slots = {id(gate): 0, id(up): 1} if gate else {id(up): 1}  # a constant's counts from the end
        self._result = self._slot(top)
        self._key = tuple(self._steps), tuple((type(c) is bool, c) for c in self._constants), self._result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChannelFunction) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def _slot(self, value: Value) -> int:
        if not isinstance(value, Step | Input):
            self._constants.insert(0, value)
            return -len(self._constants)
        if isinstance(value, Step) and id(value) not in self._slots:
            args = tuple(map(self._slot, value.args))
            named = tuple((name, self._slot(arg)) for name, arg in value.named.items())
            self._slots[id(value)] = 2 + len(self._steps)
            self._steps.append((value.op, args, named))
        return self._slots[id(value)]

    def __call__(self, gate: float, up: float) -> float:
        values: list[Value] = [gate, up, *[None] * len(self._steps), *self._constants]
        for slot, (op, args, named) in enumerate(self._steps, start=2):
            values[slot] = FUNCTIONS[op](*[values[at] for at in args], **{name: values[at] for name, at in named})
        return float(values[self._result])

    def is_linear_in_up(self) -> bool:
        return all(abs(self(gate, -60.0) + 120 * self(gate, 0.5)) < 1e-6 for gate in (-1.0, 0.4, 3.0))
