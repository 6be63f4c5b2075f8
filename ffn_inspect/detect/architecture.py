"""The catalog's sites for one config, and which of them describes a given block."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.catalog import Entry, Setting, Site, entries_for
from ffn_inspect.detect.catalog.sizes import sizes_for
from ffn_inspect.detect.catalog.special_cases import HEEDING_OLD_DICTS, t5_is_gated
from ffn_inspect.detect.config import (
    MOST_SCOPES,
    Config,
    Scope,
    all_scopes,
    dotted,
    has_own_code,
    lookup,
    model_type_of,
    part_of,
    quoted,
)
from ffn_inspect.detect.names import NUMBER, Names, tower_named

_BACKBONE = ("backbone_config",)


class Known(Struct, frozen=True):
    """A site, and how far it can be trusted for this config."""

    site: Site
    model_type: str
    source: str
    overridden: bool  # the config points at code of its own, which the catalog has not seen
    doubts: tuple[str, ...] = ()  # other ways in which the config leaves what the catalog has seen


class Architecture(Struct, frozen=True):
    config: Config  # with a flat config's keys also under `text_config`, where the catalog expects them there
    known: tuple[Known, ...]
    is_flat: bool = False  # whether `text_config` is such a copy
    from_code: tuple[Known, ...] = ()  # read from the repository's source, under the checkpoint's own names
    outlined: tuple[tuple[str, Names], ...] = ()  # the paths at which it chains matrices in a way that is not followed
    other_matrices: frozenset[str] = frozenset()  # the patterns of those that it builds, and that are in no FFN
    feeders: frozenset[str] = frozenset()  # the tensors of norms that it applies to an FFN's input, in the FFN's module
    uses_peft: bool = False  # that source adds adapters itself, so that their tensors are expected

    def nearest(self, pattern: str) -> tuple[int, list[Known]]:
        """The sites that lie where this pattern does, and how many words of their prefix differ.

        Prefixes vary with the head that a model was saved with (`bert.encoder.layer`) and with its age.
        """
        if exact := [known for known in self.from_code if known.site.at == pattern]:
            return 0, exact
        has_towers = any(known.site.scope for known in self.known)
        candidates = [
            (_distance(pattern, known.site.at), known)
            for known in self.known
            if _tail(known.site.at) == _tail(pattern) and (not has_towers or _is_same_tower(pattern, known.site))
        ]
        least = min((distance for distance, _ in candidates), default=0)
        return least, [known for distance, known in candidates if distance == least]


def architecture_of(config: Config) -> Architecture:
    known = _sites_within(config, (), overridden=False) or _known_towers(config)
    if not any(k.site.scope[:1] == _BACKBONE for k in known):  # the census saw one without FFNs, such as a ResNet
        known += _under("backbone", _sites_within(config, _BACKBONE, has_own_code(config)))
    is_flat = "text_config" not in config and any(k.site.scope == ("text_config",) for k in known)
    if is_flat:
        config = config | {"text_config": config}
    known = [k for k in known if all(_is_set_to(config, key, value) for key, value in k.site.when.items())]
    switched = {k.site.at for k in known if k.site.when}
    return Architecture(config, tuple(k for k in known if k.site.when or k.site.at not in switched), is_flat)


def _known_towers(config: Config) -> list[Known]:
    """Those of a known type within a model of an unknown one, whose code may have changed them."""
    towers: dict[Scope, list[Known]] = {}
    for scope in islice(all_scopes(config), 1, MOST_SCOPES):
        if not any(sites and scope[: len(outer)] == outer for outer, sites in towers.items()):
            towers[scope] = _sites_within(config, scope, overridden=True)
    return [known for sites in towers.values() for known in sites]


def _is_set_to(config: Config, key: str, wanted: Any) -> bool:
    value = lookup(config, key)
    if value is None and key.endswith("is_gated_act"):
        value = t5_is_gated(config, key)
    if isinstance(wanted, bool) and value is not None:
        return bool(value) == wanted  # as Python reads it, to which the string "false" is true
    return bool(value == wanted)


def _sites_within(config: Config, scope: Scope, overridden: bool) -> list[Known]:
    """The sites of the model at `scope`. A tower that may be of any type, as LLaVA's are, takes those of its own."""
    part = part_of(config, scope)
    model_type = model_type_of(part)
    entries = entries_for(model_type)
    overridden = (overridden or has_own_code(part)) and not any(entry.own_code for entry in entries)
    caveats = tuple(
        f"{quoted(config, dotted(scope, key))}: {text}"
        for entry in entries
        for key, text in entry.caveats.items()
        if part.get(key)
    )
    known: list[Known] = []
    swapped: set[Scope] = set()
    for entry, own_site in ((each, site) for each in entries for site in each.sites):
        site = _rescoped(own_site, (), scope)
        if site.scope != scope and model_type in HEEDING_OLD_DICTS and _has_old_dict(config, site.scope):
            site = _rescoped(site, site.scope, _old_dict(site.scope))
        towers = [(site.scope[: len(scope) + 1], site.outer_type), (site.scope, site.scope_type)]
        free = [(tower, part_of(config, tower), kind) for tower, kind in towers if kind]
        other = next((tower for tower, its, kind in free if model_type_of(its) not in (None, kind)), None)
        if other is None:
            has_code = any(has_own_code(its) for _, its, _ in free)
            doubts = (*caveats, *_missing_tower(config, site, str(model_type), entry))
            known.append(Known(site, str(model_type), entry.source, overridden or has_code, doubts))
        elif other not in swapped:
            swapped.add(other)
            prefix = site.at.removeprefix("model.").partition(".")[0]
            known += _under(prefix, _sites_within(config, other, overridden))
    return known


def _under(prefix: str, sites: list[Known]) -> list[Known]:
    return [replace(known, site=replace(known.site, at=f"{prefix}.{known.site.at}")) for known in sites]


def _old_dict(scope: Scope) -> Scope:
    return (*scope[:-1], f"{scope[-1]}_dict")


def _has_old_dict(config: Config, scope: Scope) -> bool:
    return isinstance(lookup(config, _old_dict(scope)), dict)


def _missing_tower(config: Config, site: Site, model_type: str, entry: Entry) -> Iterator[str]:
    """A tower without a config gets one of its model's choosing, and only some models read its keys from the top."""
    if entry.own_code or not site.activation.keys or isinstance(lookup(config, site.scope), dict):
        return
    if site.scope != ("text_config",) or not any(row.flat for row in sizes_for(model_type)):
        yield f"{'.'.join(site.scope)} is missing, and {model_type} may fill it with other values"


def _rescoped(site: Site, old: Scope, new: Scope) -> Site:
    """The site as it is when the part of the config at `old` lies at `new`."""
    if old == new:
        return site

    def key_at(key: str) -> str:
        return dotted(new, key.removeprefix(dotted(old, "")))

    def moved(setting: Setting) -> Setting:
        return replace(setting, keys=tuple(map(key_at, setting.keys)))

    return replace(
        site,
        scope=new + site.scope[len(old) :],
        when={key_at(key): value for key, value in site.when.items()},
        activation=moved(site.activation),
        constants={name: moved(setting) for name, setting in site.constants.items()},
        norm=site.norm and replace(site.norm, eps=site.norm.eps and moved(site.norm.eps)),
        multipliers=site.multipliers and key_at(site.multipliers),
        sparsity=site.sparsity and key_at(site.sparsity),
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
