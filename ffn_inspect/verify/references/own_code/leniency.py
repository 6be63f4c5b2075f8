"""Decide which failures of a repository's code are passed over, and whether an FFN may have suffered from one."""

import ast
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from types import CodeType, FrameType

from msgspec import Struct
from torch import nn
from transformers import PreTrainedConfig

from ffn_inspect.compute.device import is_gpu_fault
from ffn_inspect.errors import InspectError
from ffn_inspect.verify.references.own_code import rewriting, stand_ins
from ffn_inspect.verify.references.own_code.dated import moved_name
from ffn_inspect.verify.references.own_code.stand_ins import StandIn, StandInUsedError
from ffn_inspect.verify.results import UnconfirmedError

_CONSTRUCTOR = re.compile(r"__init__|_*post_init_*|_*(build|create|make|setup|init)(?!\w*(weight|param))(_\w+)?")
# What a statement without a result may do or check, and still be no concern of an FFN whose weights are loaded.
_OTHER_BUSINESS = re.compile(
    r"(?<![a-z])(init(?!__)|reset_param|tie_|attn|attention|flash|heads|rope|rotary|alibi|mask|pos_|embed|tokenizer|cache"
    r"|(pad|bos|eos|special)_token|checkpointing|freeze|requires_grad|cuda|logg|print|warn)"
    r"|\.(data|weight|bias)\.\w+_\(",
    re.IGNORECASE,
)
_OF_AN_FFN = re.compile(r"mlp|ffn|feed_?forward|expert|moe|glu|(?<![a-z])act(ivation)?(?![a-z])", re.IGNORECASE)
_NEVER_OF_A_FORMULA = re.compile(
    r"^(__lenient__\.known\()?(((torch\.)?(nn\.)?init|logger|logging|warnings|Auto\w+|ALL_LAYERNORM_LAYERS)\."
    r"|(print|\w*(normal|uniform)_|[\w.]+\.register_for_auto_class)\()"
)
_LOADED_BESIDE_A_MODEL = re.compile(r"(generat(e|ion)_config|tokenizer|processor|feature_extractor)(_path|_dir)?$")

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


def is_building(frame: FrameType) -> bool:
    """Whether the frame runs a file, a class's body or a constructor."""
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    return not is_function or bool(_CONSTRUCTOR.fullmatch(frame.f_code.co_name))


class Leniency:
    """Rewritten code calls this when a statement fails. Outside `within`, no failure is excused."""

    known = staticmethod(stand_ins.known)

    def __init__(self) -> None:
        self.omissions: list[Omission] = []
        self._statements: list[rewriting.Statement] = []
        self._with_fallback: dict[str, set[int]] = {}
        self._rule: Rule | None = None

    def compiled(self, tree: ast.Module, file: str, path: str) -> CodeType:
        self._with_fallback[path] = rewriting.lines_with_fallback(tree)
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
        if not (self._rule(frames[0]) or _loads_beside_the_model(statement.node, frames[0])):
            return False
        if any(frame.f_lineno in self._with_fallback.get(frame.f_code.co_filename, ()) for frame in frames):
            return False
        reason = f"{statement.place} fails with {type(error).__name__}: {' '.join(str(error).split()):.160}"
        given: tuple[nn.Module, ...] = ()
        if isinstance(error, StandInUsedError):
            reason, given = str(error), error.given
        maker = _maker(frames)
        reach = _reach(statement, error, maker)
        method, receiver, arguments = _method_call(statement.node, frames[0])
        if method == "append" and isinstance(receiver, list | nn.ModuleList | nn.Sequential):
            receiver.append(StandIn(reason))
            reach = Reach.NOTHING
        elif reach is Reach.WITHIN_MAKER and isinstance(receiver, nn.Module) and receiver is not maker:
            given += (receiver, *(argument for argument in arguments if isinstance(argument, nn.Module)))
            reach = Reach.NOTHING
        self.omissions.append(Omission(reason, maker, reach, given))
        return True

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


def _loads_beside_the_model(node: ast.stmt, frame: FrameType) -> bool:
    """Any other statement of a loader may be the one that changes an FFN."""
    return frame.f_code.co_name == "from_pretrained" and _is_beside_the_model(node)


def _is_beside_the_model(node: ast.stmt) -> bool:
    """Whether it only finds, checks, reads or attaches a tokenizer or the like."""
    subjects: list[ast.expr]
    match node:
        case ast.Assign(targets):
            subjects = targets
        case ast.Expr(ast.Call(function, arguments, [])):
            subjects = [function, *arguments]
        case ast.If(ast.Compare(ast.Call(_, [checked])), [ast.Raise()], []):  # `x is None`, once it is rewritten
            subjects = [checked]
        case ast.With(_, body):
            return all(map(_is_beside_the_model, body))
        case _:
            return False
    return all(_LOADED_BESIDE_A_MODEL.search(ast.unparse(subject)) for subject in subjects)


def _reach(statement: rewriting.Statement, error: BaseException | None, maker: object) -> Reach:
    node = statement.node
    # The model was made with this config, so a check that refuses it is about this machine, unless it is the FFN's.
    if isinstance(node, ast.Raise) or (isinstance(node, ast.Assert) and isinstance(error, AssertionError)):
        check = ast.unparse(node)
        if isinstance(error, ImportError) or _is_other_business(check):
            return Reach.NOTHING
        return Reach.WITHIN_MAKER if _OF_AN_FFN.search(check) else Reach.MAKER
    calls = [call for call in statement.calls if not _is_other_business(call)]
    if maker is None:
        return Reach.EVERYTHING if any(map(_OF_AN_FFN.search, calls)) else Reach.NOTHING
    if not calls:
        return Reach.NOTHING
    return Reach.EVERYTHING if isinstance(maker, PreTrainedConfig) else Reach.WITHIN_MAKER


def _method_call(node: ast.stmt, frame: FrameType) -> tuple[str | None, object, list[object]]:
    """Of a statement like `self.tower.load(self)`: the method's name, its object and its arguments."""
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        return None, None, []
    call = node.value
    if not isinstance(call.func, ast.Attribute):
        return None, None, []
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return call.func.attr, _value_of(call.func.value, frame), [_value_of(argument, frame) for argument in arguments]


def _value_of(node: ast.expr, frame: FrameType) -> object:
    """None unless it is a local name, or an attribute of one."""
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, frame), node.attr, None)
    return frame.f_locals.get(node.id) if isinstance(node, ast.Name) else None


def _is_other_business(code: str) -> bool:
    if _NEVER_OF_A_FORMULA.match(code):
        return True
    return bool(_OTHER_BUSINESS.search(code)) and not _OF_AN_FFN.search(code)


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
