"""The error that the library raises for anything that a user can cause or mend."""

from importlib.util import find_spec


class InspectError(Exception):
    """The question could not be answered. `hint` is the next step, where there is one."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


def require_verify_extra(command: str) -> None:
    """Refuse before any download if torch or transformers is missing, without paying for their import."""
    if missing := [package for package in ("torch", "transformers") if find_spec(package) is None]:
        raise InspectError(
            f"{command} needs {' and '.join(missing)}: install the verify extra, pip install 'ffn-inspect[verify]'"
        )
