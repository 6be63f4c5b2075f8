"""Judge which matrix is the gate, by the lean of their rows."""

from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.trained.members import Member
from ffn_inspect.trained.results import Doubt, Fault, GateEvidence
from ffn_inspect.trained.stacks import TOO_WEAK, fault_in
from ffn_inspect.trained.statistics import PROOF


def judge_gate(member: Member) -> Fault | Doubt | GateEvidence | None:
    ffn, leans = member.ffn, member.leans
    if leans is None:
        return None
    if reason := _broken_symmetry(ffn):
        return Doubt(subject="gate", reason=reason, path=ffn.path, expert=member.expert)
    if not is_gate_settled(ffn) and (leans.prove_sound or leans.prove_swap):
        text = f"the weights show that {_gate_named(ffn, leans.prove_sound)} is the gate"
        gate, up = max(leans.gate, leans.up), min(leans.gate, leans.up)
        return GateEvidence(ffn.path, leans.prove_sound, f"{text} (lean {gate:.1f} against {up:.1f})")
    if leans.prove_swap:
        return fault_in(member, "swapped_gate", "gate and up are exchanged", leans.figures, ("gate", "up"))
    if leans.look_sound:
        return None
    both_lean = min(leans.gate, leans.up) >= PROOF
    reason = "up leans as a gate does, as when channels were duplicated to widen a model" if both_lean else TOO_WEAK
    return Doubt(subject="gate", reason=reason, path=ffn.path, expert=member.expert)


def is_gate_settled(ffn: LayerFfn) -> bool:
    """Whether the catalog or a name says which matrix the model's code takes for the gate. Otherwise we guessed."""
    return ffn.site is not None or "gate" in ffn.projections.get("gate", ffn.up).weight.name.removeprefix(ffn.path)


def _broken_symmetry(ffn: LayerFfn) -> str | None:
    """Why negating a channel's up row and down column would change what this FFN computes."""
    norm = ffn.extra("norm")
    if ffn.form.up_offset:
        return "the form adds a constant to up, so that up can lean too"
    if norm and norm.values.get("type") not in ("rms", "l2"):
        return "a norm subtracts the mean of the channels, so that up can lean too"
    if ffn.extra("clipping"):
        return "up is clipped to bounds of its own, so that it can lean too"
    return None


def _gate_named(ffn: LayerFfn, is_as_assumed: bool) -> str:
    if ffn.gate:
        projection = ffn.gate if is_as_assumed else ffn.up
        return projection.weight.name.removeprefix(f"{ffn.path}.")
    is_first = (ffn.fused != "up_first") == is_as_assumed
    if ffn.fused == "interleaved":
        return f"every {'even' if is_first else 'odd'} row"
    return f"the {'first' if is_first else 'second'} half"
