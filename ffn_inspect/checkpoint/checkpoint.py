"""An opened checkpoint: its config and weights, and the way to their bytes."""

from threading import Lock
from typing import Any

from msgspec import Struct

from ffn_inspect.checkpoint.adapter import Adapter
from ffn_inspect.errors import InspectError
from ffn_inspect.formats.problems import Problem
from ffn_inspect.formats.store import Store
from ffn_inspect.formats.tensors import EXPERT, RawTensor, Stored, Tensor
from ffn_inspect.layouts.families import UNUSED_ROLES
from ffn_inspect.layouts.registry import layout_of
from ffn_inspect.layouts.scheme import Quantization
from ffn_inspect.layouts.weight import RawTransform, RawWeight, Transform, Weight
from ffn_inspect.progress import Progress, no_progress
from ffn_inspect.sources.source import Source, ends_early


class Checkpoint(Struct, frozen=True, kw_only=True):
    name: str  # as the user would call it
    revision: str | None  # the commit, if it is from the Hub or its cache
    format: str = "safetensors"  # or `pytorch`; or `gguf`, whose metadata is the config
    config: dict[str, Any]
    config_file: str | None
    lacks_config: bool  # a folder's weights need a config beside them, and have none
    files: tuple[str, ...]  # those that hold the tensors
    index_file: str | None
    weights: tuple[Weight, ...]  # empty with a config alone
    aliases: tuple[tuple[str, ...], ...]  # groups of names under which a file stores one tensor
    quantization: Quantization | None
    partial: bool  # only one shard of several was asked for
    notes: tuple[str, ...]
    problems: tuple[Problem, ...]
    store: Store
    adapter: Adapter | None = None  # with one, all but the name and revision are its base's

    def __repr__(self) -> str:
        return f"<Checkpoint {self.name}>"

    @property
    def source(self) -> Source:
        return self.store.source

    @property
    def stored(self) -> tuple[Stored, ...]:
        """Every tensor of the files exactly once, companions included."""
        return self.store.stored

    def require_resolved(self) -> None:
        """A verdict on the last commit seen would pass for one on the revision that was asked for."""
        if self.source.unresolved:
            raise self.source.unresolved
        if self.adapter and self.adapter.store.source.unresolved:
            raise self.adapter.store.source.unresolved

    def require_chosen_code(self, trust_remote_code: bool) -> None:
        """Trust in an adapter's repository does not extend to whichever other one it names."""
        if trust_remote_code and self.adapter and self.adapter.names_its_base:
            raise InspectError(
                f"--trust-remote-code would run the code of {self.adapter.base}, which only the adapter names",
                "if you trust that model, name it yourself with --base",
            )

    def is_adapted(self, weight: Weight, expert: int | None = None) -> bool:
        return bool(self.adapter and self.adapter.terms_of(weight.name, expert))

    def expert_ids(self, of: Weight | Stored) -> tuple[int, ...]:
        """The sorted numbers that `*` stands for. This parses headers again, so prefer `count` where it will do."""
        if EXPERT not in of.name:
            return ()
        return self.store.expert_ids(of.values if isinstance(of, Weight) else of)

    def tensor(self, name: str) -> Tensor | None:
        return self.store.tensor(name)

    def tensors(self, stored: Stored) -> list[Tensor]:
        """The members, in expert order."""
        return self.store.tensors(stored)

    def read(self, tensor: Tensor, start: int = 0, stop: int | None = None) -> bytearray:
        """A range of a tensor's bytes. Like all reads here, it is safe to call from several threads."""
        if stop is None or stop > tensor.nbytes:
            stop = tensor.nbytes
        buffer = self._allocate(tensor, start, stop)
        self.read_into(tensor, buffer, start)
        return buffer

    def read_into(self, tensor: Tensor, buffer: bytearray | memoryview, start: int = 0) -> int:
        """Fill the buffer with a tensor's bytes from `start` on, as far as they go, and return their count."""
        view = memoryview(buffer).cast("B")[: max(0, tensor.nbytes - start)]
        self.store.read_into(tensor, start, view)
        return len(view)

    def read_weight(
        self, weight: Weight, expert: int | None = None, experts: int | None = None, progress: Progress = no_progress
    ) -> RawWeight:
        """A weight's values and companions: all of it, one member of a per-expert weight, or one slice of a stack.

        A stack is cut into `experts` equal slices of its first axis (by default, one for each index). The axis stays.
        """
        members = self.members(weight, expert)
        shape, rows = weight.shape, None
        if expert is not None and not weight.per_expert:
            length = shape[0] if shape else 0
            experts = experts or length
            if not 0 <= expert < experts or length % experts:
                raise InspectError(f"{weight.name} is {list(shape)}, which holds no expert {expert} of {experts}")
            length //= experts
            is_one_of_a_stack = len(shape) > 2 and length == 1
            if weight.layout is None or (is_one_of_a_stack and not layout_of(weight).is_flat):
                shape = (length, *shape[1:])
                members = {role: tensor.of_expert(expert, experts) for role, tensor in members.items()}
            else:
                rows = (expert * length, (expert + 1) * length)
        raw = self._read_all(members, progress)
        transforms = tuple(self._read_transform(transform, expert) for transform in weight.transforms)
        values = raw.pop("values")
        return RawWeight(
            weight, shape, values, companions=raw, rows=rows, quantization=self.quantization, transforms=transforms
        )

    def _read_transform(self, transform: Transform, expert: int | None) -> RawTransform:
        def read(stored: Stored) -> RawTensor:
            # A tensor that experts share is stored under only one of them.
            tensor = self.tensor(stored.name.replace(EXPERT, str(expert)))
            if not tensor or tensor.shape != stored.shape:
                tensor = self.tensors(stored)[0]
            return RawTensor(tensor.dtype, tensor.shape, self.read(tensor))

        return RawTransform(transform, *map(read, transform.stored))

    def members(self, weight: Weight, expert: int | None) -> dict[str, Tensor]:
        """The tensors that its values are decoded from, by role."""
        if weight.per_expert and expert is None:
            raise InspectError(f"{weight.name} stands for one tensor an expert; say which to read")
        if weight.name.count(EXPERT) > 1:
            raise InspectError(f"{weight.name} has experts within experts, which are not supported")
        members = {}
        companions = zip(weight.roles, weight.companions, strict=True) if weight.layout else ()
        for role, stored in (("values", weight.values), *companions):
            tensor = self.tensor(stored.name.replace(EXPERT, str(expert)))
            if tensor and role not in UNUSED_ROLES and (tensor.dtype, tensor.shape) == (stored.dtype, stored.shape):
                members[role] = tensor
        if "values" not in members:
            raise InspectError(f"{weight.name} has no expert {expert} of shape {list(weight.shape)}")
        return members

    def _read_all(self, members: dict[str, Tensor], progress: Progress) -> dict[str, RawTensor]:
        label = f"reading {members['values'].name}"
        total = sum(tensor.nbytes for tensor in members.values())
        done = 0
        lock = Lock()

        def advance(count: int) -> None:
            nonlocal done
            with lock:
                done += count
                progress(label, done, total)

        def read(tensor: Tensor) -> RawTensor:
            buffer = self._allocate(tensor, 0, tensor.nbytes)
            self.store.read_into(tensor, 0, memoryview(buffer), advance)
            return RawTensor(tensor.dtype, tensor.shape, buffer)

        return dict(zip(members, self.source.map(read, members.values()), strict=True))

    def _allocate(self, tensor: Tensor, start: int, stop: int) -> bytearray:
        # A damaged header must not decide how much memory is taken.
        if not self.store.holds(tensor, stop):
            raise ends_early(tensor.file)
        try:
            return bytearray(max(0, stop - start))
        except MemoryError:
            raise InspectError(f"{tensor.name} does not fit in memory ({stop - start:,} bytes)") from None
