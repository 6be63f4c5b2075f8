"""Answer for a tower that the code makes with transformers or another package, and that was not followed."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ffn_inspect.detect.catalog import entries_for, measured
from ffn_inspect.detect.config import Config, part_of
from ffn_inspect.detect.decide_form import form_fields
from ffn_inspect.detect.evidence import Decision, Evidence
from ffn_inspect.detect.form_keys import by_catalog
from ffn_inspect.detect.from_code.found import NOT_KNOWN, Code, Tower
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.names import NUMBER, matrix_name, pattern_of, tower_named
from ffn_inspect.forms import Form
from ffn_inspect.wording import printable

# Most models that have the tensor names of one of these have its activation too.
_MUCH_COPIED = ("bert", "llama")
_CONVNEXT = re.compile(r"\.stages\.#\.blocks\.#\.mlp\.fc2$")


def with_usual_forms(ffns: Sequence[LayerFfn], code: Code, config: Config) -> list[LayerFfn]:
    innermost_first = sorted(code.towers, key=lambda tower: -len(tower.path))

    def decided(ffn: LayerFfn) -> LayerFfn:
        tower = next((tower for tower in innermost_first if ffn.path.startswith(f"{tower.path}.")), None)
        if tower is None or tower.library == "timm":
            return ffn
        read = code.ffns.get(matrix_name(ffn.down.weight.name))
        if read and (read.decision.value.is_known or read.has_odd_form or tower.library == "other"):
            return ffn
        if ffn.form.is_known and _has_its_own_keys(ffn, config):
            return ffn
        decision = _of_transformers(ffn, tower) if tower.library == "transformers" else _of_package(ffn, tower)
        shapes = (evidence for evidence in ffn.evidence if evidence.kind == "shapes")
        return replace(ffn, **form_fields(decision), evidence=(*shapes, *decision.evidence))

    return list(map(decided, ffns))


def _has_its_own_keys(ffn: LayerFfn, config: Config) -> bool:
    """Whether its part of the config is a copy of the tower's config, and not about another stack."""
    named, own = tower_named(".".join(ffn.scope)), tower_named(ffn.path)
    has_its_size = ffn.hidden_size in part_of(config, ffn.scope).values()
    if named and own:
        return named == own
    return has_its_size and (bool(ffn.scope) or own in (None, "text"))


def _of_transformers(ffn: LayerFfn, tower: Tower) -> Decision[Form]:
    if "activation" in tower.arguments:
        return _unknown(ffn, f"the code changes it in the config that {tower.built_at} loads", tower)
    if isinstance(config := tower.arguments.get("config"), dict):
        form = _form_in_catalog(tower.name, config, ffn)
        if not form or not form.is_known:
            return _unknown(ffn, f"the catalog has no such FFN for the {tower.name} of {tower.built_at}", tower)
        text = f"{tower.name} has {form.activation} with the config that {tower.built_at} gives it"
        return Decision(form, (Evidence("catalog", text),), tower.doubts)
    source = str(tower.arguments["source"])
    for model_type, reason in _likely_types(tower, source):
        if form := _form_in_catalog(model_type, {}, ffn):
            text = f"{form.activation} is the default of {model_type}, {reason}"
            if form.activation == "quick_gelu" and "laion" in source.lower():
                form, text = Form(False, "gelu"), f"LAION's CLIP models have gelu, and {tower.built_at} loads one"
            return Decision(form, (Evidence("default", printable(text)),), tower.doubts)
    return _unknown(ffn, f"{tower.built_at} loads a model of a type that is not known", tower)


def _likely_types(tower: Tower, source: str) -> Iterator[tuple[str, str]]:
    """Each with the reason, the likeliest first."""
    if tower.name:
        yield tower.name, f"which {tower.built_at} loads"
        return
    words = re.findall(r"[a-z]+|\d+", source.rstrip("/").rpartition("/")[2].lower())
    types = {re.sub("[-_]", "", model_type): model_type for model_type in measured("ffns.json").types}
    for start in range(len(words)):
        for stop in range(len(words), start, -1):
            if model_type := types.get("".join(words[start:stop])):
                yield model_type, f"which {source} is by its name"
    for model_type in _MUCH_COPIED:
        yield model_type, "whose tensors have the same names"


def _form_in_catalog(model_type: str, config: Config, ffn: LayerFfn) -> Form | None:
    """That of the catalog's sites with the same names within a layer, if they agree."""
    down = pattern_of(matrix_name(ffn.down.weight.name)).rpartition(NUMBER)[2]
    sites = (site for entry in entries_for(model_type) for site in entry.sites if not site.when)
    fitting = (site for site in sites if pattern_of(f"{site.at}.{site.down}").rpartition(NUMBER)[2] == down)
    alike = (site for site in fitting if (site.gated, bool(site.fused)) == (ffn.has_gate, bool(ffn.fused)))
    # The config may be that of one tower of the type, as for `CLIPVisionModel`.
    forms = {
        by_catalog(dict.fromkeys(site.scope, config) | config, site, model_type, ffn.layer).value for site in alike
    }
    return forms.pop() if len(forms) == 1 else None


def _of_package(ffn: LayerFfn, tower: Tower) -> Decision[Form]:
    activation = _activation_in_open_clip(ffn, tower.arguments) if tower.name == "open_clip" else None
    if activation is None:
        return _unknown(ffn, f"{tower.built_at} has {tower.name[:80]} build it, which is not followed", tower)
    evidence = Evidence("default", f"{activation} is usual in open_clip, with which {tower.built_at} builds it")
    return Decision(Form(False, activation), (evidence,), (*tower.doubts, "open_clip's config for it was not read"))


def _activation_in_open_clip(ffn: LayerFfn, arguments: dict[str, object]) -> str | None:
    """Of its own transformer, and of timm's ConvNeXt. Its other towers differ from model to model."""
    down = pattern_of(matrix_name(ffn.down.weight.name))
    if ffn.has_gate or "act_layer" in arguments:
        return None
    if _CONVNEXT.search(down):
        return "gelu"
    if not down.endswith(".resblocks.#.mlp.c_proj"):
        return None
    name = str(arguments.get("model_name", NOT_KNOWN)).lower()
    is_forced = arguments.get("force_quick_gelu", arguments.get("quick_gelu", False))
    if is_forced is True or "quickgelu" in name:
        return "quick_gelu"
    # Its releases differ in what they build for OpenAI's weights, and SigLIP 2 has another GELU for text.
    is_open = is_forced is not False or arguments.get("pretrained") == "openai" or "siglip2" in name
    return None if is_open or name == NOT_KNOWN else "gelu"


def _unknown(ffn: LayerFfn, reason: str, tower: Tower) -> Decision[Form]:
    return Decision(Form(ffn.has_gate, None), doubts=(printable(f"the activation is unknown: {reason}"), *tower.doubts))
