"""What can be said of an FFN at some place in a model, and on what basis."""

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.activation import Decision, activation_meant, by_catalog, by_rules, ignored_keys
from ffn_inspect.detect.architecture import Architecture, Known
from ffn_inspect.detect.blocks import Basis, Role
from ffn_inspect.detect.catalog import entries_for
from ffn_inspect.detect.config import Config, Scope, dotted, has_own_code, lookup, model_type_of, quoted
from ffn_inspect.forms import Form


class Judgement(Struct, frozen=True):
    form: Form
    basis: Basis
    activation_key: str | None
    ignored_keys: tuple[str, ...]
    evidence: tuple[str, ...]
    doubts: tuple[str, ...]


def judge(
    architecture: Architecture,
    known: Known | None,
    scope: Scope,
    stack: str,
    role: Role,
    gated: bool,
    layer: int,
    doubts: tuple[str, ...] = (),
) -> Judgement:
    """`doubts` are the ways in which the checkpoint departs from the `known` site. Any of them forfeits `catalog`."""
    config = architecture.config
    ignored: tuple[str, ...] = ()
    if known is None:
        decision = by_rules(config, scope, stack, role, gated, layer)
        doubts = (*doubts, _not_in_catalog(architecture))
    elif known.site.gated != gated:
        has, expected = ("a gate", "none") if gated else ("no gate", "one")
        doubt = f"the tensors have {has}, but {known.model_type} has {expected} with this config"
        decision = Decision(Form(None, None), doubts=(doubt,))
    elif known.overridden:
        usual = by_rules(config, scope, stack, role, gated, layer)
        decision = _for_own_code(by_catalog(config, known.site, known.model_type, layer), usual)
        is_wrapped = not entries_for(model_type_of(config)) and not has_own_code(config)
        code = (
            "the model around it is not in the catalog, and"
            if is_wrapped
            else "the config points at its own code, which"
        )
        doubts = (*doubts, f"{code} may differ from transformers' {known.model_type}")
    elif untested := _untested_keys(config, known):
        decision = _with_untested(config, by_catalog(config, known.site, known.model_type, layer), untested, known)
    else:
        decision = by_catalog(config, known.site, known.model_type, layer)
        ignored = ignored_keys(config, scope, decision, _keys_in_use(architecture, known))
        said = (f"{quoted(config, key)} is ignored here" for key in ignored)
        decision = replace(decision, evidence=(*decision.evidence, *said, f"{known.model_type}: {known.source}"))
    doubts = (*decision.doubts, *doubts, *(known.doubts if known else ()))
    basis: Basis = "unknown" if decision.form.name == "unknown" else "inferred" if doubts else "catalog"
    return Judgement(decision.form, basis, decision.key, ignored, decision.evidence, doubts)


def _untested_keys(config: Config, known: Known) -> list[str]:
    """The keys that hold a value with which the census could not build or observe this FFN."""
    assumed = {dotted(known.site.scope, key): value for key, value in known.site.assumes.items()}
    return [key for key, value in assumed.items() if lookup(config, key) not in (None, value)]


def _with_untested(config: Config, decision: Decision, keys: list[str], known: Known) -> Decision:
    doubts = tuple(
        f"{known.model_type} could not be measured with {quoted(config, key)}; transformers may refuse it or follow it"
        for key in keys
    )
    suggested = {activation_meant(lookup(config, key)) for key in keys}
    if suggested - {None, decision.form.activation}:
        return Decision(Form(decision.form.gated, None), doubts=doubts)
    return replace(decision, doubts=(*decision.doubts, *doubts))


def _not_in_catalog(architecture: Architecture) -> str:
    model_type = model_type_of(architecture.config)
    if entries_for(model_type):
        return f"the catalog has no such FFN for {model_type}, so its code may do more than the keys say"
    subject = f"{model_type} is not in the catalog" if model_type else "no model type is given"
    return f"{subject}, so the code may do more than the keys say"


def _for_own_code(catalog: Decision, rules: Decision) -> Decision:
    """A repository brings its own code for a reason; keys that the built-in code lacks are the likeliest one."""
    asks_for_more = rules.form.constants and not catalog.form.constants
    return rules if asks_for_more or catalog.form.activation is None else catalog


def _keys_in_use(architecture: Architecture, known: Known) -> set[str]:
    """Keys that rule an FFN elsewhere in the model, and so are not about this one."""
    elsewhere = (k.site for k in architecture.known if k.site.at.split("#")[0] != known.site.at.split("#")[0])
    return {key for site in elsewhere for key in site.activation.keys[:1] if key not in known.site.activation.keys}
