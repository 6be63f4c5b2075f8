"""The one way to read a matrix: rows of `[outputs, inputs]` in float32, a few at a time where its storage allows.

Layout, fusion, stacking, orientation, factors, a scheme's run-time transforms and an adapter all end here.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import DTYPE_BITS, EXPERT, Checkpoint, RawWeight, Weight
from ffn_inspect.checkpoint.projection import Projection
from ffn_inspect.checkpoint.updates import Update
from ffn_inspect.errors import InspectError
from ffn_inspect.forms.fusion import fused_rows
from ffn_inspect.layouts.dtypes import NUMPY_DTYPES, Floats, widened
from ffn_inspect.layouts.values import effective, effective_bias
from ffn_inspect.progress import Progress, no_progress

SLAB = 1 << 19  # values at a time: few enough for the processor's cache, and enough that threads seldom wait
HUB_WINDOW = 64 << 20  # bytes a request, as the Hub limits the number of requests
_KEPT = 1 << 25  # values of a matrix that may stay in memory beside the others of its FFN

Codes = np.ndarray[Any, Any]
Array = TypeVar("Array", bound=Any)


class UndecodableError(InspectError):
    """The bytes were read, but what they stand for is not known."""


class StoredMatrix:
    """One weight, or one expert's share of it. It keeps what it last read, so each thread needs its own."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        weight: Weight,
        *,
        outputs: int,
        expert: int | None = None,
        slices: int = 1,
        transposed: bool = False,
        bias_of: "StoredMatrix | None" = None,
    ) -> None:
        """`slices` is the number of experts that the tensor holds."""
        self.checkpoint = checkpoint
        self.weight = weight
        self.slices = slices
        self.outputs = outputs
        self.inputs = math.prod(weight.shape) // slices // outputs if outputs else 0
        self.transposed = transposed
        self.expert = expert if slices > 1 or weight.per_expert else None
        if weight.per_expert and expert is None:
            self.expert = min(checkpoint.expert_ids(weight))
        # A scheme's transforms reach a matrix's bias, and an adapter's update does not.
        self._transformed_by = bias_of if bias_of and bias_of.unadapted.is_transformed else None
        self.update: Update | None = None
        self._unadapted: StoredMatrix | None = None
        parts = weight.parts if weight.factors else ()
        self.factors = [StoredMatrix(checkpoint, part, outputs=part.shape[0], expert=self.expert) for part in parts]
        if checkpoint.adapter and not self.factors and (terms := checkpoint.adapter.terms_of(weight.name, self.expert)):
            self.update = Update(checkpoint.adapter, terms)
            self._unadapted = StoredMatrix(
                replace(checkpoint, adapter=None),
                weight,
                outputs=outputs,
                expert=expert,
                slices=slices,
                transposed=transposed,
                bias_of=bias_of,
            )
        # Whether its values are other than its bytes decode to.
        self.is_transformed: bool = bool(
            weight.transforms or weight.unexplained or weight.factors or self._transformed_by or self.update
        )
        is_plain = not (weight.layout or weight.fault or self.is_transformed)
        # The bytes of each value, or 0 if the values do not lie in the file one by one.
        self.item_size = DTYPE_BITS.get(weight.values.dtype, 0) // 8 if is_plain else 0
        self._raw: RawWeight | None = None
        self._whole: Floats | None = None
        self._window = range(0), np.empty(0)

    @property
    def name(self) -> str:
        return self.weight.name.replace(EXPERT, str(self.expert))

    @property
    def unadapted(self) -> "StoredMatrix":
        """As the base has it."""
        return self._unadapted or self

    def with_update(self, update: Update) -> "StoredMatrix":
        """Another update on the same base, which is not read again."""
        other = copy(self)
        other.update = update
        other._whole = None
        return other

    def raw(self, progress: Progress = no_progress) -> RawWeight:
        """The bytes, which know nothing of an adapter. Of a product, all factors are read and the first is given."""
        if self.factors:
            first, *_ = (factor.raw(progress) for factor in self.factors)
            return first
        if self._unadapted:
            return self._unadapted.raw(progress)
        if self._raw is None:
            self._raw = self.checkpoint.read_weight(self.weight, self.expert, self.slices, progress)
        return self._raw

    def whole(self) -> Floats:
        """All values, in the shape and orientation in which they are stored."""
        if self._whole is None and self.update:
            self._whole = self.update.apply_to_whole(self.unadapted.whole(), self.expert)
            self.unadapted.forget_values()
        if self._whole is None and self.factors:
            self._whole = self._product()
        if self._whole is None:
            self._whole = self._decoded()
            if self._transformed_by:
                self._whole = effective_bias(self._transformed_by.raw(), self._whole)
        return self._whole

    def oriented(self, whole: Array) -> Array:
        """`whole()`, or a copy of it on any device, as a view of `[outputs, inputs]`."""
        if self.transposed:
            return whole.reshape(self.inputs, self.outputs).T  # type: ignore[no-any-return]
        return whole.reshape(self.outputs, self.inputs)  # type: ignore[no-any-return]

    def values(self, start: int, stop: int) -> Floats:
        """Some rows. They may share memory with what is kept here."""
        sides = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        if self.update and self.weight.shape[-2:] == sides and self.update.works_by_rows(self.transposed):
            base = self.unadapted.values(start, stop)
            return self.update.apply_to_rows(base, slice(start, stop), self.expert, self.transposed)
        dtype = NUMPY_DTYPES.get(self.weight.values.dtype)
        if self.item_size and dtype is not None:
            return widened(self.codes(start, stop).view(dtype))
        has_own_rows = not self.transposed and self.weight.shape[-1:] == (self.inputs,)
        if has_own_rows and not self.is_transformed:
            return self._decoded(start, stop)
        return self.oriented(self.whole())[start:stop]

    def codes(self, start: int, stop: int, *, read_ahead: bool = True) -> Codes:
        """Rows of an unquantized weight, with the bits of each value as an integer."""
        held, rows = self._window
        if start < held.start or stop > held.stop:
            held, rows = self._window = self._read_window(start, stop, read_ahead)
        return rows[start - held.start : stop - held.start]

    def prefetch(self) -> None:
        if self.outputs * self.inputs > _KEPT:
            return
        if self.item_size:
            self.codes(0, 1)
        else:
            self.raw()

    def forget_values(self) -> None:
        self._whole = None
        for factor in self.factors:
            factor.forget_values()

    def release(self) -> None:
        """Forget all of a large matrix, so that only one at a time is in memory."""
        if self.outputs * self.inputs > _KEPT:
            self._whole = None
            self._raw = None
            self._window = range(0), np.empty(0)
            if self._unadapted:
                self._unadapted.release()

    def _product(self) -> Floats:
        if self.weight.unexplained:
            raise UndecodableError(f"{self.name} {self.weight.unexplained}")
        pairs = zip(self.factors, self.weight.factors, strict=True)
        product, *others = (_as_matrix(stored.whole(), factor.transposed) for stored, factor in pairs)
        with np.errstate(all="ignore"):  # NaNs and infinities are for the caller to judge
            for matrix in others:
                product = matrix @ product
        self.forget_values()
        return product

    def _decoded(self, start: int = 0, stop: int | None = None) -> Floats:
        raw = self.raw()
        try:
            return effective(raw, start, stop)
        except InspectError as error:
            raise UndecodableError(error.message, error.hint) from error

    def _read_window(self, start: int, stop: int, read_ahead: bool) -> tuple[range, Codes]:
        row_size, dtype = self.inputs * self.item_size, f"<i{self.item_size}"
        if self.transposed or self._raw:
            return range(self.outputs), self.oriented(np.frombuffer(self.raw().values.data, dtype))
        if read_ahead and self.checkpoint.source.repo_id:
            stop = min(max(stop, start + HUB_WINDOW // max(row_size, 1)), self.outputs)
        tensor = self.checkpoint.tensor(self.name)
        if tensor is None or tensor.nbytes != self.slices * self.outputs * row_size:
            raise InspectError(f"{self.name} does not have the size that its shape needs")
        if self.checkpoint.store.is_strided(tensor):
            start, stop = 0, self.outputs
        if self.slices > 1:
            tensor = tensor.of_expert(self.expert or 0, self.slices)
        content = self.checkpoint.read(tensor, start * row_size, stop * row_size)
        return range(start, stop), np.frombuffer(content, dtype).reshape(stop - start, self.inputs)


def _as_matrix(factor: Floats, transposed: bool) -> Floats:
    """`[outputs, inputs]`, also of a diagonal or of its blocks."""
    if factor.ndim == 1:
        return np.diag(factor)
    oriented = factor.swapaxes(-1, -2) if transposed else factor
    if factor.ndim == 2:
        return oriented
    count, outputs, inputs = oriented.shape
    matrix = np.zeros((count, outputs, count, inputs), np.float32)
    matrix[range(count), :, range(count)] = oriented
    return matrix.reshape(count * outputs, count * inputs)


class Matrix(Struct, frozen=True):
    """Some rows of a stored matrix: all, the half that is the gate, or all in another order. A vector is one column."""

    stored: StoredMatrix
    rows: Sequence[int]
    columns: Sequence[int] | None = None  # if it has only some

    @property
    def weight(self) -> Weight:
        return self.stored.weight

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns) if self.columns else self.stored.inputs

    def slabs(self) -> Iterator[slice]:
        height, width = self.shape
        if not width:
            return
        step = max(1, SLAB // width)
        for start in range(0, height, step):
            yield slice(start, min(start + step, height))

    def values(self, slab: slice = slice(None)) -> Floats:
        start, stop, within = _span(self.rows[slab])
        return self.own_columns(self.stored.values(start, stop)[within])

    def codes(self, slab: slice) -> Codes:
        start, stop, within = _span(self.rows[slab])
        return self.own_columns(self.stored.codes(start, stop)[within])

    def view_of(self, whole: Array) -> Array:
        """These rows of `stored.whole()`, or of a copy of it on any device."""
        start, stop, within = _span(self.rows)
        return self.own_columns(self.stored.oriented(whole)[start:stop][within])  # type: ignore[no-any-return]

    def own_columns(self, rows: Array) -> Array:
        if not self.columns:
            return rows
        start, stop, within = _span(self.columns)
        return rows[:, start:stop][:, within]  # type: ignore[no-any-return]


def _span(rows: Sequence[int]) -> tuple[int, int, slice | list[int]]:
    """The run that covers the rows, and where they lie within it."""
    if isinstance(rows, range):
        return rows[0], rows[-1] + 1, slice(None, None, rows.step)
    first = min(rows)
    return first, max(rows) + 1, [row - first for row in rows]


def open_projections(
    checkpoint: Checkpoint,
    projections: Mapping[str, Projection],
    *,
    fused: str | None,
    experts: int,
    expert: int | None,
) -> dict[str, Matrix]:
    """`gate`, `up` and `down` of one FFN or expert, then its biases, such as `gate_bias`. Nothing is read."""
    matrices: dict[str, Matrix] = {}
    biases: dict[str, Matrix] = {}
    for role, of_all in projections.items():
        projection = of_all.of_expert(checkpoint, expert)
        slices = 1 if projection.weight.per_expert else experts
        stored = StoredMatrix(
            checkpoint,
            projection.weight,
            outputs=projection.stored_outputs,
            expert=expert,
            slices=slices,
            transposed=projection.transposed,
        )
        matrices |= _by_role(stored, role, fused, projection.rows, projection.columns)
        if projection.bias:
            length = math.prod(projection.bias.shape)
            if length != slices * projection.stored_outputs:  # all experts share it
                slices = 1
            bias = StoredMatrix(
                checkpoint, projection.bias, outputs=length // slices, expert=expert, slices=slices, bias_of=stored
            )
            own_rows = projection.rows if length == projection.stored_outputs else None
            biases |= {f"{half}_bias": rows for half, rows in _by_role(bias, role, fused, own_rows).items()}
    return matrices | biases


def _by_role(
    stored: StoredMatrix, role: str, fused: str | None, rows: range | None, columns: range | None = None
) -> dict[str, Matrix]:
    rows = rows or range(stored.outputs)
    if role == "up" and fused:
        halves = fused_rows(fused, len(rows) // 2)
        return {name: Matrix(stored, rows[half.start : half.stop : half.step]) for name, half in halves.items()}
    return {role: Matrix(stored, rows, columns)}


def open_weight(
    checkpoint: Checkpoint,
    weight: Weight,
    *,
    expert: int | None = None,
    transposed: bool = False,
    squeeze: bool = False,
    bias_of: Weight | None = None,
) -> Matrix:
    """A weight that is no projection, with its first axis (or, if `transposed`, its last) as the rows.

    `bias_of` is the matrix whose bias it is, and whose transforms it therefore undergoes.
    """
    sides = [side for side in weight.shape if side != 1 or not squeeze] or [1]
    outputs = sides[-1] if transposed else sides[0]
    matrix = open_weight(checkpoint, bias_of, expert=expert).stored if bias_of else None
    stored = StoredMatrix(checkpoint, weight, outputs=outputs, expert=expert, transposed=transposed, bias_of=matrix)
    return Matrix(stored, range(outputs))


def stored_of(matrices: Iterable[Matrix]) -> list[StoredMatrix]:
    """Each once, as the halves of a fused matrix share theirs."""
    return list(dict.fromkeys(matrix.stored for matrix in matrices))
