"""One block of A against its counterpart in B, as running totals over the tokens of a text."""

import math

from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import normalize

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.diff.on_text.block import Output, block_output
from ffn_inspect.diff.on_text.inputs import NormCall, Norms
from ffn_inspect.diff.on_text.results import TextError
from ffn_inspect.diff.pairing import Counterparts
from ffn_inspect.diff.results import Gap, Place
from ffn_inspect.errors import InspectError

_AGREEMENT = 0.03  # above bfloat16's rounding


def block_place(place: Place) -> Place:
    """Routed experts stand for their whole mixture."""
    return replace(place, role="mixture") if place.role == "routed_experts" else place


class Comparison:
    """Both sides are computed alike and in float32, so that equal weights give no error in any model's dtype."""

    def __init__(
        self, pair: Counterparts, a: Checkpoint, b: Checkpoint, norms: Norms | None, rotation: Tensor | None
    ) -> None:
        """B's residual stream is A's times `rotation`."""
        self.norms = norms
        self._pair, self._a, self._b, self._rotation = pair, a, b, rotation
        self._place = block_place(pair.place)
        self._failure: str | None = None
        self._tokens = 0
        self._errors = 0.0  # the sum of each token's relative error
        self._error_squares = 0.0
        self._output_squares = 0.0
        self._rerouted: int | None = None

    def add(self, x: Tensor, y: Tensor, norm_call: NormCall | None, token_ids: Tensor, rows: int | None) -> None:
        """`x` and `y` are what the model's own block took and gave. Only the first `rows` are of the text."""
        if self._failure:
            return
        try:
            x_a, x_b = self._inputs(x, norm_call)
            ours = block_output(self._a, self._pair.a, x_a[:rows], token_ids)
            _require_reproduced(ours, y[:rows])
            theirs = block_output(self._b, self._pair.b, x_b[:rows], token_ids)
            if ours.y.shape != theirs.y.shape:
                raise InspectError("the two outputs differ in size")
        except InspectError as error:
            self._failure = error.message
        else:
            self._count(ours, theirs)

    def _inputs(self, x: Tensor, call: NormCall | None) -> tuple[Tensor, Tensor]:
        if self.norms is None:
            return x, x
        if call and call.path == self.norms.path:
            x_a = self.norms.a(call)
            if _typical_error(x_a, x) <= _AGREEMENT:
                return x_a, self.norms.b(call, self._rotation)
        raise InspectError("the norms differ, and the FFN's input is not just the output of its norm")

    def _count(self, ours: Output, theirs: Output) -> None:
        y = theirs.y if self._rotation is None else theirs.y @ self._rotation.T
        sizes = ours.y.double().norm(dim=-1)
        distances = (y.double() - ours.y).norm(dim=-1).nan_to_num(math.inf, math.inf)
        has_output = sizes > 0
        self._tokens += int(has_output.sum())
        self._errors += float((distances / sizes)[has_output].sum())
        self._error_squares += float(distances.square().sum())
        self._output_squares += float(sizes.square().sum())
        if ours.experts is not None and theirs.experts is not None and ours.experts.shape == theirs.experts.shape:
            differs = (ours.experts != theirs.experts).any(-1) & has_output
            self._rerouted = (self._rerouted or 0) + int(differs.sum())

    def result(self) -> TextError | Gap:
        if self._failure or not self._tokens:
            return Gap(self._failure or "the text does not reach it, or its output is zero", self._place)
        return TextError(
            self._place,
            error=self._errors / self._tokens,
            pooled_error=math.sqrt(self._error_squares / self._output_squares),
            rerouted=None if self._rerouted is None else self._rerouted / self._tokens,
        )


def _require_reproduced(ours: Output, seen: Tensor) -> None:
    """Up to a factor, which may follow the product. Some models keep shared experts outside the module of the rest."""
    if not bool(seen.isfinite().all()):
        raise InspectError("A's own output is not finite")
    candidates = [ours.y] if ours.routed is None else [ours.y, ours.routed]
    if not any(_typical_error(normalize(y, eps=1e-30), normalize(seen, eps=1e-30)) <= _AGREEMENT for y in candidates):
        raise InspectError("the detected formula does not give the output of A's own code")


def _typical_error(ours: Tensor, seen: Tensor) -> float:
    """The median over tokens, as rounding sends a few of them to other experts."""
    if ours.shape != seen.shape:
        return math.inf
    return float(((ours - seen).norm(dim=-1) / seen.norm(dim=-1).clamp(min=1e-30)).median())
