"""The steps from a mixture's input to its router's logits."""

from typing import Literal, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.projections import RESHAPES, TRANSPOSES, Matrix
from ffn_inspect.detect.from_code.interpreter.values import Either, Term, Value, is_module, is_term, terms_in
from ffn_inspect.detect.from_code.norms import identified_norm
from ffn_inspect.detect.from_code.surroundings import MOVES, PICKS, origins
from ffn_inspect.detect.routing.rule import MATRIX_STEPS, ActivationStep, NetworkStep, Routing

_ACTIVATIONS = get_args(ActivationStep)
_FACTORS = ("times", "times_exp", "over")
_MOST_STEPS = 16
_TINY = 1e-5  # a smaller floor under a divisor only guards against zero
_NEGLIGIBLE = 1e-7  # if it is added to a divisor of about 1


class Step(Struct, frozen=True):
    name: NetworkStep
    weight: Term | None = None
    bias: Term | None = None
    is_turned: bool = False
    bounds: tuple[float | None, float | None] | None = None  # to which the weight is clamped
    eps: float | None = None


class Logits(Struct, frozen=True):
    steps: tuple[Step, ...] = ()
    count: int = 0  # the outputs of its last matrix
    scale: float = 1.0
    cap: float = 0.0
    is_certain: bool = True  # no branch is open on the way, and it begins at what the experts read
    expert_scale: Term | None = None  # the weight of a norm of the scores

    @property
    def tensors(self) -> set[Term]:
        return {tensor for step in self.steps for tensor in (step.weight, step.bias) if tensor}

    @property
    def ends_in_a_biased_score(self) -> bool:
        """Such a sum mostly serves to choose, and seldom to weigh."""
        names = [step.name for step in self.steps]
        return names[-1] == "plus" and len(names) > 1 and names[-2] in (*_ACTIVATIONS, "softmax")

    def rule(self, **fields: Value) -> Routing:
        names = tuple(step.name for step in self.steps)
        network = () if names == ("linear",) else names
        return Routing(network=network, logit_scale=self.scale, logit_cap=self.cap, **fields)

    def followed_by(self, step: Step) -> "Logits | None":
        """A rule has its constants after all steps, so they must be able to pass this one."""
        lets_a_scale_pass = step.name in _FACTORS or (step.name in MATRIX_STEPS and step.bias is None)
        if self.cap or (self.scale != 1 and not lets_a_scale_pass) or len(self.steps) >= _MOST_STEPS:
            return None
        if step.eps is not None and any(each.eps not in (None, step.eps) for each in self.steps):
            return None
        return replace(self, steps=(*self.steps, step))


class LogitWays:
    """Follows the values of one forward back to what the experts read. `routed` are the experts' parameters."""

    def __init__(self, machine: Machine, trace: list[Term], routed: set[Term], experts: int) -> None:
        self.experts = experts
        self._machine, self._trace, self._routed = machine, trace, routed
        self._known: dict[int, Logits | None] = {}
        uses = [term for term in trace if term.op == "project" and term.args[1].parameter in routed]
        widening = [use for use in uses if use.args[1].inputs == uses[0].args[1].inputs]
        given = {term for use in widening for term in origins(use.args[0], PICKS)}
        latent = {term for each in given if each.op == "project" for term in origins(each.args[0], PICKS)}
        self.inputs = given | latent  # what the experts see, or see a projection of

    def of(self, value: Value) -> Logits | None:
        """If the value has a logit for each expert, and perhaps for further choices."""
        way = self._way_to(value)
        return way if way and way.count >= self.experts > 0 else None

    def _way_to(self, value: Value) -> Logits | None:
        value = bare(value)
        if id(value) not in self._known:
            self._known[id(value)] = None
            self._known[id(value)] = self._computed(value)
        return self._known[id(value)]

    def _computed(self, value: Value) -> Logits | None:
        starts = origins(value, MOVES)
        if starts and self.inputs.issuperset(starts):
            return Logits()
        if isinstance(value, Either):
            way = next(filter(None, map(self._way_to, value.options)), None)
            return way and replace(way, is_certain=False)
        if not isinstance(value, Term) or not value.args:
            return None
        if value.op == "project":
            return self._projected(value)
        factor, operand = constant_factor(value)
        if factor is not None:
            return self._scaled(operand, factor) if factor > 0 else None
        for step, operand in self._readings(value):
            if way := self._way_to(operand):
                return way.followed_by(step)
        return None

    def _projected(self, term: Term) -> Logits | None:
        matrix, bias = term.args[1], term.named.get("bias")
        if matrix.parameter in self._routed or matrix.is_convolution or matrix.experts:
            return None
        if matrix.altered_at and not self._has_unit_rows(matrix):
            return None
        name: NetworkStep = "cosine" if matrix.altered_at else "linear"
        step = Step(name, matrix.parameter, _stored(bias), is_turned=matrix.transposed)
        before = self._way_to(term.args[0])
        way = before and before.followed_by(step)
        if way is None:  # what it reads is open, but its outputs may still be logits
            way = Logits((step,), is_certain=False)
        return replace(way, count=matrix.outputs, is_certain=way.is_certain and (bias is None) == (step.bias is None))

    def _has_unit_rows(self, matrix: Matrix) -> bool:
        """Whether all that this forward does to the matrix is to normalise each output's weights."""
        changed, changes = {matrix.parameter}, []
        for term in self._trace:
            if term.op != "attribute" and any(isinstance(arg, Term) and arg in changed for arg in term.args):
                changed.add(term)
                changes += [] if term.op in TRANSPOSES else [term]
        if len(changes) != 1 or changes[0].op != "normalize" or changes[0].args[0] is not matrix.parameter:
            return False
        axes = (0, -2) if matrix.transposed else (1, -1)
        return _power_of_normalize(changes[0]) == 2 and changes[0].argument(2, "dim", 1) in axes

    def _scaled(self, operand: Value, factor: float) -> Logits | None:
        inner = bare(operand)
        if is_term(inner, "tanh") and (capped := self._way_to(inner.args[0])) and capped.count and not capped.cap:
            return replace(capped, scale=float(f"{capped.scale * factor:.12g}"), cap=factor)
        way = self._way_to(operand)
        return replace(way, scale=way.scale * factor) if way and not way.cap else None

    def _readings(self, term: Term) -> list[tuple[Step, Value]]:
        """The steps that the term may be, each with what it would act on."""
        x = term.args[0]
        if activation := _activation(term):
            return [(Step(activation), x)]
        if term.op == "softmax" and _is_last_axis(term.argument(1, "dim"), x):
            return [(Step("softmax"), x)]
        if norm := self.norm_in(term):
            return [(norm, x)]
        if divisor := divisor_of(term):
            names: dict[str, NetworkStep] = {"l2": "l2_norm", "sum": "over_sum", "std": "over_std"}
            is_plain = divisor.kind in names and divisor.guard <= _NEGLIGIBLE and _is_last_axis(divisor.axis, x)
            return [(Step(names[divisor.kind]), x)] if is_plain else []
        if term.op not in ("add", "mul", "div") or len(term.args) != 2 or term.named:
            return []
        orders = [term.args] if term.op == "div" else [term.args, term.args[::-1]]
        return [(step, operand) for operand, other in orders if (step := _with_stored_values(term.op, other))]

    def norm_in(self, term: Term) -> Step | None:
        if term.op == "norm" and is_module(term.args[-1]):
            kind, eps, module = term.args[1:]
            if kind == "other":
                norm = identified_norm(self._machine, module)
                kind, eps = norm.type, norm.eps and norm.eps.default
            weight, bias = _first_of(module.names, "weight", "gamma", "scale"), _first_of(module.names, "bias", "beta")
        elif term.op == "layer_norm":
            kind, eps = "layer", term.argument(4, "eps", 1e-5)
            weight, bias = term.argument(2, "weight"), term.argument(3, "bias")
        elif term.op == "rms_norm":
            kind, eps, weight, bias = "rms", term.argument(3, "eps"), term.argument(2, "weight"), None
        else:
            return None
        if kind == "rms" and eps is None:
            eps = 2.0**-23  # torch's default in float32
        are_stored = all(each is None or is_term(each, "parameter") for each in (weight, bias))
        if kind not in ("rms", "layer") or not isinstance(eps, float) or not are_stored:
            return None
        eps = float(eps)  # one from the config is of a subclass, which JSON cannot hold
        return Step("rms_norm", weight, eps=eps) if kind == "rms" else Step("layer_norm", weight, bias, eps=eps)


class Divisor(NamedTuple):
    """What a tensor is divided by, if that is computed from the tensor itself."""

    kind: Literal["sum", "l1", "l2", "std"]
    axis: Value
    guard: float = 0.0  # added to it


def divisor_of(term: Term) -> Divisor | None:
    if term.op == "normalize" and (power := _power_of_normalize(term)):
        axis = term.argument(2, "dim", 1)
        return Divisor("l1" if power == 1 else "l2", axis) if axis in (-1, 1) else None
    if term.op != "div" or len(term.args) != 2 or term.named:
        return None
    guard, by = constant_and_other(bare(term.args[1]), "add")
    if is_term(by, "clamp", "clamp_min") and by.argument(2, "max") is None:
        floor = by.argument(1, "min")
        is_a_tensor = any(each.op in ("parameter", "buffer", "tensor") for each in terms_in(floor))
        if is_a_tensor or (isinstance(floor, int | float) and floor > _TINY):
            return None
        by = by.args[0]
    by = bare(by)
    if not is_term(by, "sum", "norm", "std") or not by.args or bare(by.args[0]) is not bare(term.args[0]):
        return None
    axis = by.argument(2 if by.op == "norm" else 1, "dim")
    if axis not in (-1, 1) or (guard or 0) < 0:
        return None
    if by.op == "norm":
        power = by.argument(1, "p", 2)
        return Divisor("l1" if power == 1 else "l2", axis, guard or 0.0) if power in (1, 2) else None
    if by.op == "std" and (len(by.args) > 2 or by.named.keys() - {"dim", "keepdim"}):
        return None
    return Divisor("sum" if by.op == "sum" else "std", axis, guard or 0.0)


def _power_of_normalize(term: Term) -> int | None:
    power, floor = term.argument(1, "p", 2), term.argument(3, "eps", 0)
    return int(power) if power in (1, 2) and isinstance(floor, int | float) and floor <= _TINY else None


def _is_last_axis(axis: Value, x: Value) -> bool:
    """Axis 1 is, once the batch has been flattened."""
    return bool(axis == -1 or (axis == 1 and any(term.op in RESHAPES for term in terms_in(x))))


def _activation(term: Term) -> NetworkStep | None:
    name = term.args[1] if term.op == "activation" else term.op
    if term.op == "gelu":
        name = {"none": "gelu", "tanh": "gelu_tanh"}.get(term.argument(1, "approximate", "none"))
    return next((step for step in _ACTIVATIONS if step == name), None)


def _with_stored_values(op: str, other: Value) -> Step | None:
    """A temperature may be stored as its logarithm, and be clamped."""
    other = _reshaped(other)
    is_logarithm = is_term(other, "exp")
    if is_logarithm:
        other = other.args[0]
    bounds = None
    if is_term(other, "clamp", "clip"):
        bounds, other = (other.argument(1, "min"), other.argument(2, "max")), other.args[0]
        if bounds == (None, None) or not all(isinstance(bound, int | float | None) for bound in bounds):
            return None
        low, high = (None if bound is None else float(bound) for bound in bounds)
        bounds = low, high
    weight = _stored(other)
    if weight is None or (is_logarithm and op != "mul"):
        return None
    names: dict[str, NetworkStep] = {"add": "plus", "mul": "times_exp" if is_logarithm else "times", "div": "over"}
    return Step(names[op], weight, bounds=bounds)


def _stored(value: Value) -> Term | None:
    value = _reshaped(value)
    return value if is_term(value, "parameter", "buffer") else None


def _reshaped(value: Value) -> Value:
    while is_term(value, *RESHAPES) and value.args:
        value = value.args[0]
    return value


def _first_of(members: dict[str, Value], *names: str) -> Term | None:
    return next((members[name] for name in names if is_term(members.get(name), "parameter")), None)


def constant_factor(term: Term) -> tuple[float | None, Value]:
    if term.op == "div" and len(term.args) == 2 and isinstance(term.args[1], int | float) and term.args[1]:
        return None if term.named else 1 / float(term.args[1]), term.args[0]
    return constant_and_other(term, "mul")


def constant_and_other(term: Value, op: str) -> tuple[float | None, Value]:
    if is_term(term, op) and len(term.args) == 2:
        for constant, other in (term.args, term.args[::-1]):
            if isinstance(constant, int | float):
                return float(constant), other
    return None, term


def bare(value: Value) -> Value:
    while is_term(value, *MOVES) and value.args:
        value = value.args[0]
    return value
