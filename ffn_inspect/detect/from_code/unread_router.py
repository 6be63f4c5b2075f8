"""What is seen of a router's rule that cannot be followed to its end. It is a guess, which `verify` can correct."""

from typing import NamedTuple

from msgspec.structs import replace

from ffn_inspect.detect.evidence import Decision
from ffn_inspect.detect.from_code.interpreter.values import Term, Value, is_term, options_of, terms_in
from ffn_inspect.detect.from_code.logits import Logits, LogitWays, bare, divisor_of
from ffn_inspect.detect.from_code.router import CHOICES, MOST_TERMS, Weights, k_of, score_of, weights_in
from ffn_inspect.detect.from_code.surroundings import BLANKS, PICKS, SUMS, constant_in, ends_a_way, origins
from ffn_inspect.detect.routing.rule import Routing, Score

_WEIGHS_ALL = (*SUMS, *BLANKS, "mul", "div", "einsum", "matmul", "bmm", "norm", "normalize", "clamp", "mean", "size")
_ABOVE = ("gt", "ge")
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max", "hardtanh")


class _RankedPart(NamedTuple):
    """A top k among some of the experts."""

    logits: Logits
    experts: range
    score: Score
    top_k: int


def unread_rule(trace: list[Term], result: Value, ways: LogitWays) -> tuple[Decision[Routing] | None, Logits | None]:
    """With the logits that it starts from, if those were found."""
    trace = trace[:MOST_TERMS]
    choices = [term for term in trace if term.op == "topk"]
    candidates = (weights_in(term, ways) for term in reversed(trace))
    # Logits that are ranked as they are will mostly be scored in a way that was not followed.
    seen = next((weights for weights in candidates if weights and weights.rule.score != "linear"), None)
    scored = _last_logits(trace, result, ways)
    if seen is None and scored and not choices:
        seen = _without_top_k(scored, trace, ways)
    seen = seen or _with_fixed_experts(choices, ways)
    last = choices[-1] if choices else scored
    if last is None:
        return None, None
    logits = seen.logits if seen else ways.of(_logits_under(scored)) if scored else None
    if seen:
        rule = _with_spare_choices(seen, trace, ways)
    else:
        rule = replace(logits.rule() if logits else Routing(), top_k=_top_k(choices, scored, trace))
    divisors = [term.args[1:] for term in trace if term.op == "div"]
    if choices and any(term.op == "sum" for term in terms_in(divisors, ends_a_way)):
        rule = replace(rule, renormalize=True)
    return Decision(rule, doubts=(f"the router's rule at {last.place} is not followed",)), logits


def clamp_of_logits(result: Value, ways: LogitWays) -> Term | None:
    """One whose limit is so large that probes may stay within it."""
    for term in terms_in(result[0] if isinstance(result, tuple) and result else result):
        limits = (*term.args[1:], *term.named.values()) if term.op in _CLAMPS and term.args else ()
        if any(isinstance(limit, int | float) and abs(limit) >= 1 for limit in limits) and ways.of(term.args[0]):
            return term
    return None


def _logits_under(term: Term) -> Value:
    """What a score is taken of, or what is ranked without one."""
    return score_of(term.args[0] if term.op in CHOICES else term)[1]


def _last_logits(trace: list[Term], result: Value, ways: LogitWays) -> Term | None:
    """The last term that scores or ranks logits. One that leads to the output goes before one that serves a loss."""
    found = []
    for term in trace:
        is_use = (term.op in CHOICES and term.args) or score_of(term)[1] is not bare(term)
        if is_use and bare(term) is term and (logits := ways.of(_logits_under(term))):
            found.append((term, logits))
    on_the_way = set(terms_in(result[0] if isinstance(result, tuple) and result else result)) if found else set()
    # The hidden layer of a router's MLP may be wider than the logits, and looks like scores too.
    fitting = [(term, logits) for term, logits in found if logits.count == ways.experts or term.op in CHOICES]
    ranked = sorted(fitting, key=lambda pair: (pair[1].count == ways.experts, pair[0] in on_the_way))
    return ranked[-1][0] if ranked else None


def _uses_of(start: Term, trace: list[Term]) -> list[Term]:
    """The terms that rest on it, up to the next projection."""
    resting, uses = {start}, []
    for term in trace:
        operands = (each for arg in term.args for each in (arg if isinstance(arg, list | tuple) else options_of(arg)))
        if not ends_a_way(term) and any(isinstance(each, Term) and each in resting for each in operands):
            resting.add(term)
            uses.append(term)
    return uses


def _top_k(choices: list[Term], scored: Term | None, trace: list[Term]) -> int | None:
    if choices:
        return k_of(choices[-1]) if len({(choice.place, k_of(choice)) for choice in choices}) == 1 else None
    return 1 if scored and any(term.op == "argmax" for term in (scored, *_uses_of(scored, trace))) else None


def _without_top_k(scores: Term, trace: list[Term], ways: LogitWays) -> Weights | None:
    """Top-p, a threshold, or all experts."""
    score, operand = score_of(scores)
    logits = ways.of(operand)
    if score is None or logits is None:
        return None
    uses = _uses_of(scores, trace)
    limits = [(term.args[0], limit) for term in uses if term.op in _ABOVE and (limit := constant_in(term)) is not None]
    top_p = next((float(limit) for compared, limit in limits if is_term(bare(compared), "cumsum")), None)
    threshold = next((float(limit) for compared, limit in limits if bare(compared) is scores and limit > 0), None)
    rule = logits.rule(score=score, top_p=top_p, threshold=threshold or (0.0 if score == "relu" else None))
    if not rule.is_variable:
        if any(term.op not in _WEIGHS_ALL for term in uses) or not uses:
            return None
        rule = replace(rule, top_k=logits.count)
    for term in uses:
        if (divisor := divisor_of(term)) and divisor.kind == "sum":
            rule = replace(rule, renormalize=True, guard=0.0 if rule.score != "relu" else divisor.guard)
        elif (norm := ways.norm_in(term)) and norm.name == "rms_norm" and bare(term.args[0]) is scores:
            rule = replace(rule, weighting="rms_norm", guard=norm.eps or 0.0)
            logits = replace(logits, expert_scale=norm.weight)
    return Weights(rule, logits)


def _with_fixed_experts(choices: list[Term], ways: LogitWays) -> Weights | None:
    """The logits are cut in two, each part is scored by itself, and all of the second part wins."""
    parts = [_ranked_part(choice, ways) for choice in choices]
    if len(parts) != 2 or None in parts:
        return None
    first, last = sorted(filter(None, parts), key=lambda part: part.experts.start)
    is_split = (first.experts.start, first.experts.stop, last.experts.stop) == (0, last.experts.start, ways.experts)
    if not is_split or (first.logits, first.score) != (last.logits, last.score) or last.top_k != len(last.experts):
        return None
    rule = first.logits.rule(score=first.score, top_k=first.top_k + last.top_k, fixed_experts=last.top_k)
    return Weights(rule, first.logits)


def _ranked_part(choice: Term, ways: LogitWays) -> _RankedPart | None:
    score, operand = score_of(choice.args[0] if choice.args else None)
    part, top_k = bare(operand), k_of(choice)
    if not (score and top_k and is_term(part, "part") and isinstance(part.args[1], range) and part.args[1].step == 1):
        return None
    logits = ways.of(part.args[0])
    return _RankedPart(logits, part.args[1], score, top_k) if logits else None


def _with_spare_choices(seen: Weights, trace: list[Term], ways: LogitWays) -> Routing:
    """Choices beyond the experts return their input if the weights multiply that anywhere, and else nothing."""
    spare = seen.logits.count - ways.experts
    if not spare:
        return seen.rule
    factors = (factor for term in trace if term.op == "mul" for factor in term.args)
    weighs_the_input = any(not ways.inputs.isdisjoint(origins(factor, PICKS)) for factor in factors)
    return replace(seen.rule, zero_experts=spare) if weighs_the_input else replace(seen.rule, skips=spare)
