"""Tell exactly what a checkpoint's feed-forward blocks compute. The names in `__all__` are the Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ffn_inspect.activations import measure_activations
    from ffn_inspect.checks import check_model
    from ffn_inspect.detect import inspect_model
    from ffn_inspect.diff import diff_models
    from ffn_inspect.errors import InspectError
    from ffn_inspect.forms import Form
    from ffn_inspect.params import count_params
    from ffn_inspect.params.ffn_sizes import equal_budget_width
    from ffn_inspect.verify import verify_model

# Each name loads on first use, so that reading headers never waits for torch.
_HOMES = {
    "Form": "forms",
    "InspectError": "errors",
    "check_model": "checks",
    "count_params": "params",
    "diff_models": "diff",
    "equal_budget_width": "params.ffn_sizes",
    "inspect_model": "detect",
    "measure_activations": "activations",
    "verify_model": "verify",
}

__all__ = [
    "Form",
    "InspectError",
    "check_model",
    "count_params",
    "diff_models",
    "equal_budget_width",
    "inspect_model",
    "measure_activations",
    "verify_model",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
