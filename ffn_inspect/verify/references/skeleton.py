"""Build the whole model that a config describes, without allocating a weight."""

import re
from collections.abc import Iterator
from typing import Any

import transformers

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.compute.model_code.classes import model_code, on_meta
from ffn_inspect.compute.model_code.limits import TooLargeError, bounded_building
from ffn_inspect.verify.references.containment import contained
from ffn_inspect.verify.results import UnconfirmedError, or_unconfirmed

_MOST_OTHER_HEADS = 4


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
