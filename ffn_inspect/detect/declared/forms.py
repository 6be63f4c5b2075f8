"""What an FFN computes, where there are no tensors to show whether it has a gate."""

from msgspec.structs import replace

from ffn_inspect.checkpoint import Stored, Weight
from ffn_inspect.detect.activation import by_rules
from ffn_inspect.detect.architecture import Architecture
from ffn_inspect.detect.blocks import Projection
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.config import Config, dotted, part_of, quoted
from ffn_inspect.detect.declared.places import Place
from ffn_inspect.detect.declared.rules import gate_key
from ffn_inspect.detect.extras import find_extras
from ffn_inspect.detect.geometry import Reading
from ffn_inspect.detect.judge import Judgement, judge
from ffn_inspect.forms import Form

_UNSEEN = Projection(Weight("", (), Stored("", "", (), 0, 0)), None, 0, 0)


def judge_place(architecture: Architecture, place: Place, layer: int, doubts: tuple[str, ...]) -> Judgement:
    config, known, scope = architecture.config, place.known, place.scope
    if known:
        judgement = judge(architecture, known, scope, place.stack, place.role, known.site.gated, layer, doubts)
        said = f"{known.model_type} has {'a' if known.site.gated else 'no'} gate"
        return replace(judgement, evidence=(said, *judgement.evidence))
    gated, key = gate_key(part_of(config, scope))
    if gated is None or key is None:
        decision = by_rules(config, scope, place.stack, place.role, False, layer)
        doubts = ("whether there is a gate is unknown: no key says so, and there are no tensors", *decision.doubts)
        return Judgement(Form(None, decision.form.activation), "unknown", decision.key, (), decision.evidence, doubts)
    judgement = judge(architecture, None, scope, place.stack, place.role, gated, layer, doubts)
    said = f"{'gated' if gated else 'no gate'}: {quoted(config, dotted(scope, key))}"
    return replace(judgement, evidence=(said, *judgement.evidence))


def extras_at(site: Site | None, form: Form, config: Config, layer: int) -> tuple[str, ...]:
    """Those that the catalog and the config tell of. Others show only in tensors."""
    return tuple(extra.text for extra in find_extras({}, Reading(None, _UNSEEN, _UNSEEN), form, site, config, layer))
