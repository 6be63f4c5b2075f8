"""What a config alone says about a model's FFNs, and how sure each part of it is."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.architecture import Architecture
from ffn_inspect.detect.blocks import Ffn, Stack
from ffn_inspect.detect.catalog import Site, entries_for
from ffn_inspect.detect.catalog.sizes import Field
from ffn_inspect.detect.config import MTP_COUNT_KEYS, part_of, tower_of
from ffn_inspect.detect.declared.forms import extras_at, judge_place
from ffn_inspect.detect.declared.layers import declared_depth
from ffn_inspect.detect.declared.places import Place, places_of
from ffn_inspect.detect.declared.sizes import Sized, sized_layers
from ffn_inspect.detect.declared.values import Origin, Reader
from ffn_inspect.detect.grouping import with_lone_shared_as_dense
from ffn_inspect.detect.names import NUMBER, sounds_like_mtp
from ffn_inspect.errors import InspectError

__all__ = ["Declared", "Origin", "declared_ffns", "declared_stacks"]

MOST_FFNS = 10_000  # a layer's routed experts count as one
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

    @property
    def size_keys(self) -> tuple[str, ...]:
        """The keys that its sizes and its layers rest on."""
        return (*self.hidden_size.keys, *self.intermediate_size.keys, *self.experts.keys, *self.layers.keys)


def declared_ffns(architecture: Architecture) -> tuple[Declared, ...]:
    """One entry for each set of layers that share everything else."""
    groups: dict[tuple[object, ...], tuple[Declared, list[int]]] = {}
    places = places_of(architecture)
    for count, declared in enumerate(each for place in places for each in _each_layer(architecture, place, places)):
        if count == MOST_FFNS:
            raise InspectError(f"the config declares more than {MOST_FFNS:,} FFNs, which is the limit")
        key = replace(declared.ffn, layers=()), declared.hidden_size, declared.intermediate_size
        groups.setdefault(key, (declared, []))[1].extend(declared.ffn.layers)
    if not groups and architecture.known:  # none of the catalog's sites fits this config
        return declared_ffns(Architecture(architecture.config, ()))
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
    if sized and depth and not has_mtp_sites and _is_in_mtp_layers(reader, sized, depth):
        yield from _mtp_layers(architecture, place, reader, sized, depth)


def _is_in_mtp_layers(reader: Reader, last: Sized, depth: int) -> bool:
    if reader.get("moe_layers_enum"):  # it names every sparse layer, and those that follow the last are not among them
        return reader.row.on == "dense"
    return last.layer == depth - 1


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
        yield _describe(architecture, place, replace(last, layer=layer, origins=origins), depth, stack, mtp=True)


def _has_full_matrices(architecture: Architecture, place: Place) -> bool:
    part = part_of(architecture.config, place.scope)
    entries = entries_for(place.known.model_type) if place.known else ()
    return all(part.get(key, default) == 1 for entry in entries for key, default in entry.kernel_keys.items())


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
    is_in_stages = NUMBER in place.module and place.role == "dense"
    if sized.layer is None and not is_in_stages:
        guesses.append("it may be that no layer has this FFN")
    if site and not place.is_catalogued:
        guesses.append("the sizes are read by what their keys usually mean")
    gaps = [
        f"no {_TITLES[field]}: {origin.doubt}" for field, origin in origins.items() if origin.doubt and not origin.text
    ]
    judgement = judge_place(architecture, place, sized.layer or 0, tuple(dict.fromkeys(guesses)))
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
        is_countable=_has_full_matrices(architecture, place),
        biases=sized.biases,
        extras=extras_at(site, judgement.form, architecture.config, sized.layer or 0),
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
