"""Decide which failures of a repository's code are passed over, and whether an FFN may have suffered from one."""

import ast
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from traceback import walk_tb
from types import CodeType, FrameType

from msgspec import Struct
from torch import nn
from transformers import PreTrainedConfig

from ffn_inspect.compute.device import is_gpu_fault
from ffn_inspect.errors import InspectError
from ffn_inspect.verify.references.own_code import rewriting, stand_ins
from ffn_inspect.verify.references.own_code.effects import Effects, Names, values_in
from ffn_inspect.verify.references.own_code.moved import moved_name
from ffn_inspect.verify.references.own_code.stand_ins import StandIn, StandInUsedError
from ffn_inspect.verify.references.own_code.wording import OF_AN_FFN, is_other_business
from ffn_inspect.verify.results import UnconfirmedError

_CONSTRUCTOR = re.compile(
    r"__init__|_*post_init_*|from_pretrained|_*(build|create|make|setup|init)(?!\w*(weight|param))(_\w+)?"
)
# Python tells by their failures whether there is such an attribute or item.
_PROTOCOL = re.compile(r"__(?!(post_)?init__)\w+__")

Rule = Callable[[FrameType], bool]


class Reach(Enum):
    """What may differ for lack of a statement, apart from the names that it binds."""

    NOTHING = auto()
    MAKER = auto()  # the module in whose constructor it was
    WITHIN_MAKER = auto()  # and every module that it holds
    EVERYTHING = auto()


class Omission(Struct):
    """A statement that failed."""

    reason: str
    maker: object  # the module or config in whose constructor it was; None at the top of a file
    reach: Reach
    given: tuple[nn.Module, ...]  # to a call that failed, which might have changed them
    homes: set[str]  # see `failed_constructors`


def is_building(frame: FrameType) -> bool:
    """The rule while a model is built: any file, class or function may go on after a failure."""
    return not _PROTOCOL.fullmatch(frame.f_code.co_name) and not _is_of_a_tokenizer(frame)


def _is_of_a_tokenizer(frame: FrameType) -> bool:
    """Its files are seldom at hand, and it is better left out whole than built in part."""
    kind = type(frame.f_locals.get("self"))
    return kind.__name__.endswith("Tokenizer") and not issubclass(kind, nn.Module)


class Leniency:
    """Rewritten code calls this when a statement fails. Outside `within`, no failure is excused."""

    known = staticmethod(stand_ins.known)

    def __init__(self) -> None:
        self.omissions: list[Omission] = []
        self._statements: list[rewriting.Statement] = []
        self._with_fallback: dict[str, set[int]] = {}
        self._functions: dict[tuple[str, int], ast.FunctionDef] = {}
        self._rule: Rule | None = None

    def compiled(self, tree: ast.Module, file: str, path: str) -> CodeType:
        self._with_fallback[path] = rewriting.lines_with_fallback(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                self._functions[path, (node.decorator_list[0] if node.decorator_list else node).lineno] = node
        rewriting.check_for_stand_ins(tree)
        rewriting.quote_annotations(tree)
        return compile(rewriting.rewritten(tree, file, self._statements), path, "exec", dont_inherit=True)

    @contextmanager
    def within(self, rule: Rule, is_remembered: bool = True) -> Iterator[None]:
        """Excuse failures in the frames that the rule accepts. Those that `is_remembered` count for `doubt`."""
        before, count, self._rule = self._rule, len(self.omissions), rule
        try:
            yield
        finally:
            self._rule = before
            if not is_remembered:
                del self.omissions[count:]

    def doubt(self, around: Collection[nn.Module], parts: Collection[nn.Module]) -> str | None:
        """Why the `parts` of an FFN, which lie within `around`, may not be as their code means them."""
        holders = {id(module) for module in (*around, *parts)}
        reached = {Reach.MAKER: {id(module) for module in parts}, Reach.WITHIN_MAKER: holders}
        for omission in self.omissions:
            is_reached = omission.reach is Reach.EVERYTHING or id(omission.maker) in reached.get(omission.reach, ())
            if is_reached or holders.intersection(map(id, omission.given)):
                return omission.reason
        return next(filter(None, map(stand_ins.missing_base, parts)), None)

    def last_failure(self, makers: list[object]) -> str | None:
        """What best explains that the last of these modules, each within the one before, lacks a part."""
        maker = [found for found in makers if not type(found).__module__.startswith("torch.")][-1]
        for omission in reversed(self.omissions):
            if omission.maker is maker or any(given in makers for given in omission.given):
                return omission.reason
        return None

    # The rest is called by rewritten code.

    def excuses(self, number: int) -> bool:
        error, frames = sys.exception(), list(_frames(sys._getframe(1)))
        is_ours = isinstance(error, InspectError) and not isinstance(error, UnconfirmedError)  # such as a limit
        statement = self._statements[number]
        if self._rule is None or is_ours or (error and is_gpu_fault(error)):
            return False
        if not self._rule(frames[0]) or (_is_a_refusal(statement.node, error) and _is_a_helper(frames[0])):
            return False
        if any(frame.f_lineno in self._with_fallback.get(frame.f_code.co_filename, ()) for frame in frames):
            return False
        self.omissions.append(self._omission(statement, error, frames))
        return True

    def _omission(
        self, statement: rewriting.Statement, error: BaseException | None, frames: list[FrameType]
    ) -> Omission:
        names = frames[0].f_globals | frames[0].f_locals
        reason, maker = _reason(statement, error, names), _maker(frames)
        is_judged_by_effects = isinstance(statement.node, ast.Expr) and maker is not None
        given = error.given if isinstance(error, StandInUsedError) and not is_judged_by_effects else ()
        homes = failed_constructors(error)
        if _is_a_refusal(statement.node, error):
            return Omission(reason, maker, _reach_of_a_refusal(statement.node, error), given, homes)
        effects = Effects(statement.node, names, self._functions, is_loading=maker is None)
        _mark_what_is_missing(effects, reason)
        if maker is None and _is_importing(frames):
            # A file hands its classes to many a registry, so only its own tables count, and the wording of a call.
            tables = {id(value) for value in effects.others if isinstance(value, dict | list | set)}
            file = frames[0].f_globals
            file.update({name: StandIn(reason) for name, value in file.items() if id(value) in tables})
            calls = [ast.unparse(call) for call in statement.calls if not is_other_business(call)]
            reach = Reach.EVERYTHING if any(map(OF_AN_FFN.search, calls)) else Reach.NOTHING
            return Omission(reason, maker, reach, given, homes)
        reach = Reach.NOTHING
        if effects.others:
            reach = Reach.WITHIN_MAKER if isinstance(maker, nn.Module) else Reach.EVERYTHING
        return Omission(reason, maker, reach, (*given, *effects.modules), homes)

    def stand_in(self) -> StandIn:
        return StandIn(self.omissions[-1].reason)

    def imported(self, name: str) -> object:
        return moved_name(name) or StandIn.for_import(name, sys.exception())

    def package(self, name: str) -> object:
        """`import torch.dropped` still gives `torch`."""
        return importlib.import_module(name) if name in sys.modules else StandIn.for_import(name, sys.exception())

    @contextmanager
    def unless_unbindable(self) -> Iterator[None]:
        """What cannot take a stand-in, such as a parameter, keeps a value that the code meant to replace."""
        try:
            yield
        except (NameError, AttributeError):  # there is nothing to keep one
            pass
        except Exception as error:
            if is_gpu_fault(error):
                raise
            is_of_a_weight = "Tensor" in str(error) or "Parameter" in str(error)  # which is loaded anyway
            if not is_of_a_weight:
                self.omissions[-1].reach = Reach.WITHIN_MAKER


def failed_constructors(error: BaseException | None) -> set[str]:
    """The modules of transformers' models in whose constructors this failure, or its cause, arose."""
    frames = []
    while error:
        frames += [frame for frame, _ in walk_tb(error.__traceback__)]
        error = error.__cause__
    homes = {str(frame.f_globals.get("__name__")) for frame in frames if frame.f_code.co_name == "__init__"}
    return {home for home in homes if home.startswith("transformers.models.")}


def _mark_what_is_missing(effects: Effects, reason: str) -> None:
    for items in effects.lists:
        items.append(StandIn(reason))
    for owner, name in effects.attributes:
        with suppress(AttributeError, TypeError):  # a parameter, which is loaded anyway, or a constant
            setattr(owner, name, StandIn(reason))


def _is_a_refusal(node: ast.stmt, error: BaseException | None) -> bool:
    return isinstance(node, ast.Raise) or (isinstance(node, ast.Assert) and isinstance(error, AssertionError))


def _is_a_helper(frame: FrameType) -> bool:
    """Past its refusal, such a function would return nothing, which its caller might take for an answer."""
    is_function = bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
    is_a_forward = frame.f_code.co_name == "forward"
    return is_function and not is_a_forward and not _CONSTRUCTOR.fullmatch(frame.f_code.co_name)


def _reach_of_a_refusal(node: ast.stmt, error: BaseException | None) -> Reach:
    """The model was made with this config, so a check that refuses it is about this machine, unless it is the FFN's."""
    if isinstance(error, ImportError) or is_other_business(node):
        return Reach.NOTHING
    return Reach.WITHIN_MAKER if OF_AN_FFN.search(ast.unparse(node)) else Reach.MAKER


def _reason(statement: rewriting.Statement, error: BaseException | None, names: Names) -> str:
    if isinstance(error, StandInUsedError):
        return str(error)
    if StandIn.__name__ in str(error):  # Python and torch refuse one by the name of its class
        for value in values_in(statement.node, names):
            if isinstance(value, StandIn):
                return value.why()
    return f"{statement.place} fails with {type(error).__name__}: {' '.join(str(error).split()):.160}"


def _is_importing(frames: list[FrameType]) -> bool:
    return any(frame.f_code.co_name == "<module>" and rewriting.HELPER in frame.f_builtins for frame in frames)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _maker(frames: list[FrameType]) -> object:
    for frame in frames:
        if frame.f_code.co_name == "<module>":
            break
        if isinstance(maker := frame.f_locals.get("self"), nn.Module | PreTrainedConfig):
            return maker
    return None
