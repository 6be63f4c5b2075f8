"""From a window of text to what a model is asked to predict, as close to its pretraining as its tokenizer allows."""

from collections.abc import Iterable
from random import Random
from typing import Any

from msgspec import Struct
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ffn_inspect.activations.rivals.results import Task
from ffn_inspect.activations.text import special_tokens

_HIDE_ONE_IN = 4
_SPAN = 2  # tokens behind one sentinel
# A decoder loses its way in a target that is longer than those it was trained on, as T5's does after 30 spans.
_DECODER_PIECE = 128
_SEED = 0


class Question(Struct, frozen=True):
    inputs: list[int]
    targets: list[int]  # the token that is right at each position of the logits
    scored: list[int]  # the positions that count


def tasks_of(model: Any, tokenizer: Any) -> list[Task]:
    """Those that it may have been trained on. Flan-T5 still has sentinels, but continues a text far better."""
    has_mask = tokenizer.mask_token_id is not None
    name = type(model).__name__
    is_masked = name.endswith("ForMaskedLM") or name in MODEL_FOR_MASKED_LM_MAPPING_NAMES.values()
    is_encoder_decoder = getattr(model.config, "is_encoder_decoder", False)
    if is_masked and not is_encoder_decoder:
        return ["masked_tokens"] if has_mask else []
    if not model.can_generate():
        return []
    if not is_encoder_decoder:
        return ["next_token"]
    if _sentinels(tokenizer):
        return ["masked_spans", "continuation"]
    return ["infilling", "continuation"] if has_mask else ["continuation"]


def questions(task: Task, tokenizer: Any, windows: Iterable[list[int]]) -> list[Question]:
    """The same text always gives the same questions."""
    asker = _Asker(tokenizer)
    ask = {
        "next_token": asker.next_token,
        "masked_tokens": asker.masked_tokens,
        "infilling": asker.masked_tokens,
        "masked_spans": asker.masked_spans,
        "continuation": asker.continuation,
    }[task]
    texts = [asker.text_of(window) for window in windows]
    if task not in ("next_token", "masked_tokens"):
        texts = [text[at : at + _DECODER_PIECE] for text in texts for at in range(0, len(text), _DECODER_PIECE)]
    return [question for question in map(ask, texts) if question.scored]


class _Asker:
    """Special tokens are never scored: a window ends where it is full, which no model can foresee."""

    def __init__(self, tokenizer: Any) -> None:
        self.before, self.after = special_tokens(tokenizer)
        self.mask, self.sentinels = tokenizer.mask_token_id, _sentinels(tokenizer)
        self.random = Random(_SEED)

    def text_of(self, window: list[int]) -> list[int]:
        return window[len(self.before) : len(window) - len(self.after)]

    def next_token(self, text: list[int]) -> Question:
        tokens = [*self.before, *text]
        first = max(len(self.before) - 1, 0)
        return Question(tokens[:-1], tokens[1:], list(range(first, len(tokens) - 1)))

    def masked_tokens(self, text: list[int]) -> Question:
        targets = self._enclosed(text)
        hidden = [len(self.before) + at for at in self._span_starts(len(text), span=1)]
        inputs = targets.copy()
        for at in hidden:
            inputs[at] = self.mask
        return Question(inputs, targets, hidden)

    def masked_spans(self, text: list[int]) -> Question:
        shown: list[int] = []
        targets: list[int] = []
        scored: list[int] = []
        done = 0
        for sentinel, start in zip(self.sentinels, self._span_starts(len(text), _SPAN), strict=False):
            shown += [*text[done:start], sentinel]
            done = start + _SPAN
            targets += [sentinel, *text[start:done]]
            scored += range(len(targets) - _SPAN, len(targets))
        return Question(self._enclosed(shown + text[done:]), targets, scored)

    def continuation(self, text: list[int]) -> Question:
        half = len(text) // 2
        targets = [*self.before, *text[half:]]
        return Question(self._enclosed(text[:half]), targets, list(range(len(self.before), len(targets))))

    def _enclosed(self, text: list[int]) -> list[int]:
        return [*self.before, *text, *self.after]

    def _span_starts(self, length: int, span: int) -> list[int]:
        """One at a random place in each stretch of the text, and never two spans that touch."""
        stretch = span * _HIDE_ONE_IN
        return [start + self.random.randrange(stretch - span) for start in range(0, length - stretch + 1, stretch)]


def _sentinels(tokenizer: Any) -> list[int]:
    """T5's `<extra_id_0>` and so on. In mT5's vocabulary each begins with the mark of a space."""
    ids = {token.lstrip("▁"): number for token, number in tokenizer.get_vocab().items() if "<extra_id_" in token}
    found: list[int] = []
    while f"<extra_id_{len(found)}>" in ids:
        found.append(ids[f"<extra_id_{len(found)}>"])
    return found
