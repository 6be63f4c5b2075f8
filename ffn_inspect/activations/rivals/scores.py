"""How well a model predicts the right tokens."""

from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

import numpy
import torch
from msgspec import Struct

from ffn_inspect.activations.rivals.questions import Question
from ffn_inspect.activations.run import text_entry
from ffn_inspect.errors import InspectError
from ffn_inspect.layouts.dtypes import Floats

_ROWS_AT_ONCE = 64  # a float32 copy of a window's logits can take a gigabyte


class Scores(Struct, frozen=True):
    """For each predicted token, in the order of the text."""

    losses: Floats
    log_ranks: Floats  # of the right token among all; unlike the loss, it is blind to how confident the model is

    @property
    def loss(self) -> float:
        return float(self.losses.mean(dtype=numpy.float64))


def score(model: Any, question: Question, substitution: AbstractContextManager[object]) -> Scores:
    inputs = torch.tensor([question.inputs], device=model.device)
    targets = torch.tensor([question.targets], device=model.device)
    with substitution:
        logits = getattr(text_entry(model, all_logits=True)(inputs, targets), "logits", None)
    if logits is None or logits.ndim != 3 or logits.shape[1] < len(question.targets):
        raise InspectError(f"{type(model).__name__} gives no prediction for each token of a text")
    losses, ranks = [], []
    for positions in torch.tensor(question.scored, device=model.device).split(_ROWS_AT_ONCE):
        rows = logits[0, positions].float()
        right = rows.gather(1, targets[0, positions, None])
        losses.append(rows.logsumexp(1) - right[:, 0])
        ranks.append((rows >= right).sum(1))
    return Scores(torch.cat(losses).cpu().numpy(), torch.cat(ranks).float().log().cpu().numpy())


def joined(parts: list[Scores]) -> Scores:
    return Scores(
        numpy.concatenate([part.losses for part in parts]), numpy.concatenate([part.log_ranks for part in parts])
    )


def context_free_loss(windows: list[list[int]], questions: list[Question]) -> float:
    """Of predicting each token by its frequency in this very text. To do better, a model has to read the context."""
    counts = Counter(token for window in windows for token in window)
    frequencies = [counts[question.targets[at]] for question in questions for at in question.scored]
    return float(numpy.log(counts.total()) - numpy.log(frequencies).mean())
