"""Tell from the stored bytes alone that two matrices are equal, which is far cheaper than decoding them."""

from collections.abc import Hashable

import numpy as np

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.diff.mapped import Mapped


def encoding(matrix: Matrix) -> Hashable:
    """Equal for two matrices whose bytes can be set against each other."""
    stored, weight = matrix.stored, matrix.weight
    if stored.item_size:
        return weight.values.dtype, matrix.shape
    scheme = stored.checkpoint.quantization
    # The last word of a name can change the meaning: two kinds of global scale are each other's reciprocal.
    tensors = tuple((tensor.name.rpartition(".")[2], tensor.dtype) for tensor in (weight.values, *weight.companions))
    layout = weight.layout, weight.bits, weight.block, weight.fault, weight.divisors, scheme and scheme.title
    return layout, tensors, stored.transposed, stored.inputs, matrix.rows, matrix.columns


def same_bytes(a: Matrix, b: Matrix) -> bool:
    if isinstance(a, Mapped) or isinstance(b, Mapped):
        return False
    if a.stored.is_transformed or b.stored.is_transformed or encoding(a) != encoding(b):
        return False
    if a.stored.item_size:
        is_same = all(np.array_equal(a.codes(slab), b.codes(slab)) for slab in a.slabs())
    else:
        one, other = a.stored.raw(), b.stored.raw()
        is_same = (one.values, one.companions, one.rows) == (other.values, other.companions, other.rows)
    if is_same:
        a.stored.release()
        b.stored.release()
    return is_same
