"""Rules about the weights that an FFN or a mixture has besides its projections."""

from collections.abc import Iterator

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding
from ffn_inspect.checks.places import lies_in, names_of, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.groups import by_key

Shape = tuple[int, ...]

_CONVERT = "convert the weights again"
_OF_OTHER_RULES = ("router", "router_bias", "selection_bias", "shared_gate", "hash_table")


@rule("FFN217", "error", "config", "layers")
def missing_part(context: Context) -> Outcomes:
    """A layer lacks a weight that the other layers of its kind have, or holds it in a shape that does not fit: a
    norm within the FFN, a latent projection, or a step of a router's MLP. Only model types whose code the catalog
    has seen are checked."""
    missing: list[str] = []
    for alike in by_key(_catalogued(context), lambda ffn: (ffn.stack, ffn.module, ffn.role)).values():
        stored = [_parts(ffn) for ffn in alike]
        usual = {part: name for parts in stored for part, name in parts.items()}
        for ffn, own in zip(alike, stored, strict=True):
            lacking = [part for part in usual if part not in own and not _is_spared(ffn, part)]
            missing += [f"{ffn.stack}.{ffn.layer}.{usual[part]}" for part in lacking]
    if missing:
        message = f"{where(missing)}: absent or of another shape, where the other layers have it"
        yield Finding(message, _CONVERT, tensors=tuple(dict.fromkeys(missing)))


def _catalogued(context: Context) -> list[LayerFfn]:
    ffns = [ffn for ffn in context.ffns if ffn.site and not ffn.mtp] if context.is_catalogued else []
    return [ffn for ffn in ffns if not lies_in(f"{ffn.path}.", context.gaps.unsettled)]


def _parts(ffn: LayerFfn) -> dict[str, str]:
    """Their names within the layer, by what they do."""
    weights: dict[str, Weight] = {}
    for extra in ffn.extras:
        if extra.kind == "norm" or "step" in extra.values or "rank" in extra.values:
            weights |= {f"{extra.values.get('on')}.{extra.kind}.{key}": w for key, w in extra.weights.items()}
    if ffn.mixture:
        weights |= {role: weight for role, weight in ffn.mixture.weights.items() if role not in _OF_OTHER_RULES}
    return {part: weight.name.removeprefix(f"{ffn.stack}.{ffn.layer}.") for part, weight in weights.items()}


def _is_spared(ffn: LayerFfn, part: str) -> bool:
    """The first layer has no state to carry."""
    network = ffn.mixture.routing.network if ffn.mixture else ()
    return ffn.layer == 0 and "carried" in network and part == f"router_{network.index('carried')}"


@rule("FFN227", "error", "config", "layers")
def misshapen_mixture(context: Context) -> Outcomes:
    """A router, a latent projection, or a norm or bias around the experts does not fit the width of what it reads.
    Only model types whose code the catalog has seen are checked."""
    wrong = []
    for ffn in _catalogued(context):
        if not ffn.mixture:
            continue
        for role, shape in _fitting_shapes(ffn, ffn.mixture):
            weight = ffn.mixture.weights.get(role)
            if weight and not weight.has_unknown_packing and weight.shape != shape:
                wrong.append((weight, shape))
    if wrong:
        (weight, shape), names = wrong[0], names_of(weight for weight, _ in wrong)
        found, expected = str(list(weight.shape)), str(list(shape))
        message = f"{where(names)}: of shape {found}, where the weights around it need {expected}"
        yield Finding(message, _CONVERT, tensors=names, expected=expected, found=found)


def _fitting_shapes(ffn: LayerFfn, mixture: Mixture) -> Iterator[tuple[str, Shape]]:
    """By role. Whether there is a row for each expert, and which way round a router lies, is for other rules."""
    weights, inner = mixture.weights, ffn.up.inputs
    latent = weights.get("latent_down")
    if (latent is None) != ("latent_up" not in weights):
        return
    stream = latent.shape[-1] if latent and latent.shape else inner
    yield "latent_down", (inner, stream)
    yield "latent_up", (stream, inner)
    yield "latent_input_norm", (inner,)
    yield "latent_norm", (inner,)
    yield "output_bias", (stream,)
    for role in ("router", "image_router"):
        if role in weights and stream not in weights[role].shape:
            yield role, (mixture.experts + mixture.routing.spare_logits, stream)
    yield from _shapes_of_network(mixture, stream)


def _shapes_of_network(mixture: Mixture, width: int) -> Iterator[tuple[str, Shape]]:
    network = mixture.routing.network
    for position, step in enumerate(network):
        role = f"router_{position}"
        if step != "linear":
            yield role, (width,)
            continue
        if not (role in mixture.weights and mixture.weights[role].shape):
            return
        is_last = position == len(network) - 1
        outputs = mixture.experts + mixture.routing.spare_logits if is_last else mixture.weights[role].shape[0]
        yield role, (outputs, width)
        yield f"{role}_bias", (outputs,)
        width = outputs
    if network:
        yield "selection_bias", (width,)
