"""Give every tensor under an FFN's path to that FFN: as a part that is understood, or as unexplained."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint, Quantization, Weight
from ffn_inspect.detect.architecture import Architecture
from ffn_inspect.detect.from_tensors.geometry import holds_a_matrix
from ffn_inspect.detect.inspection import projection_patterns
from ffn_inspect.detect.layer_ffn import LayerFfn, Unexplained
from ffn_inspect.detect.names import (
    bias_name,
    is_unnumbered_ffn,
    pattern_of,
    projection_pattern,
    sounds_like_ffn,
    sounds_like_norm,
)
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.detect.networks import holders_of_layers, is_beside_layers
from ffn_inspect.detect.surroundings import find_surroundings, own_paths
from ffn_inspect.groups import by_key
from ffn_inspect.wording import printable

# Found within FFN modules, like norms, and not a sign that a matrix went unrecognised.
_NO_PROJECTION = re.compile(r"conv|(^|\.)(gate|router\w*|wg)\.|hyper_conn|\.hc_|_hc\.|_mix_")
_MOST_NAMED = 8  # unexplained tensors of one FFN that get a sentence each


class Ownership:
    def __init__(
        self, checkpoint: Checkpoint, ffns: Sequence[LayerFfn], neighbours: Neighbours, architecture: Architecture
    ) -> None:
        self._ffns = ffns
        self._neighbours = neighbours
        self._architecture = architecture
        understood = [weight for ffn in ffns for weight in ffn.inner_weights]
        self._understood = {weight.name for weight in understood}
        self._taken = set(self._understood)
        self.unrecognised = tuple(_unrecognised(checkpoint.weights, understood, ffns))
        # Experts of one name may differ in shape, so that some of them fit and others do not.
        self._misfits = {weight.name: weight for weight in self.unrecognised}

    def completed(self) -> list[LayerFfn]:
        """The FFNs with their norms and what is unexplained. Where one lies within another, it chooses first."""
        by_path = by_key(self._ffns, lambda ffn: ffn.path)
        completed = []
        for path in sorted(by_path, key=lambda path: -len(_outer_path(by_path[path][0]))):
            completed += self._completed(by_path[path])
        return completed

    def _completed(self, alike: list[LayerFfn]) -> list[LayerFfn]:
        """Experts of several widths are several records at one path."""
        first = alike[0]
        layer_path = f"{first.stack}.{first.layer}"
        paths = own_paths(_outer_path(first), _projection_names(first), self._neighbours)
        if first.own_paths and not first.mixture:
            paths = first.own_paths
        known = next((known for known in self._architecture.known if known.site is first.site), None)
        around = find_surroundings(
            known=known,
            config=self._architecture.config,
            path=first.path,
            layer_path=layer_path,
            hidden_size=first.hidden_size,
            own_paths=paths,
            neighbours=self._neighbours,
        )
        beside = first.outside if first.own_paths else around.outside
        beside = (*beside, *(weight for weight in self._feeders(first) if weight not in (*beside, *around.input_norm)))
        outside = tuple(weight for weight in beside if weight.name not in self._understood)
        self._taken.update(weight.name for weight in (*around.input_norm, *outside))
        left = [weight for path in paths for weight in self._take_rest(path)]
        biases = _unpaired_biases(first, left)
        left = [weight for weight in left if weight.name not in biases]
        if first.mixture:
            left += first.mixture.strays
        for ffn in alike:
            left += [weight for weight in ffn.inner_weights if weight.has_unknown_packing or weight.unexplained]
        unexplained = unexplained_weights(list(dict.fromkeys(left)), layer_path)
        norm, unpaired = around.input_norm, tuple(biases.values())
        owners = (replace(ffn, input_norm=norm, outside=outside, unpaired_biases=unpaired) for ffn in alike)
        return [ffn.with_unexplained(unexplained) for ffn in owners]

    def _feeders(self, ffn: LayerFfn) -> list[Weight]:
        names = self._architecture.feeders
        named = [weight for weight in self._neighbours.under(ffn.path) if weight.name in names] if names else []
        return [weight for weight in named if weight.elements in (1, ffn.hidden_size)]

    def _take_rest(self, path: str) -> list[Weight]:
        rest = []
        for weight in self._neighbours.under(path):
            if weight.name not in self._taken:
                self._taken.add(weight.name)
                self._misfits.pop(weight.name, None)
                rest.append(weight)
            elif weight.name in self._misfits and weight.name in self._understood:
                rest.append(self._misfits.pop(weight.name))
        return rest


def _outer_path(ffn: LayerFfn) -> str:
    return ffn.mixture.path if ffn.mixture else ffn.path


def _projection_names(ffn: LayerFfn) -> list[str]:
    if ffn.is_stored:
        of_mixture = ffn.mixture.all_weights if ffn.mixture else ()
        return [weight.name for weight in (*ffn.weights, *of_mixture)]
    names = (ffn.site.gate, ffn.site.up, ffn.site.down) if ffn.site else ()
    return [f"{ffn.path}.{name}.weight" for name in names if name]


def _unpaired_biases(ffn: LayerFfn, weights: list[Weight]) -> dict[str, Weight]:
    """By name, the biases of an FFN whose matrices are in an unknown packing, unless it is known to have none."""
    if ffn.is_stored or (not ffn.biases and ffn.declared and ffn.declared.origins.biases.certain):
        return {}
    matrices = [*_projection_names(ffn), *(weight.name for weight in weights if weight.has_unknown_packing)]
    names = set(map(bias_name, matrices))
    return {weight.name: weight for weight in weights if weight.name in names}


def unexplained_weights(weights: list[Weight], layer_path: str) -> list[Unexplained]:
    names = [printable(weight.name.removeprefix(f"{layer_path}.")) for weight in weights]
    items = []
    for at, (name, weight) in enumerate(zip(names, weights, strict=True)):
        why_unreadable = weight.fault if weight.has_unknown_packing else weight.unexplained
        if at >= _MOST_NAMED:
            text = f"{len(weights) - _MOST_NAMED:,} more tensors are unexplained"
        elif why_unreadable:
            text = f"{name} {why_unreadable}"
        else:
            text = f"{name} {list(weight.shape)} is unexplained: what it does to the FFN is not known"
        items.append(Unexplained("packing" if why_unreadable else "tensor", name, text, weight))
    return items


def _unrecognised(weights: Sequence[Weight], understood: list[Weight], ffns: Sequence[LayerFfn]) -> Iterator[Weight]:
    """Matrices that are named like part of an FFN, or like a projection of another layer's, but belong to none."""
    claimed = set(map(id, understood))
    siblings = projection_patterns(ffns)
    holders = holders_of_layers({f"{ffn.stack}.0" for ffn in ffns})
    for weight in weights:
        is_matrix = holds_a_matrix(weight.shape) or weight.shape == (0,) or weight.has_unknown_packing
        if id(weight) in claimed or not is_matrix:
            continue
        pattern = pattern_of(weight.name)
        module = pattern.removesuffix(".weight").rpartition(".")[0]
        # Beside real FFNs, one without a layer number is a projector or a head.
        is_named_so = sounds_like_ffn(module) or (not ffns and is_unnumbered_ffn(module))
        may_be_one = is_named_so and _may_be_projection(pattern.split("#", 1)[-1])
        if projection_pattern(weight.name) in siblings or (may_be_one and not is_beside_layers(pattern, holders)):
            yield weight


def _may_be_projection(name: str) -> bool:
    return not sounds_like_norm(name) and not _NO_PROJECTION.search(name)


def with_unexplained_scheme(ffns: list[LayerFfn], scheme: Quantization | None) -> list[LayerFfn]:
    """A key of the scheme can add a step to any FFN, also to one whose weights it leaves alone."""
    if not scheme or not scheme.unexplained:
        return ffns
    items = [
        Unexplained("scheme", key, f"the quantization scheme's {printable(key)} is unexplained, and may change the FFN")
        for key in scheme.unexplained[:_MOST_NAMED]
    ]
    return [ffn.with_unexplained(items) for ffn in ffns]


def with_shared_experts(ffns: list[LayerFfn]) -> list[LayerFfn]:
    shared = by_key((ffn for ffn in ffns if ffn.role == "shared_experts"), lambda ffn: (ffn.stack, ffn.layer))
    return [_with_shared(ffn, shared[ffn.stack, ffn.layer]) if ffn.mixture else ffn for ffn in ffns]


def _with_shared(ffn: LayerFfn, shared: list[LayerFfn]) -> LayerFfn:
    mixture = ffn.mixture
    if mixture and "shared_gate" in mixture.weights and not shared:
        weights = dict(mixture.weights)
        gate = weights.pop("shared_gate")
        ffn = replace(ffn, mixture=replace(mixture, weights=weights, strays=(*mixture.strays, gate)))
        return ffn.with_unexplained(unexplained_weights([gate], f"{ffn.stack}.{ffn.layer}"))
    return replace(ffn, shared=tuple(shared))
