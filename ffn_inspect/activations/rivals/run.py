"""Run a text under each rival of each form that a loaded model has."""

import math
from contextlib import nullcontext
from typing import Any

from ffn_inspect.activations.rivals.field import Candidate, candidates, place_of
from ffn_inspect.activations.rivals.judge import Judge
from ffn_inspect.activations.rivals.questions import Question, questions, tasks_of
from ffn_inspect.activations.rivals.results import MARGIN, Contest, Rivals, Task
from ffn_inspect.activations.rivals.scores import Scores, context_free_loss, joined, score
from ffn_inspect.activations.rivals.statistics import FEWEST_TOKENS, Estimator
from ffn_inspect.activations.rivals.substitute import Control, Substitution
from ffn_inspect.compute.device import true_float32
from ffn_inspect.compute.model_code.classes import quietly, sealed
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.errors import InspectError
from ffn_inspect.groups import by_key
from ffn_inspect.progress import Progress
from ffn_inspect.wording import counted

_FEWEST_PREDICTIONS = 48  # a few for each batch, even if the windows are so short that they leave little to predict
_REPRODUCED = MARGIN / 5  # how near the config's own form must come to the model's loss when it is substituted


def try_rivals(
    model: Any,
    tokenizer: Any,
    ffns: tuple[LayerFfn, ...],
    windows: list[list[int]],
    trust_remote_code: bool,
    progress: Progress,
) -> Rivals:
    """`ffns` are those in memory that text reaches. Whatever stands in the way becomes a reason, never an error."""
    groups = list(by_key(ffns, lambda ffn: ffn.form).values())
    try:
        with sealed("the loss could not be computed", trust_remote_code=trust_remote_code), true_float32(model.device):
            return _try_rivals(model, tokenizer, groups, windows, progress)
    except InspectError as error:
        return Rivals(contests=tuple(_undecided(group, error.message) for group in groups))


def _try_rivals(
    model: Any, tokenizer: Any, groups: list[list[LayerFfn]], windows: list[list[int]], progress: Progress
) -> Rivals:
    """Of several tasks, the first counts on which any form predicts the text. The model's own best comes first."""
    tasks = tasks_of(model, tokenizer)
    if not tasks:
        raise InspectError(f"{type(model).__name__} with this tokenizer predicts no tokens, so it has no loss on text")
    fields = [candidates(group) for group in groups]
    passes = sum(map(len, fields))
    estimator = Estimator(sum(map(len, windows)), comparisons=passes * len(tasks))
    exams = [_Exam(model, task, questions(task, tokenizer, windows), windows, passes, progress) for task in tasks]
    results = []
    for exam in sorted(exams, key=lambda exam: exam.own.loss - exam.context_free_loss):
        judge = Judge(exam.own, exam.context_free_loss, estimator)
        contests = [_contest(exam, judge, group, field) for group, field in zip(groups, fields, strict=True)]
        result = Rivals(
            task=exam.task,
            tokens=len(exam.own.losses),
            loss=exam.own.loss,
            context_free_loss=exam.context_free_loss,
            contests=tuple(contests),
        )
        losses = [exam.own.loss, *(rival.loss for contest in contests for rival in contest.rivals)]
        if min(losses) < exam.context_free_loss:
            return result
        results.append(result)
    return results[0]


class _Exam:
    """The questions of one task, and how the model as it is does on them."""

    def __init__(
        self, model: Any, task: Task, asked: list[Question], windows: list[list[int]], passes: int, progress: Progress
    ) -> None:
        _refuse_short(sum(map(len, windows)), sum(len(question.scored) for question in asked))
        self.model, self.task, self.asked, self.progress = model, task, asked, progress
        self.done, self.total = 0, (1 + passes) * len(asked)
        self.context_free_loss = context_free_loss(windows, asked)
        self.own = self.scores()
        if not math.isfinite(self.own.loss):
            raise InspectError("the model's own loss is not finite")

    def scores(self, substitution: Substitution | None = None) -> Scores:
        parts = []
        for question in self.asked:
            parts.append(score(self.model, question, substitution.products if substitution else nullcontext()))
            self.done += 1
            self.progress("trying the rivals", self.done, self.total)
        return joined(parts)


def _refuse_short(tokens: int, predictions: int) -> None:
    if tokens < FEWEST_TOKENS or predictions < _FEWEST_PREDICTIONS:
        raise InspectError(
            f"the text is too short: it has {counted(tokens, 'token')} with {predictions:,} to predict, "
            f"and it takes {FEWEST_TOKENS} with {_FEWEST_PREDICTIONS}"
        )


def _contest(exam: _Exam, judge: Judge, ffns: list[LayerFfn], field: list[Candidate]) -> Contest:
    if not ffns[0].form.is_known:
        return _undecided(ffns, "the form that the config gives is not known")
    try:
        with quietly("another form could not be put in"):
            _require_control(exam, ffns)
            substitution, tried = Substitution(exam.model, ffns), {}
            for candidate in field:
                substitution.variants = dict.fromkeys(candidate.numbers, candidate.variant)
                tried[candidate] = exam.scores(substitution)
    except InspectError as error:
        return _undecided(ffns, error.message)
    return judge.decide(_undecided(ffns), tried)


def _require_control(exam: _Exam, ffns: list[LayerFfn]) -> None:
    """A rival's loss means something only if the config's own form, put in the same way, gives the model's loss."""
    found = score(exam.model, exam.asked[0], Control(exam.model, ffns).products)
    expected = float(exam.own.losses[: len(found.losses)].mean())
    if not abs(found.loss - expected) <= _REPRODUCED:
        raise InspectError(
            "putting in the config's own form does not reproduce the model: "
            f"the loss is {found.loss:.3f}, not {expected:.3f}"
        )


def _undecided(ffns: list[LayerFfn], reason: str | None = None) -> Contest:
    places = tuple(dict.fromkeys(map(place_of, ffns)))
    return Contest(form=ffns[0].form, places=places, status="unknown", reason=reason)
