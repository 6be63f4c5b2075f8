"""The one catalogue of the ways in which converters and engines get a matrix wrong.

`diff` sets its entries against a source, and `verify` against an engine's output. `check` has neither, so it tries the
maps of `positions.py` that the entries are made of, in the same words.
"""

from collections.abc import Mapping

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.checkpoint.rearrangements.entries import Kind, Misreading, Rearrangement, Reshape, Shuffle
from ffn_inspect.checkpoint.rearrangements.misreadings import misreadings
from ffn_inspect.checkpoint.rearrangements.moves import moves

__all__ = ["Kind", "Misreading", "Rearrangement", "Reshape", "Shuffle", "misreadings", "moves", "rearrangements"]


def rearrangements(matrices: Mapping[str, Matrix]) -> list[Rearrangement]:
    """All that can befall one FFN or expert. Nothing is read."""
    of_weights = (misreadings(matrix.weight) for role, matrix in matrices.items() if not role.endswith("_bias"))
    by_text = {entry.text: entry for entries in of_weights for entry in entries}
    return [*moves(matrices["up"].shape[0], is_gated="gate" in matrices), *by_text.values()]
