"""Describe the FFNs that a checkpoint's tensors hold."""

from collections.abc import Iterator, Sequence

from ffn_inspect.checkpoint import Quantization, Weight
from ffn_inspect.detect.architecture import Architecture, Known
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.config import (
    HIDDEN_SIZE_KEYS,
    Config,
    Scope,
    is_past_the_last_layer,
    part_of,
    scope_for,
    size_of,
    tower_of,
)
from ffn_inspect.detect.decide_form import FormDecider, FormQuestion, form_fields
from ffn_inspect.detect.evidence import Decision, Evidence
from ffn_inspect.detect.extras import Tensors, find_extras
from ffn_inspect.detect.from_tensors.finder import Found, find_blocks
from ffn_inspect.detect.from_tensors.geometry import Reading
from ffn_inspect.detect.layer_ffn import LayerFfn, loaded_transposed
from ffn_inspect.detect.names import NUMBER, layer_position, pattern_of, sounds_like_mtp, tower_named, without_expert
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.detect.roles import role_of, with_lone_shared_as_dense
from ffn_inspect.errors import InspectError
from ffn_inspect.forms import Form
from ffn_inspect.forms.fusion import Fused
from ffn_inspect.groups import by_key

MOST_EXPERTS_IN_A_LAYER = 65_536
MOST_EXPERTS = 1_000_000


def stored_ffns(
    weights: Sequence[Weight], scheme: Quantization | None, neighbours: Neighbours, architecture: Architecture
) -> list[LayerFfn]:
    by_pattern = by_key(find_blocks(weights, scheme, architecture), lambda found: found.pattern)
    nearest = {pattern: architecture.nearest(pattern) for pattern in by_pattern}
    # A site describes the blocks nearest to it. For others that resemble them, it is no more than a good guess.
    closest: dict[str, int] = {}
    for distance, sites in nearest.values():
        for known in sites:
            closest[known.site.at] = min(distance, closest.get(known.site.at, distance))
    ffns = []
    forms = FormDecider(architecture)
    for pattern, blocks in by_pattern.items():
        distance, sites = nearest[pattern]
        is_guess = bool(sites) and (distance > closest[sites[0].site.at] or _is_ambiguous(sites))
        position = layer_position([found.path for found in blocks])
        ffns += [_describe(found, position, neighbours, architecture, forms, sites, is_guess) for found in blocks]
    refuse_too_many_experts(ffns)
    return with_lone_shared_as_dense(ffns)


def refuse_too_many_experts(ffns: list[LayerFfn]) -> None:
    """A stacked tensor can claim any number of experts in a few bytes of header, and commands list them."""
    counts = [ffn.experts or 0 for ffn in ffns]
    if max(counts, default=0) > MOST_EXPERTS_IN_A_LAYER:
        raise InspectError(f"a layer has {max(counts):,} experts; the limit is {MOST_EXPERTS_IN_A_LAYER:,}")
    if sum(counts) > MOST_EXPERTS:
        raise InspectError(f"the model has {sum(counts):,} experts; the limit is {MOST_EXPERTS:,}")


def _is_ambiguous(sites: list[Known]) -> bool:
    first = sites[0].site
    return any(k.site.at != first.at and k.site.activation != first.activation for k in sites)


def _describe(
    found: Found,
    position: int,
    neighbours: Neighbours,
    architecture: Architecture,
    forms: FormDecider,
    sites: list[Known],
    is_guess: bool,
) -> LayerFfn:
    config, words = architecture.config, found.path.split(".")
    stack, layer = ".".join(words[:position]), int(words[position])
    module = without_expert(".".join(words[position + 1 :]))
    known, reading = _best_reading(found, sites, config, neighbours.under(".".join(words[: position + 1])))
    site = known.site if known else None
    scope = site.scope if site else scope_for(config, found.path, reading.hidden_size, reading.width)
    experts = reading.stacked
    if not experts and reading.down.weight.per_expert:
        experts = sum(weight.count for weight in reading.down.wholes)
    role = role_of(f"{module}.{found.names.up}", experts)
    is_as_known = site is not None and site.names == found.names
    fused = None
    if reading.is_fused:
        fused = site.fused if site and is_as_known and site.fused else _usual_order(found.names.up)
    question = FormQuestion(
        known=known,
        scope=scope,
        stack=stack,
        role=role,
        layer=layer,
        gated=reading.gate is not None or reading.is_fused,
        departures=tuple(_doubts(found, reading, known, fused, is_guess)),
    )
    decision = forms.decide(question)
    described = None if site else _described_instead(architecture, scope, found.path, reading.hidden_size)
    if described:
        doubt = f"the activation is unknown: the config describes {described}"
        decision = Decision(Form(question.gated, None), doubts=(doubt, *question.departures))
    projections = reading.projections
    own = {weight.name for p in projections.values() for weight in (*p.weight.parts, p.bias) if weight}
    beside = {w.name[len(found.path) + 1 :]: w for w in neighbours.under(found.path) if w.name not in own}
    seen_type = known.model_type if known and not known.overridden else None
    tensors = Tensors(projections, beside, kernel=reading.kernel, groups=reading.groups, seen_type=seen_type)
    shapes = (Evidence("shapes", text) for text in _shape_evidence(found, reading, fused))
    return LayerFfn(
        **form_fields(decision),
        stack=stack,
        layer=layer,
        module=module,
        path=without_expert(found.path),
        tower=tower_of(config, scope, stack),
        scope=scope,
        role=role,
        mtp=sounds_like_mtp(found.path) or is_past_the_last_layer(part_of(config, scope), layer),
        hidden_size=reading.hidden_size,
        intermediate_size=reading.width,
        experts=experts,
        fused=fused,
        projections=projections,
        is_gate_assumed=question.gated
        and not (is_as_known and not is_guess)
        and "gate" not in (found.names.gate or ""),
        biases=tuple(name for name, projection in projections.items() if projection.bias),
        extras=find_extras(tensors, decision.value, site, config, layer),
        evidence=(*shapes, *decision.evidence),
        site=None if is_guess else site,
    )


def _described_instead(architecture: Architecture, scope: Scope, path: str, hidden_size: int) -> str | None:
    """What the keys at this scope are about, if not the FFN at this path."""
    if _is_of_another_tower(architecture, part_of(architecture.config, scope), path, hidden_size):
        return "the language model, and not this tower"
    if _is_key_for_other_stacks(architecture, scope, path):
        return "other stacks, and this one's code is not followed"
    return None


def _is_of_another_tower(architecture: Architecture, part: Config, path: str, hidden_size: int) -> bool:
    """A model's code may load its vision or audio tower from elsewhere, with a config of its own."""
    is_of_text = "vocab_size" in part and size_of(part, HIDDEN_SIZE_KEYS) is not None
    if not is_of_text or tower_named(path) not in ("vision", "audio"):
        return False
    # Code that was read would have shown this FFN too, had it been built from the config.
    return bool(architecture.from_code) or hidden_size not in part.values()


def _is_key_for_other_stacks(architecture: Architecture, scope: Scope, path: str) -> bool:
    """Whether the code shows the FFNs that this part of the config describes, and they all lie elsewhere."""
    sites = [known.site for known in architecture.from_code if known.site.scope == scope]
    # A vision tower whose sizes are in the source has that scope only for want of another.
    stacks = {site.at.partition(NUMBER)[0] for site in sites if tower_named(site.at) in (None, "text")}
    return bool(stacks) and not sounds_like_mtp(path) and pattern_of(path).partition(NUMBER)[0] not in stacks


def _best_reading(
    found: Found, sites: list[Known], config: Config, layer_weights: list[Weight]
) -> tuple[Known | None, Reading]:
    """Shapes alone cannot tell `[outputs, inputs]` from its transpose; the hidden size and the catalog can."""
    named = [known for known in sites if known.site.names == found.names]
    vectors = {w.shape[0] for w in layer_weights if len(w.shape) == 1 and w.name.endswith("weight")}

    def fit(pair: tuple[Known | None, Reading]) -> tuple[int, ...]:
        known, reading = pair
        scope = known.site.scope if known else scope_for(config, found.path, reading.hidden_size, reading.width)
        size = size_of(part_of(config, scope), HIDDEN_SIZE_KEYS)
        # Latent experts and hierarchical stages do not work at the config's hidden size, so only its appearance
        # on the wrong side counts against a reading.
        is_turned = (
            reading.width != reading.hidden_size and reading.width == size and reading.hidden_size not in vectors
        )
        return reading.biases_fit, not is_turned, known in named and _is_as_loaded(reading, known.site)

    candidates: list[Known | None] = [*(named or sites[:1])] or [None]
    return max(((known, reading) for known in candidates for reading in found.readings), key=fit)


def _is_as_loaded(reading: Reading, site: Site) -> bool:
    return reading.transposed == loaded_transposed(site, reading.projections)


def _usual_order(name: str) -> Fused:
    # diffusers' `net.0.proj` and OLMo's `ff_proj` have the gate in their second half.
    return "up_first" if "up_gate" in name or name in ("net.0.proj", "ff_proj") else "gate_first"


def _doubts(found: Found, reading: Reading, known: Known | None, fused: Fused | None, is_guess: bool) -> Iterator[str]:
    if known and is_guess:
        yield f"taken to be like {known.site.at}, the nearest place that the catalog knows"
    is_as_known = known is not None and known.site.names == found.names
    if known and not is_as_known:
        expected = ", ".join(filter(None, (known.site.gate, known.site.up, known.site.down)))
        yield f"{known.model_type} calls these matrices {expected}"
    elif known and not _is_as_loaded(reading, known.site):
        yield f"the matrices are stored the other way round from {known.model_type}'s"
    if not found.gate_is_named:
        yield f"which of {found.names.gate} and {found.names.up} is the gate cannot be seen in names or shapes"
    if fused and not is_as_known:
        yield f"the order of gate and up within {found.names.up} cannot be seen in shapes; {fused} is the usual one"


def _shape_evidence(found: Found, reading: Reading, fused: Fused | None) -> Iterator[str]:
    names, up, down = found.names, list(reading.up.weight.shape), list(reading.down.weight.shape)
    if reading.gate:
        yield f"gated: {names.gate} and {names.up} {up}, {names.down} {down}"
    elif fused:
        yield f"gated: {names.up} {up} is twice as wide as {names.down} {down}"
    else:
        yield f"no gate: only {names.up} {up} and {names.down} {down}"
    if reading.transposed:
        turned = "both are" if len(reading.transposed) == 2 else f"{reading.transposed[0]} is"
        yield f"{turned} stored [inputs, outputs]"
