"""How long jobs tell a caller of their progress without knowing about terminals."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a task's label, the amount done and the total, from any thread."""


class Wait(str):
    """The label of a wait that may take minutes, counted in seconds. A log should have it too, not only a terminal."""


def no_progress(label: str, done: int, total: int) -> None:
    """The default for callers that do not watch."""
