"""What the rules look at: one model, the user's questions, and which parts of the model can be judged."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import permutations
from typing import Any

from ffn_inspect.checkpoint import Checkpoint, Problem, Weight
from ffn_inspect.checks.expectations import Expectations
from ffn_inspect.checks.places import layers_of
from ffn_inspect.checks.scan import Scan, scan_weights
from ffn_inspect.detect import detect
from ffn_inspect.detect.layer_ffn import Declared, LayerFfn
from ffn_inspect.detect.names import pattern_of
from ffn_inspect.formats.folding import fold_all
from ffn_inspect.formats.problems import UnreadableError
from ffn_inspect.formats.safetensors.index import names_by_file, read_index
from ffn_inspect.forms.spec import Spec
from ffn_inspect.groups import by_key
from ffn_inspect.layouts import layouts_written_by
from ffn_inspect.progress import Progress

_LOSES_NAMED_TENSORS = ("missing_shard", "escaping_shard", "missing_tensors")
_LOSES_A_FILE = ("truncated", "lfs_pointer", "broken_header", "oversized_header")
_PROJECTION = re.compile(r"_proj|experts\.[^*]|\.(w\d|wi|wo|fc\d|gate|up|down)[._]")


class Subject:
    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        weights: bool,
        layers: Sequence[range] | None,
        tp: Sequence[int],
        specs: Sequence[Spec],
        expectations: Expectations | None,
        progress: Progress,
    ) -> None:
        self.checkpoint = checkpoint
        self.inspection = detect(checkpoint)
        self.architecture = self.inspection.architecture
        self.reads_values, self.layers, self.tp = weights, layers, tp
        self.specs, self.expectations = specs, expectations
        self._progress = progress

    @property
    def config(self) -> dict[str, Any]:
        return self.architecture.config

    @property
    def is_catalogued(self) -> bool:
        """Whether the catalog has seen the code that loads this model."""
        return any(not known.overridden for known in self.architecture.known)

    @cached_property
    def declared(self) -> tuple[Declared, ...]:
        return self.inspection.declared

    @cached_property
    def keys_ignored_by_all(self) -> dict[tuple[str, ...], set[str]]:
        """By scope, the keys that none of its catalogued FFNs heeds."""
        by_scope = by_key((ffn for ffn in self.inspection.ffns if ffn.basis == "catalog"), lambda ffn: ffn.scope)
        return {scope: set.intersection(*(set(ffn.ignored_keys) for ffn in ffns)) for scope, ffns in by_scope.items()}

    @cached_property
    def all_pairs(self) -> list[LayerFfn]:
        return [ffn for ffn in self.inspection.layer_ffns if ffn.is_stored]

    @cached_property
    def pairs(self) -> list[LayerFfn]:
        """The blocks whose shapes can be believed. A fault of the others is already reported as its cause."""
        return [pair for pair in self.all_pairs if not lies_in(f"{pair.path}.", self.obscured)]

    @cached_property
    def ffn_weights(self) -> list[Weight]:
        return self.inspection.ffn_weights

    @cached_property
    def seen_weights(self) -> list[Weight]:
        return [weight for weight in self.ffn_weights if not lies_in(weight.name, self.lost_layers)]

    @cached_property
    def scan(self) -> Scan:
        return scan_weights(self.inspection, self.ffn_weights, self.layers, self._progress)

    def tensors_of(self, problem: Problem) -> tuple[str, ...]:
        """For a file whose header cannot be read, those that the index places in it."""
        return problem.tensors or (self._in_unreadable_files.get(problem.file, ()) if _is_loss(problem) else ())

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
        # A copy of a tensor that was read is no loss.
        names -= {s.name for s in self.checkpoint.stored if s.count == 1 and "*" not in s.name} if names else set()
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
        return [*(weight for weight in self.seen_weights if weight.layout == "unknown"), *strays]

    @cached_property
    def empty_weights(self) -> list[Weight]:
        return [weight for weight in self.seen_weights if 0 in weight.shape]

    @cached_property
    def obscured(self) -> set[str]:
        shapeless = [w for w in self.seen_weights if w.fault and w.shape[-1:] == (1,)]  # bitsandbytes without its state
        weights = (*self.unreadable_weights, *self.empty_weights, *shapeless)
        return self.lost_layers | {layer for weight in weights for layer in layers_of(weight.name)[-1:]}

    @cached_property
    def stray_weights(self) -> list[Weight]:
        """The unrecognised weights that were meant as projections, and are not just matrices beside an FFN."""
        if self.inspection.library:  # such a model has many small MLPs that are no FFN
            return [weight for weight in self.inspection.misfits if not lies_in(weight.name, self.obscured)]
        blocks = self.all_pairs
        with_ffn = {layer for block in blocks for layer in layers_of(block.path)}
        siblings = {pattern_of(p.weight.name) for block in blocks for p in block.projections.values()}
        by_layer = by_key(self.inspection.unrecognised, lambda weight: "".join(layers_of(weight.name)[:1]))
        is_foreign = not self.architecture.known and not blocks
        excused = self.obscured | {layer for layer, own in by_layer.items() if is_foreign and _changes_size(own)}
        return [
            weight
            for weight in self.inspection.unrecognised
            if not lies_in(weight.name, excused)
            and (len(weight.shape) < 4 or "expert" in weight.name)  # convolutions may rightly change the size
            and (
                pattern_of(weight.name) in siblings
                or _PROJECTION.search(weight.name)
                or not lies_in(weight.name, with_ffn)
            )
        ]

    @cached_property
    def unsettled(self) -> set[str]:
        """The layers from which an FFN, or a part of one, may seem absent for a cause that is reported already."""
        return self.obscured | {layer for weight in self.stray_weights for layer in layers_of(weight.name)}

    def has_own_code(self, pair: LayerFfn) -> bool:
        return any(known.overridden for known in self.architecture.known if known.site == pair.site)


def lies_in(name: str, layers: Collection[str]) -> bool:
    return bool(layers) and any(name[: dot.start()] in layers for dot in re.finditer(r"(?<=\d)\.", name[:1000]))


def _changes_size(weights: list[Weight]) -> bool:
    """Whether they are a two-layer MLP with more or fewer outputs than inputs, which is sound and yet no FFN."""
    shapes = [weight.shape for weight in weights if len(weight.shape) == 2][:8]
    is_gated = any("gate" in weight.name for weight in weights)
    return not is_gated and any(up[0] == down[1] and up[1] != down[0] for up, down in permutations(shapes, 2))


def _is_loss(problem: Problem) -> bool:
    """A file that is only cut short still has its header, and so its tensors' names and shapes."""
    return problem.kind in _LOSES_NAMED_TENSORS or (problem.kind in _LOSES_A_FILE and not problem.tensors)
