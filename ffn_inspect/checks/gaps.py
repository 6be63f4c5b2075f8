"""The parts of a model that cannot be judged: lost with a file, empty, or unreadable. Other rules stay off them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, permutations

from ffn_inspect.checkpoint import EXPERT, Problem, Weight
from ffn_inspect.checks.places import layers_of, lies_in
from ffn_inspect.detect.config import has_own_code
from ffn_inspect.detect.inspection import Inspection, projection_patterns
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.names import matrix_name, module_around, pattern_of, projection_pattern
from ffn_inspect.formats.folding import fold_all
from ffn_inspect.formats.problems import UnreadableError
from ffn_inspect.formats.sharded.index import names_by_file, read_index
from ffn_inspect.groups import by_key
from ffn_inspect.layouts import layouts_written_by

_LOSES_NAMED_TENSORS = ("missing_shard", "escaping_shard", "missing_tensors")
_LOSES_A_FILE = ("truncated", "lfs_pointer", "broken_header", "oversized_header")
_PROJECTION = re.compile(r"_proj|experts\.[^*]|\.(w\d|wi|wo|fc\d|gate|up|down)[._](?!embed)")


class Gaps:
    def __init__(self, inspection: Inspection, ffn_weights: Sequence[Weight]) -> None:
        self.inspection = inspection
        self.checkpoint = inspection.checkpoint
        self.seen_weights = [weight for weight in ffn_weights if not lies_in(weight.name, self.lost_layers)]
        self.empty_weights = [weight for weight in self.seen_weights if 0 in weight.shape]

    def tensors_of(self, problem: Problem) -> tuple[str, ...]:
        """For a file whose header cannot be read, those that the index places in it."""
        if problem.tensors or not _is_loss(problem):
            return problem.tensors
        return self._in_unreadable_files.get(problem.file, ())

    @cached_property
    def _in_unreadable_files(self) -> dict[str, tuple[str, ...]]:
        if index := self.checkpoint.index_file:
            with suppress(UnreadableError):
                files = {problem.file for problem in self.checkpoint.problems}
                return names_by_file(read_index(self.checkpoint.source, index), files)
        return {}

    @cached_property
    def _losses(self) -> list[tuple[str, ...]]:
        checkpoint = self.checkpoint
        problems = [p for p in checkpoint.problems if _is_loss(p) and not p.file.endswith(".json")]
        problems += [p for p in checkpoint.problems if p.kind in ("escaping_shard", "unindexed_file")]
        return [self.tensors_of(problem) for problem in problems if problem.tensors or problem.kind != "unindexed_file"]

    @cached_property
    def lost_layers(self) -> set[str]:
        """The layers with tensors in a file that was not read."""
        names = {name for names in self._losses for name in fold_all(names)}
        if names:  # a copy of a tensor that was read is no loss
            names -= {stored.name for stored in self.checkpoint.stored if EXPERT not in stored.name}
        return {layer for name in names for layer in layers_of(name)[:1]}

    @property
    def has_unknown_losses(self) -> bool:
        """Whether any tensor at all may lie in a file that was not read."""
        return self.checkpoint.partial or not all(self._losses)

    @cached_property
    def unreadable_weights(self) -> list[Weight]:
        """Those in a packing whose shapes say nothing of the matrix."""
        scheme = self.checkpoint.quantization
        strays = self.inspection.unrecognised if scheme and not layouts_written_by(scheme.method) else ()
        return [*(weight for weight in self.seen_weights if weight.has_unknown_packing), *strays]

    @cached_property
    def obscured(self) -> set[str]:
        """The layers whose shapes cannot be believed."""
        shapeless = [w for w in self.seen_weights if w.fault and w.shape[-1:] == (1,)]  # bitsandbytes without its state
        weights = (*self.unreadable_weights, *self.empty_weights, *shapeless)
        return self.lost_layers | {layer for weight in weights for layer in layers_of(weight.name)[-1:]}

    @cached_property
    def stray_weights(self) -> list[Weight]:
        """The unrecognised weights that were meant as projections, and are not just matrices beside an FFN."""
        if self.inspection.library:  # such a model has many small MLPs that are no FFN
            return [weight for weight in self.inspection.misfits if not lies_in(weight.name, self.obscured)]
        ffns = [ffn for ffn in self.inspection.layer_ffns if ffn.is_stored]
        with_ffn = {layer for ffn in ffns for layer in layers_of(ffn.path)}
        siblings = projection_patterns(ffns)
        matrices = {matrix_name(p.weight.name) for ffn in ffns for p in ffn.projections.values()}
        by_layer = by_key(self.inspection.unrecognised, lambda weight: "".join(layers_of(weight.name)[:1]))
        further_downs = set(self._downs_that_share_an_up(ffns))
        is_foreign = not self.inspection.architecture.known and not ffns
        excused = self.obscured | {layer for layer, own in by_layer.items() if is_foreign and _changes_size(own)}
        return [
            weight
            for weight in self._where_ffns_are_expected()
            if not lies_in(weight.name, excused)
            and (matrix_name(weight.name), weight.shape) not in further_downs
            and (len(weight.shape) < 4 or "expert" in weight.name)  # convolutions may rightly change the size
            and (
                projection_pattern(weight.name) in siblings
                or (_PROJECTION.search(weight.name) and not _is_attached(weight.name, matrices))
                or not lies_in(weight.name, with_ffn)
            )
        ]

    def _downs_that_share_an_up(self, ffns: list[LayerFfn]) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The names and shapes of the down matrices that the model's own code gives the up matrices of these."""
        sites = by_key((known.site for known in self.inspection.architecture.from_code), lambda site: site.at)
        for ffn in ffns if sites else ():
            for site in sites.get(pattern_of(ffn.path), ()):
                if f"{ffn.path}.{site.up}" == matrix_name(ffn.up.weight.name):
                    yield f"{ffn.path}.{site.down}", ffn.down.weight.shape

    def _where_ffns_are_expected(self) -> Sequence[Weight]:
        """Of the unrecognised weights. A model's own code may have modules that are called an FFN, and are none."""
        inspection, architecture = self.inspection, self.inspection.architecture
        has_sites = architecture.from_code or any(not known.overridden for known in architecture.known)
        are_all_ffns_known = has_own_code(architecture.config) and has_sites
        modules_of_ffns = {module_around(w.name) for w in inspection.named_as_projections(inspection.unrecognised)}

        def is_expected(weight: Weight) -> bool:
            if module_around(weight.name) in modules_of_ffns:
                return True
            return not are_all_ffns_known and pattern_of(weight.name) not in architecture.other_matrices

        return list(filter(is_expected, inspection.unrecognised))

    @cached_property
    def unsettled(self) -> set[str]:
        """The layers from which an FFN, or a part of one, may seem absent for a cause that is reported already."""
        return self.obscured | {layer for weight in self.stray_weights for layer in layers_of(weight.name)}


def _is_attached(name: str, matrices: set[str]) -> bool:
    """Whether it only extends the name of a matrix that is in its place, as `down_proj.weight_mask` does."""
    own = matrix_name(name)
    is_module = own != name  # then `up_proj_2` is another projection, where `up_proj_mask` is none
    pieces = re.split(r"(?=\.)" if is_module else r"(?=[._])", own)
    return not matrices.isdisjoint(accumulate(pieces[:-1]))


def _changes_size(weights: list[Weight]) -> bool:
    """Whether they are a two-layer MLP with more or fewer outputs than inputs, which is sound and yet no FFN."""
    shapes = [weight.shape for weight in weights if len(weight.shape) == 2][:8]
    is_gated = any("gate" in weight.name for weight in weights)
    return not is_gated and any(up[0] == down[1] and up[1] != down[0] for up, down in permutations(shapes, 2))


def _is_loss(problem: Problem) -> bool:
    """A file that is only cut short still has its header, and so its tensors' names and shapes."""
    return problem.kind in _LOSES_NAMED_TENSORS or (problem.kind in _LOSES_A_FILE and not problem.tensors)
