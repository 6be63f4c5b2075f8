"""Run windows of tokens through a loaded model, and gather what its FFNs did."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from msgspec import Struct

from ffn_inspect.activations.input_scales.judge import judge_scales
from ffn_inspect.activations.input_scales.results import InputScales
from ffn_inspect.activations.results import FfnActivity, Unexamined
from ffn_inspect.activations.tally import Tally
from ffn_inspect.activations.watch import Watcher, is_convolutional
from ffn_inspect.compute.device import true_float32
from ffn_inspect.compute.model_code.classes import sealed
from ffn_inspect.detect.catalog.special_cases import MAY_IGNORE_ITS_ROUTER
from ffn_inspect.detect.inspection import Ffn, Inspection
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.errors import InspectError
from ffn_inspect.groups import by_key
from ffn_inspect.wording import counted

# These pad their input on the right to whole attention blocks, whatever they are given.
SELF_PADDING = ("big_bird", "bigbird_pegasus", "led", "longformer", "pegasus_x", "reformer")


class Measured(Struct, frozen=True):
    tokens: int
    ffns: tuple[FfnActivity, ...]
    unexamined: tuple[Unexamined, ...]
    notes: tuple[str, ...]
    reached: tuple[LayerFfn, ...]  # as they are in memory
    input_scales: InputScales | None


def run_windows(
    model: Any, stored: Inspection, windows: Iterable[list[int]], limit: float | None, trust_remote_code: bool
) -> Measured:
    """One window at a time, so that none is ever padded."""
    name = stored.checkpoint.name
    watcher = Watcher(model, stored, limit)
    forward, tokens = text_entry(model), 0
    with sealed(f"{name} does not run on text alone", trust_remote_code=trust_remote_code), true_float32(model.device):
        for window in windows:
            refuse_foreign_tokens(model, window)
            watcher.real_rows = len(window) if stored.model_type in SELF_PADDING else None
            ids = torch.tensor([window], device=model.device)
            with watcher.products:
                forward(ids, ids)
            tokens += len(window)
    if not tokens:
        raise InspectError("the text has no tokens")
    ran = [tally for tally in watcher.tallies if any(tally.expert_tokens)]
    unexamined = (*_not_reached(watcher.tallies), *_not_loaded(stored.ffns, watcher.tallies))
    if not ran:
        reasons = "; ".join(dict.fromkeys(part.reason for part in unexamined))
        raise InspectError(f"none of the FFNs of {name} could be examined: {reasons}")
    activity = tuple(_activity(alike, tokens) for alike in by_key(ran, lambda tally: tally.ffn.likeness).values())
    notes = tuple(_notes(model, stored, ran, tokens))
    reached = tuple(tally.ffn for tally in ran)
    scales = judge_scales([seen for meter in watcher.meters for seen in meter.readings()], watcher.scales.unread)
    return Measured(tokens, activity, unexamined, notes, reached, scales)


def text_method(model_class: type) -> str:
    """A dual encoder has a method for its text tower. Other models take text in `forward`."""
    name = "get_text_features" if hasattr(model_class, "get_text_features") else "forward"
    if "input_ids" not in inspect.signature(getattr(model_class, name)).parameters:
        raise InspectError(
            f"{model_class.__name__} does not run on text alone", "activations measures models that read text"
        )
    return name


def text_entry(model: Any, all_logits: bool = False) -> Callable[[torch.Tensor, torch.Tensor], object]:
    """A function of the tokens that the model reads, and of those that a separate decoder is to write."""
    model = model.thinker.get_decoder() if hasattr(model, "thinker") else model  # the part of a Qwen-Omni that reads
    function = getattr(model, text_method(type(model)))
    accepted = inspect.signature(function).parameters
    image = accepted.get("pixel_values")
    if image and image.default is image.empty and hasattr(model, "language_model"):
        return text_entry(model.language_model, all_logits)
    wanted = {"use_cache": False, "logits_to_keep": 0 if all_logits else 1}
    options = {name: value for name, value in wanted.items() if name in accepted}

    def forward(ids: torch.Tensor, target: torch.Tensor) -> object:
        inputs = {"input_ids": ids}
        if "attention_mask" in accepted:
            inputs["attention_mask"] = torch.ones_like(ids)
        if "decoder_input_ids" in accepted:
            start = getattr(model.config, "decoder_start_token_id", None)
            first = target[:, -1:] if start is None else target.new_full((1, 1), start)  # as mBART begins
            inputs["decoder_input_ids"] = torch.cat([first, target[:, :-1]], dim=1)
        return function(**inputs, **options)

    return forward


def refuse_foreign_tokens(model: Any, window: list[int]) -> None:
    """On a GPU, such an index would end the process's use of CUDA rather than raise."""
    size = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    if isinstance(size, int) and max(window) >= size:
        raise InspectError(f"the tokenizer gives the id {max(window)}, but the model has {counted(size, 'token')}")


def _runs_only_two(tally: Tally) -> bool:
    return tally.ffn.role == "routed_experts" and not any(tally.expert_tokens[2:])


def _runs_all(tally: Tally, tokens: int) -> bool:
    """Some code runs every expert on every token and weighs the outputs afterwards, which hides the routing."""
    ffn = tally.ffn
    is_sparse = ffn.role == "routed_experts" and (ffn.experts_per_token or 1) < len(tally.expert_tokens)
    return is_sparse and min(tally.expert_tokens) == tokens


def _activity(alike: list[Tally], tokens: int) -> FfnActivity:
    ffn = alike[0].ffn
    is_routed = ffn.role == "routed_experts"
    return FfnActivity(
        stack=ffn.stack,
        module=ffn.module,
        role=ffn.role,
        form=ffn.form,
        hidden_size=ffn.hidden_size,
        intermediate_size=ffn.intermediate_size,
        experts=ffn.experts,
        layers=tuple(tally.result(has_load=is_routed and not _runs_all(tally, tokens)) for tally in alike),
    )


def _not_reached(tallies: list[Tally]) -> Iterator[Unexamined]:
    layers = defaultdict(set)
    for tally in tallies:
        if not any(tally.expert_tokens):
            ffn = tally.ffn
            what = f"the {ffn.tower} tower" if ffn.tower in ("vision", "audio") else "them"
            reason = "they are convolutions" if is_convolutional(ffn) else f"text does not reach {what}"
            if unusual := ffn.extra("factors") or ffn.extra("rounding"):
                reason = f"their products cannot be watched ({unusual.text})"
            layers[ffn.stack, ffn.module, ffn.role, reason].add(ffn.layer)
    for (stack, module, role, reason), numbers in layers.items():
        yield Unexamined(stack, module, tuple(sorted(numbers)), role, reason)


def _not_loaded(stored: tuple[Ffn, ...], tallies: list[Tally]) -> Iterator[Unexamined]:
    """The FFNs on disk that have no counterpart in memory. Names differ between the two, so sizes decide."""
    loaded = Counter((tally.ffn.mtp, tally.ffn.hidden_size, tally.ffn.intermediate_size) for tally in tallies)
    for ffn in stored:
        key = ffn.mtp, ffn.hidden_size, ffn.intermediate_size
        left, loaded[key] = ffn.layers[loaded[key] :], max(0, loaded[key] - len(ffn.layers))
        if left:
            what = "multi-token-prediction layers" if ffn.mtp else "them as FFNs of their own"
            yield Unexamined(ffn.stack, ffn.module, left, ffn.role, f"the model's code does not load {what}")


def _notes(model: Any, stored: Inspection, ran: list[Tally], tokens: int) -> Iterator[str]:
    if getattr(model.config, "is_encoder_decoder", False):
        yield "the decoder was given the encoder's text as its target"
    if stored.checkpoint.quantization:
        yield "the weights were dequantized, and activations were not quantized"
    if any(weight.transforms for weight in stored.checkpoint.weights):
        yield (
            "the scheme's run-time transforms were folded into the weights, so the figures are of values outside them: "
            "h is the activation's output, before any rotation or scale on its way into the down projection"
        )
    if any(_runs_all(tally, tokens) for tally in ran):
        yield "the code runs every expert on every token, so the figures cover them all and the load is not known"
    if stored.model_type in MAY_IGNORE_ITS_ROUTER and any(_runs_only_two(tally) for tally in ran):
        yield (
            "transformers runs experts 0 and 1 in place of those that this model's router chose, "
            "so the figures from the first mixture on are not those of the model as it was trained"
        )
    if stored.unrecognised:
        yield f"not examined: {counted(len(stored.unrecognised), 'weight')} named like part of an FFN, but fitting none"
    for stack in dict.fromkeys(tally.ffn.stack for tally in ran if not tally.sees_inputs):
        yield (
            f"in {stack}, h could not be traced to the gate and up projections, so clamps and saturation "
            "were not measured, and a channel counts as firing wherever h is not zero"
        )
