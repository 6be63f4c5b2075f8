"""Rules that set each FFN's tensors against the config and the model type."""

from collections import defaultdict
from operator import attrgetter

from msgspec.structs import replace

from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.loader import destination, is_measured, loaders_of, misfits
from ffn_inspect.checks.places import lies_in, paths, some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.rules.mismatches import against, not_declared
from ffn_inspect.checks.rules.tensors import is_wrapped
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.catalog.loading import loading_for
from ffn_inspect.detect.config import dotted, lookup, part_of, quoted
from ffn_inspect.detect.evidence import SURE, Origin
from ffn_inspect.detect.from_config.usual_keys import WIDTH_KEYS, gate_key
from ffn_inspect.detect.layer_ffn import Declared, Description, LayerFfn
from ffn_inspect.detect.names import SPLIT_EXPERT, matrix_name, matrix_names
from ffn_inspect.detect.reconcile import may_have_zero_biases
from ffn_inspect.groups import by_key


@rule("FFN201", "error", "config", "ffns")
def width_mismatch(context: Context) -> Outcomes:
    """An FFN's intermediate size is not what the config says, as after pruning. Loading fails, or puts random weights
    in its place."""
    return _sizes(context, "width", "intermediate_size")


@rule("FFN202", "error", "config", "ffns")
def hidden_size_mismatch(context: Context) -> Outcomes:
    """An FFN's input and output size is not the config's hidden size. For a tower that the config leaves out,
    transformers' default counts."""
    yield from _sizes(context, "hidden size", "hidden_size")
    loading = loading_for(context.inspection.model_type)
    for tower, size in loading.default_sizes.items() if loading and context.is_catalogued else ():
        ffns = [ffn for ffn in context.ffns if ffn.site and ffn.site.scope == (tower,) and ffn.tower != "text"]
        if ffns and context.config.get(tower) is None and all(ffn.hidden_size != size for ffn in ffns):
            origin = Origin(f"without {tower} transformers builds {size}", (tower,), certain=True)
            found = ffns[0].hidden_size or 0
            message = f"the hidden size is {found} in {where(paths(ffns))}, but {origin.text}"
            yield against(origin, message, paths(ffns), expected=size, found=found)


def _sizes(context: Context, title: str, field: str) -> Outcomes:
    """`field` is what an FFN, its declaration and that one's origins all call the size."""
    size = attrgetter(field)
    unknown = []
    wrong: dict[tuple[Origin, int], list[LayerFfn]] = defaultdict(list)
    for ffn in context.ffns:
        if not ffn.declared or not size(ffn.declared) or (field == "intermediate_size" and _may_be_divided(ffn)):
            unknown.append(ffn)
        elif size(ffn) != size(ffn.declared) and not _is_turned(ffn):
            wrong[size(ffn.declared.origins), size(ffn.declared)].append(ffn)
    for (origin, expected), ffns in wrong.items():
        by_size = by_key(ffns, size)
        listed = some((f"{found} in {where(paths(alike))}" for found, alike in by_size.items()), 8, "; ")
        is_stated = [lookup(context.config, key) for key in origin.keys] == [expected]
        given = origin.text if is_stated else f"{expected}: {origin.text}"
        message = f"the {title} is {listed}, but the config gives {given}"
        found = size(ffns[0]) if len(by_size) == 1 else some(map(str, by_size), 8)
        yield against(origin, message, paths(ffns), expected=expected, found=found or 0)
    yield from not_declared(unknown, title)


def _may_be_divided(ffn: LayerFfn) -> bool:
    """Where one dense FFN was cut into experts, as in LLaMA-MoE, the usual key gives the width of them all."""
    declared = ffn.declared
    if not declared or declared.origins.intermediate_size.certain or (ffn.experts or 0) < 2:
        return False
    return (ffn.intermediate_size or 0) * (ffn.experts or 0) == declared.intermediate_size


def _is_turned(ffn: LayerFfn) -> bool:
    """Matrices that are all stored the other way round can also be read as having the two sizes exchanged."""
    exchanged = ffn.declared and (ffn.declared.intermediate_size, ffn.declared.hidden_size)
    return ffn.hidden_size != ffn.intermediate_size and (ffn.hidden_size, ffn.intermediate_size) == exchanged


@rule("FFN203", "note", "config", "ffns")
def derived_width(context: Context) -> Outcomes:
    """The intermediate size differs from the config's key by design: Qwen 1 halves it, and Gemma 4 doubles it in some
    layers."""
    fitting: dict[tuple[Origin, int | None], list[LayerFfn]] = defaultdict(list)
    for ffn in context.ffns:
        if ffn.role == "dense" and ffn.declared and ffn.declared.intermediate_size == ffn.intermediate_size:
            fitting[ffn.declared.origins.intermediate_size, ffn.intermediate_size].append(ffn)
    for (origin, width), ffns in fitting.items():
        stated = [lookup(context.config, key) for key in origin.keys if key.rpartition(".")[2] in WIDTH_KEYS]
        if stated and type(stated[0]) is int and stated[0] != width:
            message = f"{where(paths(ffns))} is {width} wide and not {stated[0]}, by design: {origin.text}"
            yield Finding(message, tensors=paths(ffns), keys=origin.keys, expected=width, found=width)


@rule("FFN204", "error", "config", "layers")
def gating_mismatch(context: Context) -> Outcomes:
    """The tensors have a gate and the configured model has none, or the reverse."""
    unknown = []
    wrong: dict[tuple[Origin, bool], list[LayerFfn]] = defaultdict(list)
    for ffn in context.ffns:
        said, key = gate_key(part_of(context.config, ffn.scope))
        if ffn.declared and _is_declared_by_code(ffn):
            said, origin = ffn.declared.form.gated, Origin("the FFN that the model's code builds", certain=True)
        elif ffn.site:
            model_type = context.inspection.model_type
            said = ffn.site.gated
            origin = Origin(f"{model_type} with this config", tuple(ffn.site.when), not context.has_own_code(ffn))
        elif any(matrix_name(p.weight.name).endswith((".gate_proj", ".wi_0")) for p in ffn.projections.values()):
            said, origin = True, Origin("a block with these names", certain=True)
        elif key and ffn.declared:
            path = dotted(ffn.scope, key)
            origin = Origin(quoted(context.config, path), (path,))
        else:
            unknown.append(ffn)
            continue
        if said != ffn.has_gate and not lies_in(f"{ffn.path}.", context.gaps.unsettled):
            wrong[origin, ffn.has_gate].append(ffn)
    for (origin, gated), ffns in wrong.items():
        places, site = paths(ffns), ffns[0].site
        if site and site.gate:
            fault = f"holds only {_names(ffns[0])}, but {origin.text} is gated: {_names_at(site)}"
        elif gated:
            fault = f"has a gate, but {origin.text} calls for none"
        elif not site and origin.certain:
            fault = f"holds only {_names(ffns[0])}, but {origin.text} needs a third matrix"
        else:
            fault = f"has no gate, but {origin.text} calls for one"
        expected, found = ("plain", "gated") if gated else ("gated", "plain")
        yield against(origin, f"{where(places)} {fault}", places, expected=expected, found=found)
    yield from not_declared(unknown, "gating")


def _is_declared_by_code(ffn: LayerFfn) -> bool:
    """Whether the model's own code was followed, without a doubt, through the FFN that it builds in this place."""
    return ffn.declared is not None and ffn.declared.basis == "code"


def _has_site_of_its_code(ffn: LayerFfn) -> bool:
    return ffn.declared is not None and _is_declared_by_code(ffn) and ffn.site is ffn.declared.site


def _names(ffn: LayerFfn) -> str:
    names = matrix_names([projection.weight.name for projection in ffn.projections.values()])
    return ", ".join(name.rpartition(".")[2] for name in names)


def _names_at(site: Site) -> str:
    return ", ".join(filter(None, (site.gate, site.up, site.down)))


def _has_names_of(ffn: LayerFfn, site: Site) -> bool:
    names = matrix_names([projection.weight.name for projection in ffn.projections.values()])
    expected = [f".{name}" for name in (site.gate, site.up, site.down) if name]
    return len(names) == len(expected) and all(map(str.endswith, names, expected))


def _is_renamed_on_load(context: Context, ffn: LayerFfn) -> bool:
    """A base model can be saved with the paths of one layout and the matrix names of another."""
    name = ffn.down.weight.name
    is_loaded = any(destination(loader, name, loader.downs) for loader in loaders_of(context))
    return is_loaded and any(_has_names_of(ffn, known.site) for known in context.inspection.architecture.known)


def _is_split_by_quantizer(context: Context, ffn: LayerFfn) -> bool:
    """Whether these are experts that `verify` has to join by name. MLX conversions are not meant for transformers."""
    scheme, loaders, name = context.checkpoint.quantization, loaders_of(context), ffn.down.weight.name
    if not (scheme and scheme.method != "mlx" and loaders and ffn.gate and SPLIT_EXPERT.fullmatch(name)):
        return False
    is_known = ffn.declared is not None and is_measured(context, ffn.declared.site)
    return is_known and not any(destination(loader, name, loader.downs) for loader in loaders)


@rule("FFN205", "error", "config", "layers")
def foreign_names(context: Context) -> Outcomes:
    """The matrices are not named as this model type names them, so its loaders leave them out. It is a warning for
    experts that a quantizer split into `gate_proj`, `up_proj` and `down_proj`, because that quantizer's loader reads
    them, and for a model with its own code, which may rename them as it loads."""
    scheme = context.checkpoint.quantization
    unloaded = {misfit.ffn.path for misfit in misfits(context)}  # another rule reports these
    wrong: list[tuple[LayerFfn, Site]] = []
    split = []
    for ffn in (ffn for ffn in context.ffns if not is_wrapped(ffn.up.weight.name)):
        if ffn.path not in unloaded and _is_split_by_quantizer(context, ffn):
            split.append(ffn)
        elif site := ffn.site:
            is_foreign = site.gated == ffn.has_gate and not _has_names_of(ffn, site)
            is_foreign = is_foreign and not _is_renamed_on_load(context, ffn)
            is_known = not context.has_own_code(ffn) or (_has_site_of_its_code(ffn) and not scheme)
            if is_foreign and is_known and not (scheme and scheme.method == "mlx"):
                wrong.append((ffn, site))
        elif ffn.path in unloaded:
            continue
        elif ffn.declared and ffn.declared.site and ffn.declared.origins.layers.certain and not scheme:
            wrong.append((ffn, ffn.declared.site))  # quantizers rename modules, and their loaders know it
    for members in by_key(wrong, lambda item: item[1].at).values():
        (first, site), places = members[0], paths([ffn for ffn, _ in members])
        found = _names(first)
        expected = _names_at(site) if first.site else f"{_names_at(site)} in {site.at}"
        message = f"{where(places)} holds {found}, but {context.inspection.model_type} calls them {expected}"
        hint = "rename the tensors, or correct model_type"
        finding = Finding(message, hint, tensors=places, keys=("model_type",), expected=expected, found=found)
        # transformers converts some older layouts as it loads, and so may a model's own code.
        yield finding if first.site and not context.has_own_code(first) else replace(finding, severity="warning")
    if places := paths(split):
        message = (
            f"plain transformers does not load {where(places)} under the names that the quantizer gave them, "
            "and would run with random experts"
        )
        hint = "make sure that your engine reads these names"
        yield Finding(message, hint, tensors=places, found=_names(split[0]), severity="warning")
    yield from _not_catalogued(context)


def _not_catalogued(context: Context) -> Outcomes:
    if places := paths(ffn for ffn in context.ffns if not ffn.site and not ffn.mtp):
        yield Skip(f"the catalog does not know {where(places)}", partly=True)


@rule("FFN206", "error", "config", "ffns")
def transposed(context: Context) -> Outcomes:
    """A matrix is stored the other way round from how this model type loads it."""
    wrong = []
    for ffn in context.ffns:
        is_known = _has_site_of_its_code(ffn) or not context.has_own_code(ffn)
        if ffn.site and _has_names_of(ffn, ffn.site) and is_known:
            for role, projection in ffn.projections.items():
                is_wrong = projection.transposed != ffn.is_loaded_transposed(role) or _is_turned(ffn)
                if is_wrong and projection.inputs != projection.outputs:
                    wrong.append(projection.weight)
    if wrong:
        names, shape = tuple(weight.name for weight in wrong), wrong[0].shape
        found, expected = str(list(shape)), str([*shape[:-2], shape[-1], shape[-2]])
        message = f"{where(names, 3)}: stored as {found}, where {context.inspection.model_type} loads {expected}"
        yield Finding(message, "transpose the last two axes", tensors=names, expected=expected, found=found)
    yield from _not_catalogued(context)


@rule("FFN207", "note", "ffns")
def square_matrix(context: Context) -> Outcomes:
    """A matrix is square, so no check of one checkpoint can tell whether it was transposed."""
    projections = (projection for ffn in context.ffns for projection in ffn.projections.values())
    if names := tuple(p.weight.name for p in projections if p.inputs == p.outputs):
        message = f"{where(names)}: square, so the orientation is undecidable from shapes"
        yield Finding(message, "after a conversion, `ffn-inspect diff` against the source shows it", tensors=names)


@rule("FFN208", "error", "config", "layers")
def bias_mismatch(context: Context) -> Outcomes:
    """The config declares biases that are not stored, or biases are stored that the configured model drops."""
    unknown = []
    wrong: dict[tuple[Origin, str, str], list[LayerFfn]] = defaultdict(list)
    for ffn in context.ffns:
        if not ffn.declared or not ffn.declared.origins.biases.text:
            unknown.append(ffn)
        elif _biases_differ(ffn, ffn.declared):
            wrong[ffn.declared.origins.biases, _biases(ffn.declared), _biases(ffn)].append(ffn)
    for (origin, expected, found), ffns in wrong.items():
        message = f"{where(paths(ffns))} has {found}, but should have {expected} ({origin.text})"
        yield against(origin, message, paths(ffns), expected=expected, found=found)
    yield from not_declared(unknown, "biases")


def _biases(ffn: Description) -> str:
    return f"biases on {', '.join(ffn.biases)}" if ffn.biases else "no biases"


def _biases_differ(ffn: LayerFfn, declared: Declared) -> bool:
    if may_have_zero_biases(ffn) and not declared.biases:
        return False
    # A gate that is missing, or fused on one side only, is another rule's matter.
    shared = {"up", "down"} | ({"gate"} if ffn.gate and declared.site and declared.site.gate else set())
    return shared & set(ffn.biases) != shared & set(declared.biases)


@rule("FFN209", "error", "ffns")
def misshapen_bias(context: Context) -> Outcomes:
    """A bias's length is not the number of its matrix's outputs."""
    lengths: dict[str, list[int]] = defaultdict(list)  # by name, which experts of several widths share
    for ffn in context.ffns:
        for p in ffn.projections.values():
            if p.bias:
                lengths[p.bias.name].append(p.stored_outputs)
                if ffn.basis not in SURE:  # nothing confirms the orientation, so either axis may be the outputs
                    lengths[p.bias.name].append(p.inputs)
    biases = [weight for weight in context.ffn_weights if weight.name in lengths]
    wrong = [(bias, lengths[bias.name][0]) for bias in biases if set(lengths[bias.name]).isdisjoint(bias.shape[-2:])]
    if wrong:
        (bias, outputs), names = wrong[0], tuple(bias.name for bias, _ in wrong)
        found = str(list(bias.shape))
        message = f"{where(names)}: of shape {found}, beside a matrix with {outputs} outputs"
        yield Finding(message, "convert the weights again", tensors=names, expected=outputs, found=found)
