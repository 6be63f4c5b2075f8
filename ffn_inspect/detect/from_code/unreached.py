"""Stored layers that building the model did not reach are matched to a class by the names of their members."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from ffn_inspect.checkpoint import EXPERT, Weight
from ffn_inspect.detect.config import HIDDEN_SIZE_KEYS, Config, size_of
from ffn_inspect.detect.from_code.found import Code, CodeFfn
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import (
    Arguments,
    Class,
    Function,
    Instance,
    Value,
    is_module,
    is_term,
    options_of,
)
from ffn_inspect.detect.from_code.modules import walk
from ffn_inspect.detect.names import outer_paths, sounds_like_ffn, sounds_like_norm
from ffn_inspect.groups import by_key
from ffn_inspect.wording import printable

Tensors = tuple[tuple[str, tuple[int, ...]], ...]
"""The names within one layer, each with its shape."""

_MOST_KINDS = 32  # of layer
_MOST_CLASSES = 4  # for one kind
_LAYER = re.compile(r"(.*\.\d+)\.([A-Za-z_]\w*\..*)")  # the innermost numbered module that has members with names


def unreached_layers(weights: Sequence[Weight], code: Code) -> dict[Tensors, list[str]]:
    """By what they hold, the paths of those that have matrices of an FFN's shapes, and no FFN that the code showed."""
    reached = {path for ffn in code.ffns.values() for path in outer_paths(ffn.down)}
    towers = tuple(f"{tower.path}." for tower in code.towers if tower.name and tower.library != "other")
    places = ((_LAYER.fullmatch(w.name), w.shape) for w in weights if not w.name.startswith(towers))
    unreached = [(place, shape) for place, shape in places if place and f"{place[1]}." not in reached]
    by_module: dict[str, list[tuple[str, tuple[int, ...]]]] = defaultdict(list)
    for place, shape in unreached:
        by_module[place[1]].append((place[2], shape))
        # A layer may only wrap whole blocks that were built elsewhere, as Flamingo's does.
        block, _, name = place[2].partition(".")
        if not sounds_like_ffn(f"#.{block}"):
            by_module[f"{place[1]}.{block}"].append((name, shape))
    held = {path: tuple(sorted(tensors)) for path, tensors in by_module.items()}
    kinds = by_key(held, held.__getitem__)
    return {tensors: kinds[tensors] for tensors in islice(filter(_has_widening_pair, kinds), _MOST_KINDS)}


def _has_widening_pair(tensors: Tensors) -> bool:
    shapes = {shape[:2] for _, shape in tensors if len(shape) > 1}
    return any(width > hidden and {(width, hidden), (2 * width, hidden)} & shapes for hidden, width in shapes)


def matched_by_names(
    machine: Machine, layers: dict[Tensors, list[str]], text_of: Callable[[str], str], settings: Value
) -> Iterator[CodeFfn]:
    """`text_of` gives the source of a file of the repository. `settings` is the config, as its class has it."""
    frames = machine.own_files()
    source = "\n".join(text_of(frame.file) for frame in frames if frame.file)
    classes = dict.fromkeys(value for frame in frames for value in frame.names.values() if isinstance(value, Class))
    members = {kind: _members(machine, kind) for kind in classes if kind.is_own and kind.stands_in_for("Module")}
    for tensors, paths in layers.items():
        names = {name.partition(".")[0] for name, _ in tensors}
        fitting = [kind for kind in members if names <= members[kind]]
        if not 0 < len(fitting) <= _MOST_CLASSES:
            continue
        readings = [ffns for kind in fitting if (ffns := _read(machine, kind, tensors, source, settings))]
        if len({tuple((ffn.down, ffn.names, ffn.decision.value, ffn.norm) for ffn in ffns) for ffns in readings}) == 1:
            yield from (replace(ffn, path=f"{path}.{ffn.path}".rstrip(".")) for path in paths for ffn in readings[0])


def _members(machine: Machine, kind: Class) -> set[str]:
    """The attributes that its constructors assign."""
    found = set()
    for ancestor in kind.ancestors:
        constructor = ancestor.names.get("__init__")
        for node in ast.walk(constructor.node) if isinstance(constructor, Function) else ():
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    machine.spend()
                    found.add(name)
    return found


def _read(machine: Machine, kind: Class, tensors: Tensors, source: str, settings: Value) -> list[CodeFfn]:
    """The class is built without its sizes, and then given the stored ones."""
    constructor = kind.find("__init__")
    if not isinstance(constructor, Function):
        return []
    open_names = [name for name in constructor.defaults if _is_given_several_values(name, source)]
    named: dict[str, Value] = {name: machine.term(f"the value of {name}") for name in open_names}
    first = next((parameter.arg for parameter in constructor.node.args.args[1:]), "")
    if first in ("config", "cfg", "args") and _is_described_by(settings, tensors):
        named[first] = settings
    layer = machine.call(kind, Arguments([], named))
    if not isinstance(layer, Instance):
        return []
    for name, shape in tensors:
        if len(shape) > 1:
            _resize(layer, name.split("."), shape)
    stored = {name.removesuffix(".weight") for name, _ in tensors}
    _, contents = walk(machine, layer, is_layer=True)
    found = [held.ffn for held in contents.ffns]
    place = f"{constructor.frame.file}:{constructor.node.lineno}"
    doubt = printable(f"{kind.name} at {place} is taken to be its layer by names alone, and with its default arguments")
    return [
        replace(ffn, is_matched_by_names=True).doubted((doubt,))
        for ffn in found
        if not ffn.is_routed and ffn.down in stored and not _may_enclose_experts(ffn, stored)
    ]


def _may_enclose_experts(ffn: CodeFfn, stored: set[str]) -> bool:
    """Without their number no experts are built, and the ways to and from their latent space look like an FFN."""
    around_experts = {path for name in stored if EXPERT in name for path in outer_paths(name)}
    return not ffn.decision.value.is_known and f"{ffn.path}." in around_experts


def _is_described_by(settings: Value, tensors: Tensors) -> bool:
    """Whether the layer has the config's hidden size. A tower with another one has a config of its own."""
    hidden_size = size_of(_plain(settings), HIDDEN_SIZE_KEYS)
    return {shape[0] for name, shape in tensors if len(shape) == 1 and sounds_like_norm(name)} == {hidden_size}


def _plain(settings: Value) -> Config:
    names = settings.names if isinstance(settings, Instance) else {}
    return {name: int(value) for name, value in names.items() if isinstance(value, int)}


def _is_given_several_values(name: str, source: str) -> bool:
    """Only an argument that may choose the activation matters. Handing it on under its own name gives it no value."""
    if not re.search(r"act|mlp_(layer|cl|type|block)|ffn_(layer|type)|glu", name):
        return False
    values = set(re.findall(rf"\b{name} *(?::[^=\n]{{1,80}})?= *(?:{name} or +|\w+\((?={name}\)))?([\w.'\"]+)", source))
    values -= {name, f"self.{name}", "None"}
    # A string and a class are not meant for the same parameter.
    return any(len(alike) > 1 for alike in by_key(values, lambda value: value[0] in "'\"").values())


def _resize(owner: Value, words: list[str], shape: tuple[int, ...]) -> None:
    for module in filter(is_module, options_of(owner)):
        member = module.children.get(words[0])
        if len(words) > 1:
            _resize(member, words[1:], shape)
        elif is_term(member, "parameter") and len(member.args[0]) > 1:
            module.names[words[0]] = replace(member, args=(shape[: len(member.args[0])],))
