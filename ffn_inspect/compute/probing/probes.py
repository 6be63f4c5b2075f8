"""Inputs that make an FFN show its form, and errors measured at each scale apart.

Small inputs tell activations apart and large ones reach the clamps. In one sum, the large would drown the small.
"""

import math
from collections.abc import Iterable

import torch
from msgspec import Struct
from torch import Tensor

from ffn_inspect.compute.extras import Extras
from ffn_inspect.compute.forward import Matrices
from ffn_inspect.forms import Form
from ffn_inspect.groups import by_key

SCALES = (0.1, 1.0, 3.0, 10.0, 40.0)  # standard deviations of `g`, or of `u` where there is no gate
TOKENS = 25  # five at each scale; a square number, so that they can pass for an image
_ROWS_SAMPLED = 256


class Ruler(Struct, frozen=True):
    """Relates the size of an FFN's input to the scale of its pre-activations."""

    gain: float
    scales: tuple[float, ...] = SCALES
    kernel: int = 1  # how many tokens the matrix reads at once

    @property
    def scales_of_probes(self) -> list[float]:
        return [scale for scale in self.scales for _ in range(TOKENS // len(self.scales))]

    def spread(self, directions: Tensor) -> Tensor:
        """`TOKENS` directions on the CPU, stretched so that equally many lie at each scale."""
        sizes = torch.tensor(self.scales_of_probes) / self.gain
        return directions / rms(directions)[:, None] * sizes[:, None]

    def scales_of(self, x: Tensor) -> list[float]:
        """The scale that each token is nearest to."""
        distances = (self.gain * rms(x.double()).cpu()[:, None] / torch.tensor(self.scales)).log().abs()
        return [self.scales[nearest] for nearest in distances.argmin(-1).tolist()]


def ruler_for(matrices: Matrices, extras: Extras, forms: Iterable[Form]) -> Ruler:
    (ruler,) = rulers_for(matrices, extras, forms)
    return ruler


def rulers_for(matrices: Matrices, extras: Extras, forms: Iterable[Form]) -> list[Ruler]:
    """One for each expert of a batch. The largest scale lies well beyond any cap that one of the forms has."""
    name, matrix = ("up", matrices.up) if matrices.gate is None else ("gate", matrices.gate)
    factor = gain_of(torch.as_tensor(extras.factors.get(name, 1.0)).reshape(-1, 1))
    caps = [4 * form.limit for form in forms if form.limit]
    scales = *SCALES[:-1], max([SCALES[-1], *caps])
    return [Ruler(gain * factor, scales, extras.kernel) for gain in _gains_of(matrix)]


def gain_of(matrix: Tensor) -> float:
    """The standard deviation of the outputs, for inputs of standard deviation 1. It is 1 for a useless matrix."""
    (gain,) = _gains_of(matrix)
    return gain


def _gains_of(matrices: Tensor) -> list[float]:
    """Summed in float64, so that the float32 probes that follow from them are the same on every device."""
    rows = matrices[..., :: max(1, matrices.shape[-2] // _ROWS_SAMPLED), :]
    norms = torch.linalg.vector_norm(rows, dim=(-2, -1), dtype=torch.float64).flatten().tolist()
    return [norm / math.sqrt(rows.shape[-2]) if 0 < norm < math.inf else 1.0 for norm in norms]


def noise(tokens: int, width: int, seed: int = 0) -> Tensor:
    """Drawn on the CPU, so that every device gets the same."""
    return torch.randn(tokens, width, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def probes_for(matrices: Matrices, ruler: Ruler) -> Tensor:
    directions = noise(TOKENS, matrices.up.shape[-1] // ruler.kernel)
    return castable(ruler.spread(directions)).to(matrices.up.device)


def one_probe_a_scale(matrices: Matrices, rulers: list[Ruler]) -> Tensor:
    """[experts, scales, hidden]. Each points against the one before, so that no channel is shut for all of them."""
    per_scale = TOKENS // len(SCALES)
    signs = torch.tensor([(-1.0) ** (token // per_scale) for token in range(TOKENS)])
    directions = signs[:, None] * noise(1, matrices.up.shape[-1] // rulers[0].kernel)
    probes = torch.stack([ruler.spread(directions)[::per_scale] for ruler in rulers])
    return castable(probes).to(matrices.up.device)


def castable(x: Tensor) -> Tensor:
    """Rounded so that an engine loses nothing by casting to bfloat16 or, within its range, to float16."""
    x = x.bfloat16()
    return torch.where(x.half().isfinite(), x.half().float(), x.float())


def errors_by_scale(found: Tensor, expected: Tensor, scales: list[float]) -> dict[float, float]:
    """Relative L2 error of the tokens at each scale. One at which both sides are zero says nothing, and is absent."""
    return errors_of_each(found[None], expected[None], scales)[0]


def errors_of_each(found: Tensor, expected: Tensor, scales: list[float]) -> list[dict[float, float]]:
    """`errors_by_scale` for each expert of a batch."""
    found, expected = found.double(), expected.double()
    squares = torch.stack([(found - expected).square().sum(-1), expected.square().sum(-1)], 1)
    return [_pooled(misses, sizes, scales) for misses, sizes in squares.tolist()]


def _pooled(misses: list[float], sizes: list[float], scales: list[float]) -> dict[float, float]:
    errors = {}
    for scale, tokens in sorted(by_key(range(len(scales)), scales.__getitem__).items()):
        wrong = sum(misses[token] for token in tokens)
        whole = sum(sizes[token] for token in tokens)
        if wrong or whole:
            errors[scale] = math.sqrt(wrong / whole) if whole and math.isfinite(wrong + whole) else math.inf
    return errors


def rms(x: Tensor) -> Tensor:
    return x.square().mean(-1).sqrt()
