"""The record of an FFN that lies at a site of diffusers or timm."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.catalog.libraries import LibrarySite, Step, StepType
from ffn_inspect.detect.config import Config, tower_of
from ffn_inspect.detect.evidence import Decision, Evidence, Origin, Origins
from ffn_inspect.detect.extras import Tensors, find_extras
from ffn_inspect.detect.from_library.blocks import Block
from ffn_inspect.detect.layer_ffn import Declared, Extra, ExtraKind, LayerFfn
from ffn_inspect.detect.library_model import LibraryModel
from ffn_inspect.detect.names import NUMBER, without_expert
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.detect.roles import role_of
from ffn_inspect.forms import Form

_STEPS: dict[StepType, tuple[ExtraKind, str]] = {
    "batch_norm": ("norm", "inner norm: BatchNorm"),
    "layer_norm": ("norm", "inner norm: LayerNorm"),
    "rms_norm": ("norm", "inner norm: RMSNorm"),
    "grn": ("norm", "inner norm: global response normalisation"),
    "depthwise": ("convolution", "a depthwise convolution"),
    "depthwise_added": ("convolution", "a depthwise convolution, added to its input,"),
    "affine": ("multiplier", "a learned scale or shift"),
    "activation": ("activation", "a further activation"),
    "other": ("norm", "a step of its own kind"),
}


def stored_ffn(
    readings: list[Block], position: int | None, model: LibraryModel, config: Config, neighbours: Neighbours
) -> LayerFfn:
    """`position` is the word of its path that is the layer number. An FFN without one is layer 0 of its own stack."""
    block = readings[0]
    site, projections, path = block.site, block.projections, block.path
    stack, layer, module = path, 0, ""
    if position is not None:
        words = path.split(".")
        stack, layer = ".".join(words[:position]), int(words[position])
        module = without_expert(".".join(words[position + 1 :]))
    down = projections["down"]
    experts = sum(weight.count for weight in down.matrices) if down.weight.per_expert else None
    decision = _decide_form([reading.site for reading in readings], model)
    own_paths = _own_paths(path, site)
    outside = {name for reading in readings for name in reading.site.outside}
    under = {weight.name[len(path) + 1 :]: weight for own in own_paths for weight in neighbours.under(own)}
    # These are the same in any library: bounds, adapters and a quantizer's transforms.
    general = find_extras(Tensors(projections, under), decision.value, None, config, layer)
    return LayerFfn(
        stack=stack,
        layer=layer,
        module=module,
        path=without_expert(path),
        tower=_tower(model, config, stack),
        scope=(),
        role=role_of(f"{module}.{site.up}", experts),
        form=decision.value,
        basis=decision.basis,
        doubts=decision.doubts,
        activation_key=model.activation_key,
        hidden_size=down.outputs,
        intermediate_size=down.inputs,
        experts=experts,
        fused=site.fused,
        projections=projections,
        biases=tuple(role for role, projection in projections.items() if projection.bias),
        extras=(*_step_extras(site, block.steps), *(e for e in general if e.kind not in ("norm", "convolution"))),
        evidence=(*(Evidence("shapes", text) for text in _shape_evidence(block)), *decision.evidence),
        own_paths=own_paths,
        outside=tuple(w for name, w in under.items() if name in outside or name.rpartition(".")[0] in outside),
    )


def declared_ffn(sites: list[LibrarySite], model: LibraryModel, config: Config) -> Declared:
    """From a config alone, for the sites at one place. Their sizes and layers are not catalogued."""
    site = sites[0]
    stack, _, module = site.at.partition(f".{NUMBER}")
    decision = _decide_form(sites, model)
    decision = replace(decision, doubts=(*decision.doubts, "it may be that no layer has this FFN"))
    unknown = Origin(doubt=f"only the tensors tell it for a model of {model.library}")
    return Declared(
        stack=stack,
        module=without_expert(module.removeprefix(".")),
        tower=_tower(model, config, stack),
        scope=(),
        role=role_of(f"{module}.{site.up}", int("*" in module)),
        form=decision.value,
        basis=decision.basis,
        doubts=(*decision.doubts, f"no sizes: {unknown.doubt}"),
        activation_key=model.activation_key,
        hidden_size=None,
        intermediate_size=None,
        fused=site.fused,
        extras=tuple(_step_extras(site, [{} for _ in site.steps])),
        evidence=decision.evidence,
        layers=(),
        depth=None,
        site=None,
        origins=Origins(hidden_size=unknown, intermediate_size=unknown, layers=unknown, biases=Origin()),
    )


def _tower(model: LibraryModel, config: Config, stack: str) -> str:
    return "vision" if model.library == "timm" else tower_of(config, (), stack)


def _decide_form(sites: list[LibrarySite], model: LibraryModel) -> Decision[Form]:
    first, doubts = sites[0], list(model.doubts)
    form = first.form
    if any((site.form, site.fused, site.steps) != (form, first.fused, first.steps) for site in sites):
        doubts.append(f"{model.title} has several kinds of FFN here, which cannot be told apart")
    if first.activation is None:
        doubts.append("no known form fits what it computes with these arguments")
    if any(step.type == "other" for step in first.steps):
        doubts.append("a step between its projections is not understood")
    if model.is_activation_open or any(site.form != form for site in sites):
        is_gating_known = all(site.form.gated == form.gated for site in sites)
        form = Form(form.gated if is_gating_known else None, None)
    return Decision(form, model.evidence, tuple(doubts))


def _own_paths(path: str, site: LibrarySite) -> tuple[str, ...]:
    if not site.inline:
        return (path,)
    modules = (site.gate, site.up, site.down, *(step.module for step in site.steps))
    return tuple(dict.fromkeys(f"{path}.{module.partition('.')[0]}" for module in modules if module))


def _step_extras(site: LibrarySite, weights: Sequence[dict[str, Weight]]) -> Iterator[Extra]:
    for step, own in zip(site.steps, weights, strict=True):
        kind, title = _STEPS[step.type]
        if step.activation:
            title += f", {step.activation},"
        settings = {"step": step.type, "on": step.on, "eps": step.eps, "activation": step.activation}
        settings["fused"] = site.fused if step.on == "up" else None
        values = {name: value for name, value in settings.items() if value is not None}
        named = {f"{step.module}.{last}": weight for last, weight in own.items()}
        yield Extra(kind, f"{title} on {_operand(step, site)}", values, named)


def _operand(step: Step, site: LibrarySite) -> str:
    return "g and u" if site.fused and step.on == "up" else step.on[0]


def _shape_evidence(block: Block) -> Iterator[str]:
    site, up, down = block.site, block.projections["up"], block.projections["down"]
    widening = f"{site.gate} and {site.up}" if site.gate else site.up
    gating = "gated" if site.form.gated else "no gate"
    yield f"{gating}: {widening} {list(up.weight.shape)}, {site.down} {list(down.weight.shape)}"
    for name, axis, share in ((site.up, "rows", up.rows), (site.down, "columns", down.columns)):
        if share:
            yield f"{name} is shared with attention: the FFN has its {axis} {share[0]} to {share[-1]}"
