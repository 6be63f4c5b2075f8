"""Whether the steps of a router that act across channels see all of one token's channels, and nothing else."""

from ffn_inspect.detect.from_code.interpreter.projections import RESHAPES, TRANSPOSES
from ffn_inspect.detect.from_code.interpreter.tensors import ELEMENTWISE, width_of
from ffn_inspect.detect.from_code.interpreter.values import Term, Value, is_term, options_of, terms_in

# By their names, the position of the argument that gives the axis. A norm's module has none.
_ACROSS_CHANNELS = {"softmax": 1, "topk": 2, "max": 1, "sum": 1, "std": 1, "normalize": 2, "norm": 2}
_KEEP_AXES = (*ELEMENTWISE, "softmax", "normalize", "squeeze", "unsqueeze", "expand")


def has_another_axis(step: Term) -> bool:
    """As when experts choose their tokens, or when each group of experts has a softmax or a top k of its own."""
    if step.op not in (*_ACROSS_CHANNELS, "layer_norm", "rms_norm") or not step.args:
        return False
    default = 1 if step.op == "normalize" else -1
    axis = step.argument(_ACROSS_CHANNELS[step.op], "dim", default) if step.op in _ACROSS_CHANNELS else default
    if axis == 1 and not any(map(_flattens, terms_in(step.args[0]))):  # it runs along the sequence
        return True
    return any(_is_rearranged(operand, by_second_axis=axis == 1) for operand in options_of(step.args[0]))


def _flattens(term: Term) -> bool:
    return term.op in ("flatten", "squeeze") or (term.op in ("view", "reshape") and len(_sizes(term)) <= 2)


def _is_rearranged(value: Value, by_second_axis: bool) -> bool:
    is_last_reshape = True
    while is_term(value, *_KEEP_AXES, *RESHAPES, *TRANSPOSES):
        if value.op in TRANSPOSES:
            return True
        if is_last_reshape and value.op in ("view", "reshape", "unflatten"):
            if _splits_channels(value) or (by_second_axis and value.op != "unflatten" and len(_sizes(value)) > 2):
                return True
            is_last_reshape = False
        value = next((arg for arg in value.args if isinstance(arg, Term)), None)
    return False


def _splits_channels(reshape: Term) -> bool:
    if reshape.op == "unflatten":
        return bool(reshape.argument(1, "dim") != 0)
    sizes, width = _sizes(reshape), width_of(reshape.args[0])
    if width and sizes and isinstance(sizes[-1], int) and sizes[-1] > 0:
        return sizes[-1] != width
    # The number of tokens is never known, so a known size before the last is a number of groups.
    return len(sizes) > 1 and isinstance(sizes[-2], int) and sizes[-2] > 1


def _sizes(reshape: Term) -> tuple[Value, ...]:
    sizes = reshape.args[1:]
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
