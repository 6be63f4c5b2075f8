"""What a check reports."""

from typing import Literal

from msgspec import Struct

from ffn_inspect.trained.results import LayerScores

Severity = Literal["error", "warning", "note"]
Status = Literal["passed", "failed", "unchecked"]

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


class Finding(Struct, frozen=True):
    """One cause, however many tensors it touches. A rule gives the facts, and the run adds the rule's own fields."""

    message: str
    hint: str | None = None
    file: str | None = None  # within the model's folder
    tensors: tuple[str, ...] = ()  # or modules; `*` stands for the expert number
    experts: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()  # dotted paths in the config
    expected: str | int | None = None
    found: str | int | None = None
    severity: Severity | None = None  # a rule sets it only to report a milder case
    code: str = ""
    name: str = ""


class Skip(Struct, frozen=True):
    """Why a rule did not run, or not on everything."""

    reason: str
    partly: bool = False
    decisive: bool = False  # without this rule there is no verdict
    code: str = ""
    name: str = ""


class CheckResult(Struct, frozen=True, kw_only=True):
    model: str
    revision: str | None = None
    model_type: str | None = None
    folder: str | None = None  # where its files are, if they are on this machine
    files: tuple[str, ...] = ()  # the config and the weight files that were read
    strict: bool = False
    findings: tuple[Finding, ...] = ()  # the gravest first
    passed: tuple[str, ...] = ()  # the codes of the rules that ran in full and found no error or warning
    skipped: tuple[Skip, ...] = ()
    bytes_read: int | None = None  # of weights, if they were asked for
    checked: tuple[str, ...] = ()  # what the verdict covers, in words
    not_checked: tuple[str, ...] = ()  # and what it does not
    notes: tuple[str, ...] = ()
    scores: tuple[LayerScores, ...] = ()  # of the trained weights' statistics, for each FFN that was sampled
    unchecked: str | None = None  # why the absence of findings would prove nothing

    def fails(self, finding: Finding) -> bool:
        return finding.severity == "error" or (self.strict and finding.severity == "warning")

    @property
    def scope(self) -> str:
        parts = {"checked": self.checked, "not checked": self.not_checked}
        return ". ".join(f"{label}: {'; '.join(items)}" for label, items in parts.items() if items)

    @property
    def status(self) -> Status:
        if any(map(self.fails, self.findings)):
            return "failed"
        return "unchecked" if self.unchecked else "passed"
