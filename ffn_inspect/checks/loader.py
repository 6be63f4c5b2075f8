"""Which stored FFN tensors transformers loads, by what the catalog has measured of the model's class."""

from msgspec import Struct

from ffn_inspect.checkpoint.mlx import is_for_mlx
from ffn_inspect.checks.context import Context
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.catalog.loading import Loader, loader_named, loading_for, site_name
from ffn_inspect.detect.config import has_own_code, model_type_of
from ffn_inspect.detect.layer_ffn import Declared, LayerFfn
from ffn_inspect.detect.names import NUMBER, matrix_name, pattern_of
from ffn_inspect.formats.tensors import EXPERT

_LONGEST_NAME = 500  # transformers' patterns can take quadratic time


class Misfit(Struct, frozen=True):
    """A stored FFN that fills no parameter, and the FFN that is left without weights."""

    ffn: LayerFfn
    wanted: Site


def loaders_of(context: Context) -> list[Loader]:
    """That of the class that the config names, or else those of the type's usual classes."""
    loading = loading_for(model_type_of(context.config))
    if not loading or has_own_code(context.config):
        return []
    if named := loader_named(context.config):
        return [named]
    return [loader for loader in loading.loaders if loader.prefix == loading.loaders[0].prefix]


def is_measured(context: Context, site: Site | None) -> bool:
    """Whether the loaders know this site. A tower of another type than was measured may bring renamings along."""
    model_type = model_type_of(context.config)
    loading = loading_for(model_type)
    known = context.known_at(site)
    if not loading or not known or known.overridden or site_name(known.site) not in loading.sites:
        return False
    if known.model_type == model_type:
        return True
    tower = loading_for(known.model_type)
    return tower is not None and not any(loader.renamings for loader in tower.loaders)


def destination(loader: Loader, name: str, patterns: tuple[str, ...]) -> str | None:
    return loader.destination(name.replace(EXPERT, "0"), patterns) if len(name) <= _LONGEST_NAME else None


def misfits(context: Context) -> list[Misfit]:
    found = min((_misfits_of(context, loader) for loader in loaders_of(context)), key=len, default=[])
    return [] if found and is_for_mlx(context.checkpoint) else found


def _misfits_of(context: Context, loader: Loader) -> list[Misfit]:
    wanted = [entry for entry in context.inspection.declared if not entry.mtp and is_measured(context, entry.site)]
    filled = {ffn.declared.site.at for ffn in context.stored_ffns if ffn.declared and ffn.declared.site}
    vacant = [entry for entry in wanted if entry.site and entry.site.at not in filled]
    found = []
    for ffn in (ffn for ffn in context.ffns if not ffn.mtp):
        if ffn.declared:
            entry = next((entry for entry in wanted if entry is ffn.declared), None)
        else:  # it may be an extra that no loader needs, unless an FFN like it is missing
            entry = next((entry for entry in vacant if _could_be(ffn, entry)), None)
        if entry and entry.site and not _is_loaded(context, loader, ffn, entry.site, entry.module):
            found.append(Misfit(ffn, entry.site))
    return found


def _could_be(ffn: LayerFfn, declared: Declared) -> bool:
    if not declared.layers:  # as in a model of stages, whose config does not give its sizes
        return ffn.site == declared.site
    sizes = (ffn.hidden_size, ffn.intermediate_size, ffn.experts)
    return sizes == (declared.hidden_size, declared.intermediate_size, declared.experts)


def _is_loaded(context: Context, loader: Loader, ffn: LayerFfn, site: Site, module: str) -> bool:
    if NUMBER not in module and ffn.module != module and pattern_of(ffn.module) == pattern_of(module):
        return False  # as T5's FFN at `layer.2` where it belongs at `layer.1`
    name = ffn.down.weight.name
    if destination(loader, name, loader.downs):
        return True
    # Quantizers rename and split modules, and their loaders know it. Misnamed matrices are another rule's matter.
    is_misnamed = ffn.site is not None and not matrix_name(name).endswith(f".{ffn.site.down}")
    if not (context.checkpoint.quantization or is_misnamed):
        return False
    number = ffn.path.removeprefix(f"{ffn.stack}.").partition(".")[0]
    return bool(parameter_of(loader, site, f"{ffn.stack}.{number}{site.at.partition(NUMBER)[2]}"))


def parameter_of(loader: Loader, site: Site, path: str) -> str | None:
    """The one that the site's down projection fills, if the FFN is stored at this path or pattern."""
    down = f"{path.replace(NUMBER, '0')}.{site.down}"
    found = (destination(loader, down + suffix, loader.downs) for suffix in (".weight", "", ".linear.weight"))
    return next(filter(None, found), None)
