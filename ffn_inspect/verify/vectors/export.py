"""The probes and expected outputs of one case, and the words that say what produced them."""

from typing import Any

from torch import Tensor

from ffn_inspect.compute.mixture import choose
from ffn_inspect.verify.loaded_case import Layer
from ffn_inspect.verify.recompute import recompute
from ffn_inspect.verify.results import UnconfirmedError, Verdict, worst
from ffn_inspect.verify.vectors.file_format import EXPECTED, marked


def vectors_of(layer: Layer, verdicts: list[Verdict]) -> dict[str, Tensor]:
    if any(verdict.status == "mismatch" for verdict in verdicts):
        raise UnconfirmedError("the formula is wrong, and its outputs would lead a port astray")
    case = layer.case
    layer.refuse_test_vectors()
    tokens = layer.probes
    expected = recompute(layer, tokens).fields
    if not expected["output"].isfinite().all() or not expected["output"].any():
        raise UnconfirmedError("its output is zero or not finite")
    fields = {"input": tokens.x, "token_ids": tokens.ids}
    if case.is_routed:
        wide = layer.router_probes
        fields |= {"router_input": wide.x, "router_token_ids": wide.ids}
        expected["router_experts"], expected["router_weights"] = choose(layer.whole(), layer.parts, *wide).by_expert()
    fields |= {EXPECTED + name: marked(values) for name, values in expected.items()}
    return {f"{case.name}.{field}": values.cpu() for field, values in fields.items() if values is not None}


def provenance(verdicts: list[Verdict]) -> dict[str, Any]:
    first = verdicts[0]
    return {
        "stack": first.stack,
        "layer": first.layer,
        "status": worst(verdict.status for verdict in verdicts),
        "forms": {v.part: v.form for v in verdicts if not v.part.endswith("sum")},
        "formulas": {v.part: v.formula for v in verdicts if v.formula},
    }
