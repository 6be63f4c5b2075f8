"""Name the mistake behind a mismatch. Suspects are tried on a sample, and named only if they fit every token."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.probing.mistakes import Mistake
from ffn_inspect.compute.probing.rivals import Variant, difference
from ffn_inspect.forms import Form
from ffn_inspect.groups import by_key
from ffn_inspect.verify.engines.evidence import Evidence
from ffn_inspect.verify.engines.factors import fitted, further_sites, last_sites, sites
from ffn_inspect.verify.engines.misread import decoded_wrongly, shuffled, turned_or_rounded
from ffn_inspect.verify.engines.mistaken import Flaw, Mistaken, Way
from ffn_inspect.verify.engines.suspects import Ways, in_the_weights, other_experts, rivals
from ffn_inspect.verify.judging.outputs import CHANNELS, Observed, search

_FEW_CHANNELS = 32
_MOST_CONFIRMED = 4  # each costs a recomputation of the block


class Cause(Struct, frozen=True):
    mistake: Mistake
    form: Form | None  # what the engine computes instead, if a SPEC says it


def explain(evidence: Evidence, rows: Tensor) -> Cause | None:
    """The closest of the mistakes that fit, with the others as its alternatives. `rows` are the sample's tokens."""
    sample = _showing_the_fault(evidence, rows)
    if sample is None:
        return None
    for ways in _suspects(sample.block, sample.observed):
        fits = {mistake: sample.fit(way, must_show=True) for mistake, way in ways.items()}
        close = _ranked({mistake: distance for mistake, distance in fits.items() if distance is not None})
        fitting = [mistake for mistake in close if evidence.fit(ways[mistake], must_show=False) is not None]
        if fitting:
            first, *others = fitting
            form = None if others else _form_of(ways[first], sample.block)
            return Cause(replace(first, alternatives=tuple(others)), form)
    return None


def _showing_the_fault(evidence: Evidence, rows: Tensor) -> Evidence | None:
    """A search makes about two thousand trials, so it is given as few channels as will do."""
    for channels, margin in ((_FEW_CHANNELS, 2), (CHANNELS, 1)):
        sample = evidence.sample(rows, channels)
        if sample.observed.distance(sample.block.output(Way())) > margin * sample.observed.tolerance:
            return sample
    return None


def _ranked(distances: dict[Mistake, float]) -> list[Mistake]:
    """The closest first and, of those that are about as close, the simplest. Each is there for one set of matrices."""
    about_the_best = 1.5 * min(distances.values(), default=0.0)
    ranked = sorted(distances, key=lambda mistake: max(distances[mistake], about_the_best))
    alike = by_key(ranked, lambda mistake: replace(mistake, matrices=()))
    return [first for first, *_ in alike.values()][:_MOST_CONFIRMED]


def _suspects(sample: Mistaken, observed: Observed) -> Iterator[Ways]:
    """In rounds, of which the later ones cost more, or have constants that can imitate an earlier mistake."""
    factors = fitted(sample, observed, sites(sample))
    if factors:  # which a misread scale gives too
        yield rivals(sample) | in_the_weights(sample, decoded_wrongly) | factors
    else:
        yield rivals(sample)
        yield in_the_weights(sample, decoded_wrongly)
    yield other_experts(sample)
    form = sample.loaded.form(sample.loaded.case.ffn)
    fit = search(observed, lambda other: sample.output(_with_form(other)), bool(form.gated), form)
    forms = {difference(form, fit): _with_form(fit)} if fit and fit != form else {}
    yield forms | fitted(sample, observed, further_sites(sample))
    yield fitted(sample, observed, last_sites(sample))
    yield in_the_weights(sample, turned_or_rounded) | in_the_weights(sample, shuffled)


def _with_form(form: Form) -> Way:
    return Way(routed=Flaw(Variant(form)), shared=Flaw(Variant(form)))


def _form_of(way: Way, sample: Mistaken) -> Form | None:
    """Of a mixture with shared experts, only if both branches have it."""
    variant, has_shared = way.routed.variant, sample.loaded.case.is_routed and sample.loaded.case.ffn.shared
    if variant is None or variant.slip or (has_shared and way.shared != way.routed):
        return None
    return variant.form
