"""Read a few channels of one FFN, as they are stored or as they would lie after a converter's mistake."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from ffn_inspect.checkpoint.excerpts import Excerpts
from ffn_inspect.checkpoint.matrices import Matrix, StoredMatrix, stored_of
from ffn_inspect.checkpoint.rearrangements.positions import Positions
from ffn_inspect.layouts.dtypes import Floats, widened

_LOCAL_SLAB, _REMOTE_SLAB = 1 << 19, 1 << 21  # values a read
_ROLES: tuple[str, ...] = ("gate", "up", "down")
_WORD = 8  # samples begin at a multiple of this, so that they hold whole words of packed codes


class Look(Struct, frozen=True):
    """The size of a sample. Ties need a part of every row of down, so they take only some hidden dimensions."""

    channels: int
    dimensions: int
    leaning_rows: int
    is_from_start: bool = False


class Sampler:
    """It keeps what it has read, so each thread needs its own."""

    def __init__(self, matrices: dict[str, Matrix]) -> None:
        self.matrices = {role: matrices[role] for role in _ROLES if role in matrices}
        self.width, self.hidden = matrices["up"].shape
        self.excerpts = {stored: Excerpts(stored) for stored in stored_of(self.matrices.values())}
        self._blocks: dict[tuple[StoredMatrix, bytes, bytes], Floats] = {}

    def channels(self, count: int) -> Positions:
        """From the second half where that has enough, as most mistakes leave the first channels in place."""
        count = min(count, self.width)
        start = min(self.width // 2, self.width - count) // _WORD * _WORD
        return np.arange(start, start + count)

    def tied_channels(self, look: Look) -> Positions:
        """Never from both halves: joining two shards leaves gate right in one, and up in the other."""
        count = min(look.channels, max(self.width // 2, 1))
        return np.arange(count) if look.is_from_start else self.channels(count)

    def dimensions(self, count: int) -> Positions:
        return np.arange(min(count, self.hidden))

    def vectors(self, role: str, channels: Positions, dimensions: Positions) -> Floats:
        """`[channels, dimensions]`: rows of gate or up, or columns of down."""
        matrix = self.matrices[role]
        if role == "down":
            return self.block(matrix.stored, dimensions, channels).T
        return self.block(matrix.stored, stored_rows(matrix, channels), dimensions)

    def block(self, stored: StoredMatrix, rows: Positions, columns: Positions) -> Floats:
        if not (_is_ascending(rows) and _is_ascending(columns)):
            rows, row_order = np.unique(rows, return_inverse=True)
            columns, column_order = np.unique(columns, return_inverse=True)
            return self.block(stored, rows, columns)[row_order][:, column_order]
        key = stored, rows.tobytes(), columns.tobytes()
        if key not in self._blocks:
            self._blocks[key] = _read_block(self.excerpts[stored], rows, columns)
        return self._blocks[key]

    def forget(self) -> None:
        self._blocks.clear()


def stored_rows(matrix: Matrix, rows: Positions) -> Positions:
    """Rows of gate or up, counted in the matrix that may hold both."""
    first = matrix.rows[0]
    step = matrix.rows[1] - first if len(matrix.rows) > 1 else 1
    return first + step * rows


def scattered(excerpts: Excerpts, flat: Positions) -> Floats:
    """The values at positions that count through `[outputs, inputs]`."""
    if excerpts.is_turned:
        flat = flat % excerpts.height * excerpts.width + flat // excerpts.height
    order = np.argsort(flat, axis=None, kind="stable")
    rows, columns = np.divmod(flat.reshape(-1)[order], excerpts.width)
    found = np.empty(flat.size, np.float32)
    for part, start, slab in _slabs(excerpts, rows, range(excerpts.width)):
        found[order[part]] = widened(slab[rows[part] - start, columns[part]])
    return found.reshape(flat.shape)


def _read_block(excerpts: Excerpts, rows: Positions, columns: Positions) -> Floats:
    if excerpts.is_turned:
        rows, columns = columns, rows
    slabs = _slabs(excerpts, rows, range(columns[0], columns[-1] + 1))
    # Copies, so as to let go of the whole rows that were read.
    parts = [slab[:, _index(columns)][_index(rows[part] - start)].copy() for part, start, slab in slabs]
    block = widened(np.concatenate(parts) if len(parts) > 1 else parts[0])
    return block.T if excerpts.is_turned else block


def _slabs(excerpts: Excerpts, rows: Positions, columns: range) -> Iterator[tuple[slice, int, np.ndarray]]:
    """Runs that cover some ascending rows: which of those each holds, its first row, and its unconverted values."""
    size = _REMOTE_SLAB if excerpts.stored.checkpoint.source.repo_id else _LOCAL_SLAB
    done = 0
    while done < len(rows):
        start = int(rows[done])
        end = int(rows.searchsorted(start + max(size // excerpts.width, 1)))
        yield slice(done, end), start, excerpts.values(range(start, int(rows[end - 1]) + 1), columns)
        done = end


def _is_ascending(positions: Positions) -> bool:
    return bool((positions[1:] > positions[:-1]).all())


def _index(ascending: Positions) -> slice | Positions:
    """A slice if they are a run, which numpy takes without copying."""
    first, last = int(ascending[0]), int(ascending[-1])
    return slice(first, last + 1) if last - first + 1 == len(ascending) else ascending
