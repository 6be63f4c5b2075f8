"""Rules about what transformers refuses to load, or leaves out as it loads."""

from collections.abc import Iterator

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checks.experts import routed_pairs
from ffn_inspect.checks.findings import Finding, Severity, Skip
from ffn_inspect.checks.loader import destination, is_for_mlx, is_measured, loaders_of, misfits
from ffn_inspect.checks.places import where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.shapes import paths
from ffn_inspect.checks.subject import Subject
from ffn_inspect.checks.tensors import is_wrapped
from ffn_inspect.detect.catalog.loading import Loader, loader_named
from ffn_inspect.groups import by_key


@rule("FFN214", "error", "config", "ffns")
def unloadable_names(subject: Subject) -> Outcomes:
    """An FFN lies under a prefix, a layer number or a module name that the model's class does not load, even after
    transformers' own renamings. transformers fills that FFN with random weights. It is a warning if `architectures`
    names a class that transformers does not have. MLX conversions are not judged."""
    wrong = [misfit for misfit in misfits(subject) if not is_wrapped(misfit.pair.down.weight.name)]
    for place, members in by_key(wrong, lambda misfit: misfit.wanted.at).items():
        places = paths([misfit.pair for misfit in members])
        message = f"transformers does not load {where(places)}: {subject.inspection.model_type} has it at {place}"
        hint = "rename the tensors, or correct model_type and architectures"
        yield Finding(message, hint, None, places, expected=place, found=where(places), severity=_severity(subject))
    judged = [pair for pair in subject.pairs if pair.declared and is_measured(subject, pair.declared.site)]
    paired = set(paths(judged)) if loaders_of(subject) else set()
    if unknown := [pair for pair in subject.pairs if pair.path not in paired and not pair.mtp]:
        yield Skip(f"it is not known under which names transformers loads {where(paths(unknown))}", partly=True)


@rule("FFN226", "error", "config", "ffns")
def unloadable_router(subject: Subject) -> Outcomes:
    """A router is stored `[hidden, experts]` where the model's class loads `[experts, hidden]`, or under a name that
    it does not load."""
    findings = min((list(_router_faults(subject, loader)) for loader in loaders_of(subject)), key=len, default=[])
    if findings and not is_for_mlx(subject.checkpoint):
        yield from findings
    if subject.inspection.mixtures and not any(loader.routers for loader in loaders_of(subject)):
        yield Skip("it is not known how transformers loads this model's routers", partly=True)


def _router_faults(subject: Subject, loader: Loader) -> Iterator[Finding]:
    # Where the experts are not loaded either, the cause is already reported.
    experts = {
        (pair.stack, pair.layer): pair
        for pair in routed_pairs(subject)
        if pair.declared
        and is_measured(subject, pair.declared.site)
        and destination(loader, pair.down.weight.name, loader.downs)
    }
    turned: list[Weight] = []
    misnamed: list[Weight] = []
    for mixture in subject.inspection.mixtures if loader.routers else ():
        ffn, router = experts.get((mixture.stack, mixture.layer)), mixture.weights.get("router")
        if not ffn or (router and loader.converts(router.name)):
            continue
        if not router:  # it may be there under a name that says nothing
            others = mixture.weights.values()
            if not any(destination(loader, weight.name, loader.routers) for weight in others):
                misnamed += [weight for weight in others if weight.shape == (ffn.experts, ffn.hidden_size)]
        elif not destination(loader, router.name, loader.routers):
            misnamed.append(router)
        elif router.shape == (ffn.hidden_size, ffn.experts) and ffn.hidden_size != ffn.experts:
            turned.append(router)
    severity = _severity(subject)
    if turned:
        names = tuple(router.name for router in turned)
        found, expected = str(list(turned[0].shape)), str(list(reversed(turned[0].shape)))
        message = f"{where(names)}: stored as {found}, where {subject.inspection.model_type} loads {expected}"
        yield Finding(message, "transpose it", None, names, expected=expected, found=found, severity=severity)
    if misnamed and not subject.checkpoint.quantization:
        names = tuple(router.name for router in misnamed)
        message = f"transformers does not load {where(names)}: its router is {loader.routers[0]}"
        yield Finding(message, "rename the tensors", None, names, expected=loader.routers[0], severity=severity)


def _severity(subject: Subject) -> Severity | None:
    """A class of the publisher's own may wrap the model, and load other names."""
    is_foreign = subject.config.get("architectures") and not loader_named(subject.config)
    return "warning" if is_foreign else None
