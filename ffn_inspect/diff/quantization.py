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
_MARGIN, _CALIBRATED_MARGIN, _LINE_MARGIN, _SCALE_MARGIN = 1.5, 3.0, 4.0, 3.0
_SHORTEST_LINE = 4  # values; one value of NF4 can be off by more than the margin, and fewer do not average that out
# Under an importance matrix, trained weights reach 1.3 times the error of plain rounding, a row 3 and a column 9.
_WEIGHTED_MARGIN = 2.0
_WEIGHTED_ROW_MARGINS, _WEIGHTED_COLUMN_MARGINS = (2.0, 20.0), (6.0, 1000.0)
_RUINED = 0.8  # the error of a row that is reported under any method that does not move rows on purpose
_MOST_ERROR = 0.7
_MOST_MOVED = 0.01  # the share of rows or columns that calibration may move far
_MOST_SHRUNK = {"row": 0.1, "column": 0.3}  # GPTQ shrinks the main input of an expert that few tokens reached
_FEW_ROWS = 1 / 8  # the share of rows up to which a fault is one of single rows, and not of the matrix
_SHIFTED = "shifted, as by a wrong zero point"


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
        self._typical_noise = np.sort(self._row_noise)[len(self._row_noise) // 2]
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
        wrong_scale = self._wrong_scale()
        if wrong_scale and self._is_local():
            return wrong_scale
        if self._found.error > self.allowed:
            if cause := self._main_cause() or wrong_scale:
                return cause
            transforms = (*self._a.weight.transforms, *self._b.weight.transforms)
            if any(transform.operation == "matrix" for transform in transforms):
                return f"{TOO_MUCH}; a transform that is no rotation can magnify the rounding"
            return TOO_MUCH
        if self._error_before_scaling() > max(0.5, self.allowed):
            return "the scales that were moved into it are so uneven that rounding ruins it"
        return self._bias() or self._ruined_lines() or wrong_scale

    def _main_cause(self) -> str | None:
        """What makes up most of an error that is too large."""
        found = self._found
        if scaled := scaled_lines(found):
            return scaled.text
        if found.shift**2 / self._count > found.rows.delta.sum() / 2:
            return _SHIFTED
        if (found.factor - 1) ** 2 > 0.75 * found.error**2:
            return f"scaled by about {found.factor:.3g}"
        return None

    def _error_before_scaling(self) -> float:
        """A column that was scaled far down rounds to zero with little error, and the norm makes that large again."""
        if not (isinstance(self._a, Mapped) and self._a.scaling):
            return 0.0
        columns, factors = self._found.columns, self._a.scaling[2].astype(np.float64)
        weights = np.divide(1, factors**2, out=np.zeros_like(factors), where=factors != 0)
        return float(np.sqrt((columns.delta * weights).sum() / (columns.a * weights).sum()))

    def _bias(self) -> str | None:
        """Rounding errors cancel out. Those of a wrong scale or zero point do not."""
        bound = max(0.5, 5 / math.sqrt(self._count))
        if abs(self._found.shift) > bound * math.sqrt(self._noise * self._count):
            return _SHIFTED
        if scaled := scaled_lines(self._found):
            return scaled.text
        factor = self._found.factor
        # A method that clips shrinks the matrix, and adds other errors in step with that.
        rest = math.sqrt(max(0, self._found.error**2 - (factor - 1) ** 2)) if self._is_calibrated and factor < 1 else 0
        if abs(factor - 1) > max(bound * max(self._relative, rest), 2 * self._relative**2):
            return f"scaled by about {factor:.3g}"
        return None

    def _wrong_scale(self) -> str | None:
        """A faint group may round to anything, so its error has to exceed that of an ordinary group."""
        noise = np.maximum(self._row_noise, self._typical_noise) / self._found.rows.length
        wrong = [group for group in self._found.wrong_scales if group.mean_square > _SCALE_MARGIN**2 * noise[group.row]]
        if not wrong:
            return None
        worst = max(wrong, key=lambda group: group.mean_square)
        more = ", and more scales are wrong" if len(wrong) > 1 else ""
        return f"row {worst.row}: a scale is {worst.factor:.3g} times what it should be{more}"

    def _is_local(self) -> bool:
        limits = _CALIBRATED_MARGIN**2 * np.maximum(self._row_noise, self._typical_noise)
        return bool((self._found.rows.delta > limits).mean() <= _FEW_ROWS) and not scaled_lines(self._found)

    def _ruined_lines(self) -> str | None:
        rows, columns = self._found.rows, self._found.columns
        row_limits = _LINE_MARGIN**2 * max(1, _SHORTEST_LINE / rows.length) * self._row_noise
        column_limits = _LINE_MARGIN**2 * max(1, _SHORTEST_LINE / columns.length) * self._column_noise
        if self._is_spread or (self._is_calibrated and self._shows_calibration()):
            row_limits = np.maximum(row_limits, _RUINED**2 * rows.a)
            column_limits = np.where(_are_replaced(columns), column_limits, np.inf)
        elif self._is_weighted:
            row_limits = _short_of_ruin(rows.a, self._row_noise, _WEIGHTED_ROW_MARGINS)
            column_limits = _short_of_ruin(columns.a, self._column_noise, _WEIGHTED_COLUMN_MARGINS)
        # A dead or faint row may lose as much as an ordinary one does by rounding.
        row_limits = np.maximum(row_limits, self._typical_noise)
        return self._beyond("row", rows, row_limits) or self._beyond("column", columns, column_limits)

    def _shows_calibration(self) -> bool:
        """It moves many columns somewhat, and a few by more than their own size. Damage moves only the few."""
        ratios = self._column_ratios
        return bool(((ratios > 1.7) & (ratios < _LINE_MARGIN**2)).mean() > 0.02)

    def _beyond(self, noun: str, lines: Lines, limits: Sums) -> str | None:
        is_beyond = lines.delta > limits
        if self._is_calibrated and is_beyond.sum() <= max(1, _MOST_MOVED * len(limits)):
            is_beyond &= ~_is_moved_on_purpose(lines, _MOST_SHRUNK[noun])
        beyond = np.flatnonzero(is_beyond)
        if not len(beyond):
            return None
        more = f" and {len(beyond) - 1:,} more" if len(beyond) > 1 else ""
        return f"{noun} {beyond[0]}{more}: {TOO_MUCH}"


def _is_moved_on_purpose(lines: Lines, most_shrunk: float) -> np.ndarray:
    """GPTQ adds a correction to a line, of up to three times its size, so the line of A is still in B's."""
    room = np.where(lines.factors < 1, most_shrunk, 0.1) + 4 * lines.uncertainties
    is_kept = np.abs(lines.factors - 1) < np.minimum(0.5, room)
    return is_kept & (lines.delta < 25 * lines.a)


def _are_replaced(lines: Lines) -> np.ndarray:
    """Those in which B has other values, and nothing of A's. GPTQ does that to one or two, and zeroes others."""
    is_replaced = (lines.b > lines.a / 4) & (np.abs(lines.factors) + 6 * lines.uncertainties < 0.6)
    are_many = np.count_nonzero(is_replaced) > max(4, _MOST_MOVED / 2 * len(is_replaced))
    return is_replaced if are_many else np.zeros_like(is_replaced)


class Scaled(Struct, frozen=True):
    axis: str  # `rows` or `columns`
    text: str


def scaled_lines(found: Distance) -> Scaled | None:
    """Says so if a factor for each row, or for each column, makes up most of the difference.

    Rounding and clipping shrink lines, so it takes less evidence if they grew.
    """
    sides = {"rows": found.rows, "columns": found.columns}
    axis = max(sides, key=lambda axis: sides[axis].explained.sum())
    lines, explained = sides[axis], sides[axis].explained
    share, total = explained.sum(), lines.delta.sum()
    by_chance = 4 / lines.length + 8 / (lines.length * len(lines.a))
    if not (share > (0.75 + by_chance) * total or explained[lines.factors > 1].sum() > (0.2 + by_chance) * total):
        return None
    # One factor for all lines is the matrix's, and the factors of a few are a matter of those lines.
    is_alive = (lines.a > 0) & (lines.b > 0)
    factors, uncertainties = lines.factors[is_alive], lines.uncertainties[is_alive]
    if not is_alive.any():
        return None
    differ = np.abs(factors - np.median(factors)) > 3 * uncertainties + _SCALE_NOISE
    if np.count_nonzero(differ) <= max(4, len(is_alive) / 8):
        return None
    low, high = np.percentile(factors, [1, 99])
    return Scaled(axis, f"its {axis} are scaled by {low:.3g} to {high:.3g}")


def _short_of_ruin(squares: Sums, noise: Sums, margins: tuple[float, float]) -> Sums:
    """The squared error at which a line counts as ruined, held between two multiples of its rounding."""
    least, most = margins
    return np.clip(_RUINED**2 * squares, least**2 * noise, most**2 * noise)


def _noise(a: Matrix, b: Matrix, found: Distance) -> tuple[Sums, Sums]:
    """The squared error, by row and by column, that plain rounding to both formats gives."""
    slack = np.square(a.slack if isinstance(a, Mapped) else 0.0)
    rows = (_SCALE_NOISE**2 + np.mean(slack)) * found.rows.a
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
    errors = np.where(np.isfinite(peaks), peaks, 0).astype(np.float64) * rounding.of_peak
    variance = np.square(np.maximum(errors, rounding.floor))
    by_row = np.repeat(variance.mean(1) * width, tall)[:height]
    by_column = np.repeat(variance.mean(0) * height, wide)[:width]
    return by_row, by_column
