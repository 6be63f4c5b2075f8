"""Run a repository's mixture with all its experts loaded, where its code does not let them run one by one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.groups import by_key
from ffn_inspect.verify.loaded_case import LoadedCase, Operands
from ffn_inspect.verify.references import Answer
from ffn_inspect.verify.references.mixture_module import Experts
from ffn_inspect.verify.references.own_code import arguments
from ffn_inspect.verify.references.own_code.own_mixture import OwnMixture
from ffn_inspect.verify.references.own_code.own_model import OwnModel
from ffn_inspect.verify.results import UnconfirmedError


class _AllExperts(Experts):
    """They answer for themselves."""

    def __init__(self, whole: OwnModel, experts: list[Operands]) -> None:
        of_extras = {weight.name for extra in experts[0].ffn.extras for weight in extra.weights.values()}
        tensors = {}
        for name, pieces in by_key((pair for each in experts for pair in each.tensors.items()), lambda p: p[0]).items():
            is_whole = len(pieces) == 1 or name in of_extras
            tensors[name] = pieces[0][1] if is_whole else torch.cat([tensor for _, tensor in pieces])
        self.placed, self.count = whole.load(tensors), len(experts)
        self.module, self.is_told = self.placed.owner, False

    @contextmanager
    def answering(self, answer: Answer) -> Iterator[None]:
        yield


class WholeMixture(OwnMixture):
    def __init__(self, apart: OwnMixture, loaded: LoadedCase, experts: list[Operands]) -> None:
        super().__init__(apart._whole, loaded, apart._shared)
        self._loaded_experts = _AllExperts(apart._whole, experts)

    def run(self, tokens: Tokens, with_shared: bool) -> Tensor:
        # Only stand-ins for the experts can show that such an argument hides nothing.
        for name in arguments.further_parameters(self.module):
            if any(kind.fullmatch(name) for kind in (arguments.TOKENS, arguments.ADDEND, arguments.ROUND)):
                raise UnconfirmedError(f"{self.title} also takes {name}")
        self._refuse_routing_by_sequence()
        with self._standing_in(lambda _, x, __: x, with_shared, tokens.x.device):
            output = self._call(tokens)
        if not output.any():  # as when it is a whole layer, and the probes do not reach its mixture
            raise UnconfirmedError(f"{self.title} returns zeros")
        return output
