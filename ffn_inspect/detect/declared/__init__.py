"""What a config alone says about a model's FFNs, and how sure each part of it is."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.activation import by_rules
from ffn_inspect.detect.architecture import Architecture
from ffn_inspect.detect.blocks import Ffn, Stack
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.catalog.sizes import Field
from ffn_inspect.detect.config import MTP_COUNT_KEYS, part_of, quoted, tower_of
from ffn_inspect.detect.declared.layers import declared_depth
from ffn_inspect.detect.declared.places import Place, places_of
from ffn_inspect.detect.declared.rules import gate_key
from ffn_inspect.detect.declared.sizes import Sized, sized_layers
from ffn_inspect.detect.declared.values import Origin, Reader
from ffn_inspect.detect.grouping import with_lone_shared_as_dense
from ffn_inspect.detect.judge import Judgement, judge
from ffn_inspect.detect.names import sounds_like_mtp
from ffn_inspect.forms import Form

__all__ = ["Declared", "Origin", "declared_ffns", "declared_stacks"]

MOST_MTP_LAYERS = 16

_TITLES: dict[Field, str] = {
    "hidden_size": "hidden size",
    "intermediate_size": "width",
    "experts": "expert count",
    "layers": "layers",
    "biases": "biases",
}


class Declared(Struct, frozen=True):
    """An `Ffn` without blocks, and the origin of each field of it that has the same name here."""

    ffn: Ffn
    site: Site | None
    depth: int | None  # how many layers its stack has, with or without this FFN, apart from MTP layers
    hidden_size: Origin
    intermediate_size: Origin
    layers: Origin
    biases: Origin
    experts: Origin = Origin()


def declared_ffns(architecture: Architecture) -> tuple[Declared, ...]:
    """One entry for each set of layers that share everything else."""
    groups: dict[tuple[object, ...], tuple[Declared, list[int]]] = {}
    places = places_of(architecture)
    for place in places:
        for declared in _each_layer(architecture, place, places):
            key = replace(declared.ffn, layers=()), declared.hidden_size, declared.intermediate_size
            groups.setdefault(key, (declared, []))[1].extend(declared.ffn.layers)
    ffns = with_lone_shared_as_dense([replace(first.ffn, layers=tuple(layers)) for first, layers in groups.values()])
    return tuple(replace(first, ffn=ffn) for (first, _), ffn in zip(groups.values(), ffns, strict=True))


def declared_stacks(declared: Sequence[Declared], ffns: Sequence[Ffn]) -> tuple[Stack, ...]:
    """The stacks of `ffns`, in their order. Those whose layers are not known are left out."""
    depths = {entry.ffn.stack: entry.depth or 0 for entry in declared if not entry.ffn.mtp}
    stacks = []
    for name, tower in {ffn.stack: ffn.tower for ffn in ffns if ffn.layers}.items():
        mtp = sorted({layer for ffn in ffns if ffn.stack == name and ffn.mtp for layer in ffn.layers})
        stacks.append(Stack(name, tower, (*range(depths.get(name, 0)), *mtp), tuple(mtp)))
    return tuple(stacks)


def _each_layer(architecture: Architecture, place: Place, places: list[Place]) -> Iterator[Declared]:
    reader = Reader(architecture.config, place.scope, place.row)
    depth, _ = declared_depth(reader)
    sized = None
    for sized in sized_layers(reader, place.top, may_be_empty=place.role == "shared_experts"):
        yield _describe(architecture, place, sized, depth, place.stack, sounds_like_mtp(place.stack))
    has_mtp_sites = any(sounds_like_mtp(other.stack) for other in places)
    if sized and depth and sized.layer == depth - 1 and not has_mtp_sites:
        yield from _mtp_layers(architecture, place, reader, sized, depth)


def _mtp_layers(
    architecture: Architecture, place: Place, reader: Reader, last: Sized, depth: int
) -> Iterator[Declared]:
    """transformers does not build these, so nothing about them is measured."""
    key = next((key for key in MTP_COUNT_KEYS if reader.get(key)), None)
    count, origin = reader.size(key or "")
    if not count or count > MOST_MTP_LAYERS:
        return
    doubt = f"{origin.text}: these layers are taken to be like the last one, and are often not published"
    origins = {field: origin.doubted(doubt) for field, origin in (last.origins | {"layers": origin}).items()}
    is_apart = key == "mtp_num_hidden_layers"
    stack, first = ("mtp.layers", 0) if is_apart else (place.stack, depth)
    for layer in range(first, first + count):
        yield _describe(architecture, place, replace(last, layer=layer, origins=origins), depth, stack, mtp=True)


def _describe(
    architecture: Architecture, place: Place, sized: Sized, depth: int | None, stack: str, mtp: bool
) -> Declared:
    site = place.known.site if place.known else None
    origins = sized.origins
    if not place.is_catalogued:
        origins = origins | {"biases": Origin()}
    if not place.is_catalogued or (place.known and place.known.overridden):
        origins = {field: replace(origin, certain=False) for field, origin in origins.items()}
    guesses = [origin.doubt for origin in origins.values() if origin.text and origin.doubt]
    if site and not place.is_catalogued:
        guesses.append("the sizes are read by what their keys usually mean")
    gaps = [
        f"no {_TITLES[field]}: {origin.doubt}" for field, origin in origins.items() if origin.doubt and not origin.text
    ]
    judgement = _judge(architecture, place, sized.layer or 0, tuple(dict.fromkeys(guesses)))
    said = [f"{_TITLES[field]}: {origin.text}" for field, origin in origins.items() if _is_telling(field, origin)]
    ffn = Ffn(
        stack=stack,
        module=place.module,
        tower=tower_of(architecture.config, place.scope, stack),
        scope=place.scope,
        layers=() if sized.layer is None else (sized.layer,),
        role=place.role,
        mtp=mtp,
        form=judgement.form,
        hidden_size=sized.hidden_size,
        intermediate_size=sized.intermediate_size,
        experts=sized.experts,
        fused=site.fused if site else None,
        biases=sized.biases,
        basis=judgement.basis,
        evidence=(*judgement.evidence, *said),
        doubts=(*judgement.doubts, *gaps),
        activation_key=judgement.activation_key,
        ignored_keys=judgement.ignored_keys,
    )
    return Declared(ffn, site, depth, **origins)


def _is_telling(field: Field, origin: Origin) -> bool:
    """The width always needs its source; the rest only where the config does not state them."""
    return bool(origin.text) and field != "biases" and (field == "intermediate_size" or origin.default)


def _judge(architecture: Architecture, place: Place, layer: int, doubts: tuple[str, ...]) -> Judgement:
    config, known, scope = architecture.config, place.known, place.scope
    if known:
        judgement = judge(architecture, known, scope, place.stack, place.role, known.site.gated, layer, doubts)
        said = f"{known.model_type} has {'a' if known.site.gated else 'no'} gate"
        return replace(judgement, evidence=(said, *judgement.evidence))
    gated, key = gate_key(part_of(config, scope))
    if gated is None:  # a dense layer among the experts of a known type is gated as they are
        gated = next((k.site.gated for k in architecture.known if k.site.scope == scope), None)
    if gated is None:
        decision = by_rules(config, scope, place.stack, place.role, False, layer)
        doubts = ("whether there is a gate is unknown: no key says so, and there are no tensors", *decision.doubts)
        return Judgement(Form(None, decision.form.activation), "unknown", decision.key, (), decision.evidence, doubts)
    judgement = judge(architecture, None, scope, place.stack, place.role, gated, layer, doubts)
    said_by_key = (f"{'gated' if gated else 'no gate'}: {quoted(config, '.'.join((*scope, key)))}",) if key else ()
    return replace(judgement, evidence=(*said_by_key, *judgement.evidence))
