"""What `verify` asks of the code that it compares with. A method that cannot do its job raises `UnconfirmedError`."""

from collections.abc import Callable, Iterable
from typing import Protocol

from torch import Tensor

from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.verify.loaded_case import LoadedCase, Operands
from ffn_inspect.verify.results import Verdict

Answer = Callable[[int, Tensor, Tensor | None], Tensor]
"""Stands in for an expert: given its number, its inputs and, if the experts' module applies them, their weights."""


class Runnable(Protocol):
    """One FFN or expert, from [tokens, hidden] to the same. Only an expert is ever given routing `weights`."""

    title: str  # the class that runs

    def __call__(self, x: Tensor, weights: Tensor | None = None) -> Tensor: ...


class MixtureReference(Protocol):
    @property
    def title(self) -> str: ...

    @property
    def adds_shared(self) -> bool: ...

    def expert(self, expert: Operands) -> Runnable:
        """It may replace the expert that was asked for before."""

    def expert_weights(self, tokens: Tokens) -> Tensor:
        """[tokens, experts]: the weight that each expert gets, which is 0 unless it is chosen."""

    def output(self, tokens: Tokens, answer: Answer, with_shared: bool) -> Tensor: ...


class Reference(Protocol):
    title: str  # whose code it is

    @property
    def was_loaded(self) -> bool: ...

    def ffn(self, operands: Operands) -> Runnable: ...

    def mixture(self, loaded: LoadedCase) -> MixtureReference:
        """It does not raise. Its shared experts are the FFNs that were asked for since `free`."""

    def free(self) -> None: ...

    def tempered(self, verdict: Verdict, refutes_claim: bool) -> Verdict:
        """Unconfirmed if this may not be the model's code. `refutes_claim`: it sides with detection against `--as`."""

    def notes(self, contradicts_catalog: bool) -> Iterable[str]: ...
