"""Rules that set each block's tensors against the config and the model type."""

from collections.abc import Callable, Sequence

from ffn_inspect.checks.findings import Finding, Severity, Skip
from ffn_inspect.checks.loader import destination, loaders_of, misfits
from ffn_inspect.checks.places import some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.subject import Subject, lies_in
from ffn_inspect.checks.tensors import is_wrapped
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.config import dotted, lookup, part_of, quoted
from ffn_inspect.detect.evidence import Origin
from ffn_inspect.detect.from_config.usual_keys import WIDTH_KEYS, gate_key
from ffn_inspect.detect.layer_ffn import Declared, Description, LayerFfn
from ffn_inspect.detect.names import matrix_name
from ffn_inspect.groups import by_key

WRONG_SOURCE = "correct the config, or convert the weights again"


def paths(pairs: Sequence[LayerFfn]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(pair.path for pair in pairs))


def against(origin: Origin, message: str, pairs: Sequence[LayerFfn], expected: str | int, found: str | int) -> Finding:
    """A mismatch with the config. It is only a warning where the keys may mean something else to the model's code."""
    if origin.certain:
        return Finding(message, WRONG_SOURCE, None, paths(pairs), (), origin.keys, expected, found)
    hint = f"{WRONG_SOURCE}, unless the model's own code reads the config in another way"
    return Finding(message, hint, None, paths(pairs), (), origin.keys, expected, found, "warning")


def not_declared(pairs: Sequence[LayerFfn], what: str) -> Outcomes:
    if pairs := [pair for pair in pairs if not pair.mtp]:
        yield Skip(f"the config is not known to give the {what} of {where(paths(pairs))}", partly=True)


@rule("FFN201", "error", "config", "ffns")
def width_mismatch(subject: Subject) -> Outcomes:
    """An FFN is not as wide as the config says, as after pruning. Loading fails, or puts random weights in its
    place."""
    return _sizes(
        subject, "width", lambda ffn: ffn.intermediate_size, lambda declared: declared.origins.intermediate_size
    )


@rule("FFN202", "error", "config", "ffns")
def hidden_size_mismatch(subject: Subject) -> Outcomes:
    """An FFN reads and writes another size than the config's hidden size."""
    return _sizes(subject, "hidden size", lambda ffn: ffn.hidden_size, lambda declared: declared.origins.hidden_size)


def _sizes(
    subject: Subject, title: str, size: Callable[[Description], int | None], origin_of: Callable[[Declared], Origin]
) -> Outcomes:
    known = [(pair, pair.declared) for pair in subject.pairs if pair.declared and size(pair.declared)]
    wrong = [(pair, declared) for pair, declared in known if size(pair) != size(declared) and not _is_turned(pair)]
    for (origin, expected), members in by_key(wrong, lambda item: (origin_of(item[1]), size(item[1]))).items():
        by_size = by_key((pair for pair, _ in members), lambda pair: size(pair))
        found = some((f"{found} in {where(paths(pairs))}" for found, pairs in by_size.items()), 8, "; ")
        message = f"the {title} is {found}, but the config gives {_given(expected, origin)}"
        sizes = next(iter(by_size)) if len(by_size) == 1 else some(map(str, by_size), 8)
        yield against(origin, message, [pair for pair, _ in members], expected or 0, sizes or 0)
    unpaired = [pair for pair in subject.pairs if not (pair.declared and size(pair.declared))]
    yield from not_declared(unpaired, title)


def _given(size: int | None, origin: Origin) -> str:
    return (
        origin.text
        if len(origin.keys) == 1 and origin.text == f"{origin.keys[0]} = {size}"
        else f"{size}: {origin.text}"
    )


def _is_turned(pair: LayerFfn) -> bool:
    """Matrices that are all stored the other way round can also be read as having the two sizes exchanged."""
    ffn, declared = pair, pair.declared
    sizes = declared and (declared.intermediate_size, declared.hidden_size)
    return ffn.hidden_size != ffn.intermediate_size and (ffn.hidden_size, ffn.intermediate_size) == sizes


@rule("FFN203", "note", "config", "ffns")
def derived_width(subject: Subject) -> Outcomes:
    """The width differs from the config's width key by design: Qwen 1 halves it, and Gemma 4 doubles it in some
    layers."""
    fitting = [p for p in subject.pairs if p.declared and p.declared.intermediate_size == p.intermediate_size]
    dense = [
        (pair, pair.declared.origins.intermediate_size) for pair in fitting if pair.declared and pair.role == "dense"
    ]
    for (origin, width), members in by_key(dense, lambda item: (item[1], item[0].intermediate_size)).items():
        stated = [lookup(subject.config, key) for key in origin.keys if key.rpartition(".")[2] in WIDTH_KEYS]
        if stated and type(stated[0]) is int and stated[0] != width:
            places = paths([pair for pair, _ in members])
            message = f"{where(places)} is {width} wide and not {stated[0]}, by design: {origin.text}"
            yield Finding(message, tensors=places, keys=origin.keys, expected=width, found=width)


@rule("FFN204", "error", "config", "layers")
def gating_mismatch(subject: Subject) -> Outcomes:
    """The tensors have a gate and the configured model has none, or the reverse."""
    unknown = []
    wrong: list[tuple[LayerFfn, Origin]] = []
    for pair in subject.pairs:
        said, key = gate_key(part_of(subject.config, pair.scope))
        if pair.site:
            model_type = subject.inspection.model_type
            said = pair.site.gated
            origin = Origin(f"{model_type} with this config", tuple(pair.site.when), not subject.has_own_code(pair))
        elif any(name in ("gate_proj", "wi_0") for name in _names(pair).split(", ")):
            said, origin = True, Origin("a block with these names", certain=True)
        elif key and pair.declared:
            origin = Origin(quoted(subject.config, path := dotted(pair.scope, key)), (path,))
        else:
            unknown.append(pair)
            continue
        if said != is_gated(pair) and not lies_in(f"{pair.path}.", subject.unsettled):
            wrong.append((pair, origin))
    for (origin, gated), members in by_key(wrong, lambda item: (item[1], is_gated(item[0]))).items():
        pairs = [pair for pair, _ in members]
        found, expected = ("a gate", "none") if gated else ("no gate", "one")
        message = f"{where(paths(pairs))} has {found}, but {origin.text} calls for {expected}"
        if not gated and not pairs[0].site and origin.certain:
            message = f"{where(paths(pairs))} holds only {_names(pairs[0])}, but {origin.text} needs a third matrix"
        elif (site := pairs[0].site) and site.gate:
            message = (
                f"{where(paths(pairs))} holds only {_names(pairs[0])}, but {origin.text} is gated: {_names_at(site)}"
            )
        yield against(origin, message, pairs, "plain" if gated else "gated", "gated" if gated else "plain")
    yield from not_declared(unknown, "gating")


def is_gated(ffn: LayerFfn) -> bool:
    return ffn.fused is not None or ffn.gate is not None


def _names(pair: LayerFfn) -> str:
    return ", ".join(matrix_name(p.weight.name).rpartition(".")[2] for p in pair.projections.values())


def _names_at(site: Site) -> str:
    return ", ".join(filter(None, (site.gate, site.up, site.down)))


def _has_names_of(pair: LayerFfn, site: Site) -> bool:
    names = [matrix_name(projection.weight.name) for projection in pair.projections.values()]
    expected = [f".{name}" for name in (site.gate, site.up, site.down) if name]
    return len(names) == len(expected) and all(map(str.endswith, names, expected))


def _is_renamed_on_load(subject: Subject, pair: LayerFfn) -> bool:
    """A base model can be saved with the paths of one layout and the matrix names of another."""
    name = pair.down.weight.name
    is_loaded = any(destination(loader, name, loader.downs) for loader in loaders_of(subject))
    return is_loaded and any(_has_names_of(pair, known.site) for known in subject.architecture.known)


@rule("FFN205", "error", "config", "layers")
def foreign_names(subject: Subject) -> Outcomes:
    """The matrices are not named as this model type names them, so its loaders leave them out."""
    scheme = subject.checkpoint.quantization
    unloaded = {misfit.pair.path for misfit in misfits(subject)}  # another rule reports these
    wrong: list[tuple[LayerFfn, Site]] = []
    for pair in (pair for pair in subject.pairs if not is_wrapped(pair.up.weight.name)):
        if site := pair.site:
            is_foreign = site.gated == is_gated(pair) and not _has_names_of(pair, site)
            is_foreign = is_foreign and not _is_renamed_on_load(subject, pair)
            if is_foreign and not subject.has_own_code(pair) and not (scheme and scheme.method == "mlx"):
                wrong.append((pair, site))
        elif pair.path in unloaded:
            continue
        elif pair.declared and pair.declared.site and pair.declared.origins.layers.certain and not scheme:
            wrong.append((pair, pair.declared.site))  # quantizers rename modules, and their loaders know it
    for members in by_key(wrong, lambda item: item[1].at).values():
        (first, site), places = members[0], paths([pair for pair, _ in members])
        found = _names(first)
        expected = _names_at(site) + (f" in {site.at}" * (not first.site))
        message = f"{where(places)} holds {found}, but {subject.inspection.model_type} calls them {expected}"
        # transformers converts some older layouts as it loads.
        severity: Severity | None = None if first.site else "warning"
        hint = "rename the tensors, or correct model_type"
        yield Finding(message, hint, None, places, (), ("model_type",), expected, found, severity)
    if unknown := [pair for pair in subject.pairs if not pair.site and not pair.mtp]:
        yield Skip(f"the catalog does not know {where(paths(unknown))}", partly=True)


@rule("FFN206", "error", "config", "ffns")
def transposed(subject: Subject) -> Outcomes:
    """A matrix is stored the other way round from how this model type loads it."""
    wrong = []
    for pair in subject.pairs:
        if (site := pair.site) and _has_names_of(pair, site) and not subject.has_own_code(pair):
            for role, projection in pair.projections.items():
                expected = pair.is_loaded_transposed(role)
                if (projection.transposed != expected or _is_turned(pair)) and projection.inputs != projection.outputs:
                    wrong.append(projection.weight)
    if wrong:
        names, shape = tuple(weight.name for weight in wrong), wrong[0].shape
        expected_shape = str([*shape[:-2], shape[-1], shape[-2]])
        model_type = subject.inspection.model_type
        message = f"{where(names, 3)}: stored as {list(shape)}, where {model_type} loads {expected_shape}"
        yield Finding(
            message, "transpose the last two axes", None, names, expected=expected_shape, found=str(list(shape))
        )
    if unknown := [pair for pair in subject.pairs if not pair.site and not pair.mtp]:
        yield Skip(f"the catalog does not know {where(paths(unknown))}", partly=True)


@rule("FFN207", "note", "ffns")
def square_matrix(subject: Subject) -> Outcomes:
    """A matrix is square, so no check of one checkpoint can tell whether it was transposed."""
    projections = (projection for pair in subject.pairs for projection in pair.projections.values())
    if names := tuple(p.weight.name for p in projections if p.inputs == p.outputs):
        message = f"{where(names)}: square, so the orientation is undecidable from shapes"
        yield Finding(message, "after a conversion, `ffn-inspect diff` against the source shows it", tensors=names)


@rule("FFN208", "error", "config", "layers")
def bias_mismatch(subject: Subject) -> Outcomes:
    """The config declares biases that are not stored, or biases are stored that the configured model drops."""
    known = [(pair, pair.declared) for pair in subject.pairs if pair.declared and pair.declared.origins.biases.text]
    wrong = [(pair, declared) for pair, declared in known if _biases_differ(pair, declared)]
    for (origin, expected, found), members in by_key(
        wrong, lambda item: (item[1].origins.biases, item[1].biases, item[0].biases)
    ).items():
        pairs = [pair for pair, _ in members]
        wanted, stored = (f"biases on {', '.join(names)}" if names else "no biases" for names in (expected, found))
        message = f"{where(paths(pairs))} has {stored}, but should have {wanted} ({origin.text})"
        yield against(origin, message, pairs, wanted, stored)
    unknown = [pair for pair in subject.pairs if not (pair.declared and pair.declared.origins.biases.text)]
    yield from not_declared(unknown, "biases")


def _biases_differ(pair: LayerFfn, declared: Declared) -> bool:
    if pair.up.weight.layout == "gptq" and not declared.biases:
        return False  # AutoGPTQ stored a bias of zeros for every matrix
    # A gate that is missing, or fused on one side only, is another rule's matter.
    shared = {"up", "down"} | ({"gate"} if pair.gate and declared.site and declared.site.gate else set())
    return shared & set(pair.biases) != shared & set(declared.biases)


@rule("FFN209", "error", "ffns")
def misshapen_bias(subject: Subject) -> Outcomes:
    """A bias is not as long as its matrix has outputs."""
    wrong = []
    for pair in subject.pairs:
        # Where nothing confirms the orientation, either axis may be the outputs.
        is_oriented = pair.basis == "catalog"
        for p in pair.projections.values():
            if p.bias and {p.stored_outputs, p.stored_outputs if is_oriented else p.inputs}.isdisjoint(
                p.bias.shape[-2:]
            ):
                wrong.append((p.bias, p.stored_outputs))
    if wrong:
        (bias, outputs), names = wrong[0], tuple(bias.name for bias, _ in wrong)
        message = f"{where(names)}: of shape {list(bias.shape)}, beside a matrix with {outputs} outputs"
        yield Finding(message, "convert the weights again", None, names, expected=outputs, found=str(list(bias.shape)))
