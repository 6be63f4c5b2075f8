"""Walk the modules of a built model, and follow the forward of each that may hold an FFN."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from string import digits

from msgspec.structs import replace

from ffn_inspect.checkpoint import EXPERT
from ffn_inspect.detect.from_code.contents import Contents
from ffn_inspect.detect.from_code.following import Following
from ffn_inspect.detect.from_code.found import CodeFfn
from ffn_inspect.detect.from_code.functions import functions_by_members
from ffn_inspect.detect.from_code.interpreter.building import LAYER_NUMBER, complete
from ffn_inspect.detect.from_code.interpreter.machine import ATTENTION, Machine
from ffn_inspect.detect.from_code.interpreter.sharing import has_part_that_stands_for_several
from ffn_inspect.detect.from_code.interpreter.values import (
    CONSTANTS,
    MISSING,
    Arguments,
    Either,
    External,
    Function,
    Instance,
    Place,
    SharedModuleChangedError,
    Term,
    Value,
    is_module,
    is_term,
    options_of,
)
from ffn_inspect.detect.from_code.mixtures import is_routed
from ffn_inspect.detect.from_code.towers import tower_in
from ffn_inspect.detect.from_code.unlisted_experts import may_have_unlisted_experts
from ffn_inspect.detect.names import sounds_like_ffn
from ffn_inspect.formats.folding import fold
from ffn_inspect.groups import by_key

_NAME = re.compile(r"[\w-]{1,100}", re.ASCII)
_EXPERT_KEY = re.compile(r"(expert_)?\d+")


_ListKey = tuple[str, Place]  # a list's name, and where it is made; elsewhere the same name may hold no experts


class _ExpertListFoundError(Exception):
    def __init__(self, key: _ListKey) -> None:
        self.key = key


def walk(machine: Machine, module: Instance, *, is_layer: bool = False) -> tuple["Walker", Contents]:
    """It begins again whenever a forward shows that a list with a name of its own holds experts."""
    expert_lists: set[_ListKey] = set()
    while True:
        walker = Walker(machine, expert_lists)
        try:
            return walker, walker.contents(module, "0" if is_layer else "", is_layer)
        except _ExpertListFoundError as found:
            expert_lists.add(found.key)


class Walker:
    def __init__(self, machine: Machine, expert_lists: set[_ListKey]) -> None:
        self._machine = machine
        self._expert_lists = expert_lists
        self.has_tied_ffns = False
        self.obstacle: str | None = None  # the first module that is named like an FFN or lies in one, and is unknown
        self._known: dict[tuple[Instance, bool, bool], Contents] = {}
        self._without_news: set[tuple[object, ...]] = set()  # the likenesses of modules whose forward told nothing
        self._needing_numbers: set[tuple[object, ...]] = set()  # those for which that depends on the layer's number
        self._functions: dict[frozenset[str], list[tuple[Function, str]]] | None = None

    def contents(self, module: Instance, name: str = "", in_layer: bool = False) -> Contents:
        if module.kind in self._machine.without_ffn and (module.pending or ATTENTION.search(module.kind.name)):
            return Contents()
        if module.pending and module in self._machine.opaque:
            return Contents()
        key = module, in_layer, self._holds_experts(module, name, in_layer)
        if key not in self._known:
            self._known[key] = Contents()  # a module may refer to its owner
            self._known[key] = self._looked_into(module, name, in_layer)
        elif self._known[key].ffns and not module.is_shared:
            self.has_tied_ffns = True
        return self._known[key]

    def _holds_experts(self, module: Instance, name: str, in_layer: bool) -> bool:
        return _usually_holds_experts(name) or (in_layer and (name, module.place) in self._expert_lists)

    def _looked_into(self, module: Instance, name: str, in_layer: bool) -> Contents:
        is_put_off = module.pending is not None or ATTENTION.search(module.kind.name) is not None
        complete(self._machine, module)
        contents = self._gathered(module, name, in_layer)
        if in_layer and module.kind.find("forward") is not MISSING:
            if self._is_worth_following(module, contents):
                contents = self._with_forward_followed(module, contents, name)
        elif in_layer and sounds_like_ffn(f"#.{name}") and not contents.ffns and len(contents.matrices) in (2, 3):
            self._follow_functions(module, contents)
        if name.isdecimal():
            contents.unlist_lone_experts()
        if is_put_off and not any(_may_be_an_ffn(held.ffn, name) for held in contents.ffns):
            self._machine.without_ffn.add(module.kind)
            return Contents()
        if "Attention" in module.kind.name and not contents.ffns and _has_attention(module):
            self._machine.opaque.add(module)
        if in_layer and contents.ffns and _has_attention(module):
            contents.ffns = [replace(held, is_beside_attention=True) for held in contents.ffns]
        return contents

    def _gathered(self, module: Instance, name: str, in_layer: bool) -> Contents:
        if module.kind.stands_in_for("ParameterList"):
            return _of_parameter_list(module)
        contents = Contents(module=module)
        children = module.children
        self._machine.spend(len(children))
        if not isinstance(self._machine.current(module.names.get("_modules", {})), dict):
            return Contents(loose=["0.?"])
        holds_experts = self._holds_experts(module, name, in_layer)
        is_list = module.kind.stands_in_for("ModuleList") or (holds_experts and _has_numbered_keys(module))
        for key, (child, count) in _distinct(children, holds_experts and is_list).items():
            word = key.rstrip(digits) + "*" if count else key
            if tower := tower_in(self._machine, child):
                contents.towers.append(replace(tower, path=word))
            if is_term(child, "parameter") and len(child.args[0]) > 1:
                contents.matrices[child] = key
                contents.loose.append(key)
                bias = children.get("bias" if key == "weight" else f"{key}_bias")
                contents.biased[child] = None if isinstance(bias, Either) else bias is not None
                if isinstance(bias, Term) and bias.op == "parameter":
                    contents.biases[child] = bias
            elif any(map(is_module, options_of(child))):
                inner = self._contents_of_any(child, key, in_layer or key.isdecimal())
                self._machine.spend_on([*inner.ffns, *inner.matrices, *inner.loose])
                if in_layer and not is_list and _stands_for_a_sibling(self._machine, child, inner, contents):
                    raise SharedModuleChangedError
                if count and inner.is_network:
                    self._include_networks(contents, inner, [key for key in children if children[key] is child])
                    continue
                contents.include(inner, word, count)
                if not is_list or count or len(inner.matrices) == 1 or in_layer:
                    contents.matrices.update({matrix: f"{word}.{path}" for matrix, path in inner.matrices.items()})
                    contents.biased |= inner.biased
                    contents.biases |= inner.biases
            elif child is self._machine.layer_number:
                continue
            elif isinstance(child, (Either, Term)) and not is_term(child, "parameter", "buffer"):
                contents.loose.append(f"{word}.?")
                if isinstance(child, Term) and not self.obstacle and sounds_like_ffn(f"#.{name}.{key}"):
                    self.obstacle = f"{child.place} makes {key} with {child.op[:120]}, which is not followed"
        return contents

    def _include_networks(self, contents: Contents, inner: Contents, keys: list[str]) -> None:
        for key in keys:
            self._machine.spend_on([*inner.ffns, *inner.loose])
            contents.include(inner, key)
            contents.networks.append(key)

    def _contents_of_any(self, child: Value, name: str, in_layer: bool) -> Contents:
        """Which module is built can depend on the libraries that are installed."""
        if isinstance(child, Instance):
            return self.contents(child, name, in_layer)
        options = [option for option in options_of(child) if option is not MISSING and option is not None]
        each = [self.contents(option, name, in_layer) for option in options if is_module(option)]
        first = max(each, key=lambda contents: len(contents.ffns))
        if len(options) == 1:
            return first
        if not first.ffns:
            matrices = {matrix: path for contents in each for matrix, path in contents.matrices.items()}
            biased = {matrix: has for contents in each for matrix, has in contents.biased.items()}
            return Contents([], matrices, first.loose, biased=biased)
        forms = {tuple(held.ffn.outline for held in contents.ffns) for contents in each}
        doubts = () if len(forms) == 1 and len(each) == len(options) else (f"{child.place} may build another module",)
        may_be_absent = len({tuple(held.ffn.path for held in contents.ffns) for contents in each if contents.ffns}) > 1
        ffns = [replace(held, ffn=replace(held.ffn, may_be_absent=may_be_absent)) for held in first.ffns]
        return Contents([replace(held, ffn=held.ffn.doubted(doubts)) for held in ffns], loose=first.loose)

    def _follow_functions(self, module: Instance, contents: Contents) -> None:
        """Nothing shows that the function is called with this very container, which leaves a doubt."""
        if self._functions is None:
            self._functions = functions_by_members(self._machine)
        members = frozenset(path.partition(".")[0] for path in contents.matrices.values())
        candidates = self._functions.get(members, [])
        if len(candidates) == 1:
            function, parameter = candidates[0]
            run = partial(self._machine.call, function, Arguments([], {parameter: module}))
            self._follow(module, contents, run, name="")
            doubts = (f"{function.frame.file}:{function.node.lineno} is taken to compute it, as it uses these names",)
            contents.ffns = [replace(held, ffn=held.ffn.doubted(doubts), is_settled=True) for held in contents.ffns]

    def _is_worth_following(self, module: Instance, contents: Contents) -> bool:
        may_form_one = _may_widen if ATTENTION.search(module.kind.name) else _may_chain
        if not (contents.unsettled or may_form_one(contents.unclaimed) or may_have_unlisted_experts(contents)):
            return False
        if _likeness(module, contents) in self._without_news:
            contents.ffns = [replace(held, is_settled=True) for held in contents.ffns]
            return False
        return True

    def _with_forward_followed(self, module: Instance, contents: Contents, name: str) -> Contents:
        """A forward that tells nothing new, whatever its layer's number, is not followed again for alike modules."""
        machine, likeness = self._machine, _likeness(module, contents)
        forward, numbers = machine.attribute(module, "forward"), _layer_numbers(module)

        def run(unknown: list[str]) -> Value:
            for attribute in unknown:
                machine.write(module, attribute, machine.term("the layer's number"))
            return machine.call(forward, Arguments(is_open=True))

        has_experts = any(map(is_routed, contents.unsettled))  # it is like no other
        if numbers and not has_experts and likeness not in self._needing_numbers:
            trial = replace(contents, not_downs=list(contents.not_downs))
            if not self._follow(module, trial, partial(run, numbers), name):
                self._without_news.add(likeness)
                return trial
            self._needing_numbers.add(likeness)
        if not self._follow(module, contents, partial(run, []), name) and not numbers:
            self._without_news.add(likeness)
        return contents

    def _follow(self, module: Instance, contents: Contents, run: Callable[[], Value], name: str) -> bool:
        """Whether it tells anything new."""
        following = Following(self._machine, module, contents, run, name)
        is_news = following.update_contents()
        for path in following.expert_lists:
            for holder in _modules_at(module, path.split(".")):
                key = path.rpartition(".")[2], holder.place
                if key not in self._expert_lists:
                    raise _ExpertListFoundError(key)
        return is_news


def _of_parameter_list(module: Instance) -> Contents:
    """Matrices of one shape are one stack, whose members are stored under their numbers."""
    members = module.names.get("members")
    if members is None:
        return Contents()
    if not is_term(members, "parameter"):
        return Contents(loose=["?"])
    if len(members.args[0]) < 3:
        return Contents()
    return Contents(matrices={members: EXPERT}, loose=[EXPERT], biased={members: None})


def _has_attention(module: Instance) -> bool:
    return any(is_module(part) and ATTENTION.search(part.kind.name) for part in module.names.values())


def _modules_at(module: Instance, words: list[str]) -> list[Instance]:
    """Several, if a branch that is not decided builds them."""
    found = [module]
    for word in words:
        found = [child for each in found for child in options_of(each.children.get(word)) if is_module(child)]
        found = list(dict.fromkeys(found))
    return found


@lru_cache(maxsize=1024)
def _usually_holds_experts(name: str) -> bool:
    return "*" in fold(f"layer.{name}.0.weight")


def _has_numbered_keys(module: Instance) -> bool:
    """Whether it is a `ModuleDict` that serves as a list of experts."""
    members = module.names.get("_modules")
    return module.kind.stands_in_for("ModuleDict") and isinstance(members, dict) and all(map(_is_expert_key, members))


def _is_expert_key(key: Value) -> bool:
    return isinstance(key, str) and _EXPERT_KEY.fullmatch(key) is not None


def _distinct(children: dict[str, Value], are_experts: bool) -> dict[str, tuple[Value, int]]:
    """Each child with 0, or each kind of expert with how many there are of it."""
    if not are_experts:
        members = ((key, child) for key, child in children.items() if isinstance(child, (Instance, Term, Either)))
        return {key: (child, 0) for key, child in members if isinstance(key, str) and _NAME.fullmatch(key)}
    alike = by_key(filter(_is_expert_key, children), lambda key: id(children[key]))
    return {keys[0]: (children[keys[0]], len(keys)) for keys in alike.values()}


def _may_be_an_ffn(ffn: CodeFfn, owner: str) -> bool:
    """Attention can hold low-rank pairs of matrices, which do not widen."""
    if ffn.shape is None:
        return False
    return ffn.shape.width.value > ffn.shape.hidden_size.value or sounds_like_ffn(f"#.{owner}.{ffn.path}")


def _stands_for_a_sibling(machine: Machine, child: Value, inner: Contents, siblings: Contents) -> bool:
    """Gate and up may be modules of several matrices that were built alike, and would then be taken for one."""
    is_met_again = is_module(child) and any(matrix in siblings.matrices for matrix in inner.unclaimed)
    return is_met_again and has_part_that_stands_for_several(machine, child)


def _likeness(module: Instance, contents: Contents) -> tuple[object, ...]:
    """Equal for layers of one class around the same FFNs. Mixtures differ in their routers, and are never alike."""
    unsettled = contents.unsettled
    has_experts = any(map(is_routed, unsettled))
    others = (contents.matrices[matrix] for matrix in contents.unclaimed)
    numbers = _layer_numbers(module)
    settings = ((name, _setting(value)) for name, value in module.names.items() if name not in numbers)
    return module if has_experts else module.kind, *(held.parameters for held in unsettled), *others, *settings


def _layer_numbers(module: Instance) -> list[str]:
    return [name for name, value in module.names.items() if isinstance(value, int) and LAYER_NUMBER.fullmatch(name)]


def _setting(value: Value) -> object:
    """What a forward can tell of an attribute. Modules are told apart by their classes."""
    if is_module(value):
        members = value.children.values() if value.kind.stands_in_for("Sequential") else ()
        return value.kind, *(member.kind for member in members if is_module(member))
    if isinstance(value, Either):
        return tuple(map(_setting, value.options))
    if isinstance(value, Term):
        return value.op
    return value if type(value) in CONSTANTS or isinstance(value, External) else id(value)


def _may_chain(parameters: list[Term]) -> bool:
    """Whether two of them have a side in common, as up and down have the hidden size."""
    sides = [{size for size in parameter.args[0] if isinstance(size, int) and size > 1} for parameter in parameters]
    return sum(map(len, sides)) > len(set().union(*sides))


def _may_widen(parameters: list[Term]) -> bool:
    """Whether two of them are oblong as up and down are. Attention's own matrices seldom are."""
    sides = [parameter.args[0] for parameter in parameters]
    if not all(len(each) == 2 and isinstance(each[0], int) and isinstance(each[1], int) for each in sides):
        return _may_chain(parameters)
    oblongs = {(rows, columns) for rows, columns in sides if rows != columns}
    return any(oblongs & {(columns, rows), (2 * columns, rows), (columns, 2 * rows)} for rows, columns in oblongs)
