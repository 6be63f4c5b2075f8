"""The class that implements a checkpoint's architecture: transformers' own, or the repository's if that is trusted."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from huggingface_hub import constants
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import logging as bars

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.compute.device import is_gpu_fault
from ffn_inspect.compute.model_code.code_gate import READ_THEN_TRUST, code_gate
from ffn_inspect.compute.model_code.limits import refuse_huge_counts
from ffn_inspect.compute.model_code.process import TURN, ThreadFlag, muted, replaced
from ffn_inspect.detect.config import has_own_code, model_type_of, part_of, scopes
from ffn_inspect.errors import InspectError

# Stands in for the Hub client's offline flag, which is global, while other threads go on reading weights.
_IS_OFFLINE = ThreadFlag()
_IS_TRUSTING = ThreadFlag()  # within a seal that lets a repository's code run
# A download address is signed in its query, and whoever reads it in a log can fetch a private model's file.
_URL_WITH_QUERY = re.compile(r"(https?://[^\s?]{1,2000})\?\S*")


@contextmanager
def quietly(failure: str, hint: str | None = None) -> Iterator[None]:
    """Keep a library away from the terminal, and make any error of it an `InspectError`."""
    with _named_failures(failure, hint), muted(), replaced(type(bars.tqdm), "__call__", _no_bar):
        yield


@contextmanager
def _named_failures(failure: str, hint: str | None) -> Iterator[None]:
    try:
        yield
    except InspectError:
        raise
    except Exception as error:
        if is_gpu_fault(error):
            raise
        reason = _URL_WITH_QUERY.sub(r"\1", " ".join(str(error).split()))
        raise InspectError(f"{failure}: {type(error).__name__}: {reason:.240}", hint) from error


def _no_bar(_: object, *args: Any, **kwargs: Any) -> Any:
    return bars.EmptyTqdm(*args, **kwargs)


@contextmanager
def sealed(failure: str, hint: str | None = None, *, trust_remote_code: bool = False) -> Iterator[None]:
    """The only way to hand transformers anything of a checkpoint: quietly, offline, and behind the gate for code."""
    if _IS_OFFLINE and not (trust_remote_code or _IS_TRUSTING):
        # This thread is sealed already, and to do it again takes longer than running a small expert.
        with _named_failures(failure, hint):
            yield
        return
    with (
        TURN,
        quietly(failure, hint),
        patch.object(constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE or _IS_OFFLINE),
        _IS_OFFLINE.raised(),
        _IS_TRUSTING.raised() if trust_remote_code else nullcontext(),
        code_gate(trust_remote_code),
    ):
        yield


def model_code(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[Any, Any]:
    """The model's class, and its parsed config without any quantization."""
    model_type, file = model_type_of(checkpoint.config), checkpoint.config_file
    is_own = has_own_code(checkpoint.config)
    if file is None or not ((is_own and trust_remote_code) or model_type in transformers.CONFIG_MAPPING):
        hint = READ_THEN_TRUST if is_own else None
        kind = f"the model type {model_type}" if model_type else "a checkpoint without a model_type"
        raise InspectError(f"transformers {transformers.__version__} has no code for {kind}", hint)
    maps = [part_of(checkpoint.config, (*scope, "auto_map")) for scope in scopes(checkpoint.config)]
    used_maps = maps[:1] if is_own else maps  # own code builds its parts by itself, whatever they name
    elsewhere = [str(target) for auto_map in used_maps for target in auto_map.values() if "--" in str(target)]
    if elsewhere and trust_remote_code:
        raise InspectError(f"the config's {elsewhere[0]} is in another repository, whose commit is not pinned")
    code = [name for name in checkpoint.source.list_files() if name.endswith(".py") and trust_remote_code]
    folder = checkpoint.source.local_folder([file, *code])
    what = "the repository's code" if is_own and trust_remote_code else f"the config of {checkpoint.name}"
    with sealed(f"transformers cannot use {what}", trust_remote_code=trust_remote_code):
        refuse_huge_config(folder, file)
        config = transformers.AutoConfig.from_pretrained(
            folder, _configuration_file=file, trust_remote_code=trust_remote_code
        )
        for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
            getattr(part, "__dict__", {}).pop("quantization_config", None)
        if trust_remote_code:
            point_parts_at(folder, config)
        if is_own and trust_remote_code:
            return get_class_from_dynamic_module(own_class(checkpoint), folder), config
        return _built_in_class(config), config


def refuse_huge_config(folder: Path, file: str = "config.json") -> None:
    """As transformers reads it, since one config file can refer it to another."""
    refuse_huge_counts(transformers.PreTrainedConfig.get_config_dict(folder, _configuration_file=file)[0])


def on_meta(model_class: Any, config: Any) -> Any:
    """The model, without allocating a weight."""
    # A config may ask for kernels from the Hub; `eager` is the architecture's own Python.
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        return model_class._from_config(deepcopy(config), dtype=torch.float32, **eager).float().eval()


def point_parts_at(folder: Path, config: Any) -> None:
    """transformers looks for a part's code wherever its `_name_or_path` says, and only this repository is trusted."""
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            if getattr(part, "auto_map", None):
                part.name_or_path = str(folder)
            point_parts_at(folder, part)


def own_class(checkpoint: Checkpoint) -> str:
    """The class that the checkpoint was saved from, as `module.Class`."""
    classes = [str(v) for k, v in part_of(checkpoint.config, ("auto_map",)).items() if k.startswith("AutoModel")]
    return max(classes, key=lambda name: name.rpartition(".")[2] in (checkpoint.config.get("architectures") or ()))


def _built_in_class(config: Any) -> Any:
    classes = [getattr(transformers, name, None) for name in config.architectures or ()]
    for named in (found for found in classes if getattr(found, "config_class", None)):
        if isinstance(config, named.config_class) or type(config) not in transformers.MODEL_MAPPING:  # type: ignore[union-attr]
            return named
    found = transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple | list) else found
