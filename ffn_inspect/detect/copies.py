"""FFNs whose tensors are an earlier FFN's under other names, as a PyTorch file can store them."""

from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import LayerFfn


def tied_ffns(inspection: Inspection) -> list[LayerFfn]:
    """Blocks that the model shares between layers, as Zamba does. Safetensors hold such a block once."""
    return [ffn for ffn in _copies(inspection) if not _is_declared(ffn)]


def repeated_ffns(inspection: Inspection) -> list[LayerFfn]:
    """Those of layers that a merge has repeated. The config declares them, so each is loaded as weights of its own."""
    return [ffn for ffn in _copies(inspection) if _is_declared(ffn)]


def _copies(inspection: Inspection) -> list[LayerFfn]:
    later_names = {name for names in inspection.checkpoint.aliases for name in names[1:]}
    if not later_names:
        return []
    return [ffn for ffn in inspection.layer_ffns if ffn.weights and {w.values.name for w in ffn.weights} <= later_names]


def _is_declared(ffn: LayerFfn) -> bool:
    return ffn.declared is not None and ffn.declared.origins.layers.certain
