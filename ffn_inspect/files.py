"""Files that nobody finds half-written, and temporary ones that do not outlive the process."""

import atexit
import os
import threading
from contextlib import suppress
from pathlib import Path

from ffn_inspect.errors import InspectError

CREATING = threading.RLock()
"""Held while a temporary path is made. Whoever ends the process takes it, so that no thread makes another."""

_unfinished: set[Path] = set()
_folders: set[Path] = set()


def write_whole(path: Path, content: bytes) -> None:
    unfinished = path.with_name(f".ffn-inspect-{os.getpid()}-{threading.get_ident()}.partial")
    try:
        try:
            with CREATING:
                _unfinished.add(unfinished)
                file = unfinished.open("wb")
            with file:
                with suppress(OSError):  # the file is new, or its file system has no permissions
                    unfinished.chmod(path.stat().st_mode & 0o777)
                file.write(content)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
            _unfinished.discard(unfinished)
    except OSError as error:
        raise InspectError(f"cannot write {path}: {error.strerror or error}") from error


def temporary_folder() -> Path:
    """A new folder that lasts until the process ends."""
    import tempfile

    with CREATING:
        folder = Path(tempfile.mkdtemp(prefix="ffn_inspect_"))
        _folders.add(folder)
    return folder


@atexit.register
def remove_temporary_files() -> None:
    for file in _unfinished.copy():
        with suppress(OSError):
            file.unlink()
    for folder in _folders.copy():
        import shutil

        shutil.rmtree(folder, ignore_errors=True)
