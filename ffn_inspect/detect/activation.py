"""Decide a block's form from the config: by the catalog's rule, or else by what the keys usually mean."""

from typing import Any

from msgspec import Struct

from ffn_inspect.detect.catalog import Setting, Site
from ffn_inspect.detect.config import Config, Scope, dotted, is_null, is_number, lookup, part_of, quoted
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


class Decision(Struct, frozen=True):
    form: Form
    key: str | None = None  # the key that decided the activation
    evidence: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()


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


def by_catalog(config: Config, site: Site, model_type: str, layer: int) -> Decision:
    setting, key = site.activation, ruling_key(config, site.activation.keys)
    if key is None:
        activation = None if setting.default is None else str(setting.default)
        evidence = f"{model_type} hard-codes {activation}"
        if setting.keys:
            evidence = f"{activation} is the default of {model_type}; {setting.keys[0]} is not declared"
    else:
        value = lookup(config, key)
        usual = None if setting.closed else activation_meant(value)
        activation = setting.spellings.get(str(value), usual)
        evidence = quoted(config, key)
        if activation != activation_meant(value):
            evidence += f", which {model_type} takes to mean {activation}"
        elif str(value) not in setting.spellings and _names_a_whole_form(key, value):
            activation = None
    if activation is None or (activation == "situ" and "beta" not in site.constants):
        reason = f"{quoted(config, key)} is not an activation that {model_type} has" if key else "no key names one"
        return Decision(Form(site.gated, None), key, doubts=(f"the activation is unknown: {reason}",))
    return _with_constants(config, Decision(Form(site.gated, activation), key, (evidence,)), site.constants, layer)


def by_rules(config: Config, scope: Scope, stack: str, role: str, gated: bool, layer: int) -> Decision:
    side = next((side for side in ("decoder", "encoder") if side in stack), None)
    sided = (f"{side}_hidden_act", f"{side}_activation_function") if side else ()
    key = ruling_key(config, tuple(dotted(scope, key) for key in (*sided, *ACTIVATION_KEYS)))
    if key is None:
        is_timm = "architecture" in config and "pretrained_cfg" in config
        reason = (
            f"timm's code chooses it for {quoted(config, 'architecture')}" if is_timm else "no config key names one"
        )
        return Decision(Form(gated, None), doubts=(f"the activation is unknown: {reason}",))
    activation = activation_meant(lookup(config, key))
    if activation is None or (activation == "situ" and not gated):
        return Decision(Form(gated, None), key, doubts=(f"the activation is unknown: {quoted(config, key)}",))
    constants, doubts = _usual_constants(config, scope, role, activation, lookup(config, key)) if gated else ({}, ())
    activation = "situ" if "beta" in constants else activation
    decision = _with_constants(config, Decision(Form(gated, activation), key, (quoted(config, key),)), constants, layer)
    return Decision(decision.form, key, decision.evidence, decision.doubts + doubts * bool(decision.form.limit))


def _usual_constants(
    config: Config, scope: Scope, role: str, activation: str, spelling: str
) -> tuple[dict[str, Setting], tuple[str, ...]]:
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
    clamp = found.setdefault("clamp", Setting(default="before")).default
    return found, (
        f"the config gives a limit but not its place; most models with this key clamp {clamp} the activation",
    )


def _with_constants(config: Config, decision: Decision, settings: dict[str, Setting], layer: int) -> Decision:
    constants: dict[str, Any] = {}
    evidence, doubts = list(decision.evidence), []
    for name, setting in settings.items():
        key = ruling_key(config, setting.keys)
        value = setting_value(config, setting)
        empty = (k for k in setting.keys if is_null(config, k) or lookup(config, k) == 0)
        if setting.default and (odd := next(empty, None)):
            doubts.append(f"{quoted(config, odd)} is no usable {name}; code may refuse it, apply it or drop the {name}")
        if isinstance(value, list):
            value = value[layer] if layer < len(value) else None
            said = f"{key} gives each layer its {name}"
        else:
            said = quoted(config, key) if key else f"{name} {value} is the default, not declared"
        if name == "clamp" or not value or value == float("inf"):
            continue
        if not is_number(value) or value < 0:
            doubt = f"the {name} is unknown: {quoted(config, str(key))}"
            return Decision(Form(decision.form.gated, None), decision.key, decision.evidence, (doubt,))
        constants[name] = float(value)
        evidence.append(said if setting.keys else f"{name} {value:g} goes with this form, and has no key")
    if "limit" in constants:
        constants["clamp"] = setting_value(config, settings["clamp"])
    if constants.get("alpha") == 1:
        del constants["alpha"]
    if decision.form.activation == "situ" and "beta" not in constants:
        return Decision(Form(True, None), decision.key, decision.evidence, ("SiTU's cap on the gate is not given",))
    form = Form(decision.form.gated, decision.form.activation, **constants)
    return Decision(form, decision.key, tuple(evidence), tuple(doubts))


def ignored_keys(config: Config, scope: Scope, decision: Decision, in_use: set[str]) -> tuple[str, ...]:
    """The keys that would lead a reader of the config to another form than the one that is computed."""
    part, form = part_of(config, scope), decision.form
    misleading = [key for key in ACTIVATION_KEYS if activation_meant(lookup(part, key)) not in (None, form.activation)]
    if form.gated and form.limit is None:
        misleading += [key for key in _CONSTANT_KEYS["limit"] if part.get(key)]
    paths = (dotted(scope, key) for key in misleading)
    return tuple(path for path in paths if path not in in_use and path != decision.key) if form.activation else ()
