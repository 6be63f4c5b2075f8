"""What can be said of the form of an FFN at some place in a model, and on what basis."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.architecture import Architecture, Known
from ffn_inspect.detect.catalog import entries_for
from ffn_inspect.detect.config import Config, Scope, dotted, has_own_code, lookup, model_type_of, quoted
from ffn_inspect.detect.evidence import Decision, Evidence, ignored_key_evidence
from ffn_inspect.detect.form_keys import activation_meant, by_catalog, by_rules, constants_vary_by_layer, ignored_keys
from ffn_inspect.detect.layer_ffn import Role
from ffn_inspect.forms import Form


class FormQuestion(Struct, frozen=True, kw_only=True):
    known: Known | None  # the catalog's site at this place
    scope: Scope
    stack: str
    role: Role
    layer: int
    gated: bool
    departures: tuple[str, ...] = ()  # the ways in which the checkpoint departs from that site


def decide_form(architecture: Architecture, question: FormQuestion) -> Decision[Form]:
    known = question.known
    further: tuple[str, ...]
    if known is None:
        decision, further = _by_rules(architecture.config, question), (_not_in_catalog(architecture),)
    elif known.site.gated != question.gated:
        has, expected = ("a gate", "none") if question.gated else ("no gate", "one")
        doubt = f"the tensors have {has}, but {known.model_type} has {expected} with this config"
        decision, further = Decision(Form(None, None), doubts=(doubt,)), known.doubts
    elif known.overridden:
        decision = _for_own_code(architecture.config, question, known)
        further = (_may_differ(architecture.config, known), *known.doubts)
    else:
        decision, further = _as_measured(architecture, question, known), known.doubts
    return replace(decision, doubts=(*decision.doubts, *question.departures, *further))


class FormDecider:
    """Decides once for all the layers that ask the same question."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self._for_any_layer: dict[tuple[object, ...], Decision[Form]] = {}

    def decide(self, question: FormQuestion) -> Decision[Form]:
        known = question.known  # it holds dicts, so it cannot be a key itself
        key = id(known), question.scope, question.stack, question.role, question.gated, question.departures
        if key in self._for_any_layer:
            return self._for_any_layer[key]
        decision = decide_form(self._architecture, question)
        if not constants_vary_by_layer(self._architecture.config, question.scope, known.site if known else None):
            self._for_any_layer[key] = decision
        return decision


def form_fields(decision: Decision[Form]) -> dict[str, Any]:
    """The fields of a `Description` that a decision fills."""
    return {
        "form": decision.value,
        "basis": decision.basis,
        "doubts": decision.doubts,
        "activation_key": decision.key,
        "ignored_keys": tuple(evidence.key for evidence in decision.evidence if evidence.kind == "ignored_key"),
    }


def _by_rules(config: Config, question: FormQuestion) -> Decision[Form]:
    return by_rules(config, question.scope, question.stack, question.role, question.gated, question.layer)


def _as_measured(architecture: Architecture, question: FormQuestion, known: Known) -> Decision[Form]:
    config = architecture.config
    decision = by_catalog(config, known.site, known.model_type, question.layer)
    if untested := _untested_keys(config, known):
        return _with_untested(config, decision, untested, known)
    ignored = ignored_keys(config, question.scope, decision, _keys_in_use(architecture, known))
    source = Evidence("catalog", f"{known.model_type}: {known.source}")
    return replace(decision, evidence=(*decision.evidence, *(ignored_key_evidence(config, k) for k in ignored), source))


def _untested_keys(config: Config, known: Known) -> list[str]:
    """The keys that hold a value with which the census could not build or observe this FFN."""
    assumed = {dotted(known.site.scope, key): value for key, value in known.site.assumes.items()}
    return [key for key, value in assumed.items() if lookup(config, key) not in (None, value)]


def _with_untested(config: Config, decision: Decision[Form], keys: list[str], known: Known) -> Decision[Form]:
    doubts = tuple(
        f"{known.model_type} could not be measured with {quoted(config, key)}; transformers may refuse it or follow it"
        for key in keys
    )
    suggested = {activation_meant(lookup(config, key)) for key in keys}
    if suggested - {None, decision.value.activation}:
        return Decision(Form(decision.value.gated, None), doubts=doubts)
    return replace(decision, doubts=(*decision.doubts, *doubts))


def _not_in_catalog(architecture: Architecture) -> str:
    model_type = model_type_of(architecture.config)
    if entries_for(model_type):
        return f"the catalog has no such FFN for {model_type}, so its code may do more than the keys say"
    subject = f"{model_type} is not in the catalog" if model_type else "no model type is given"
    return f"{subject}, so the code may do more than the keys say"


def _for_own_code(config: Config, question: FormQuestion, known: Known) -> Decision[Form]:
    """A repository brings its own code for a reason; keys that the built-in code lacks are the likeliest one."""
    built_in, usual = by_catalog(config, known.site, known.model_type, question.layer), _by_rules(config, question)
    asks_for_more = usual.value.constants and not built_in.value.constants
    return usual if asks_for_more or built_in.value.activation is None else built_in


def _may_differ(config: Config, known: Known) -> str:
    if entries_for(model_type_of(config)) or has_own_code(config):
        return f"the config points at its own code, which may differ from transformers' {known.model_type}"
    return f"the model around it is not in the catalog, and may differ from transformers' {known.model_type}"


def _keys_in_use(architecture: Architecture, known: Known) -> set[str]:
    """Keys that rule an FFN elsewhere in the model, and so are not about this one."""
    elsewhere = (k.site for k in architecture.known if k.site.at.split("#")[0] != known.site.at.split("#")[0])
    return {key for site in elsewhere for key in site.activation.keys[:1] if key not in known.site.activation.keys}
