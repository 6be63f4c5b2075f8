"""Where the reader could not follow a model's own code, what it guessed gives way to what that code computes."""

from collections.abc import Callable
from contextlib import suppress

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.detect.routing.keys import USUAL_KEYS
from ffn_inspect.detect.routing.rule import Mixture, Routing
from ffn_inspect.trained.settling import gate_orders
from ffn_inspect.verify.judging.ffn import NO_FORM_FITS
from ffn_inspect.verify.judging.router import rule_behind
from ffn_inspect.verify.judging.whole_mixture import WholeCase
from ffn_inspect.verify.loaded_case import LoadedCase
from ffn_inspect.verify.references import Reference
from ffn_inspect.verify.references.own_code.own_mixture import OwnMixture
from ffn_inspect.verify.results import UnconfirmedError, Verdict

_OF_THE_MIXTURE = ("router", "routed_sum", "sum")
_SUMS_OF = {"routed_experts": ("routed_sum", "sum"), "shared_experts": ("sum",)}

Verify = Callable[[], list[Verdict]]
"""Verifies the loaded case as it is interpreted at the time."""


def with_guesses_settled(loaded: LoadedCase, reference: Reference, verify: Verify) -> list[Verdict]:
    verdicts, ffn = verify(), loaded.case.ffn
    if not loaded.case.is_routed and ffn.is_gate_assumed and not loaded.case.claim:
        verdicts = _with_the_gate_identified(loaded, verify, verdicts)
    if ffn.mixture and ffn.mixture.lacks_only_top_k and not loaded.case.unexplained:
        verdicts = _with_the_top_k_identified(loaded, reference, verify, verdicts)
    mismatched = {verdict.part for verdict in verdicts if verdict.status == "mismatch"}
    if ffn.mixture and ffn.mixture.basis == "inferred" and mismatched and mismatched.issubset(_OF_THE_MIXTURE):
        verdicts = _with_the_rule_identified(loaded, reference, verify, verdicts)
    if ffn.mixture and ffn.mixture.clamps_logits:
        verdicts = [_unless_of_the_rule(verdict) for verdict in verdicts]
    return _with_the_sums_excused([_unless_beyond_the_forms(verdict, loaded) for verdict in verdicts])


def _with_the_gate_identified(loaded: LoadedCase, verify: Verify, verdicts: list[Verdict]) -> list[Verdict]:
    assumed = loaded.case.ffn
    if verdicts[0].status != "mismatch" and verdicts[0].reason != NO_FORM_FITS:
        return verdicts
    for other in gate_orders(assumed):
        if other == assumed:
            continue
        loaded.reinterpret(other)
        (verdict,) = verify()
        if verdict.status == "verified":
            found = f"the gate is {other.gate.weight.name}" if other.gate else f"the fused order is {other.fused}"
            return [_as_identified(verdict, f"in the code {found}, so the gate that show assumes is wrong")]
    loaded.reinterpret(assumed)
    return verdicts


def _with_the_rule_identified(
    loaded: LoadedCase, reference: Reference, verify: Verify, verdicts: list[Verdict]
) -> list[Verdict]:
    inferred, observed = loaded.routable, _expert_weights(loaded, reference)
    if observed is not None and _has_another_top_k(inferred, observed):
        return verdicts
    verdicts = _by_the_rule_behind(loaded, verify, observed, inferred.routing) or verdicts
    return _with_the_rule_refuted(verdicts)


def _has_another_top_k(inferred: Mixture, observed: Tensor) -> bool:
    """Than the config's, which is stated and never guessed."""
    counts = torch.count_nonzero(observed, -1).unique().tolist()
    is_stated = any(evidence.key in USUAL_KEYS["top_k"] for evidence in inferred.evidence)
    return is_stated and len(counts) == 1 and counts[0] != inferred.routing.top_k


def _with_the_top_k_identified(
    loaded: LoadedCase, reference: Reference, verify: Verify, verdicts: list[Verdict]
) -> list[Verdict]:
    ffn = loaded.case.ffn
    if ffn.mixture is None:
        return verdicts
    shown = ffn.mixture.routing
    # Probes need some rule, and any will do.
    loaded.reinterpret(replace(ffn, mixture=replace(ffn.mixture, routing=replace(shown, top_k=1), obstacle=None)))
    if identified := _by_the_rule_behind(loaded, verify, _expert_weights(loaded, reference), shown):
        return _with_the_rule_refuted(identified)
    loaded.reinterpret(ffn)
    return verdicts


def _by_the_rule_behind(loaded: LoadedCase, verify: Verify, observed: Tensor | None, shown: Routing) -> list[Verdict]:
    """No verdicts, unless some rule gives the observed weights."""
    if observed is None:
        return []
    mixture = loaded.routable
    open_rule = replace(mixture, routing=shown)
    rule = rule_behind(open_rule, loaded.parts, loaded.router_probes, observed, loaded.tolerance())
    if rule is None:
        return []
    loaded.reinterpret(replace(loaded.case.ffn, mixture=replace(mixture, routing=rule)))
    note = f"in the code the rule is ({rule.text}), so the rule that show infers ({shown.text}) is wrong"
    return [_as_identified(verdict, note) if verdict.part == "router" else verdict for verdict in verify()]


def _with_the_rule_refuted(verdicts: list[Verdict]) -> list[Verdict]:
    reason = "the mixture's rule was only inferred, and its code follows another"
    return [
        _as_refuted(verdict, reason) if verdict.status == "mismatch" and verdict.part in _OF_THE_MIXTURE else verdict
        for verdict in verdicts
    ]


def _expert_weights(loaded: LoadedCase, reference: Reference) -> Tensor | None:
    try:
        for shared in loaded.case.ffn.shared:  # the reference stands in only for those that it was asked for
            reference.ffn(loaded.ffn(shared))
        theirs = reference.mixture(loaded)
        with suppress(UnconfirmedError):
            return theirs.expert_weights(loaded.router_probes)
        return WholeCase(loaded, theirs).expert_weights() if isinstance(theirs, OwnMixture) else None
    except UnconfirmedError:
        return None
    finally:
        reference.free()


def _as_identified(verdict: Verdict, correction: str) -> Verdict:
    return replace(verdict, origin="identified", correction=correction, notes=(*verdict.notes, correction))


def _as_refuted(verdict: Verdict, reason: str) -> Verdict:
    """That a guess of ours is wrong is no fault of the checkpoint."""
    return replace(verdict.unconfirmed(reason), is_wrong_guess=True)


def _unless_of_the_rule(verdict: Verdict) -> Verdict:
    """A rule without the code's clamp agrees only because no probe reaches that."""
    if verdict.status != "verified" or verdict.part not in _OF_THE_MIXTURE or verdict.uses_their_routing:
        return verdict
    return _as_refuted(verdict, "the code clamps the router's logits, so the rule holds only within those limits")


def _unless_beyond_the_forms(verdict: Verdict, loaded: LoadedCase) -> Verdict:
    """The code may round its weights or take another step that no form has. A claim is the user's, and no guess."""
    ffn = next((ffn for ffn in loaded.case.ffns if ffn.role == verdict.part), None)
    if ffn and ffn.basis == "inferred" and verdict.is_unexplained_mismatch and not loaded.case.claim:
        return _as_refuted(verdict, "the form was only inferred, and the code computes something that no form fits")
    return verdict


def _with_the_sums_excused(verdicts: list[Verdict]) -> list[Verdict]:
    """A sum of experts whose form was a wrong guess cannot agree."""
    refuted = {verdict.part for verdict in verdicts if verdict.is_wrong_guess}
    sums = {part for experts in refuted for part in _SUMS_OF.get(experts, ())}
    reason = "it rests on a form that the code does not compute"
    return [each.unconfirmed(reason) if each.part in sums and each.status == "mismatch" else each for each in verdicts]
