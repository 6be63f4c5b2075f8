"""Compare the values of one FFN or one expert, and its output on shared probes, in one pass over each matrix."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec import Struct

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.checkpoint.matrices import Matrix, open_weight
from ffn_inspect.compute.extras import Extras, load_extras
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.diff.classify_change import classify
from ffn_inspect.diff.distance import relative_error
from ffn_inspect.diff.rearranged import FAR, find_rearrangement
from ffn_inspect.diff.results import Verdict
from ffn_inspect.errors import InspectError
from ffn_inspect.forms import Form
from ffn_inspect.forms.formulas import hidden
from ffn_inspect.layouts.dtypes import Floats

PROBES = 16
_REORDERED = "the outputs agree, so its channels are in another order"

Parts = Mapping[str, Matrix]


class Function(Struct, frozen=True):
    """All that one side does around the products of its matrices."""

    form: Form
    extras: Extras


def function_of(checkpoint: Checkpoint, ffn: LayerFfn) -> Function | None:
    """`None` if the FFN cannot be recomputed. Its weights can still be compared."""
    has_misfit_bias = any(p.bias and p.bias.shape[-1:] != (p.stored_outputs,) for p in ffn.projections.values())
    if ffn.form.name == "unknown" or has_misfit_bias or ffn.extra("convolution"):
        return None
    try:
        return Function(ffn.form, load_extras(ffn.extras, lambda w: open_weight(checkpoint, w).stored.whole()))
    except InspectError:
        return None


@lru_cache(4)
def probes(hidden_size: int) -> Floats:
    """Of unit variance, as a norm before the FFN leaves them."""
    return np.random.default_rng(0).standard_normal((PROBES, hidden_size), np.float32)


class MemberComparison:
    """Of two FFNs or experts whose parts agree in shape. `functions` is empty unless both can be recomputed."""

    def __init__(self, a: Parts, b: Parts, functions: Sequence[Function], tolerance: float | None) -> None:
        self._a, self._b = a, b
        self._functions = functions
        self._tolerance = tolerance
        self._verdicts: dict[str, Verdict] = {}
        self._unbiased: tuple[Floats, ...] = ()  # the products of the last projection

    def run(self) -> tuple[dict[str, Verdict], float | None]:
        """A verdict on each part, and the error of the output if it can be computed."""
        a, b = self._a, self._b
        error, outputs_agree = None, False
        if self._functions and ("gate" in a) == ("gate" in b):
            expected, found = self._outputs()
            error = 0.0 if np.array_equal(found, expected) else relative_error(found, expected)
            outputs_agree = relative_error(self._unbiased[1], self._unbiased[0]) < FAR
        for part in a:
            if part in b and part not in self._verdicts and a[part].shape == b[part].shape:
                self._classify(part)
        verdicts = {part: _explained(part, verdict, a, b) for part, verdict in self._verdicts.items()}
        if outputs_agree and verdicts["up"].relation == verdicts["down"].relation == "unrelated":
            for part, verdict in verdicts.items():
                if verdict.relation == "unrelated":
                    verdicts[part] = Verdict("changed", verdict.error, _REORDERED)
        return verdicts, error

    def _outputs(self) -> list[Floats]:
        x = [probes(self._a["up"].shape[1])] * 2
        gates = self._project("gate", x) if "gate" in self._a else [None, None]
        ups = self._project("up", x)
        sides: Iterable[tuple[Function, Any, Any]] = zip(self._functions, gates, ups, strict=True)
        h: list[Any] = [hidden(function.form, gate, up, function.extras.learned) for function, gate, up in sides]
        return self._project("down", h)

    def _project(self, role: str, inputs: Sequence[Floats]) -> list[Floats]:
        """Both sides' projections of their inputs. The matrices are judged on the way."""
        arriving = tuple(f.extras.before(role, x) for f, x in zip(self._functions, inputs, strict=True))
        self._unbiased = self._classify(role, arriving)
        outputs = []
        for function, parts, y in zip(self._functions, (self._a, self._b), self._unbiased, strict=True):
            if f"{role}_bias" in parts:
                y = y + parts[f"{role}_bias"].values().flatten()
            outputs.append(function.extras.after(role, y))
        return outputs

    def _classify(self, part: str, inputs: tuple[Floats, ...] = ()) -> tuple[Floats, ...]:
        a, b = self._a[part], self._b[part]
        self._verdicts[part], products = classify(a, b, self._tolerance, inputs)
        a.stored.release()
        b.stored.release()
        return products


def _explained(part: str, verdict: Verdict, a: Parts, b: Parts) -> Verdict:
    if verdict.is_same:
        return verdict
    role = part.removesuffix("_bias")
    suffix = part.removeprefix(role)
    halves = {half: a[half + suffix] for half in ("gate", "up") if half + suffix in a}
    is_half = role in halves and [matrix.shape for matrix in halves.values()] == [b[part].shape] * 2
    return find_rearrangement(role, halves if is_half else {role: a[part]}, b[part]) or verdict
