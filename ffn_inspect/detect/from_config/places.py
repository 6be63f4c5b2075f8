"""Where a config implies FFNs: at the catalog's sites, and where the catalog is silent, by what the keys suggest."""

import re
from collections.abc import Iterator
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.architecture import Architecture, Known
from ffn_inspect.detect.catalog.loading import loader_named, site_name
from ffn_inspect.detect.catalog.sizes import Sizes, sizes_for
from ffn_inspect.detect.config import MOST_SCOPES, Config, Scope, all_scopes, lookup, model_type_of, part_of
from ffn_inspect.detect.from_config.usual_keys import usual_sizes
from ffn_inspect.detect.layer_ffn import Role
from ffn_inspect.detect.names import NUMBER, without_expert
from ffn_inspect.detect.roles import role_of

_USUAL_MODULES: dict[Role, str] = {
    "dense": "mlp",
    "routed_experts": "mlp.experts",
    "shared_experts": "mlp.shared_experts",
}


class Place(Struct, frozen=True):
    known: Known | None
    scope: Scope
    role: Role
    row: Sizes
    is_catalogued: bool  # whether the row is the catalog's, or else a guess
    top: Scope = ()  # where the config of the site's model type lies

    @property
    def at(self) -> str:
        return self.known.site.at if self.known else self.row.at

    @property
    def stack(self) -> str:
        return self.at.partition(f".{NUMBER}")[0]

    @property
    def module(self) -> str:
        return self.row.module or without_expert(self.at.partition(f".{NUMBER}")[2].removeprefix("."))


def places_of(architecture: Architecture) -> list[Place]:
    config = architecture.config
    known = architecture.known
    places = [place for k in known if _is_built(config, k) for place in _at_site(architecture, k)]
    covered = {_without_dict(k.site.scope) for k in known}
    for scope in islice(all_scopes(config), MOST_SCOPES):
        if architecture.is_flat and scope[:1] == ("text_config",):  # a copy of the whole, with its towers
            continue
        if _without_dict(scope) not in covered and (scope or not known) and _is_a_tower(config, scope):
            places += _by_rules(config, scope)
    return places


def _without_dict(scope: Scope) -> Scope:
    """Older configs describe a tower twice, in `text_config` and in `text_config_dict`."""
    return tuple(key.removesuffix("_dict") for key in scope)


def _is_built(config: Config, known: Known) -> bool:
    """A tower without a config may well be left out, and some classes hold only some of a model's stacks."""
    classes, at = str(config.get("architectures")), known.site.at
    if known.site.resaved or not isinstance(lookup(config, known.site.scope), dict):
        return False
    loader = loader_named(config)
    if loader and site_name(known.site) in loader.lacks and not known.overridden:
        return False
    if re.search("Encoder(Model)?'", classes) and re.search(r"(^|\.)decoder\.", at):
        return False
    return not (
        "ForCausalLM" in classes and at.startswith("model.encoder.") and config.get("is_encoder_decoder") is False
    )


def _at_site(architecture: Architecture, known: Known) -> Iterator[Place]:
    config, site = architecture.config, known.site
    part = part_of(config, site.scope)
    top, rows = _rows_for(config, known)
    for row in rows:
        role = role_of(f"{row.at}.{site.up}", int(row.experts is not None))
        was_flat = architecture.is_flat and site.scope == ("text_config",)
        is_catalogued = row.flat or not was_flat
        usual = usual_sizes(part, site.at, role) if known.overridden or not is_catalogued else None
        if usual:
            row = _with_declared_keys(row, usual, part)
        yield Place(known, site.scope, role, row, is_catalogued, top)
    role = role_of(f"{site.at}.{site.up}", int("expert" in site.at))
    usual = None if rows else usual_sizes(part, site.at, role)
    if usual:
        # Stages do not have the config's own sizes, and nor does a site that the census found no row for.
        if site.at.count(NUMBER) > 1 or sizes_for(known.model_type):
            usual = replace(usual, hidden_size="", intermediate_size="", depth="")
        yield Place(known, site.scope, role, usual, is_catalogued=False)


def _rows_for(config: Config, known: Known) -> tuple[Scope, list[Sizes]]:
    """The site's own rows, or else those of its tower's type, and where the config of their model type lies."""
    site = known.site
    rows = [row for row in sizes_for(known.model_type) if f".{site.at}".endswith(f".{row.at}")]
    tops = (site.scope[:length] for length in range(len(site.scope) + 1))
    top = next((top for top in tops if model_type_of(part_of(config, top)) == known.model_type), ())
    if not rows and site.scope_type:
        within_layer = site.at.partition(NUMBER)[2]
        top, rows = site.scope, [row for row in sizes_for(site.scope_type) if row.at.endswith(NUMBER + within_layer)]
    longest = max((len(row.at) for row in rows), default=0)
    return top, [row for row in rows if len(row.at) == longest and [*row.when.values()] == [*site.when.values()]]


def _with_declared_keys(row: Sizes, usual: Sizes, part: Config) -> Sizes:
    """Other code may read other keys, so one that is there is a better guess than transformers' default."""
    products = {
        field: getattr(usual, field)
        for field in ("hidden_size", "intermediate_size", "experts", "depth")
        if getattr(usual, field) and getattr(row, field) and not part.get(getattr(row, field).split(" * ")[-1])
    }
    return replace(row, **products, layer_keys=(*row.layer_keys, *usual.layer_keys))


def _is_a_tower(config: Config, scope: Scope) -> bool:
    """Projectors and wrappers have sizes too, but no layers. A pure state-space model has both, but no FFN."""
    part = part_of(config, scope)
    row = usual_sizes(part, "", "dense")
    is_state_space = "state_size" in part and "num_attention_heads" not in part
    return bool(row and row.depth and (row.hidden_size or row.intermediate_size)) and not is_state_space


def _by_rules(config: Config, scope: Scope) -> Iterator[Place]:
    part = part_of(config, scope)
    prefix = [word.removesuffix("_config") for word in scope]
    for side in (["encoder"], ["decoder"]) if part.get("is_encoder_decoder") is True else ([],):
        for role, module in _USUAL_MODULES.items():
            if row := usual_sizes(part, ".".join([*prefix, *side, "layers", NUMBER, module]), role):
                yield Place(None, scope, role, row, is_catalogued=False)
