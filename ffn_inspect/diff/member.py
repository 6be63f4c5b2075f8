"""Compare the values of one FFN or one expert, and its output on shared probes, in one pass over each matrix."""

from functools import lru_cache

import torch
from msgspec import Struct
from torch import Tensor

from ffn_inspect.compute.formulas import hidden, relative_error
from ffn_inspect.compute.forward import Extras, load_extras, widen
from ffn_inspect.compute.matrices import Matrices
from ffn_inspect.diff.judge import judge
from ffn_inspect.diff.matrix import Matrix
from ffn_inspect.diff.pairing import Pair, Side
from ffn_inspect.diff.rearranged import FAR, find_rearrangement
from ffn_inspect.diff.results import Verdict
from ffn_inspect.diff.values import values
from ffn_inspect.errors import InspectError
from ffn_inspect.forms import Form

PROBES = 16
_REORDERED = "the outputs agree, so its channels are in another order"

Parts = dict[str, Matrix]


@lru_cache(4)
def _probes(hidden_size: int) -> Tensor:
    """Of unit variance, as a norm before the FFN leaves them."""
    return torch.randn(PROBES, hidden_size, generator=torch.Generator().manual_seed(0))


class _Function(Struct, frozen=True):
    """All that one side does to the products of its matrices."""

    form: Form
    extras: Extras

    def inner(self, parts: Parts, gate: Tensor | None, up: Tensor) -> Tensor:
        # `widen` wants matrices, and those of the probes' own basis are the products that are at hand.
        biases = _bias(parts, "gate"), _bias(parts, "up")
        reduced = Matrices(None if gate is None else gate.T, up.T, up, *biases)
        h = hidden(self.form, *widen(reduced, torch.eye(PROBES), self.extras), self.extras.learned)
        return self.extras.norm(h) if self.extras.norm else h

    def output(self, parts: Parts, down: Tensor) -> Tensor:
        bias = _bias(parts, "down")
        return (down if bias is None else down + bias) * self.extras.factors.get("down", 1.0)


def _bias(parts: Parts, role: str) -> Tensor | None:
    return values(parts[f"{role}_bias"]).flatten() if f"{role}_bias" in parts else None


def _function(side: Side) -> _Function | None:
    if side.block is None or side.ffn.form.name == "unknown":
        return None
    if any(p.bias and p.bias.shape[-1:] != (p.outputs,) for p in side.block.projections.values()):
        return None
    try:
        return _Function(side.ffn.form, load_extras(side.checkpoint, side.block))
    except InspectError:  # it cannot be recomputed, but its weights can still be compared
        return None


class MemberComparer:
    """For the members of one pair of blocks."""

    def __init__(self, pair: Pair, tolerance: float | None) -> None:
        self.tolerance = tolerance
        one, other = _function(pair.a), _function(pair.b)
        self.functions = (one, other) if one and other else None

    def compare(self, a: Parts, b: Parts) -> tuple[dict[str, Verdict], float | None]:
        """A verdict on each part, and the error of the output if it can be computed. The parts agree in shape."""
        verdicts: dict[str, Verdict] = {}

        def products(part: str, inputs: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, ...]:
            verdicts[part], found = judge(a[part], b[part], self.tolerance, inputs)
            a[part].sheet.release()
            b[part].sheet.release()
            return found or ()

        error, outputs_agree = None, False
        if self.functions and ("gate" in a) == ("gate" in b):
            x = _probes(a["up"].shape[1])
            gates = products("gate", (x, x)) if "gate" in a else (None, None)
            sides = list(zip(self.functions, (a, b), gates, products("up", (x, x)), strict=True))
            one, other = (function.inner(parts, gate, up) for function, parts, gate, up in sides)
            before_bias = products("down", (one, other))
            outputs_agree = bool(before_bias[0].any()) and relative_error(before_bias[1], before_bias[0]) < FAR
            downs = zip(sides, before_bias, strict=True)
            expected, found = (function.output(parts, down) for (function, parts, _, _), down in downs)
            error = 0.0 if torch.equal(found, expected) else relative_error(found, expected)
        for part in a:
            if part in b and part not in verdicts and a[part].shape == b[part].shape:
                products(part)
        explained = {part: _explained(part, verdict, a, b) for part, verdict in verdicts.items()}
        if outputs_agree and explained["up"].relation == explained["down"].relation == "unrelated":
            explained |= {
                p: Verdict("changed", v.error, _REORDERED) for p, v in explained.items() if v.relation == "unrelated"
            }
        return explained, error


def _explained(part: str, verdict: Verdict, a: Parts, b: Parts) -> Verdict:
    if verdict.is_same or (verdict.error or 0) < FAR:
        return verdict
    role, separator, kind = part.partition("_")
    halves = {half: a[name] for half in ("gate", "up") if (name := half + separator + kind) in a}
    is_half = role in halves and [matrix.shape for matrix in halves.values()] == [b[part].shape] * 2
    return find_rearrangement(role, halves if is_half else {role: a[part]}, b[part]) or verdict
