"""One PyTorch file as named tensors."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct, field

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.folding import fold_all
from ffn_inspect.formats.other_files import some_of
from ffn_inspect.formats.problems import UnreadableError, refuse_lfs_pointer
from ffn_inspect.formats.pytorch import zipped
from ffn_inspect.formats.pytorch.faults import DamagedError, TruncatedError, UnsupportedError, faults_of
from ffn_inspect.formats.pytorch.legacy import is_legacy, read_legacy
from ffn_inspect.formats.pytorch.records import item_size
from ffn_inspect.formats.pytorch.saved import Place, Ranges, Saved
from ffn_inspect.formats.pytorch.state_dict import StateDict, find_state_dict
from ffn_inspect.formats.pytorch.views import View
from ffn_inspect.formats.sharded.container import Shard
from ffn_inspect.formats.tensors import Pattern, Tensor
from ffn_inspect.groups import by_key
from ffn_inspect.sources.source import Advance, Source
from ffn_inspect.wording import counted

SHARING_LIMIT = 256  # how many times over the tensors may cover the file, and so multiply the work on their values
_SHORTEST = 32  # bytes; enough to tell the format


class Contents(Struct, frozen=True):
    views: dict[str, View]
    places: dict[str, Place]  # by the key of the storage
    file_size: int
    notes: tuple[str, ...]


class TorchShard(Shard, frozen=True):
    strided: dict[str, tuple[View, Place]] = field(default_factory=dict)

    def starts(self, source: Source) -> dict[Pattern, dict[str, int]]:
        contents = read_contents(source, self.file)
        views = {name: view for name, view in contents.views.items() if name not in self.without}
        storage_starts = _storage_starts(source, self.file, contents)
        starts: dict[Pattern, dict[str, int]] = defaultdict(dict)
        for (name, view), pattern in zip(views.items(), _patterns(views), strict=True):
            starts[pattern][name] = storage_starts[view.storage] + view.offset * item_size(view.dtype)
        return starts

    def read_into(
        self, source: Source, tensor: Tensor, start: int, buffer: memoryview, advance: Advance | None
    ) -> None:
        if tensor.name not in self.strided:
            source.read_into(self.file, tensor.start + start, buffer, advance)
            return
        from ffn_inspect.formats.pytorch.gather import gather  # needs numpy

        view, place = self.strided[tensor.name]
        first = _start_of(source, self.file, place) + view.offset * item_size(view.dtype)

        def read(offset: int, piece: memoryview) -> None:
            source.read_into(self.file, first + offset, piece)

        # `tensor` may be one expert's part, which begins that much later than the view.
        gather(view, read, tensor.start - first + start, buffer)
        if advance:
            advance(len(buffer))


def read_shard(source: Source, file: str, without: frozenset[str], thorough: bool) -> Shard:
    """Only if `thorough` is each storage's prefix read at once, as that takes one read a storage."""
    try:
        contents = read_contents(source, file)
        if thorough:
            _storage_starts(source, file, contents)
    except UnreadableError as error:
        return Shard(file, problems=(error.problem,))
    source.keep(file)
    views = {name: view for name, view in contents.views.items() if name not in without}
    names_by_view = by_key((name for name, view in views.items() if view.nbytes), views.__getitem__)
    return TorchShard(
        file=file,
        size=contents.file_size,
        patterns=Counter(_patterns(views)),
        name_hashes=array("q", map(hash, contents.views)),
        without=without,
        notes=contents.notes,
        strided={name: (view, contents.places[view.storage]) for name, view in views.items() if not view.is_row_major},
        aliases=tuple(tuple(names) for names in names_by_view.values() if len(names) > 1),
    )


def read_contents(source: Source, file: str) -> Contents:
    ranges = Ranges(source, file)
    refuse_lfs_pointer(file, ranges.head)
    with faults_of(file):
        saved = _read_saved(file, ranges)
        state = find_state_dict(saved.root)
        if sum(view.spanned_bytes for view in state.views.values()) > SHARING_LIMIT * ranges.size:
            raise UnsupportedError(
                f"has tensors that share its bytes more than the limit of {SHARING_LIMIT} times over"
            )
    places = {view.storage: saved.places[view.storage] for view in state.views.values()}
    return Contents(state.views, places, ranges.size, tuple(_notes(file, state)))


def _read_saved(file: str, ranges: Ranges) -> Saved:
    if ranges.size < _SHORTEST:
        raise TruncatedError(f"it holds {counted(ranges.size, 'byte')}")
    if ranges.head.startswith(zipped.MAGIC):
        return zipped.read_zipped(ranges)
    if is_legacy(ranges.head):
        return read_legacy(ranges)
    if "pytorch_model" in file:
        raise DamagedError("is not a file that torch.save wrote")
    # Many programs call their files .bin, so this one is not known to be broken.
    raise InspectError(f"{file} is not a file that torch.save wrote")


def _notes(file: str, state: StateDict) -> Iterator[str]:
    if state.path:
        yield f"read the tensors under {'.'.join(state.path)} in {file}, where transformers would not look"
    if state.left_out:
        entries = counted(len(state.left_out), "entry that is no tensor", "entries that are no tensors")
        yield f"left out of {file}: {entries} ({some_of(f'{name:.100}' for name in state.left_out)})"


def _patterns(views: dict[str, View]) -> Iterable[Pattern]:
    for folded, view in zip(fold_all(views), views.values(), strict=True):
        yield folded, view.dtype, view.shape, view.nbytes


def _storage_starts(source: Source, file: str, contents: Contents) -> dict[str, int]:
    starts = list(source.map(lambda place: _start_of(source, file, place), contents.places.values()))
    source.keep(file)
    return dict(zip(contents.places, starts, strict=True))


def _start_of(source: Source, file: str, place: Place) -> int:
    with faults_of(file):
        return place.start_after(source.peek(file, place.prefix_start, place.prefix_stop)[0])
