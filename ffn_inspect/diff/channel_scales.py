"""A scale for each channel that was moved between up and down, as AWQ does."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.diff.distance import Distance, Lines, relative_error
from ffn_inspect.diff.mapped import Mapped, scaled_columns, scaled_rows
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS, activate
from ffn_inspect.layouts.dtypes import Floats

_IN_THE_WAY = {
    "norm": "the norm within the FFN",
    "clipping": "the clipping",
    "convolution": "the convolution",
    "rounding": "the rounding",
}
_STEP = "between up and down"
_SUSPECTS = 64  # columns that are read again


def obstacle(ffn: LayerFfn, scales: Floats, rounding: float) -> str | None:
    """What keeps these scales on the outputs of up from reaching down as scales, within that relative error."""
    for extra in ffn.extras:
        if extra.kind in (*_IN_THE_WAY, "adapter", "activation") or "step" in extra.values:
            return _IN_THE_WAY.get(extra.kind, "what lies between them")
    form = ffn.form
    if not form.is_known:
        return None
    if form.gated:
        if form.limit is not None or form.linear_beta is not None:
            return "the clamp"
        return "the offset of up" if form.up_offset else None
    if form.activation not in FIXED_ACTIVATIONS:
        return "the learned activation"
    # ReLU lets any positive scale through. GELU lets one near 1 through nearly.
    u = np.linspace(-3, 3, 13, dtype=np.float32)[:, None] * np.ones_like(scales)
    usual: Any = activate(form, u)  # type: ignore[arg-type]
    scaled: Any = activate(form, u * scales)  # type: ignore[arg-type]
    is_passed = relative_error(scaled / scales ** _degree(ffn), usual) <= max(rounding, 1e-5)
    return None if is_passed else f"the activation, {form.activation}"


def _degree(ffn: LayerFfn) -> int:
    """The power of the scale that reaches down."""
    return 2 if not ffn.form.gated and ffn.form.activation == "relu2" else 1


def fit_scales(up: Distance, gate: Distance | None) -> Floats:
    """By up's rows, which have scales of their own in every format.

    Coarse rounding shrinks every matrix a little. Gate shows by how much.
    """
    shrinkage = gate.factor if gate and 0.8 < gate.factor < 0.99 else 1.0
    return own_factors(up.rows, shrinkage)


def own_factors(lines: Lines, shrinkage: float = 1.0) -> Floats:
    """A line that is not A's at all keeps 1."""
    return np.where(np.abs(lines.cosines) > 0.5, lines.factors / shrinkage, 1).astype(np.float32)


def with_scales(parts: Mapping[str, Matrix], scales: Floats, ffn: LayerFfn) -> dict[str, Mapped]:
    """The parts of A that the scales touch, as B should have them."""
    moved: dict[str, Mapped] = {"up": scaled_rows(parts["up"], scales, _STEP)}
    if "up_bias" in parts and parts["up_bias"].shape[0] == len(scales):
        moved["up_bias"] = scaled_rows(parts["up_bias"], scales, _STEP)
    return moved | {"down": scaled_columns(parts["down"], scales ** -_degree(ffn), _STEP)}


def not_undone(expected: Matrix, b: Matrix, columns: Lines) -> list[int]:
    """The columns that are still multiples of what they should be.

    Clipping shrinks the largest columns by up to a half, and calibration shrinks a few others, but nothing grows them.
    """
    may_be_clipped = columns.b > 2 * np.median(columns.b)
    is_off = (columns.factors > 1.25) | (columns.factors < np.where(may_be_clipped, 0.4, 0.6))
    # Where all columns are somewhat off, they are judged as a whole.
    is_off &= np.abs(columns.factors - 1) > 6 * np.median(np.abs(columns.factors - 1))
    is_sure = (np.abs(columns.cosines) > 0.8) & (np.abs(columns.factors - 1) > 8 * columns.uncertainties)
    suspects = np.flatnonzero(is_off & is_sure)[:_SUSPECTS]
    if not len(suspects):
        return []
    ours, theirs = (np.concatenate([m.values(slab)[:, suspects] for slab in m.slabs()]).T for m in (expected, b))
    found = zip(suspects.tolist(), ours, theirs, strict=True)
    return [column for column, one, other in found if _is_shared(one, other, columns.factors[column])]


def _is_shared(ours: Floats, theirs: Floats, factor: float) -> bool:
    """The rounding of one huge value gives its column a factor too, but the others do not share it."""
    rest = np.argsort(np.abs(ours))[: len(ours) - len(ours) // 16]
    own = float(ours[rest] @ theirs[rest] / (ours[rest] @ ours[rest]))
    return abs(own - factor) < abs(factor - 1) / 3
