"""The FFNs of a model of diffusers or timm, where the catalog says that they lie."""

import re
from collections.abc import Sequence

from msgspec import Struct

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.detect.architecture import Architecture
from ffn_inspect.detect.from_config import declared_ffns
from ffn_inspect.detect.from_library.blocks import survey
from ffn_inspect.detect.from_library.describe import declared_ffn, stored_ffn
from ffn_inspect.detect.layer_ffn import Declared, LayerFfn
from ffn_inspect.detect.library_model import LibraryModel
from ffn_inspect.detect.names import is_numbered, layer_position, pattern_of
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.groups import by_key

# How these libraries name the matrices of FFNs that general rules do not find.
_UNUSUAL_MATRIX = re.compile(r"#.*\.(\w*(mlp_(in_|out_)?proj|proj_mlp)|conv_inverted|conv_point)\.weight$")


class LibraryFfns(Struct, frozen=True):
    ffns: list[LayerFfn]
    rest: Sequence[Weight]  # for the general rules to search
    misfits: tuple[Weight, ...] = ()  # the catalog expects an FFN of them, and they form none
    unmodelled: Sequence[Weight] = ()  # of what may be an FFN, but is none that the catalog describes
    look_alikes: Sequence[Weight] = ()  # named as an FFN's matrices, and known to be none

    def unrecognised(self, by_name: Sequence[Weight], ffns: Sequence[LayerFfn]) -> tuple[Weight, ...]:
        """Those that general rules list, corrected by the catalog."""
        if not (self.misfits or self.unmodelled or self.look_alikes):
            return tuple(by_name)
        in_use = {weight.name for ffn in ffns for weight in ffn.weights}
        suspects = [weight for weight in (*self.misfits, *self.unmodelled) if weight.name not in in_use]
        cleared = {weight.name for weight in self.look_alikes}
        return tuple(weight for weight in dict.fromkeys([*by_name, *suspects]) if weight.name not in cleared)


def library_ffns(checkpoint: Checkpoint, model: LibraryModel | None, neighbours: Neighbours) -> LibraryFfns:
    if model is None:
        return LibraryFfns([], checkpoint.weights)
    found = survey(checkpoint.weights, model.sites, neighbours)
    ffns = []
    for alike in by_key(found.readings, lambda readings: readings[0].site.at).values():
        paths = [readings[0].path for readings in alike]
        position = layer_position(paths) if is_numbered(paths[0]) else None
        ffns += [stored_ffn(readings, position, model, checkpoint.config, neighbours) for readings in alike]
    settled = {weight.name for ffn in ffns for weight in ffn.weights}
    settled.update(weight.name for weight in (*found.look_alikes, *found.misfits, *found.resizing))
    rest = [weight for weight in checkpoint.weights if weight.name not in settled]
    unmodelled = [weight for weight in rest if _is_unmodelled(pattern_of(weight.name), model)]
    return LibraryFfns(ffns, rest, tuple(found.misfits), [*found.resizing, *unmodelled], found.look_alikes)


def _is_unmodelled(pattern: str, model: LibraryModel) -> bool:
    return pattern.removesuffix(".weight") in model.unmodelled or _UNUSUAL_MATRIX.search(pattern) is not None


def library_declarations(
    checkpoint: Checkpoint, model: LibraryModel, architecture: Architecture
) -> tuple[Declared, ...]:
    """Sizes are not catalogued for these libraries, so a config declares nothing that tensors could contradict."""
    if checkpoint.weights:
        return ()
    if not model.is_catalogued:
        return declared_ffns(architecture)
    places = by_key(model.sites, lambda site: site.at)
    return tuple(declared_ffn(sites, model, checkpoint.config) for sites in places.values())
