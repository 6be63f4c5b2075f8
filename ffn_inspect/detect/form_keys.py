"""Decide a block's form from the config: by the catalog's rule, or else by what the keys usually mean."""

from typing import Any

from msgspec.structs import replace

from ffn_inspect.detect.catalog import Setting, Site
from ffn_inspect.detect.config import Config, Scope, dotted, is_null, is_number, lookup, part_of, quoted
from ffn_inspect.detect.evidence import Decision, Evidence, key_evidence
from ffn_inspect.detect.names import side_of
from ffn_inspect.forms import Form, activation_named

# Most specific first.
ACTIVATION_KEYS = (
    "mlp_hidden_act",
    "dense_act_fn",
    "feed_forward_proj",
    "ff_activation",
    "ffn_config.ffn_act_fn.name",
    "hidden_activation",
    "hidden_act",
    "activation_function",
    "activation_fn",
    "activation_func",
    "activation_fn_name",
    "activation_type",
    "activation",
    "act_fn",
    "afn",
)
_CONSTANT_KEYS = {
    "limit": ("swiglu_limit", "gegelu_limit"),
    "alpha": ("swiglu_alpha",),
    "beta": ("activation_situ_beta", "mlp_gate_softcap"),
    "linear_beta": ("activation_situ_linear_beta", "mlp_up_softcap"),
}
_LIMIT_LISTS = {
    "routed_experts": ("swiglu_limits", "expert_swiglu_limit_list"),
    "shared_experts": ("swiglu_limits_shared", "share_expert_swiglu_limit_list"),
}
# Values that name a whole form. `gated-gelu` is T5's, which has always meant the tanh approximation.
_FORM_SPELLINGS = {
    "swiglu": "silu",
    "swigluoai": "silu",
    "geglu": "gelu",
    "reglu": "relu",
    "glu": "sigmoid",
    "gated-gelu": "gelu_tanh",
    "gelu-approximate": "gelu_tanh",
}


def activation_meant(value: Any) -> str | None:
    """The activation that a config value usually stands for."""
    if not isinstance(value, str) or len(value) > 40:
        return None
    return _FORM_SPELLINGS.get(value.lower()) or activation_named(value.removeprefix("gated-"))


def _names_a_whole_form(key: str, value: Any) -> bool:
    """Only T5's key takes such a name. Elsewhere it is meant for other code than the catalog knows."""
    return activation_named(str(value)) is None and not key.endswith("feed_forward_proj")


def ruling_key(config: Config, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if lookup(config, key) is not None), None)


def setting_value(config: Config, setting: Setting) -> Any:
    key = ruling_key(config, setting.keys)
    return lookup(config, key) if key else setting.default


def by_catalog(config: Config, site: Site, model_type: str, layer: int) -> Decision[Form]:
    key = ruling_key(config, site.activation.keys)
    if key is None:
        activation, evidence = _built_in_activation(site.activation, model_type)
    else:
        activation, evidence = _configured_activation(config, key, site.activation, model_type)
    if activation is None or (activation == "situ" and "beta" not in site.constants):
        reason = f"{quoted(config, key)} is not an activation that {model_type} has" if key else "no key names one"
        return _unknown_activation(site.gated, reason, key)
    decision = Decision(Form(site.gated, activation), (evidence,), key=key)
    return _with_constants(config, decision, site.constants, layer)


def _built_in_activation(setting: Setting, model_type: str) -> tuple[str | None, Evidence]:
    activation = None if setting.default is None else str(setting.default)
    if not setting.keys:
        return activation, Evidence("catalog", f"{model_type} hard-codes {activation}")
    key = setting.keys[0]
    return activation, Evidence("default", f"{activation} is the default of {model_type}; {key} is not declared", key)


def _configured_activation(config: Config, key: str, setting: Setting, model_type: str) -> tuple[str | None, Evidence]:
    value, evidence = lookup(config, key), key_evidence(config, key)
    usual = activation_meant(value)
    activation = setting.spellings.get(str(value), None if setting.closed else usual)
    if activation != usual:
        return activation, replace(evidence, text=f"{evidence.text}, which {model_type} takes to mean {activation}")
    if str(value) not in setting.spellings and _names_a_whole_form(key, value):
        return None, evidence
    return activation, evidence


def _unknown_activation(gated: bool, reason: str, key: str | None) -> Decision[Form]:
    return Decision(Form(gated, None), doubts=(f"the activation is unknown: {reason}",), key=key)


def by_rules(config: Config, scope: Scope, stack: str, role: str, gated: bool, layer: int) -> Decision[Form]:
    side = side_of(stack)
    sided = (f"{side}_hidden_act", f"{side}_activation_function") if side else ()
    key = ruling_key(config, tuple(dotted(scope, key) for key in (*sided, *ACTIVATION_KEYS)))
    if key is None and "architecture" in config and "pretrained_cfg" in config:
        return _unknown_activation(gated, f"timm's code chooses it for {quoted(config, 'architecture')}", key)
    if key is None:
        return _unknown_activation(gated, "no config key names one", key)
    activation = activation_meant(lookup(config, key))
    if activation is None or (activation == "situ" and not gated):
        return _unknown_activation(gated, quoted(config, key), key)
    constants = _usual_constants(config, scope, role, activation, lookup(config, key)) if gated else {}
    if "beta" in constants:
        activation = "situ"
    decision = Decision(Form(gated, activation), (key_evidence(config, key),), key=key)
    decision = _with_constants(config, decision, constants, layer)
    if not decision.value.limit:
        return decision
    clamp = decision.value.clamp
    doubt = f"the config gives a limit but not its place; most models with this key clamp {clamp} the activation"
    return replace(decision, doubts=(*decision.doubts, doubt))


def constants_vary_by_layer(config: Config, scope: Scope, site: Site | None) -> bool:
    """A list of constants is the only way in which a config gives its layers different forms."""
    keys = [dotted(scope, key) for usual in (*_CONSTANT_KEYS.values(), *_LIMIT_LISTS.values()) for key in usual]
    if site:
        keys += [key for setting in site.constants.values() for key in setting.keys]
    return any(isinstance(lookup(config, key), list) for key in keys)


def _usual_constants(config: Config, scope: Scope, role: str, activation: str, spelling: str) -> dict[str, Setting]:
    def declared(keys: tuple[str, ...]) -> Setting | None:
        key = ruling_key(config, tuple(dotted(scope, key) for key in keys))
        return Setting(keys=(key,)) if key else None

    found = {name: setting for name, keys in _CONSTANT_KEYS.items() if (setting := declared(keys))}
    if activation != "situ" and (activation != "silu" or "beta" not in found):
        found = {name: setting for name, setting in found.items() if "beta" not in name}
    if activation != "silu":
        found.pop("alpha", None)
    elif spelling == "swigluoai" or "alpha" in found:
        found = {"alpha": Setting(default=1.702), "up_offset": Setting(default=1.0)} | found
    if by_layer := declared(_LIMIT_LISTS.get(role, ())):
        found |= {"limit": by_layer, "clamp": Setting(default="after")}
    found.setdefault("clamp", Setting(default="before"))
    return found


def _with_constants(
    config: Config, decision: Decision[Form], settings: dict[str, Setting], layer: int
) -> Decision[Form]:
    constants: dict[str, Any] = {}
    evidence, doubts = list(decision.evidence), []
    unknown = Form(decision.value.gated, None)
    for name, setting in settings.items():
        key, value = ruling_key(config, setting.keys), setting_value(config, setting)
        empty = [key for key in setting.keys if is_null(config, key) or lookup(config, key) == 0]
        if setting.default and empty:
            said = quoted(config, empty[0])
            doubts.append(f"{said} is no usable {name}; code may refuse it, apply it or drop the {name}")
        is_by_layer = isinstance(value, list)
        if is_by_layer:
            value = value[layer] if layer < len(value) else None
        if name == "clamp" or not value or value == float("inf"):
            continue
        if not is_number(value) or value < 0:
            return replace(decision, value=unknown, doubts=(f"the {name} is unknown: {quoted(config, str(key))}",))
        constants[name] = float(value)
        if is_by_layer:
            evidence.append(Evidence("key", f"{key} gives each layer its {name}", key))
        elif key:
            evidence.append(key_evidence(config, key))
        elif setting.keys:
            evidence.append(Evidence("default", f"{name} {value} is the default, not declared", setting.keys[0]))
        else:
            evidence.append(Evidence("catalog", f"{name} {value:g} goes with this form, and has no key"))
    if "limit" in constants:
        constants["clamp"] = setting_value(config, settings["clamp"])
    if constants.get("alpha") == 1:
        del constants["alpha"]
    if decision.value.activation == "situ" and "beta" not in constants:
        return replace(decision, value=unknown, doubts=("SiTU's cap on the gate is not given",))
    return Decision(replace(decision.value, **constants), tuple(evidence), tuple(doubts), decision.key)


def ignored_keys(config: Config, scope: Scope, decision: Decision[Form], in_use: set[str]) -> tuple[str, ...]:
    """The keys that would lead a reader of the config to another form than the one that is computed."""
    part, form = part_of(config, scope), decision.value
    misleading = [key for key in ACTIVATION_KEYS if activation_meant(lookup(part, key)) not in (None, form.activation)]
    if form.gated and form.limit is None:
        misleading += [key for key in _CONSTANT_KEYS["limit"] if part.get(key)]
    paths = (dotted(scope, key) for key in misleading)
    return tuple(path for path in paths if path not in in_use and path != decision.key) if form.activation else ()
