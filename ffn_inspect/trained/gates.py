"""Judge which matrix is the gate, by the lean of their rows."""

from ffn_inspect.trained.members import Member, broken_symmetry
from ffn_inspect.trained.results import PROOF, TOO_WEAK, Doubt, Fault


def judge_gate(member: Member) -> Fault | Doubt | None:
    ffn, leans = member.ffn, member.leans
    if leans is None:
        return None
    if ("gate", "up") in member.ties.copies and member.ties.weakest.score >= PROOF:
        figures = f"their rows are parallel, with {leans.figures}"
        return member.fault("unmatched_channels", "one of gate and up is a copy of the other", figures, ("gate", "up"))
    if reason := broken_symmetry(ffn):
        return member.doubt("gate", reason)
    if ffn.is_gate_assumed:
        return member.doubt("gate", "neither names, the catalog nor the weights settle which is the gate")
    if leans.prove_swap:
        return member.fault("swapped_gate", "gate and up are exchanged", leans.figures, ("gate", "up"))
    if leans.look_sound:
        return None
    if leans.are_both_proven:
        return member.doubt("gate", "up leans as a gate does, as when channels were duplicated to widen a model")
    return member.doubt("gate", TOO_WEAK)
