"""Score routing: recompute each type's MoE layers from the saved tensors, and set them against transformers'."""

import inspect
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from ffn_inspect import verify_model
from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.compute import mixture as moe
from ffn_inspect.compute.dequantize import dequantize
from ffn_inspect.compute.forward import forward, to_device
from ffn_inspect.compute.probing.routing_mistakes import agrees
from ffn_inspect.compute.routing import Choice, margins
from ffn_inspect.detect import detect
from ffn_inspect.detect.catalog.special_cases import MAY_IGNORE_ITS_ROUTER
from ffn_inspect.detect.config import EXPERT_COUNT_KEYS, Config, dotted, part_of
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import Role
from ffn_inspect.detect.routing.keys import USUAL_KEYS
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.forms.formulas import relative_error
from fixtures.tiny import build, tiny_config
from tools.census.routers import may_have_experts
from tools.census.routers_observe import moe_blocks
from tools.census.sweep import options, sweep
from tools.census.trials import DELETED, changed, leaves

EXPERTS = 24  # suits every type's default groups and top k
TOKENS = 24
VERDICTS = ("whole", "router only", "declined", "wrong")
# The catalog is not measured with these, so they test its rules and not its memory.
_OTHER_VALUES = {"top_k": 5, "groups": 8, "groups_kept": 3, "scale": 3.25, "logit_cap": 1.5}


class Outcome(NamedTuple):
    condition: str
    verdict: str
    basis: str
    detail: str


def score(model_type: str) -> list[Outcome]:
    """One outcome for each config that transformers can run. Empty if the type has no experts."""
    config = tiny_config(model_type)
    if not may_have_experts(config):
        return []
    counts = [key for key, value in leaves(config) if key.rpartition(".")[2] in EXPERT_COUNT_KEYS and value == 12]
    config = changed(config, dict.fromkeys(counts, EXPERTS))
    saved = build(config)
    if not any(moe_blocks(saved)):
        return []
    with TemporaryDirectory() as folder:
        saved.save_pretrained(folder, save_original_format=False)
        inspection = detect(open_checkpoint(folder))
        judged = judge(inspection, inspection.mixtures, saved, Path(folder))
    outcomes = [Outcome("resaved", *judged)] if judged else []
    with TemporaryDirectory() as folder:
        saved.save_pretrained(folder)
        checkpoint = open_checkpoint(folder)
        inspection = detect(checkpoint)
        for condition, changes in _conditions(inspection, config):
            other = changed(config, changes)
            model = saved if condition in ("as saved", "type renamed") else _with_same_tensors(other, saved)
            # The experts stay as they were detected at first, so that only what surrounds them is judged.
            mixtures = detect(replace(checkpoint, config=other)).mixtures
            Path(folder, "config.json").write_text(json.dumps(other))
            if model and (judged := judge(inspection, mixtures, model, Path(folder))):
                outcomes.append(Outcome(condition, *judged[:2], f"{judged[2]} {', '.join(changes)[:120]}"))
    if all(outcome.condition != "as saved" for outcome in outcomes):
        raise RuntimeError("transformers could not run the MoE layers")
    return outcomes


def _conditions(inspection: Inspection, config: Config) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "as saved", {}
    yield "type renamed", {path: "unheard_of" for path, _ in leaves(config) if path.endswith("model_type")}
    for scope in {ffn.scope for ffn in inspection.ffns if ffn.role == "routed_experts"}:
        own = dict(leaves(part_of(config, scope)))
        written = {key: field for field, keys in USUAL_KEYS.items() for key in keys if key in own}
        usual = {keys[0]: field for field, keys in USUAL_KEYS.items()}
        for keys in (written, usual):
            values = {key: _other(field, own.get(key)) for key, field in keys.items()}
            yield "keys changed", {dotted(scope, key): value for key, value in values.items() if value is not None}
        yield (
            "keys changed",
            {dotted(scope, "topk_method"): "group_limited_greedy"}
            | {dotted(scope, key): _OTHER_VALUES[field] for key, field in written.items() if "groups" in field},
        )
        for key, field in written.items():
            if field == "score":
                yield "keys changed", {dotted(scope, key): "softmax" if own[key] == "sigmoid" else "sigmoid"}
        yield "keys deleted", {dotted(scope, key): DELETED for key in (*written, "topk_method")}
        for key in written:
            yield "a key null", {dotted(scope, key): None}


def _other(field: str, value: Any) -> Any:
    return not value if field == "renormalize" else _OTHER_VALUES.get(field)


def _with_same_tensors(config: Config, saved: nn.Module) -> nn.Module | None:
    try:
        model = build(config, device="meta")
        model.load_state_dict(saved.state_dict(), assign=True, strict=False)
    except Exception:  # transformers refuses the config, or it is one of other shapes
        return None
    return model if model.state_dict().keys() == saved.state_dict().keys() else None


@torch.no_grad()
def judge(
    inspection: Inspection, mixtures: tuple[Mixture, ...], model: Any, folder: Path
) -> tuple[str, str, str] | None:
    """The worst layer's verdict and basis, and why. `None` if transformers cannot run the layers."""
    model.set_experts_implementation("eager")
    if any(_is_unusual(inspection, mixture) for mixture in mixtures):
        return _by_verify(folder), mixtures[0].basis, mixtures[0].routing.text
    results = []
    for mixture in mixtures:
        if mixture.basis == "unknown" or "router" not in mixture.weights:
            results.append(("declined", mixture.basis, str(mixture.obstacle)))
        elif (verdict := _judge_layer(inspection, mixture, model)) is None:
            return None
        else:
            results.append((verdict, mixture.basis, mixture.obstacle or mixture.routing.text))
    return max(results, key=lambda result: VERDICTS.index(result[0]), default=("declined", "unknown", "no mixture"))


def _is_unusual(inspection: Inspection, mixture: Mixture) -> bool:
    """Whether it needs more than one call of its module, or more than matrices for its experts."""
    routing = mixture.routing
    has_norms = any(ffn.extra("after_down") for ffn in inspection.layer_ffns)
    may_ignore_its_router = inspection.model_type in MAY_IGNORE_ITS_ROUTER
    needs_more = has_norms or may_ignore_its_router or routing.spare_logits or routing.by_modality or routing.capacity
    return bool(needs_more) and mixture.basis == "catalog"


def _by_verify(folder: Path) -> str:
    blocks = verify_model(folder, device="cpu").blocks
    if any(verdict.status == "mismatch" for verdict in blocks):
        return "wrong"
    unconfirmed = {verdict.part for verdict in blocks if verdict.status == "unconfirmed"}
    if "router" in unconfirmed:
        return "declined"
    return "router only" if unconfirmed else "whole"


def _judge_layer(inspection: Inspection, mixture: Mixture, model: nn.Module) -> str | None:
    parts = {role: dequantize(inspection.checkpoint.read_weight(weight)) for role, weight in mixture.weights.items()}
    router = parts["router"].flatten().sort().values
    block, width = next(
        (block, tensor.shape[1])
        for _, block in moe_blocks(model)
        for tensor in block.parameters()
        if tensor.numel() == len(router) and tensor.flatten().sort().values.equal(router)
    )
    x, ids = torch.randn(TOKENS, width, generator=torch.Generator().manual_seed(0)), torch.arange(TOKENS)
    try:
        expected, given = _reference(block, x, ids)
    except Exception:  # such as more groups than experts
        return None
    try:
        choice = moe.choose(mixture, parts, x, ids)
    except RuntimeError:
        return "declined" if mixture.obstacle else "wrong"
    decisive = margins(mixture.routing, moe.logits_of(mixture, parts, x), parts.get("selection_bias")) > 1e-5
    if mixture.obstacle:
        return "router only" if given and agrees(choice, given, decisive, 1e-4) else "wrong"
    routed = moe.routed_output(mixture, parts, x, choice, partial(_expert, inspection, mixture, "routed_experts"))
    shared = None
    if any(name.startswith("shared") for name, _ in block.named_children()):
        shared = moe.shared_output(mixture, parts, x, _expert(inspection, mixture, "shared_experts", None, x))
    found = moe.combined(mixture, parts, routed, shared)
    return "whole" if relative_error(found[decisive], expected[decisive]) < 1e-5 else "wrong"


def _reference(block: Any, x: Tensor, ids: Tensor) -> tuple[Tensor, Choice | None]:
    """The block's output, and the choice that its experts were handed if they take one."""
    if hasattr(block, "self_attn"):  # Gemma 4 keeps router and experts in the layer itself
        _, weights, experts = block.router(x)
        return block.experts(x, experts, weights), Choice(experts, weights)
    calls: list[tuple[Tensor, ...]] = []
    with getattr(block, "experts", block).register_forward_pre_hook(lambda _, arguments: calls.append(arguments[1:])):
        takes_ids = "input_ids" in inspect.signature(block.forward).parameters
        output = block(x[None].clone(), **({"input_ids": ids[None]} if takes_ids else {}))
    given = Choice(*calls[0]) if len(calls[0]) == 2 else None
    return (output[0] if isinstance(output, tuple) else output).reshape(x.shape), given


def _expert(inspection: Inspection, mixture: Mixture, role: Role, number: int | None, x: Tensor) -> Tensor:
    ffn = next(f for f in inspection.ffns if (f.stack, f.role) == (mixture.stack, role) and mixture.layer in f.layers)
    block = ffn.blocks[ffn.layers.index(mixture.layer)]
    return forward(to_device(block.matrices(inspection.checkpoint, number))[0], ffn.form, x)


def main() -> None:
    arguments = options(__doc__).parse_args()
    verdicts: dict[str, Counter[str]] = defaultdict(Counter)
    wrong_from_catalog = 0
    for model_type, outcomes in sweep(score, arguments.types, arguments.jobs):
        for outcome in outcomes:
            verdicts[outcome.condition][outcome.verdict] += 1
            wrong_from_catalog += (outcome.verdict, outcome.basis) == ("wrong", "catalog")
            is_usual = outcome.condition in ("as saved", "resaved")
            if outcome.verdict == "wrong" or (is_usual and (outcome.verdict, outcome.basis) != ("whole", "catalog")):
                print(
                    f"{model_type} ({outcome.condition}): {outcome.verdict}, {outcome.basis}: {outcome.detail}",
                    flush=True,
                )
    for condition, counts in verdicts.items():
        print(f"{condition}: {counts.total()} configs, " + ", ".join(f"{counts[v]} {v}" for v in VERDICTS))
    print(f"wrong answers labelled catalog: {wrong_from_catalog}")


if __name__ == "__main__":
    main()
