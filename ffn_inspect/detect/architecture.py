"""The catalog's sites for one config, and which of them describes a given block."""

from collections import Counter
from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.catalog import Setting, Site, entry_for
from ffn_inspect.detect.config import Config, Scope, dotted, has_own_code, lookup, model_type_of, part_of
from ffn_inspect.detect.names import NUMBER, tower_named


class Known(Struct, frozen=True):
    """A site, and how far it can be trusted for this config."""

    site: Site
    model_type: str
    source: str
    overridden: bool  # the config points at code of its own, which the catalog has not seen


class Architecture(Struct, frozen=True):
    config: Config  # with a flat config's keys also under `text_config`, where the catalog expects them there
    known: tuple[Known, ...]

    def nearest(self, pattern: str) -> tuple[int, list[Known]]:
        """The sites that lie where this pattern does, and how many words of their prefix differ.

        Prefixes vary with the head that a model was saved with (`bert.encoder.layer`) and with its age.
        """
        has_towers = any(known.site.scope for known in self.known)
        candidates = [
            (_distance(pattern, known.site.at), known)
            for known in self.known
            if _tail(known.site.at) == _tail(pattern) and (not has_towers or _is_same_tower(pattern, known.site))
        ]
        least = min((distance for distance, _ in candidates), default=0)
        return least, [known for distance, known in candidates if distance == least]


def architecture_of(config: Config) -> Architecture:
    known = sites_within(config, (), overridden=False)
    if "text_config" not in config and any(k.site.scope == ("text_config",) for k in known):
        config = config | {"text_config": config}
    known = [k for k in known if all(_switch(config, key) == value for key, value in k.site.when.items())]
    switched = {k.site.at for k in known if k.site.when}
    return Architecture(config, tuple(k for k in known if k.site.when or k.site.at not in switched))


def _switch(config: Config, key: str) -> Any:
    value = lookup(config, key)
    if value is None and key.endswith("is_gated_act"):  # T5 derives it, and only newer configs store it
        projection = lookup(config, key.replace("is_gated_act", "feed_forward_proj"))
        return projection.startswith("gated") if isinstance(projection, str) else None
    return value


def sites_within(config: Config, scope: Scope, overridden: bool) -> list[Known]:
    """The sites of the model at `scope`. A tower that may be of any type, as LLaVA's are, takes those of its own."""
    part = part_of(config, scope)
    model_type = model_type_of(part)
    entry = entry_for(model_type)
    if entry is None:
        return []
    overridden = (overridden or has_own_code(part)) and not entry.own_code
    known: list[Known] = []
    swapped: set[Scope] = set()
    for site in (_moved(site, scope) for site in entry.sites):
        tower = part_of(config, site.scope)
        if site.scope_type is None or model_type_of(tower) in (None, site.scope_type):
            has_code = site.scope_type is not None and has_own_code(tower)
            known.append(Known(site, str(model_type), entry.source, overridden or has_code))
        elif site.scope not in swapped:
            swapped.add(site.scope)
            prefix = site.at.removeprefix("model.").partition(".")[0]
            inner = sites_within(config, site.scope, overridden)
            known += [replace(k, site=replace(k.site, at=f"{prefix}.{k.site.at}")) for k in inner]
    return known


def _moved(site: Site, scope: Scope) -> Site:
    """The site as it is when its model's config is nested at `scope`."""
    if not scope:
        return site

    def moved(setting: Setting) -> Setting:
        return replace(setting, keys=tuple(dotted(scope, key) for key in setting.keys))

    return replace(
        site,
        scope=scope + site.scope,
        when={dotted(scope, key): value for key, value in site.when.items()},
        activation=moved(site.activation),
        constants={name: moved(setting) for name, setting in site.constants.items()},
        norm=site.norm and replace(site.norm, eps=site.norm.eps and moved(site.norm.eps)),
        multipliers=site.multipliers and dotted(scope, site.multipliers),
        sparsity=site.sparsity and dotted(scope, site.sparsity),
    )


def _is_same_tower(pattern: str, site: Site) -> bool:
    """A path that names no tower is the text model's, unless the site's own path names none either."""
    ours, theirs = tower_named(pattern), tower_named(dotted(site.scope, site.at)) or "text"
    return ours == theirs if ours else theirs == "text" or not tower_named(site.at)


@cache
def _tail(pattern: str) -> str:
    """From the word before the first number on."""
    prefix, _, rest = pattern.partition(NUMBER)
    return prefix.rstrip(".").rpartition(".")[2] + rest


@cache
def _distance(first: str, second: str) -> int:
    ours, theirs = (Counter(pattern.partition(NUMBER)[0].split(".")) for pattern in (first, second))
    differing = (ours - theirs) + (theirs - ours)
    # Wrappers come and go; any other word tells more.
    return sum(count * (1 if word.endswith("model") else 4) for word, count in differing.items())
