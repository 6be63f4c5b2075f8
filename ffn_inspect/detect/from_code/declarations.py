"""The FFNs that the code builds from a config, as declarations. Tensors are held against those, or they stand alone."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.architecture import Architecture
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.config import (
    Config,
    is_past_the_last_layer,
    part_of,
    quoted,
    scope_for,
    tower_of,
)
from ffn_inspect.detect.decide_form import form_fields
from ffn_inspect.detect.evidence import Evidence, Origin, Origins
from ffn_inspect.detect.extras import Tensors, find_extras
from ffn_inspect.detect.from_code.answers import built_ffns, extras_of, with_open_roles_doubted
from ffn_inspect.detect.from_code.found import Code, CodeFfn, Shape, Size
from ffn_inspect.detect.from_code.projection_extras import projection_extras
from ffn_inspect.detect.layer_ffn import Declared
from ffn_inspect.detect.names import (
    Names,
    is_numbered,
    layer_position,
    matrix_name,
    module_around,
    outer_paths,
    pattern_of,
    sounds_like_ffn,
    sounds_like_mtp,
    sounds_like_norm,
    tower_named,
    without_expert,
)
from ffn_inspect.detect.roles import role_of, with_lone_shared_as_dense
from ffn_inspect.groups import by_key

_TOWER_MODULE = re.compile(r"(tower|model|encoder|backbone|featurizer|vision|visual|audio|vit|vpm|apm)$")
_CONNECTOR = re.compile(r"align|project|connect|adapter|resampler|perceiver|tokenizer|head")


def with_declared_by_code(
    declared: Sequence[Declared], code: Code, architecture: Architecture, weights: Sequence[Weight]
) -> tuple[Declared, ...]:
    """The code's own account of each stack that it was followed through. The usual keys speak for the other towers."""
    code = with_open_roles_doubted(code, (ffn.path for ffn in code.ffns.values() if ffn.is_routed))
    code = replace(code, ffns={down: ffn for down, ffn in code.ffns.items() if not ffn.is_matched_by_names})
    code = code if weights else _with_further_matrices_doubted(code)
    sites = {(known.site.at, known.site.names): known.site for known in architecture.from_code}
    stored = {pattern_of(matrix_name(weight.name)) for weight in weights} if code.ffns else set()
    gaps = list(_gaps(code))
    entries: list[Declared] = []
    for pattern, alike in by_key(built_ffns(code), lambda pair: pattern_of(pair[0].path)).items():
        stack = pattern.partition("#")[0]
        is_stored = any(name.startswith(stack) for name in stored)
        if is_stored or not (weights or any(gap.startswith(stack) for gap in gaps)):
            position = layer_position([ffn.path for ffn, _ in alike])
            entries += _declared(architecture.config, alike, position, sites, code.has_tied_ffns)
    entries += [] if weights else _of_odd_forms(architecture.config, code, gaps)
    stacks = by_key(entries, lambda entry: (entry.stack, entry.mtp))
    depths = {stack: 1 + max(max(entry.layers) for entry in own) for stack, own in stacks.items()}
    entries = [replace(entry, depth=depths[entry.stack, entry.mtp]) for entry in with_lone_shared_as_dense(entries)]
    undecided = {pattern_of(ffn.path) for ffn in code.ffns.values() if ffn.may_be_absent}
    entries = [replace(entry, layers=()) if entry.site and entry.site.at in undecided else entry for entry in entries]
    covered = {(part, entry.mtp) for entry in entries for part in (entry.tower, entry.scope) if part}
    others = (d for d in declared if (d.tower, d.mtp) not in covered and (d.scope, d.mtp) not in covered)
    others = (_with_odd_structure(entry, code) for entry in others)
    others = (entry for entry in others if not _repeats_a_stack(entry, entries))
    return (*entries, *(entry for entry in others if not entries or not _is_guessed_connector(entry)))


def _of_odd_forms(config: Config, code: Code, gaps: list[str]) -> Iterator[Declared]:
    """Dense FFNs that no form names. If their names do not show them to be FFNs, the usual keys would miss them."""
    odd = (ffn for ffn in code.ffns.values() if ffn.is_channelwise and not ffn.is_routed)
    for pattern, ffns in by_key(odd, lambda ffn: pattern_of(ffn.path)).items():
        if any(gap.startswith(pattern.partition("#")[0]) for gap in gaps):
            continue
        position = layer_position([ffn.path for ffn in ffns])
        layers = defaultdict(list)
        for ffn in ffns:
            words = ffn.path.split(".")
            stack, module = ".".join(words[:position]), ".".join(words[position + 1 :])
            if ffn.down_sizes:
                layers[stack, module, ffn.down_sizes, ffn.decision].append(int(words[position]))
        for (stack, module, (hidden_size, width), decision), numbers in layers.items():
            scope, built = scope_for(config, stack, hidden_size, width), Origin("as the code builds it")
            yield Declared(
                **form_fields(decision),
                stack=stack,
                module=module,
                tower=tower_of(config, scope, stack),
                scope=scope,
                layers=tuple(numbers),
                role="dense",
                hidden_size=hidden_size,
                intermediate_size=width,
                is_countable=False,
                depth=None,
                site=None,
                origins=Origins(hidden_size=built, intermediate_size=built, layers=built, biases=Origin()),
            )


def _with_odd_structure(entry: Declared, code: Code) -> Declared:
    """Keys that usually count an FFN's experts, or name its form, mean something else if no FFN is built as usual."""
    named = [] if entry.site else [ffn for ffn in code.ffns.values() if sounds_like_ffn(pattern_of(ffn.path))]
    if not named or not all(ffn.has_odd_structure for ffn in named):
        return entry
    decision = named[0].decision
    return replace(entry, **form_fields(decision), role="dense", experts=None, experts_per_token=None, evidence=())


def _repeats_a_stack(entry: Declared, built: list[Declared]) -> bool:
    """A part of the config may only copy the hidden size and the depth of a stack that the code builds."""
    is_outline = entry.site is None and entry.intermediate_size is None
    return is_outline and any((own.hidden_size, own.depth) == (entry.hidden_size, entry.depth) for own in built)


def _is_guessed_connector(entry: Declared) -> bool:
    """Its part of the config has a size and a depth, but the code showed no FFN for it."""
    return entry.site is None and _CONNECTOR.search(".".join(entry.scope)) is not None


def notes_on_unread_parts(code: Code, declared: Sequence[Declared]) -> Iterator[str]:
    """For a config alone, whose answer would seem whole without them."""
    if not code.ffns:  # another note says that nothing was read
        return
    if module := next(_gaps(code), None):
        yield f"the code's {module} is not followed, so only the usual keys describe that stack"
    towers = {entry.tower for entry in declared if not _CONNECTOR.search(entry.stack)}
    unread = (gap.removesuffix(".?") for gap in code.gaps if gap.endswith(".?") and not is_numbered(gap))
    for tower, paths in by_key(filter(_TOWER_MODULE.search, unread), tower_named).items():
        if tower and tower not in towers:
            yield f"{paths[0]} is built in a way that is not followed, so any FFNs of the {tower} tower are left out"


def _with_further_matrices_doubted(code: Code) -> Code:
    """Those in a dense FFN's own module. Were they stored, they would show as unexplained."""
    further = {module_around(gap): gap for gap in code.gaps if gap.endswith(".weight")}
    mixtures = {path for ffn in code.ffns.values() if ffn.is_routed for path in outer_paths(ffn.down)}

    def checked(ffn: CodeFfn) -> CodeFfn:
        is_own_module = sounds_like_ffn(f"#.{ffn.path.rpartition('.')[2]}") and f"{ffn.path}." not in mixtures
        if ffn.path not in further or not is_own_module:
            return ffn
        name = further[ffn.path].removeprefix(f"{ffn.path}.")
        return ffn.doubted((f"its module also holds {name}, and what that does to the FFN is not known",))

    return replace(code, ffns={down: checked(ffn) for down, ffn in code.ffns.items()})


def _gaps(code: Code) -> Iterator[str]:
    """The patterns of modules that are named like an FFN, and in which none was followed."""
    followed = {pattern_of(ffn.path) for ffn in code.ffns.values() if ffn.shape}
    by_module = by_key(sorted(set(map(pattern_of, code.gaps))), module_around)
    for module, gaps in by_module.items():
        is_lone_matrix = len(gaps) == 1 and not gaps[0].endswith("?")
        is_named_so = sounds_like_ffn(f"#.{module.rpartition('.')[2]}") and not sounds_like_norm(module)
        if is_named_so and not is_lone_matrix and not any(path.startswith(module) for path in followed):
            yield module


def _declared(
    config: Config,
    ffns: list[tuple[CodeFfn, Shape]],
    position: int,
    sites: dict[tuple[str, Names], Site],
    are_tied: bool,
) -> Iterator[Declared]:
    def is_mtp(ffn: CodeFfn) -> bool:
        part = part_of(config, sites[pattern_of(ffn.path), ffn.names].scope)
        return sounds_like_mtp(ffn.path) or is_past_the_last_layer(part, int(ffn.path.split(".")[position]))

    def likeness(pair: tuple[CodeFfn, Shape]) -> tuple[object, ...]:
        ffn, shape = pair
        words = ffn.path.split(".")
        return (
            *words[:position],
            "",
            *words[position + 1 :],
            ffn.names,
            shape,
            ffn.decision,
            ffn.factors,
            ffn.output_scale,
            ffn.compositions,
            ffn.preparations,
            ffn.is_shared,
            is_mtp(ffn),
        )

    for alike in by_key(ffns, likeness).values():
        ffn, shape = alike[0]
        words, site = ffn.path.split("."), sites[pattern_of(ffn.path), ffn.names]
        stack, module = ".".join(words[:position]), without_expert(".".join(words[position + 1 :]))
        experts = shape.experts.value if shape.experts else None
        layers = tuple(int(each.path.split(".")[position]) for each, _ in alike)
        built = Origin(f"as {shape.built_at} builds it")
        origins = Origins(
            hidden_size=_origin(config, shape.hidden_size, shape),
            intermediate_size=_origin(config, shape.width, shape),
            experts=_origin(config, shape.experts, shape) if shape.experts else Origin(),
            layers=built.doubted("layers that share an FFN may store it once") if are_tied else built,
            biases=Origin() if shape.biases is None else replace(built, certain=True),
        )
        yield Declared(
            **form_fields(ffn.decision),
            stack=stack,
            module=module,
            tower=tower_of(config, site.scope, stack),
            scope=site.scope,
            layers=layers,
            role="shared_experts" if ffn.is_shared else role_of(f"{module}.{ffn.names.up}", experts),
            mtp=is_mtp(ffn),
            hidden_size=shape.hidden_size.value,
            intermediate_size=shape.width.value,
            experts=experts,
            fused=shape.fused,
            biases=shape.biases or (),
            is_countable=not (are_tied or ffn.compositions or any(_may_be_compressed(config, f) for f, _ in alike)),
            extras=(
                *find_extras(Tensors(), ffn.decision.value, site, config, layers[0]),
                *extras_of(ffn),
                *projection_extras(ffn, {}),
            ),
            evidence=(*ffn.decision.evidence, Evidence("code", f"width: {origins.intermediate_size.text}")),
            depth=None,
            site=site,
            origins=origins,
        )


def _may_be_compressed(config: Config, ffn: CodeFfn) -> bool:
    """A compressor's config has a rank for each matrix that it replaces, in a step that is seldom followed."""
    if not ffn.decision.doubts:
        return False
    tables = [value for value in config.values() if isinstance(value, dict)]
    return any(name in table for table in tables for name in ffn.names.under(ffn.path))


def _origin(config: Config, size: Size, shape: Shape) -> Origin:
    """Certain only if it rests on the config: a default in the source may be one that a loader overrides."""
    keys = ", ".join(quoted(config, key) for key in size.keys)
    text = f"as {shape.built_at} builds it" + (f" from {keys}" if keys else "")
    return Origin(text, size.keys, certain=bool(size.keys))
