"""From stored tensors to the weights that they stand for."""

from ffn_inspect.checkpoint.quantization import Quantization
from ffn_inspect.checkpoint.store import Store
from ffn_inspect.checkpoint.tensors import Weight


def logical_weights(store: Store, quantization: Quantization | None) -> tuple[Weight, ...]:
    return tuple(Weight(stored.name, stored.shape, stored) for stored in store.stored)
