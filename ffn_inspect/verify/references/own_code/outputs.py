"""Find the hidden states among what a repository's module returns."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


def returning_states(module: nn.Module) -> RemovableHandle:
    """A context in which the module returns only the first item of a list, a dict or a `ModelOutput`."""
    return module.register_forward_hook(lambda _, __, result: _first_item(result))


def _first_item(result: object) -> object:
    items = list(result.values()) if isinstance(result, Mapping) else result
    return items[0] if isinstance(items, list) and items and isinstance(items[0], Tensor) else result
