"""Bars and sparklines in block characters."""

from collections.abc import Sequence

_EIGHTHS = " ▏▎▍▌▋▊▉"
_LEVELS = "▁▂▃▄▅▆▇█"


def bar(share: float, width: int) -> str:
    whole, eighths = divmod(round(max(0.0, min(share, 1.0)) * width * 8), 8)
    return "█" * whole + _EIGHTHS[eighths].strip()


def sparkline(values: Sequence[float], step: int = 1) -> str:
    """Each mark is the largest of `step` neighbours."""
    marks = [max(values[at : at + step]) for at in range(0, len(values), step)]
    peak = max(marks, default=0) or 1
    return "".join(_LEVELS[round(mark / peak * (len(_LEVELS) - 1))] for mark in marks)
