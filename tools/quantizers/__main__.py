"""Have real quantization tools write the fixtures in `fixtures/written`, on a CPU, from tiny models of ours.

The tools hold transformers at releases of their own, so each file in `tools/quantizers/requirements` is for a
separate environment. Install a CPU build of torch in it first, or the tools bring a CUDA build of several gigabytes.
Then, in the repository's root:

    python -m venv ../quantizers
    ../quantizers/bin/pip install torch==2.13.0
    ../quantizers/bin/pip install -r tools/quantizers/requirements/main.txt
    ../quantizers/bin/python -m tools.quantizers llmcompressor-awq 'mlx-*'

For another file of requirements, name it: `--environment legacy`. Without a recipe, all of the environment's are run.

A source model is written only if its folder is missing; after deleting one, run all of its recipes again.
`fixtures/written/__init__.py` describes the folders. To add a fixture, add a row to `recipes.py`, and for another tool
a module to `writers`. AutoGPTQ and GPTQModel's `rotation` have no recipe, because they need a GPU.
"""

import argparse
import json
import os
import shutil
import sys
import traceback
from contextlib import chdir
from fnmatch import filter as matching
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, set_seed

from fixtures.written import EXPECTED, FOLDER, PROVENANCE
from tools.quantizers import expected, sources
from tools.quantizers.recipes import ENVIRONMENTS, RECIPES

# Saved beside a model, but no part of its weights or their description. Logs would also hold times and local paths.
LEFT_OUT = ("tokenizer*", "special_tokens_map.json", "generation_config.json", "README.md", "*.csv")
SETTINGS = {
    "GPTQMODEL_CPU_WORKERS": "2",  # its default is too few for it to start on two cores
    "GPTQMODEL_DISABLE_PACK_EXT": "1",  # packs without compiling an extension
    "TORCHDYNAMO_DISABLE": "1",  # compiling takes far longer than these models run
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--environment", choices=ENVIRONMENTS, default="main", help="the requirements that are installed"
    )
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help="a name in recipes.py, or a pattern with *")
    arguments = parser.parse_args()
    available = [name for name, recipe in RECIPES.items() if recipe.tool in ENVIRONMENTS[arguments.environment]]
    patterns = arguments.recipes or ["*"]
    for pattern in patterns:
        if not matching(available, pattern):
            parser.error(f"no recipe matches {pattern}; this environment has {', '.join(available)}")
    names = [name for pattern in patterns for name in matching(available, pattern)]

    os.environ.update(SETTINGS)
    failed = []
    for name in names:
        try:
            _write_recipe(name)
        except Exception:  # one tool's fault must not end the run
            traceback.print_exc()
            failed.append(name)
        else:
            print(f"wrote {name}", flush=True)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


def _write_recipe(name: str) -> None:
    recipe = RECIPES[name]
    source = _source_folder(recipe.source)
    ffn = sources.SOURCES[recipe.source].ffn
    folder = FOLDER / name
    # A failure leaves the fixture as it was, and the tools' logs stay out of the repository.
    with TemporaryDirectory() as temporary, chdir(temporary):
        writer = import_module(f"tools.quantizers.writers.{recipe.tool}")
        saved = Path(temporary) / name
        set_seed(0)
        outputs = writer.write(source, saved, ffn, **recipe.settings)
        if folder.exists():
            shutil.rmtree(folder)
        shutil.copytree(saved, folder, ignore=shutil.ignore_patterns(*LEFT_OUT))
    _annotate(folder, outputs, writer.PACKAGES, tool=recipe.tool, source=source.name, ffn=ffn, settings=recipe.settings)


def _source_folder(name: str) -> Path:
    folder = FOLDER / f"source-{name}"
    if not folder.exists():
        source = sources.SOURCES[name]
        set_seed(0)
        sources.write(source, folder)
        outputs = expected.compute(AutoModelForCausalLM.from_pretrained(folder).float(), source.ffn)
        _annotate(
            folder, outputs, (), tool="transformers", source=folder.name, ffn=source.ffn, settings=source.settings
        )
    return folder


def _annotate(folder: Path, outputs: expected.Outputs, packages: tuple[str, ...], **provenance: Any) -> None:
    provenance["versions"] = {package: version(package) for package in (*packages, "transformers", "torch")}
    provenance["computed_in"] = str(outputs["output"].dtype).removeprefix("torch.")
    outputs |= {"output": outputs["output"].float(), "logits": outputs["logits"].float()}
    (folder / PROVENANCE).write_text(json.dumps(provenance, indent=2) + "\n")
    (folder / EXPECTED).parent.mkdir()
    save_file({name: tensor.contiguous() for name, tensor in outputs.items()}, folder / EXPECTED)


if __name__ == "__main__":
    main()
