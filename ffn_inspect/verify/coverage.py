"""How much of a checkpoint a verification read."""

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.verify.loaded_case import LoadedCase
from ffn_inspect.verify.plan import Case
from ffn_inspect.verify.results import Coverage


class CoverageCount:
    def __init__(self, checkpoint: Checkpoint, possible: list[Case]) -> None:
        self._checkpoint = checkpoint
        self._places = {case.name: (case.ffn.stack, case.ffn.layer) for case in possible}
        self._left = dict(self._places)
        self._tensors: set[tuple[str, int | None]] = set()  # each as its folded name and its expert's number
        self._experts = self._total_experts = 0

    def add(self, loaded: LoadedCase) -> None:
        self._left.pop(loaded.case.name, None)
        if loaded.case.unexplained:
            return
        for weight in loaded.weights_read:
            for expert in loaded.experts_read if weight.per_expert else [None]:
                self._tensors.update((stored.name, expert) for stored in (weight.values, *weight.companions))
        if loaded.case.is_routed:
            self._experts += len(loaded.experts_read)
            self._total_experts += len(loaded.expert_numbers)

    def result(self) -> Coverage:
        """A layer counts only if none of its FFNs was left out."""
        layers = set(self._places.values())
        return Coverage(
            layers=len(layers.difference(self._left.values())),
            total_layers=len(layers),
            experts=self._experts,
            total_experts=self._total_experts,
            unread_tensors=sum(stored.count for stored in self._checkpoint.stored) - len(self._tensors),
        )
