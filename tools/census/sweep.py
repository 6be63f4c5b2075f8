"""Run one function on many model types, quietly and offline, in several processes."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("types", nargs="*", help="model types (default: all)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (default: one a core)")
    return parser


def sweep(measure: Callable[[str], Any], types: list[str], jobs: int) -> Iterator[tuple[str, Any]]:
    """Each type with its result. Those that raise are named on stderr and left out."""
    from fixtures.tiny import model_types

    types = types or model_types()
    with ProcessPoolExecutor(jobs) as pool:
        for model_type, (result, error) in zip(types, pool.map(partial(_attempt, measure), types), strict=True):
            if error:
                print(f"skipped {model_type}: {error}", file=sys.stderr, flush=True)
            else:
                yield model_type, result


def _attempt(measure: Callable[[str], Any], model_type: str) -> tuple[Any, str | None]:
    import torch
    import transformers
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE = True  # some default configs would fetch a backbone's
    torch.set_num_threads(1)
    logging.disable()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    try:
        return measure(model_type), None
    except Exception as error:  # one type's fault must not end the sweep
        return None, " ".join(f"{type(error).__name__}: {error}".split())[:160]
