"""Put into an FFN's description what its projections are beyond plain matrices."""

from collections.abc import Mapping

from msgspec.structs import replace

from ffn_inspect.detect.from_code.compositions import composition_of
from ffn_inspect.detect.from_code.contents import Contents, Held
from ffn_inspect.detect.from_code.interpreter.projections import Matrix
from ffn_inspect.detect.from_code.projection_kinds import Preparation


def with_unusual_projections(held: Held, by_role: Mapping[str, Matrix | None], contents: Contents) -> Held | None:
    """`None` if a matrix is made of parameters that cannot be named."""
    matrices = {role: matrix for role, matrix in by_role.items() if matrix and (matrix.made_of or matrix.preparation)}
    if not matrices:
        return held
    ffn = held.ffn
    prefix = f"{ffn.path}." if ffn.path else ""
    composed = {role: matrix for role, matrix in matrices.items() if matrix.made_of}
    compositions = [composition_of(role, matrix, contents, prefix) for role, matrix in composed.items()]
    if None in compositions:
        return None
    preparations = [(role, _from(prefix, m.preparation)) for role, m in matrices.items() if m.preparation]
    ffn = replace(ffn, compositions=tuple(filter(None, compositions)), preparations=tuple(preparations))
    ffn = ffn.doubted(tuple(each.doubt for each in ffn.compositions if each.obstacle))
    if ffn.shape and ffn.shape.biases is not None:
        is_biased = dict.fromkeys(ffn.shape.biases, True) | {role: bool(m.biases) for role, m in composed.items()}
        ffn = replace(ffn, shape=replace(ffn.shape, biases=tuple(role for role in by_role if is_biased.get(role))))
    firsts = (factor.parameter for matrix in composed.values() for factor in matrix.made_of[:-1])
    return replace(held, ffn=ffn, parameters=(*held.parameters, *firsts))


def _from(prefix: str, preparation: Preparation) -> Preparation:
    norm = preparation.norm
    if norm is None:
        return preparation
    weight, bias = (name and name.removeprefix(prefix) for name in (norm.weight, norm.bias))
    return replace(preparation, norm=replace(norm, weight=weight, bias=bias))
