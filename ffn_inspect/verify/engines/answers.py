"""An engine's tensors for one case, checked for shape and type."""

import torch
from torch import Tensor

from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.compute.routing import Choice
from ffn_inspect.errors import InspectError
from ffn_inspect.verify.loaded_case import LoadedCase
from ffn_inspect.verify.results import Precision

MOST_TOKENS = 4096
_OUTPUTS = ("output", "routed", "shared")
_WHOLE_NUMBERS = ("token_ids", "router_token_ids", "router_experts")
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Answers:
    def __init__(self, loaded: LoadedCase, fields: dict[str, Tensor], precision: Precision | None) -> None:
        self._name = loaded.case.name
        allowed = ["input", "output"]
        if loaded.case.is_routed:
            allowed = [field for field in fields if field != "shared" or loaded.case.ffn.shared]
        for field, values in fields.items():
            if field not in allowed:
                raise self._invalid(field, "is about a part that this block does not have")
            if field in _WHOLE_NUMBERS and (values.is_floating_point() or values.is_complex()):
                raise self._invalid(field, "must hold integers")
            if field not in _WHOLE_NUMBERS and values.dtype not in _FLOATS:
                raise self._invalid(field, "must be float64, float32, float16 or bfloat16")
        self.fields = {
            field: values.to(loaded.device, torch.long if field in _WHOLE_NUMBERS else torch.float32)
            for field, values in fields.items()
        }
        numbers = [self.fields[field] for field in (*_OUTPUTS, "router_weights") if field in fields]
        self.shown_precision = _precision_of(numbers)
        self.precision = precision or self.shown_precision

    @property
    def has_outputs(self) -> bool:
        return not self.fields.keys().isdisjoint(_OUTPUTS)

    def outputs(self, tokens: Tokens) -> dict[str, Tensor]:
        return {field: self._rows(field, *tokens.x.shape) for field in _OUTPUTS if field in self.fields}

    def tokens(self, loaded: LoadedCase, prefix: str = "") -> Tokens:
        """The engine's own, or else the ones that an export has."""
        if f"{prefix}input" not in self.fields:
            return loaded.router_probes if prefix else loaded.probes
        count = self.fields[f"{prefix}input"].shape[:-1].numel()
        if not 0 < count <= MOST_TOKENS:
            raise self._invalid(f"{prefix}input", f"must hold from 1 to {MOST_TOKENS:,} tokens")
        x = self._rows(f"{prefix}input", count, loaded.width)
        if not x.isfinite().all():
            raise self._invalid(f"{prefix}input", "is not finite")
        if "hash_table" not in loaded.parts:
            return Tokens(x)
        ids, vocabulary = self.fields.get(f"{prefix}token_ids"), len(loaded.parts["hash_table"])
        if ids is None or ids.numel() != len(x) or not 0 <= ids.min() <= ids.max() < vocabulary:
            raise self._invalid(f"{prefix}token_ids", f"must give each token an id from 0 to {vocabulary - 1}")
        return Tokens(x, ids.flatten())

    def choice(self, tokens: Tokens, count: int) -> Choice:
        top_k = max(1, (1, *self.fields["router_experts"].shape)[-1])
        experts, weights = (self._rows(f"router_{what}", len(tokens.x), top_k) for what in ("experts", "weights"))
        if not 0 <= experts.min() <= experts.max() < count:
            raise self._invalid("router_experts", f"must be numbers from 0 to {count - 1}")
        return Choice(experts, weights)

    def _rows(self, field: str, tokens: int, width: int) -> Tensor:
        """Engines may keep a batch axis."""
        values = self.fields[field]
        if values.shape[-1:] != (width,) or values.numel() != tokens * width:
            raise self._invalid(field, f"is {list(values.shape)}, where [{tokens}, {width}] was expected")
        return values.reshape(tokens, width)

    def _invalid(self, field: str, fault: str) -> InspectError:
        return InspectError(f"the engine's {self._name}.{field} {fault}")


def _precision_of(tensors: list[Tensor]) -> Precision:
    """By the values and not by the stored dtype, as many programs widen their outputs to save them."""
    for precision in ("bfloat16", "float16"):
        for values in tensors:
            finite = values[values.isfinite()]
            # Zeros, or the ones of a router that picks a single expert, fit any precision.
            if len(finite.unique()) > 2 and finite.to(getattr(torch, precision)).float().equal(finite):
                return precision
    return "float32"
