"""The error that the library raises for anything that a user can cause or mend."""

import re
from importlib.util import find_spec
from typing import Any

OLDEST_TRANSFORMERS = (5, 17)  # that of the verify extra


class InspectError(Exception):
    """The question could not be answered. `hint` is the next step, where there is one."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __reduce__(self) -> tuple[Any, ...]:
        # Python would call the class with `args`, which are not the parameters of every subclass.
        return _blank_error, (type(self), self.args), self.__dict__


class UnreachableError(InspectError):
    """The Hub gave no answer, so an earlier one may serve."""


class RefusedError(InspectError):
    """The Hub does not show the repository to this user, who may have downloaded it before."""


def _blank_error(kind: type[InspectError], args: tuple[Any, ...]) -> InspectError:
    return kind.__new__(kind, *args)


class PipelineError(InspectError):
    """MODEL is a diffusers pipeline. Each of its `components` is a folder that holds a model."""

    components: tuple[str, ...] = ()


def require_verify_extra(command: str) -> None:
    """Refuse before any download if torch or transformers is missing or too old, without paying for their import."""
    install = "install the verify extra, pip install 'ffn-inspect[verify]'"
    missing = [package for package in ("torch", "transformers") if find_spec(package) is None]
    if "transformers" not in missing and (old := _old_transformers()):
        needed = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise InspectError(
            f"{command} needs transformers {needed} or later, and {old} is installed",
            f"{install}; that upgrades transformers, so use another virtual environment to keep {old}",
        )
    if missing:
        raise InspectError(f"{command} needs {' and '.join(missing)}: {install}")


def _old_transformers() -> str | None:
    from importlib import metadata

    try:
        version = metadata.version("transformers")
    except metadata.PackageNotFoundError:  # a source tree on the path states no version
        return None
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    return version if release < OLDEST_TRANSFORMERS else None
