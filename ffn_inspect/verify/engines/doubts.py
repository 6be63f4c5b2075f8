"""An engine is blamed only for departing from a formula that is known to be the model's. This needs no torch."""

import math

from msgspec.structs import replace

from ffn_inspect.detect.evidence import SURE
from ffn_inspect.groups import by_key
from ffn_inspect.verify.plan import Case
from ffn_inspect.verify.results import Verdict, Verification, worst


def without_unfounded_blame(verification: Verification, cases: list[Case]) -> Verification:
    of_formulas = (verdict for verdict in verification.blocks if verdict.part != "weights")
    ours = by_key(of_formulas, lambda verdict: verdict.name)
    doubts = {case.name: _doubt_about(case, ours[case.name]) for case in cases}
    return replace(verification, engine=tuple(_tempered(each, doubts[each.name]) for each in verification.engine))


def _doubt_about(case: Case, ours: list[Verdict]) -> str | None:
    status = worst(verdict.status for verdict in ours)
    if status == "mismatch":
        return "a formula that the reference contradicts"
    is_form_known = case.claim is not None or all(ffn.basis in SURE for ffn in case.ffns)
    is_routing_known = case.ffn.mixture is None or case.ffn.mixture.basis in SURE
    if status == "verified" or (is_form_known and is_routing_known):
        return None
    return "a formula that is only inferred, so the engine may be the one that is right"


def _tempered(verdict: Verdict, doubt: str | None) -> Verdict:
    is_finite = all(map(math.isfinite, verdict.errors.values()))  # no formula excuses NaN
    if verdict.status != "mismatch" or doubt is None or not is_finite:
        return verdict
    reason = f"it differs ({verdict.mistake or verdict.reason}) from {doubt}"
    return replace(verdict, cause=None, rivals=()).unconfirmed(reason)
