"""Give routed experts the mixture around them: their router's rule, and the weights that serve it."""

import re
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.architecture import Architecture
from ffn_inspect.detect.catalog.special_cases import ERNIE_MODULES, OUTPUT_NORM_MODULE
from ffn_inspect.detect.config import Config, part_of
from ffn_inspect.detect.evidence import SURE, Decision, key_evidence
from ffn_inspect.detect.from_code.found import CodeRouter
from ffn_inspect.detect.layer_ffn import Extra, LayerFfn
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.detect.routing.decide_rule import RuleDecision, decide_rule
from ffn_inspect.detect.routing.keys import for_layer, hashing_key, meaning, varies_by_layer
from ffn_inspect.detect.routing.parts import (
    ROUTER_MODULES,
    fault_of_router,
    faults_of_parts,
    faults_of_rule,
    find_parts,
    module_of,
    with_biases_as_ruled,
    with_unused_parts,
    without_role,
)
from ffn_inspect.detect.routing.rule import NORM_STEPS, Mixture, Modality, Routing, WiredRule, Wiring
from ffn_inspect.groups import by_key

_FEEDING_NORM = re.compile(r"((ff|ffn|mlp|pre|input)_?)?(layer_?)?norm\.(weight|bias)")
_NORMED_PARTS = {"router_scale", "latent_input_norm", "latent_norm", "output_norm"}


def with_mixtures(
    ffns: Sequence[LayerFfn],
    neighbours: Neighbours,
    architecture: Architecture,
    from_code: dict[str, CodeRouter],
) -> list[LayerFfn]:
    """`from_code` has what was read from the repository's source, by the path of the experts."""
    routed = [ffn for ffn in ffns if ffn.role == "routed_experts"]
    if not routed:
        return list(ffns)
    claimed = {weight.name for ffn in ffns for weight in ffn.inner_weights}
    found = [ffn for ffn in ffns if ffn.role != "routed_experts"]
    for alike in by_key(routed, lambda ffn: (ffn.stack, ffn.module, ffn.scope, ffn.mtp)).values():
        finder = _MixtureFinder(alike[0], neighbours, claimed, architecture)
        # Experts of several widths are several records, around which there is one mixture.
        for in_layer in by_key(alike, lambda ffn: ffn.layer).values():
            found += finder.completed(in_layer, from_code.get(in_layer[0].path))
    return found


class _MixtureFinder:
    """For the layers that have their experts at one place, and so mostly follow one rule."""

    def __init__(self, first: LayerFfn, neighbours: Neighbours, claimed: set[str], architecture: Architecture) -> None:
        self._neighbours = neighbours
        self._claimed = claimed
        self._architecture = architecture
        self._module = module_of(first)
        self._part = part_of(architecture.config, first.scope)
        self._varies = varies_by_layer(self._part)
        self._by_config = decide_rule(architecture, first, self._part, has_bias=None)
        self._decisions: dict[bool | None, RuleDecision] = {}

    def completed(self, in_layer: list[LayerFfn], router: CodeRouter | None) -> list[LayerFfn]:
        first = in_layer[0]
        if not first.is_placed:
            return [replace(ffn, experts_per_token=self._by_config.value.top_k) for ffn in in_layer]
        layer_path = f"{first.stack}.{first.layer}"
        path, parts = f"{layer_path}.{self._module}".rstrip("."), self._parts(layer_path)
        row = self._by_config.row
        if router and not router.rule and row and row.own_code:  # the catalog knows more of this very code
            router = replace(router, unread=None)
        seen = router and (router.rule or router.unread)
        wiring = seen.wiring if isinstance(seen, WiredRule) else Wiring()
        if router and router.path:
            path, parts = self._as_the_code_has_them(layer_path, path, parts, router, wiring)
        is_alone = len(in_layer) == 1 and first.declared and first.declared.experts == first.experts == 1
        has_no_router = not parts if first.is_stored else bool(router and not router.path)
        if is_alone and has_no_router:  # it needs no router, as there is nothing to choose
            return [replace(first, experts_per_token=1)]
        if router and router.rule:
            decision = RuleDecision(router.rule.value, router.rule.evidence, router.rule.doubts, is_from_code=True)
        else:
            decision = _with_hashing(self._decision(first, parts), first, self._part, parts)
            if router and router.unread:
                decision = _with_what_is_seen(decision, router.unread)
        if decision.row and decision.row.output_norm:
            for norm in self._neighbours.under(f"{layer_path}.{OUTPUT_NORM_MODULE}")[:1]:
                parts["output_norm"] = norm
        if decision.row:
            parts = {decision.row.roles.get(name, name): weight for name, weight in parts.items()}
        modalities = _modalities(in_layer, path, self._part) if decision.value.by_modality else None
        experts = first.experts if modalities else sum(ffn.experts or 0 for ffn in in_layer) or None
        if wiring.unused and router and path == router.path:
            parts = with_unused_parts(parts, self._stored(path, wiring.unused), _roles_of(decision), experts or 0)
        mixture = _mixture(first, experts, path, decision, self._part, parts, wiring)
        if router:
            mixture = replace(mixture, needs_router=router.path is not None, router_rows=router.rows)
            mixture = replace(mixture, clamps_logits=wiring.clamps_logits)
            mixture = replace(mixture, has_unread_steps=not router.rule and mixture.basis not in SURE)
        if not modalities:
            return [_within(mixture, ffn) for ffn in in_layer]
        offsets = {"text": 0, "image": (experts or 0) if len(in_layer) > 1 else 0}
        return [
            _within(replace(mixture, modality=modality, first_expert=offsets[modality]), ffn)
            for ffn, modality in zip(in_layer, modalities, strict=True)
        ]

    def _parts(self, layer_path: str) -> dict[str, Weight]:
        parts = find_parts(layer_path, self._module, self._neighbours, self._claimed, roles={})
        # In a plain softmax router, `gate.bias` is most likely just the bias of a linear layer.
        usual = self._by_config.value
        is_plain = not self._by_config.row and usual.score == "softmax" and not usual.selection_bias
        if is_plain and "selection_bias" in parts and parts["selection_bias"].name.endswith(".gate.bias"):
            parts["router_bias"] = parts.pop("selection_bias")
        return parts

    def _stored(self, path: str, names: Collection[str]) -> dict[str, Weight]:
        weights = {weight.name.removeprefix(f"{path}."): weight for weight in self._neighbours.under(path)}
        return {name: weights[name] for name in names if name in weights}

    def _as_the_code_has_them(
        self, layer_path: str, path: str, usual: dict[str, Weight], router: CodeRouter, wiring: Wiring
    ) -> tuple[str, dict[str, Weight]]:
        """The mixture's path and parts, where their names are not the usual ones."""
        module = str(router.path).removeprefix(layer_path).lstrip(".")
        roles = router.roles | wiring.roles | ({wiring.bias: "router_bias"} if wiring.bias else {})
        parts = find_parts(layer_path, module, self._neighbours, self._claimed, roles)
        if not str(router.path).startswith(layer_path):
            return path, usual
        if wiring.roles:  # its bias or norm may have any name
            return str(router.path), parts
        if "router" not in parts:
            return path, usual
        if router.rule:
            # A rule is read only if nothing norms the experts' sum, so such a norm feeds the mixture.
            parts = {name: weight for name, weight in parts.items() if not _FEEDING_NORM.fullmatch(name)}
            return str(router.path), with_biases_as_ruled(parts, router.rule.value)
        is_known_by_name = "router" in usual or parts["router"] in usual.values()  # as the last matrix of an MLP
        return (path, usual) if is_known_by_name else (str(router.path), parts)

    def _decision(self, ffn: LayerFfn, parts: dict[str, Weight]) -> RuleDecision:
        has_bias = "selection_bias" in parts if ffn.is_stored else None
        if self._varies:
            return decide_rule(self._architecture, ffn, for_layer(self._part, ffn.layer), has_bias)
        if has_bias not in self._decisions:
            self._decisions[has_bias] = decide_rule(self._architecture, ffn, self._part, has_bias)
        return self._decisions[has_bias]


def _with_what_is_seen(by_keys: RuleDecision, seen: Decision[Routing]) -> RuleDecision:
    """The code shows how a rule begins. The keys may tell of steps after those, such as a scale."""
    usual, rule = by_keys.value, seen.value
    if rule.is_known and not (rule.spare_choices and usual.spare_logits):
        scale = usual.scale if rule.scale == 1 else rule.scale
        return RuleDecision(replace(rule, scale=scale), doubts=seen.doubts, is_from_code=True)
    usual = replace(usual, top_k=usual.top_k or rule.top_k, network=rule.network or usual.network)
    if rule.logit_scale != 1:
        usual = replace(usual, logit_scale=rule.logit_scale)
    return replace(by_keys, value=usual, doubts=(*seen.doubts, *by_keys.doubts))


def _roles_of(decision: RuleDecision) -> list[str]:
    """Besides those that any mixture may have."""
    return [*(decision.row.roles.values() if decision.row else ()), *decision.value.network_roles]


def _modalities(in_layer: list[LayerFfn], path: str, part: Config) -> list[Modality] | None:
    """Whose tokens each set of experts takes. `None` if they cannot be told apart."""
    both: list[Modality] = ["text", "image"]
    if len(in_layer) == 1:
        return [modality for modality in both if path.endswith(ERNIE_MODULES[modality])] or None
    widths = [ffn.intermediate_size for ffn in in_layer]
    if len(in_layer) > 2 or in_layer[0].experts != in_layer[1].experts:
        return None
    if widths == part.get("moe_intermediate_size"):
        return both
    return both[::-1] if widths[::-1] == part.get("moe_intermediate_size") else None


def _within(mixture: Mixture, ffn: LayerFfn) -> LayerFfn:
    extras = [*ffn.extras, *_latent_extra(ffn, mixture)]
    if mixture.modality:
        extras.append(Extra("modality", f"these experts take the {mixture.modality} tokens"))
    return replace(ffn, mixture=mixture, experts_per_token=mixture.routing.experts_per_token, extras=tuple(extras))


def _latent_extra(ffn: LayerFfn, mixture: Mixture) -> Iterator[Extra]:
    if down := mixture.weights.get("latent_down"):
        back = "normed and projected back" if "latent_norm" in mixture.weights else "projected back"
        there = f"projected from {down.shape[-1]} to {ffn.hidden_size}"
        if "latent_input_norm" in mixture.weights:
            there += " and normed"
        yield Extra("latent", f"latent: the input is {there}, the experts' sum {back}")


def _with_hashing(decision: RuleDecision, ffn: LayerFfn, part: Config, parts: dict[str, Weight]) -> RuleDecision:
    row = decision.row
    if ffn.mtp or (row and row.hash_layers is None):
        return decision
    is_hashed, key = hashing_key(part, ffn.layer, (row and row.hash_layers) or 0)
    if ffn.is_stored and not row:
        is_hashed = "hash_table" in parts
    if not is_hashed:
        return decision
    evidence = (key_evidence(part, key), *decision.evidence) if key else decision.evidence
    return replace(decision, value=replace(decision.value, hashed=True), evidence=evidence)


def _mixture(
    ffn: LayerFfn,
    experts: int | None,
    path: str,
    decision: RuleDecision,
    part: Config,
    parts: dict[str, Weight],
    wiring: Wiring,
) -> Mixture:
    routing, row = decision.value.simplified(), decision.row
    is_bias_unused = decision.is_from_code and "selection_bias" in parts and not routing.selection_bias
    used = {role: weight for role, weight in parts.items() if not (is_bias_unused and role == "selection_bias")}
    odd_router = None
    if ffn.is_stored and not row:
        odd_router = fault_of_router(parts, experts, routing.spare_logits, routing.matrix_roles[-1])
    if odd_router:  # so it is none of the usual kind
        routing, obstacles = replace(routing, score=None).simplified(), [odd_router]
    elif not routing.is_known:
        missing = "score" if routing.score is None else "number of experts per token"
        obstacles = [(row and row.reason) or f"the config does not tell the router's {missing}"]
    else:
        obstacles = list(faults_of_rule(routing, experts))
        if ffn.is_stored:
            obstacles += faults_of_parts(routing, used, experts, ffn.layer)
    strays = without_role(parts, _roles_of(decision))
    if routing.spare_choices and strays and not row:  # the further choices were a guess, and these may serve them
        routing = replace(routing, score=None).simplified()
        obstacles.append(f"its router has {decision.value.spare_choices} further choices, whose effect is not known")
    doubts = [*decision.doubts, *obstacles]
    if is_bias_unused:
        doubts.append("a selection bias is stored, but the model's code chooses without it")
    if routing.is_known and any(name.startswith(ROUTER_MODULES) for name in strays):
        doubts.append("the router holds an unexplained tensor")
    decision = replace(decision, value=routing, doubts=tuple(doubts))
    obstacles += [f"the part that {parts[name].name} plays is not modelled" for name in strays]
    obstacles += [f"{extra.text} is not modelled" for extra in ffn.extras if extra.is_left_out]
    if experts != ffn.experts:
        obstacles.append("its experts differ in width")
    eps = wiring.norm_eps or meaning("eps", part.get("rms_norm_eps", row and row.norm_eps))
    if eps is None and (parts.keys() & _NORMED_PARTS or set(NORM_STEPS) & set(routing.network)):
        obstacles.append("the config does not tell the epsilon of the layer's norm")
    if wiring.norm_eps and parts.keys() & _NORMED_PARTS:
        obstacles.append("the router's norm and the layer's may differ in their epsilon")
    return Mixture(
        stack=ffn.stack,
        layer=ffn.layer,
        path=path,
        routing=routing,
        basis=decision.basis,
        evidence=decision.evidence,
        doubts=decision.doubts,
        weights={role: weight for role, weight in parts.items() if role not in strays},
        strays=tuple(parts[name] for name in strays),
        output_scale=row.output_scale if row else 1.0,
        norm_eps=eps or 0.0,
        turned=wiring.turned,
        bounds=wiring.bounds,
        obstacle=next(iter(obstacles), None),
        lacks_only_top_k=len(obstacles) == 1 and routing.score is not None and not routing.is_known,
        experts=experts or 0,
    )
