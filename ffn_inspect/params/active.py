"""What one token meets: the parameters that are active for it, and the work in its FFNs."""

import re
from collections import Counter
from collections.abc import Sequence

from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.networks import expert_networks
from ffn_inspect.groups import by_key
from ffn_inspect.params.ffn_sizes import matrix_size
from ffn_inspect.params.parts import Placed
from ffn_inspect.params.report import Step
from ffn_inspect.wording import short_count

# Besides the token embeddings, some models keep tables far larger than all that a token computes with.
_MEMORY_TABLE = re.compile(r"(engram|ngram)\w*\.(.*\.)?embed\w*(\.#)?\.weight$|embed_tokens_per_layer\.weight$")
_OF_EXPERTS = re.compile(r"[._](moe|experts)[._]")
_HEAD = re.compile(r"(^|\.)(lm_head|head|output|embed_out|proj_out)\.weight$")


def active_steps(counted: Sequence[Placed], inspection: Inspection) -> tuple[Step, ...] | None:
    """What a token leaves idle, or `None` if that is not known for some experts."""
    if _has_other_experts(inspection):
        return None
    choices = _choices(inspection.layer_ffns)
    routed: Counter[tuple[int, int]] = Counter()
    for placed in counted:
        if placed.part == "routed_experts":
            ffn = placed.ffn
            choice = choices.get((ffn.stack, ffn.module, ffn.layer)) if ffn else None
            if choice is None:
                return None
            routed[choice] += placed.size
    steps = [
        Step("idle_experts", f"idle experts, {short_count(size)} × {of - used}/{of}", size * used // of - size)
        for (used, of), size in routed.items()
    ]
    if tables := sum(p.size for p in counted if p.part == "embeddings" and _MEMORY_TABLE.search(p.pattern)):
        steps.append(Step("tables", "n-gram and per-layer look-up tables", -tables))
    return tuple(steps)


def text_only(counted: Sequence[Placed], inspection: Inspection) -> int | None:
    """The active count as some publishers give it: of the text tower, and without a table that is only looked up."""
    text = [placed for placed in counted if placed.tower == "text"]
    idle = active_steps(text, inspection) if text else None
    if idle is None:
        return None
    outside = [placed for placed in text if placed.layer is None and placed.part == "embeddings"]
    heads = {placed.weight.shape for placed in outside if _HEAD.search(placed.pattern)}
    tables = [p.size for p in outside if p.weight.shape in heads and not _HEAD.search(p.pattern)]
    return sum(placed.size for placed in text) + sum(step.count for step in idle) - max(tables, default=0)


def ffn_flops(inspection: Inspection) -> int | None:
    """Two operations for each weight of the matrices that a token meets in the main tower, each stored layer once."""
    if _has_other_experts(inspection):
        return None
    ffns = [ffn for ffn in inspection.ffns if not ffn.mtp and ffn.tower == inspection.ffns[0].tower]
    choices = _choices(inspection.layer_ffns)
    weights = 0
    for ffn in ffns:
        size = matrix_size(ffn)
        if size is None or ffn.form.gated is None:
            return None
        for layer in ffn.layers:
            choice = choices.get((ffn.stack, ffn.module, layer)) if ffn.role == "routed_experts" else (1, 1)
            if choice is None:
                return None
            used, of = choice
            weights += size * (ffn.experts or 1) * used // of
    layers = {(ffn.stack, layer) for ffn in ffns for layer in ffn.layers}
    for mixture in inspection.mixtures:
        if (mixture.stack, mixture.layer) in layers:
            weights += sum(w.elements for role, w in mixture.weights.items() if role in ("latent_down", "latent_up"))
    return 2 * weights or None


def _has_other_experts(inspection: Inspection) -> bool:
    """Whether there are experts that are no routed FFNs: whole networks, or matrices that make up none."""
    if expert_networks(inspection.layer_ffns, inspection.checkpoint.weights):
        return True
    return not inspection.mixtures and any(_OF_EXPERTS.search(weight.name) for weight in inspection.unrecognised)


def _choices(ffns: Sequence[LayerFfn]) -> dict[tuple[str, str, int], tuple[int, int]]:
    """By stack, module and layer: how many experts a token uses, and of how many, whatever their widths."""
    choices = {}
    routed = (ffn for ffn in ffns if ffn.role == "routed_experts" and ffn.experts and ffn.experts_per_token)
    for place, alike in by_key(routed, lambda ffn: (ffn.stack, ffn.module, ffn.layer)).items():
        experts = sum(ffn.experts or 0 for ffn in alike)
        choices[place] = min(alike[0].experts_per_token or 0, experts), experts
    return choices
