"""What a forward shows of a mixture: which FFNs it chooses among, by which matrices, and by what rule."""

import re

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.evidence import Decision
from ffn_inspect.detect.from_code.contents import Held
from ffn_inspect.detect.from_code.found import CodeMixture
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.projections import is_argument
from ffn_inspect.detect.from_code.interpreter.values import Instance, Term, Value, terms_in
from ffn_inspect.detect.from_code.logits import Logits, LogitWays
from ffn_inspect.detect.from_code.router import CHOICES, rule_in
from ffn_inspect.detect.from_code.surroundings import MOVES, ends_a_way, origins
from ffn_inspect.detect.from_code.unread_router import clamp_of_logits, unread_rule
from ffn_inspect.detect.from_code.weighted_sums import residual_of_experts
from ffn_inspect.detect.from_code.wiring import wiring_of
from ffn_inspect.detect.routing.rule import MATRIX_STEPS, Routing, WiredRule, Wiring

_CALLED_EXPERTS = re.compile(r"expert|moe", re.IGNORECASE)


class Forward(Struct, frozen=True):
    trace: list[Term]
    result: Value
    others: dict[str, list[Term]]  # the projections by matrices that are in no FFN, by the matrices' names
    machine: Machine
    module: Instance

    def logits_for(self, count: int | None, steps: tuple[str, ...]) -> list[str]:
        """The matrices that have so many outputs, or any number, and lead to one of these steps."""
        candidates = {name: uses for name, uses in self.others.items() if count in (None, uses[0].args[1].outputs)}
        if not candidates:
            return []
        feeding = set(terms_in([term for term in self.trace if term.op in steps], ends_a_way))
        return [name for name, uses in candidates.items() if not feeding.isdisjoint(uses)]


def is_routed(held: Held) -> bool:
    return bool(held.ffn.shape and held.ffn.shape.experts) and held.ffn.is_routed


def with_router(ffns: list[Held], forward: Forward, is_layer: bool) -> list[Held]:
    """Routed experts stay unsettled until a module that chooses among them has been followed."""
    routed = list(filter(_lacks_a_rule, ffns))
    if not routed:
        return ffns
    choices = [term for term in forward.trace if term.op == "topk"]
    experts = sum(held.ffn.shape.experts.value for held in routed if held.ffn.shape and held.ffn.shape.experts)
    parameters = {parameter for held in routed for parameter in held.parameters}
    ways = LogitWays(forward.machine, forward.trace, parameters, experts)
    is_one_set = len({held.ffn.path for held in routed}) == 1
    shared = {parameter for held in ffns if not is_routed(held) for parameter in held.parameters}
    read = rule_in(forward.trace, forward.result, ways, parameters, shared, is_layer) if is_one_set else None
    seen, logits = read or unread_rule(forward.trace, forward.result, ways)
    if seen and logits and is_one_set:
        seen = _wired(seen, logits, forward, routed[0].ffn.path, is_layer)
    if seen and not read and (clamp := clamp_of_logits(forward.result, ways)):
        seen = _with_clamp(seen, clamp)
    rule, unread = (seen, None) if read and seen and seen.evidence else (None, seen)
    mixture = _mixture(routed[0].ffn.path, experts, forward, logits) if is_one_set else None
    routers = forward.logits_for(None, ("topk",))
    rows = int(forward.others[routers[0]][0].args[1].outputs) if len(routers) == 1 else None
    residual = residual_of_experts(forward.trace, ways.inputs, parameters) if experts > 1 else None

    def completed(held: Held) -> Held:
        ffn = replace(held.ffn, rule=rule, unread_router=unread, mixture=held.ffn.mixture or mixture, router_rows=rows)
        if rows and rows < experts and len(routed) == 1:
            ffn = ffn.doubted((f"its router scores only {rows} of its {experts} experts, so others may be shared",))
        elif is_layer and not (choices or ffn.mixture or _CALLED_EXPERTS.search(ffn.path)):
            ffn = ffn.doubted(("its matrices are stacked as those of experts are, but no router was seen",))
        if residual:
            ffn = ffn.doubted((f"{residual.place} adds each expert's input to its output, which no form has",))
        return replace(held, ffn=ffn, is_settled=bool(choices or seen) or is_layer)

    # The layers of a router's MLP chain up as those of an FFN do.
    of_router = logits.tensors if logits and logits.is_certain else set()
    others = (held for held in ffns if not of_router.issuperset(held.parameters))
    return [completed(held) if _lacks_a_rule(held) else held for held in others]


def _lacks_a_rule(held: Held) -> bool:
    return is_routed(held) and not held.ffn.rule


def _wired(
    seen: Decision[Routing], logits: Logits, forward: Forward, experts_at: str, is_layer: bool
) -> Decision[Routing]:
    wiring = wiring_of(forward.module, forward.trace, forward.result, logits, experts_at)
    if seen.value.network and not wiring.roles:
        return Decision(Routing(top_k=seen.value.top_k), doubts=("the router's tensors could not be told apart",))
    if is_layer:  # its other tensors may serve anything
        wiring = replace(wiring, unused=())
    return WiredRule(seen.value, seen.evidence, seen.doubts, wiring=wiring)


def _with_clamp(seen: Decision[Routing], clamp: Term) -> WiredRule:
    doubt = f"{clamp.place} clamps the router's logits, which no rule does"
    wiring = seen.wiring if isinstance(seen, WiredRule) else Wiring()
    return WiredRule(seen.value, seen.evidence, (*seen.doubts, doubt), wiring=replace(wiring, clamps_logits=True))


def _mixture(experts_at: str, experts: int, forward: Forward, logits: Logits | None) -> CodeMixture | None:
    routers = forward.logits_for(experts, (*CHOICES, "softmax", "sigmoid"))
    if logits and (logits.is_certain or len(routers) <= 1):
        last = [step.weight for step in logits.steps if step.name in MATRIX_STEPS][-1]
        routers = [name for name, uses in forward.others.items() if uses[0].args[1].parameter is last] or routers
    if len(routers) != 1:
        return None
    gates = forward.logits_for(1, ("sigmoid",)) if experts > 1 else []
    return CodeMixture(experts_at, routers[0], gates[0] if len(gates) == 1 else None)


def is_no_down(uses: list[Term], routed: set[Term]) -> bool:
    """A router takes the mixture's input, and the way back from a latent space takes the experts' output."""
    inputs = [use.args[0] for use in uses]
    if all(is_argument(term) for each in inputs for term in origins(each, MOVES)):
        return True
    upstream = terms_in(inputs, stop=ends_a_way)
    return any(term.op == "project" and term.args[1].parameter in routed for term in upstream)
