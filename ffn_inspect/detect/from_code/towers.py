"""Tell which library's model a module is, where its config or its code lies outside the repository."""

import re
import sys
from collections.abc import Iterator

from ffn_inspect.detect.from_code.found import NOT_KNOWN, Tower
from ffn_inspect.detect.from_code.interpreter.machine import ATTENTION, Machine
from ffn_inspect.detect.from_code.interpreter.values import (
    CONSTANTS,
    Class,
    Either,
    External,
    Function,
    Instance,
    Term,
    Value,
    is_module,
    is_term,
    terms_in,
)
from ffn_inspect.wording import printable

# What the stand-ins call for such a module.
_OF_TIMM, _PRETRAINED = "_reader.timm_model", "_reader.pretrained"
_SAME_MODULE = ("eval", "train", "requires_grad")
_CHANGING_CALLS = ("apply", "add_module", "register_module", "set_submodule", "register_forward_hook")
_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu", "ReLU": "relu", "SiLU": "silu"}
_MODELS_PACKAGE = re.compile(r"transformers\.models\.(\w+)")
_CALL_OF_A_PACKAGE = re.compile(r"\w+(\.\w+)+", re.ASCII)
_ACTIVATION_KEY = re.compile(r"(^|_)act(_|ivation|$)")


def tower_in(machine: Machine, module: Value) -> Tower | None:
    """Its path is left to the caller."""
    if isinstance(module, Either):  # the other options are mostly `None`, or the same tower by another way
        towers = list(filter(None, (tower_in(machine, option) for option in module.options)))
        return towers[0] if len({(tower.library, tower.name) for tower in towers}) == 1 else None
    if isinstance(module, Instance):
        return _of_instance(machine, module)
    if not isinstance(module, Term) or module.op in ("parameter", "buffer"):
        return None
    if is_term(made := _without(module, *_SAME_MODULE), _OF_TIMM):
        return _of_timm(machine, made)
    whole = _whole_of(module)
    if is_term(whole, _PRETRAINED):
        return _of_transformers(machine, None, whole)
    return _of_package(whole) if isinstance(whole, Term) and _CALL_OF_A_PACKAGE.fullmatch(whole.op) else None


def _without(value: Value, *steps: str) -> Value:
    while is_term(value, *steps) and value.args:
        value = value.args[0]
    return value


def _whole_of(part: Value) -> Value:
    """What it is taken from or wraps, as for `CLIPModel.from_pretrained(name).vision_model`."""
    waiting, seen = [part], set()
    while waiting:
        whole = _without(waiting.pop(), *_SAME_MODULE, "attribute", "getitem", "get_encoder", "peft.get_peft_model")
        if isinstance(whole, Either) and whole not in seen:
            seen.add(whole)
            waiting += reversed(whole.options)
        elif isinstance(whole, Term) and not whole.op.startswith("builtins."):  # that is a name which no file defines
            return whole
    return None


def _of_instance(machine: Machine, module: Instance) -> Tower | None:
    """LLaVA's kind of tower holds only a config until a loader asks for the model."""
    if not is_module(module) or module.kind.is_stand_in:
        return None
    for name in ("config", "cfg_only"):
        if is_term(loading := _whole_of(module.names.get(name)), _PRETRAINED):
            return _of_transformers(machine, module.kind, loading)
    settings: Value = module.names.get("config")
    is_whole_model = not module.kind.is_own and module.kind.stands_in_for("PreTrainedModel")
    if is_whole_model and isinstance(settings, Instance) and (model_type := _model_type_of(module.kind)):
        doubt = f"the installed {module.kind.name} has other names for its tensors, so the catalog answers"
        arguments: dict[str, object] = {"config": _keys_of(machine, settings)}
        built_at = str(module.place)
        return Tower(library="transformers", name=model_type, arguments=arguments, built_at=built_at, doubts=(doubt,))
    for base in module.kind.foreign_ancestors:
        if isinstance(base, External):
            return _of_package(Term(base.path, (), module.place))
    return None


def _keys_of(machine: Machine, settings: Instance, is_outermost: bool = True) -> dict[str, object]:
    machine.spend(len(settings.names))
    return {
        key: _keys_of(machine, value, False) if is_outermost and isinstance(value, Instance) else _as_in_a_config(value)
        for key, value in settings.names.items()
        if value is not None
    }


def _of_transformers(machine: Machine, kind: Class | None, loading: Term) -> Tower | None:
    """`kind` is the class that was given the config from `loading`. With Auto classes alone, the type stays open."""
    loadings = [term for term in terms_in(loading) if term.op == _PRETRAINED]
    classes = [each for each in (kind, *(term.args[0] for term in loadings)) if isinstance(each, Class)]
    model_type = next(filter(None, map(_model_type_of, classes)), "")
    if not model_type and not classes[-1].is_stand_in:
        return None
    overridden = [name for term in loadings for name in term.named]
    overridden += [name for owner, name, *_ in machine.changes_to_unknowns if _whole_of(owner) in loadings]
    source = loadings[-1].args[1]
    arguments: dict[str, object] = {"source": str(source[:200]) if isinstance(source, str) else ""}
    if any(_ACTIVATION_KEY.search(name) for name in overridden):
        arguments["activation"] = NOT_KNOWN
    where = f"in {arguments['source']}" if arguments["source"] else "elsewhere"
    doubt = printable(f"the config of this {classes[0].name} is {where}, and was not read")
    built_at = str(loading.place)
    return Tower(library="transformers", name=model_type, arguments=arguments, built_at=built_at, doubts=(doubt,))


def _model_type_of(kind: Class) -> str | None:
    """Of a model or a config that transformers defines."""
    frames = [member.frame for member in (*kind.names.values(), *kind.fields.values()) if hasattr(member, "frame")]
    package = _MODELS_PACKAGE.fullmatch(frames[0].package) if frames else None
    return package[1] if package else None


def _of_package(call: Term) -> Tower | None:
    package = call.op.partition(".")[0]
    if package in ("torch", "transformers", "_reader") or package in sys.stdlib_module_names:
        return None
    given = dict(zip(("model_name", "pretrained"), call.args, strict=False)) | call.named
    arguments = {key: _as_in_a_config(value) for key, value in given.items() if value is not None}
    return Tower(library="other", name=package, arguments=arguments, built_at=str(call.place))


def _of_timm(machine: Machine, call: Term) -> Tower | None:
    name = call.args[0]
    if not isinstance(name, str) or len(call.args) > 1:  # a second is for further arguments, which are not known
        return None
    arguments = {key: _as_in_a_config(value) for key, value in call.named.items() if value is not None}
    doubts = tuple(map(printable, _changes(machine, call)))[:1]
    return Tower(library="timm", name=str(name), arguments=arguments, built_at=str(call.place), doubts=doubts)


def _as_in_a_config(value: Value) -> object:
    if isinstance(value, Class) and value.is_stand_in:
        return _ACTIVATIONS.get(value.name, NOT_KNOWN)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    return NOT_KNOWN


def _changes(machine: Machine, tower: Term) -> Iterator[str]:
    """The ways in which the code may make it differ from what timm builds."""
    for owner, name, value, place in machine.changes_to_unknowns:
        way = list(terms_in(owner))
        machine.spend_on(way)
        if tower in way and _may_alter_an_ffn(owner is tower, name, value):
            yield f"{place} changes modules in a way that is not followed"
    if place_of_any := machine.unseen_change_to("mlp.act"):
        yield f"{place_of_any} changes modules in a way that is not followed"
    for method in _CHANGING_CALLS:
        if method in machine.unknown_calls:
            yield f"the code calls {method} on a module that may be part of it"
    for path in machine.patches.names:
        if path.startswith("timm.") and not ATTENTION.search(path):
            yield f"the code replaces {path[:200]}"
    mlp = machine.imported("timm.layers.Mlp")
    if not isinstance(mlp, Class) or any(not _is_of_a_stand_in(mlp.find(name)) for name in ("__init__", "forward")):
        yield "the code changes timm's Mlp"


def _is_of_a_stand_in(method: Value) -> bool:
    return isinstance(method, Function) and method.frame.file is None


def _may_alter_an_ffn(is_outermost: bool, name: str, value: Value) -> bool:
    """Code often drops a tower's last blocks, replaces its head, freezes it or swaps its attention."""
    if is_term(value, "getitem") and isinstance(value.args[1], slice):
        return False
    if is_outermost:
        return name in ("", "blocks", "stages", "layers")
    if type(value) in CONSTANTS:
        return name in ("", "approximate", "gate_last")
    return name not in ("data", "attn", "qkv")
