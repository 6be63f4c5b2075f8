"""The class that implements a checkpoint's architecture: transformers' own, or the repository's if that is trusted."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from typing import Any
from unittest.mock import patch

import transformers
from huggingface_hub import constants
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import logging as bars

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.config import has_own_code, model_type_of, part_of
from ffn_inspect.errors import InspectError


@contextmanager
def quietly(failure: str, hint: str | None = None) -> Iterator[None]:
    """Keep the warnings, prints and bars of model code off the screen, and make any error of it an `InspectError`."""
    silenced, had_bars = logging.root.manager.disable, bars.is_progress_bar_enabled()
    logging.disable()
    bars.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
            yield
    except InspectError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise InspectError(f"{failure}: {type(error).__name__}: {reason:.240}", hint) from error
    finally:
        logging.disable(silenced)
        if had_bars:
            bars.enable_progress_bar()


class _OfflineSwitch(threading.local):
    """Stands in for the Hub client's offline flag, which is global, while other threads go on reading weights."""

    is_on = False

    def __bool__(self) -> bool:
        return self.is_on


_OFFLINE = _OfflineSwitch()


@contextmanager
def offline() -> Iterator[None]:
    """Keep model code from fetching what a config names: kernels, backbones, other repositories."""
    with (
        patch.object(constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE or _OFFLINE),
        patch.object(_OFFLINE, "is_on", True),
    ):
        yield


def model_code(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[Any, Any]:
    """The model's class, and its parsed config without any quantization."""
    model_type, file = model_type_of(checkpoint.config), checkpoint.config_file
    is_own = has_own_code(checkpoint.config)
    if file is None or not ((is_own and trust_remote_code) or model_type in transformers.CONFIG_MAPPING):
        hint = "the repository has code of its own: read it, then add --trust-remote-code" if is_own else None
        kind = f"the model type {model_type}" if model_type else "a checkpoint without a model_type"
        raise InspectError(f"transformers {transformers.__version__} has no code for {kind}", hint)
    targets = [str(target) for target in part_of(checkpoint.config, ("auto_map",)).values() if trust_remote_code]
    if elsewhere := [target for target in targets if "--" in target]:
        raise InspectError(f"the config's {elsewhere[0]} is in another repository, whose commit is not pinned")
    code = [name for name in checkpoint.source.list_files() if name.endswith(".py") and trust_remote_code]
    folder = checkpoint.source.local_folder([file, *code])
    what = "the repository's code" if is_own and trust_remote_code else f"the config of {checkpoint.name}"
    with quietly(f"transformers cannot use {what}"), offline():
        config = transformers.AutoConfig.from_pretrained(
            folder, _configuration_file=file, trust_remote_code=trust_remote_code
        )
        for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
            getattr(part, "__dict__", {}).pop("quantization_config", None)
        if is_own and trust_remote_code:
            return get_class_from_dynamic_module(_own_class(checkpoint), folder), config
        return _built_in_class(config), config


def _own_class(checkpoint: Checkpoint) -> str:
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
