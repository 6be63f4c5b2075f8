"""Write `fixtures/gguf` with llama.cpp's own converter and programs, and record what llama.cpp computes.

    micromamba create -p ../llama -c conda-forge llama.cpp
    pip install sentencepiece
    python -m tools.gguf_files --checkout LLAMA_CPP --commit COMMIT --programs ../llama [NAME ...]

`--checkout` is llama.cpp's source, for its converter. A C++ compiler has to be on the path.
"""

import argparse
import json
import re
import runpy
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import transformers
from safetensors.numpy import save_file

from tools.gguf_files import sources

FIXTURES = Path(__file__).parents[2] / "fixtures" / "gguf"
_TOKENS = 16  # as in observe.cpp
# For the seven layers of `wide`. Only gate and up have rows of 256.
_TYPES = {
    "gate": ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "iq3_s"),
    "up": ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "q4_k"),
    "down": ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkout", type=Path, required=True)
    parser.add_argument("--commit", required=True)
    parser.add_argument("--programs", type=Path, required=True)
    parser.add_argument("names", nargs="*", default=list(sources.SOURCES))
    options = parser.parse_args()
    sys.path[:0] = [str(options.checkout), str(options.checkout / "gguf-py")]
    programs = options.programs / "bin"
    with TemporaryDirectory() as scratch:
        observer = _compiled_observer(options.programs, Path(scratch))
        for name in options.names:
            folder = FIXTURES / name
            shutil.rmtree(folder, ignore_errors=True)
            sources.write(name, folder / "source")
            model = folder / "model.gguf"
            if name == "wide":
                whole = Path(scratch) / "wide.gguf"
                _convert(options.checkout, folder / "source", whole)
                _quantize(programs, whole, model)
                continue
            _convert(options.checkout, folder / "source", model)
            _observe(observer, model)
            if name == "llama":
                (folder / "split").mkdir()
                _run(programs / "llama-gguf-split", "--split-max-tensors", 8, model, folder / "split" / "model")
    build = re.findall(r"version: (\d+)", _run(programs / "llama-cli", "--version"))[0]
    versions = {"converter": options.commit, "llama.cpp": f"b{build}", "transformers": transformers.__version__}
    (FIXTURES / "versions.json").write_text(json.dumps(versions, indent=2) + "\n")


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def _compiled_observer(prefix: Path, scratch: Path) -> Path:
    program, libraries = scratch / "observe", prefix / "lib"
    linking = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml", "-lggml-base"
    _run("c++", Path(__file__).with_name("observe.cpp"), f"-I{prefix / 'include'}", *linking, "-o", program)
    return program


def _convert(checkout: Path, source: Path, model: Path) -> None:
    """The converter knows only published tokenizers, so it is told to write no vocabulary."""

    def set_vocab(converter: Any) -> None:
        converter.gguf_writer.add_tokenizer_model("none")
        converter.gguf_writer.add_vocab_size(sources.VOCABULARY)

    architecture = json.loads((source / "config.json").read_text())["architectures"][0]
    converter = import_module("conversion").get_model_class(architecture)
    arguments = ["convert", str(source), "--outtype", "f32", "--outfile", str(model), "--model-name", "tiny"]
    with patch.object(converter, "set_vocab", set_vocab), patch.object(sys, "argv", arguments):
        runpy.run_path(str(checkout / "convert_hf_to_gguf.py"), run_name="__main__")


def _observe(observer: Path, model: Path) -> None:
    with TemporaryDirectory() as scratch:
        _run(observer, model, scratch)
        seen = {file.name: np.fromfile(file, np.float32).reshape(_TOKENS, -1) for file in Path(scratch).iterdir()}
    save_file(seen, model.with_name("observed.safetensors"))


def _quantize(programs: Path, whole: Path, model: Path) -> None:
    """Each FFN matrix in another type, under an importance matrix that favours a few columns, as real ones do."""
    gguf = import_module("gguf")
    imatrix = whole.with_name("imatrix.gguf")
    writer = gguf.GGUFWriter(imatrix, "")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    random = np.random.default_rng(0)
    for tensor in gguf.GGUFReader(whole).tensors:
        if tensor.name.startswith("blk.") and tensor.data.ndim == 2:
            importance = random.lognormal(size=(1, tensor.data.shape[1]))
            writer.add_tensor(f"{tensor.name}.in_sum2", importance.astype(np.float32))
            writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    choices = []
    for matrix, types in _TYPES.items():
        for layer, kind in enumerate(types):
            choices += ["--tensor-type", f"blk.{layer}.ffn_{matrix}={kind}"]
    choices += ["--tensor-type", "attn_output=f16"]
    _run(programs / "llama-quantize", "--imatrix", imatrix, *choices, whole, model, "Q4_K_M", 1)


if __name__ == "__main__":
    main()
