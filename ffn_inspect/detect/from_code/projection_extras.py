"""The extras of an FFN whose projections are more than plain matrices."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import asdict, replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.evidence import Basis
from ffn_inspect.detect.from_code.found import Code, CodeFfn
from ffn_inspect.detect.layer_ffn import Extra, LayerFfn, Unexplained
from ffn_inspect.detect.names import matrix_name
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.forms.rounding import Rounding
from ffn_inspect.groups import by_key
from ffn_inspect.wording import printable

_NORM_TITLES = {"rms": "RMSNorm", "layer": "LayerNorm"}


def projection_extras(read: CodeFfn, stored: Mapping[str, Weight]) -> Iterator[Extra]:
    """`stored` has the weights under its path, by their names from there on."""
    for is_blocks, alike in by_key(read.compositions, lambda composition: len(composition.factors) == 1).items():
        roles = [composition.role for composition in alike]
        yield Extra("factors", f"{', '.join(roles)}: stored {'block-diagonal' if is_blocks else 'as factors'}")
    preparations = dict(read.preparations)
    if read.shape and read.shape.fused and "up" in preparations:
        preparations = {"gate": preparations["up"]} | preparations
    norms = {role: each.norm for role, each in preparations.items() if each.norm}
    for (kind, eps), roles in by_key(norms, lambda role: (norms[role].type, norms[role].eps)).items():
        names = {f"{role}.{part}": getattr(norms[role], part) for role in roles for part in ("weight", "bias")}
        weights = {key: stored[name] for key, name in names.items() if name in stored}
        values: dict[str, float | str] = {"type": kind, "eps": eps, "projections": " ".join(roles)}
        yield Extra("norm", f"{', '.join(roles)}: {_NORM_TITLES[kind]} on the inputs", values, weights)
    for operand in ("inputs", "weights"):
        roundings = {role: getattr(each, f"of_{operand}") for role, each in preparations.items()}
        kinds = {role: (each, _storage(read, role, each, operand)) for role, each in roundings.items() if each}
        for (rounding, storage), roles in by_key(kinds, kinds.__getitem__).items():
            values = asdict(rounding) | {"of": operand, "projections": " ".join(roles), "stored": storage}
            text = f"{', '.join(roles)}: {operand} {rounding.text}"
            yield Extra("rounding", f"{text}, stored {storage}" if storage else text, values)


def _storage(read: CodeFfn, role: str, rounding: Rounding, operand: str) -> str:
    """How a matrix is stored, where that decides which of its weights share a size."""
    if operand != "weights" or read.shape is None:
        return ""
    is_transposed = rounding.by_row and read.shape.transposed[role == "down"]
    is_fused = role != "down" and read.shape.fused and (is_transposed or not rounding.by_row)
    return " and ".join(word for word, holds in (("transposed", is_transposed), ("fused", is_fused)) if holds)


def with_projection_extras(ffns: Sequence[LayerFfn], code: Code, neighbours: Neighbours) -> list[LayerFfn]:
    def completed(ffn: LayerFfn) -> LayerFfn:
        read = code.ffns.get(matrix_name(ffn.down.weight.name))
        if read is None or not (read.compositions or read.preparations):
            return ffn
        stored = {weight.name.removeprefix(f"{read.path}."): weight for weight in neighbours.under(read.path)}
        if doubt := next(_departures(ffn, read, stored), None):
            basis: Basis = "unknown" if ffn.basis == "unknown" else "inferred"
            return replace(ffn, doubts=(printable(doubt), *ffn.doubts), basis=basis)
        ffn = replace(ffn, extras=(*ffn.extras, *projection_extras(read, stored)))
        return _with_steps_between_factors(ffn, read)

    return list(map(completed, ffns))


def _with_steps_between_factors(ffn: LayerFfn, read: CodeFfn) -> LayerFfn:
    """The factors of such a projection are unexplained."""
    items = []
    for composition in (each for each in read.compositions if each.obstacle):
        for part in ffn.projections[composition.role].weight.parts:
            name = printable(part.name.removeprefix(f"{ffn.stack}.{ffn.layer}."))
            items.append(Unexplained("tensor", name, f"{name} is unexplained, as {composition.doubt}", part))
    return ffn.with_unexplained(items)


def _departures(ffn: LayerFfn, read: CodeFfn, stored: Mapping[str, Weight]) -> Iterator[str]:
    composed = {role for role, projection in ffn.projections.items() if projection.weight.factors}
    if composed != {composition.role for composition in read.compositions}:
        yield "the code builds its matrices from factors or blocks, and they are not stored so"
    for role, preparation in read.preparations:
        names = (preparation.norm.weight, preparation.norm.bias) if preparation.norm else ()
        for name in filter(None, names):
            if name not in stored or stored[name].shape != (ffn.projections.get(role, ffn.up).inputs,):
                yield f"{name} is not stored as the code builds it"
