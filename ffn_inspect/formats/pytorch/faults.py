"""Why the reading of a PyTorch file ends. Each message goes on from the file's name."""

from collections.abc import Iterator
from contextlib import contextmanager

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.problems import WRITE_AGAIN, UnreadableError
from ffn_inspect.sources.source import FETCH_AGAIN

SAVE_PLAIN = "if you trust it, load it with torch and save its state dict as safetensors"


class DamagedError(Exception):
    """The file is not as torch writes it, which is evidence of a fault."""


class TruncatedError(DamagedError):
    pass


class UnsupportedError(Exception):
    """The file may be sound, but is past a limit or holds what is not read."""


@contextmanager
def faults_of(file: str) -> Iterator[None]:
    try:
        yield
    except TruncatedError as error:
        raise UnreadableError("truncated", file, f"{file} is truncated: {error}", FETCH_AGAIN) from error
    except DamagedError as error:
        raise UnreadableError("broken_header", file, f"{file} {error}", WRITE_AGAIN) from error
    except UnsupportedError as error:
        raise InspectError(f"{file} {error}", SAVE_PLAIN) from error
