"""The loss under each rival form, and what it says of the config."""

import math
from collections.abc import Iterator

from ffn_inspect.activations.rivals.results import MARGIN, Contest, Rival, Rivals, Task, Verdict
from ffn_inspect.views.document import (
    Block,
    Cell,
    Labelled,
    Paragraph,
    Section,
    Span,
    Table,
    Tone,
    Words,
    quiet,
    strong,
)

_TASKS: dict[Task, str] = {
    "next_token": "next tokens",
    "masked_tokens": "masked tokens",
    "masked_spans": "tokens of masked spans",
    "infilling": "masked tokens, as the decoder rewrites the text",
    "continuation": "tokens with which the decoder continues the text",
}
_TONES: dict[Verdict, Tone] = {"better": "bad", "worse": "plain", "tied": "doubt", "doubtful": "doubt"}


def rivals_sections(rivals: Rivals) -> Iterator[Section]:
    for contest in rivals.contests:
        blocks: list[Block] = []
        if rivals.task and contest.rivals:
            key = (
                f"The loss is in nats, on {rivals.tokens:,} {_TASKS[rivals.task]}; their frequencies alone give "
                f"{rivals.context_free_loss:.2f}. Each rival was put into all examined layers at once. "
                f"A verdict takes a difference of over {MARGIN:g} beyond the ±, or in every part of a long text."
            )
            blocks += [_table(rivals, contest), Paragraph(quiet(key))]
        blocks.append(Labelled(list(_conclusion(contest))))
        yield Section("Rivals", blocks, asides=[", ".join(contest.places)])


def _table(rivals: Rivals, contest: Contest) -> Table:
    rows: list[list[Cell]] = [[strong(contest.form.spec), f"{rivals.loss:.3f}", "", "", quiet("config")]]
    rows += [_row(rival) for rival in contest.rivals]
    return Table(rows, ("form", "loss", "difference", "±", "verdict"), right=(1, 2, 3))


def _row(rival: Rival) -> list[Cell]:
    verdict = Span(rival.verdict, _TONES[rival.verdict])
    if not math.isfinite(rival.loss):
        return [rival.name, "overflow", "", "", verdict]
    return [rival.name, f"{rival.loss:.3f}", f"{rival.difference:+z.3f}", f"{rival.uncertainty:.3f}", verdict]


def _conclusion(contest: Contest) -> Iterator[tuple[str, Words]]:
    own = contest.form.spec
    if contest.status == "unknown":
        yield "cannot tell", Span(f"{contest.reason}", "doubt")
    elif contest.status == "beaten":
        yield "beaten", strong(f"the weights clearly fit {_winner(contest)} better than the config's {own}", "bad")
    else:
        yield "fits", strong(f"no rival is clearly better than the config's {own}", "good")
    if contest.tied:
        yield "tied", f"the text cannot tell {contest.best or own} from {'; '.join(contest.tied)}"


def _winner(contest: Contest) -> str:
    best = contest.rivals[0]
    return f"“{best.name}”" if best.arrangement else best.name
