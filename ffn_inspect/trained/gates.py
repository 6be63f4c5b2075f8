"""Judge which matrix is the gate, by the lean of their rows."""

from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.trained.members import Member
from ffn_inspect.trained.results import PROOF, TOO_WEAK, Doubt, Fault


def judge_gate(member: Member) -> Fault | Doubt | None:
    ffn, leans = member.ffn, member.leans
    if leans is None:
        return None
    if reason := broken_symmetry(ffn):
        return member.doubt("gate", reason)
    if ffn.is_gate_assumed:
        return member.doubt("gate", "neither names, the catalog nor the weights settle which is the gate")
    if leans.prove_swap:
        return member.fault("swapped_gate", "gate and up are exchanged", leans.figures, ("gate", "up"))
    if leans.look_sound:
        return None
    if min(leans.gate, leans.up) >= PROOF:
        return member.doubt("gate", "up leans as a gate does, as when channels were duplicated to widen a model")
    return member.doubt("gate", TOO_WEAK)


def broken_symmetry(ffn: LayerFfn) -> str | None:
    """Why negating a channel's up row and down column would change what this FFN computes."""
    norm = ffn.extra("norm")
    if ffn.form.up_offset:
        return "the form adds a constant to up, so that up can lean too"
    if norm and norm.values.get("type") not in ("rms", "l2"):
        return "a norm subtracts the mean of the channels, so that up can lean too"
    if ffn.extra("clipping"):
        return "up is clipped to bounds of its own, so that it can lean too"
    return None
