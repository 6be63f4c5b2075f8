"""An inspection as JSON."""

from typing import Any

from msgspec.structs import asdict

from ffn_inspect.detect.inspection import Ffn, Inspection
from ffn_inspect.detect.parallel import USUAL_SIZES, splits_evenly
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.params import Params
from ffn_inspect.params.ffn_sizes import entry_size
from ffn_inspect.views.data.json_lines import json_line
from ffn_inspect.views.facts import router_rules, why_no_ffn
from ffn_inspect.views.show.adapter import adapter_record
from ffn_inspect.views.show.storage import stored_types


def identity(inspection: Inspection) -> dict[str, Any]:
    checkpoint = inspection.checkpoint
    return {"model": checkpoint.name, "revision": checkpoint.revision, "model_type": inspection.model_type}


def totals(report: Params) -> dict[str, Any]:
    return {"total": report.total, "active": report.active, "ffn": report.ffn, "mtp": report.mtp, "basis": report.basis}


def show_json(report: Params) -> str:
    inspection = report.inspection
    quantization = inspection.checkpoint.quantization
    rules = router_rules(inspection)
    return json_line(
        identity(inspection)
        | {
            "ffns": [_entry(ffn, rules) for ffn in inspection.ffns],
            "params": totals(report),
            "routers": [_router(first) | {"stack": first.stack, "layers": layers} for first, layers in rules],
            "stacks": inspection.stacks,
            "quantization": quantization and {"method": quantization.method, "format": quantization.format},
            "format": inspection.checkpoint.format if inspection.checkpoint.files else None,
            "stored_types": stored_types(inspection),
            "adapter": adapter_record(inspection),
            "unrecognised": [weight.name for weight in inspection.unrecognised],
            "notes": [*why_no_ffn(inspection), *inspection.notes, *report.notes],
        }
    )


def _router(mixture: Mixture) -> dict[str, Any]:
    evidence = (*(item.text for item in mixture.evidence), *mixture.doubts)
    grounds = {"basis": mixture.basis, "evidence": evidence, "doubts": mixture.doubts}
    return asdict(mixture.routing) | {"text": mixture.routing.text} | grounds


def _entry(ffn: Ffn, rules: list[tuple[Mixture, list[int]]]) -> dict[str, Any]:
    own = [first for first, layers in rules if first.stack == ffn.stack and not set(layers).isdisjoint(ffn.layers)]
    has_one_rule = ffn.role == "routed_experts" and len({mixture.routing for mixture in own}) == 1
    return {
        "stack": ffn.stack,
        "layers": ffn.layers,
        "role": ffn.role,
        "mtp": ffn.mtp,
        "form": ffn.form.name,
        "activation": ffn.form.activation,
        "constants": ffn.form.constants,
        "formula": ffn.form.formula,
        "hidden_size": ffn.hidden_size,
        "intermediate_size": ffn.intermediate_size,
        "experts": ffn.experts,
        "experts_per_token": ffn.experts_per_token,
        "fused": ffn.fused,
        "extras": ffn.extras,
        "basis": ffn.basis,
        "evidence": (*ffn.evidence, *ffn.doubts),
        "doubts": ffn.doubts,
        "unexplained": [{"kind": item.kind, "name": item.name} for item in ffn.unexplained],
        "spec": ffn.form.spec,
        "gated": ffn.form.gated,
        "tower": ffn.tower,
        "module": ffn.module,
        "biases": ffn.biases,
        "parameters": entry_size(ffn),
        "router": _router(own[0]) if has_one_rule else None,
        "tensor_parallel": ffn.intermediate_size and [n for n in USUAL_SIZES if splits_evenly(ffn, n)],
    }
