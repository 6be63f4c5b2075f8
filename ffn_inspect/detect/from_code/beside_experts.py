"""How a forward joins an FFN to routed experts, which tells a shared expert from a dense FFN."""

from collections.abc import Iterable

from msgspec import Struct

from ffn_inspect.detect.from_code.found import Joining
from ffn_inspect.detect.from_code.interpreter.values import Term, Value, terms_in
from ffn_inspect.detect.from_code.surroundings import PICKS, SUMS, ends_a_way, origins, resting_on


class Uses(Struct, frozen=True):
    """Where a forward applies the projections of one FFN, or of all its routed experts."""

    ups: list[Term]
    downs: list[Term]

    @property
    def inputs(self) -> list[Value]:
        return [up.args[0] for up in self.ups]

    @property
    def sources(self) -> set[Term]:
        """What its tokens are picked from."""
        return {term for each in self.inputs for term in origins(each, PICKS)}


def joining_of(ffn: Uses, experts: Uses, projections: list[Term], result: Value) -> Joining | None:
    """`projections` are all those of the forward. `None` if it is none of the known ways."""
    if not (ffn.ups and ffn.downs and experts.ups and experts.downs):
        return None
    projected = [projection.args[0] for projection in projections]
    with_experts = resting_on(experts.downs, [result, *projected])
    with_ffn = resting_on(ffn.downs, [result, *projected])
    alone = with_ffn.keys() - with_experts.keys()
    # LongCat's first dense FFN takes the experts' input, but its output goes on without theirs.
    goes_on_alone = any(term in alone for each in projected for term in origins(each, PICKS))
    if goes_on_alone or not ffn.sources.isdisjoint(with_experts):
        return "in series"
    # MoLE's experts read the token's embedding, so it is the router that shows the mixture's input.
    if ffn.sources in (experts.sources, _sources_of_router(with_experts, experts)):
        meetings = [term for term in with_ffn if term in with_experts and not alone.isdisjoint(_operands(term))]
        steps = [term for term in (*alone, *meetings) if term not in ffn.downs]
        is_added = bool(meetings) and all(term.op in SUMS and "alpha" not in term.named for term in steps)
        return "added" if is_added else None
    if _is_made_from(ffn, experts) or _is_made_from(experts, ffn):
        return None
    return "apart"


def _sources_of_router(with_experts: Iterable[Term], experts: Uses) -> set[Term]:
    """What the projections read whose outputs weigh the experts'."""
    products = [term for term in with_experts if term.op == "mul"]
    routers = [term for term in terms_in(products, ends_a_way) if term.op == "project" and term not in experts.downs]
    return Uses(routers, []).sources


def _operands(term: Term) -> list[Term]:
    return [each for operand in term.args for each in origins(operand, ())]


def _is_made_from(one: Uses, other: Uses) -> bool:
    """Whether the input of one is the other's after some steps, which may be a projection to a latent space."""
    latent = [source.args[0] for source in one.sources if source.op == "project"]
    return not other.sources.isdisjoint(terms_in([*one.inputs, *latent], ends_a_way))
