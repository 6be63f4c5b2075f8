"""A fused projection can be split by giving gate and up an axis of their own, of length two."""

import re

from ffn_inspect.detect.from_code.interpreter.values import Term, Value, is_term

FIRST_SIZES = "the first sizes"  # stands for any number of them
Halves = tuple[range, range]
_REARRANGEMENT = re.compile(r"(?P<leading>[\w. ]*)\( *(?P<outer>\w+) +(?P<inner>\w+) *\) *->(?P<result>[\w. ]*)")


def halves_along(reshaped: Value, axis: Value, width: int) -> Halves | None:
    """The channels at each index of an axis, if the reshape has made it from them."""
    if is_term(reshaped, "unflatten") and reshaped.argument(1, "dim") == -1:
        sizes = reshaped.argument(2, "sizes")
    elif is_term(reshaped, "view", "reshape") and len(reshaped.args) > 3:
        sizes = reshaped.args[-2:]
        if isinstance(axis, int) and axis > 0 and not is_term(reshaped.args[1], FIRST_SIZES):
            axis -= len(reshaped.args) - 1
    elif is_term(reshaped, "view", "reshape") and is_term(reshaped.args[-1], "add"):  # `x.shape[:-1] + (2, -1)`
        sizes = reshaped.args[-1].args[-1]
    else:
        return None
    if not isinstance(sizes, (tuple, list)) or len(sizes) != 2 or axis not in (-2, -1):
        return None
    other = sizes[-1 if axis == -2 else -2]
    return _halves(width, is_outer=axis == -2) if sizes[axis] == 2 and other in (-1, width // 2) else None


def halves_of_rearrangement(call: Term, width: int) -> Halves | None:
    """For einops' `rearrange(x, "... (d two) -> two ... d", two=2)`, which puts that axis first."""
    pattern = call.argument(1, "pattern")
    found = _REARRANGEMENT.fullmatch(pattern) if isinstance(pattern, str) and len(pattern) < 200 else None
    if not found:
        return None
    for pair, other in ((found["outer"], found["inner"]), (found["inner"], found["outer"])):
        if call.named.get(pair) == 2 and found["result"].split() == [pair, *found["leading"].split(), other]:
            return _halves(width, is_outer=pair == found["outer"])
    return None


def _halves(width: int, is_outer: bool) -> Halves:
    channels = range(width)
    return (channels[: width // 2], channels[width // 2 :]) if is_outer else (channels[::2], channels[1::2])
