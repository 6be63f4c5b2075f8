"""Rules about the config's own keys."""

from collections.abc import Iterator

from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding, Severity, Skip
from ffn_inspect.checks.places import some
from ffn_inspect.checks.refusals import refused_values
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.rules.files import problems_of
from ffn_inspect.detect.catalog.routers import Router
from ffn_inspect.detect.catalog.special_cases import idle_experts
from ffn_inspect.detect.config import EXPERT_COUNT_KEYS, Config, Scope, dotted, lookup, part_of, quoted, size_of
from ffn_inspect.detect.evidence import Origin
from ffn_inspect.detect.inspection import Ffn
from ffn_inspect.detect.routing.decide_rule import decide_rule
from ffn_inspect.detect.routing.keys import USUAL_KEYS, first_present, for_layer, meaning
from ffn_inspect.detect.routing.rule import Routing
from ffn_inspect.groups import by_key
from ffn_inspect.wording import counted

_CORRECT = "correct the config"
_SYNONYMS = (("hidden_act", "hidden_activation"), ("dense_act_fn", "feed_forward_proj"))


@rule("FFN301", "error", "files")
def broken_config(context: Context) -> Outcomes:
    """A config file is not a JSON object in plain UTF-8. The rules that need no config still run."""
    return problems_of(context, "broken_config")


@rule("FFN302", "warning", "config")
def duplicate_key(context: Context) -> Outcomes:
    """A key stands twice in one object, and parsers differ in which value they keep."""
    return problems_of(context, "duplicate_key")


@rule("FFN303", "warning", "config")
def non_finite_json(context: Context) -> Outcomes:
    """The config holds a bare `Infinity` or `NaN`. Python reads it; strict parsers refuse the whole file."""
    return problems_of(context, "non_finite_json")


@rule("FFN304", "error", "config")
def unusable_value(context: Context) -> Outcomes:
    """A key holds a value that cannot be used: a size that is no size, an unknown activation, or a kind of value that
    transformers refuses, such as `4096.0`, `"false"` or `"SiLU"`. Or no router can follow the routing keys: they ask
    for no experts or for more than there are, or the groups do not divide the experts, are too small to be ranked, or
    leave too few to choose from."""
    findings = list(_unreadable_values(context))
    reported = {key for finding in findings for key in finding.keys}
    for key, why in refused_values(context).items():
        if key not in reported:
            findings.append(Finding(f"{quoted(context.config, key)}: {why}", _CORRECT, keys=(key,)))
    return findings


def _unreadable_values(context: Context) -> Iterator[Finding]:
    for origin in _origins(context):
        is_by_part = any(isinstance(lookup(context.config, key), dict) for key in origin.keys)  # as LXMERT's layers
        if context.is_catalogued and origin.fault == "unusable" and origin.doubt and not is_by_part:
            yield Finding(origin.doubt, _CORRECT, keys=origin.keys)
    for ffn in context.inspection.ffns:
        if ffn.activation_key and ffn.form.activation is None and context.is_catalogued:
            yield Finding(ffn.doubts[0], _CORRECT, keys=(ffn.activation_key,))
        if ffn.role == "routed_experts" and ffn.blocks and context.is_catalogued and not ffn.mtp:
            yield from _no_experts(context, ffn)
        if ffn.role == "routed_experts" and (counts := expert_counts(context, ffn.scope)):
            for message, keys in _routing_faults(context, ffn, max(counts.values())):
                yield Finding(message, _CORRECT, keys=keys, severity=None if context.is_catalogued else "warning")


def _no_experts(context: Context, ffn: Ffn) -> Iterator[Finding]:
    if expert_counts(context, ffn.scope):
        return
    for key in (dotted(ffn.scope, key) for key in EXPERT_COUNT_KEYS):
        if lookup(context.config, key) == 0:
            yield Finding(f"{quoted(context.config, key)}, but experts are stored", _CORRECT, keys=(key,))


def _routing_faults(context: Context, ffn: Ffn, count: int) -> Iterator[tuple[str, tuple[str, ...]]]:
    choices = max(count, ffn.experts or 0) + idle_experts(part_of(context.config, ffn.scope))
    if ffn.experts_per_token and ffn.experts_per_token > choices:
        yield f"each token is to meet {ffn.experts_per_token} experts, of {count}", ()
    for key in (dotted(ffn.scope, key) for key in USUAL_KEYS["top_k"]):
        if not ffn.experts_per_token and type(top_k := lookup(context.config, key)) is int and top_k < 1:
            yield f"{quoted(context.config, key)}, so no token meets an expert", (key,)
    part = for_layer(part_of(context.config, ffn.scope), min(ffn.layers, default=0))
    ruling = decide_rule(context.inspection.architecture, ffn, part, None)
    row = ruling.row if context.is_catalogued and not ffn.mtp else None
    if unusable := _unusable_counts(part, row):
        for path in (dotted(ffn.scope, key) for key in unusable):
            yield f"{quoted(context.config, path)} is no count that the router can use", (path,)
    elif fault := _group_fault(ruling.value, count, is_known=not ruling.doubts):
        yield fault, ()


def _unusable_counts(part: Config, row: Router | None) -> list[str]:
    if not row or row.reason:
        return []
    unusable = []
    for field in ("top_k", "groups", "groups_kept"):
        if key := first_present(part, row.keys.get(field, ())):
            value = lookup(part, key)
            is_usable = field in row.nulls if value is None else meaning(field, value) is not None
            if not is_usable and not (field == "top_k" and type(value) is int and value < 1):
                unusable.append(key)
    return unusable


def _group_fault(routing: Routing, count: int, is_known: bool) -> str | None:
    """Unless the rule `is_known`, keys may be there that the code does not heed."""
    size, rest = divmod(count, routing.groups)
    if rest:
        return f"{counted(count, 'expert')} cannot form {routing.groups} groups of one size"
    if not is_known or routing.hashed:
        return None
    if routing.groups_kept > routing.groups:
        return f"{routing.groups_kept} groups of experts are to be kept, of {routing.groups}"
    if routing.groups > 1 and routing.group_score == "top2_sum" and size < 2:
        return f"groups are ranked by their two best experts, but each of the {routing.groups} holds one"
    kept = routing.groups_kept * size
    if routing.top_k and kept < routing.top_k <= count:
        return f"each token is to meet {routing.top_k} experts, but the groups that are kept hold {kept}"
    return None


def _origins(context: Context) -> list[Origin]:
    declared = [entry.origins for entry in context.inspection.declared if entry.site]
    origins = [origin for of in declared for origin in (of.hidden_size, of.intermediate_size, of.experts, of.layers)]
    return list(dict.fromkeys(origins))


def expert_counts(context: Context, scope: Scope) -> dict[str, int]:
    part = part_of(context.config, scope)
    return {dotted(scope, key): count for key in EXPERT_COUNT_KEYS if (count := size_of(part, (key,)))}


@rule("FFN305", "error", "config")
def conflicting_sizes(context: Context) -> Outcomes:
    """Two keys name the same size and disagree, so what is built depends on the loader and its version. It is a
    warning if the key that transformers reads fits the tensors."""
    reported: set[str] = set()
    routed = [ffn for ffn in context.inspection.ffns if ffn.role == "routed_experts" and not ffn.mtp]
    for scope, (ffn, *_) in by_key(routed, lambda ffn: ffn.scope).items():
        counts = expert_counts(context, scope)
        if len(set(counts.values())) > 1:
            reported.update(counts)
            message = f"{' and '.join(quoted(context.config, key) for key in counts)} disagree"
            if ffn.blocks:
                fitting = some(key for key, count in counts.items() if count == ffn.experts) or "neither"
                message += f"; {fitting} fits the {counted(ffn.experts or 0, 'stored expert')}"
            is_harmless = any(
                d.origins.experts.certain and d.experts == ffn.experts for d in context.inspection.declared
            )
            severity: Severity | None = "warning" if is_harmless else None
            yield Finding(message, "remove the wrong key", keys=tuple(counts), severity=severity)
    for origin in _origins(context):
        if origin.fault == "conflicting" and origin.doubt and reported.isdisjoint(origin.keys):
            yield Finding(origin.doubt, "remove the wrong key", keys=origin.keys)


@rule("FFN306", "warning", "config")
def conflicting_forms(context: Context) -> Outcomes:
    """Two keys name different activations, or disagree on whether there is a gate. Engines differ in which they
    read."""
    for ffn in context.inspection.ffns:
        projection, switch = (dotted(ffn.scope, key) for key in ("feed_forward_proj", "is_gated_act"))
        name, gated = lookup(context.config, projection), lookup(context.config, switch)
        if isinstance(name, str) and isinstance(gated, bool) and name.startswith("gated") != gated:
            message = f"{quoted(context.config, projection)} and {quoted(context.config, switch)} contradict each other"
            if ffn.blocks:
                message += "; the tensors are gated" if ffn.blocks[0].has_gate else "; the tensors are not gated"
            yield Finding(message, "make the keys agree with the tensors", keys=(projection, switch))
        elif (key := ffn.activation_key) and (rivals := _rival_keys(context, ffn)):
            others = " and ".join(quoted(context.config, rival) for rival in rivals)
            message = f"{quoted(context.config, key)} and {others} disagree; transformers reads {key}"
            yield Finding(message, "give them one value", keys=(key, *rivals))


def _rival_keys(context: Context, ffn: Ffn) -> list[str]:
    """The ignored keys that are another name for the one that rules."""
    groups = ({dotted(ffn.scope, key) for key in group} for group in _SYNONYMS)
    synonyms = next((group for group in groups if ffn.activation_key in group), set())
    return [key for key in _unheeded(context, ffn) if key in synonyms]


def _unheeded(context: Context, ffn: Ffn) -> list[str]:
    """A key that rules one FFN and not another, as a clamp on the routed experts alone does, is not ignored."""
    if not ffn.ignored_keys:
        return []
    others = [other for other in context.inspection.ffns if other.scope == ffn.scope and other.basis == "catalog"]
    return [key for key in ffn.ignored_keys if all(key in other.ignored_keys for other in others)]


@rule("FFN307", "warning", "config")
def ignored_key(context: Context) -> Outcomes:
    """A key asks for an activation or a clamp that transformers does not compute for this model type. A port that
    follows the key computes another function. It is a note outside the text model, where such a key is usually meant
    for another layer."""
    for ffn in context.inspection.ffns:
        for key in _unheeded(context, ffn):
            if key not in _rival_keys(context, ffn):
                message = f"{quoted(context.config, key)} is ignored: transformers computes {ffn.form.spec}"
                hint = "remove the key, or make it say what is computed"
                yield Finding(message, hint, keys=(key,), severity=None if ffn.tower == "text" else "note")
    if not context.is_catalogued and context.inspection.ffns:
        yield Skip("the catalog has not seen this model's code")


@rule("FFN308", "warning", "files")
def missing_config(context: Context) -> Outcomes:
    """A model's folder has weights but no `config.json`. A file that is checked alone needs none."""
    if context.checkpoint.lacks_config:
        yield Finding("there is no config.json, so transformers cannot load the weights", "add it", file="config.json")
