"""SPEC, a user's claim about a form: `FORM[:ACTIVATION][,name=value...]`."""

import math
from typing import Any

from msgspec import Struct

from ffn_inspect.errors import InspectError
from ffn_inspect.forms import ACTIVATIONS, CONSTANTS, GATED_FORMS, TITLES, Form, activation_named

_FORMS = [name for name in TITLES if name != "unknown"]
_ONLY_ACTIVATION = {"glu": "sigmoid", "reglu": "relu", "swiglu": "silu", "clamped_swiglu": "silu", "situ": "situ"}
_CLAMP = ("limit", "clamp")
_CONSTANTS_OF = {
    "plain": ("threshold",),
    "reglu": (*_CLAMP, "threshold"),
    "swiglu": ("alpha", "up_offset"),
    "clamped_swiglu": (*_CLAMP, "alpha", "up_offset"),
    "situ": (*_CLAMP, "beta", "linear_beta"),
}


class Spec(Struct, frozen=True):
    """A form, with as much of its activation and constants as the user gave."""

    text: str
    name: str
    activation: str | None
    constants: dict[str, float | str]

    def matches(self, form: Form) -> bool:
        """Whether the form is all that was claimed. A clamp is never a detail that a claim may leave out."""
        claims_clamp = self.name == "clamped_swiglu" or any(name in self.constants for name in _CLAMP)
        return (
            form.name == self.name
            and self.activation in (None, form.activation)
            and claims_clamp == (form.limit is not None)
            and self.constants.items() <= form.constants.items()
        )

    def resolve(self, detected: Form) -> Form:
        """The one function that is claimed. What the form cannot do without is taken from the detected one."""
        activation = self.activation or (detected.activation if detected.name == self.name else None)
        if activation is None:
            raise _invalid(self.text, f"{self.name} can have several activations", f"write {self.name}:gelu, say")
        constants: dict[str, Any] = dict(self.constants)
        if self.name == "situ" and "beta" not in constants and detected.beta:
            constants = {"beta": detected.beta, "linear_beta": detected.linear_beta} | constants
        if self.name == "clamped_swiglu" or any(name in constants for name in _CLAMP):
            constants = {"limit": detected.limit, "clamp": "before"} | constants
            if constants["limit"] is None:
                raise _invalid(self.text, "a clamp needs a limit", "add one, such as ,limit=10")
        if self.name == "situ" and "beta" not in constants:
            raise _invalid(self.text, "situ needs its caps", "add them, such as ,beta=4,linear_beta=25")
        return Form(self.name != "plain", activation, **constants)


def parse_spec(text: str) -> Spec:
    head, *settings = (part.strip() for part in text.lower().split(","))
    name, _, spelling = (part.strip() for part in head.replace("-", "_").partition(":"))
    if name not in _FORMS:
        raise _invalid(text, f"there is no form {name!r}", f"the forms are {', '.join(_FORMS)}")
    constants = dict(_constant(text, name, setting) for setting in settings)
    if len(constants) < len(settings):
        raise _invalid(text, "a constant is given twice")
    activation = _activation(text, name, spelling)
    if "threshold" in constants and activation != "relu":
        raise _invalid(text, "only relu has a threshold", "write plain:relu")
    return Spec(text, name, activation, constants)


def _activation(text: str, form: str, spelling: str) -> str | None:
    if not spelling:
        return _ONLY_ACTIVATION.get(form)
    activation = activation_named(spelling)
    if activation is None:
        raise _invalid(text, f"there is no activation {spelling!r}", f"the activations are {', '.join(ACTIVATIONS)}")
    gated_form = GATED_FORMS.get(activation, "gated")
    if form.removeprefix("clamped_") != gated_form and (form != "plain" or activation == "situ"):
        raise _invalid(text, f"{form} does not have the activation {activation}", f"write {gated_form}:{activation}")
    return activation


def _constant(text: str, form: str, setting: str) -> tuple[str, float | str]:
    name, _, value = (part.strip() for part in setting.partition("="))
    allowed = _CONSTANTS_OF.get(form, _CLAMP)
    if name not in allowed:
        hint = "write clamped_swiglu" if form == "swiglu" and name in CONSTANTS[:2] else None
        raise _invalid(text, f"{form} has no constant {name!r}", hint or f"it has {', '.join(allowed)}")
    if name == "clamp":
        if value not in ("before", "after"):
            raise _invalid(text, "clamp is either before or after")
        return name, value
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise _invalid(text, f"{name} must be a positive number")
    return name, number


def _invalid(text: str, reason: str, hint: str | None = None) -> InspectError:
    return InspectError(f"cannot use {text!r} as a form: {reason}", hint)
