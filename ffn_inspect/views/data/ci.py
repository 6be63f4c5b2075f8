"""A check's results for CI systems: JUnit XML, SARIF and GitHub's workflow commands."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from ffn_inspect import __version__
from ffn_inspect.checks import RULES, CheckResult, Finding
from ffn_inspect.groups import by_key
from ffn_inspect.wording import printable

_SARIF_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def _verdict(result: CheckResult) -> str:
    return f"{result.status}: {result.scope}"


def _text(finding: Finding) -> str:
    return printable(finding.message) + (f"\nhelp: {printable(finding.hint)}" if finding.hint else "")


def as_junit(results: Sequence[CheckResult]) -> str:
    """A suite a model and a case a rule. A rule that ran only in part counts as skipped."""
    root = ElementTree.Element("testsuites", name="ffn-inspect")
    for result in results:
        model = printable(result.model)
        suite = ElementTree.SubElement(root, "testsuite", name=model)
        findings, skips = by_key(result.findings, lambda f: f.code), by_key(result.skipped, lambda s: s.code)
        for code in sorted({*findings, *skips, *result.passed}):
            case = ElementTree.SubElement(suite, "testcase", classname=model, name=f"{code} {RULES[code].name}")
            own = findings.get(code, [])
            text = "\n".join(f"{finding.severity}: {_text(finding)}" for finding in own)
            failed = next(filter(result.fails, own), None)
            if failed:
                ElementTree.SubElement(case, "failure", type=code, message=printable(failed.message)).text = text
                continue
            if code in skips:
                reasons = (f"in part: {skip.reason}" if skip.partly else skip.reason for skip in skips[code])
                ElementTree.SubElement(case, "skipped", message=printable("; ".join(reasons)))
            if text:
                ElementTree.SubElement(case, "system-out").text = text
        if result.status == "unchecked":
            case = ElementTree.SubElement(suite, "testcase", classname=model, name="could be checked")
            ElementTree.SubElement(case, "error", message=printable(result.unchecked or ""))
        remarks = [f"note: {note}" for note in result.notes]
        if result.status != "unchecked":
            remarks.append(_verdict(result))
        ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, remarks))
        for count, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            suite.set(count, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _file(result: CheckResult, finding: Finding) -> Path | None:
    """A local file to pin the finding to, relative to the working directory if it lies within."""
    if result.folder is None:
        return None
    name = finding.file if finding.file in result.files else next(iter(result.files), "")
    path = Path(result.folder, name).absolute()
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def as_sarif(results: Sequence[CheckResult]) -> str:
    rules = [
        {
            "id": rule.code,
            "name": rule.name,
            "shortDescription": {"text": rule.name.replace("-", " ")},
            "fullDescription": {"text": rule.text},
            "help": {"text": rule.text},
            "defaultConfiguration": {"level": rule.severity},
        }
        for _, rule in sorted(RULES.items())
    ]
    notices = [
        {"level": "note", "message": _message(r, skip.reason), "associatedRule": {"id": skip.code}}
        for r in results
        for skip in r.skipped
    ]
    unchecked = [result for result in results if result.status == "unchecked"]
    notices += [{"level": "error", "message": _message(r, f"not checked: {r.unchecked}")} for r in unchecked]
    notices += [{"level": "note", "message": _message(r, note)} for r in results for note in r.notes]
    notices += [{"level": "note", "message": _message(r, _verdict(r))} for r in results if r.status != "unchecked"]
    run = {
        "tool": {"driver": {"name": "ffn-inspect", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": not unchecked, "toolExecutionNotifications": notices}],
        "results": [_sarif_result(result, finding) for result in results for finding in result.findings],
    }
    return json.dumps({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _message(result: CheckResult, *sentences: str | None) -> dict[str, str]:
    """In SARIF, brackets make links and braces make placeholders."""
    text = printable(f"{result.model}: {'; help: '.join(filter(None, sentences))}")
    return {"text": text.translate(str.maketrans({"[": "\\[", "]": "\\]", "{": "{{", "}": "}}"}))}


def _sarif_result(result: CheckResult, finding: Finding) -> dict[str, Any]:
    # GitHub refuses a result without a file, so a model on the Hub gets the path that its clone would have.
    file = _file(result, finding) or Path(result.model, finding.file or "config.json")
    uri = file.as_uri() if file.is_absolute() else quote(file.as_posix(), errors="replace")
    location = {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}}
    return {
        "ruleId": finding.code,
        "level": "error" if result.fails(finding) else finding.severity,
        "message": _message(result, finding.message, finding.hint),
        "locations": [location],
    }


def as_github(results: Sequence[CheckResult]) -> str:
    lines = []
    for result in results:
        model = printable(result.model)
        for finding in result.findings:
            level = "warning" if finding.severity == "warning" else "notice"
            if result.fails(finding):
                level = "error"
            file = _file(result, finding)
            place = {"file": printable(file.as_posix())} if file else {}
            lines.append(_command(level, f"{model}: {_text(finding)}", title=f"{finding.code} {finding.name}", **place))
        if result.notes:
            lines.append(_command("notice", f"{model}: {printable('; '.join(result.notes))}", title="notes"))
        if result.status == "unchecked":
            lines.append(_command("error", f"{model}: {printable(result.unchecked or '')}", title="not checked"))
            continue
        if result.skipped:
            reasons = dict.fromkeys(printable(skip.reason) for skip in result.skipped)
            lines.append(_command("notice", f"{model}: {'; '.join(reasons)}", title="skipped rules"))
        lines.append(_command("notice", f"{model}: {result.scope}", title=result.status))
    return "".join(lines)


def _command(level: str, message: str, **properties: str) -> str:
    in_message = {"%": "%25", "\r": "%0D", "\n": "%0A"}
    in_property = str.maketrans(in_message | {":": "%3A", ",": "%2C"})
    listed = ",".join(f"{name}={value.translate(in_property)}" for name, value in properties.items())
    return f"::{level} {listed}::{message.translate(str.maketrans(in_message))}\n"


CI_REPORTS = {"junit": as_junit, "sarif": as_sarif, "github": as_github}
