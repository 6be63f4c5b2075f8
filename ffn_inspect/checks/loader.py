"""Which stored FFN tensors transformers loads, by what the catalog has measured of the model's class."""

import re

from msgspec import Struct

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.checks.subject import Subject
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.catalog.loading import Loader, loader_named, loading_for, site_name
from ffn_inspect.detect.config import has_own_code, model_type_of
from ffn_inspect.detect.layer_ffn import Declared, LayerFfn
from ffn_inspect.detect.names import NUMBER, matrix_name, pattern_of
from ffn_inspect.formats.tensors import EXPERT

_MLX_FORMAT = re.compile(rb'"format"\s*:\s*"mlx"')
_LONGEST_NAME = 500  # transformers' patterns can take quadratic time


class Misfit(Struct, frozen=True):
    """A stored block that fills no parameter, and the FFN that is left without weights."""

    pair: LayerFfn
    wanted: Site


def is_for_mlx(checkpoint: Checkpoint) -> bool:
    """MLX has names of its own, and its conversions are not meant for transformers."""
    if checkpoint.quantization and checkpoint.quantization.method == "mlx":
        return True
    return any(_MLX_FORMAT.search(checkpoint.source.peek(file, 0, 4096)[0]) for file in checkpoint.files[:1])


def loaders_of(subject: Subject) -> list[Loader]:
    """That of the class that the config names, or else those of the type's usual classes."""
    loading = loading_for(model_type_of(subject.config))
    if not loading or has_own_code(subject.config):
        return []
    if named := loader_named(subject.config):
        return [named]
    return [loader for loader in loading.loaders if loader.prefix == loading.loaders[0].prefix]


def is_measured(subject: Subject, site: Site | None) -> bool:
    """Whether the loaders know this site. A tower of another type than was measured may bring renamings along."""
    model_type = model_type_of(subject.config)
    loading = loading_for(model_type)
    known = next((known for known in subject.architecture.known if known.site == site), None)
    if not loading or not known or known.overridden or site_name(known.site) not in loading.sites:
        return False
    if known.model_type == model_type:
        return True
    tower = loading_for(known.model_type)
    return tower is not None and not any(loader.renamings for loader in tower.loaders)


def destination(loader: Loader, name: str, patterns: tuple[str, ...]) -> str | None:
    return loader.destination(name.replace(EXPERT, "0"), patterns) if len(name) <= _LONGEST_NAME else None


def misfits(subject: Subject) -> list[Misfit]:
    found = min((_misfits_of(subject, loader) for loader in loaders_of(subject)), key=len, default=[])
    return [] if found and is_for_mlx(subject.checkpoint) else found


def _misfits_of(subject: Subject, loader: Loader) -> list[Misfit]:
    wanted = [entry for entry in subject.declared if not entry.mtp and is_measured(subject, entry.site)]
    paired = {pair.declared.site.at for pair in subject.all_pairs if pair.declared and pair.declared.site}
    vacant = [entry for entry in wanted if entry.site and entry.site.at not in paired]
    found = []
    for pair in (pair for pair in subject.pairs if not pair.mtp):
        if pair.declared:
            entry = pair.declared if any(pair.declared is entry for entry in wanted) else None
        else:  # it may be an extra that no loader needs, unless an FFN like it is missing
            entry = next((entry for entry in vacant if _could_be(pair, entry)), None)
        if entry and entry.site and not _is_loaded(subject, loader, pair, entry):
            found.append(Misfit(pair, entry.site))
    return found


def _could_be(pair: LayerFfn, entry: Declared) -> bool:
    stored, declared = pair, entry
    if not declared.layers:  # as in a model of stages, whose config does not give its sizes
        return pair.site == entry.site
    sizes = (stored.hidden_size, stored.intermediate_size, stored.experts)
    return sizes == (declared.hidden_size, declared.intermediate_size, declared.experts)


def _is_loaded(subject: Subject, loader: Loader, pair: LayerFfn, entry: Declared) -> bool:
    stored, declared = pair.module, entry.module
    if NUMBER not in declared and stored != declared and pattern_of(stored) == pattern_of(declared):
        return False  # as T5's FFN at `layer.2` where it belongs at `layer.1`
    name = pair.down.weight.name
    if destination(loader, name, loader.downs):
        return True
    # Quantizers rename and split modules, and their loaders know it. Misnamed matrices are another rule's matter.
    site = pair.site
    is_misnamed = site is not None and not matrix_name(name).endswith(f".{site.down}")
    if not entry.site or not (subject.checkpoint.quantization or is_misnamed):
        return False
    number = pair.path.removeprefix(f"{pair.stack}.").partition(".")[0]
    path = f"{pair.stack}.{number}{entry.site.at.partition(NUMBER)[2].replace(NUMBER, '0')}.{entry.site.down}"
    return any(destination(loader, path + suffix, loader.downs) for suffix in (".weight", "", ".linear.weight"))
