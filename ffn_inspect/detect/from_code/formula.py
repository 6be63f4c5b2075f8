"""From the term that a down projection receives, back to the projections that widen: the FFN's form."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.catalog import Norm, Setting
from ffn_inspect.detect.from_code.factors import Scaled, with_factors
from ffn_inspect.detect.from_code.identify import MOST_CONSTANTS, identify
from ffn_inspect.detect.from_code.interpreter.kernels import KERNEL
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.projections import (
    RESHAPES,
    TRANSPOSES,
    Matrix,
    before_picks,
    picks_tokens,
)
from ffn_inspect.detect.from_code.interpreter.values import Either, Place, Term, Value, is_term, keys_of
from ffn_inspect.detect.from_code.norms import identified_norm
from ffn_inspect.detect.from_code.scalars import FUNCTIONS
from ffn_inspect.detect.from_code.side_steps import changes_values, past_side_step
from ffn_inspect.detect.from_code.steps import ChannelFunction, Input, Step
from ffn_inspect.forms import LEARNED_ACTIVATIONS, Form
from ffn_inspect.forms.fusion import Fused, fused_rows

_MOST_WAYS = 64
_MOST_OPERATIONS = 100
_ORDERS: tuple[Fused, ...] = ("gate_first", "up_first", "interleaved")


class NotFollowedError(Exception):
    """Its message is a doubt."""


class OddFormError(NotFollowedError):
    """What the code does is seen, and no known form or fused order has it."""


class Formula(Struct, frozen=True):
    form: Form  # without an activation if the function is none that we know
    gate: Matrix | None
    up: Matrix
    fused: Fused | None
    place: Place  # of the last operation before the down projection
    norm: Norm | None = None
    keys: tuple[str, ...] = ()  # of the config, whose values it uses
    activation_key: str | None = None
    doubt: str | None = None  # about a step that was passed over, or a branch that could not be followed
    has_side_step: bool = False
    factors: tuple[float, float] = (1.0, 1.0)  # on the outputs of gate and of up

    @property
    def essence(self) -> tuple[object, ...]:
        return self.form, self.gate and self.gate.parameter, self.up.parameter, self.fused, self.norm, self.factors


class _UndecidedError(Exception):
    def __init__(self, either: Either) -> None:
        self.either = either


def formula_of(machine: Machine, downs: list[Term]) -> Formula:
    """`downs` are all the uses of one down matrix. They have to agree, however each open branch is taken."""
    formulas: list[Formula] = []
    doubts: list[NotFollowedError] = []
    ways: list[tuple[Term, dict[int, int]]] = [(down, {}) for down in downs]
    for down, choices in islice(ways, _MOST_WAYS):
        try:
            formulas.append(_Way(machine, choices, down).formula())
        except _UndecidedError as error:
            ways += [(down, choices | {error.either.choice: at}) for at in range(len(error.either.options))]
        except NotFollowedError as error:
            doubts.append(error)
    if len(ways) > _MOST_WAYS:
        doubts.append(NotFollowedError(f"{downs[0].place} is reached in too many ways to follow"))
    if not formulas:
        raise next((doubt for doubt in doubts if not isinstance(doubt, OddFormError)), doubts[0])
    first = next((formula for formula in formulas if formula.doubt), formulas[0])
    for other in formulas:
        if other.essence != first.essence:
            raise NotFollowedError(f"{first.place} and {other.place} differ, and the config does not tell which is run")
    return replace(first, doubt=f"in one branch, {doubts[0]}") if doubts else first


class _Way:
    """The path to a down projection, with one option taken in each open branch."""

    def __init__(self, machine: Machine, choices: dict[int, int], down: Term) -> None:
        self._machine = machine
        self._choices = choices
        self._down = down
        self._passed: list[Term] = []  # the steps that are no part of any form
        self._steps: dict[tuple[int, range | None], Value] = {}
        self._inputs: list[Input] = []
        self._constants: list[Value] = []
        self._keys: list[str] = []
        self._transposes: list[Term] = []
        self._kernels: list[Term] = []
        self._rewritten: list[Term] = []  # kept, so that their ids are not used again

    def formula(self) -> Formula:
        down = self._down
        last = self._chosen(down.args[0])
        norm = _norm_of(self._machine, last)
        if norm:
            last = self._chosen(last.args[0])
        top = self._followed(last, None, down.place)
        matrices = [down.args[1], *(each.matrix for each in self._inputs)]
        if self._transposes and not any(matrix.is_convolution for matrix in matrices):
            self._passed += self._transposes
        if not self._inputs or len(self._inputs) > 2 or len(set(self._constants)) > MOST_CONSTANTS:
            raise NotFollowedError(f"{down.place} takes neither one projection nor the product of two")
        if len({id(each.source) for each in self._inputs}) > 1:
            raise NotFollowedError(f"at {down.place}, gate and up may have different inputs")
        if any(len(each.channels) != down.args[1].inputs for each in self._inputs):
            raise NotFollowedError(f"at {down.place}, the projections do not fit one another")
        # Each constant adds points at which to evaluate each step, and forms to try.
        self._machine.spend_on(range((len(self._steps) + len(set(self._constants)) ** 2) * 40))
        form, scaled_gate, scaled_up = self._identified(top, last.place)
        gate, up = scaled_gate and scaled_gate.input, scaled_up.input
        keys = keys_of(*self._constants)
        formula = Formula(form, None, up.matrix, None, last.place, norm, keys, next(iter(self._keys), None))
        formula = replace(formula, doubt=next(self._doubts(matrices), None), has_side_step=bool(self._passed))
        formula = replace(formula, factors=(scaled_gate.factor if scaled_gate else 1.0, scaled_up.factor))
        if gate and gate.matrix.parameter is up.matrix.parameter:
            return replace(formula, fused=_order(gate, up, last.place))
        if any(each.channels != range(each.matrix.outputs) for each in self._inputs):
            raise NotFollowedError(f"{last.place} uses only a part of a projection")
        return replace(formula, gate=gate and gate.matrix)

    def _doubts(self, matrices: list[Matrix]) -> Iterator[str]:
        yield from (str(_not_followed(term)) for term in self._passed)
        for kernel in self._kernels:
            yield f"{kernel.place} is in a Triton kernel, whose grid and masks are not followed"
        for matrix in matrices:
            if matrix.altered_at:
                yield f"{matrix.altered_at} alters the weights before they are used, which is not followed"

    def _identified(self, top: Value, place: Place) -> tuple[Form, Scaled | None, Scaled]:
        """A constant that a form has of its own is no factor, so the projections are first taken as they are."""
        if len(self._inputs) == 1:
            is_named = isinstance(top, Step) and top.op == "activation" and top.args[0] is self._inputs[0]
            if is_named and top.args[1] in LEARNED_ACTIVATIONS:
                return Form(False, str(top.args[1])), None, Scaled(self._inputs[0], self._inputs[0])
        orders = _orders([Scaled(each, each) for each in self._inputs])
        scaled = with_factors(top, self._inputs)
        scaled_orders = _orders(scaled) if any(each.factor != 1 for each in scaled) else []
        try:
            constants = tuple(map(float, self._constants))
            for gate, up in (*orders, *scaled_orders):
                function = ChannelFunction(top, gate.value if gate else None, up.value)
                if form := identify(function, gate is not None, constants):
                    return form, gate, up
            linear = [
                (g, u) for g, u in orders if g is None or ChannelFunction(top, g.value, u.value).is_linear_in_up()
            ]
        except (ArithmeticError, LookupError, TypeError, ValueError):
            raise NotFollowedError(f"what {place} computes cannot be evaluated") from None
        if len(linear) != 1:
            raise OddFormError(f"what {place} computes is none of the known forms")
        return Form(linear[0][0] is not None, None), *linear[0]

    def _chosen(self, value: Value) -> Value:
        while isinstance(value, Either):
            if value.choice not in self._choices:
                raise _UndecidedError(value)
            value = value.options[min(self._choices[value.choice], len(value.options) - 1)]
        return value

    def _followed(self, value: Value, channels: range | None, place: Place) -> Value:
        """A step, an input or a constant. `channels` are those of the value that are used, if not all."""
        value = self._chosen(value)
        if value is None or isinstance(value, str | bool):
            return value
        if isinstance(value, int | float):
            if abs(value) < 1e30:
                self._constants.append(value)
            return value
        if not isinstance(value, Term):
            raise NotFollowedError(f"{place} uses {getattr(value, 'path', 'a value')}, which is not followed")
        if (id(value), channels) not in self._steps:
            self._machine.spend()
            self._steps[id(value), channels] = None
            if len(self._steps) > _MOST_OPERATIONS:
                raise NotFollowedError(f"{place} takes more than {_MOST_OPERATIONS} operations")
            self._steps[id(value), channels] = self._step(value, channels)
        return self._steps[id(value), channels]

    def _step(self, term: Term, channels: range | None) -> Value:
        if projection := self._projection(term):
            source, matrix = projection.args
            found = Input(matrix, channels or range(matrix.outputs), _source(source))
            # Two products by one stack may be by different members, as when it holds gate and up.
            same = (each for each in self._inputs if each.matrix.parameter is matrix.parameter and not matrix.experts)
            if known := next((e for e in same if e.channels == found.channels and e.source is found.source), None):
                return known
            self._inputs.append(found)
            return found
        if term.op == KERNEL:
            self._kernels.append(term)
            return self._followed(term.args[0], channels, term.place)
        if term.op == "part":
            part = term.args[1]
            within = part[channels.start : channels.stop : channels.step] if channels else part
            if not within or within.step < 0:
                raise _not_followed(term)
            return self._followed(term.args[0], within, term.place)
        if term.op in (*RESHAPES, *TRANSPOSES) and term.args:
            if term.op in TRANSPOSES:
                self._transposes.append(term)
            return self._followed(term.args[0], channels, term.place)
        if self._down.args[1].experts and picks_tokens(term):
            return self._followed(before_picks(term), channels, term.place)
        if operand := past_side_step(self._machine, term, self._down.args[1]):
            self._passed.append(term)
            return self._followed(operand, channels, term.place)
        if term.op == "setitem" and is_term(term.args[1], "gt", "ge", "lt", "le"):
            return self._followed(self._as_where(term), channels, term.place)
        if term.op not in FUNCTIONS:
            # A projection that alters its weights is likely to round its input too, which is no part of the form.
            raise _not_followed(term, is_odd=changes_values(term) and not self._down.args[1].altered_at)
        if term.op == "activation":
            self._keys += keys_of(term.args[2])
        args = tuple(self._followed(arg, channels, term.place) for arg in term.args)
        heeded = {name: value for name, value in term.named.items() if name not in ("dtype", "device")}
        return Step(term.op, args, {name: self._followed(arg, channels, term.place) for name, arg in heeded.items()})

    def _as_where(self, assignment: Term) -> Term:
        """Of `y[mask] = x[mask]` or `y[mask] = 0`."""
        old, mask, new = assignment.args
        if is_term(new, "getitem") and new.args[1] is mask:
            new = new.args[0]
        self._rewritten.append(Term("where", (mask, new, old), assignment.place))
        return self._rewritten[-1]

    def _projection(self, term: Term) -> Term | None:
        """Some code adds the bias in a step of its own."""
        if term.op == "add" and len(term.args) == 2 and not term.named:
            for product, bias in (term.args, term.args[::-1]):
                product = self._chosen(product)
                while is_term(product, *RESHAPES) and product.args:
                    product = self._chosen(product.args[0])
                if is_term(product, "project") and is_bias(bias, product.args[1]):
                    return product  # type: ignore[no-any-return]
        return term if term.op == "project" else None


def _orders(inputs: list[Scaled]) -> list[tuple[Scaled | None, Scaled]]:
    """Each way to take them for gate and up."""
    return [(None, inputs[0])] if len(inputs) == 1 else [(inputs[0], inputs[1]), (inputs[1], inputs[0])]


def is_bias(value: Value, matrix: Matrix) -> bool:
    while is_term(value, "getitem", "expand", "expand_as", *RESHAPES) and value.args:
        value = value.args[0]
    return is_term(value, "parameter") and value.args[0][-1:] == (matrix.outputs,)


def _source(value: Value) -> Value:
    while is_term(value, *RESHAPES) and value.args:
        value = value.args[0]
    return value


def _not_followed(term: Term, is_odd: bool = False) -> NotFollowedError:
    error = OddFormError if is_odd else NotFollowedError
    return error(f"{term.place} has {term.op[:80]} before the down projection, which is not followed")


def _norm_of(machine: Machine, term: Value) -> Norm | None:
    if is_term(term, "norm") and len(term.args) == 4:
        kind, eps, module = term.args[1:]
    elif is_term(term, "layer_norm") and term.argument(2, "weight") is None and term.argument(3, "bias") is None:
        kind, eps, module = "layer", term.argument(4, "eps", 1e-5), None
    elif is_term(term, "rms_norm") and term.argument(2, "weight") is None:
        kind, eps, module = "rms", term.argument(3, "eps"), None
    else:
        return None
    if kind == "other":
        return identified_norm(machine, module)
    return Norm(kind, Setting(default=float(eps)) if isinstance(eps, float) else None)


def _order(gate: Input, up: Input, place: Place) -> Fused:
    for order in _ORDERS:
        rows = fused_rows(order, len(up.channels))
        if (gate.channels, up.channels) == (rows["gate"], rows["up"]) and up.matrix.outputs == 2 * len(up.channels):
            return order
    raise OddFormError(f"{place} takes gate and up from their matrix in an order that has no name")
