"""Every layout. Only a quantized checkpoint needs this module, and with it those of the layouts."""

from ffn_inspect.layouts import (
    awq,
    bnb_4bit,
    bnb_int8,
    fp8,
    ggml,
    gptq,
    hqq,
    int8,
    mlx_affine,
    mxfp4,
    mxfp8,
    nvfp4,
    nvfp4_stacked,
    packed_int,
    quanto,
    refused,
    torchao,
)
from ffn_inspect.layouts.layout import UNKNOWN_PACKING

# The first to recognise a family has it, so each stands before those that it could be taken for.
RECOGNISERS = (
    torchao.recognise,
    quanto.recognise,
    hqq.recognise,
    refused.recognise,
    nvfp4_stacked.recognise,
    bnb_4bit.recognise,
    bnb_int8.recognise,
    mxfp8.recognise,
    fp8.recognise,
    awq.recognise,
    gptq.recognise,
    packed_int.recognise,
    mlx_affine.recognise,
    nvfp4.recognise,
    mxfp4.recognise,
    int8.recognise,
)
LAYOUTS = (
    fp8.FP8,
    mxfp8.MXFP8,
    mxfp4.MXFP4,
    nvfp4.NVFP4,
    nvfp4_stacked.NVFP4_STACKED,
    int8.INT8,
    packed_int.PACKED_INT,
    gptq.GPTQ,
    awq.AWQ,
    bnb_4bit.BNB_NF4,
    bnb_4bit.BNB_FP4,
    bnb_int8.BNB_INT8,
    mlx_affine.MLX_AFFINE,
    quanto.QUANTO_INT8,
    quanto.QUANTO_FP8,
    quanto.QUANTO_PACKED,
    hqq.HQQ_PACKED,
)
BY_NAME = {layout.name: layout for layout in (*LAYOUTS, *ggml.LAYOUTS, UNKNOWN_PACKING)}
