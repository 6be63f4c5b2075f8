"""How much of a checkpoint a verification read."""

from collections.abc import Iterator

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.verify.loaded_case import Layer
from ffn_inspect.verify.plan import Case
from ffn_inspect.verify.results import Coverage


class CoverageCount:
    def __init__(self, checkpoint: Checkpoint, possible: list[Case]) -> None:
        self._checkpoint, self._possible = checkpoint, possible
        self._names: set[str] = set()
        self._tensors: set[tuple[str, int | None]] = set()
        self._experts = self._total_experts = 0

    def add(self, layer: Layer) -> None:
        self._names.add(layer.case.name)
        self._tensors.update(_tensors_read(layer))
        if layer.case.is_routed and not layer.case.unexplained:
            self._experts += len(layer.experts_read)
            self._total_experts += len(layer.expert_numbers)

    def result(self) -> Coverage:
        """A layer counts only if none of its FFNs was left out."""
        layers = {_place(case) for case in self._possible}
        left = {_place(case) for case in self._possible if case.name not in self._names}
        return Coverage(
            layers=len(layers - left),
            total_layers=len(layers),
            experts=self._experts,
            total_experts=self._total_experts,
            unread_tensors=sum(stored.count for stored in self._checkpoint.stored) - len(self._tensors),
        )


def _place(case: Case) -> tuple[str, int]:
    return case.ffn.stack, case.ffn.layer


def _tensors_read(layer: Layer) -> Iterator[tuple[str, int | None]]:
    """Each as its folded name and, if it belongs to one expert, that expert's number."""
    for weight in layer.weights_read:
        for stored in (weight.values, *weight.companions):
            for expert in layer.experts_read if weight.per_expert else [None]:
                yield stored.name, expert
