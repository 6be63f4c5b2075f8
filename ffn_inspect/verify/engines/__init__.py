"""What `verify --against` asks of an engine: a port of the model, whose outputs are judged. This needs no torch."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

if TYPE_CHECKING:
    from torch import Tensor

    from ffn_inspect.verify.loaded_case import LoadedCase


class Reply(Struct, frozen=True):
    fields: dict[str, "Tensor"] = {}  # such as `input` and `output`; none if the engine gave no output
    is_declined: bool = False  # the engine says that this block is not its business
    notes: tuple[str, ...] = ()


class Engine(Protocol):
    @property
    def names(self) -> Collection[str]:
        """The FFNs that it chooses to be tested on; none if it leaves the choice to the options."""

    def reply(self, loaded: "LoadedCase", all_experts: bool) -> Reply: ...
