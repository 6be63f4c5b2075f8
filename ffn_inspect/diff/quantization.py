"""Whether a quantization accounts for the difference between two matrices."""

import math

import numpy as np
from msgspec import Struct

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.diff.distance import Distance, Lines, Sums, largest
from ffn_inspect.diff.mapped import Mapped
from ffn_inspect.diff.results import TOO_MUCH
from ffn_inspect.layouts import rounding_of
from ffn_inspect.layouts.dtypes import Floats

_SCALE_NOISE = 2**-8  # the scales, and the other side, may be in bfloat16
_MARGIN, _CALIBRATED_MARGIN, _LINE_MARGIN = 1.5, 3.0, 4.0
_SHORTEST_LINE = 4  # values; one value of NF4 can be off by more than the margin, and fewer do not average that out
# Under an importance matrix, trained weights reach 1.3 times the error of plain rounding, a row 3 and a column 9.
_WEIGHTED_MARGIN = 2.0
_WEIGHTED_ROW_MARGINS, _WEIGHTED_COLUMN_MARGINS = (2.0, 20.0), (6.0, 1000.0)
_RUINED = 0.8  # the error of a row that is reported under any method that does not move rows on purpose
_MOST_ERROR = 0.7
_MOST_MOVED = 0.01  # the share of rows or columns that calibration may move far
_SUSPECTS = 8  # rows that are searched for a wrong scale


class Allowance(Struct, frozen=True):
    error: float  # that the matrix may have as a whole
    fault: str | None = None  # what differs by more than the two formats explain


def quantization_allows(a: Matrix, b: Matrix, found: Distance) -> Allowance:
    """Rows and columns are judged too, as one that is ruined hardly shows in the error of a large matrix."""
    judge = _Judge(a, b, found)
    return Allowance(judge.allowed, judge.fault())


class _Judge:
    def __init__(self, a: Matrix, b: Matrix, found: Distance) -> None:
        self._a, self._b, self._found = a, b, found
        self._row_noise, self._column_noise = _noise(a, b, found)
        self._noise, self._count = float(self._row_noise.sum()), math.prod(a.shape)
        roundings = [rounding_of(matrix.weight) for matrix in (a, b)]
        self._floor = max(rounding.floor for rounding in roundings)
        self._is_weighted = any(rounding.may_be_weighted for rounding in roundings)
        self._is_calibrated = any(rounding.may_be_calibrated for rounding in roundings) or self._is_gptq_in_floats()
        # A transform moves the error of one row or column into others.
        self._is_spread = any(matrix.stored.is_transformed for matrix in (a, b))
        squares = float(found.rows.a.sum())
        self._relative = math.sqrt(self._noise / squares) if squares else 0.0
        margin = _WEIGHTED_MARGIN if self._is_weighted else _MARGIN
        self.allowed = min(_MOST_ERROR, self._relative * (_CALIBRATED_MARGIN if self._is_calibrated else margin))

    def _is_gptq_in_floats(self) -> bool:
        """llm-compressor runs it for any format. It rounds the first columns plainly, where noise spares none."""
        schemes = (matrix.stored.checkpoint.quantization for matrix in (self._a, self._b))
        if not any(scheme and scheme.method == "compressed-tensors" for scheme in schemes):
            return False
        return bool(np.nanmin(np.append(self._column_ratios, np.inf)) < _MARGIN)

    @property
    def _column_ratios(self) -> Sums:
        """Each column's squared error, in multiples of what rounding gives."""
        return self._found.columns.delta / self._column_noise

    def fault(self) -> str | None:
        rows = self._found.rows
        if max(rows.a.sum(), rows.b.sum()) < self._floor**2 * self._count:  # a dead matrix rounds to zero
            return None
        if self._found.error > self.allowed:
            transforms = (*self._a.weight.transforms, *self._b.weight.transforms)
            if any(transform.operation == "matrix" for transform in transforms):
                return f"{TOO_MUCH}; a transform that is no rotation can magnify the rounding"
            return TOO_MUCH
        return self._bias() or self._wrong_scale() or self._ruined_lines()

    def _bias(self) -> str | None:
        """Rounding errors cancel out. Those of a wrong scale or zero point do not."""
        bound = max(0.5, 5 / math.sqrt(self._count))
        if abs(self._found.shift) > bound * math.sqrt(self._noise * self._count):
            return "shifted, as by a wrong zero point"
        factor = self._found.factor
        # A method that clips shrinks the matrix, and adds other errors in step with that.
        rest = math.sqrt(max(0, self._found.error**2 - (factor - 1) ** 2)) if self._is_calibrated and factor < 1 else 0
        if abs(factor - 1) > max(bound * max(self._relative, rest), 2 * self._relative**2):
            return f"scaled by about {factor:.3g}"
        return scaled_lines(self._found)

    def _wrong_scale(self) -> str | None:
        """Calibration moves a row every which way. A wrong scale multiplies all values under it alike."""
        delta = self._found.rows.delta
        excess = delta / np.maximum(self._row_noise, np.median(self._row_noise))
        suspects = [int(row) for row in np.argsort(-excess)[:_SUSPECTS] if excess[row] > 3]
        blocks = [matrix.weight.block[1] for matrix in (self._a, self._b) if matrix.weight.block]
        width = self._a.shape[1]
        for row in suspects if width >= _SUSPECTS else ():
            ours, theirs = (matrix.values(slice(row, row + 1))[0] for matrix in (self._a, self._b))
            for size in dict.fromkeys([width, *blocks]):
                if (factor := _factor_of_worst_group(ours, theirs, min(size, width))) is not None:
                    return f"row {row}: a scale is {factor:.3g} times what it should be"
        return None

    def _ruined_lines(self) -> str | None:
        rows, columns = self._found.rows, self._found.columns
        row_limits = _LINE_MARGIN**2 * max(1, _SHORTEST_LINE / rows.length) * self._row_noise
        column_limits = _LINE_MARGIN**2 * max(1, _SHORTEST_LINE / columns.length) * self._column_noise
        if self._is_spread or (self._is_calibrated and self._shows_calibration()):
            row_limits, column_limits = np.maximum(row_limits, _RUINED**2 * rows.a), np.full(rows.length, np.inf)
        elif self._is_weighted:
            row_limits = _short_of_ruin(rows.a, self._row_noise, _WEIGHTED_ROW_MARGINS)
            column_limits = _short_of_ruin(columns.a, self._column_noise, _WEIGHTED_COLUMN_MARGINS)
        # A dead or faint row may lose as much as an ordinary one does by rounding.
        row_limits = np.maximum(row_limits, np.median(self._row_noise))
        return self._beyond("row", rows, row_limits) or self._beyond("column", columns, column_limits)

    def _shows_calibration(self) -> bool:
        """It moves many columns somewhat, and a few by more than their own size. Damage moves only the few."""
        ratios = self._column_ratios
        return bool(((ratios > 1.7) & (ratios < _LINE_MARGIN**2)).mean() > 0.02)

    def _beyond(self, noun: str, lines: Lines, limits: Sums) -> str | None:
        is_beyond = lines.delta > limits
        if self._is_calibrated and is_beyond.sum() <= max(1, _MOST_MOVED * len(limits)):
            is_beyond &= ~_is_moved_on_purpose(lines)
        beyond = np.flatnonzero(is_beyond)
        if not len(beyond):
            return None
        more = f" and {len(beyond) - 1:,} more" if len(beyond) > 1 else ""
        return f"{noun} {beyond[0]}{more}: {TOO_MUCH}"


def _is_moved_on_purpose(lines: Lines) -> np.ndarray:
    """GPTQ adds a correction to a line, of up to three times its size, so the line of A is still in B's."""
    is_kept = np.abs(lines.factors - 1) < np.minimum(0.5, 0.1 + 4 * lines.uncertainties)
    return is_kept & (lines.delta < 25 * lines.a)


def scaled_lines(found: Distance) -> str | None:
    """Says so if a factor for each row, or for each column, makes up most of the difference.

    Rounding and clipping shrink lines, so it takes less evidence if they grew.
    """
    for noun, lines in (("rows", found.rows), ("columns", found.columns)):
        explained = lines.a * (lines.factors - 1) ** 2 / lines.delta.sum()
        varied = lines.a * (lines.factors - found.factor) ** 2 / lines.delta.sum()
        by_chance = 4 / lines.length + 8 / (lines.length * len(lines.a))
        is_scaled = explained.sum() > 0.75 + by_chance or explained[lines.factors > 1].sum() > 0.2 + by_chance
        are_many = np.count_nonzero(explained > explained.sum() / len(explained) / 100) > max(4, len(explained) / 8)
        if is_scaled and are_many and varied.sum() > explained.sum() / 10:
            low, high = np.percentile(lines.factors[lines.a > 0], [1, 99])
            return f"its {noun} are scaled by {low:.3g} to {high:.3g}"
    return None


def _factor_of_worst_group(ours: Floats, theirs: Floats, size: int) -> float | None:
    """That of the run of `size` values that differs most, if it makes up most of the row's difference."""
    delta = np.add.reduceat((theirs - ours).astype(np.float64) ** 2, np.arange(0, len(ours), size))
    group = slice(int(delta.argmax()) * size, (int(delta.argmax()) + 1) * size)
    one, other = ours[group].astype(np.float64), theirs[group]
    if not one.any():
        return None
    factor = float(one @ other / (one @ one))
    # A clipped outlier has a factor too, but the other values of its group do not share it.
    is_large = np.abs(one) >= np.median(np.abs(one[one != 0]))
    is_shared = abs(np.median(other[is_large] / one[is_large]) - factor) <= 0.15 * abs(factor)
    is_cause = (factor - 1) ** 2 * (one @ one) > 0.6 * delta.sum()
    return factor if is_shared and is_cause and abs(factor - 1) > 0.3 else None


def _short_of_ruin(squares: Sums, noise: Sums, margins: tuple[float, float]) -> Sums:
    """The squared error at which a line counts as ruined, held between two multiples of its rounding."""
    least, most = margins
    return np.clip(_RUINED**2 * squares, least**2 * noise, most**2 * noise)


def _noise(a: Matrix, b: Matrix, found: Distance) -> tuple[Sums, Sums]:
    """The squared error, by row and by column, that plain rounding to both formats gives."""
    slack = np.square(a.slack if isinstance(a, Mapped) else 0.0)
    rows = (_SCALE_NOISE**2 + np.median(slack)) * found.rows.a
    columns = (_SCALE_NOISE**2 + slack) * found.columns.a
    for matrix, peaks in zip((a, b), found.peaks, strict=True):
        if peaks is not None:
            of_value = rounding_of(matrix.weight).of_value
            by_row, by_column = _peak_noise(matrix, peaks)
            if isinstance(matrix, Mapped) and matrix.scaling:
                row_gains, column_gains = (np.square(factors) for factors in matrix.scaling[1:])
                by_row, by_column = (
                    by_row * row_gains * column_gains.mean(),
                    by_column * column_gains * row_gains.mean(),
                )
            rows = rows + of_value**2 * found.rows.a + by_row
            columns = columns + of_value**2 * found.columns.a + by_column
    return rows, columns


def _peak_noise(matrix: Matrix, peaks: Floats) -> tuple[Sums, Sums]:
    """The squared error, by row and by column, that follows from the largest value under each scale."""
    height, width = matrix.shape
    block = matrix.weight.block or matrix.shape
    tall, wide = min(block[0], height), min(block[1], width)
    if tall > 1:
        peaks = largest(np.ascontiguousarray(peaks.T), tall).T
    rounding = rounding_of(matrix.weight)
    errors = np.nan_to_num(peaks, nan=0, posinf=0).astype(np.float64) * rounding.of_peak
    variance = np.square(np.maximum(errors, rounding.floor))
    by_row = np.repeat(variance.mean(1) * width, tall)[:height]
    by_column = np.repeat(variance.mean(0) * height, wide)[:width]
    return by_row, by_column
