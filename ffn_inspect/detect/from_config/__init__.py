"""What a config alone says about a model's FFNs, and how sure each part of it is."""

from collections.abc import Iterator

from msgspec.structs import replace

from ffn_inspect.detect.architecture import Architecture
from ffn_inspect.detect.catalog import entries_for
from ffn_inspect.detect.catalog.sizes import Field
from ffn_inspect.detect.config import MTP_COUNT_KEYS, dotted, part_of, quoted, tower_of
from ffn_inspect.detect.decide_form import FormQuestion, decide_form, form_fields
from ffn_inspect.detect.evidence import Decision, Evidence, Origin, Origins
from ffn_inspect.detect.extras import Tensors, find_extras
from ffn_inspect.detect.form_keys import by_rules, constants_vary_by_layer
from ffn_inspect.detect.from_config.layer_sizes import Sized, sized_layers
from ffn_inspect.detect.from_config.layers import declared_depth
from ffn_inspect.detect.from_config.places import Place, places_of
from ffn_inspect.detect.from_config.size_reader import Reader
from ffn_inspect.detect.from_config.usual_keys import gate_key
from ffn_inspect.detect.layer_ffn import Declared
from ffn_inspect.detect.names import NUMBER, sounds_like_mtp
from ffn_inspect.detect.roles import with_lone_shared_as_dense
from ffn_inspect.errors import InspectError
from ffn_inspect.forms import Form

MOST_FFNS = 10_000  # a layer's routed experts count as one
MOST_MTP_LAYERS = 16

_TITLES: dict[Field, str] = {
    "hidden_size": "hidden size",
    "intermediate_size": "width",
    "experts": "expert count",
    "layers": "layers",
    "biases": "biases",
}


def declared_ffns(architecture: Architecture) -> tuple[Declared, ...]:
    """One entry for each set of layers that share everything else."""
    groups: dict[tuple[object, ...], tuple[Declared, list[int]]] = {}
    places = places_of(architecture)
    count = 0
    for entry in (each for place in places for each in _entries_at(architecture, place, places)):
        count += len(entry.layers) or 1
        if count > MOST_FFNS:
            raise InspectError(f"the config declares more than {MOST_FFNS:,} FFNs, which is the limit")
        key = entry.likeness, entry.origins.hidden_size, entry.origins.intermediate_size
        groups.setdefault(key, (entry, []))[1].extend(entry.layers)
    if not groups and architecture.known:  # none of the catalog's sites fits this config
        return declared_ffns(Architecture(architecture.config, ()))
    entries = [replace(first, layers=tuple(layers)) for first, layers in groups.values()]
    return tuple(with_lone_shared_as_dense(entries))


def _entries_at(architecture: Architecture, place: Place, places: list[Place]) -> Iterator[Declared]:
    reader = Reader(architecture.config, place.scope, place.row)
    depth, _ = declared_depth(reader)
    site = place.known.site if place.known else None
    may_differ = constants_vary_by_layer(architecture.config, place.scope, site) or bool(site and site.sparsity)
    sized = None
    for sized in sized_layers(reader, place.top, may_be_empty=place.role == "shared_experts", one_by_one=may_differ):
        yield _describe(architecture, place, sized, depth, place.stack, sounds_like_mtp(place.stack))
    has_mtp_sites = any(sounds_like_mtp(other.stack) for other in places)
    if sized and depth and not has_mtp_sites and _is_in_mtp_layers(reader, sized, depth):
        yield from _mtp_layers(architecture, place, reader, sized, depth)


def _is_in_mtp_layers(reader: Reader, last: Sized, depth: int) -> bool:
    if reader.get("moe_layers_enum"):  # it names every sparse layer, and those that follow the last are not among them
        return reader.row.on == "dense"
    return depth - 1 in last.layers


def _mtp_layers(
    architecture: Architecture, place: Place, reader: Reader, last: Sized, depth: int
) -> Iterator[Declared]:
    """transformers does not build these, so nothing about them is measured."""
    key = next((key for key in MTP_COUNT_KEYS if reader.get(key)), None)
    count, origin = reader.size(key or "")
    if not count or count > MOST_MTP_LAYERS:
        return
    doubt = f"{origin.text}: these layers are guessed from the others, and may be stored elsewhere or not at all"
    origins = {field: origin.doubted(doubt) for field, origin in (last.origins | {"layers": origin}).items()}
    entries = entries_for(place.known.model_type if place.known else None)
    usual = "mtp.layers" if key == "mtp_num_hidden_layers" else None
    apart = next((entry.mtp_stack for entry in entries if entry.mtp_stack), usual)
    stack, first = (apart, 0) if apart else (place.stack, depth)
    for layer in range(first, first + count):
        yield _describe(architecture, place, replace(last, layers=(layer,), origins=origins), depth, stack, mtp=True)


def _has_full_matrices(architecture: Architecture, place: Place) -> bool:
    part = part_of(architecture.config, place.scope)
    entries = entries_for(place.known.model_type) if place.known else ()
    return all(part.get(key, default) == 1 for entry in entries for key, default in entry.kernel_keys.items())


def _describe(
    architecture: Architecture, place: Place, sized: Sized, depth: int | None, stack: str, mtp: bool
) -> Declared:
    site = place.known.site if place.known else None
    origins, layer = sized.origins, min(sized.layers, default=0)
    if not place.is_catalogued:
        origins = origins | {"biases": Origin()}
    if not place.is_catalogued or (place.known and place.known.overridden):
        origins = {field: replace(origin, certain=False) for field, origin in origins.items()}
    guesses = [origin.doubt for origin in origins.values() if origin.text and origin.doubt]
    is_in_stages = NUMBER in place.module and place.role == "dense"
    if not sized.layers and not is_in_stages:
        guesses.append("it may be that no layer has this FFN")
    if site and not place.is_catalogued:
        guesses.append("the sizes are read by what their keys usually mean")
    gaps = [
        f"no {_TITLES[field]}: {origin.doubt}" for field, origin in origins.items() if origin.doubt and not origin.text
    ]
    decision = _decide_form(architecture, place, layer, tuple(dict.fromkeys(guesses)))
    sizes = [_size_evidence(field, origin) for field, origin in origins.items() if _is_telling(field, origin)]
    fields = form_fields(decision)
    fields["doubts"] += tuple(gaps)  # a size that is not known says nothing against the form, so the basis stands
    return Declared(
        **fields,
        stack=stack,
        module=place.module,
        tower=tower_of(architecture.config, place.scope, stack),
        scope=place.scope,
        layers=sized.layers,
        role=place.role,
        mtp=mtp,
        hidden_size=sized.hidden_size,
        intermediate_size=sized.intermediate_size,
        experts=sized.experts,
        fused=site.fused if site else None,
        is_countable=_has_full_matrices(architecture, place),
        biases=sized.biases,
        extras=find_extras(Tensors(), decision.value, site, architecture.config, layer),
        evidence=(*decision.evidence, *sizes),
        depth=depth,
        site=site,
        origins=Origins(**origins),
    )


def _decide_form(architecture: Architecture, place: Place, layer: int, doubts: tuple[str, ...]) -> Decision[Form]:
    """There are no tensors to show whether it has a gate, so the catalog or a key has to."""
    config, known = architecture.config, place.known
    if known:
        gated = known.site.gated
        gating = Evidence("catalog", f"{known.model_type} has {'a' if gated else 'no'} gate")
    else:
        said, key = gate_key(part_of(config, place.scope))
        if said is None or key is None:
            decision = by_rules(config, place.scope, place.stack, place.role, False, layer)
            doubt = "whether there is a gate is unknown: no key says so, and there are no tensors"
            return replace(decision, value=Form(None, decision.value.activation), doubts=(doubt, *decision.doubts))
        gated, key = said, dotted(place.scope, key)
        gating = Evidence("key", f"{'gated' if gated else 'no gate'}: {quoted(config, key)}", key)
    question = FormQuestion(
        known=known, scope=place.scope, stack=place.stack, role=place.role, layer=layer, gated=gated, departures=doubts
    )
    decision = decide_form(architecture, question)
    return replace(decision, evidence=(gating, *decision.evidence))


def _size_evidence(field: Field, origin: Origin) -> Evidence:
    return Evidence("default" if origin.default else "key", f"{_TITLES[field]}: {origin.text}")


def _is_telling(field: Field, origin: Origin) -> bool:
    """The width always needs its source; the rest only where the config does not state them."""
    return bool(origin.text) and field != "biases" and (field == "intermediate_size" or origin.default)
