"""A verification in the terminal."""

import math
from collections.abc import Hashable, Iterator, Sequence

from rich.text import Text

from ffn_inspect.verify.results import Status, Verdict, Verification, worst
from ffn_inspect.verify.vectors import USAGE
from ffn_inspect.views.page import Cell, Page
from ffn_inspect.views.show import print_notes
from ffn_inspect.views.show_facts import grouped, quantization_text
from ffn_inspect.views.terminal import ACCENT, BAD, DOUBT, GOOD, QUIET, text
from ffn_inspect.wording import counted, ranges

_STYLES: dict[Status, str] = {"verified": GOOD, "mismatch": BAD, "unconfirmed": DOUBT}
_MARKS: dict[Status, str] = {"verified": "✓", "mismatch": "✗", "unconfirmed": "?"}
_PARTS = {
    "dense": "FFN",
    "router": "router",
    "routed_experts": "routed experts",
    "shared_experts": "shared experts",
    "routed_sum": "routed sum",
    "sum": "whole block",
}

Alike = list[Verdict]
"""The verdicts on one part of layers that came out the same."""


def print_verification(verification: Verification, export: str | None = None) -> None:
    page = Page()
    inspection, checkpoint = verification.inspection, verification.inspection.checkpoint
    page.heading(
        checkpoint.name, inspection.model_type or "", quantization_text(inspection), (checkpoint.revision or "")[:7]
    )
    if verification.engine:
        _sections(page, [verdict for verdict in verification.blocks if verdict.status != "verified"], is_engine=False)
        _sections(page, verification.engine, is_engine=True)
    else:
        _sections(page, verification.blocks, is_engine=False)
    print_notes(page, verification.notes)
    status = verification.status
    page.heading(text(status, f"bold {_STYLES[status]}"), verification.coverage.text)
    rows: list[tuple[str, str]] = [
        ("reference", verification.reference or "none"),
        ("device", f"{verification.device}, float32"),
    ]
    if precisions := dict.fromkeys(f"{v.against}, tolerance {v.tolerance:g}" for v in verification.engine if v.errors):
        rows.insert(0, ("your engine", "; ".join(precisions)))
    if verification.exported:
        rows.append(("exported", f"{counted(len(verification.exported), 'block')} to {export}"))
        rows.append(("next", USAGE))
    if verification.not_covered:
        rows.append(("not covered", "; ".join(verification.not_covered)))
    page.columns([(text(label, QUIET), words) for label, words in rows])
    page.print()


def _sections(page: Page, verdicts: Sequence[Verdict], is_engine: bool) -> None:
    for cases in grouped(grouped(verdicts, lambda verdict: verdict.name), lambda case: tuple(map(_outcome, case))):
        parts = [list(alike) for alike in zip(*cases, strict=True)]
        first, status = cases[0][0], worst(verdict.status for verdict in cases[0])
        more = f"layers {ranges(case[0].layer for case in cases)}" if len(cases) > 1 else ""
        who = "your engine" if is_engine else ""
        page.heading(text(first.name, "bold"), more, who, text(status, _STYLES[status]))
        _formulas(page, cases[0])
        _errors(page, parts)
        rows = [*_findings(cases[0], is_engine), *_rivals(parts, is_engine), *_coverage(parts)]
        page.columns([(label if isinstance(label, Text) else text(label, QUIET), words) for label, words in rows])


def _outcome(verdict: Verdict) -> Hashable:
    module = verdict.name.removeprefix(f"{verdict.stack}.{verdict.layer}")
    return (
        verdict.stack,
        module,
        verdict.part,
        verdict.status,
        verdict.form,
        verdict.reason,
        verdict.mistake,
        verdict.against,
    )


def _formulas(page: Page, case: list[Verdict]) -> None:
    for verdict, *_ in grouped((v for v in case if v.formula or v.part == "router"), lambda verdict: verdict.form):
        if verdict.formula:
            origin = text(f"  {verdict.origin}" if verdict.origin != "detected" else "", QUIET)
            page.paragraph(
                text(f"{str(verdict.form).partition(',')[0]}  ", f"bold {ACCENT}") + text(verdict.formula) + origin
            )
        elif verdict.form:
            page.paragraph(text("router  ", f"bold {ACCENT}") + text(verdict.form))


def _errors(page: Page, parts: list[Alike]) -> None:
    scales = sorted({scale for alike in parts for v in alike if v.part != "router" for scale in v.errors})
    rows: list[list[Cell]] = []
    for alike in parts:
        first = alike[0]
        label = text(_MARKS[first.status], _STYLES[first.status]) + text(f" {_PARTS[first.part]}")
        cells = [_error(alike, scale) for scale in scales or [1.0]]
        if first.part == "router":
            cells = [_error(alike, 1.0) if scale == 1 else Text() for scale in scales or [1.0]]
        rows.append([label, *cells])
    if any(verdict.errors for alike in parts for verdict in alike):
        page.columns(rows, ["error at scale", *(f"{s:g}" for s in scales or [1])], right=range(1, len(scales) + 2))


def _error(alike: Alike, scale: float) -> Text:
    if not (errors := [verdict.errors[scale] for verdict in alike if scale in verdict.errors]):
        return Text()
    error = max(errors)
    words = (
        "∞" if math.isinf(error) else f"{error:.2f}" if 0.01 <= error < 1000 else f"{error:.0e}".replace("e-0", "e-")
    )
    return text(words if error else "0", BAD if error > alike[0].tolerance else "")


def _findings(case: list[Verdict], is_engine: bool) -> Iterator[tuple[Cell, Cell]]:
    faulty = [verdict for verdict in case if verdict.status != "verified"]
    explained = [verdict for verdict in faulty if verdict.status == "unconfirmed" or verdict.mistake or verdict.fits]
    shown = [v for v in faulty if v in explained or not any(other.status == "mismatch" for other in explained)]
    for same in grouped(shown, lambda verdict: _finding(verdict, is_engine)):
        verdict = same[0]
        label = "why" if verdict.status == "unconfirmed" else "mistake" if is_engine else "instead"
        who = f" ({', '.join(_PARTS[v.part] for v in same)})" if len(same) < len(case) else ""
        yield (
            text(label, f"bold {_STYLES[verdict.status]}"),
            text(_finding(verdict, is_engine), "bold") + text(who, QUIET),
        )


def _finding(verdict: Verdict, is_engine: bool) -> str:
    if verdict.status == "unconfirmed":
        return str(verdict.reason)
    if verdict.fits and not is_engine:
        return f"the model computes {verdict.fits}"
    fits = verdict.fits and f"it computes {verdict.fits}"
    return "; ".join(filter(None, (verdict.mistake, fits, verdict.reason))) or "no known form fits"


def _rivals(parts: list[Alike], is_engine: bool) -> Iterator[tuple[Cell, Cell]]:
    if any(alike[0].status == "mismatch" for alike in parts):
        return
    rivals = [rival for alike in parts for verdict in alike for rival in verdict.rivals]
    refuted = list(dict.fromkeys(rival.name for rival in rivals if rival.refuted))
    if refuted:
        yield "refuted", counted(len(refuted), "known mistake") if is_engine else _listed(refuted)
    if hidden := list(dict.fromkeys(rival.name for rival in rivals if rival.name not in refuted)):
        # A mistake that is hidden on both branches need not be named for each.
        hidden = [name for name in hidden if name.rpartition(", in the ")[0] not in hidden]
        yield text("cannot reveal" if is_engine else "not told apart", DOUBT), _listed(hidden)


def _listed(names: list[str]) -> str:
    """`activations relu, gelu; clamp missing`"""
    families: dict[str, list[str]] = {}
    for name in names:
        family, _, member = name.partition(": ")
        families.setdefault(family, []).extend([member] * bool(member) * (not family.startswith("interleaving")))
    return "; ".join(
        f"{family.replace('wrong activation', 'activation')} {', '.join(members)}".strip()
        for family, members in families.items()
    )


def _coverage(parts: list[Alike]) -> Iterator[tuple[Cell, Cell]]:
    firsts = [alike[0] for alike in parts]
    if any(verdict.against == "float64" and verdict.errors for verdict in firsts):
        yield "errors", "of our float32 against our float64, which confirms no formula"
    routed = next((alike for alike in parts if alike[0].part != "router" and alike[0].experts), None)
    if routed:
        experts, count = routed[0].experts, routed[0].expert_count
        some = (
            f"{ranges(experts, most=16)} of {count}" if len(routed) == 1 else f"{len(experts)} of {count} in each layer"
        )
        yield "experts", f"all {count}" if all(len(verdict.experts) == count for verdict in routed) else some
    for note in dict.fromkeys(note for alike in parts for verdict in alike for note in verdict.notes):
        yield "note", note
