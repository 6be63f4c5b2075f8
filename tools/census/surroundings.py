"""The step that writes `surroundings.json`: the norm that feeds each site, and its tensors that act outside the FFN."""

import re
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from ffn_inspect.detect.catalog import Site, entries_for
from ffn_inspect.detect.catalog.surroundings import Around
from ffn_inspect.detect.config import Config, dotted, part_of
from ffn_inspect.detect.names import NUMBER, matrix_name, pattern_of
from ffn_inspect.detect.surroundings import own_paths
from ffn_inspect.formats.folding import fold
from ffn_inspect.groups import by_key
from fixtures.tiny import build, parse, tiny_config
from tools.census.ffns import with_a_dense_layer
from tools.census.surroundings_trace import Layer, NotMeasured
from tools.census.trials import DELETED, changed

FILE = "surroundings.json"

# Which boolean keys are worth a trial. The trial alone says whether they matter.
_SWITCH = re.compile(r"norm|(^|_)ln|parallel|residual|architecture|quant_mode|add_cross_attention|(^|_)(pre|post)_")
_NO_SWITCH = re.compile(r"topk|qk_|(^|_)[qkv]_|pix_loss")


def measure(model_type: str) -> list[Around]:
    config = tiny_config(model_type)
    sites = [site for entry in entries_for(model_type) if not entry.own_code for site in entry.sites]
    switched = [changed(config, site.when) for site in sites if site.when]
    rows: list[Around] = []
    for each in (config, *with_a_dense_layer(config), *switched):
        done = {(row.at, row.up) for row in rows}
        if left := [site for site in sites if (site.at, site.up) not in done]:
            rows += _with_conditions(each, left)
    return _without_needless_names(rows)


def _without_needless_names(rows: list[Around]) -> list[Around]:
    """The up projection is named only where FFNs at one place differ in their rows."""
    by_ffn = {key: [replace(row, up=None) for row in its] for key, its in by_key(rows, lambda r: (r.at, r.up)).items()}
    kept: list[Around] = []
    for at, at_place in by_key(rows, lambda row: row.at).items():
        first = by_ffn[at, at_place[0].up]
        kept += first if all(by_ffn[at, row.up] == first for row in at_place) else at_place
    return kept


def _with_conditions(config: Config, sites: list[Site]) -> Iterator[Around]:
    usual = _rows(config, sites)
    yield from usual.values()
    for scope in dict.fromkeys(site.scope for site in sites):
        governed = [site for site in sites if site.scope == scope and (site.at, site.up) in usual]
        for key, value in part_of(config, scope).items():
            if not governed or not isinstance(value, bool) or not _SWITCH.search(key) or _NO_SWITCH.search(key):
                continue
            changes = {dotted(scope, key): not value}
            if key == "add_cross_attention":  # which only a decoder may have
                changes[dotted(scope, "is_decoder")] = True
            for row in _rows(changed(config, changes), governed).values():
                if row != usual[row.at, row.up]:
                    without = reduce(getattr, scope, parse(changed(config, {dotted(scope, key): DELETED})))
                    is_default = bool(getattr(without, key, None)) != value
                    yield replace(row, when={key: not value}, when_absent=(key,) if is_default else ())


def _rows(config: Config, sites: list[Site]) -> dict[tuple[str, str | None], Around]:
    try:
        model = build(config)
    except Exception:  # transformers refuses the combination
        return {}
    model.set_experts_implementation("eager")  # the others hide their products in one kernel
    namings = Naming(model, resaved=False), Naming(model, resaved=True)
    rows: dict[tuple[str, str | None], Around] = {}
    for site in sites:
        for naming in namings:
            paths = naming.paths_of(site)
            # The first two layers and the last stand for the others.
            found = [_row(model, naming, site, path) for path in dict.fromkeys(paths[:2] + paths[-1:])]
            if found:
                row = found[0] if len({each.norm for each in found}) == 1 else replace(found[0], norm=None)
                rows[site.at, site.up] = _joined(rows.get((site.at, site.up), row), row)
    return rows


def _joined(first: Around, second: Around) -> Around:
    """One site under its published names, and under those of the modules in memory."""
    norm = first.norm and tuple(dict.fromkeys(first.norm + (second.norm or ())))
    return replace(first, norm=norm, outside=tuple(dict.fromkeys(first.outside + second.outside)))


class Naming:
    """Which tensor of the model lies behind each name of a checkpoint."""

    def __init__(self, model: nn.Module, resaved: bool) -> None:
        state = model.state_dict()
        names = list(state)
        marked = {name: torch.full(state[name].shape, float(number)) for number, name in enumerate(names)}
        saved = marked if resaved else revert_weight_conversion(model, marked)
        self.in_memory = {
            _modern(fold(name)): names[int(tensor.max())] for name, tensor in saved.items() if tensor.numel()
        }
        self.matrices = {matrix_name(name): name for name in self.in_memory}
        self._by_pattern: dict[str, list[str]] = {}
        for matrix in sorted(self.matrices):
            self._by_pattern.setdefault(_unwrapped(pattern_of(matrix)), []).append(matrix)

    def paths_of(self, site: Site) -> list[str]:
        ups = self._by_pattern.get(_unwrapped(pattern_of(f"{site.at}.{site.up}")), [])
        exact = [name for name in ups if pattern_of(name) == pattern_of(f"{site.at}.{site.up}")]
        paths = [name.removesuffix(f".{site.up}") for name in exact or ups]
        return [path for path in paths if all(f"{path}.{name}" in self.matrices for name in _matrix_names(site))]

    def under(self, path: str) -> list["_Named"]:
        """As `Neighbours.under`, but with names alone."""
        return [_Named(name) for name in self.in_memory if name.startswith(f"{path}.")]


class _Named(NamedTuple):
    name: str


def _matrix_names(site: Site) -> list[str]:
    return [name for name in (site.gate, site.up, site.down) if name]


def _modern(name: str) -> str:
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _unwrapped(pattern: str) -> str:
    return re.sub(r"(^|(?<=\.))model\.", "", pattern)


def through_number(name: str, count: int) -> str:
    words = name.split(".")
    numbers = [at for at, word in enumerate(words) if word.isdecimal()]
    return ".".join(words[: numbers[:count][-1] + 1])


def _row(model: nn.Module, naming: Naming, site: Site, path: str) -> Around:
    stored = [naming.matrices[f"{path}.{name}"] for name in _matrix_names(site)]
    *widening, down = (naming.in_memory[name] for name in stored)
    depth = site.at.count(NUMBER)
    layer = Layer(model, through_number(down, depth), tuple(widening), down)
    base = f"{through_number(path, depth)}."
    names = {name.removeprefix(base): own for name, own in naming.in_memory.items() if name.startswith(base)}
    try:
        norm = _stored_norm(layer.input_norm, names)
    except NotMeasured:
        norm = None
    if layer.is_routed:  # what lies beside the experts belongs to the mixture
        return Around(at=site.at, up=site.up, norm=norm)
    matrices = {matrix_name(name) for name in stored}
    owned = [named.name for own in own_paths(path, stored, naming) for named in naming.under(own)]  # type: ignore[arg-type]
    others = [name for name in owned if matrix_name(re.sub(r"bias$", "weight", name)) not in matrices]
    if any(".experts." in naming.in_memory[name] for name in others):
        return Around(at=site.at, up=site.up, norm=norm)  # shared experts that are stored in the mixture's own module
    outside = [name.removeprefix(base) for name in others if layer.acts_outside(naming.in_memory[name])]
    return Around(
        at=site.at, up=site.up, norm=norm, outside=tuple(_with_free_keys(name, layer.module) for name in outside)
    )


def _stored_norm(module: str | None, names: dict[str, str]) -> tuple[str, ...]:
    if module is None:
        return ()
    for name, own in names.items():
        if own == f"{module}.weight":
            return (name.rpartition(".")[0],)
    raise NotMeasured


def _with_free_keys(name: str, layer: nn.Module) -> str:
    """The keys of a `ModuleDict`, such as X-MOD's languages, come from the config."""
    for prefix, module in layer.named_modules():
        if isinstance(module, nn.ModuleDict):
            name = re.sub(rf"^{re.escape(prefix)}\.[^.]+", f"{prefix}.*", name)
    return name
