"""The console that results, errors and progress bars are printed to."""

from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    """Markup and emoji codes are off, so that names from a checkpoint stay text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
