"""A model's row of the catalog: its usual sites, and what its constructor's arguments do to them."""

import inspect
import re
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from msgspec.structs import replace
from torch import nn

from ffn_inspect.compute.model_code.library_models import hollow_model
from ffn_inspect.detect.catalog.libraries import Library, LibraryRow, LibrarySite, Option, Variant
from ffn_inspect.detect.names import is_numbered, pattern_of
from ffn_inspect.groups import by_key
from ffn_inspect.params.parameter_kinds import is_buffer_by_rules
from fixtures.libraries import DIFFUSERS_ARGUMENTS
from tools.census.libraries.observe import NAMED_FFN, holders_in, matrices_of, observe

Sites = tuple[LibrarySite, ...]

_ACTIVATION_KEY = re.compile(r"(^|_)(act|activation|nonlinearity|non_linearity)(_|$)|(ff|ffn|mlp)_type")
_ACTIVATIONS = {
    "diffusers": (
        "geglu",
        "gelu",
        "gelu-approximate",
        "geglu-approximate",
        "swiglu",
        "linear-silu",
        "silu",
        "relu",
        "relu2",
    ),
    "timm": ("gelu", "gelu_tanh", "quick_gelu", "silu", "relu"),
}
_DEPTH_KEY = re.compile(r"(layers|blocks|depth)$")
_SHALLOW = 4


def catalog_pattern(path: str) -> str:
    return re.sub(r"(?<=\.experts\.)#", "*", pattern_of(path))


def is_embedding(path: str) -> bool:
    """Of a time step or a position, which a small MLP often computes."""
    return re.search(r"(embed|rel_pos|cpb|meta_mlp)[^0-9]*$", path) is not None


def sites_of(model: nn.Module, observed: list[LibrarySite]) -> Sites:
    found = [site for site in observed if not is_embedding(site.at)]
    alike = by_key(found, lambda site: repr(replace(site, at=catalog_pattern(site.at), outside=())))
    modules = by_key(
        model.named_modules(remove_duplicate=False) if found else (), lambda pair: catalog_pattern(pair[0])
    )
    taken = {(site.at, site.up) for site in found}
    sites = []
    for same in alike.values():
        first, at = same[0], catalog_pattern(same[0].at)
        others = [module for path, module in modules[at] if (path, first.up) not in taken]
        outside = tuple(dict.fromkeys(name for site in same for name in site.outside))
        unless = _telling_parts(first, [model.get_submodule(site.at) for site in same], others)
        sites.append(replace(first, at=at, outside=outside, unless=unless))
    return tuple(sites)


def _telling_parts(site: LibrarySite, ffns: list[nn.Module], others: list[nn.Module]) -> tuple[str, ...]:
    """What tells this FFN from blocks at the same place that have matrices of the same names, and are no FFN."""
    look_alikes = [module for module in others if {site.up, site.down} <= matrices_of(module).keys()]
    usual = {name for module in ffns for name in holders_in(module)} if look_alikes else set()
    return tuple(sorted({name for module in look_alikes for name in holders_in(module)} - usual))


def not_observed(model: nn.Module, observed: list[LibrarySite]) -> list[str]:
    """The matrices of layers' modules that are called an FFN, but ran as none."""
    found = {name for site in observed for name in _matrix_names(site)}
    names = []
    for path, module in model.named_modules():
        if is_numbered(path) and NAMED_FFN.search(type(module).__name__) and not is_embedding(path):
            inside = [name.removesuffix(".weight") for name, p in module.named_parameters(path) if p.ndim > 1]
            if not found.intersection(inside):
                names += inside
    return list(dict.fromkeys(map(catalog_pattern, names)))


def _matrix_names(site: LibrarySite) -> list[str]:
    return [f"{site.at}.{name}" for name in (site.gate, site.up, site.down) if name]


def _buffers_of(model: nn.Module) -> tuple[str, ...]:
    """The stored ones that general rules would take for parameters, by the last two words of their names."""
    stored = model.state_dict().keys()
    names = [
        pattern_of(name)
        for name, buffer in model.named_buffers()
        if name in stored and buffer.is_floating_point() and not is_buffer_by_rules(name, tuple(buffer.shape), "F32")
    ]
    return tuple(dict.fromkeys(".".join(name.split(".")[-2:]) for name in names))


def usual_row(library: Library, name: str) -> LibraryRow:
    model = hollow_model(library, name, base_arguments(library, name))
    observed = observe(model)
    unmodelled = tuple(not_observed(model, observed))
    return LibraryRow(sites=sites_of(model, observed), unmodelled=unmodelled, buffers=_buffers_of(model))


def base_arguments(library: Library, name: str) -> dict[str, Any]:
    return DIFFUSERS_ARGUMENTS.get(name, {}) if library == "diffusers" else {}


class Trials:
    """A trial that cannot be built is no evidence, so its value stays out of the row."""

    def __init__(self, library: Library, name: str, row: LibraryRow) -> None:
        self.library, self.name, self.row = library, name, row
        self.base = dict(base_arguments(library, name))
        self.model_class = type(hollow_model(library, name, self.base))
        parameters = inspect.signature(self.model_class.__init__).parameters.values()
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.sites = row.sites

    def measured_row(self) -> LibraryRow:
        if self.library == "diffusers":
            self._settle_depths()
        options, variants, inert = {}, [], []
        for key, values in self._values():
            built = [(value, changed) for value in values if (changed := self._changed({key: value})) is not None]
            changing = [Variant({key: value}, changed) for value, changed in built if changed]
            variants += changing
            usual = tuple(value for value, changed in built if not changed)
            if changing or _ACTIVATION_KEY.search(key):
                default = self.defaults[key] if self.library == "diffusers" else None
                options[key] = Option(default, usual, ignored=not changing and len(usual) > 1)
            elif len(usual) > 1 and self.library == "timm":
                inert.append(key)
        if self.library == "diffusers":
            variants += list(self._in_pairs(variants))
        return replace(self.row, sites=self.sites, options=options, variants=tuple(variants), inert=tuple(inert))

    def _sites_with(self, arguments: dict[str, Any]) -> Sites | None:
        try:
            model = hollow_model(self.library, self.name, self.base | arguments)
        except Exception:  # a constructor can refuse in any way
            return None
        sites = sites_of(model, observe(model))
        # Matrices that are still there, and ran as no FFN, must not pass for the usual one.
        unseen = {catalog_pattern(name) for name in matrices_of(model)} - {_down_of(site) for site in sites}
        return (*sites, *(replace(site, activation=None) for site in self.sites if _down_of(site) in unseen))

    def _changed(self, arguments: dict[str, Any]) -> Sites | None:
        sites = self._sites_with(arguments)
        if sites is None:
            return None
        places = {site.at for site in sites if site not in self.sites}
        return tuple(site for site in sites if site.at in places)

    def _settle_depths(self) -> None:
        """Give every stack a layer, and none more layers than it takes to show all its sites."""
        depths = {key: self.base.get(key, value) for key, value in self.defaults.items() if _DEPTH_KEY.search(key)}
        shallow = {key: _SHALLOW for key, value in depths.items() if type(value) is int and value > _SHALLOW}
        empty = [{key: 1} for key, value in depths.items() if value is None or (type(value) is int and not value)]
        for change in (shallow, *empty):
            sites = self._sites_with(change)
            if sites is not None and all(site in sites for site in self.sites):
                self.base, self.sites = self.base | change, sites

    def _values(self) -> Iterator[tuple[str, list[Any]]]:
        source = inspect.getsource(inspect.getmodule(self.model_class))
        for key, default in self.defaults.items():
            lines = "".join(re.findall(rf"\b{key}\b *(?:==|!=|in|not in|: Literal).*", source))
            own = [default, self.base.get(key, default), *re.findall(r'"([\w-]+)"', lines)]
            if isinstance(default, bool):
                yield key, [False, True]
            elif _ACTIVATION_KEY.search(key) and not isinstance(default, int | float):
                yield (
                    key,
                    _distinct_values([*(own if self.library == "diffusers" else ()), *_ACTIVATIONS[self.library]]),
                )
            elif isinstance(default, str) and self.library == "diffusers":
                yield key, _distinct_values(own)

    def _in_pairs(self, singles: list[Variant]) -> Iterator[Variant]:
        for first, second in combinations(singles, 2):
            when = first.when | second.when
            if len(when) == 2 and (changed := self._changed(when)) is not None:
                yield Variant(when, changed)


def _down_of(site: LibrarySite) -> str:
    return catalog_pattern(f"{site.at}.{site.down}")


def _distinct_values(values: list[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())
