"""Static scales of quantized activations: against A's where it has them, and else against the size of the inputs."""

import math
from collections.abc import Mapping
from statistics import median

import numpy as np

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.checkpoint.matrices import UndecodableError
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.diff.input_norm import read_norm
from ffn_inspect.diff.job import Job
from ffn_inspect.diff.member import probes
from ffn_inspect.diff.pairing import Counterparts, Expert
from ffn_inspect.diff.results import IDENTICAL, Verdict
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS, hidden
from ffn_inspect.groups import by_key
from ffn_inspect.layouts.dtypes import Floats
from ffn_inspect.trained.stored_scales import ScaleReader, StoredScale

_CAST = 2**-8  # what storing a scale in bfloat16 costs
_UNKNOWN = 0.0, math.inf
_CHANNELS = 128  # that tell the size of what down receives
_HEADROOM = 16.0  # above the largest input that a norm can give


def compare_activation_scales(
    job: Job, pair: Counterparts, members: list[Expert], sources: Mapping[int, int], are_inputs_kept: bool
) -> dict[str, dict[Expert, Verdict]]:
    """By part. `sources` has A's number for each moved expert. A rescaled or rotated FFN has other inputs than A's."""
    ours, theirs = (_scales(job, pair, *side) for side in ((job.a, pair.a), (job.b, pair.b)))
    verdicts: dict[str, dict[Expert, Verdict]] = {}
    for role, scales in by_key(theirs, lambda scale: scale.projection).items():
        known = {scale.expert: scale for scale in ours if scale.projection == role and scale.codes == scales[0].codes}
        before = [known.get(None if s.expert is None else sources.get(s.expert, s.expert)) for s in scales]
        if are_inputs_kept and all(before):
            found = {b.expert: _compared(a, b, job.tolerance) for a, b in zip(before, scales, strict=True) if a}
        elif members and (fault := _misfit(job.b, pair.b, members[0], scales)):
            found = {None: Verdict("changed", detail=fault)}
        else:
            continue
        verdicts[f"{role}_input_scale"] = found
    return verdicts


def _scales(job: Job, pair: Counterparts, checkpoint: Checkpoint, ffn: LayerFfn) -> list[StoredScale]:
    reader = ScaleReader(checkpoint)
    scales = reader.of(ffn)
    for unread in reader.unread:
        job.ledger.skip(f"a scale of the activations, as {unread.reason}", pair.place)
    return scales


def _reach(scale: StoredScale) -> float:
    """The largest input that it covers."""
    low, high = scale.bounds(scale.value)
    return max(-low, high) if scale.is_valid else 0.0


def _compared(a: StoredScale, b: StoredScale, tolerance: float | None) -> Verdict:
    ours, theirs = np.array(a.bounds(a.value)), np.array(b.bounds(b.value))
    if np.array_equal(ours, theirs, equal_nan=True):
        return IDENTICAL
    error = float(np.linalg.norm(theirs - ours) / np.linalg.norm(ours))
    allowed = _CAST if tolerance is None else tolerance
    if error <= allowed:
        return Verdict("close", error, allowed=allowed)
    if not (a.is_valid and b.is_valid):
        detail = f"it is {a.value:.3g} in A and {b.value:.3g} in B"
    elif math.isclose(a.value * b.value, 1, rel_tol=2 * _CAST):
        detail = "it is the reciprocal of A's"
    elif _reach(b) < _reach(a):
        detail = f"it covers 1/{_reach(a) / _reach(b):.3g} of the range of A's"
    else:
        detail = f"it covers {_reach(b) / _reach(a):.3g} times the range of A's"
    return Verdict("changed", error if math.isfinite(error) else None, detail, allowed)


def _misfit(checkpoint: Checkpoint, ffn: LayerFfn, member: Expert, scales: list[StoredScale]) -> str | None:
    """An expert that no token reached can have any scale, so most experts have to agree."""
    reach = median(map(_reach, scales))
    if not reach:
        return f"it is {scales[0].value:.3g}, and has to be a positive number"
    try:
        typical, largest = _input_sizes(checkpoint, ffn, member, scales[0])
    except UndecodableError:
        return None
    if reach < typical / 2:
        return f"it is far too small: it clips inputs at {reach:.3g}, and a typical one is {typical:.3g}"
    if reach > largest * _HEADROOM and median(scale.value for scale in scales) != 1:  # 1 is a plain cast
        return f"it is far too large: it covers inputs up to {reach:.3g}, and the norm gives at most {largest:.3g}"
    return None


def _input_sizes(checkpoint: Checkpoint, ffn: LayerFfn, member: Expert, scale: StoredScale) -> tuple[float, float]:
    """A typical input and the largest possible. Normalised inputs have a mean square of 1."""
    norm = read_norm(checkpoint, ffn)
    if norm is None or norm.kind.adds_one is None or len(norm.gain) != ffn.up.inputs:
        return _UNKNOWN
    if any(transform.ndim == 1 for transform in scale.transforms):
        return _UNKNOWN
    gain = np.abs(norm.gain)
    if scale.projection != "down":
        return float(np.median(gain)), float(math.sqrt(len(gain)) * gain.max() + np.abs(norm.shift).max())
    if ffn.form.activation in FIXED_ACTIVATIONS and all(extra.is_of_storage for extra in ffn.extras):
        x = probes(len(gain)) * norm.gain + norm.shift
        parts = ffn.matrices(checkpoint, member)

        def projected(role: str) -> Floats:
            bias = parts[f"{role}_bias"].values(slice(_CHANNELS))[:, 0] if f"{role}_bias" in parts else 0
            return x @ parts[role].values(slice(_CHANNELS)).T + bias

        h = hidden(ffn.form, projected("gate") if "gate" in parts else None, projected("up"))  # type: ignore[arg-type]
        return float(np.sqrt(np.mean(np.square(np.asarray(h))))), math.inf
    return _UNKNOWN
