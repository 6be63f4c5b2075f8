"""What `verify --against` asks of an engine: a port of the model, whose outputs are judged. This needs no torch."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from ffn_inspect.verify.loaded_case import LoadedCase


class Engine(Protocol):
    @property
    def names(self) -> Collection[str]:
        """The FFNs that it chooses to be tested on; none if it leaves the choice to the options."""

    def answers(self, loaded: "LoadedCase") -> dict[str, "Tensor"]:
        """Its tensors by field, such as `input` and `output`, or none. The usual inputs are `probes`."""
