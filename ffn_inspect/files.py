"""Write a file so that nobody finds it half-written."""

import os
import threading
from pathlib import Path

from ffn_inspect.errors import InspectError


def write_whole(path: Path, content: bytes) -> None:
    unfinished = path.with_name(f".ffn-inspect-{os.getpid()}-{threading.get_ident()}.partial")
    try:
        try:
            unfinished.write_bytes(content)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise InspectError(f"cannot write {path}: {error.strerror or error}") from error
