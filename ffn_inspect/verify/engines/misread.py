"""The catalogue's rearrangements and misreadings, as flaws that are cheap enough to try on a real FFN."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.checkpoint.rearrangements import Misreading, Shuffle, moves, rearrangements
from ffn_inspect.checkpoint.rearrangements.entries import LOST
from ffn_inspect.checkpoint.rearrangements.positions import TURNS
from ffn_inspect.compute.forward import Matrices
from ffn_inspect.compute.probing.mistakes import Kind, Mistake
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.layouts.values import dequantized
from ffn_inspect.verify.assembled import as_one_ffn, is_in_matrices
from ffn_inspect.verify.engines.mistaken import Flaw
from ffn_inspect.verify.loaded_case import LoadedCase, Operands
from ffn_inspect.verify.reading import Parts, read_parts

Flaws = Iterator[tuple[Mistake, Flaw]]
Roles = tuple[str, ...]

_EXPERTS_KEPT = 16


def shuffled(loaded: LoadedCase, ffn: LayerFfn) -> Flaws:
    """Fused and sharded wrongly. Whole channels move, so the activations are moved in place of the matrices."""
    parts, width = _unread_parts(loaded, ffn), ffn.down.inputs
    if parts["up"].shape[0] != width:
        return
    for entry in moves(width, is_gated="gate" in parts):
        if not isinstance(entry, Shuffle):
            continue
        choices = entry.choices(parts)
        for roles in choices:
            sources = {role: torch.from_numpy(entry.channels(role, np.arange(width), width)) for role in roles}
            sources = {role: channels.to(loaded.device) for role, channels in sources.items()}
            hidden = partial(_into_moved_columns, sources["down"]) if "down" in roles else None
            flaw = Flaw(products=partial(_from_moved_rows, sources, entry.is_joint), hidden=hidden)
            yield _mistake(entry.text, roles, choices[0]), flaw


def _from_moved_rows(
    sources: dict[str, Tensor], is_joint: bool, gate: Tensor | None, up: Tensor
) -> tuple[Tensor | None, Tensor]:
    def moved(role: str, values: Tensor) -> Tensor:
        if role not in sources:
            return values
        right = torch.cat([gate, up], -1) if is_joint and gate is not None else values
        return right[:, sources[role]] * (sources[role] != LOST)

    return None if gate is None else moved("gate", gate), moved("up", up)


def _into_moved_columns(sources: Tensor, h: Tensor) -> Tensor:
    return torch.zeros_like(h).index_add_(1, sources.clamp(min=0), h * (sources != LOST))


def decoded_wrongly(loaded: LoadedCase, ffn: LayerFfn) -> Flaws:
    """Codes, scales, zero points and run-time transforms."""
    if loaded.first_expert or any(map(is_in_matrices, ffn.extras)) or (ffn.experts and ffn.role != "routed_experts"):
        return  # reading these again would not give the matrices that are computed with
    parts = _unread_parts(loaded, ffn)
    at_once = (loaded.routable.routing.top_k or 1) if ffn.role == "routed_experts" else 1
    read = lru_cache(_EXPERTS_KEPT)(partial(read_parts, loaded.checkpoint, ffn))

    # One mistake is tried in several sets of matrices in turn, and each matrix is decoded once for them all.
    @lru_cache(3 * min(at_once, _EXPERTS_KEPT))
    def decoded(text: str, expert: int | None, role: str) -> Tensor:
        return torch.from_numpy(entries[text].apply(read(expert), role)).to(loaded.device)

    def matrices(text: str, roles: Roles, operands: Operands) -> Matrices:
        return replace(operands.matrices, **{role: decoded(text, operands.expert, role) for role in roles})

    def with_stored_biases(text: str, roles: Roles, operands: Operands) -> Matrices:
        biases = {}
        for name, bias in read(operands.expert).items():
            if name in (f"{role}_bias" for role in roles):
                stored = bias.view_of(dequantized(bias.stored.raw()))
                biases[name] = torch.from_numpy(stored).flatten().to(loaded.device)
        return replace(matrices(text, roles, operands), **biases)

    sides = {transform.side for weight in ffn.inner_weights for transform in weight.transforms}
    entries = {entry.text: entry for entry in rearrangements(parts) if isinstance(entry, Misreading)}
    for text, entry in entries.items():
        choices = entry.choices(parts)
        for roles in choices:
            mistake = _mistake(text, roles, choices[0])
            yield mistake, Flaw(matrices=partial(matrices, text, roles))
            if entry.kind == "transform" and ffn.biases and "output" in sides:
                flaw = Flaw(matrices=partial(with_stored_biases, text, roles))
                yield replace(mistake, detail=f"{text}, and the biases taken as stored"), flaw


def turned_or_rounded(loaded: LoadedCase, ffn: LayerFfn) -> Flaws:
    """The catalogue's transposes go by each value's position, which would take minutes for a large matrix."""
    parts = _unread_parts(loaded, ffn)
    roles = tuple(role for role in ("gate", "up", "down") if role in parts)
    square, reshaped_after, reshaped_before = TURNS
    turns: dict[str, Callable[[Tensor], Tensor]] = {reshaped_after: lambda matrix: matrix.T.reshape(matrix.shape)}
    turns[reshaped_before] = lambda matrix: matrix.reshape(matrix.T.shape).T
    if len(set(parts["down"].shape)) == 1:
        turns = {square: turns[reshaped_after]}
    for text, turn in turns.items():
        for some in (roles, roles[:-1], ("down",)):
            yield _mistake(text, some, roles), Flaw(matrices=partial(_changed, turn, some))
    for name in ("bfloat16", "float16"):
        rounding = partial(_rounded, getattr(torch, name))
        yield Mistake(Kind.ROUNDED, name), Flaw(matrices=partial(_changed, rounding, roles))


def _rounded(dtype: torch.dtype, matrix: Tensor) -> Tensor:
    return matrix.to(dtype).float()


def _changed(change: Callable[[Tensor], Tensor], roles: Roles, operands: Operands) -> Matrices:
    return replace(operands.matrices, **{role: change(getattr(operands.matrices, role)) for role in roles})


def _unread_parts(loaded: LoadedCase, ffn: LayerFfn) -> Parts:
    if ffn.role == "routed_experts":
        return ffn.matrices(loaded.checkpoint, loaded.first_expert + loaded.expert_numbers[0])
    return (as_one_ffn(ffn) if ffn.experts else ffn).matrices(loaded.checkpoint)


def _mistake(text: str, roles: Roles, everywhere: Roles) -> Mistake:
    return Mistake(Kind.WEIGHTS, text, matrices=() if roles == everywhere else roles)
