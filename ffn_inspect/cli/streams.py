"""stdout and stderr that never raise, though they be closed, full, or unable to show a character."""

import codecs
import io
import json
import os
import sys
import time
from typing import Any, TextIO

_ERRORS = "ffn_inspect.plain"
# One character for one, so that columns stay in line.
_PLAIN = {
    **str.maketrans("█▉▊▋▌▍▎▏░▁▂▃▄▅▆▇", "#####|||._.:-=+*"),
    **str.maketrans("·×⊙−–…′‖≤≥≈←→✓✗", "*x*--~'|<>~<>+x"),
    **str.maketrans("σαβγΣΦ", "sabySP"),  # `g` is the gate
}


class Streams:
    """Replaces `sys.stdout` and `sys.stderr`. A result that goes to a file or a pipe is always UTF-8."""

    def __init__(self) -> None:
        codecs.register_error(_ERRORS, _plain)
        self._result = _Output(1, is_open=sys.stdout is not None)
        messages = _Output(2, is_open=sys.stderr is not None)
        sys.stdout = _text(self._result, sys.stdout, sys.stdout.encoding if self._result.isatty() else "utf-8")
        sys.stderr = _text(messages, sys.stderr, sys.stderr.encoding if sys.stderr else "utf-8")

    def flush(self) -> str | None:
        """Why the result could not be written, if it could not. A lost message on stderr changes no result."""
        sys.stdout.flush()
        sys.stderr.flush()
        return self._result.failure


class _Output(io.FileIO):
    failure: str | None = None

    def __init__(self, descriptor: int, is_open: bool) -> None:
        if not is_open:
            # Writes to this fail as they should, and the next file to be opened cannot take the stream's number.
            os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
        super().__init__(descriptor, "w", closefd=False)

    def write(self, data: Any) -> int:
        try:
            if not self.failure:
                return os.write(self.fileno(), data)
        except BlockingIOError:  # a pipe that its maker left non-blocking is full for the moment
            time.sleep(0.01)
            return 0
        except BrokenPipeError:
            pass  # a reader such as `head` has all that it wants
        except OSError as error:
            self.failure = error.strerror or str(error)
        return len(data)


def _text(output: _Output, original: TextIO | None, encoding: str) -> TextIO:
    if os.name == "nt" and output.isatty() and original:
        return original  # a Windows console takes any character, and only through Python's own stream
    return io.TextIOWrapper(io.BufferedWriter(output), encoding=encoding, errors=_ERRORS, line_buffering=True)


def _plain(error: UnicodeError) -> tuple[str, int]:
    """A look-alike for our own symbols, and for any other character an escape that is also valid in JSON."""
    if not isinstance(error, UnicodeEncodeError):
        raise error
    characters = error.object[error.start : error.end].translate(_PLAIN)
    return "".join(c if c.isascii() else json.dumps(c)[1:-1] for c in characters), error.end
