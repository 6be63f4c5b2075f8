"""What a file format provides: a function that finds a model, and the files that hold its tensors."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from msgspec import Struct

from ffn_inspect.formats.problems import Problem
from ffn_inspect.formats.tensors import Pattern, Tensor
from ffn_inspect.progress import Progress
from ffn_inspect.sources.locate import Location
from ffn_inspect.sources.source import Advance, Source


class TensorFile(Protocol):
    """The summary of one file, which costs per pattern and not per tensor. It can be pickled."""

    @property
    def file(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def patterns(self) -> dict[Pattern, int]:
        """How many tensors of each pattern it holds."""

    @property
    def strided(self) -> Collection[str]:
        """The tensors whose bytes are not in row-major order. A part of one can cost as much to read as all of it."""

    def starts(self, source: Source) -> dict[Pattern, dict[str, int]]:
        """Where in the file each tensor begins, by its name. Tensors may share bytes."""

    def read_into(
        self, source: Source, tensor: Tensor, start: int, buffer: memoryview, advance: Advance | None
    ) -> None:
        """Fill the buffer from byte `start` of a tensor in row-major order, however the file arranges it."""


class StoredModel(Struct, frozen=True, kw_only=True):
    format: str = "safetensors"
    config: dict[str, Any]  # that of a config.json, or a GGUF file's metadata
    config_file: str | None
    files: Sequence[TensorFile] = ()
    index_file: str | None = None
    partial: bool = False  # only one file of several was asked for
    lacks_config: bool = False  # a folder's weights need a config beside them, and have none
    aliases: Sequence[tuple[str, ...]] = ()  # each group names one tensor
    notes: Sequence[str] = ()
    problems: Sequence[Problem] = ()


class Format(Protocol):
    def __call__(self, location: Location, thorough: bool, progress: Progress) -> StoredModel | None:
        """The model, or `None` if the location has no weights in this format.

        Damage is recorded in `problems`. Only if `thorough` does it look for what cannot change an answer.
        """
