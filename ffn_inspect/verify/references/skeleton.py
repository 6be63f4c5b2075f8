"""Build the whole model that a config describes, without allocating a weight."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import partial
from typing import Any

import transformers
from torch import nn

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.compute.model_code.classes import model_code, on_meta
from ffn_inspect.compute.model_code.limits import TooLargeError, bounded_building
from ffn_inspect.compute.model_code.process import replaced
from ffn_inspect.verify.references.containment import contained
from ffn_inspect.verify.references.stand_ins import with_stand_ins
from ffn_inspect.verify.results import UnconfirmedError, or_unconfirmed

_MOST_OTHER_HEADS = 4
# Methods of `PreTrainedModel`, and what they return instead of running.
_SKIPPED_STEPS: dict[str, object] = {
    "init_weights": None,
    "get_expanded_tied_weights_keys": {},
    "_check_and_adjust_attn_implementation": "eager",
}


def transformers_skeletons(checkpoint: Checkpoint) -> Iterator[Any]:
    """The model as the class that the config names, or else as each that it may mean, the likeliest first."""
    with or_unconfirmed():
        likeliest, config = model_code(checkpoint, trust_remote_code=False)
    failures, built = [], False
    for model_class in _classes(likeliest, config):
        try:
            with contained(f"building {model_class.__name__}"), bounded_building(checkpoint):
                model = on_meta(model_class, config)
        except UnconfirmedError as error:
            if isinstance(error.__cause__, TooLargeError):
                raise
            failures.append(error)
        else:
            built = True
            yield model
    if not built:
        raise failures[0]


def own_skeletons(checkpoint: Checkpoint, layers: Collection[int]) -> Iterator[Any]:
    with or_unconfirmed():
        model_class, config = with_stand_ins(partial(model_code, checkpoint, trust_remote_code=True))
    with contained(f"building {model_class.__name__}", trust_remote_code=True), bounded_building(checkpoint):
        try:
            with _for_ffns_only(model_class, layers):
                model = on_meta(model_class, config)
        except AttributeError:  # it looked into a layer that was left empty
            with _for_ffns_only(model_class, None):
                model = on_meta(model_class, config)
    yield model


def _classes(likeliest: Any, config: Any) -> Iterator[Any]:
    """An old or odd name in `architectures` may stand for any head. A name that transformers has stands for itself."""
    yield likeliest
    if likeliest.__name__ in (config.architectures or ()):
        return
    with contained(f"looking for the heads of {config.model_type}"):
        heads = [head for head in _heads(config.model_type) if head is not likeliest][:_MOST_OTHER_HEADS]
        # A head with its own prefix, such as Llama's for question answering, loads names that the others do not.
        usual_prefixes = {usual.base_model_prefix for usual in (likeliest, *heads[:1])}
        heads = [head for head in heads if head.base_model_prefix in usual_prefixes]
    yield from heads


def _heads(model_type: str) -> list[Any]:
    from transformers.models.auto import modeling_auto

    tables = [table for name, table in vars(modeling_auto).items() if re.fullmatch("MODEL_.*MAPPING_NAMES", name)]
    entries = [table[model_type] for table in tables if model_type in table]
    names = dict.fromkeys(entry if isinstance(entry, str) else entry[0] for entry in entries)
    return [getattr(transformers, name) for name in names if hasattr(transformers, name)]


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
            if index is None or layers is None or index in layers:
                construct(*args, **kwargs)
            else:
                nn.Module.__init__(args[0])

        return maybe_construct

    with ExitStack() as patches:
        for name, result in _SKIPPED_STEPS.items():
            patches.enter_context(replaced(transformers.PreTrainedModel, name, _returning(result)))
        for found in classes:
            if found.__module__.startswith(package) and (construct := vars(found).get("__init__")):
                if found.__name__.endswith("DecoderLayer"):
                    patches.enter_context(replaced(found, "__init__", if_needed(construct)))
                elif "Attention" in found.__name__:
                    patches.enter_context(replaced(found, "__init__", _as_far_as_it_goes(construct)))
        yield


def _returning(result: object) -> Callable[..., object]:
    return lambda *_, **__: copy(result)


def _as_far_as_it_goes(construct: Callable[..., None]) -> Callable[..., None]:
    def try_to_construct(*args: Any, **kwargs: Any) -> None:
        with suppress(Exception):
            construct(*args, **kwargs)

    return try_to_construct
