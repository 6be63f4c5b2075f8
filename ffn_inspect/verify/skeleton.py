"""Build the whole model that a config describes, without allocating a weight."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy, deepcopy
from functools import partial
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
from ffn_inspect.verify.stand_ins import with_stand_ins

_MOST_OTHER_HEADS = 4
_MOST_MODULES = 10_000
# Methods of `PreTrainedModel`, and what they return instead of running.
_SKIPPED_STEPS: dict[str, object] = {
    "init_weights": None,
    "get_expanded_tied_weights_keys": {},
    "_check_and_adjust_attn_implementation": "eager",
}


def skeletons(checkpoint: Checkpoint, trust_remote_code: bool, layers: Collection[int]) -> Iterator[Any]:
    """The model as each class that the checkpoint may have been saved from, the likeliest first."""
    _refuse_huge_counts(checkpoint.config)
    load = partial(model_code, checkpoint, trust_remote_code)
    try:
        likeliest, config = with_stand_ins(load) if trust_remote_code else load()
    except InspectError as error:
        raise UnconfirmedError(error.message) from error
    if trust_remote_code:
        with contained(f"building {likeliest.__name__}"):
            try:
                with _for_ffns_only(likeliest, layers):
                    model = _on_meta(likeliest, config)
            except AttributeError:  # it looked into a layer that was left empty
                with _for_ffns_only(likeliest, None):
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
def _for_ffns_only(model_class: type, layers: Collection[int] | None) -> Iterator[None]:
    """Spare a repository's code what its FFNs do not need.

    Other layers stay empty: with a module for each expert, a giant would take minutes to build. Attention, and the
    tying and initialising of weights, are where code that was written for an older transformers breaks.
    """
    package = model_class.__module__.rpartition(".")[0]
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.")]
    classes = {found for module in modules for found in vars(module).values() if isinstance(found, type)}

    def if_needed(construct: Callable[..., None]) -> Callable[..., None]:
        def maybe_construct(*args: Any, **kwargs: Any) -> None:
            index = inspect.signature(construct).bind(*args, **kwargs).arguments.get("layer_idx")
            is_needed = index is None or layers is None or index in layers
            construct(*args, **kwargs) if is_needed else nn.Module.__init__(args[0])

        return maybe_construct

    with ExitStack() as patches:
        for name, result in _SKIPPED_STEPS.items():
            patches.enter_context(patch.object(transformers.PreTrainedModel, name, return_value=copy(result)))
        for found in classes:
            if found.__module__.startswith(package) and (construct := vars(found).get("__init__")):
                if found.__name__.endswith("DecoderLayer"):
                    patches.enter_context(patch.object(found, "__init__", if_needed(construct)))
                elif "Attention" in found.__name__:
                    patches.enter_context(patch.object(found, "__init__", _as_far_as_it_goes(construct)))
        yield


def _as_far_as_it_goes(construct: Callable[..., None]) -> Callable[..., None]:
    def try_to_construct(*args: Any, **kwargs: Any) -> None:
        with suppress(Exception):
            construct(*args, **kwargs)

    return try_to_construct
