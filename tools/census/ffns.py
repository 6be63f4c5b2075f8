"""The step that writes `ffns.json`: where each model type keeps its FFNs, and what decides their form."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional
from transformers import AutoConfig, PreTrainedConfig

from ffn_inspect.detect.catalog import Norm, Setting, Site
from ffn_inspect.detect.config import Config, Scope, dotted, lookup, part_of
from ffn_inspect.detect.names import pattern_of
from fixtures.tiny import tiny_config
from tools.census.observe import Observed
from tools.census.on_disk import Disk
from tools.census.settings import activation_settings, constant_settings
from tools.census.trials import DELETED, Trials, changed, leaves, place_of

FILE = "ffns.json"

_SWITCH = re.compile(r"glu|gated|gelu|silu|relu|(^|_)act|clamp|limit|(mlp|ffn|sub|inner)_?(layer_?)?norm")
_EXTRA_KEYS = {"mlp_multipliers": "multipliers", "activation_sparsity_pattern": "sparsity"}


def measure(model_type: str) -> list[Site]:
    config = without_sparsity(tiny_config(model_type))
    usual = _sites(config)
    sites = list(usual)
    for key, value in leaves(config):
        if isinstance(value, bool) and _SWITCH.search(key.rpartition(".")[2]):
            sites += _switched(config, key, not value, usual)
    return sites


def without_sparsity(config: Config) -> Config:
    """Sparsity mixes channels, which would hide the form."""
    keys = {path: value for path, value in leaves(config) if path.endswith("activation_sparsity_pattern")}
    return changed(config, {path: [0.0] * len(value) for path, value in keys.items()})


def _switched(config: Config, key: str, value: bool, usual: list[Site]) -> list[Site]:
    try:
        sites = _sites(changed(config, {key: value}))
    except Exception:  # transformers refuses the combination
        return []
    places = {site.at for site in sites if site not in usual}
    return [replace(site, when=site.when | {key: value}) for site in sites if site.at in places]


def _sites(config: Config) -> list[Site]:
    trials = Trials(config)
    if not trials.observed:
        return []
    activations = activation_settings(trials)
    constants, unexplained = constant_settings(trials)
    disks = Disk(trials.model), Disk(trials.model, resaved=True)
    sites: dict[Any, Site] = {}
    for resaved, disk in enumerate(disks):
        for seen in trials.observed:
            place, layout = place_of(seen.chain), disk.layout(seen)
            if trials.base[place] is None:
                continue
            scope, scope_type = _scope(trials.model, seen.chain.owner)
            other_keys = unexplained[place]
            site = Site(
                at=pattern_of(layout.path),
                when={key: lookup(config, key) for key in other_keys if key.rpartition(".")[2] not in _EXTRA_KEYS},
                resaved=bool(resaved),
                scope=scope,
                scope_type=scope_type,
                gate=layout.gate,
                up=layout.up,
                down=layout.down,
                fused=layout.fused,
                transposed=layout.transposed,  # type: ignore[arg-type]
                end_to_end=layout.end_to_end,
                activation=activations[place],
                constants=constants[place],
                norm=_norm(trials, seen, scope),
                **{_EXTRA_KEYS[last]: key for key in other_keys if (last := key.rpartition(".")[2]) in _EXTRA_KEYS},  # type: ignore[arg-type]
            )
            # A layout that differs only in its prefix needs no site of its own.
            within_layer = re.sub(r".*?(\w+\.#)", r"\1", site.at, count=1)
            sites.setdefault((place, within_layer, site.names, site.transposed), site)
    return [site for at, site in enumerate(sites.values()) if site not in list(sites.values())[:at]]


def _scope(model: nn.Module, owner: str) -> tuple[Scope, str | None]:
    """The part of the config that the innermost model around this module was built from."""
    parts = list(_parts(model.config, (), None))  # type: ignore[arg-type]
    words = owner.split(".")
    for length in range(len(words), -1, -1):
        config = getattr(model.get_submodule(".".join(words[:length])), "config", None)
        if isinstance(config, PreTrainedConfig):
            same = [part for part in parts if part[0] is config]
            alike = [part for part in parts if type(part[0]) is type(config)]
            if same or alike:
                _, scope, scope_type = (same or alike)[0]
                return scope, scope_type
    return (), None


def _parts(config: PreTrainedConfig, scope: Scope, scope_type: str | None) -> Iterator[tuple[Any, Scope, str | None]]:
    yield config, scope, scope_type
    for key, kind in config.sub_configs.items():
        if isinstance(part := getattr(config, key, None), PreTrainedConfig):
            yield from _parts(part, (*scope, key), part.model_type if kind is AutoConfig else None)


def _norm(trials: Trials, seen: Observed, scope: Scope) -> Norm | None:
    if seen.norm is None:
        return None
    eps = getattr(seen.norm, "variance_epsilon", None) or getattr(seen.norm, "eps", None)
    weight, h = getattr(seen.norm, "weight", 1), torch.randn(4, seen.down.shape[1]) + 1
    for name, formula in (("rms", functional.rms_norm), ("layer", functional.layer_norm)):
        if eps and "Batch" not in type(seen.norm).__name__:
            if torch.allclose(seen.norm(h), formula(h, h.shape[1:], eps=eps) * weight, atol=1e-5):
                return Norm(type=name, eps=_eps_setting(trials, seen, scope, eps))  # type: ignore[arg-type]
    return Norm(type="other")


def _eps_setting(trials: Trials, seen: Observed, scope: Scope, eps: float) -> Setting:
    def eps_with(changes: dict[str, Any]) -> float:
        norm = next(o.norm for o in Trials(changed(trials.config, changes)).observed if o.chain == seen.chain)
        return float(getattr(norm, "variance_epsilon", None) or norm.eps)  # type: ignore[union-attr, arg-type]

    for key in (dotted(scope, key) for key in part_of(trials.config, scope) if "eps" in key):
        if eps_with({key: 0.125}) == 0.125:
            return Setting(keys=(key,), default=eps_with({key: DELETED}))
    return Setting(default=eps)
