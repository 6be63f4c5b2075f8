"""The function between an FFN's projections: its name, its constants and its formula."""

from typing import Literal

from msgspec import Struct

Clamp = Literal["before", "after"]

# An activation is named for the function that it computes; these are the other spellings that configs use.
_SPELLINGS = {
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python": "gelu",
    "identity": "linear",
    "relu_squared": "relu2",
    "sqrelu": "relu2",
    "squared_relu": "relu2",
    "swish": "silu",
}

ACTIVATIONS = {
    "silu": "x·σ(x)",
    "gelu": "x·Φ(x), the exact GELU",
    "gelu_tanh": "x/2·(1 + tanh(√(2/π)·(x + 0.044715·x³)))",
    "quick_gelu": "x·σ(1.702·x)",
    "relu": "max(x, 0)",
    "relu2": "max(x, 0)²",
    "sigmoid": "σ(x)",
    "linear": "x",
    "tanh": "tanh(x)",
    "mish": "x·tanh(softplus(x))",
    "hardswish": "x·clip(x + 3, 0, 6)/6",
    "relu6": "clip(x, 0, 6)",
    "leaky_relu": "max(x, 0.01·x)",
    "elu": "x if x > 0, else eˣ − 1",
    "gelu_10": "clip(gelu(x), −10, 10)",
    "laplace": "Φ((x − 0.707107)/0.282095)",
    "sqrtsoftplus": "√softplus(x)",
    "prelu": "x if x > 0, else a·x, with a learned",
    "xielu": "a·x² + x/2 if x > 0, else b·(eˣ − 1 − x) + x/2, with a and b learned",
    "situ": "β·tanh(x/β)·σ(x)",
}
LEARNED_ACTIVATIONS = frozenset({"prelu", "xielu"})

GATED_FORMS = {
    "sigmoid": "glu",
    "relu": "reglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu",
    "quick_gelu": "geglu",
    "silu": "swiglu",
    "situ": "situ",
}

TITLES = {
    "plain": "Plain",
    "glu": "GLU",
    "reglu": "ReGLU",
    "geglu": "GeGLU",
    "swiglu": "SwiGLU",
    "gated": "Gated",
    "clamped_swiglu": "Clamped SwiGLU",
    "situ": "SiTU",
    "unknown": "Unknown",
}

CONSTANTS = ("limit", "clamp", "alpha", "up_offset", "beta", "linear_beta", "threshold")


def activation_named(spelling: str) -> str | None:
    """Our name for the activation that a config spells this way, if it is one that we know."""
    name = _SPELLINGS.get(spelling.lower(), spelling.lower())
    return name if name in ACTIVATIONS else None


class Form(Struct, frozen=True):
    """How `h` follows from the gate and up projections `g` and `u`. `None` in the first two fields is "not known"."""

    gated: bool | None
    activation: str | None
    limit: float | None = None
    clamp: Clamp | None = None  # whether the gate meets the limit before or after the activation
    alpha: float | None = None  # the gate factor is g·σ(α·g)
    up_offset: float | None = None
    beta: float | None = None
    linear_beta: float | None = None
    threshold: float | None = None  # below which a ReLU gives zero, as in FATReLU

    @property
    def name(self) -> str:
        if self.gated is None or self.activation is None:
            return "unknown"
        if not self.gated:
            return "plain"
        if self.activation == "silu" and self.limit is not None:
            return "clamped_swiglu"
        return GATED_FORMS.get(self.activation, "gated")

    @property
    def is_known(self) -> bool:
        return self.gated is not None and self.activation is not None

    @property
    def title(self) -> str:
        return f"{TITLES[self.name]} ({self.activation})" if self._needs_activation else TITLES[self.name]

    @property
    def constants(self) -> dict[str, float | str]:
        return {name: getattr(self, name) for name in CONSTANTS if getattr(self, name) is not None}

    @property
    def spec(self) -> str:
        """The form as `--as` and `--expect-form` take it."""
        head = f"{self.name}:{self.activation}" if self._needs_activation else self.name
        values = (f"{k}={v if isinstance(v, str) else _number(v)}" for k, v in self.constants.items())
        return ",".join([head, *values])

    @property
    def formula(self) -> str:
        product = f"h = {' · '.join(self.factors)}"
        return f"{product}, {self.clamped_gate}" if self.clamped_gate else product

    @property
    def factors(self) -> list[str]:
        """Those whose product is `h`: the gate's, if there is a gate, then the up projection's."""
        if self.gated is None:
            return ["?"]
        return [self._gate_factor, self._up_factor] if self.gated else [self._activated("u")]

    @property
    def clamped_gate(self) -> str:
        """The definition of `g′`, where the gate's factor would otherwise clamp `g` twice. Else it is empty."""
        uses_gate_twice = self.alpha is not None or self.beta is not None
        if self.gated and self.limit and self.clamp == "before" and uses_gate_twice:
            return f"g′ = min(g, {_number(self.limit)})"
        return ""

    @property
    def _needs_activation(self) -> bool:
        return self.activation is not None and self.name in ("plain", "geglu", "gated", "unknown")

    @property
    def _gate_factor(self) -> str:
        g = "g"
        if self.limit and self.clamp == "before":
            g = "g′" if self.clamped_gate else f"min(g, {_number(self.limit)})"
        if self.beta is not None:
            factor = f"{_number(self.beta)}·tanh({g}/{_number(self.beta)})·σ({g})"
        elif self.alpha is not None:
            factor = f"{g}·σ({_number(self.alpha)}·{g})"
        else:
            factor = self._activated(g)
        return f"min({factor}, {_number(self.limit)})" if self.limit and self.clamp == "after" else factor

    def _activated(self, x: str) -> str:
        return f"{x}·[{x} ≥ {_number(self.threshold)}]" if self.threshold else f"{self.activation or '?'}({x})"

    @property
    def _up_factor(self) -> str:
        u = f"clip(u, −{_number(self.limit)}, {_number(self.limit)})" if self.limit else "u"
        if self.linear_beta is not None:
            u = f"{_number(self.linear_beta)}·tanh({u}/{_number(self.linear_beta)})"
        return f"({u} + {_number(self.up_offset)})" if self.up_offset else u


def _number(value: float) -> str:
    return f"{value:.12g}"
