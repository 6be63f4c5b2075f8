"""List the FFNs of a built model under the checkpoint's names."""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from string import digits

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import EXPERT
from ffn_inspect.detect.evidence import Decision
from ffn_inspect.detect.from_code.contents import Contents
from ffn_inspect.detect.from_code.found import Code, CodeFfn, Size, Tower, UnreadableCodeError
from ffn_inspect.detect.from_code.interpreter.attributes import INNER_TOWERS
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.operators import entries_of
from ffn_inspect.detect.from_code.interpreter.values import Instance
from ffn_inspect.detect.from_code.modules import walk
from ffn_inspect.detect.from_config import MOST_FFNS
from ffn_inspect.detect.names import is_numbered, matrix_name, outer_paths, pattern_of
from ffn_inspect.detect.networks import holders_of_layers, is_beside_layers
from ffn_inspect.formats.folding import fold, fold_lists, lists_in, numbered_members
from ffn_inspect.forms import Form
from ffn_inspect.groups import by_key

_MOST_TOWERS = 16
_MOST_PREFIXES = 64
_TOWER_LAYERS = ".encoder.layers."
_ENCODER_LAYERS = ".encoder.layer."  # of ViT and its like, in transformers 4
_MODULE_OF_A_LAYER = re.compile(r".*\.\d+\.[^.]+\.")


class _Shift(Struct, frozen=True):
    """How the names in a checkpoint may begin otherwise than those of the built model."""

    dropped: int = 0  # words
    added: str = ""
    replaced: tuple[tuple[str, str], ...] = ()

    def applied_to(self, path: str) -> str:
        for built, saved in self.replaced:
            if path.startswith(built):
                return saved + path.removeprefix(built)
        return self.added + path.split(".", self.dropped)[-1]


def code_of(machine: Machine, model: Instance, stored: set[str]) -> Code:
    walker, contents = walk(machine, model)
    numbered = [held for held in contents.ffns if is_numbered(held.ffn.path) and not _misreads_a_list(held.ffn)]
    holders = holders_of_layers(held.ffn.path for held in numbered)
    ffns = [held.ffn for held in numbered if held.is_beside_attention or not is_beside_layers(held.ffn.path, holders)]
    if len(ffns) > MOST_FFNS:
        raise UnreadableCodeError(f"it builds more than {MOST_FFNS:,} FFNs")
    ffns = [ffn.doubted(tuple(_doubts_by_place(machine, ffn))) for ffn in ffns]
    if "register_parameter" in machine.unknown_calls:  # as MPT drops the biases of all its modules
        ffns = [replace(ffn, shape=ffn.shape and replace(ffn.shape, biases=None)) for ffn in ffns]
    towers = tuple(_towers_as_stored(contents.towers, stored))
    if not ffns:
        cause = walker.obstacle or f"no forward in {model.kind.name} has an up and a down matrix that fit together"
        return Code(gaps=tuple(contents.loose), notes=(cause,), towers=towers)
    code = _as_stored(_with_shared_marked(ffns), contents, stored, _saved_prefixes(machine, model))
    code = replace(code, towers=towers, has_tied_ffns=walker.has_tied_ffns, uses_peft="peft" in machine.unknown_calls)
    return _with_tied_ffns_once(code, stored) if code.has_tied_ffns else code


def _with_tied_ffns_once(code: Code, stored: set[str]) -> Code:
    """safetensors refuses a tensor under two names, so an FFN that layers share is saved in only one of them."""
    saved = {down for down in code.ffns if _is_stored(down, stored)}
    patterns = set(map(pattern_of, saved))
    ffns = {down: ffn for down, ffn in code.ffns.items() if down in saved or pattern_of(down) not in patterns}
    return replace(code, ffns=ffns)


def _misreads_a_list(ffn: CodeFfn) -> bool:
    """A `ParameterList` is taken for a stack of experts, which only a router confirms."""
    are_lists = [name.endswith(EXPERT) for name in ffn.names.under(ffn.path)]
    if not any(are_lists):
        return False
    return not (ffn.router.is_seen and ffn.shape and all(are_lists))


def _doubts_by_place(machine: Machine, ffn: CodeFfn) -> Iterator[str]:
    if place := machine.unseen_change_to(ffn.down):
        yield f"{place} changes modules in a way that is not followed"


def _without_replaced_towers(ffns: list[CodeFfn]) -> list[CodeFfn]:
    """A subclass for transformers 4 adds the inner tower itself, beside the layers that the installed class builds."""
    built = {ffn.path.partition(_TOWER_LAYERS)[0] for ffn in ffns if _TOWER_LAYERS in ffn.path}
    replaced = [tower for tower in built if any(f"{tower}.{inner}" in built for inner in INNER_TOWERS)]
    their_layers = tuple(f"{tower}{_TOWER_LAYERS}" for tower in replaced)
    return _without_replaced_encoders([ffn for ffn in ffns if not ffn.path.startswith(their_layers)])


def _without_replaced_encoders(ffns: list[CodeFfn]) -> list[CodeFfn]:
    """Or it sets its own `encoder`, whose layers transformers 5 has moved up to the model, from the same keys."""
    encoders = {_with_sizes(ffn, _ENCODER_LAYERS) for ffn in ffns if _ENCODER_LAYERS in ffn.path}

    def is_replaced(ffn: CodeFfn) -> bool:
        is_installed = ffn.shape is not None and ffn.shape.built_at.startswith("transformers/")
        return is_installed and _with_sizes(ffn, ".layers.") in encoders

    return [ffn for ffn in ffns if not is_replaced(ffn)] if encoders else ffns


def _with_sizes(ffn: CodeFfn, layers: str) -> tuple[object, ...]:
    """The path of the model that holds these layers, and the FFN's sizes with their keys."""
    return ffn.path.partition(layers)[0], ffn.shape and (ffn.shape.hidden_size, ffn.shape.width)


def _with_shared_marked(ffns: list[CodeFfn]) -> list[CodeFfn]:
    """Whatever they are called."""
    routed = {ffn.path for ffn in ffns if ffn.is_routed}
    mixtures = {module[0] for module in map(_MODULE_OF_A_LAYER.match, routed) if module}

    def is_in_mixture(ffn: CodeFfn) -> bool:
        return bool(ffn.shape) and ffn.path not in routed and not mixtures.isdisjoint(outer_paths(ffn.path))

    return [replace(ffn, is_in_mixture=True) if mixtures and is_in_mixture(ffn) else ffn for ffn in ffns]


def _saved_prefixes(machine: Machine, model: Instance) -> tuple[tuple[str, str], ...]:
    """Each as it is built and as it is saved. As in transformers, only the literal start of a pattern counts."""
    mapping = entries_of(machine, machine.attribute(model, "_checkpoint_conversion_mapping")) or {}
    pairs = ((built, saved) for saved, built in mapping.items() if isinstance(saved, str) and isinstance(built, str))
    return tuple((built, saved.lstrip("^").partition("(")[0]) for built, saved in pairs)[:_MOST_PREFIXES]


def _as_stored(
    ffns: list[CodeFfn], contents: Contents, stored: set[str], saved_prefixes: tuple[tuple[str, str], ...]
) -> Code:
    """A checkpoint may have been saved with a head that the class lacks, or without one that it has."""
    prefixes = sorted({name.partition(".")[0] + "." for name in stored})[:_MOST_PREFIXES]
    shifts = [_Shift(dropped, added) for dropped in (0, 1) for added in ("", *prefixes)]
    shifts.append(_Shift(replaced=saved_prefixes))
    towers = {name.partition(_TOWER_LAYERS)[0] for name in stored if _TOWER_LAYERS in name}

    lists = {member.rstrip(digits) for member in contents.networks}

    def moved_by(path: str, shift: _Shift) -> str:
        return _with_inner_tower(shift.applied_to(path), towers)

    networks = {shift: frozenset(moved_by(path, shift) for path in lists) for shift in shifts}

    def shifted(path: str, shift: _Shift) -> str:
        return fold_lists(f"{moved_by(path, shift)}.weight", (), networks[shift]).removesuffix(".weight")

    # A matrix that is stored as factors goes by the name of their module.
    matrices = stored | {name.rpartition(".")[0] for name in stored}
    some = ffns[:: len(ffns) // 16 + 1]
    shift = max(shifts, key=lambda shift: sum(_is_stored(shifted(ffn.down, shift), matrices) for ffn in some))
    ffns = _without_replaced_towers(ffns)
    moved = by_key((replace(ffn, path=shifted(ffn.path, shift)) for ffn in ffns), lambda ffn: ffn.down)
    if stored and not any(_is_stored(down, matrices) for down in moved):
        return Code(notes=(f"it builds {ffns[0].down}, and no tensor has such a name",))
    gaps = tuple(shifted(path, shift) for path in contents.loose)
    not_downs = frozenset(shifted(matrix_name(path), shift) for path in contents.not_downs)
    by_down = {down: _as_one(alike) for down, alike in moved.items()}
    expert_lists = _expert_lists([name for ffn in by_down.values() for name in ffn.names.under(ffn.path)], stored)
    return Code(by_down, gaps, not_downs, expert_lists=expert_lists, networks=networks[shift])


def _is_stored(name: str, stored: set[str]) -> bool:
    """Only lists with a usual name are folded so far. Either of the first two experts stands for any other list."""
    name = matrix_name(f"{name}.weight")
    return name in stored or fold(name) in stored or any(name.replace(EXPERT, number) in stored for number in "01")


def _expert_lists(matrices: Collection[str], stored: set[str]) -> frozenset[str]:
    """Those that are built as such, and their likes in stored layers that are not built, as for prediction."""
    built = lists_in(name for name in matrices if EXPERT not in fold(name.replace(EXPERT, "0")))
    if not built:
        return frozenset()
    patterns = set(map(pattern_of, built))
    stored_lists = {path for name in stored for path, _ in numbered_members(name)}
    of_dense_ffns = {path for name in matrices if EXPERT not in name for path, _ in numbered_members(name)}
    return frozenset(path for path in stored_lists - of_dense_ffns if pattern_of(path) in patterns)


def _towers_as_stored(towers: list[Tower], stored: set[str]) -> Iterator[Tower]:
    """Those of which the checkpoint has layers. Any other module from a package, such as a norm, is no tower."""
    lists = {path for name in stored for path, _ in numbered_members(name)} if towers else set()
    paths = {path for name in lists for path in outer_paths(f"{name}.")}
    return islice((tower for tower in towers if f"{tower.path}." in paths), _MOST_TOWERS)


def _with_inner_tower(path: str, stored_towers: set[str]) -> str:
    """A tower that transformers 4 saved has a level in its names that the installed class may lack."""
    tower, layers, rest = path.partition(_TOWER_LAYERS)
    for inner in INNER_TOWERS if layers and tower not in stored_towers else ():
        if f"{tower}.{inner}" in stored_towers:
            return f"{tower}.{inner}{layers}{rest}"
    return path


def _as_one(experts: list[CodeFfn]) -> CodeFfn:
    """Experts that were built one by one, or an FFN whose matrices may be of several classes."""
    first = experts[0]
    if len(experts) == 1:
        return first
    shapes = [ffn.shape and replace(ffn.shape, experts=None) for ffn in experts]
    is_alike = all((ffn.names, ffn.decision) == (first.names, first.decision) for ffn in experts)
    if not is_alike or len(set(shapes)) > 1:
        return replace(
            first, shape=None, decision=Decision(Form(None, None), doubts=("the code builds it in several ways",))
        )
    if "*" not in first.path:
        return first
    count = sum(ffn.shape.experts.value if ffn.shape and ffn.shape.experts else 1 for ffn in experts)
    return replace(first, shape=first.shape and replace(first.shape, experts=Size(count, ())))
