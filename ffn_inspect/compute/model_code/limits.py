"""Keep a config from deciding how much time and memory transformers takes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from torch import nn

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.compute.model_code.process import replaced
from ffn_inspect.errors import InspectError

_REPEATED_PARTS = (
    "layers|n_layer|depths?|blocks|stages|levels|codebooks|quantizers|flows|repeats|cycles|passes|dense_replace"
)
# Counts that transformers turns into lists or loops before it has made a parameter.
_MOST_BY_KEY = {
    re.compile(f"({_REPEATED_PARTS})$|^num_layers_"): 10_000,
    re.compile("(labels|classes|experts)$"): 500_000,
}
_VOCABULARY = re.compile("(2|_to_)id$")  # its keys are a user's words, and one may be "layers"
_SPARE_PARAMETERS = 50_000
_PARAMETERS_A_TENSOR = 4  # an absent bias counts as one, and so does the loading of each


class TooLargeError(InspectError):
    """The config is past a limit, whichever class is built from it."""


def refuse_huge_counts(value: Any, key: str = "") -> None:
    """At any depth of a config."""
    if isinstance(value, dict) and not _VOCABULARY.search(key):
        for inner_key, inner in value.items():
            refuse_huge_counts(inner, inner_key)
    elif isinstance(value, list):
        for item in value:
            refuse_huge_counts(item, key)
    elif isinstance(value, int | float):
        for pattern, most in _MOST_BY_KEY.items():
            if value > most and pattern.search(key):
                raise TooLargeError(f"{key:.80} is too large to build the model; the limit is {most:,}")


@contextmanager
def bounded_building(checkpoint: Checkpoint) -> Iterator[None]:
    """Stop a model that outgrows its checkpoint, whatever key or product of keys makes it grow."""
    most = _SPARE_PARAMETERS + _PARAMETERS_A_TENSOR * sum(stored.count for stored in checkpoint.stored)
    register, made = nn.Module.register_parameter, count(1)

    def register_within_limit(*args: Any, **kwargs: Any) -> None:
        if next(made) > most:
            raise TooLargeError(f"the config describes too many tensors to build the model; the limit is {most:,}")
        register(*args, **kwargs)

    with replaced(nn.Module, "register_parameter", register_within_limit):
        yield
