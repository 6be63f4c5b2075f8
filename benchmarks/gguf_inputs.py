"""A model of SmolLM2-135M's shape, and beside it a GGUF file with the types that Q4_K_M gives that shape."""

import json
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from fixtures.gguf import finish

FILE = "model-Q4_K_M.gguf"
_HIDDEN, _WIDTH = 576, 1536
_TYPES = gguf.GGMLQuantizationType


def smollm2(folder: Path, layers: int = 30, vocabulary: int = 49_152) -> None:
    """The gguf package cannot quantize to K-quants, so blocks are drawn at random and the source is made from them."""
    folder.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(folder / FILE, "llama")
    writer.add_block_count(layers)
    writer.add_embedding_length(_HIDDEN)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_token_list([f"t{number}" for number in range(vocabulary)])
    writer.add_token_types([1] * vocabulary)
    writer.add_token_merges([f"t {number}" for number in range(vocabulary)])
    random, source = np.random.default_rng(0), {}
    for layer in range(layers):
        # Rows of 576 are no multiple of 256, so those matrices fall back to Q5_0.
        kinds = {"gate": _TYPES.Q5_0, "up": _TYPES.Q5_0, "down": _TYPES.Q6_K if layer % 2 else _TYPES.Q4_K}
        for matrix, kind in kinds.items():
            blocks = _random_blocks(random, kind).reshape(_HIDDEN if matrix == "down" else _WIDTH, -1)
            writer.add_tensor(f"blk.{layer}.ffn_{matrix}.weight", blocks, raw_dtype=kind)
            values = gguf.dequantize(blocks, kind).astype(ml_dtypes.bfloat16)
            source[f"model.layers.{layer}.mlp.{matrix}_proj.weight"] = values
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones((_HIDDEN // 4, _HIDDEN), np.float16))
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(_HIDDEN, np.float32))
    finish(writer)
    save_file(source, folder / "model.safetensors")
    config = {"model_type": "llama", "hidden_size": _HIDDEN, "intermediate_size": _WIDTH, "num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))


def _random_blocks(random: np.random.Generator, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    values, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(_HIDDEN * _WIDTH // values, nbytes), dtype=np.uint8)
    scales = {_TYPES.Q5_0: [0], _TYPES.Q4_K: [0, 1], _TYPES.Q6_K: [-1]}[kind]
    blocks.view(np.float16)[:, scales] = 1e-3
    return blocks
