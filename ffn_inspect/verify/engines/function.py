"""An engine that is a Python function: `engine(name, x)` gives the output of the block `name` for the tokens `x`."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ffn_inspect.errors import InspectError
from ffn_inspect.verify.engines import Reply
from ffn_inspect.verify.results import UnconfirmedError

if TYPE_CHECKING:
    from torch import Tensor

    from ffn_inspect.verify.loaded_case import LoadedCase

Function = Callable[..., Any]

_CHANGED_INPUT = "the engine changed x in place; its output is judged against x as it was given"


class FunctionEngine:
    names = ()

    def __init__(self, function: Function) -> None:
        from ffn_inspect.compute.device import Defaults

        self._function = function
        self._defaults = Defaults.current()  # the function keeps its own, while we compute with plain ones

    def reply(self, loaded: "LoadedCase", all_experts: bool) -> Reply:
        from ffn_inspect.compute.device import Defaults
        from ffn_inspect.verify.engines.questions import tokens_to_ask

        name, tokens = loaded.case.name, tokens_to_ask(loaded, all_experts)
        fields = {"input": tokens.x}
        keywords = {}
        if tokens.ids is not None:
            if not _takes_token_ids(self._function):
                raise UnconfirmedError("token ids pick its experts, so write engine(name, x, token_ids=None)")
            fields["token_ids"] = tokens.ids
            keywords["token_ids"] = tokens.ids.to("cpu", copy=True)
        x = tokens.x.to("cpu", copy=True).contiguous()
        with errors_of_user_code(f"on {name}, your engine"), self._defaults.in_force():
            returned = self._function(name, x, **keywords)
            # Arrays of every library and dtype have `tolist`, and a lazy one computes only when it is called.
            numbers = returned.tolist() if hasattr(returned, "tolist") else None
            self._defaults = Defaults.current()
        if returned is NotImplemented:
            return Reply(is_declined=True)
        if numbers is None:
            what = "None" if returned is None else f"a {type(returned).__name__}"
            hint = "return the block's output as one tensor or array, or NotImplemented to leave the block out"
            raise InspectError(f"on {name}, your engine returned {what}", hint)
        notes = () if x.equal(tokens.x.cpu()) else (_CHANGED_INPUT,)
        return Reply(fields | {"output": _tensor_of(numbers, name)}, notes=notes)


def _takes_token_ids(function: Function) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.name == "token_ids" or parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def _tensor_of(numbers: Any, name: str) -> "Tensor":
    import numpy as np
    import torch

    values = np.array(numbers)
    if values.dtype.kind != "f":
        raise InspectError(f"on {name}, your engine returned an array that does not hold floating-point numbers")
    return torch.from_numpy(values)


@contextmanager
def errors_of_user_code(who: str) -> Iterator[None]:
    """The exception becomes the `__cause__` of an `InspectError`. So does `sys.exit`, lest its 0 pass for a result."""
    try:
        yield
    except (Exception, SystemExit) as error:
        said = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        raise InspectError(f"{who} raised {said}", _place_of(error)) from error


def _place_of(error: BaseException) -> str | None:
    """The first and the last line of the traceback that are neither ours nor those of Python's importer."""
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("ffn_inspect.", "importlib", "contextlib"))
    ]
    if not places:
        return None
    return f"see {places[0]}" if len(places) == 1 else f"see {places[0]}, which led to {places[-1]}"
