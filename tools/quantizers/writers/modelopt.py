"""NVIDIA's Model Optimizer and its export for Hugging Face, which transformers does not load."""

from copy import deepcopy
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tools.quantizers import expected
from tools.quantizers.sources import calibration_tokens

PACKAGES = ("nvidia-modelopt",)
NVFP4_BLOCK = 16


@torch.no_grad()
def write(source: Path, folder: Path, ffn: str, config: str, block_size: int | None = None) -> expected.Outputs:
    method = deepcopy(getattr(mtq, config))
    if block_size:
        weights = next(rule for rule in method["quant_cfg"] if rule["quantizer_name"] == "*weight_quantizer")
        weights["cfg"]["block_sizes"][-1] = block_size
    model = AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, method, forward_loop=lambda model: model(calibration_tokens()))
    simulated = deepcopy(model)
    export_hf_checkpoint(model, export_dir=folder)
    if config.startswith("NVFP4"):  # the library simulates this format only on a GPU
        return expected.compute(_unpacked_nvfp4(source, folder), ffn)
    requantize_resmooth_fused_llm_layers(simulated)  # as the export does
    mtq.disable_quantizer(simulated, "*input_quantizer")
    return expected.compute(simulated.float(), ffn)


def _unpacked_nvfp4(source: Path, folder: Path) -> torch.nn.Module:
    tensors = load_file(folder / "model.safetensors")
    weights = {name: tensor for name, tensor in tensors.items() if "_scale" not in name}
    for name, packed in weights.items():
        if packed.dtype != torch.uint8:
            continue
        if packed.ndim == 2:
            weights[name] = _dequantize(packed, tensors[f"{name}_scale"], tensors[f"{name}_scale_2"])
        else:  # stacked experts, [experts, inputs, outputs]
            scale = tensors[f"{name}_weight_scale"]
            weights[name] = _dequantize(packed.mT, scale.mT, tensors[f"{name}_weight_scale_2"]).mT
    config = AutoConfig.from_pretrained(source)
    model_class = type(AutoModelForCausalLM.from_config(config))
    return model_class.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)


def _dequantize(packed: torch.Tensor, scale: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    shape = torch.Size([*packed.shape[:-1], 2 * packed.shape[-1]])
    tensor = NVFP4QTensor(shape, torch.float32, packed.contiguous())
    return tensor.dequantize(scale=scale, double_scale=global_scale, block_sizes={-1: NVFP4_BLOCK})
