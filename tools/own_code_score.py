"""Score ffn-inspect on models that bring their own code: `python -m tools.own_code_score FOLDER [NAME...] [--verify]`.

FOLDER holds a checkpoint `NAME/` and a file `NAME.truth.json` for each architecture. The truth is established without
ffn-inspect, by running the model's FFNs against candidate formulas. Fields other than these are not read:

    {
      "ignore": ["mm_projector"],                  # prefixes of tensors that may or may not be taken for an FFN
      "true_findings": ["FFN221"],                 # the codes that `check` is right to report
      "ffns": [{
        "instances": ["model.layers.1.mlp.experts"],   # where this kind of FFN lies, once for each layer
        "role": "routed",                          # or "dense" or "shared"
        "form": "swiglu",                          # a SPEC that names one function
        "gate": "model.layers.*.mlp.experts.*.gate_proj.weight",   # null if plain; the same as "up" if fused
        "up": "model.layers.*.mlp.experts.*.up_proj.weight",       # * stands for a number
        "down": "model.layers.*.mlp.experts.*.down_proj.weight",
        "order": null,                             # if fused: "gate_first", "up_first", "gate_even" or "gate_odd"
        "multipliers": {"gate": 0.125},            # optional: constant factors on "gate", "up" and "down"
        "hidden_size": 64,
        "width": 40,                               # of one branch of one expert
        "experts": 16,                             # null unless routed
        "router": {"score": "softmax", "top_k": 3}     # fields of `Routing`; null unless routed
      }]
    }

An FFN is `wrong` if anything that is said of it differs from the truth, or if it does not exist. It is `missed` if it
is not found, and `unknown` if its form or a size is left open. An architecture takes the verdict of its worst FFN.
Any other error or warning of `check` is a false one. Only `--verify` runs the models' code.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ffn_inspect import Form, InspectError, check_model, inspect_model
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.routing.rule import Mixture, Routing
from ffn_inspect.forms.spec import parse_spec

VERDICTS = ("wrong", "missed", "unknown", "right")  # the worst first
_BASES = ("unknown", "inferred", "code", "catalog")  # the weakest first
_ROLES = {"dense": "dense", "routed": "routed_experts", "shared": "shared_experts"}
_ORDERS = {"gate_even": "interleaved", "gate_odd": "interleaved_up_first"}


class TrueFfn(msgspec.Struct):
    instances: list[str]
    role: str
    form: str
    gate: str | None
    up: str
    down: str
    order: str | None
    hidden_size: int
    width: int
    experts: int | None = None
    router: dict[str, Any] | None = None
    multipliers: dict[str, float] = {}


class Truth(msgspec.Struct):
    ffns: list[TrueFfn]
    ignore: tuple[str, ...] = ()
    true_findings: tuple[str, ...] = ()


class Outcome(NamedTuple):
    verdict: str
    basis: str = ""
    detail: str = ""

    @property
    def label(self) -> str:
        return f"{self.verdict} ({self.basis})" if self.verdict in ("right", "wrong") else self.verdict


def _tensor_at(instance: str, pattern: str) -> str:
    """The pattern with the instance's layer numbers. An expert's number stays `*`, as in a folded name."""
    words = instance.split(".")
    return ".".join(words + pattern.split(".")[len(words) :])


def _is_form(spec: str, form: Form) -> bool:
    try:
        return parse_spec(spec).resolve(Form(None, None)) == form
    except InspectError:  # the truth is a function that no SPEC names, so no known form is right
        return False


def _rounded(factors: dict[str, float]) -> dict[str, str]:
    return {role: f"{factor:.5g}" for role, factor in factors.items() if factor != 1}


def _judge_ffn(true: TrueFfn, instance: str, ffn: LayerFfn) -> Outcome:
    sizes = {"hidden size": (ffn.hidden_size, true.hidden_size), "width": (ffn.intermediate_size, true.width)}
    claims: dict[str, tuple[object, object]] = {name: pair for name, pair in sizes.items() if pair[0] is not None}
    is_complete = len(claims) == len(sizes) and ffn.form.is_known
    claims |= {"role": (ffn.role, _ROLES[true.role]), "experts": (ffn.experts, true.experts)}
    if ffn.form.is_known:
        claims["up"] = ffn.up.weight.values.name, _tensor_at(instance, true.up)
        claims["order"] = ffn.fused, _ORDERS.get(true.order or "", true.order)
    if ffn.gate and ffn.form.is_known:
        claims["gate"] = ffn.gate.weight.values.name, true.gate and _tensor_at(instance, true.gate)
    if ffn.form.is_known:
        extra = ffn.extra("multiplier")
        said = {role: float(factor) for role, factor in extra.values.items()} if extra and not extra.weights else {}
        if true.multipliers or said.keys() - {"down"}:  # a truth may count a factor on the output as the layer's
            claims["multipliers"] = _rounded(said), _rounded(true.multipliers)
    faults = [f"{name} {said}, not {actual}" for name, (said, actual) in claims.items() if said != actual]
    if ffn.form.is_known and not _is_form(true.form, ffn.form):
        faults.insert(0, f"{ffn.form.spec}, not {true.form}")
    if faults:
        return Outcome("wrong", ffn.basis, f"{instance}: {faults[0]}")
    return Outcome("right" if is_complete else "unknown", ffn.basis, instance)


def _judge_router(rule: dict[str, Any], instance: str, mixture: Mixture | None) -> Outcome:
    if mixture is None:
        return Outcome("missed", detail=instance)
    if not mixture.routing.is_known:
        return Outcome("unknown", detail=instance)
    said = replace(mixture.routing, zeroes_dropped=rule.get("zeroes_dropped", False))  # probes rarely tell it
    said = replace(said, guard=said.guard if "guard" in rule else 0.0)
    actual = msgspec.convert({name: rule[name] for name in Routing.__struct_fields__ if name in rule}, Routing)
    if said.simplified() == actual.simplified():
        return Outcome("right", mixture.basis)
    return Outcome("wrong", mixture.basis, f"{instance}: {said.text}; not {actual.text}")


def judge(model: Path, truth: Truth) -> tuple[list[Outcome], list[Outcome]]:
    """One outcome for each FFN, and one for each router."""
    inspection = inspect_model(model)
    by_down = {ffn.down.weight.values.name: ffn for ffn in inspection.layer_ffns if ffn.is_stored}
    ffns, routers = [], []
    for true in truth.ffns:
        for instance in true.instances:
            ffn = by_down.pop(_tensor_at(instance, true.down), None)
            ffns.append(_judge_ffn(true, instance, ffn) if ffn else Outcome("missed", detail=instance))
            if true.router:
                routers.append(_judge_router(true.router, instance, ffn.mixture if ffn else None))
    for down, ffn in by_down.items():
        if not down.startswith(truth.ignore):
            ffns.append(Outcome("wrong", ffn.basis, f"{down} is no FFN's down projection"))
    return ffns, routers


def worst(outcomes: list[Outcome]) -> Outcome:
    """Of wrong answers the most confident is the worst, and of right ones the least."""

    def rank(outcome: Outcome) -> tuple[int, int]:
        confidence = _BASES.index(outcome.basis) if outcome.basis else 0
        return VERDICTS.index(outcome.verdict), -confidence if outcome.verdict == "wrong" else confidence

    return min(outcomes, key=rank)


def verify(model: Path, seconds: float) -> tuple[str, str]:
    """The status and the first reason for it. The process is its own, as a model's code may hang or patch torch."""
    command = [sys.executable, "-m", "ffn_inspect", "verify", str(model), "--trust-remote-code", "--json"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    try:
        run = subprocess.run(
            command, capture_output=True, text=True, timeout=seconds, env=offline, stdin=subprocess.DEVNULL
        )
        result = json.loads(run.stdout)
        blocks = [block for block in result["blocks"] if block["status"] == result["status"]]
    except subprocess.TimeoutExpired:
        return "timed out", ""
    except (json.JSONDecodeError, KeyError):
        return "failed", " ".join(run.stderr.split())[-200:]
    reasons = (block["reason"] or block["mistake"] for block in blocks)
    return result["status"], next(filter(None, reasons), "")


def score(model: Path, truth: Truth, verify_seconds: float | None) -> Iterator[tuple[str, str, str]]:
    """What was scored, the result to count, and the details."""
    ffns, routers = judge(model, truth)
    for subject, outcomes in {"FFNs": ffns, "router": routers}.items():
        if outcomes:
            outcome = worst(outcomes)
            yield subject, outcome.label, "" if outcome.verdict == "right" else outcome.detail
    findings = [
        finding
        for finding in check_model(model).findings
        if finding.severity in ("error", "warning") and finding.code not in truth.true_findings
    ]
    if findings:
        yield "check", f"false {findings[0].severity}", " ".join(sorted({finding.code for finding in findings}))
    else:
        yield "check", "quiet", ""
    if verify_seconds:
        yield "verify", *verify(model, verify_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="score only these architectures")
    parser.add_argument("--verify", action="store_true", help="also run verify --trust-remote-code")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each run of verify")
    options = parser.parse_args()
    names = options.names or sorted(
        path.name.removesuffix(".truth.json") for path in options.folder.glob("*.truth.json")
    )
    if not names:
        parser.error(f"{options.folder} holds no NAME.truth.json")

    totals: dict[str, Counter[str]] = {}
    for name in names:
        try:
            truth = msgspec.json.decode((options.folder / f"{name}.truth.json").read_bytes(), type=Truth)
            rows = list(score(options.folder / name, truth, options.timeout if options.verify else None))
        except (InspectError, OSError, msgspec.DecodeError) as error:
            rows = [("FFNs", "failed", str(error))]
        for subject, result, detail in rows:
            totals.setdefault(subject, Counter())[result] += 1
            print(f"{name:20} {subject:7} {result:17} {detail}".rstrip(), flush=True)
    print()
    for subject, counts in totals.items():
        print(f"{subject} of {counts.total()}: " + ", ".join(f"{n} {result}" for result, n in sorted(counts.items())))


if __name__ == "__main__":
    main()
