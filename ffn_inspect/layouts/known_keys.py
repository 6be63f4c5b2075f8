"""The keys of a scheme that leave the meaning of FFN weights as we read it, from the source of each writer.

A table gives for each key `ANY`, the values that are understood, or the table of what lies under it. The key `*` stands
for any other. Keys that only say how activations are quantized are harmless, as we leave activations unquantized.
"""

from collections.abc import Iterator
from typing import Any

ANY = None
Known = frozenset[str] | dict[str, "Known"] | None

# The keys whose values say how weights are packed.
FORMAT_KEYS = ("quant_algo", "checkpoint_format", "packing_format", "format", "version", "mode", "fmt")
_OF_THE_KV_CACHE = ("kv_cache", "static_kv", "static_attention", "attention_input")


def _keys(names: str) -> dict[str, Known]:
    return dict.fromkeys(names.split(), ANY)


def _values(words: str) -> Known:
    return frozenset(words.split())


def _every(table: dict[str, Known]) -> dict[str, Known]:
    return {"*": table}


_EVERY_METHOD = _keys("""
    quant_method ignore modules_to_not_convert modules_to_convert exclude_modules ignored_layers dequantize
    provider autoround_version
""")

# GPTQModel's `quantization/config.py`. It adds these to every method that it writes.
_GPTQMODEL_MODULE = _keys("bits group_size sym desc_act act_group_aware damp_percent damp_auto_increment mse")
_GPTQMODEL = _GPTQMODEL_MODULE | _keys("method meta lm_head activation")
_GPTQMODEL |= {"pack_dtype": _values("int32"), "dynamic": _every(_GPTQMODEL_MODULE)}

# auto-round's `SerializedCompressorConfig`, which it also saves when it exports as GPTQ or AWQ.
_AUTO_ROUND_MODULE = _keys("bits group_size sym act_bits act_data_type act_group_size act_sym act_dynamic scale_dtype")
_AUTO_ROUND_MODULE |= {"data_type": _values("int int_sym int_asym float fp fp16 bf16 float16 bfloat16")}
_AUTO_ROUND = _AUTO_ROUND_MODULE | _keys("""
    amp batch_size enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps iters lr
    low_gpu_mem_usage minmax_lr nsamples quant_block_list seqlen supported_types to_quant_block_names
    block_name_to_quantize modules_in_block_to_quantize dataset backend model_free
""")
_AUTO_ROUND |= {"extra_config": _every(_AUTO_ROUND_MODULE), "regex_config": _every(_AUTO_ROUND_MODULE)}
_AUTO_ROUND_PACKINGS = _values(
    "auto_round auto_round:gptq auto_round:auto_gptq auto_round:gptqmodel auto_round:auto_awq"
)

# transformers' `GPTQConfig`, from which its `AwqConfig` derives, and AutoGPTQ's `BaseQuantizeConfig`.
_CALIBRATED = _GPTQMODEL | _AUTO_ROUND
_CALIBRATED |= _keys("""
    true_sequential static_groups tokenizer pad_token_id model_seqlen max_input_length cache_block_outputs
    module_name_preceding_first_block use_cuda_fp16 use_exllama disable_exllama exllama_config
    model_name_or_path model_file_base_name
""")
_GPTQ = _CALIBRATED | dict.fromkeys(("checkpoint_format", "format"), _values("gptq gptq_v2"))
_AWQ = _CALIBRATED | _keys("zero_point w_bit q_group_size do_fuse fuse_max_seq_len modules_to_fuse")
_AWQ |= dict.fromkeys(("checkpoint_format", "format", "version"), _values("gemm exllama ipex"))

# compressed-tensors' `QuantizationConfig`, `SparsityCompressionConfig` and `TransformConfig`.
_FORMATS = _values("""
    dense int-quantized float-quantized naive-quantized pack-quantized mixed-precision nvfp4-pack-quantized
    mxfp4-pack-quantized mxfp8-quantized
""")
_WEIGHTS = _keys("""
    num_bits symmetric group_size block_structure dynamic actorder scale_dtype zp_dtype observer observer_kwargs
""")
_WEIGHTS |= {"type": _values("int float"), "strategy": _values("tensor channel group block tensor_group")}
_GROUP = _keys("targets input_activations output_activations") | {"weights": _WEIGHTS, "format": _FORMATS}
_SPARSITY = _keys("global_sparsity sparsity_structure targets ignore registry_requires_subclass")
_LOCATIONS = _values("input output weight_input weight_output k_cache q_attn")
_TRANSFORM = _keys("randomize head_dim precision") | {
    "type": _values("hadamard random-hadamard random-matrix"),
    "apply": _keys("targets ignore inverse") | {"location": _LOCATIONS},
}
_COMPRESSED_TENSORS = _keys("version quantization_status global_compression_ratio")
_COMPRESSED_TENSORS |= _keys("run_compressed use_optimized_inference") | {
    "format": _FORMATS,
    "config_groups": _every(_GROUP),
    "sparsity_config": _SPARSITY | {"format": _values("dense")},
    "transform_config": {"config_groups": _every(_TRANSFORM)},
}

# ModelOpt's `export/quant_utils.py` and `convert_hf_config.py`.
_ALGORITHMS = _values("""
    fp8 fp8_per_channel_per_token fp8_pb_wo mxfp8 nvfp4 nvfp4_awq w4a16_nvfp4 mxfp4 w4a16_mxfp4 w4a8_mxfp4_fp8 w8a16
    w8a8_sq_per_channel mixed_precision
""")
_MODELOPT_LAYER = _keys("group_size pre_quant_scale") | {"quant_algo": _ALGORITHMS}
_MODELOPT = _MODELOPT_LAYER | {
    "producer": ANY,
    "moe_quant_algo": _ALGORITHMS,
    "config_groups": _every(_GROUP),
    "quantized_layers": _every(_MODELOPT_LAYER),
}

# transformers' `FineGrainedFP8Config`, DeepSeek's configs, Mistral's params.json and GPTQModel's `FP8Config`.
# ModelOpt leaves the method as it is when it quantizes such a model further.
_FP8_KINDS = _values("fp8 e4m3 e5m2 fp8_e4m3 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz")
_FP8 = _MODELOPT | _GPTQMODEL | _AUTO_ROUND
_FP8 |= _keys("""
    activation_scheme weight_block_size weight_scale_method qscheme_act qscheme_weight block_size_in block_size_out
""")
_FP8 |= dict.fromkeys(("fmt", "format", "checkpoint_format", "qformat_weight"), _FP8_KINDS) | {
    "scale_fmt": _values("float ue8m0"),
    "expert_dtype": _values("fp4 fp8"),
    "weight_scale_semantics": _values("inverse"),
    "data_type": _values("fp fp8"),
}

# transformers' `BitsAndBytesConfig`.
_BITSANDBYTES = {"bnb_4bit_quant_type": _values("nf4 fp4")} | _keys("""
    load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage
    bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_skip_modules
    llm_int8_threshold
""")

# mlx-lm's `utils.py`. The settings of single modules stand beside the defaults.
_MLX_MODULE = _keys("bits group_size") | {"mode": _values("affine mxfp4 mxfp8 nvfp4")}

_METHODS: dict[str, dict[str, Known]] = {
    "auto-round": _AUTO_ROUND | {"packing_format": _AUTO_ROUND_PACKINGS},
    "awq": _AWQ,
    "bitsandbytes": _BITSANDBYTES,
    "compressed-tensors": _COMPRESSED_TENSORS,
    "fbgemm_fp8": _keys("activation_scale_ub"),
    "fp8": _FP8,
    "gptq": _GPTQ,
    "hqq": _keys("quant_config skip_modules"),  # the loader takes each module's settings from its tensors
    "mlx": _MLX_MODULE | _every(_MLX_MODULE),
    "modelopt": _MODELOPT,
    "mxfp4": {},
    "mxfp8": _FP8,
    "quanto": _keys("weights weights_dtype activations"),
    # A `quant_type` that is not known makes its weights a packing that is not read.
    "torchao": _keys("quant_type quant_type_kwargs include_input_output_embeddings untie_embedding_weights"),
}


def unexplained_keys(method: str, raw: dict[str, Any]) -> list[str]:
    """Each as `key.within.key`, or as `key=value` where only the value is not known."""
    if method not in _METHODS:
        return [f"quant_method={method:.60}"]
    if method == "mlx":  # `true` gives a module the defaults
        raw = {key: value for key, value in raw.items() if not (value is True and ("." in key or key == "lm_head"))}
    return list(dict.fromkeys(_unexplained(raw, _EVERY_METHOD | _METHODS[method], "")))


def names_unknown_packing(method: str, raw: dict[str, Any]) -> bool:
    """Whether the method, or its word for the format, is not known."""
    formats = {key: raw[key] for key in FORMAT_KEYS if key in raw and key in _METHODS.get(method, ())}
    return bool(unexplained_keys(method, formats))


def _unexplained(value: Any, known: Known, path: str) -> Iterator[str]:
    if known is ANY or _says_nothing(value):
        return
    if isinstance(known, frozenset):
        if not isinstance(value, str) or value.lower() not in known:
            yield f"{path}={value!s:.60}"
    elif isinstance(value, list):
        for item in value:
            yield from _unexplained(item, known, path)
    elif isinstance(value, dict):
        for key, child in value.items():
            inner = f"{path}.{key}" if path else key
            if key in known:
                yield from _unexplained(child, known[key], inner)
            elif key.startswith(_OF_THE_KV_CACHE):
                continue
            elif "*" in known:
                yield from _unexplained(child, known["*"], inner)
            elif not _says_nothing(child):
                yield inner
    else:
        yield path


def _says_nothing(value: Any) -> bool:
    return value is None or value is False or value in ("", [], {})
