"""Rules about what transformers refuses to load, or leaves out as it loads."""

from collections.abc import Iterator

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checkpoint.mlx import is_for_mlx
from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding, Severity, Skip
from ffn_inspect.checks.loader import destination, is_measured, loaders_of, misfits
from ffn_inspect.checks.places import names_of, paths, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.rules.tensors import is_wrapped
from ffn_inspect.detect.catalog.loading import Loader, loader_named
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.groups import by_key


@rule("FFN214", "error", "config", "ffns")
def unloadable_names(context: Context) -> Outcomes:
    """An FFN lies under a prefix, a layer number or a module name that the model's class does not load, even after
    transformers' own renamings. transformers fills that FFN with random weights. It is a warning if `architectures`
    names a class that transformers does not have. MLX conversions are not judged."""
    wrong = [misfit for misfit in misfits(context) if not is_wrapped(misfit.ffn.down.weight.name)]
    for place, members in by_key(wrong, lambda misfit: misfit.wanted.at).items():
        places = paths(misfit.ffn for misfit in members)
        found, severity = where(places), _severity(context)
        message = f"transformers does not load {found}: {context.inspection.model_type} has it at {place}"
        hint = "rename the tensors, or correct model_type and architectures"
        yield Finding(message, hint, tensors=places, expected=place, found=found, severity=severity)
    judged = set(paths(_measured(context, context.ffns))) if loaders_of(context) else set()
    if unknown := paths(ffn for ffn in context.ffns if ffn.path not in judged and not ffn.mtp):
        yield Skip(f"it is not known under which names transformers loads {where(unknown)}", partly=True)


def _measured(context: Context, ffns: list[LayerFfn]) -> list[LayerFfn]:
    return [ffn for ffn in ffns if ffn.declared and is_measured(context, ffn.declared.site)]


@rule("FFN226", "error", "config", "ffns")
def unloadable_router(context: Context) -> Outcomes:
    """A router is stored `[hidden, experts]` where the model's class loads `[experts, hidden]`, or under a name that
    it does not load."""
    findings = min((list(_router_faults(context, loader)) for loader in loaders_of(context)), key=len, default=[])
    if findings and not is_for_mlx(context.checkpoint):
        yield from findings
    if context.inspection.mixtures and not any(loader.routers for loader in loaders_of(context)):
        yield Skip("it is not known how transformers loads this model's routers", partly=True)


def _router_faults(context: Context, loader: Loader) -> Iterator[Finding]:
    turned: list[Weight] = []
    misnamed: list[Weight] = []
    for ffn in _measured(context, context.routed_ffns) if loader.routers else ():
        # Where the experts are not loaded either, the cause is already reported.
        if not ffn.mixture or not destination(loader, ffn.down.weight.name, loader.downs):
            continue
        router = ffn.mixture.weights.get("router")
        if router and loader.converts(router.name):
            continue
        if not router:  # it may be there under a name that says nothing
            others = ffn.mixture.all_weights
            if not any(destination(loader, weight.name, loader.routers) for weight in others):
                misnamed += [weight for weight in others if weight.shape == (ffn.experts, ffn.hidden_size)]
        elif not destination(loader, router.name, loader.routers):
            misnamed.append(router)
        elif router.shape == (ffn.hidden_size, ffn.experts) and ffn.hidden_size != ffn.experts:
            turned.append(router)
    severity = _severity(context)
    if turned:
        names = names_of(turned)
        found, expected = str(list(turned[0].shape)), str(list(reversed(turned[0].shape)))
        message = f"{where(names)}: stored as {found}, where {context.inspection.model_type} loads {expected}"
        yield Finding(message, "transpose it", tensors=names, expected=expected, found=found, severity=severity)
    if misnamed and not context.checkpoint.quantization:
        names = names_of(misnamed)
        message = f"transformers does not load {where(names)}: its router is {loader.routers[0]}"
        yield Finding(message, "rename the tensors", tensors=names, expected=loader.routers[0], severity=severity)


def _severity(context: Context) -> Severity | None:
    """A class of the publisher's own may wrap the model, and load other names."""
    is_foreign = context.config.get("architectures") and not loader_named(context.config)
    return "warning" if is_foreign else None
