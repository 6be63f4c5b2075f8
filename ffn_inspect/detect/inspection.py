"""The answer for a whole model, and its FFNs gathered into the entries and stacks that a reader sees."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.detect.architecture import Architecture
from ffn_inspect.detect.layer_ffn import Declared, Description, LayerFfn, Unexplained
from ffn_inspect.detect.library_model import LibraryModel
from ffn_inspect.detect.names import matrix_name, pattern_of, projection_pattern
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.groups import by_key

_TOWER_ORDER = ("text", "vision", "audio", "other")
_ROLE_ORDER = ("dense", "routed_experts", "shared_experts")


class Ffn(Description, frozen=True, kw_only=True):
    """The layers of a stack whose FFNs are alike in all else."""

    layers: tuple[int, ...]  # empty if a config does not say which
    extras: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()
    unexplained: tuple[Unexplained, ...] = ()  # one of each name; its `weight` is that of the first layer to have it
    blocks: tuple[LayerFfn, ...] = ()  # one for each of `layers`; none if no matrices could be read


class Stack(Struct, frozen=True):
    """A numbered run of layers that holds FFNs. `layers` has those without one too."""

    name: str
    tower: str
    layers: tuple[int, ...]
    mtp_layers: tuple[int, ...] = ()  # those of `layers` that predict further tokens


class Inspection(Struct, frozen=True, kw_only=True):
    checkpoint: Checkpoint
    model_type: str | None
    architecture: Architecture
    layer_ffns: tuple[LayerFfn, ...]  # in the order in which a token meets them
    ffns: tuple[Ffn, ...]  # the same, with alike layers together
    stacks: tuple[Stack, ...]
    declared: tuple[Declared, ...]  # all that the config declares, stored or not
    unrecognised: tuple[Weight, ...] = ()  # named like part of an FFN, but fitting none
    library: LibraryModel | None = None  # if it is a model of diffusers or timm
    misfits: tuple[Weight, ...] = ()  # the unrecognised weights of which that library would make an FFN
    notes: tuple[str, ...] = ()

    @property
    def type_title(self) -> str | None:
        """What a reader knows its architecture as."""
        return self.library.title if self.library else self.model_type

    @property
    def mixtures(self) -> tuple[Mixture, ...]:
        """One for each layer that has routed experts."""
        by_layer: dict[tuple[str, int], Mixture] = {}
        for ffn in self.layer_ffns:
            if ffn.mixture:
                by_layer.setdefault((ffn.stack, ffn.layer), ffn.mixture)
        return tuple(by_layer.values())

    @property
    def ownerless(self) -> list[Weight]:
        """The unrecognised weights that lie under the path of no FFN."""
        owned = {item.weight.name for ffn in self.layer_ffns for item in ffn.unexplained if item.weight}
        return [weight for weight in self.unrecognised if weight.name not in owned]

    @property
    def unformed(self) -> list[Weight]:
        """The ownerless weights that are surely an FFN's."""
        return self.named_as_projections(self.ownerless)

    def named_as_projections(self, weights: Sequence[Weight]) -> list[Weight]:
        """Those named as the matrices of other layers, the catalog or the model's code, or in an unknown packing."""
        if not weights:
            return []
        patterns = projection_patterns(self.layer_ffns)
        sites = [known.site for known in self.architecture.known if not known.overridden]
        sites += [known.site for known in self.architecture.from_code]
        catalogued = {pattern for site in sites for pattern in site.matrix_patterns}
        return [
            weight
            for weight in weights
            if weight.has_unknown_packing
            or projection_pattern(weight.name) in patterns
            or pattern_of(matrix_name(weight.name)) in catalogued
        ]

    @property
    def why_no_ffn(self) -> str:
        """For a command that needs one."""
        packed = next((weight for weight in self.checkpoint.weights if weight.has_unknown_packing), None)
        message = f"no FFN was found in {self.checkpoint.name}"
        return f"{message}, where {packed.name} {packed.fault}" if packed else message

    @property
    def ffn_weights(self) -> list[Weight]:
        """The FFNs' inner weights and the unrecognised ones, in the checkpoint's order."""
        names = {weight.name for ffn in self.layer_ffns for weight in ffn.inner_weights}
        names.update(weight.name for weight in self.unrecognised)
        return [weight for weight in self.checkpoint.weights if weight.name in names]


def projection_patterns(ffns: Iterable[LayerFfn]) -> set[str]:
    one_of_each = {(ffn.stack, ffn.module, *ffn.projections): ffn for ffn in ffns}.values()
    return {projection_pattern(p.weight.name) for ffn in one_of_each for p in ffn.projections.values()}


def in_reading_order(ffns: Iterable[LayerFfn]) -> tuple[LayerFfn, ...]:
    places: dict[str, list[str]] = {}

    def order(ffn: LayerFfn) -> tuple[object, ...]:
        if ffn.stack not in places:
            words = ffn.stack.replace("encoder", "!").split(".")  # so that an encoder comes before its decoder
            places[ffn.stack] = [word.zfill(9) if word.isdecimal() else word for word in words]
        stack = _TOWER_ORDER.index(ffn.tower), ffn.mtp, places[ffn.stack]
        return *stack, ffn.is_placed, ffn.layer, _ROLE_ORDER.index(ffn.role), ffn.module

    return tuple(sorted(ffns, key=order))


def entries_of(ffns: Sequence[LayerFfn]) -> tuple[Ffn, ...]:
    entries = []
    for alike in by_key(ffns, lambda ffn: ffn.likeness).values():
        first = alike[0]
        unexplained = by_key((item for ffn in alike for item in ffn.unexplained), lambda item: item.name)
        entries.append(
            Ffn(
                **first.description(),
                layers=tuple(ffn.layer for ffn in alike if ffn.is_placed),
                extras=tuple(extra.text for extra in first.extras),
                evidence=tuple(evidence.text for evidence in first.evidence),
                unexplained=tuple(items[0] for items in unexplained.values()),
                blocks=tuple(ffn for ffn in alike if ffn.is_stored),
            )
        )
    return tuple(entries)


def stacks_of(ffns: Sequence[LayerFfn], neighbours: Neighbours | None) -> tuple[Stack, ...]:
    """Without tensors to look at, their layers are the config's, and those of which it gives none are left out."""
    stacks = []
    for name, members in by_key((ffn for ffn in ffns if ffn.is_placed), lambda ffn: ffn.stack).items():
        layers = {ffn.layer for ffn in members}
        if neighbours:
            words = {weight.name[len(name) + 1 :].partition(".")[0] for weight in neighbours.under(name)}
            layers.update(int(word) for word in words if word.isdecimal() and len(word) < 10)
        else:
            depths = (ffn.declared.depth or 0 for ffn in members if ffn.declared and not ffn.mtp)
            layers.update(range(max(depths, default=0)))
        mtp_layers = {ffn.layer for ffn in members if ffn.mtp}
        stacks.append(Stack(name, members[0].tower, tuple(sorted(layers)), tuple(sorted(mtp_layers))))
    return tuple(stacks)
