"""Patterns of einops that torch's own functions can express."""

import re
from string import ascii_letters

from ffn_inspect.detect.from_code.interpreter.values import Value

_AXIS = re.compile(r"\w+")
_LONGEST = 200  # characters


def only_regroups_tokens(pattern: Value) -> bool:
    """Whether a `rearrange` keeps the order of all axes, and the last one whole."""
    if not isinstance(pattern, str) or len(pattern) > _LONGEST:
        return False
    before, _, after = (side.strip() for side in pattern.partition("->"))
    axes = [side.replace("(", " ").replace(")", " ").split() for side in (before, after)]
    return axes[0] == axes[1] and not any(side.endswith((")", "...")) for side in (before, after))


def torch_equation(pattern: Value) -> str | None:
    """That of an `einsum`, with a letter for each name."""
    if not isinstance(pattern, str) or len(pattern) > _LONGEST:
        return None
    names = list(dict.fromkeys(_AXIS.findall(pattern)))
    if len(names) > len(ascii_letters):
        return None
    return _AXIS.sub(lambda name: ascii_letters[names.index(name[0])], pattern).replace(" ", "")
