"""Which tensors of a mixture's module serve the steps of its router, and which serve nothing in inference."""

from collections.abc import Iterator

from ffn_inspect.detect.from_code.interpreter.projections import TRANSPOSES, Matrix
from ffn_inspect.detect.from_code.interpreter.values import (
    Instance,
    Term,
    Value,
    is_module,
    is_term,
    options_of,
    terms_in,
)
from ffn_inspect.detect.from_code.logits import Logits
from ffn_inspect.detect.routing.rule import Wiring
from ffn_inspect.groups import by_key

_DEEPEST = 4
# How a forward makes noise or keeps statistics. Any other use of a tensor may decide a branch, which leaves no term.
_SIDE_USES = ("project", "add", "mul", "copy", "index_add", "scatter_add", "attribute", *TRANSPOSES)
_COMPARISONS = ("gt", "ge", "lt", "le")


def wiring_of(module: Instance, trace: list[Term], result: Value, logits: Logits, experts_at: str) -> Wiring:
    """It has no roles if a tensor of the router has no single name."""
    named = by_key(tensors_under(module, "", experts_at.removesuffix(".*"), _DEEPEST), lambda pair: pair[1])
    names = {tensor: [name for name, _ in pairs] for tensor, pairs in named.items()}
    unused = tuple(name for tensor in _unused(set(names), trace, result) for name in names[tensor])
    tensors = {"expert_scale": logits.expert_scale}
    steps = {f"router_{position}": step for position, step in enumerate(logits.steps)} if logits.rule().network else {}
    for role, step in steps.items():
        tensors |= {role: step.weight, f"{role}_bias": step.bias}
    present = {role: names.get(tensor, []) for role, tensor in tensors.items() if tensor}
    roles = {own[0]: role for role, own in present.items() if len(own) == 1}
    if len(roles) < len(present):
        return Wiring()
    biases = names.get(logits.steps[0].bias, []) if not steps and logits.steps[0].bias else []
    return Wiring(
        roles=roles,
        bias=biases[0] if len(biases) == 1 else None,
        turned=tuple(role for role, step in steps.items() if step.is_turned),
        bounds={role: step.bounds for role, step in steps.items() if step.bounds},
        norm_eps=next((step.eps for step in logits.steps if step.eps), None),
        unused=tuple(sorted(unused)),
    )


def tensors_under(module: Instance, prefix: str, skipped: str, depth: int) -> Iterator[tuple[str, Term]]:
    for key, child in module.children.items():
        name = f"{prefix}{key}"
        if is_term(child, "parameter", "buffer"):
            yield name, child
        elif depth and name != skipped and is_module(child):
            yield from tensors_under(child, f"{name}.", skipped, depth - 1)


def _unused(tensors: set[Term], trace: list[Term], result: Value) -> set[Term]:
    output = result[0] if isinstance(result, tuple) and result else result
    on_the_way = set(terms_in(output))
    if not any(term.op == "project" for term in on_the_way):  # so this is not the output, or it was lost
        return set()
    on_the_way.update(terms_in([term for term in trace if term.op in _COMPARISONS]))
    telling = (term for term in trace if term in on_the_way or term.op not in _SIDE_USES)
    return tensors - {tensor for term in telling for tensor in _tensors_read([*term.args, *term.named.values()])}


def _tensors_read(operands: list[Value]) -> Iterator[Term]:
    for operand in operands:
        for value in options_of(operand):
            if isinstance(value, list | tuple):
                yield from _tensors_read(list(value))
            elif isinstance(value, Matrix):
                yield value.parameter
            elif is_module(value):
                yield from (tensor for _, tensor in tensors_under(value, "", "", _DEEPEST))
            elif isinstance(value, Term):
                yield value
