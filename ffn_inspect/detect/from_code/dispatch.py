"""Signs that the indices of a mixture's forward give an expert other tokens or weights than its router chose."""

from ffn_inspect.detect.from_code.interpreter.projections import RESHAPES, TRANSPOSES
from ffn_inspect.detect.from_code.interpreter.values import Term, Value, is_term, options_of, terms_in
from ffn_inspect.detect.from_code.surroundings import PICKS, constant_in, ends_a_way, origins

_ARITHMETIC = ("add", "sub", "neg", "mul", "mod", "remainder", "flip", "roll")


def misses_an_expert(trace: list[Term], result: Value, choice: Term, experts: int) -> bool:
    """Whether the numbers by which the experts' tokens are looked up are other than 0, 1, 2 and so on to the last."""
    on_the_way = set(terms_in(result))
    looked_up = (number for step in trace if step in on_the_way for number in _numbers_looked_up(step, choice))
    numbers = [each for number in looked_up for each in _values_of(number, trace)]
    if any(map(_is_computed, numbers)):
        return True
    if not numbers or not all(isinstance(number, int) for number in numbers):
        return False
    return list(dict.fromkeys(numbers)) != list(range(experts))


def _values_of(number: Value, trace: list[Term]) -> list[Value]:
    """One turn of a long loop stands for all, but for those that the code singles out by their number."""
    if not is_term(number, "an index") or not number.named.get("among"):
        return list(options_of(number))
    tests = (term for term in trace if term.op in ("eq", "ne") and any(arg is number for arg in term.args))
    return sorted(number.named["among"] - {constant_in(test) for test in tests})


def _numbers_looked_up(step: Term, choice: Term) -> list[Value]:
    """As `n` is in `chosen == n`, and in `one_hot(chosen).permute(2, 1, 0)[n]`."""
    if step.op == "eq" and len(step.args) == 2:
        return [number for chosen, number in (step.args, step.args[::-1]) if choice in origins(chosen, PICKS)]
    if step.op == "getitem" and is_term(step.args[0], "permute") and not isinstance(step.args[1], tuple | slice):
        masks = (mask for mask in origins(step.args[0], PICKS) if mask.op == "one_hot" and mask.args)
        return [step.args[1] for mask in masks if choice in origins(mask.args[0], PICKS)]
    return []


def _is_computed(index: Value) -> bool:
    """An offset of 0 is that of the only process."""
    return is_term(index, *_ARITHMETIC) and not (index.op == "add" and 0 in index.args)


def takes_other_slots(weights: list[Value], choice: Term, top_k: int) -> bool:
    """Whether a token's weight is taken from another place among its winners than that of the expert."""
    picks = [pick for each in weights for pick in _picks_by_slot(each)]
    if any(_is_computed(pick.args[1][1]) or _has_swapped_indices(pick) for pick in picks):
        return True
    slots = [pick.args[1][1] for pick in picks]
    if top_k == 1 or not slots or not all(isinstance(slot, int) for slot in slots):
        return False
    if set(slots) != set(range(top_k)):
        return True
    # Tokens that were found in one column of the choices have their weights in the same one.
    for pick in picks:
        tokens, slot = pick.args[1][:2]
        found_in = [term.args[1][1] for term in terms_in(tokens, ends_a_way) if _is_column_of(term, choice)]
        if isinstance(tokens, Term) and found_in and slot not in found_in:
            return True
    return False


def _picks_by_slot(weights: Value) -> list[Term]:
    """Weights that were scattered have a column for each expert, and so no slots."""
    picks = []
    while is_term(weights, "getitem", *RESHAPES) and weights.args:
        if _has_two_indices(weights):
            picks.append(weights)
        weights = weights.args[0]
    return [] if is_term(weights, "scatter", *TRANSPOSES) else picks


def _has_two_indices(term: Term) -> bool:
    index = term.args[1] if term.op == "getitem" else None
    return isinstance(index, tuple) and len(index) > 1 and isinstance(index[1], int | Term)


def _is_column_of(term: Term, choice: Term) -> bool:
    return _has_two_indices(term) and choice in origins(term, PICKS)


def _has_swapped_indices(pick: Term) -> bool:
    """`where(chosen == n)` gives the tokens first, and then the slots."""
    indices = pick.args[1][:2]
    if not all(is_term(index, "getitem") and is_term(index.args[0], "where") for index in indices):
        return False
    is_comparison = is_term(indices[0].args[0].argument(0, "condition"), "eq")
    return is_comparison and [index.args[1] for index in indices] == [1, 0]
