"""The report of a command that ended in an error. Without one, a CI system would have nothing to show."""

from ffn_inspect.errors import InspectError
from ffn_inspect.views.ci.github import Annotation, as_github
from ffn_inspect.views.ci.junit import Case, Suite, as_junit


def unanswered_report(subject: str, error: InspectError, format: str) -> str:
    lines = [f"help: {error.hint}"] if error.hint else []
    if format == "junit":
        return as_junit([Suite(subject, [Case("could be read", "error", error.message)], lines)])
    return as_github([Annotation("error", "unconfirmed", [f"{subject}: {error.message}", *lines])])
