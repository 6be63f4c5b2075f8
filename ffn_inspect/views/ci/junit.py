"""JUnit XML, which most CI systems show as test results."""

from collections.abc import Iterable, Sequence
from typing import Literal
from xml.etree import ElementTree

from msgspec import Struct

from ffn_inspect.wording import printable

Outcome = Literal["passed", "failure", "error", "skipped"]
"""A failure is evidence of a fault, and an error a question that could not be answered."""

_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


class Case(Struct, frozen=True):
    name: str
    outcome: Outcome = "passed"
    message: str = ""  # why it did not pass, in one line
    kind: str = ""  # of failure
    lines: Sequence[str] = ()


class Suite(Struct, frozen=True):
    name: str
    cases: Sequence[Case]
    lines: Sequence[str]  # the notes and the verdict


def as_junit(suites: Iterable[Suite]) -> str:
    root = ElementTree.Element("testsuites", name="ffn-inspect")
    for suite in suites:
        element = ElementTree.SubElement(root, "testsuite", name=printable(suite.name))
        element.extend([_case(case, suite) for case in suite.cases])
        ElementTree.SubElement(element, "system-out").text = _text(suite.lines)
        for count, tag in _COUNTS.items():
            element.set(count, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _case(case: Case, suite: Suite) -> ElementTree.Element:
    element = ElementTree.Element("testcase", classname=printable(suite.name), name=printable(case.name))
    if case.outcome == "failure":
        failure = ElementTree.SubElement(element, "failure", type=case.kind, message=printable(case.message))
        failure.text = _text(case.lines)
        return element
    if case.outcome != "passed":
        ElementTree.SubElement(element, case.outcome, message=printable(case.message))
    if case.lines:
        ElementTree.SubElement(element, "system-out").text = _text(case.lines)
    return element


def _text(lines: Sequence[str]) -> str:
    return "\n".join(map(printable, lines))
