"""Build the whole model that a config describes, without allocating a weight."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from copy import deepcopy
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import nn

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.compute.model_code import model_code
from ffn_inspect.detect.config import Config, part_of, scopes
from ffn_inspect.errors import InspectError
from ffn_inspect.verify.containment import contained
from ffn_inspect.verify.results import UnconfirmedError

_MOST_OTHER_HEADS = 4
_MOST_MODULES = 10_000


def skeletons(checkpoint: Checkpoint, trust_remote_code: bool, layers: Collection[int]) -> Iterator[Any]:
    """The model as each class that the checkpoint may have been saved from, the likeliest first."""
    _refuse_huge_counts(checkpoint.config)
    try:
        with redirect_stdout(sys.stderr) if trust_remote_code else nullcontext():
            likeliest, config = model_code(checkpoint, trust_remote_code)
    except InspectError as error:
        raise UnconfirmedError(error.message) from error
    if not likeliest.__module__.startswith("transformers."):
        with contained(f"building {likeliest.__name__}"), redirect_stdout(sys.stderr):
            try:
                with _only_layers(likeliest, layers):
                    model = _on_meta(likeliest, config)
            except AttributeError:  # it looked into a layer that was left empty
                model = _on_meta(likeliest, config)
        yield model
        return
    failures, built = [], False
    for name in chain([likeliest.__name__], _other_heads(config.model_type, likeliest.__name__)):
        try:
            with contained(f"building {name}"):
                model = _on_meta(likeliest if name == likeliest.__name__ else getattr(transformers, name), config)
        except UnconfirmedError as error:
            failures.append(error)
        else:
            built = True
            yield model
    if not built:
        raise failures[0]


def _refuse_huge_counts(config: Config) -> None:
    """Each layer, and in some types each expert, is a Python object that takes time and memory to build."""
    for part in (part_of(config, scope) for scope in scopes(config)):
        for key, count in part.items():
            if (
                re.search("(layers|n_layer|depth|blocks|experts)$", key)
                and type(count) is int
                and count > _MOST_MODULES
            ):
                raise UnconfirmedError(f"{key} is too large to build a reference; the limit is {_MOST_MODULES:,}")


def _other_heads(model_type: str, tried: str) -> Iterator[str]:
    """An old or odd name in `architectures` may stand for any of them."""
    from transformers.models.auto import modeling_auto

    tables = [table for name, table in vars(modeling_auto).items() if re.fullmatch("MODEL_.*MAPPING_NAMES", name)]
    entries = [table[model_type] for table in tables if model_type in table]
    names = dict.fromkeys(entry if isinstance(entry, str) else entry[0] for entry in entries)
    yield from [name for name in names if name != tried][:_MOST_OTHER_HEADS]


def _on_meta(model_class: Any, config: Any) -> Any:
    # A config may ask for kernels from the Hub; `eager` is the architecture's own Python.
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        return model_class._from_config(deepcopy(config), dtype=torch.float32, **eager).float().eval()


@contextmanager
def _only_layers(model_class: type, layers: Collection[int]) -> Iterator[None]:
    """Leave the other layers empty. With a module for each expert, a giant would take minutes to build."""
    package = model_class.__module__.rpartition(".")[0]
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.")]
    classes = {found for module in modules for found in vars(module).values() if isinstance(found, type)}

    def sparing(construct: Callable[..., None]) -> Callable[..., None]:
        def maybe_construct(*args: Any, **kwargs: Any) -> None:
            index = inspect.signature(construct).bind(*args, **kwargs).arguments.get("layer_idx")
            construct(*args, **kwargs) if index is None or index in layers else nn.Module.__init__(args[0])

        return maybe_construct

    with ExitStack() as patches:
        for found in classes:
            is_own_layer = found.__module__.startswith(package) and found.__name__.endswith("DecoderLayer")
            if is_own_layer and (construct := vars(found).get("__init__")):
                patches.enter_context(patch.object(found, "__init__", sparing(construct)))
        yield
