"""Rules about the config's own keys."""

from collections.abc import Iterator

from ffn_inspect.checks.files import problems_of
from ffn_inspect.checks.findings import Finding, Severity, Skip
from ffn_inspect.checks.places import some
from ffn_inspect.checks.refusals import refused_values
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.shapes import is_gated
from ffn_inspect.checks.subject import Subject
from ffn_inspect.detect.catalog.routers import Router
from ffn_inspect.detect.config import EXPERT_COUNT_KEYS, Config, Scope, dotted, lookup, part_of, quoted, size_of
from ffn_inspect.detect.evidence import Origin
from ffn_inspect.detect.inspection import Ffn
from ffn_inspect.detect.routing.decide_rule import decide_rule
from ffn_inspect.detect.routing.keys import USUAL_KEYS, first_present, for_layer, meaning
from ffn_inspect.detect.routing.rule import Routing
from ffn_inspect.groups import by_key
from ffn_inspect.wording import counted

_SYNONYMS = (("hidden_act", "hidden_activation"), ("dense_act_fn", "feed_forward_proj"))


@rule("FFN301", "error", "files")
def broken_config(subject: Subject) -> Outcomes:
    """A config file is not a JSON object in plain UTF-8. The rules that need no config still run."""
    return problems_of(subject, "broken_config")


@rule("FFN302", "warning", "config")
def duplicate_key(subject: Subject) -> Outcomes:
    """A key stands twice in one object, and parsers differ in which value they keep."""
    return problems_of(subject, "duplicate_key")


@rule("FFN303", "warning", "config")
def non_finite_json(subject: Subject) -> Outcomes:
    """The config holds a bare `Infinity` or `NaN`. Python reads it; strict parsers refuse the whole file."""
    return problems_of(subject, "non_finite_json")


@rule("FFN304", "error", "config")
def unusable_value(subject: Subject) -> Outcomes:
    """A key that the model type reads holds no size or no known activation, or a value that transformers
    refuses, such as `4096.0`, `"false"` or `"SiLU"`. Or the router's keys cannot be met: no expert a token, more than
    there are, or groups that do not divide the experts, are too small to be ranked, or leave too few to choose from."""
    findings = list(_unreadable_values(subject))
    reported = {key for finding in findings for key in finding.keys}
    refused = [Finding(why, "correct the config", keys=(key,)) for key, why in refused_values(subject).items()]
    return [*findings, *(finding for finding in refused if reported.isdisjoint(finding.keys))]


def _unreadable_values(subject: Subject) -> Iterator[Finding]:
    for origin in _origins(subject):
        is_by_part = any(isinstance(lookup(subject.config, key), dict) for key in origin.keys)  # as LXMERT's layers
        if subject.is_catalogued and origin.fault == "unusable" and origin.doubt and not is_by_part:
            yield Finding(origin.doubt, "correct the config", keys=origin.keys)
    for ffn in subject.inspection.ffns:
        if (key := ffn.activation_key) and ffn.form.activation is None and subject.is_catalogued:
            yield Finding(ffn.doubts[0], "correct the config", keys=(key,))
        if ffn.role == "routed_experts" and ffn.blocks and subject.is_catalogued and not ffn.mtp:
            yield from _no_experts(subject, ffn)
        if ffn.role == "routed_experts" and (count := max(expert_counts(subject, ffn.scope).values(), default=None)):
            for message, keys in _routing_faults(subject, ffn, count):
                yield Finding(
                    message, "correct the config", keys=keys, severity=None if subject.is_catalogued else "warning"
                )


def _no_experts(subject: Subject, ffn: Ffn) -> Iterator[Finding]:
    if expert_counts(subject, ffn.scope):
        return
    for key in (dotted(ffn.scope, key) for key in EXPERT_COUNT_KEYS):
        if lookup(subject.config, key) == 0:
            yield Finding(f"{quoted(subject.config, key)}, but experts are stored", "correct the config", keys=(key,))


def _routing_faults(subject: Subject, ffn: Ffn, count: int) -> Iterator[tuple[str, tuple[str, ...]]]:
    if ffn.experts_per_token and ffn.experts_per_token > max(count, ffn.experts or 0):
        yield f"each token is to meet {ffn.experts_per_token} experts, of {count}", ()
    for key in (dotted(ffn.scope, key) for key in USUAL_KEYS["top_k"]):
        if not ffn.experts_per_token and type(top_k := lookup(subject.config, key)) is int and top_k < 1:
            yield f"{quoted(subject.config, key)}, so no token meets an expert", (key,)
    part = for_layer(part_of(subject.config, ffn.scope), min(ffn.layers, default=0))
    ruling = decide_rule(subject.architecture, ffn, part, None)
    row = ruling.row if subject.is_catalogued and not ffn.mtp else None
    if unusable := _unusable_counts(part, row):
        for path in (dotted(ffn.scope, key) for key in unusable):
            yield f"{quoted(subject.config, path)} is no count that the router can use", (path,)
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


def _origins(subject: Subject) -> list[Origin]:
    fields = (
        (d.origins.hidden_size, d.origins.intermediate_size, d.origins.experts, d.origins.layers)
        for d in subject.declared
        if d.site
    )
    return list(dict.fromkeys(origin for origins in fields for origin in origins))


def expert_counts(subject: Subject, scope: Scope) -> dict[str, int]:
    part = part_of(subject.config, scope)
    return {dotted(scope, key): count for key in EXPERT_COUNT_KEYS if (count := size_of(part, (key,)))}


@rule("FFN305", "error", "config")
def conflicting_sizes(subject: Subject) -> Outcomes:
    """Two keys name the same size and disagree, so what is built depends on the loader and its version. It is a
    warning if the key that transformers reads fits the tensors."""
    reported: set[str] = set()
    routed = [ffn for ffn in subject.inspection.ffns if ffn.role == "routed_experts" and not ffn.mtp]
    for scope, (ffn, *_) in by_key(routed, lambda ffn: ffn.scope).items():
        if len(set((counts := expert_counts(subject, scope)).values())) > 1:
            reported.update(counts)
            message = f"{' and '.join(quoted(subject.config, key) for key in counts)} disagree"
            if ffn.blocks:
                fitting = some(key for key, count in counts.items() if count == ffn.experts) or "neither"
                message += f"; {fitting} fits the {counted(ffn.experts or 0, 'stored expert')}"
            is_harmless = any(d.origins.experts.certain and d.experts == ffn.experts for d in subject.declared)
            severity: Severity | None = "warning" if is_harmless else None
            yield Finding(message, "remove the wrong key", keys=tuple(counts), severity=severity)
    for origin in _origins(subject):
        if origin.fault == "conflicting" and origin.doubt and reported.isdisjoint(origin.keys):
            yield Finding(origin.doubt, "remove the wrong key", keys=origin.keys)


@rule("FFN306", "warning", "config")
def conflicting_forms(subject: Subject) -> Outcomes:
    """Two keys name different activations, or disagree on whether there is a gate. Engines differ in which they
    read."""
    for ffn in subject.inspection.ffns:
        projection, switch = (dotted(ffn.scope, key) for key in ("feed_forward_proj", "is_gated_act"))
        name, gated = lookup(subject.config, projection), lookup(subject.config, switch)
        if isinstance(name, str) and isinstance(gated, bool) and name.startswith("gated") != gated:
            message = f"{quoted(subject.config, projection)} and {quoted(subject.config, switch)} contradict each other"
            message += f"; the tensors are {'gated' if is_gated(ffn.blocks[0]) else 'not gated'}" if ffn.blocks else ""
            yield Finding(message, "make the keys agree with the tensors", keys=(projection, switch))
        elif (key := ffn.activation_key) and (rivals := _rival_keys(subject, ffn)):
            others = " and ".join(quoted(subject.config, rival) for rival in rivals)
            message = f"{quoted(subject.config, key)} and {others} disagree; transformers reads {key}"
            yield Finding(message, "give them one value", keys=(key, *rivals))


def _rival_keys(subject: Subject, ffn: Ffn) -> list[str]:
    """The ignored keys that are another name for the one that rules."""
    groups = ({dotted(ffn.scope, key) for key in group} for group in _SYNONYMS)
    synonyms = next((group for group in groups if ffn.activation_key in group), set())
    return [key for key in _unheeded(subject, ffn) if key in synonyms]


def _unheeded(subject: Subject, ffn: Ffn) -> list[str]:
    """A key that rules one FFN and not another, as a clamp on the routed experts alone does, is not ignored."""
    by_all = subject.keys_ignored_by_all.get(ffn.scope)
    return [key for key in ffn.ignored_keys if by_all is None or key in by_all]


@rule("FFN307", "warning", "config")
def ignored_key(subject: Subject) -> Outcomes:
    """A key asks for an activation or a clamp that transformers does not compute for this model type. A port that
    follows the key computes another function. It is a note outside the text model, where such a key mostly rules
    another layer."""
    for ffn in subject.inspection.ffns:
        for key in _unheeded(subject, ffn):
            if key not in _rival_keys(subject, ffn):
                message = f"{quoted(subject.config, key)} is ignored: transformers computes {ffn.form.spec}"
                hint = "remove the key, or make it say what is computed"
                yield Finding(message, hint, keys=(key,), severity=None if ffn.tower == "text" else "note")
    if not subject.is_catalogued and subject.inspection.ffns:
        yield Skip("the catalog has not seen this model's code")


@rule("FFN308", "warning", "files")
def missing_config(subject: Subject) -> Outcomes:
    """A model's folder has weights but no `config.json`. A file that is checked alone needs none."""
    if subject.checkpoint.lacks_config:
        yield Finding("there is no config.json, so transformers cannot load the weights", "add it", "config.json")
