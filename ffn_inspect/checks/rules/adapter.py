"""Rules about a PEFT adapter. The other rules judge its base."""

from ffn_inspect.checkpoint.adapter import read_whole
from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.places import where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.formats.folding import fold


@rule("FFN113", "note", "files")
def unapplied_adapter(context: Context) -> Outcomes:
    """An adapter does something to an FFN that ffn-inspect does not compute. That proves no fault, but the adapted
    model cannot be judged."""
    items = (item for ffn in context.inspection.layer_ffns for item in ffn.unexplained if item.kind == "adapter")
    if first := next(items, None):
        yield Skip(first.text, decisive=True)


@rule("FFN510", "error", "values")
def diverged_adapter(context: Context) -> Outcomes:
    """A tensor of an adapter holds NaN or an infinity, as training leaves when it diverges."""
    adapter = context.checkpoint.adapter
    if adapter is None:
        return
    import numpy as np

    from ffn_inspect.layouts.dtypes import floats, is_float

    tensors = [tensor for tensor in adapter.tensors() if is_float(tensor.dtype)]
    are_finite = adapter.store.source.map(
        lambda one: np.isfinite(floats(read_whole(adapter.store, one))).all(), tensors
    )
    spoilt = [tensor for tensor, is_finite in zip(tensors, are_finite, strict=True) if not is_finite]
    if names := tuple(dict.fromkeys(fold(tensor.name) for tensor in spoilt)):
        message = f"NaN or infinite values in the adapter's {where(names, 3)}"
        yield Finding(message, "take an earlier checkpoint of the training run", tensors=names)
