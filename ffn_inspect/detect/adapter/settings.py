"""What the keys of an adapter_config.json mean to peft 0.22, which also loads the adapters of its earlier releases."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ffn_inspect.checkpoint.adapter import Scale
from ffn_inspect.matching import Matcher

_FLAGS = ("use_rslora", "use_dora", "fan_in_fan_out", "lora_bias")
_MODULE_LISTS = ("target_modules", "exclude_modules", "target_parameters")
_READ = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "layers_to_transform", "init_lora_weights"}
_HARMLESS = {
    # These describe the adapter.
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"),
    # These matter only to training, or to how the same products are laid out on devices.
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_config", "megatron_core", "velora_config"),
    # These say which tensors were saved, and the tensors say that too.
    *("bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "layers_pattern"),
    # These count only where `init_lora_weights` or `use_qalora` switches them on.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
}
_KNOWN = {*_READ, *_FLAGS, *_MODULE_LISTS, *_HARMLESS}
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_VARIANTS = {
    "alora_invocation_tokens": "makes it an aLoRA, which acts only after those tokens",
    "layer_replication": "repeats layers of the base",
    "use_qalora": "makes it a QA-LoRA, which pools its inputs",
    "use_bdlora": "makes its factors block-diagonal",
    "arrow_config": "routes between several adapters",
    "kasa_config": "makes it a KaSA adapter, which truncates the base",
}
_DEFAULT_RANK = _DEFAULT_ALPHA = 8
_PLAIN_NAME = re.compile(r"[\w.]+")


def unexplained_keys(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each key under which the adapter is not a sum that we compute, with a sentence about it."""
    if config.get("peft_type") != "LORA":
        yield (
            "peft_type",
            f"the adapter's peft_type is {json.dumps(config.get('peft_type')):.40}, and only LORA is applied",
        )
        return
    for key, value in config.items():
        if why := _obstacle(key, value):
            yield key, f"the adapter's {key:.60} {why}"


def _obstacle(key: str, value: Any) -> str | None:
    if key == "init_lora_weights" and value not in _INITS_THAT_KEEP_THE_BASE:
        if str(value).lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
            return f"is {value:.40}, which changes the base as peft loads it; that is not computed"
        return f"is {json.dumps(value):.40}, which is unexplained"
    if not _is_well_formed(key, value):
        return f"is {json.dumps(value):.40}, which peft cannot use"
    # peft writes every key that it has, and a feature that is off as null or false.
    if key in _KNOWN or not value:
        return None
    if key in _VARIANTS:
        return f"{_VARIANTS[key]}; that is not computed"
    return "is unexplained, and may change the FFN"


def _is_well_formed(key: str, value: Any) -> bool:
    if key in ("r", "lora_alpha"):
        return _is_number(value)
    if value is None:
        return True
    if key in ("rank_pattern", "alpha_pattern"):
        return isinstance(value, dict) and all(map(_is_number, value.values()))
    if key in _MODULE_LISTS:
        return isinstance(value, str) or (isinstance(value, list) and all(isinstance(name, str) for name in value))
    if key == "layers_to_transform":
        return isinstance(value, int | list)
    return True


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e30 and not math.isnan(value)


class Settings:
    """Of a config without unexplained keys. Modules are named as in the model that the adapter was trained on."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self._ranks = _Patterns(config.get("rank_pattern") or {})
        self._alphas = _Patterns(config.get("alpha_pattern") or {})
        self._targets = _Selection(config.get("target_modules"))
        self._excluded = _Selection(config.get("exclude_modules"))
        self._parameters = _Selection(config.get("target_parameters"))

    def scale(self, name: str) -> Scale:
        rank = self._ranks.value_for(name, self.config.get("r", _DEFAULT_RANK))
        alpha = self._alphas.value_for(name, self.config.get("lora_alpha", _DEFAULT_ALPHA))
        return Scale(int(rank), alpha, bool(self.config.get("use_rslora")))

    def targets_module(self, name: str) -> bool:
        """peft passes over the tensors of any other."""
        targets, layers = self.config.get("target_modules"), self.config.get("layers_to_transform")
        if self._excluded.has(name):
            return False
        if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
            return True
        if layers not in (None, []) and name not in targets:
            numbers = [int(part) for part in name.split(".") if part.isdecimal() and len(part) < 10]
            if not any(number in (layers if isinstance(layers, list) else [layers]) for number in numbers):
                return False
        return self._targets.has(name)

    def targets_parameter(self, name: str) -> bool:
        return self._parameters.has(name)

    @property
    def peft_version(self) -> tuple[int, ...]:
        """Empty before 0.18, which first wrote it."""
        return tuple(map(int, re.findall(r"\d{1,9}", str(self.config.get("peft_version") or ""))[:3]))

    @property
    def unmatchable(self) -> list[str]:
        """The expressions that were invalid or took too long, so that the answers so far cannot be trusted."""
        matchers = (part.matcher for part in (self._ranks, self._alphas, self._targets, self._excluded))
        return [entry for matcher in matchers for entry in (*matcher.invalid, *matcher.costly)]


class _Patterns:
    """The first key that matches the end of a name gives its value. There may be a plain key for every module."""

    def __init__(self, values: dict[str, float]) -> None:
        self.matcher = Matcher()
        self._values = values
        self._order = {key: at for at, key in enumerate(values)}
        for key in values:
            if not _PLAIN_NAME.fullmatch(key):
                self.matcher.add_regex(key, rf"(.*\.)?({key})$")

    def value_for(self, name: str, default: float) -> float:
        keys = [ending for ending in _endings(name) if ending in self._values]
        if expression := self.matcher.first_regex([name]):
            keys.append(expression)
        return self._values[min(keys, key=self._order.__getitem__)] if keys else default


class _Selection:
    """A list of the ends of names, or one expression for whole names."""

    def __init__(self, entries: str | Sequence[str] | None) -> None:
        self.matcher = Matcher()
        self._endings = set(entries) if isinstance(entries, list) else set()
        if isinstance(entries, str):
            self.matcher.add_regex(entries, entries)

    def has(self, name: str) -> bool:
        return not self._endings.isdisjoint(_endings(name)) or bool(self.matcher.first_regex([name], whole=True))


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[at:]) for at in range(len(parts))]
