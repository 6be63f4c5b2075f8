"""The router's rule, from the terms of a mixture's forward. Any step that is not listed here leaves it unread."""

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.evidence import Decision, Evidence
from ffn_inspect.detect.from_code.axes import has_another_axis
from ffn_inspect.detect.from_code.dispatch import misses_an_expert, takes_other_slots
from ffn_inspect.detect.from_code.interpreter.machine import MANY
from ffn_inspect.detect.from_code.interpreter.values import Either, Term, Value, is_term, options_of, terms_in
from ffn_inspect.detect.from_code.logits import Logits, LogitWays, bare, constant_and_other, constant_factor, divisor_of
from ffn_inspect.detect.from_code.surroundings import BLANKS, PICKS, SUMS, ends_a_way
from ffn_inspect.detect.from_code.weighted_sums import (
    adds_an_unweighted_output,
    adds_more_than_the_outputs,
    drops_tokens,
    has_changed_input,
    has_changed_outputs,
    is_nonzero_fill,
    overwrites,
)
from ffn_inspect.detect.routing.rule import Routing, Score

# What passes the numbers of the chosen experts on, and what finds each expert's tokens by them.
_KEEPS_NUMBERS = (*PICKS, "to", "type", "long", "int", "tolist", "numpy", "item")
_DISPATCHES = ("one_hot", "eq", "argsort", "sort", "scatter", "scatter_add", "bincount", "histc", "unique", "setitem")
_LOOKS = (*BLANKS, "size", "numel", "dim", "len()", "ones_like", "is", "isinstance()", "max", "ne", "ge", "lt")
CHOICES = ("topk", "max", "argmax")
MOST_TERMS = 3000
_NEGLIGIBLE = 1e-6  # as the guard of a division by a sum of ordinary scores
_SCORES: dict[str, Score] = {"sigmoid": "sigmoid", "relu": "relu", "tanh": "tanh", "sqrtsoftplus": "sqrt_softplus"}


class Weights(Struct, frozen=True):
    """Of the chosen experts: the rule that gives them, and the logits that it starts from."""

    rule: Routing
    logits: Logits

    def changed(self, **fields: Value) -> "Weights":
        return Weights(replace(self.rule, **fields), self.logits)


def rule_in(
    trace: list[Term], result: Value, ways: LogitWays, routed: set[Term], shared: set[Term], is_layer: bool
) -> tuple[Decision[Routing], Logits] | None:
    """`routed` are the parameters of the routed experts. A whole layer may norm their sum.

    `shared` are those of the other FFNs. One that is built as the routed experts are has the same ones.
    """
    if len(trace) > MOST_TERMS or drops_tokens(trace) or (has_changed_input(ways.inputs) and not is_layer):
        return None
    weighings: dict[Term, Weights] = {}
    factors = []
    for term in trace:
        is_product = term.op == "mul" and len(term.args) == 2 and constant_and_other(term, "mul")[0] is None
        for factor, outputs in (term.args, term.args[::-1]) if is_product else ():
            if (weights := weights_in(factor, ways)) and not has_changed_outputs(outputs, ways.inputs, routed):
                weighings[term] = weights
                factors.append(factor)
    if not weighings.keys().isdisjoint(terms_in([term.args for term in weighings], ends_a_way)):  # it weighs twice
        return None
    all_logits = {weights.logits for weights in weighings.values()}
    if len(all_logits) != 1 or not (logits := all_logits.pop()).is_certain or logits.count != ways.experts:
        return None
    known = {term: weights.rule for term, weights in weighings.items()}
    rules = _Outcomes(known, routed | logits.tensors, ways.experts, (*SUMS, "norm") if is_layer else SUMS).of(result)
    if len(rules) != 1 or (rule := rules.pop()) is None:
        return None
    if adds_an_unweighted_output(weighings, result, routed - shared) or adds_more_than_the_outputs(weighings, result):
        return None
    steps = _steps_to(factors, ways)
    if any(map(has_another_axis, steps)) or (rule.top_k != 1 and overwrites(weighings, result)):
        return None
    choice = next((term for term in steps if term.op in ("topk", "max") and k_of(term) == rule.top_k), None)
    if choice is None or not _is_obeyed(choice, trace):
        return None
    if misses_an_expert(trace, result, choice, ways.experts) or takes_other_slots(factors, choice, k_of(choice) or 1):
        return None
    return Decision(rule, (Evidence("code", f"{choice.place} chooses the experts"),)), logits


def _steps_to(weights: list[Value], ways: LogitWays) -> list[Term]:
    """From the router's input on. Those that find an expert's tokens, or the best groups, are none of them."""
    steps: dict[Term, None] = {}
    waiting = list(weights)
    while waiting:
        for term in options_of(waiting.pop()):
            if isinstance(term, Term) and term not in steps and term not in ways.inputs:
                steps[term] = None
                waiting += (
                    term.args[:1] if term.op in ("getitem", "masked_fill") else (*term.args, *term.named.values())
                )
    return list(steps)


def _is_obeyed(choice: Term, trace: list[Term]) -> bool:
    """Whether the numbers of the chosen experts are used, and only as they are."""
    is_used = False
    for term in trace:
        operands = (*term.args, *term.named.values())
        positions = [at for at, operand in enumerate(operands) if _are_chosen(operand, choice)]
        if not positions or term.op in _LOOKS or (term.op in _KEEPS_NUMBERS and positions == [0]):
            continue
        is_overwritten = term.op in ("setitem", "scatter") and positions[0] == 0
        if is_overwritten or term.op not in (*_DISPATCHES, "gather", "getitem", "index_select", MANY):
            return False
        is_used |= term.op != "gather"
    return is_used


def _are_chosen(value: Value, choice: Term) -> bool:
    for option in options_of(value):
        while is_term(option, *_KEEPS_NUMBERS) and option.args and option.args[0] is not choice:
            option = option.args[0]
        if _of_topk(option, 1) is choice or (isinstance(option, Either) and _are_chosen(option, choice)):
            return True
    return False


class _Outcomes:
    """The rules by which a term holds the experts' outputs. `None` is among them if it does more than sum and scale."""

    def __init__(
        self, weighings: dict[Term, Routing], routed: set[Term], experts: int, harmless: tuple[str, ...]
    ) -> None:
        self._harmless = harmless
        self._known: dict[int, set[Routing | None]] = {id(term): {rule} for term, rule in weighings.items()}
        self._routed = routed
        self._experts = experts

    def of(self, value: Value) -> set[Routing | None]:
        if id(value) not in self._known:
            self._known[id(value)] = set()
            self._known[id(value)] = self._computed(value)
        return set(self._known[id(value)])

    def _computed(self, value: Value) -> set[Routing | None]:
        if is_term(value, "attribute", "filled", "zeros_like", "empty_like"):
            return set()
        parts: Value = value if isinstance(value, tuple | list) else ()
        if isinstance(value, Term | Either):
            parts = value.options if isinstance(value, Either) else (*value.args, *value.named.values())
        rules = {rule for part in parts for rule in self.of(part)}
        if not rules or not isinstance(value, Term) or (value.op in self._harmless and "alpha" not in value.named):
            return rules
        factor, scaled = constant_factor(value)
        if factor == 1:
            return rules
        if factor is None or not self._is_routed_alone(scaled):
            return {None}
        return {rule and replace(rule, scale=rule.scale * factor) for rule in rules}

    def _is_routed_alone(self, value: Value) -> bool:
        projections = (
            term.args[1] for term in terms_in(value, lambda term: term.op == "project") if term.op == "project"
        )
        return all(matrix.parameter in self._routed or matrix.outputs == self._experts for matrix in projections)


def _of_topk(value: Value, position: int) -> Term | None:
    """The `topk` or `max` whose values (0) or indices (1) this is."""
    value = bare(value)
    if not is_term(value, "getitem", "attribute") or not is_term(value.args[0], "topk", "max"):
        return None
    topk: Term = value.args[0]
    if topk.op == "max":
        is_of_experts = topk.argument(1, "dim") in (-1, 1)
    else:
        is_of_experts = topk.argument(2, "dim", -1) in (-1, 1) and topk.argument(3, "largest", True) is True
    is_that_part = value.args[1] in (position, ("values", "indices")[position])
    return topk if is_of_experts and is_that_part and k_of(topk) else None


def k_of(topk: Term) -> int | None:
    k = 1 if topk.op == "max" else topk.argument(1, "k")
    return int(k) if isinstance(k, int) and k > 0 else None


def weights_in(value: Value, ways: LogitWays) -> Weights | None:
    """If the value is the weights of the chosen experts."""
    value = bare(value)
    if not isinstance(value, Term) or not value.args:
        return None
    if topk := _of_topk(value, 0):
        weights = _choice(topk, _ungrouped(topk.args[0]), ways)
        return weights if weights and not weights.rule.selection_bias else None
    if value.op == "gather" and (topk := _of_topk(value.argument(2, "index"), 1)):
        ranked = _ungrouped(topk.args[0])
        is_biased = is_term(ranked, "add") and ranked is bare(value.args[0]) and score_of(ranked.args[0])[0]
        if is_biased:
            weights = _choice(topk, ranked.args[0], ways)
            return weights and weights.changed(weighs_bias=True)
        return _choice(topk, value.args[0], ways)
    if value.op == "getitem":  # the weights of one expert's tokens
        return None if _takes_a_range_of_slots(value.args[1]) else weights_in(value.args[0], ways)
    if value.op == "scatter" and is_term(value.args[0], "zeros_like", "filled") and not is_nonzero_fill(value.args[0]):
        return weights_in(value.argument(3, "src"), ways)
    factor, scaled = constant_factor(value)
    if factor is not None:
        weights = weights_in(scaled, ways)
        return weights and weights.changed(scale=weights.rule.scale * factor)
    return _divided(value, ways) or _scored_after_the_choice(value, ways)


def _divided(value: Term, ways: LogitWays) -> Weights | None:
    divisor = divisor_of(value)
    weights = divisor and weights_in(value.args[0], ways)
    if not divisor or not weights or weights.rule.guard or weights.rule.scale <= 0:
        return None
    rule = weights.rule
    guard = 0.0 if divisor.guard <= _NEGLIGIBLE and rule.has_usual_weights else divisor.guard / rule.scale
    is_signed = rule.score in ("tanh", "linear") and rule.weighting != "softmax"
    if divisor.kind == "sum" or (divisor.kind == "l1" and not is_signed):
        return None if guard and rule.renormalize else weights.changed(renormalize=True, scale=1.0, guard=guard)
    if divisor.kind == "l2" and rule.weighting == "score" and not guard:
        return weights.changed(weighting="l2_norm", renormalize=False, scale=1.0)
    return None


def _scored_after_the_choice(value: Term, ways: LogitWays) -> Weights | None:
    score, operand = score_of(value)
    topk = _of_topk(operand, 0)
    if score and is_term(bare(operand), "gather") and (weights := weights_in(operand, ways)):
        rule = weights.rule
        if rule.score == "linear" and not (rule.weighs_bias or rule.groups > 1):  # the winners' logits
            return weights.changed(score=score, renormalize=score == "softmax", biases_logits=rule.selection_bias)
    if score == "softmax" and (weights := weights_in(operand, ways)) and weights.rule.score != "linear":
        is_as_scored = weights.rule.weighting == "score" and not weights.rule.renormalize and weights.rule.scale == 1
        return weights.changed(weighting="softmax") if is_as_scored and _is_whole(operand) else None
    if score and topk and (logits := ways.of(topk.args[0])):
        return Weights(logits.rule(score=score, top_k=k_of(topk), renormalize=score == "softmax"), logits)
    return None


def _is_whole(weights: Value) -> bool:
    """Whether these are the weights of all winners and nothing else, as a softmax needs them."""
    return _of_topk(weights, 0) is not None or is_term(bare(weights), "gather")


def _takes_a_range_of_slots(index: Value) -> bool:
    """As `[:, 1:]` does, which leaves out the best expert."""
    slices = [axis for axis in index[1:] if isinstance(axis, slice)] if isinstance(index, tuple) else []
    return any((axis.start is None) != (axis.stop is None) for axis in slices)


def score_of(value: Value) -> tuple[Score | None, Value]:
    """With what it is taken of. The value itself, if it is no score."""
    value = bare(value)
    if not isinstance(value, Term) or not value.args:
        return None, value
    name = value.args[1] if value.op == "activation" else value.op
    if name in _SCORES:
        return _SCORES[name], value.args[0]
    if name == "softmax" and value.argument(1, "dim") in (-1, 1, 2):
        return "softmax", value.args[0]
    if _is_softplus(value):
        return "softplus", value.args[0]
    if name == "sqrt" and _is_softplus(value.args[0]):
        return "sqrt_softplus", value.args[0].args[0]
    return None, value


def _is_softplus(value: Value) -> bool:
    return is_term(value, "softplus") and len(value.args) == 1 and not value.named


def _ungrouped(ranked: Value) -> Value:
    ranked = bare(ranked)
    return bare(ranked.args[0]) if is_term(ranked, "masked_fill") else ranked


def _choice(topk: Term, scores: Value, ways: LogitWays) -> Weights | None:
    """If `topk` ranks these scores, perhaps with a bias and within the best groups."""
    score, logits = score_of(scores)
    way = ways.of(logits)
    if way is None or (not score and way.ends_in_a_biased_score):
        return None
    rule = way.rule(score=score or "linear", top_k=k_of(topk))
    ranked = _ungrouped(topk.args[0])
    if ranked is not bare(scores) and ranked is not bare(logits):
        if not is_term(ranked, "add") or len(ranked.args) != 2 or ranked.named:
            return None
        unbiased, bias = sorted(map(bare, ranked.args), key=lambda each: is_term(each, "parameter", "buffer"))
        if not is_term(bias, "parameter", "buffer") or unbiased not in (bare(scores), bare(logits)):
            return None
        rule = replace(rule, selection_bias=True, biases_logits=bool(score) and unbiased is bare(logits))
    masking = bare(topk.args[0])
    if not is_term(masking, "masked_fill"):
        return Weights(rule, way)
    grouped = _with_groups(rule, masking, way.count) if ranked is not bare(logits) else None
    return Weights(grouped, way) if grouped else None


def _with_groups(rule: Routing, masking: Term, experts: int) -> Routing | None:
    mask, filling = masking.argument(1, "mask"), masking.argument(2, "value")
    if not is_term(mask, "bitwise_not") or filling not in (0, float("-inf")):
        return None
    mask = bare(mask.args[0])
    mask = bare(mask.args[0]) if is_term(mask, "bool") else mask
    if not is_term(mask, "scatter") or not is_term(mask.args[0], "zeros_like"):
        return None
    kept = _of_topk(mask.argument(2, "index"), 1)
    if kept is None:
        return None
    ranking = kept.args[0]
    if is_term(ranking, "sum") and (best := _of_topk(ranking.args[0], 0)) and k_of(best) == 2:
        rule, grouped = replace(rule, group_score="top2_sum"), best.args[0]
    elif (
        is_term(ranking, "attribute", "getitem")
        and is_term(ranking.args[0], "max")
        and ranking.args[1] in (0, "values")
    ):
        grouped = ranking.args[0].args[0]
    else:
        return None
    if not is_term(grouped, "view", "reshape") or len(grouped.args) < 3 or bare(grouped) is not bare(masking.args[0]):
        return None
    groups, size = grouped.args[-2:]
    if not isinstance(groups, int) or groups < 1 or size not in (-1, experts // groups):
        return None
    return replace(rule, groups=int(groups), groups_kept=k_of(kept) or 1, zeroes_dropped=filling == 0)
