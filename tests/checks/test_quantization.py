import json

import numpy as np
import pytest
import torch

from ffn_inspect import diff_models, matching
from fixtures.quantized import LAYOUTS, compressed_tensors, quantize_checkpoint
from fixtures.small_models import Model, experts, ffn, filled, fp8, llama, moe, normal, nvfp4, quantized

SCALE = "model.layers.1.mlp.up_proj.weight_scale_inv"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_passes(layout, tmp_path, check):
    source = moe(stacked=layout == "mxfp4_gpt_oss", width=64).save(tmp_path / "source")
    if layout == "mxfp4_gpt_oss":
        model = moe(stacked=True, width=64)
        model.config |= {"model_type": "novel"}
        source = model.add({n: t.swapaxes(1, 2).copy() for n, t in model.tensors.items() if t.ndim == 3}).save(source)
    quantize_checkpoint(source, tmp_path / "out", layout)
    result = check(tmp_path / "out", weights=True)
    assert [finding for finding in result.findings if finding.severity != "note"] == []
    assert result.bytes_read
    assert {"FFN401", "FFN404", "FFN405", "FFN408", "FFN503"} <= set(result.passed)


def test_fp8_without_its_scales(only):
    only(fp8(llama()).drop("scale_inv"), "FFN401", "error", "no scale")
    assert only(fp8(moe()).drop("experts.11.up_proj.weight_scale"), "FFN401", "error", "expert 11").experts == (11,)


def test_a_plain_cast_to_fp8_needs_no_scales(clean):
    model = fp8(llama()).drop("scale_inv")
    del model.config["quantization_config"]
    clean(model, weights=True)


def test_misshapen_scales(only):
    only(fp8(llama()).add({SCALE: normal(2, 4)}), "FFN401", "error", "[2, 4]", "[4, 2]")


def test_experts_that_calibration_missed(only):
    model = nvfp4(moe())
    model.tensors = {n: t for n, t in model.tensors.items() if not (".3." in n and n.endswith("input_scale"))}
    assert only(model, "FFN402", "error", "expert 3").experts == (3,)


def test_static_activations_need_input_scales(only):
    only(fp8(llama(), activation_scheme="static"), "FFN402", "error", "no input scale")


def test_weight_only_needs_no_input_scales(only):
    groups = compressed_tensors("nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16)["config_groups"]
    only(nvfp4(moe(), input_scales=False, config_groups=groups), "FFN403", "note", "weight-only")


def test_announced_but_not_quantized(tmp_path, only):
    folder = moe(stacked=True).save(tmp_path)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    only(folder, "FFN404", "error", "hf_quant_config.json", "0% of the FFN weights")


def test_unquantized_mtp_must_be_ignored(only):
    only(fp8(moe()).add(experts("mtp.layers.0.mlp")), "FFN404", "error", "add mtp.layers.0.mlp.experts to the ignore")


@pytest.mark.parametrize(
    "entry",
    [
        "mtp",
        "mtp.*",
        "re:.*mtp.*",
        "re:.*visual.*|.*mtp.*",
        r"re:.*mtp\.layers\.\d+\.mlp\.experts\.\d+\..*",
        "*mtp*",
        "model.mtp.layers.0",
        "mtp.layers.0.mlp.experts",
    ],
)
def test_any_syntax_can_ignore_a_module(entry, clean):
    clean(fp8(moe(), ignored_layers=[entry]).add(experts("mtp.layers.0.mlp")))


def test_an_entry_names_whole_words(only):
    only(fp8(llama(layers=11), only="layers.1", ignore=["model.layers.2"]), "FFN404", "error", "{0, 3-9}")


@pytest.mark.parametrize(
    "pattern",
    [
        "(.|..|.)*(.|.)*\\2\\1[XY]",
        "(((a{999}){999}){999})",
        "a{999999999}",
        "(?x)a{999 999 999}",
        "(?x)((a{999}) {999}) {999}",
        "(" * 40 + "a" + ")+" * 40,
        "(?:model){e<=9}",
        "(?fi)[ -\U0010ffff]{9999}",
    ],
)
def test_a_costly_pattern_gives_no_verdict(pattern, check):
    result = check(fp8(llama(), only="layers.1", ignore=[f"re:{pattern}"]))
    assert (result.status, result.findings) == ("unchecked", ())
    assert {"FFN404", "FFN405"} <= {skip.code for skip in result.skipped if "too costly" in skip.reason}


@pytest.mark.parametrize("entry", ["re:(?x)(.*) *X", "re:(.*.*)*x", "re:" + ".*" * 30 + "x", "*?" * 60 + "x"])
def test_backtracking_ends_without_a_pass(entry, check):
    assert check(fp8(llama(), only="layers.1", ignore=[entry])).status in ("failed", "unchecked")


@pytest.mark.parametrize("entry", ["re:(", "re:(?a)(?u)", "re:" + "(" * 5000])
def test_an_invalid_pattern_is_named(entry, check):
    result = check(fp8(llama(), only="layers.1", ignore=[entry]))
    assert "FFN404" in {skip.code for skip in result.skipped if "is invalid" in skip.reason}


@pytest.mark.parametrize("entry", ["*layers.0*", "re:.*layers.0"])
def test_all_patterns_share_a_budget(entry, check, monkeypatch):
    monkeypatch.setattr(matching, "SECONDS_FOR_ALL", -1)
    assert check(fp8(llama(), only="layers.1", ignore=[entry])).status == "unchecked"


def test_repeated_groups_are_matched(clean):
    result = clean(fp8(llama(), only="layers.1", ignore=[r"re:(\w+\.)+0{1,2}(\.[a-z_]+)+$"]))
    assert {"FFN404", "FFN405"} <= set(result.passed)


def test_quantized_but_ignored(only):
    only(fp8(llama(), modules_to_not_convert=["model.layers.1"]), "FFN405", "error", "model.layers.1.mlp.{gate_proj")


def test_the_routers_entry_is_only_a_prefix_of_the_gate(only):
    only(fp8(llama(), modules_to_not_convert=["mlp.gate"]), "FFN406", "note", "prefix", "gate_proj")


def test_renamed_block_scales(only):
    only(fp8(llama()).rename("weight_scale_inv", "weight_scale"), "FFN407", "warning", "weight_scale_inv")


def test_a_lost_or_wrong_scheme(only):
    model = fp8(llama())
    model.config["quantization_config"] = {"quant_method": "awq", "bits": 4}
    only(model, "FFN408", "error", "fp8", "awq")
    del model.config["quantization_config"]
    only(model, "FFN408", "error", "declares no quantization")


def test_an_unknown_packing_is_neither_a_pass_nor_a_fault(check):
    def parts(outputs, inputs):
        return {"weight": filled("U8", (outputs // 4, inputs)), "weight_scale": np.ones(1, np.float32)}

    model = quantized(llama(), parts, {"quant_method": "bitnet"})
    result = check(model)
    assert (result.status, result.findings) == ("unchecked", ())
    assert check(model, ignore="unreadable-packing").status == "passed"


def test_tensor_parallelism_must_keep_scale_blocks_whole(only, clean):
    model = fp8(moe(width=1536, layers=1), block=128)
    only(model, "FFN603", "error", "192", "128", "1, 2, 4", tp=8)
    clean(model, tp=[2, 4])
    only(llama(), "FFN603", "error", "does not divide", tp=3)


def test_bitsandbytes_scales_that_are_quantized_too(clean):
    quantize_4bit = pytest.importorskip("bitsandbytes.functional").quantize_4bit
    model = llama(quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    for name in [name for name in model.tensors if "_proj" in name]:
        codes, state = quantize_4bit(torch.from_numpy(model.tensors[name]), compress_statistics=True, quant_type="nf4")
        model.add({name: codes} | {f"{name}.{key}": part for key, part in state.as_dict(packed=True).items()})
    assert "FFN505" in clean(model, weights=True).passed


def test_bitsandbytes_passes_over_all_experts_or_none(only):
    scheme = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    only(moe(quantization_config=scheme), "FFN404", "note", "mlp.experts is F32")

    def int8(outputs, inputs):
        return {"weight": filled("I8", (outputs, inputs)), "SCB": np.ones(outputs, np.float32)}

    only(quantized(moe(), int8, scheme, only="layers.0."), "FFN404", "error", "layers.1.mlp.experts")


@pytest.mark.parametrize("layout", ["bnb_int8", "gptq"])
def test_quantizers_store_gpt2_the_usual_way_round(tmp_path, clean, layout):
    config = {"model_type": "gpt2", "n_embd": 32, "n_inner": 64, "n_layer": 1}
    tensors = ffn("transformer.h.0.mlp", names=("c_fc", "c_proj"))
    tensors |= {name.replace("weight", "bias"): normal(len(tensor)) for name, tensor in tensors.items()}
    quantize_checkpoint(Model(config, tensors).save(tmp_path / "linear"), tmp_path / "out", layout)
    source = Model(config, {name: tensor.T.copy() for name, tensor in tensors.items()}).save(tmp_path / "conv1d")
    assert "FFN206" in clean(tmp_path / "out").passed
    assert diff_models(source, tmp_path / "out").status == "same"


def test_modelopt_without_any_input_scale_is_labelled(only):
    only(nvfp4(moe(), input_scales=False), "FFN403", "note", "weight-only")


def test_matrices_with_one_fault_share_a_name(only):
    only(fp8(llama()).drop("scale"), "FFN401", "error", "model.layers.{0-1}.mlp.{gate_proj, up_proj, down_proj}.weight")
