"""The look that all terminal views share."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from ffn_inspect.wording import printable

GOOD, BAD, DOUBT, ACCENT, QUIET = "green", "red", "yellow", "cyan", "dim"

_EIGHTHS = " ▏▎▍▌▋▊▉"
_LEVELS = "▁▂▃▄▅▆▇█"


def console(*, stderr: bool = False) -> Console:
    """Markup and emoji codes are off, so that names from a checkpoint stay text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def text(words: str, style: str = "") -> Text:
    """Every string that may hold a name from a checkpoint goes through here."""
    return Text(printable(words), style)


def bar(share: float, width: int) -> str:
    whole, eighths = divmod(round(max(0.0, min(share, 1.0)) * width * 8), 8)
    return "█" * whole + _EIGHTHS[eighths].strip()


def bar_length(words: str) -> float:
    """How many cells a `bar` fills, or 0 if the words are anything else."""
    rest = words.lstrip("█")
    return len(words) - len(rest) + _EIGHTHS.index(rest) / 8 if len(rest) < 2 and rest in _EIGHTHS else 0


def sparkline(values: Sequence[float]) -> str:
    peak = max(values, default=0) or 1
    return "".join(_LEVELS[round(value / peak * (len(_LEVELS) - 1))] for value in values)
